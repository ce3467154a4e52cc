"""How far a step goes: each parameter's full step, and the scale that all of them take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import is_sharded, local
from ekfac.layers.block import Block
from ekfac.linalg.precision import read_together, working_dtype

FULL_RATE = 0.007

WARM_UP = 10
_HORIZON = 300  # the step by which the decay, 1 / √(1 + step / this), has begun to tell
_TRUST_MEMORY = 0.5  # the weight of the old measurement at a refresh
# A measurement can be misled, for example by a small extra head. It may not stall the run.
_LEAST_TRUST = 1 / 32
# Noise gives gradients a cosine near 0 with the momentum, and jumping to and fro across a valley
# one near -1. Below this the step shrinks, and above it grows back.
_OVERSHOOTING = -0.7
_CALMING_RATE = 0.05  # in the logarithm of the step, for each step
_CALMEST = 1e-4
_DAMPING, _LEAST_DAMPING = 1e-4, 1e-6  # as shares of a factor's mean eigenvalue
_GRADIENT_DAMPING = 1e-2  # a few gradients say less of the small eigenvalues than many rows do
_NOISY_POWER, _CALM_POWER = 1 / 8, 1 / 4
_LONGEST_MEMORY = 4  # times the momentum's own
# A step of set size goes no faster for its momentum, which only makes it late when the target
# turns, as a GAN's does. That shows in a cosine that stays positive, or one that swings while the
# errors stay as they are. Either of these leaves no momentum.
_STEADY_DRIFT, _FULL_SWING = 2 / 3, 0.3
_ABOVE_NOISE = 1 / 3  # the root mean square of a cosine whose swings mean something
_PLAIN_DRIFT = 1 / 4  # more than noise gives over the steps between two refreshes
FIRST_DRIFT = 16  # steps. Every run starts with one, while its momentum is being gathered
_FIRST_SWING = 3 * FIRST_DRIFT  # the end of that drift is a swing too


def warm_up_and_decay(step: Tensor) -> Tensor:
    """A schedule that needs no horizon, for a step that is counted from 1."""
    return step.clamp(max=WARM_UP) * (_HORIZON**0.5 / WARM_UP) / (step + (_HORIZON - 1)).sqrt()


class Cosines(NamedTuple):
    """Sums since the last refresh, of the layers' mean cosine between gradient and momentum."""

    total: float = 0.0
    squares: float = 0.0
    steps: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.steps if self.steps else 0

    @property
    def rms(self) -> float:
        return math.sqrt(self.squares / self.steps) if self.steps else 1

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self.rms**2 - self.mean**2, 0)) if self.steps else 0


@dataclass
class Scales:
    """The measured factors of a step. They change on refreshes only.

    Attributes:
        excess: How many times too far a full step would move the predictions. 0 until measured.
        oscillation_scale: Falls below 1 while the steps overshoot. That happens when there is
            little noise, which also calls for more momentum, less damping and a fuller root.
        drift: The mean cosine of the gradient with the momentum, if that is positive.
        swing: That cosine's standard deviation, where the target seems to move.
    """

    excess: float = 0.0
    oscillation_scale: float = 1.0
    drift: float = 0.0
    swing: float = 0.0

    @property
    def trust_scale(self) -> float:
        return max(1 / max(self.excess, 1), _LEAST_TRUST)

    @staticmethod
    def schedule(step: int) -> float:
        return float(warm_up_and_decay(torch.tensor(step, dtype=torch.float64, device="cpu")))

    def lr_scale(self, step: int) -> float:
        return self.schedule(step) * self.oscillation_scale * self.trust_scale

    def momentum(self, given: float) -> float:
        raised = 1 - (1 - given) * max(math.sqrt(self.oscillation_scale), 1 / _LONGEST_MEMORY)
        return raised * max(1 - self.drift / _STEADY_DRIFT - self.swing / _FULL_SWING, 0)

    @property
    def noise(self) -> float:
        """From 0 to 1. A drift and an overshoot both show a gradient that is more than noise."""
        return self.oscillation_scale * max(1 - self.drift / _PLAIN_DRIFT, 0)

    def damping(self, from_gradient: bool) -> float:
        full = _GRADIENT_DAMPING if from_gradient else _DAMPING
        return max(full * self.oscillation_scale, _LEAST_DAMPING)

    @property
    def output_power(self) -> float:
        """Of G's inverse. With noise, its weak directions hold little else, and are raised less."""
        return _CALM_POWER + (_NOISY_POWER - _CALM_POWER) * self.oscillation_scale

    def refresh(self, cosines: Cosines, excess: float, step: int, errors_stay: bool) -> None:
        is_moving = step > _FIRST_SWING and errors_stay and cosines.rms > _ABOVE_NOISE
        self.drift = max(cosines.mean, 0) if step > FIRST_DRIFT else 0
        self.swing = cosines.deviation if is_moving else 0
        agreement = cosines.total - _OVERSHOOTING * cosines.steps
        logarithm = math.log(self.oscillation_scale) + _CALMING_RATE * agreement
        self.oscillation_scale = max(math.exp(min(logarithm, 0)), _CALMEST)
        if math.isfinite(excess):
            self.excess = excess + (self.excess - excess) * (_TRUST_MEMORY if self.excess else 0)


# The root mean square of each parameter's full step, as a multiple of the rate.

# Adam's steps have a root mean square near a quarter of its rate. Biases need more than that to
# reach a mean that is far from zero.
ADAM_SIZE = 6.0
# At that size, a lookup table with torch's unit variance would hardly leave its random start.
_UNIT_TABLE_SIZE = 20.0

# A matrix moves by this times the rate times the usual size of its weights.
_GAIN = 10.0
_LEAST_FAN_IN = 32  # a first layer with a handful of inputs would otherwise take huge steps
_SMALLEST, _LARGEST = 1 / 2, 4  # the range of weights, as multiples of the usual, that is normal


def adam_size(table_rms: float | None) -> float:
    """For a lookup table of this root mean square, or with None for any other parameter."""
    return max(ADAM_SIZE, _UNIT_TABLE_SIZE * min(table_rms or 0, 1))


def matrix_size(block: Block, weight_rms: float | None) -> float:
    """An update's effect on the output grows as the root of the fan-in.

    Weights that are smaller than usual for that, as in a zeroed adapter, start gently. Steps keep
    up with those that are larger.
    """
    shape = block.shape
    assert shape is not None
    fan_in = shape.outputs if block.description.one_hot else shape.inputs
    usual = max(fan_in, _LEAST_FAN_IN) ** -0.5
    # The bound of uniform weights, which torch draws from ±1/√fan_in.
    bound = usual if weight_rms is None else math.sqrt(3) * weight_rms
    return _GAIN * max(min(max(bound, _SMALLEST * usual), usual), bound / _LARGEST)


@torch.no_grad()
def weight_rms(parameters: Sequence[Tensor], ranks: RankGroup) -> list[float]:
    """Each weight's root mean square, in one read. If they are sharded, every rank must ask."""
    weights = list(map(local, parameters))
    norms = read_together(
        [torch.linalg.vector_norm(w, dtype=working_dtype(w.dtype)) for w in weights]
    )
    sizes: Sequence[float] = [weight.numel() for weight in weights]
    if any(map(is_sharded, parameters)):
        totals = ranks.add_numbers([*(norm**2 for norm in norms), *sizes])
        norms, sizes = list(map(math.sqrt, totals[: len(norms)])), totals[len(norms) :]
    return [norm / math.sqrt(size) for norm, size in zip(norms, sizes, strict=True)]
