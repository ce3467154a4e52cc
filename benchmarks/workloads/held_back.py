"""Five kinds of workload that AutoKFAC first ran on after all of its tuning was done.

Each has its model, and any data and loss of its own.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import readers
from benchmarks.workloads.larger_jobs import photographs
from benchmarks.workloads.models import normed_conv

DIGITS = 4


def numbers(folder):
    """Writes four digits side by side, at half their size, as (numbers, 1, 14, 56)."""
    parts = []
    for images, labels in readers.digits(folder):
        count = len(images) // DIGITS * DIGITS
        small = F.avg_pool2d(images[:count], 2).view(-1, DIGITS, 14, 14)
        lines = small.transpose(1, 2).reshape(-1, 1, 14, 14 * DIGITS)
        parts.append((lines, labels[:count].view(-1, DIGITS)))
    return parts


class LineReader(nn.Module):
    """Convolutions and a bidirectional LSTM that read a line of writing (Shi et al. 2017)."""

    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            normed_conv(1, 16, 3, 2), nn.ReLU(), normed_conv(16, 32, 3, 2), nn.ReLU()
        )
        self.lstm, self.head = nn.LSTM(128, 64, bidirectional=True), nn.Linear(128, 11)

    def forward(self, lines):
        columns = self.features(lines).flatten(1, 2).permute(2, 0, 1)
        return self.head(self.lstm(columns)[0]).log_softmax(-1)


def transcription_loss(log_probabilities, digits):
    columns, count, _ = log_probabilities.shape
    return F.ctc_loss(log_probabilities, digits, [columns] * count, [DIGITS] * count, blank=10)


class RotaryBlock(nn.Module):
    """Attention with rotary positions (Su et al. 2021), and a gated perceptron (Shazeer 2020)."""

    def __init__(self, width, heads=4):
        super().__init__()
        self.heads, hidden = heads, 8 * width // 3
        self.attend = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width, bias=False))
        self.out = nn.Linear(width, width, bias=False)
        self.up = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 2 * hidden, bias=False))
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x):
        parts = self.attend(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        real, imaginary = parts[:2].chunk(2, -1)
        speeds = torch.logspace(0, -3, real.shape[-1], device=x.device)
        angles = torch.arange(x.shape[1], device=x.device)[:, None] * speeds
        cos, sin = angles.cos(), angles.sin()
        query, key = torch.cat([real * cos - imaginary * sin, real * sin + imaginary * cos], -1)
        mixed = F.scaled_dot_product_attention(query, key, parts[2])
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, value = self.up(x).chunk(2, -1)
        return x + self.down(F.silu(gate) * value)


MASK = 65


def masked_encoder(width=96):
    """Builds an encoder whose head is tied to its embedding, with weights drawn as BERT's are."""
    blocks = [RotaryBlock(width) for _ in range(3)]
    head = nn.Linear(width, MASK + 1, bias=False)
    net = nn.Sequential(nn.Embedding(MASK + 1, width), *blocks, nn.RMSNorm(width), head)
    net[0].weight = head.weight
    for parameter in net.parameters():
        if parameter.ndim == 2:
            nn.init.normal_(parameter, std=0.02)
    return net


def masked_loss(net, letters, _):
    is_hidden = torch.rand(letters.shape, device=letters.device) < 0.25
    logits = net(letters.masked_fill(is_hidden, MASK))
    return F.cross_entropy(logits.mT, letters.masked_fill(~is_hidden, -100))


def overlaps(folder):
    """Lays one garment over another, at half size. Each pixel has its garment's class, or 10."""
    parts = []
    for images, labels in readers.clothes(folder):
        small = F.avg_pool2d(images, 2)
        small, classes = small - small.min(), labels[:, None, None, None]
        back, front = F.pad(small, (0, 6, 0, 6)), F.pad(small.roll(1, 0), (6, 0, 6, 0))
        is_back, is_front = back > 0.3, front > 0.3
        truth = torch.where(is_front, classes.roll(1, 0), torch.where(is_back, classes, 10))
        parts.append((torch.where(is_front, front, back), truth[:, 0]))
    return parts[0], [part[: readers.HELD_OUT] for part in parts[1]]


def segmenter(width=32):
    """Builds a fully convolutional net with dilated kernels (Yu and Koltun 2016)."""
    layers = [normed_conv(1, width, 3), nn.ReLU()]
    for gap in (1, 2, 4, 1):
        conv = nn.Conv2d(width, width, 3, padding=gap, dilation=gap, bias=False)
        layers += [conv, nn.BatchNorm2d(width), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(width, 11, 1))


def shrunken(folder):
    return [(F.avg_pool2d(images, 2), images) for images, _ in photographs(folder)]


class Upscaler(nn.Module):
    """Residual blocks with no norm, which double an image's size (Lim et al. 2017)."""

    def __init__(self, width=32):
        super().__init__()

        def conv(fan_in=width, fan_out=width):
            return nn.Conv2d(fan_in, fan_out, 3, padding=1)

        self.enter, self.leave = conv(fan_in=3), conv(fan_out=12)
        self.blocks = nn.ModuleList(nn.Sequential(conv(), nn.ReLU(), conv()) for _ in range(3))

    def forward(self, images):
        x = self.enter(images)
        for block in self.blocks:
            x = x + block(x)
        return F.pixel_shuffle(self.leave(x), 2)


GRID = 128


def burgers(folder):
    """Returns periodic velocities, and what Burgers' equation makes of them after a while.

    The transform of Cole (1951) and Hopf (1950) turns it into the heat equation.
    """
    generator, viscosity, time = torch.Generator().manual_seed(0), 0.1, 1.0
    waves = torch.arange(GRID // 2 + 1, dtype=torch.float64)

    def slope(values):
        return torch.fft.irfft(1j * waves * torch.fft.rfft(values))

    spectrum = torch.randn(12_000, len(waves), dtype=torch.cdouble, generator=generator)
    potential = torch.fft.irfft(spectrum * GRID * 1.5 / (4 + waves**2) ** 1.25)
    heat = torch.fft.rfft((-potential / (2 * viscosity)).exp())
    later = torch.fft.irfft(heat * (-viscosity * time * waves**2).exp())
    before, after = slope(potential), -2 * viscosity * slope(later) / later
    return readers.last_held_out(before[:, None].float(), after[:, None].float())


class FourierOperator(nn.Module):
    """Layers that mix channels wave by wave (Li et al. 2021). Complex weights are pairs."""

    def __init__(self, width=32, waves=16, depth=4):
        super().__init__()
        self.enter = nn.Conv1d(1, width, 1)
        self.spectral = nn.ParameterList(
            torch.randn(width, width, waves, 2) / (width * math.sqrt(2)) for _ in range(depth)
        )
        self.pointwise = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in range(depth))
        self.leave = nn.Sequential(nn.Conv1d(width, 64, 1), nn.GELU(), nn.Conv1d(64, 1, 1))

    def forward(self, velocities):
        x = self.enter(velocities)
        for spectral, pointwise in zip(self.spectral, self.pointwise, strict=True):
            low = torch.fft.rfft(x)[..., : spectral.shape[2]]
            mixed = torch.einsum("niw,oiw->now", low, torch.view_as_complex(spectral))
            x = F.gelu(pointwise(x) + torch.fft.irfft(mixed, GRID))
        return self.leave(x)
