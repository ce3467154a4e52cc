"""What a classifier's logits are divided by. docs/curvature.md gives the reasons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.curvature.laplace.totals import Totals

# How much the training loss may rise: by the floor, and in all.
_FLOOR_BUDGET, _BUDGET = 0.005, 0.008
_UNSEEN = 4.0  # how many times a training example's variance an unseen one may have
_LEAST_LOSS = 1e-8  # a smaller one is rounding
_LOWEST, _STEP, _STEPS = -2.0, 0.1, 71  # the logarithms at which losses are tabulated
_TABLE_ELEMENTS = 2**22


@dataclass(frozen=True)
class Temperature:
    """max(floor, slope √v), for a target whose logits have the variance v."""

    floor: float
    slope: float

    def __call__(self, spreads: Tensor) -> Tensor:
        return (self.slope**2 * spreads).clamp(min=self.floor**2).sqrt()


class Targets(NamedTuple):
    """All that the choice of a temperature needs to know of some targets, on the CPU."""

    losses: Tensor  # (target, temperature)
    spreads: Tensor
    margins: Tensor  # by which the likeliest class leads

    @classmethod
    @torch.no_grad()
    def of(cls, prediction: Prediction, spreads: Tensor) -> "Targets":
        """Those that have a label, and whose spread was found."""
        chosen = prediction.live_among(spreads.isfinite() & prediction.losses().isfinite())
        logits, labels = prediction.values[chosen].to(spreads), prediction.labels[chosen]
        temperatures = (torch.arange(_STEPS).to(logits) * _STEP + _LOWEST).exp()
        losses = []
        for some in temperatures.split(max(_TABLE_ELEMENTS // max(logits.numel(), 1), 1)):
            cooled = logits / some.view(-1, *[1] * logits.ndim)
            repeated = labels.expand(len(some), *labels.shape)
            losses.append(Prediction(prediction.likelihood, cooled, None, repeated).losses())
        margins = logits.abs() if logits.ndim == 1 else -logits.topk(2).values.diff()[:, 0]
        return cls(*(t.cpu().double() for t in (torch.cat(losses).T, spreads[chosen], margins)))

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def loss(self, temperatures: Tensor) -> Tensor:
        """The mean, for each column of (target, choice)."""
        places = ((temperatures.log() - _LOWEST) / _STEP).clamp(0, _STEPS - 1.001)
        below, above = (self.losses.gather(1, places.long() + step) for step in (0, 1))
        return below.lerp(above, places.frac()).mean(0)

    def slopes(self, count: int) -> Tensor:
        """From one that touches no target, to one that heats nearly all."""
        deviations = self.spreads.sqrt().clamp(min=1e-15)
        least, most = 0.05 / deviations.max(), 50 / deviations.median()
        return torch.linspace(least.log(), most.log(), count, device="cpu").exp().double()


def safe_floor(totals: Totals) -> float:
    """The highest temperature that is sure to keep the training loss within its budget.

    The loss rises most if all targets have the same, and all their wrong classes the same odds.
    A temperature T takes those odds to their T-th root.
    """
    loss = max(float(totals.losses.sum() / totals.targets.sum()), _LEAST_LOSS)
    now, allowed = (
        math.expm1(min(x, 50)) / (totals.classes - 1) for x in (loss, loss + _FLOOR_BUDGET)
    )
    return math.log(now) / math.log(allowed) if allowed < 0.5 else 1.0


def within_budget(floor: float, training: Targets) -> Temperature:
    """The steepest that the training loss allows."""
    plain = training.loss(torch.ones_like(training.spreads)[:, None])
    # A net with no loss left is overconfident, or flawless. Any other may be underconfident, and
    # must stay within its budget on examples that are less familiar than these.
    spreads = training.spreads * _UNSEEN ** (plain / (plain + _BUDGET))
    slopes = training.slopes(256)
    losses = training.loss((slopes * spreads.sqrt()[:, None]).clamp(min=floor))
    allowed = slopes[(losses <= plain + _BUDGET).cumprod(0).bool()]
    return Temperature(floor, float(allowed[-1]) if len(allowed) else 0.0)


def likeliest(held_out: Targets) -> Temperature:
    """It counts half a mistake more than it has seen, or data without one would ask for 0."""
    floors = torch.arange(_LOWEST, _LOWEST + _STEP * _STEPS, _STEP / 4, device="cpu").double().exp()
    found = []
    for slope in [0.0, *held_out.slopes(32).tolist()]:
        temperatures = floors.maximum(slope * held_out.spreads.sqrt()[:, None])
        doubt = (held_out.margins[:, None] / temperatures).mean(0) / (2 * len(temperatures))
        loss, best = (held_out.loss(temperatures) + doubt).min(0)
        found.append((float(loss), slope, float(floors[best])))
    _, slope, floor = min(found)
    return Temperature(floor, slope)
