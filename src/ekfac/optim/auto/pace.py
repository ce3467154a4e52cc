"""The share of its full size that AutoKFAC's step takes, when no rate is given."""

import math
from dataclasses import dataclass

from torch import Tensor

_WARM_UP = 10
_HORIZON = 300  # the step by which the decay, 1 / √(1 + step / this), has begun to tell
_LIMIT_MEMORY = 0.5  # the weight of the old measurement at a refresh
# A measurement can be misled, for example by a small extra head. It may not stall the run.
_LEAST_LIMIT = 1 / 32
# Noise gives gradients a cosine near 0 with the momentum, and jumping to and fro across a valley
# one near -1. Below this the step shrinks, and above it grows back.
_OVERSHOOTING = -0.7
_CALMING_RATE = 0.05  # in the logarithm of the step, for each step
_CALMEST = 1e-4
_DAMPING, _LEAST_DAMPING = 1e-4, 1e-6  # as shares of a factor's mean eigenvalue
_GRADIENT_DAMPING = 1e-2  # a few gradients say less of the small eigenvalues than many rows do
_LONGEST_MEMORY = 4  # times the momentum's own


@dataclass
class Pace:
    """A warm-up and a decay that need no horizon, times two factors that are measured.

    The measurements are read back from the device on refreshes only.

    Attributes:
        excess: How many times too far a full step would move the predictions. 0 until measured.
        calm: Falls below 1 while the steps overshoot. That happens when there is little noise,
            which also calls for more momentum and less damping.
        agreement: Since the last refresh, the sum of what `note` was told.
    """

    excess: float = 0.0
    calm: float = 1.0
    agreement: Tensor | float = 0.0

    def share(self, step: int) -> float:
        """For a step that is counted from 1."""
        schedule = min(step / _WARM_UP, 1) / math.sqrt(1 + (step - 1) / _HORIZON)
        return schedule * self.calm * self.limit

    @property
    def limit(self) -> float:
        return max(1 / max(self.excess, 1), _LEAST_LIMIT)

    def momentum(self, given: float) -> float:
        return 1 - (1 - given) * max(math.sqrt(self.calm), 1 / _LONGEST_MEMORY)

    def damping(self, from_gradient: bool) -> float:
        return max((_GRADIENT_DAMPING if from_gradient else _DAMPING) * self.calm, _LEAST_DAMPING)

    def note(self, cosine: Tensor) -> None:
        """Takes a step's mean cosine of the gradients with the earlier momenta."""
        self.agreement = cosine - _OVERSHOOTING + self.agreement

    def refresh(self, excess: float) -> None:
        logarithm = math.log(self.calm) + _CALMING_RATE * float(self.agreement)
        self.calm, self.agreement = max(math.exp(min(logarithm, 0)), _CALMEST), 0.0
        if math.isfinite(excess):
            self.excess = excess + (self.excess - excess) * (_LIMIT_MEMORY if self.excess else 0)

    def save(self) -> dict[str, float]:
        return vars(self) | {"agreement": float(self.agreement)}
