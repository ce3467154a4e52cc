"""Each workload is a model, its data, its loss, and the steps that AdamW is given."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import models
import numpy as np
import torch
import torch.nn.functional as F

POSITIONS = 64
SOURCES = {
    "mnist.npz": "MNIST, as uint8 arrays train_x, train_y, test_x and test_y",
    "fashion_mnist.npz": "Fashion-MNIST, as uint8 arrays train_x, train_y, test_x and test_y",
    "tinyshakespeare.txt": "data/tinyshakespeare/input.txt of karpathy/char-rnn",
}


def read_pixels(path):
    arrays = np.load(path)
    pixels = [torch.tensor(arrays[key]).reshape(-1, 784) / 255 for key in ("train_x", "test_x")]
    return [(part, part) for part in pixels]


def read_labelled(path):
    arrays = np.load(path)
    mean, deviation = float(arrays["train_x"].mean()), float(arrays["train_x"].std())
    return [
        (
            (torch.tensor(arrays[f"{part}_x"]).reshape(-1, 1, 28, 28) - mean) / deviation,
            torch.tensor(arrays[f"{part}_y"]).long(),
        )
        for part in ("train", "test")
    ]


def read_text(path):
    codes = torch.tensor(list(path.read_bytes())).unique(return_inverse=True)[1]
    cut = len(codes) * 9 // 10
    train = codes[:cut].unfold(0, POSITIONS + 1, 1)
    held_out = codes[cut:].unfold(0, POSITIONS + 1, POSITIONS)
    return [(windows[:, :-1], windows[:, 1:]) for windows in (train, held_out)]


def pixel_loss(logits, pixels):
    return F.binary_cross_entropy_with_logits(logits, pixels, reduction="sum") / len(pixels)


def class_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, -2), labels.flatten())


@dataclass(frozen=True)
class Workload:
    model: Callable
    batch: int
    budget: int
    file: str = "fashion_mnist.npz"
    read: Callable = read_labelled
    loss: Callable = class_loss
    likelihood: str = "categorical"

    def load(self, directory, device):
        """Returns the training pair and the held-out pair of (inputs, targets)."""
        if directory is None or not (path := Path(directory, self.file)).exists():
            raise SystemExit(f"Pass --data DIR, where DIR/{self.file} is {SOURCES[self.file]}.")
        return [(x.to(device), y.to(device)) for x, y in self.read(path)]

    def random_batch(self, device, scale=1):
        size = self.batch * scale
        if self.read is read_pixels:
            return (torch.rand(size, 784, device=device),) * 2
        if self.read is read_text:
            return tuple(torch.randint(65, (2, size, POSITIONS), device=device))
        images = torch.randn(size, 1, 28, 28, device=device)
        return images, torch.randint(10, (size,), device=device)


MAIN = {
    "autoencoder": Workload(
        models.autoencoder, 500, 1500, "mnist.npz", read_pixels, pixel_loss, "bernoulli"
    ),
    "resnet": Workload(models.resnet, 128, 550),
    "gpt": Workload(models.GPT, 32, 700, "tinyshakespeare.txt", read_text),
}
OTHERS = {
    "mlp": Workload(models.mlp, 256, 1500),
    "mobilenet": Workload(models.mobilenet, 128, 600),
    "vit": Workload(models.VisionTransformer, 128, 700),
    "gated": Workload(models.gated_convnet, 32, 600, "tinyshakespeare.txt", read_text),
}
WORKLOADS = MAIN | OTHERS
