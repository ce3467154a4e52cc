"""Nets that are trained again on random halves of their data, which scores should predict."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import spearmanr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.programs.attribution import LanguageModel, convnet, each_loss, perceptron
from benchmarks.workloads import readers

HALVES, QUERIES = 64, 100


def digits(folder):
    arrays = np.load(readers.find(folder, "mnist.npz"))
    return [
        (torch.tensor(arrays[f"{part}_x"])[:, None] / 255, torch.tensor(arrays[f"{part}_y"]).long())
        for part in ("train", "test")
    ]


def bags_of_words(folder):
    return [
        (torch.zeros(len(x), readers.VOCABULARY).scatter_(1, x, 1), y)
        for x, y in readers.banking_words(folder)
    ]


def intents():
    return nn.Sequential(nn.Linear(readers.VOCABULARY, 64), nn.Tanh(), nn.Linear(64, 77))


class Recipe(NamedTuple):
    make: Callable
    read: Callable
    examples: int
    epochs: int
    rate: float
    batch: int = 64
    pretraining: int = 0  # on this many other examples


RECIPES = {
    "mlp": Recipe(perceptron, readers.clothes, 2048, 6, 1e-3),
    "mlp-confident": Recipe(perceptron, digits, 1024, 40, 1e-3),
    "convnet": Recipe(convnet, readers.clothes, 2048, 6, 3e-3),
    "intents-confident": Recipe(intents, bags_of_words, 2048, 30, 1e-2),
    "language": Recipe(LanguageModel, readers.characters, 768, 2, 1e-3, 32, 20_000),
    "mlp-few": Recipe(perceptron, readers.clothes, 256, 20, 1e-3),
    "mlp-many": Recipe(perceptron, readers.clothes, 8192, 6, 1e-3, 128),
    "language-few": Recipe(LanguageModel, readers.characters, 64, 4, 1e-3, 8, 20_000),
    # These play no part in choosing any default.
    "convnet-confident": Recipe(convnet, digits, 1024, 24, 3e-3),
    "intents": Recipe(intents, bags_of_words, 2048, 6, 1e-2),
}


def trained(start, data, epochs, rate, batch):
    net = copy.deepcopy(start)
    optimizer = torch.optim.AdamW(net.parameters(), rate, fused=True)
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(data)).split(batch)]
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for rows in batches:
        x, y = data[rows]
        each_loss(net(x), y).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return net.eval()


@dataclass
class Retrained:
    net: nn.Module
    train: TensorDataset
    queries: TensorDataset
    batch: int
    halves: torch.Tensor  # (half, example): which it holds
    losses: torch.Tensor  # (query, half)

    @classmethod
    def of(cls, name, folder, device):
        recipe = RECIPES[name]
        torch.manual_seed(0)

        def drawn(part, count):
            rows = torch.randperm(len(part[0]))[:count]
            return TensorDataset(*(t[rows].to(device) for t in part))

        pool, unseen = recipe.read(folder)
        start, train, held_out = recipe.make(), drawn(pool, recipe.examples), drawn(unseen, QUERIES)
        start.to(device)
        if recipe.pretraining:
            start = trained(start, drawn(pool, recipe.pretraining), 1, 3e-3, recipe.batch)
        schedule, (x, y) = (recipe.epochs, recipe.rate, recipe.batch), held_out.tensors
        halves = torch.rand(HALVES, len(train)).argsort(1) < len(train) // 2
        nets = (trained(start, TensorDataset(*train[half]), *schedule) for half in halves)
        losses = torch.stack([each_loss(net(x).detach().double(), y).cpu() for net in nets], 1)
        return cls(trained(start, train, *schedule), train, held_out, recipe.batch, halves, losses)

    @classmethod
    def cached(cls, name, folder, device, cache):
        path = Path(cache, f"{name}.pt")
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(cls.of(name, folder, device), path)
        return torch.load(path, device, weights_only=False)

    @property
    def loader(self):
        return DataLoader(self.train, self.batch)

    def lds(self, scores):
        """The linear datamodeling score of Park et al. (2023), as a mean over the queries."""
        predicted = -scores.cpu().double() @ self.halves.cpu().double().T
        pairs = zip(predicted, self.losses.cpu(), strict=True)
        return float(np.mean([spearmanr(*pair).statistic for pair in pairs]))
