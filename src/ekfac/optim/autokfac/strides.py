"""One update for several batches, where their gradients are mostly noise.

Each batch of a stride goes into the momentum, and the last one moves the weights. The length
follows from counts and cosines and never from the clock, so runs resume and ranks agree.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from ekfac.layers.block import Block

# The root mean square of the gradient's cosine with the momentum. Noise leaves it near 0, while
# a drift, an overshoot and a target that moves all raise it.
_NOISY, _CLEAR = 0.28, 0.4
_LONGEST = 4
_LEAST_STRIDES = 25  # in the run so far, since early on the gradient turns quickly
# An update costs about as much as the passes over 300 rows, whatever the layers' widths. A stride
# of more rows than this would save less time than its stale gradients lose.
_MOST_ROWS = 1024
# A mean of k batches has 1/√k of the noise, which would allow √k times the step. The steepest
# directions, which are not noise, do not quite.
_STEP_POWER = 0.4
_MEMORY_POWER = 0.7  # the momentum reaches back over more batches, but over fewer updates


@dataclass
class Stride:
    """The batches of one update.

    Attributes:
        length: How many there are to be. It is a power of 2, and changes on refreshes only.
        waiting: Those that are in the momentum, and have not moved the weights yet.
    """

    length: int = 1
    waiting: int = 0

    @property
    def is_first(self) -> bool:
        return not self.waiting

    @property
    def is_last(self) -> bool:
        return self.waiting + 1 >= self.length

    def advance(self) -> None:
        self.waiting = 0 if self.is_last else self.waiting + 1

    def ending_now(self) -> "Stride":
        return Stride(self.waiting + 1, self.waiting)

    @property
    def step_gain(self) -> float:
        return float(self.length**_STEP_POWER)

    def memory(self, momentum: float) -> float:
        """The weight that each batch leaves to the old momentum. Every batch has to count."""
        return max(float(momentum ** (self.length**-_MEMORY_POWER)), 1 - 1 / self.length)

    def following(self, cosine_rms: float, steps: int, rows: float) -> "Stride":
        """The next one, after a refresh that has found these figures."""
        length = self.length * (2 if cosine_rms < _NOISY else 1 if cosine_rms < _CLEAR else 0.5)
        while length > 1 and length > min(_LONGEST, steps / _LEAST_STRIDES, _MOST_ROWS / rows):
            length /= 2
        return Stride(max(int(length), 1))


def rows_a_weight(trained: Mapping[Block, float | None], blocks: list[Block]) -> float:
    """The work of a batch's passes, in rows for each weight that is trained.

    Frozen layers add to the passes and not to the update. Rows that were not seen may be many.
    """
    weights = sum(block.weight.numel() for block in trained)
    work = sum(block.weight.numel() * (rows or _MOST_ROWS) for block, rows in trained.items())
    everything = sum(block.weight.numel() for block in blocks if block.shape)
    return work / weights * everything / weights
