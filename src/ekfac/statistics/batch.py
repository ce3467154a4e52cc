"""What a state may ask of the passes that are in `.grad`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ekfac.layers.block import Block
from ekfac.linalg.precision import has_room, overflow_ratio
from ekfac.statistics.calls import Pass, Sums
from ekfac.statistics.grams import input_gram, lookup_squares, output_gram
from ekfac.statistics.rows import Rows
from ekfac.statistics.squared_gradients import SquaredGradients

# A layer whose every gradient is zero still has factors, which are zero too.
_LEAST_ROWS = 2.0**-40


@dataclass(frozen=True)
class Counts:
    """What one block's statistics are means over. With the defaults they are plain sums."""

    examples: float = 1
    rows: float = 1
    input_rows: float = 1  # differs from `rows` under SUA

    @property
    def positions(self) -> float:
        return self.rows / self.examples

    def divisor(self, statistic: str) -> float:
        """The factors are means over rows, and all else is a mean over examples."""
        factors = {"input": self.input_rows, "output": self.rows, "lookups": self.rows}
        return factors.get(statistic, self.examples)


@dataclass(frozen=True, eq=False)
class Batch:
    """One layer's share of the passes that are in `.grad`. States take statistics from it.

    Each statistic is this rank's part of a mean: the library adds the ranks' parts up.
    """

    rows: Rows
    counts: Counts  # over all ranks
    gain: float  # from the gradient that autograd delivered to an example's own
    shared: dict[Any, Any]  # among the batches of the same passes
    earlier: Sums  # of the passes that were summed as they ended

    def factors(self) -> dict[str, Tensor]:
        """The Kronecker factors, as `"input"` (A) and `"output"` (G).

        Each is (group, n, n), or (group, n) on a diagonal side. An output head with a tied
        embedding has one more entry, which the library merges into G before `fold`.
        """
        inputs = input_gram(self.rows, self.shared) / self.counts.input_rows
        if "input" in self.earlier:
            inputs.add_(self.earlier["input"], alpha=1 / self.counts.input_rows)
        return {"input": inputs} | self.output_factors()

    def output_factors(self) -> dict[str, Tensor]:
        """The entries of `factors` that depend on the gradient."""
        rows, weight = self.rows, self.gain**2 / self.counts.rows
        measured = {"output": self._whole("output", output_gram(rows)).mul_(weight)}
        if rows.tied:
            measured["lookups"] = self._whole("lookups", lookup_squares(rows)) * weight
        return measured

    def _whole(self, name: str, held: Tensor) -> Tensor:
        return held.add_(self.earlier[name]) if name in self.earlier else held

    def squared_gradients(
        self, input_basis: Tensor | None = None, output_basis: Tensor | None = None
    ) -> Tensor:
        """The mean over examples of each one's squared gradient, in the given bases.

        It has the shape of the layer's gradient matrix. A basis is (group, n, n), with its
        vectors as columns, or None for the identity.
        """
        return self._mean(SquaredGradients(self.rows, input_basis, output_basis).total)

    def squares_and_sum(
        self, input_basis: Tensor | None, output_basis: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """`squared_gradients`, and the sum of the gradients of the rows that it squared singly."""
        squares = SquaredGradients(self.rows, input_basis, output_basis, with_gradient=True)
        return self._mean(squares.total), squares.gradient

    def _mean(self, squares: Tensor) -> Tensor:
        return self._whole("table", squares).mul_(self.gain**2 / self.counts.examples)


class Recording:
    """Some passes on this rank, from which training and `fit` alike build their batches.

    Args:
        earlier: Each block's sums over those of its calls that were let go.
    """

    def __init__(
        self, passes: list[Pass], blocks: Iterable[Block], earlier: Mapping[Block, Sums] = {}
    ) -> None:
        self.examples = sum(entry.examples for entry in passes)
        self.measured = sum(entry.measured for entry in passes)
        self.rows = {block: Rows(block, passes) for block in blocks}
        self._earlier = {block: earlier[block] for block in self.rows if block in earlier}
        self._shared: dict[Any, Any] = {}

    @cached_property
    def _padding(self) -> dict[Block, Tensor]:
        """How many rows are padding, of the blocks that may have any."""
        found = {b: n for b, rows in self.rows.items() if (n := rows.padding()) is not None}
        for block, sums in self._earlier.items():
            if "padding" in sums:
                found[block] = sums["padding"] + found.get(block, 0)
        return found

    def questions(self, checks: bool = True) -> list[Tensor]:
        """The numbers that have to be read from the device, for `answered`."""
        return [*self._padding.values(), *(self.overflow_ratio() if checks else ())]

    def answered(self, answers: Sequence[float]) -> tuple[dict[Block, tuple[float, ...]], bool]:
        """Each block's output rows and input rows, and whether every statistic will be finite."""
        padding = dict(zip(self._padding, answers, strict=False))
        counts = {
            block: tuple(n and max(n - padding.get(block, 0), _LEAST_ROWS) for n in rows.counts())
            for block, rows in self.rows.items()
        }
        return counts, has_room(answers[len(padding) :])

    def overflow_ratio(self) -> list[Tensor]:
        """Numbers that are all below 1 if every statistic will be finite."""
        pieces = [piece for rows in self.rows.values() for piece in rows.own + rows.lookups]
        inputs = {p.key: p.x for p in pieces if p.x.is_floating_point() and "input" not in p.grams}
        outputs = (piece.gy for piece in pieces if "output" not in piece.grams)
        sums = [*self._earlier.values(), *(piece.grams for piece in pieces)]
        summed = overflow_ratio(
            (tensor for each in sums for tensor in each.values()), order=math.inf
        )
        gain = max(self.examples, 1)
        held = overflow_ratio(inputs.values(), outputs)
        return [ratio * gain for ratio in held] + [ratio * gain**2 for ratio in summed]

    def batch(self, block: Block, counts: Counts, gain: float) -> Batch:
        """A block that only other ranks called gets an empty batch, which measures zeros."""
        rows = self.rows.get(block) or Rows(block, [])
        return Batch(rows, counts, gain, self._shared, self._earlier.get(block, {}))
