"""The networks that the benchmarks train."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import nn


def autoencoder():
    widths = [784, 1000, 500, 250, 30, 250, 500, 1000, 784]
    layers = []
    for fan_in, fan_out in pairwise(widths):
        layers.append(nn.Linear(fan_in, fan_out))
        if fan_out not in (30, 784):
            layers.append(nn.Sigmoid())
    return nn.Sequential(*layers)


def normed_conv(fan_in, fan_out, kernel, stride=1, groups=1):
    conv = nn.Conv2d(fan_in, fan_out, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(fan_out))


def pooled_classifier(layers, width):
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))


class Residual(nn.Module):
    def __init__(self, fan_in, fan_out, stride):
        super().__init__()
        self.first = normed_conv(fan_in, fan_out, 3, stride)
        self.second = normed_conv(fan_out, fan_out, 3)
        self.shortcut = normed_conv(fan_in, fan_out, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def resnet():
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    return pooled_classifier([normed_conv(1, 16, 3), nn.ReLU(), *blocks], 64)


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        normed = self.norm(x)
        query, key, value = (
            project(normed).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, vocabulary=65, width=128, heads=4, depth=3, positions=64):
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(positions, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(depth)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocabulary)

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions(positions))))


def mlp():
    layers = [nn.Flatten()]
    for fan_in, fan_out in pairwise([784, 384, 384, 192]):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(192, 10))


def mobilenet():
    layers = [normed_conv(1, 24, 3, stride=2), nn.ReLU6()]
    for fan_in, fan_out, stride in [(24, 48, 1), (48, 96, 2), (96, 96, 1), (96, 192, 2)]:
        layers += [normed_conv(fan_in, fan_in, 3, stride, groups=fan_in), nn.ReLU6()]
        layers += [normed_conv(fan_in, fan_out, 1), nn.ReLU6()]
    return pooled_classifier(layers, 192)


class VisionTransformer(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, stride=7)
        self.positions = nn.Parameter(0.02 * torch.randn(16, width))
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.blocks = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 3 * width, **options) for _ in range(4))
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, images):
        return self.head(self.blocks(self.patches(images).flatten(2).mT + self.positions).mean(1))


class CausalBlock(nn.Module):
    def __init__(self, width, hidden, dilation):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.pad = nn.ZeroPad1d((2 * dilation, 0))
        self.expand = nn.Conv1d(width, 2 * hidden, 3, dilation=dilation)
        self.contract = nn.Conv1d(hidden, width, 1)

    def forward(self, x):
        return x + self.contract(F.glu(self.expand(self.pad(self.norm(x).mT)), 1)).mT


def gated_convnet(vocabulary=65, width=80):
    blocks = [CausalBlock(width, 2 * width, dilation) for dilation in (1, 2, 4)]
    head = [nn.LayerNorm(width), nn.Linear(width, vocabulary)]
    return nn.Sequential(nn.Embedding(vocabulary, width), *blocks, *head)
