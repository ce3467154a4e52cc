"""Subclasses, and instances of every built-in type of layer with the shape of an example."""

from functools import partial as make

import torch
import torch.nn.functional as F
from support import Wired
from torch import nn


class Renamed(nn.Linear):
    pass


class Rewritten(nn.Linear):
    def forward(self, features):
        return features @ self.weight.T + self.bias


class Standardised(nn.Linear):
    def forward(self, x):
        return F.linear(x, self.weight / self.weight.std(), self.bias)


class WithActivation(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class StandardisedConv(nn.Conv1d):
    def _conv_forward(self, x, weight, bias):
        return super()._conv_forward(x, weight - weight.mean(), bias)


class Recurrent(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


def hugging_face_conv1d():
    from transformers.pytorch_utils import Conv1D

    return Conv1D(3, 4)


MAPS = {
    "linear": (make(nn.Linear, 4, 3), (4,)),
    "linear-no-bias": (make(nn.Linear, 4, 3, bias=False), (4,)),
    "linear-sequence": (make(nn.Linear, 4, 3), (5, 4)),
    "linear-short-sequence": (make(nn.Linear, 3, 6), (2, 3)),
    "linear-4-axes": (make(nn.Linear, 4, 3), (2, 3, 4)),
    "linear-1x1": (make(nn.Linear, 1, 1, bias=False), (1,)),
    "hugging-face": (hugging_face_conv1d, (5, 4)),
    "conv1d": (make(nn.Conv1d, 2, 3, 3, stride=2, padding=2, dilation=2), (2, 9)),
    "conv2d": (make(nn.Conv2d, 2, 3, 3, padding=1), (2, 4, 5)),
    "conv2d-strided": (make(nn.Conv2d, 2, 3, (3, 2), stride=(2, 3), bias=False), (2, 7, 6)),
    "conv2d-same-even": (make(nn.Conv2d, 2, 2, (2, 4), padding="same"), (2, 4, 5)),
    "conv2d-valid-dilated": (make(nn.Conv2d, 2, 2, 2, padding="valid", dilation=3), (2, 6, 5)),
    "conv2d-reflect": (make(nn.Conv2d, 2, 2, 3, padding=1, padding_mode="reflect"), (2, 4, 4)),
    "conv2d-replicate": (make(nn.Conv2d, 1, 2, 3, padding=1, padding_mode="replicate"), (1, 4, 4)),
    "conv2d-circular": (
        make(nn.Conv2d, 2, 2, 3, padding="same", padding_mode="circular"),
        (2, 4, 4),
    ),
    "conv2d-groups": (make(nn.Conv2d, 4, 6, 2, groups=2), (4, 4, 4)),
    "conv2d-depthwise": (make(nn.Conv2d, 3, 3, 3, padding=1, groups=3, bias=False), (3, 4, 4)),
    "conv2d-pointwise": (make(nn.Conv2d, 3, 4, 1, stride=2), (3, 4, 4)),
    "conv2d-one-position": (make(nn.Conv2d, 2, 3, 2), (2, 2, 2)),
    "conv2d-few-positions": (make(nn.Conv2d, 2, 6, 2), (2, 3, 3)),
    "conv3d": (make(nn.Conv3d, 2, 2, (2, 1, 2), stride=(1, 2, 1), padding=(1, 0, 0)), (2, 3, 3, 3)),
    "transposed1d": (make(nn.ConvTranspose1d, 2, 3, 3, 2, 1, output_padding=1), (2, 4)),
    "transposed2d": (make(nn.ConvTranspose2d, 4, 2, (2, 3), (2, 1), (0, 2), groups=2), (4, 3, 5)),
    "transposed3d": (make(nn.ConvTranspose3d, 1, 2, 2, dilation=2, bias=False), (1, 2, 2, 2)),
    "embedding": (make(nn.Embedding, 6, 3), (4,)),
    "embedding-one-token": (make(nn.Embedding, 6, 3), ()),
    "embedding-padding": (make(nn.Embedding, 6, 3, padding_idx=2), (4,)),
}

NORMS = {
    "layer": (make(nn.LayerNorm, 4), (3, 4)),
    "layer-2-axes": (make(nn.LayerNorm, (3, 4), bias=False), (3, 4)),
    "rms": (make(nn.RMSNorm, 4), (3, 4)),
    "group": (make(nn.GroupNorm, 2, 4), (4, 3)),
    "batch1d": (make(nn.BatchNorm1d, 4), (4,)),
    "batch2d": (make(nn.BatchNorm2d, 2), (2, 3, 3)),
    "batch3d": (make(nn.BatchNorm3d, 2), (2, 2, 2, 2)),
    "instance1d": (make(nn.InstanceNorm1d, 2, affine=True), (2, 5)),
    "instance2d": (make(nn.InstanceNorm2d, 2, affine=True, track_running_stats=True), (2, 3, 3)),
    "instance3d": (make(nn.InstanceNorm3d, 2, affine=True), (2, 2, 2, 2)),
}


def inputs_for(layer, shape, examples=14):
    if isinstance(layer, nn.Embedding):
        return torch.randint(layer.num_embeddings, (examples, *shape))
    return torch.randn(examples, *shape) + 0.5


def _folding(run, shape, width=3):
    return lambda: (Wired(run, body=nn.Linear(4, 3), head=nn.Linear(width, 2)), shape)


def _experts(net, x):
    rows = x.flatten(0, 1)
    chosen = (rows[:, 0] > 0).nonzero()[:, 0].flip(0)
    mixed = rows[:, :3].index_add(0, chosen, net.body(rows[chosen]))
    return net.head(mixed.view(len(x), -1, 3).tanh().sum(1))


def _sorted(net, x):
    order = x[:, 0].argsort()
    return net.head(net.body(x[order]).tanh()[order.argsort()])


def _frames(net, x):
    return net.head(net.body(x.flatten(0, 1)).tanh().view(len(x), -1))


# Nets whose first layer does not see the examples on its first axis, with an example's shape.
FOLDINGS = {
    "frames": lambda: (Wired(_frames, body=nn.Conv1d(2, 2, 2), head=nn.Linear(12, 2)), (3, 2, 3)),
    "windows": _folding(_frames, (2, 2, 4), width=12),
    "flattened": _folding(_frames, (4, 4), width=12),
    "state": _folding(lambda net, x: net.head(net.body(x[None]).tanh()[0]), (4,)),
    "time-first": _folding(
        lambda net, x: net.head(net.body(x.transpose(0, 1)).tanh().sum(0)), (5, 4)
    ),
    "experts": _folding(_experts, (3, 4)),
    "sorted": _folding(_sorted, (4,)),
}
