"""Each reader takes the data folder, and gives (inputs, targets) to train on and to hold out."""

import csv
import math
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

POSITIONS = 64
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
VOCABULARY = 1500
TOKENS = 16
HELD_OUT = 2048


def find(folder, name):
    if folder is None or not (path := Path(folder, name)).exists():
        raise SystemExit(
            f"{name} is missing: run python -m benchmarks.programs.fetch_data DIR, and pass --data "
            "DIR."
        )
    return path


def digits(folder):
    arrays = np.load(find(folder, "mnist.npz"))
    return [
        (
            torch.tensor(arrays[f"{part}_x"]).reshape(-1, 1, 28, 28) / 255,
            torch.tensor(arrays[f"{part}_y"]).long(),
        )
        for part in ("train", "test")
    ]


def pixels(folder):
    return [(images.flatten(1),) * 2 for images, _ in digits(folder)]


def clothes(folder):
    arrays = np.load(find(folder, "fashion_mnist.npz"))
    mean, deviation = float(arrays["train_x"].mean()), float(arrays["train_x"].std())
    return [
        (
            (torch.tensor(arrays[f"{part}_x"]).reshape(-1, 1, 28, 28) - mean) / deviation,
            torch.tensor(arrays[f"{part}_y"]).long(),
        )
        for part in ("train", "test")
    ]


def small_clothes(folder):
    parts = (F.avg_pool2d(images, 2) for images, _ in clothes(folder))
    return [(part, part) for part in (next(parts), next(parts)[:4096])]


def montage(folder):
    """The colour at each point of one picture, made of 16 garments. A tenth is held out."""
    tiles = clothes(folder)[1][0][:16].view(4, 4, 28, 28).transpose(1, 2).reshape(1, 1, 112, 112)
    picture = F.interpolate(tiles, scale_factor=2, mode="bicubic").view(-1, 1)
    points = torch.cartesian_prod(*[torch.linspace(-1, 1, 224)] * 2)
    order = torch.randperm(len(points), generator=torch.Generator().manual_seed(0))
    return [(points[rows], picture[rows]) for rows in order.tensor_split([len(order) * 9 // 10])]


def windows(codes, positions):
    """Next-token pairs. The last tenth of the text is held out."""
    cut = len(codes) * 9 // 10
    train = codes[:cut].unfold(0, positions + 1, 1)
    held_out = codes[cut:].unfold(0, positions + 1, positions)
    return [(part[:, :-1], part[:, 1:]) for part in (train, held_out)]


def characters(folder):
    text = find(folder, "tinyshakespeare.txt").read_bytes()
    return windows(torch.tensor(list(text)).unique(return_inverse=True)[1], POSITIONS)


def split_words(text):
    return re.findall(r"[a-z']+|[^a-z'\s]", text.lower())


def commonest(words):
    """A code for each common word. 0 stands for all the others."""
    ranked = Counter(words).most_common(VOCABULARY - 1)
    return {word: code for code, (word, _) in enumerate(ranked, start=1)}


def words(folder):
    text = split_words(find(folder, "tinyshakespeare.txt").read_text("utf-8"))
    codes = commonest(text)
    return windows(torch.tensor([codes.get(word, 0) for word in text]), 35)


def banking(folder):
    """Each part's questions, and the numbers of their intents."""
    parts = []
    for part in ("train", "test"):
        with find(folder, f"banking77_{part}.csv").open(encoding="utf-8", newline="") as file:
            parts.append([(row["text"], row["category"]) for row in csv.DictReader(file)])
    intents = sorted({intent for _, intent in parts[0]})
    return [
        ([text for text, _ in rows], torch.tensor([intents.index(name) for _, name in rows]))
        for rows in parts
    ]


def banking_tokens(folder):
    from transformers import AutoTokenizer

    parts, tokenizer = banking(folder), AutoTokenizer.from_pretrained(ENCODER)
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    return [(torch.tensor(tokenizer(texts, **options).input_ids), y) for texts, y in parts]


def banking_words(folder):
    parts = banking(folder)
    codes = commonest(split_words(" ".join(parts[0][0])))

    def encode(text):
        return ([codes.get(word, 0) for word in split_words(text)] + [0] * TOKENS)[:TOKENS]

    return [(torch.tensor(list(map(encode, texts))), y) for texts, y in parts]


def table(folder, standardised):
    """Friedman's first regression problem (1991), times ten, with three idle columns.

    The training targets have his noise. The held-out ones have none.
    """
    generator = torch.Generator().manual_seed(0)
    x = torch.rand(24_000, 8, generator=generator)
    a, b, c, d, e = x.T[:5, :, None]
    y = 100 * (math.pi * a * b).sin() + 200 * (c - 0.5) ** 2 + 100 * d + 50 * e
    y[:20_000] += 10 * torch.randn(20_000, 1, generator=generator)
    x, y = (x - 0.5) * 12**0.5, (y - y.mean()) / y.std() if standardised else y
    return list(zip(x.split(20_000), y.split(20_000), strict=True))


def poisson_solution(points):
    x, y = (math.pi * points).unbind(-1)
    return ((2 * x).sin() * y.sin())[:, None]


def poisson(folder):
    """512 points inside the unit square and 128 on its edge, as one example; and a grid."""
    generator = torch.Generator().manual_seed(0)
    points = torch.rand(640, 2, generator=generator)
    for side, edge in enumerate(points[512:].chunk(4)):
        edge[:, side % 2] = side // 2
    grid = torch.cartesian_prod(*[torch.linspace(0, 1, 64)] * 2)
    return [(part[None], poisson_solution(part)[None]) for part in (points, grid)]


def last_held_out(inputs, targets):
    return [(inputs[rows], targets[rows]) for rows in (slice(-HELD_OUT), slice(-HELD_OUT, None))]


def particles(folder):
    """The places and charges of six particles in a plane, and the softened forces on them."""
    states = torch.randn(40_000, 6, 3, generator=torch.Generator().manual_seed(0))
    places, charges = states[..., :2], states[..., 2:]
    gaps = places[:, :, None] - places[:, None]
    fields = charges[:, None] * gaps / (gaps.square().sum(-1, keepdim=True) + 0.3) ** 1.5
    return last_held_out(states, charges * fields.sum(2))
