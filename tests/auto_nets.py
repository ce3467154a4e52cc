"""A net of each kind that AutoKFAC lays out in its own way, with a source of batches."""

from functools import partial

import torch
import torch.nn.functional as F
from support import Wired
from torch import nn

from ekfac.optim import AutoKFAC


def dense():
    """With sides that keep their leading directions, and a matrix too large for Newton-Schulz."""
    sizes = 6, 140, 310, 20, 20, 20, 3
    layers = [part for pair in map(nn.Linear, sizes, sizes[1:]) for part in (pair, nn.Tanh())]
    nn.init.normal_(layers[-2].weight, std=4)  # so that the steps have to be held back
    return nn.Sequential(*layers[:-1]), partial(torch.randn, 32, 6)


def convolutional():
    net = nn.Sequential(
        *(nn.Conv2d(2, 6, 3, padding=1, bias=False), nn.BatchNorm2d(6), nn.Tanh()),
        *(nn.Conv2d(6, 6, 3, padding=1, groups=6), nn.Conv2d(6, 6, 1), nn.Tanh()),
        *(nn.ConvTranspose2d(6, 4, 2, groups=2), nn.Tanh(), nn.Flatten(), nn.Linear(100, 3)),
    )
    return net.to(memory_format=torch.channels_last), partial(torch.randn, 16, 2, 4, 4)


def transformer():
    layers = (nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2))
    net = Wired(
        lambda net, tokens: net.head(net.blocks(net.tokens(tokens)))[:, -1],
        tokens=nn.Embedding(11, 8),
        blocks=nn.Sequential(*layers),
        head=nn.Linear(8, 11, bias=False),
    )
    net.head.weight = net.tokens.weight
    for block in net.blocks:  # a key's bias has a gradient of pure rounding, which Adam magnifies
        block.self_attn.in_proj_bias.requires_grad_(False)
    return net, partial(torch.randint, 11, (16, 5))


def recurrent():
    net = Wired(
        lambda net, x: net.head(net.lstm(x)[0][:, -1]),
        lstm=nn.LSTM(3, 7, 2, batch_first=True),
        head=nn.Linear(7, 3),
    )
    return net, partial(torch.randn, 16, 5, 3)


def experts():
    """Each step leaves one of them without a gradient."""

    def forward(net, x):
        idle = int(x[0].argmax()) % 3
        return net.head(sum(e(x).tanh() for i, e in enumerate(net.experts) if i != idle))

    layers = nn.ModuleList(nn.Linear(6, 5) for _ in range(3))
    return Wired(forward, experts=layers, head=nn.Linear(5, 3)), partial(torch.randn, 16, 6)


def noiseless():
    """One batch again and again, with large inputs, so that both measured factors fall."""
    x = 30 * torch.randn(24, 3)
    return nn.Sequential(nn.Linear(3, 8), nn.Linear(8, 1)), lambda: x


def in_groups(net):
    parameters = list(net.parameters())
    groups = [
        {"params": parameters[::3], "weight_decay": 3.0},
        {"params": parameters[1::3], "momentum": 0.5, "steps_per_epoch": 9},
        {"params": parameters[2::3], "lr": 4e-4, "weight_decay": 1.0, "amsgrad": True},
    ]
    return AutoKFAC(net, params=groups)


MODELS = {make.__name__: make for make in (dense, convolutional, transformer, recurrent, experts)}
MODELS["noiseless"] = noiseless


def loss_of(output, x):
    x = x.flatten(1).double()
    if output.shape[1] == 1:
        return F.mse_loss(output, x[:, :1] / 20)
    return F.cross_entropy(output, x[:, :3].argmax(1))
