"""More workloads. `catalog.py` says which of them are set aside from AutoKFAC's tuning.

Each has its model, and any data and loss of its own.
"""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import readers
from benchmarks.workloads.other_models import perceptron
from benchmarks.workloads.readers import HELD_OUT, last_held_out


def point_clouds(folder):
    """Each digit as the places of 48 of its pixels, drawn by their ink."""
    arrays, generator = np.load(readers.find(folder, "mnist.npz")), torch.Generator().manual_seed(0)
    places, parts = torch.cartesian_prod(*[torch.linspace(-2, 2, 28)] * 2), []
    for part, count in (("train", None), ("test", 2 * HELD_OUT)):
        ink = torch.tensor(arrays[f"{part}_x"][:count]).reshape(-1, 784).float()
        drawn = torch.multinomial(ink, 48, replacement=True, generator=generator)
        parts.append((places[drawn], torch.tensor(arrays[f"{part}_y"][:count]).long()))
    return parts


class PointNet(nn.Module):
    """After Qi et al. 2017."""

    def __init__(self):
        super().__init__()
        self.points = nn.Sequential()
        for sizes in [(2, 32), (32, 64), (64, 128)]:
            self.points.extend([nn.Conv1d(*sizes, 1), nn.BatchNorm1d(sizes[1]), nn.ReLU()])
        self.head = perceptron([128, 128, 10], nn.ReLU)

    def forward(self, points):
        return self.head(self.points(points.mT).amax(-1))


FIELDS, VALUES = 8, 200


def clicks(folder):
    """Categories with a long tail, and clicks that are drawn from a factorisation machine."""
    generator = torch.Generator().manual_seed(0)
    ranks = VALUES ** torch.rand(400_000, FIELDS, generator=generator) - 1
    codes = ranks.long() + VALUES * torch.arange(FIELDS)
    tastes = torch.randn(FIELDS * VALUES, 4, generator=generator)[codes]
    logits = (tastes.sum(1).square() - tastes.square().sum(1)).sum(1, keepdim=True) / 8
    clicked = torch.bernoulli(logits.sigmoid(), generator=generator)
    return list(zip(codes.split(380_000), clicked.split(380_000), strict=True))


def recommender():
    tables = nn.Embedding(FIELDS * VALUES, 16)
    nn.init.normal_(tables.weight, std=0.1)
    return nn.Sequential(tables, nn.Flatten(), *perceptron([16 * FIELDS, 256, 128, 1], nn.ReLU))


def image_encoder():
    layers = []
    for sizes, stride in [((1, 16), 1), ((16, 32), 2), ((32, 64), 2)]:
        layers += [nn.Conv2d(*sizes, 3, stride, 1), nn.BatchNorm2d(sizes[1]), nn.ReLU()]
    pooled = [nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, *pooled, *perceptron([64, 128, 32], nn.ReLU))


def contrastive_loss(net, images, _):
    """Each view has to pick out the other view of its image (Chen et al. 2020)."""

    def view():
        warps = torch.eye(2, 3, device=images.device).repeat(len(images), 1, 1)
        grid = F.affine_grid(warps + 0.15 * torch.randn_like(warps), images.shape, False)
        warped = F.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return warped * (0.5 + torch.rand_like(warped[..., :1, :1])) + 0.2 * torch.randn_like(
            warped
        )

    first, second = (F.normalize(net(view())) for _ in range(2))
    return F.cross_entropy(10 * first @ second.T, torch.arange(len(images), device=images.device))


LETTERS = 20


def vowelless(folder):
    """Stretches of text with their vowels taken out and the gaps closed, and as they were."""
    text = readers.find(folder, "tinyshakespeare.txt").read_bytes()
    letters, codes = torch.tensor(list(text)).unique(return_inverse=True)
    is_vowel = torch.isin(letters, torch.tensor(list(b"aeiou")))
    (train, _), (held_out, _) = readers.windows(codes, LETTERS)
    return [
        (whole.masked_fill(gone, 65).gather(1, gone.int().argsort(stable=True)), whole)
        for whole in (train[::7], held_out[:HELD_OUT])
        for gone in [is_vowel[whole]]
    ]


class Translator(nn.Module):
    """An encoder and a decoder, with the norms after the shortcuts (Vaswani et al. 2017)."""

    def __init__(self, width=48):
        super().__init__()
        self.letters, self.places = nn.Embedding(66, width), nn.Embedding(LETTERS, width)
        self.transformer = nn.Transformer(width, 4, 1, 2, 3 * width, 0.0, batch_first=True)
        self.head = nn.Linear(width, 65)

    def forward(self, source, so_far):
        places = self.places(torch.arange(LETTERS, device=source.device))
        mask = nn.Transformer.generate_square_subsequent_mask(LETTERS, source.device)
        both = (self.letters(codes) + places for codes in (source, so_far))
        return self.head(self.transformer(*both, tgt_mask=mask, tgt_is_causal=True))


def translation_loss(net, source, whole):
    return F.cross_entropy(net(source, F.pad(whole[:, :-1], (1, 0), value=65)).mT, whole)


class Mixer(nn.Module):
    """Tolstikhin et al. 2021, on 16 patches."""

    def __init__(self, width=64, depth=3):
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, width, 7, stride=7), nn.Linear(width, 10)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2 * depth + 1))
        self.mixers = nn.ModuleList(
            perceptron([size, 2 * size, size], nn.GELU) for size in [16, width] * depth
        )

    def forward(self, images):
        x = self.patches(images).flatten(2).mT
        for index, mixer in enumerate(self.mixers):
            normed = self.norms[index](x)
            x = x + (mixer(normed) if index % 2 else mixer(normed.mT).mT)
        return self.head(self.norms[-1](x).mean(1))


PAST, FUTURE = 64, 16


def chaos(folder):
    """Mackey and Glass's series (1977), read with noise: its past, and what comes next."""
    generator = torch.Generator().manual_seed(0)
    values = list(0.5 + torch.rand(31, 512, generator=generator))
    for _ in range(2000):
        values.append(0.9 * values[-1] + 0.2 * values[-31] / (1 + values[-31] ** 10))
    series = (torch.stack(values[500::3], 1) - 0.9) / 0.28
    series += 0.1 * torch.randn(series.shape, generator=generator)
    windows = series.unfold(1, PAST + FUTURE, 3).flatten(0, 1)
    return last_held_out(windows[:, :PAST], windows[:, PAST:])


class Forecaster(nn.Module):
    """Each block explains a part of the past, and adds to the forecast (Oreshkin et al. 2020)."""

    def __init__(self, width=128):
        super().__init__()
        self.blocks = nn.ModuleList(
            perceptron([PAST, width, width, PAST + FUTURE], nn.ReLU) for _ in range(3)
        )

    def forward(self, past):
        forecast = 0
        for block in self.blocks:
            explained, part = block(past).split([PAST, FUTURE], 1)
            past, forecast = past - explained, forecast + part
        return forecast
