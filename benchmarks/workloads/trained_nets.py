"""Trained classifiers and regressions for calibration.py. None had a part in making its rules."""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import readers

TESTED, CALIBRATING = 2000, 500
LOSSES = {
    "categorical": F.cross_entropy,
    "bernoulli": F.binary_cross_entropy_with_logits,
    "gaussian": F.mse_loss,
}


@dataclass
class Trained:
    net: nn.Module
    likelihood: str
    train: tuple
    held_out: tuple  # for tune(held_out=) and temperature scaling
    test: tuple
    unfamiliar: torch.Tensor | None


def trained(likelihood, read, make, count, steps, rate, folder, loss=None, wrong=0.0, decay=0.01):
    """By AdamW, on batches of 64 and with a rate that falls to zero."""
    torch.manual_seed(0)
    x, y, *unfamiliar = read(folder)
    order = torch.randperm(len(x))
    x, y, rest = x[order], y[order], len(x) - count
    if wrong:
        y = y.where(torch.rand(len(y)) > wrong, y[torch.randperm(len(y))])
    sizes = [count, min(CALIBRATING, rest // 2), min(TESTED, rest - rest // 2)]
    train, held_out, test = zip(*(t[: sum(sizes)].split(sizes) for t in (x, y)), strict=True)
    net = make(x[0].numel(), int(y.max()) + 1 if likelihood == "categorical" else y.shape[1])
    optimizer = torch.optim.AdamW(net.parameters(), rate, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        rows = torch.randperm(count)[:64]
        (loss or LOSSES[likelihood])(net(train[0][rows]), train[1][rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return Trained(net.eval(), likelihood, train, held_out, test, next(iter(unfamiliar), None))


def perceptron(*widths, activation=nn.ReLU):
    def make(inputs, outputs):
        sizes = inputs, *widths
        hidden = (nn.Linear(*pair) for pair in zip(sizes, widths, strict=False))
        steps = (part for layer in hidden for part in (layer, activation()))
        return nn.Sequential(nn.Flatten(), *steps, nn.Linear(sizes[-1], outputs))

    return make


def convnet(_, outputs):
    layers = [nn.Conv2d(a, b, 3, 2, 1) for a, b in ((1, 12), (12, 24), (24, 24))]
    steps = (part for layer in layers for part in (layer, nn.ReLU()))
    return nn.Sequential(*steps, nn.Flatten(), nn.Linear(384, outputs))


class Encoder(nn.Module):
    """MiniLM and a head. Of the encoder, the last projection of attention is trained."""

    def __init__(self, _, outputs):
        from transformers import AutoModel

        super().__init__()
        options = {"add_pooling_layer": False, "attn_implementation": "eager"}
        self.body = AutoModel.from_pretrained(readers.ENCODER, **options).requires_grad_(False)
        self.body.encoder.layer[-1].attention.output.dense.requires_grad_()
        self.head = nn.Linear(384, outputs)

    def forward(self, tokens):
        live = (tokens != 0).float()
        mask = (live[:, None, None] - 1) * 1e9
        states = self.body.encoder(self.body.embeddings(tokens), mask).last_hidden_state
        return self.head((states * live[..., None]).sum(1) / live.sum(1, keepdim=True))


class Scaled(nn.Module):
    """Gives the outputs their units."""

    def forward(self, x):
        return x * UNITS.to(x)


UNITS = torch.tensor([1000.0, 1.0, 0.001])


def in_units(make):
    return lambda *sizes: make(*sizes).append(Scaled())


def unitless_loss(output, y):
    return ((output - y) / UNITS).square().mean()


def standardised(values):
    values = torch.as_tensor(values).float()
    return (values - values.mean(0)) / values.std(0)


def known_classes(x, y, classes):
    """The others' examples are the unfamiliar ones."""
    return x[y < classes], y[y < classes], x[y >= classes][:500]


def garments(folder):
    return known_classes(*readers.clothes(folder)[0], 7)


def kinds_of_garment(folder):
    """Whether each is a top, has long sleeves, and is for the legs or feet."""
    x, y, unfamiliar = garments(folder)
    kinds = ([0, 2, 4, 6], [2, 4, 6], [1, 5])
    return x, torch.stack([torch.isin(y, torch.tensor(k)) for k in kinds], 1).float(), unfamiliar


def intents(folder):
    return known_classes(*readers.banking_tokens(folder)[0], 16)


def bags_of_words(folder):
    x, y = readers.banking_words(folder)[0]
    return known_classes(torch.zeros(len(x), readers.VOCABULARY).scatter(1, x, 1)[:, 1:400], y, 16)


def next_letters(folder):
    x, y = (part[::9][:9000] for part in readers.characters(folder)[0])
    windows, made_up = x[:, :4], torch.randint(65, (500, 4))
    return F.one_hot(windows, 65).float(), y[:, 3], F.one_hot(made_up, 65).float()


def spirals(_):
    y, radii = torch.randint(3, (4000,)), torch.rand(4000)
    angles = 4 * radii + 2 * math.pi * y / 3 + 0.45 * torch.randn(4000)
    x = 2 * radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1)
    return x, y, 5 * F.normalize(torch.randn(500, 2))


def hastie(_):
    """Whether ten normal numbers are large (Hastie et al. 2009, example 10.2)."""
    x = torch.randn(5000, 10)
    return x, (x.square().sum(1) > 9.34).long(), 2 * torch.randn(500, 10) + 2


def noisy(y, noise):
    y = standardised(y.reshape(len(y), -1))
    return y + torch.as_tensor(noise) * torch.randn_like(y)


def friedman(number, noise, _):
    from sklearn import datasets

    x, y = getattr(datasets, f"make_friedman{number}")(6000, random_state=0)
    return standardised(x), noisy(y, noise)


def branin(_):
    a, b = (x := torch.rand(4000, 2)).T * 15 - torch.tensor([[5], [0]])
    valley = b - 5.1 * a**2 / (4 * math.pi**2) + 5 * a / math.pi - 6
    return standardised(x), noisy(valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos(), 0.05)


def arm(_):
    """Where the end of a flat arm with four joints is."""
    angles = (x := torch.randn(6000, 4)).cumsum(1) * 0.6
    return x, noisy(torch.stack([angles.cos().sum(1), angles.sin().sum(1)], 1), [0.05, 0.25])


def sensors(_):
    a, b, c = (x := torch.randn(6000, 6)).T[:3]
    return x, UNITS * noisy(torch.stack([a * b, c.tanh() + a, b.abs() - c], 1), [0.1, 0.4, 0.2])


def uneven_noise(_):
    x = torch.rand(4000, 1) * 4 - 2
    return x, x * (2 * x).cos() + (0.15 + 0.1 * x.abs()) * torch.randn_like(x)


def plane(_):
    x = torch.randn(3000, 40)
    return x, noisy(x @ torch.randn(40), 0.5)


def hidden_patches(rows, folder):
    """The mean brightness of some bands of a garment's lower half, from its upper half."""
    x = readers.clothes(folder)[0][0][:8000].clone()
    y = x[:, 0, 14:26].reshape(len(x), rows, -1).mean(2)
    x[:, :, 14:] = 0
    return x, standardised(y)


def question_lengths(folder):
    x, _ = readers.banking_tokens(folder)[0]
    return x, standardised([[math.log(len(text))] for text in readers.banking(folder)[0][0]])


classifier, regression = partial(trained, "categorical"), partial(trained, "gaussian")
smoothed = partial(F.cross_entropy, label_smoothing=0.1)
tanh = partial(perceptron, activation=nn.Tanh)

# Each is a function of the data's folder. The numbers are of examples and steps, and the rate.
CLASSIFIERS = {
    "garments, linear": partial(classifier, garments, perceptron(), 4000, 400, 1e-3),
    "garments": partial(classifier, garments, perceptron(100), 4000, 300, 1e-3),
    "garments, few": partial(classifier, garments, perceptron(100, 100), 500, 2000, 2e-3),
    "garments, smoothed": partial(classifier, garments, tanh(100), 2000, 800, 1e-3, loss=smoothed),
    "garments, mislabelled": partial(classifier, garments, tanh(100), 800, 2500, 2e-3, wrong=0.2),
    "garments, convnet": partial(classifier, garments, convnet, 4000, 500, 3e-3),
    "garments, convnet, few": partial(classifier, garments, convnet, 400, 1200, 3e-3),
    "kinds, three labels": partial(
        trained, "bernoulli", kinds_of_garment, tanh(64), 600, 1200, 2e-3
    ),
    "intents, words": partial(classifier, bags_of_words, perceptron(64), 800, 500, 3e-3),
    "intents, MiniLM": partial(classifier, intents, Encoder, 600, 60, 3e-3),
    "intents, MiniLM, few": partial(classifier, intents, Encoder, 128, 150, 1e-2),
    "letters": partial(classifier, next_letters, perceptron(64), 4000, 400, 3e-3),
    "spirals": partial(classifier, spirals, tanh(48, 48), 1000, 1500, 1e-2),
    "spheres, few": partial(classifier, hastie, perceptron(64, 64), 300, 1500, 3e-3),
}
REGRESSIONS = {
    "Friedman 2": partial(regression, partial(friedman, 2, 0.2), perceptron(64), 2000, 1000, 3e-3),
    "Friedman 3": partial(regression, partial(friedman, 3, 0.3), tanh(40, 40), 1000, 800, 5e-3),
    "Friedman 3, few": partial(
        regression, partial(friedman, 3, 0.3), perceptron(100, 100), 120, 3000, 5e-3
    ),
    "Branin": partial(regression, branin, tanh(64, 64), 300, 2500, 1e-2),
    "uneven noise": partial(regression, uneven_noise, tanh(32, 32), 500, 1000, 1e-2),
    "plane, linear": partial(regression, plane, perceptron(), 150, 1000, 2e-2),
    "arm, two outputs": partial(regression, arm, perceptron(64, 64), 2500, 1500, 5e-3),
    "three units": partial(
        regression, sensors, in_units(tanh(64, 64)), 2500, 1500, 1e-2, loss=unitless_loss
    ),
    "three units, few": partial(
        regression, sensors, in_units(perceptron(96, 96)), 150, 2000, 5e-3, loss=unitless_loss
    ),
    "bands, four outputs": partial(
        regression, partial(hidden_patches, 4), perceptron(64), 4000, 400, 1e-3
    ),
    "brightness, convnet": partial(
        regression, partial(hidden_patches, 1), convnet, 3000, 400, 3e-3
    ),
    "brightness, convnet, few": partial(
        regression, partial(hidden_patches, 1), convnet, 300, 1200, 3e-3
    ),
    "lengths, MiniLM": partial(regression, question_lengths, Encoder, 600, 80, 3e-3),
}
