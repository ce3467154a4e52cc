"""A guard against overfitting: on data that comes again, each matrix is pulled towards zero.

If an epoch has n steps, the whole data's gradient has a sampling error of 1/√n of a batch's. A pull
of a share of that outweighs what only chance supports, as in the square-root lasso (Belloni et al.
2011). It has the gradient's own scale, so it fades as a fit without noise converges.
"""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from ekfac.optim.autokfac.repeats import Repeats
from ekfac.optim.autokfac.trust import Errors
from ekfac.options import number
from ekfac.saved import count, each, read

_STANDARD_ERRORS = 0.45  # with a third, noisy tables overfit; with 0.6, images underfit
_LEAST_EPOCH = 2  # a batch that is half of the data has too little noise to measure by
_WEIGHTS_AN_ERROR = 2  # a net with fewer cannot learn its errors by heart
# Shares of the largest size that errors have had. Below the one there is too little noise to fear,
# and above the other the guard is whole.
_SLIGHT, _LARGE = 0.15, 0.3
_NEAR = 0.7  # one batch's errors are seldom below this share of the mean by chance
_MEMORY = 0.7  # the weight of the old errors at a refresh


@dataclass
class Guard:
    """What the pull is measured by.

    Attributes:
        sizes, squares: Running means of a batch's `Errors`.
        largest_error: Their largest ratio so far. The ratio is the size of an error where there
            is one, so it stays large while a classifier makes any mistakes.
    """

    repeats: Repeats = field(default_factory=Repeats)
    sizes: float = 0.0
    squares: float = 0.0
    largest_error: float = 0.0

    def note(self, errors: Errors) -> None:
        gain = 1 - _MEMORY if self.largest_error else 1
        self.sizes += gain * (errors.sizes - self.sizes)
        self.squares += gain * (errors.squares - self.squares)
        self.largest_error = max(self.largest_error, self.squares / self.sizes)

    @property
    def remaining(self) -> float:
        """The size of an error, as a share of the largest. It is 1 until that is known."""
        return self.squares / self.sizes / self.largest_error if self.sizes and self.squares else 1

    def is_near_the_largest(self, errors: Errors) -> bool:
        return errors.squares > _NEAR * self.largest_error * errors.sizes

    def force(self, steps: int, weights: int) -> float:
        """The norm of a matrix's pull over that of its gradient, in a net of so many weights."""
        epoch = self.repeats.epoch
        if not (_LEAST_EPOCH < epoch < steps and self.sizes and self.squares):
            return 0
        error = self.squares / self.sizes
        noise = min((self.remaining - _SLIGHT) / (_LARGE - _SLIGHT), 1)
        room = 1 - _WEIGHTS_AN_ERROR * epoch * self.sizes / error / weights
        return _STANDARD_ERRORS / math.sqrt(epoch) * max(noise, 0) * max(room, 0)

    def save(self) -> str:
        """As one string, since a sharded checkpoint restores only keys that a fresh state has."""
        return json.dumps(asdict(self))

    @classmethod
    def read(cls, where: str, saved: Any) -> "Guard":
        counts = {"first_seen": each(count), "period": count}
        repeats = counts | dict.fromkeys(("remembered", "met", "twins"), number)
        errors = dict.fromkeys(("sizes", "squares", "largest_error"), number)
        try:
            found = read(json.loads(saved), errors | {"repeats": repeats}, where)
            tags = {int(tag): step for tag, step in found["repeats"]["first_seen"].items()}
            return cls(**found | {"repeats": Repeats(**found["repeats"] | {"first_seen": tags})})
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where} is damaged: {error}") from error
