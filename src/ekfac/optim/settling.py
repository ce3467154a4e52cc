"""Deciding when SGLD's preconditioner has settled, so that it can be frozen.

A preconditioner P that follows the position biases the samples, and any fixed one does not. But
one that is frozen while the chain is still on its way fits the wrong place. So the chain watches
log(|P g| / |g|) for its drift g, over windows that end at steps 50, 100, 200 and so on. From
step 200 on, P has settled once the mean of a window is near that of the one before.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ekfac.saved import count, finite, flag, read

_FIRST_WINDOW = 50
# A fixed P that is off by this factor only mixes a little more slowly, whereas waiting leaves the
# draws biased. Two means are also near if they differ by less than the deviation within a window.
_NEAR = math.log(1.5)


@dataclass
class Settling:
    """The evidence so far.

    Attributes:
        sums: Of the logarithms in this window, and of their squares. They stay on the device.
        previous: The mean of the window before.
    """

    steps: int = 0
    is_settled: bool = False
    previous: float = 0.0
    sums: Tensor = field(default_factory=lambda: torch.zeros(2, dtype=torch.float32, device="cpu"))

    def observe(self, before: Tensor, after: Tensor) -> None:
        """Takes |g|² and |P g|². It waits for the device only as a window ends."""
        logarithm = ((after / before).log() / 2).nan_to_num(0, 0, 0).float()
        self.sums = self.sums.to(logarithm.device) + torch.stack([logarithm, logarithm.square()])
        self.steps += 1
        windows, rest = divmod(self.steps, _FIRST_WINDOW)
        if rest or windows.bit_count() > 1:
            return
        mean, square = (self.sums / max(self.steps // 2, _FIRST_WINDOW)).tolist()
        near = max(_NEAR, math.sqrt(max(square - mean**2, 0)))
        self.is_settled = windows > 2 and abs(mean - self.previous) <= near
        self.previous, self.sums = mean, torch.zeros_like(self.sums)

    def save(self) -> tuple[Any, ...]:
        return self.steps, self.is_settled, self.previous, *self.sums.tolist()

    @classmethod
    def load(cls, where: str, saved: Any) -> "Settling":
        if not isinstance(saved, tuple | list) or len(saved) != 5:
            raise ValueError(f"{where} should have five entries, but is {saved!r}")
        schemas: Any = count, flag, finite, finite, finite
        steps, is_settled, previous, *sums = map(read, saved, schemas, [where] * 5)
        return cls(
            steps, is_settled, previous, torch.tensor(sums, dtype=torch.float32, device="cpu")
        )
