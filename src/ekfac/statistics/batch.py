"""The statistics of one step's passes: the Kronecker factors and the mean squared gradients.

With a_r the input of row r, including a 1 for the bias, and g_r the gradient of its example's own
loss at the output, the factors of K-FAC (Martens and Grosse 2015) are means over the rows:

    A = mean(a_r a_rᵀ)        G = mean(g_r g_rᵀ)

Padding, whose output gradient is exactly zero, is left out of both.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import Tensor

from ekfac._torch import version
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import diagonal_of
from ekfac.linalg.precision import is_below_overflow, overflow_ratio
from ekfac.statistics.calls import Pass, Sums
from ekfac.statistics.example_gradients import SquaredGradients
from ekfac.statistics.rows import Piece, Rows

# This floor on the number of rows gives factors of zero if every row is padding.
_MIN_ROWS = 2.0**-40


@dataclass(frozen=True)
class Counts:
    """The numbers that a block's sums are divided by. The defaults leave them as sums."""

    examples: float = 1
    rows: float = 1
    input_rows: float = 1  # It differs from `rows` under SUA.

    @property
    def positions(self) -> float:
        """The mean number of rows for each example."""
        return self.rows / self.examples

    def divisor(self, statistic: str) -> float:
        """Returns the count for a statistic: rows for the factors, and examples for the rest."""
        factors = {"input": self.input_rows, "output": self.rows, "lookups": self.rows}
        return factors.get(statistic, self.examples)


@dataclass(frozen=True, eq=False)
class Batch:
    """One layer's part of the passes that are in `.grad`. States take their statistics from it.

    Each method returns this rank's term of a mean, and the library sums those over the ranks.

    Attributes:
        counts: The totals over all ranks.
        gain: The factor from the gradient that autograd delivered to that of an example's own loss.
        shared: A cache that the batches of one step share. See `input_gram`.
        earlier: The sums of passes whose tensors have already been freed.
    """

    rows: Rows
    counts: Counts
    gain: float
    shared: dict[Any, Any]
    earlier: Sums

    def factors(self) -> dict[str, Tensor]:
        """Returns the Kronecker factors, as `"input"` (A) and `"output"` (G).

        Each is (group, n, n), or (group, n) on a diagonal side. An output head with a tied
        embedding has one more entry, which the library merges into G before `fold`.
        """
        inputs = input_gram(self.rows, self.shared) / self.counts.input_rows
        if "input" in self.earlier:
            inputs.add_(self.earlier["input"], alpha=1 / self.counts.input_rows)
        return {"input": inputs} | self.output_factors()

    def output_factors(self) -> dict[str, Tensor]:
        """Returns the entries of `factors` that depend on the output gradient."""
        rows, weight = self.rows, self.gain**2 / self.counts.rows
        measured = {"output": self._whole("output", output_gram(rows)).mul_(weight)}
        if rows.tied:
            measured["lookups"] = self._whole("lookups", lookup_squares(rows)) * weight
        return measured

    def _whole(self, name: str, held: Tensor) -> Tensor:
        """Adds the sum from the earlier passes, if there is one."""
        return held.add_(self.earlier[name]) if name in self.earlier else held

    def squared_gradients(
        self, input_basis: Tensor | None = None, output_basis: Tensor | None = None
    ) -> Tensor:
        """Returns the mean over the examples of each one's squared gradient, in the given bases.

        It has the shape of the layer's gradient matrix. A basis is (group, n, n), with its
        vectors as columns, or None for the identity.
        """
        return self._mean(SquaredGradients(self.rows, input_basis, output_basis).total)

    def squares_and_sum(
        self, input_basis: Tensor | None, output_basis: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """Returns `squared_gradients`, and the rotated gradient summed over the rows.

        The sum covers only rows that are examples by themselves. It is None if there are none.
        """
        squares = SquaredGradients(self.rows, input_basis, output_basis, with_gradient=True)
        return self._mean(squares.total), squares.gradient

    def _mean(self, squares: Tensor) -> Tensor:
        return self._whole("table", squares).mul_(self.gain**2 / self.counts.examples)


class Recording:
    """This rank's passes, from which both training and `fit` make a `Batch` for each block.

    The caller reads `device_scalars` in one host sync, gives the values to `read_counts`, sums the
    counts over the ranks, and then calls `batch`.

    Args:
        earlier: Each block's sums over the calls whose tensors have already been freed.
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
        """The number of padding rows, for each block that may have any."""
        found = {b: n for b, rows in self.rows.items() if (n := rows.padding()) is not None}
        for block, sums in self._earlier.items():
            if "padding" in sums:
                found[block] = sums["padding"] + found.get(block, 0)
        return found

    def device_scalars(self, checks: bool = True) -> list[Tensor]:
        """Returns the scalars that `read_counts` needs, with or without the overflow checks."""
        return [*self._padding.values(), *(self.overflow_ratio() if checks else ())]

    def read_counts(self, answers: Sequence[float]) -> tuple[dict[Block, tuple[float, ...]], bool]:
        """Returns each block's numbers of output and input rows, and whether all is finite."""
        padding = dict(zip(self._padding, answers, strict=False))
        counts = {
            block: tuple(n and max(n - padding.get(block, 0), _MIN_ROWS) for n in rows.counts())
            for block, rows in self.rows.items()
        }
        return counts, is_below_overflow(answers[len(padding) :])

    def overflow_ratio(self) -> list[Tensor]:
        """Returns scalars that are all below 1 if every statistic will be finite."""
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
        """Returns a block's batch. If only other ranks called the block, it measures zeros."""
        rows = self.rows.get(block) or Rows(block, [])
        return Batch(rows, counts, gain, self._shared, self._earlier.get(block, {}))


# The sums behind the factors


def input_gram(rows: Rows, latest: dict[Any, Any]) -> Tensor:
    """Returns the sum of a aᵀ over the rows, with a last row and column for a bias.

    Args:
        latest: A cache of the last result. It pays because query, key and value read the same
            tensor.
    """
    shape = rows.shape
    key = (shape.input_factor, shape.bias, *((p.key, version(p.x)) for p in rows.own))
    padding = rows.padding()
    shareable = all(p.layer.description.rows_are_input and not p.grams for p in rows.own)
    shareable = shareable and padding is None
    if shareable and key in latest:
        return latest[key][0]
    latest.clear()
    gram = rows.zeros(*shape.input_factor)
    width = shape.inputs - shape.bias
    # A convolution builds strips of its patches, one line of the kernel high.
    lines = shape.kernel[0] if shape.kernel and not (shape.diagonal_input or shape.sua) else 1
    for piece in rows.own:
        if "input" in piece.grams:
            gram += piece.grams["input"]
            continue
        elements = 1 if piece.layer.description.one_hot else width // lines
        for x, gy in rows.live_chunks(piece, elements):
            part, total = piece.layer.input_moments(x, gy, shape.diagonal_input, shape.bias)
            if shape.diagonal_input:
                gram[:, :width] += part
                continue
            gram[:, :width, :width] += part
            if total is not None:
                gram[:, -1, :width] += total
                gram[:, :width, -1] += total
    if shape.bias:
        diagonal_of(gram)[:, -1] = rows.held_counts()[1] - (0 if padding is None else padding)
    if shareable:
        latest[key] = gram, [piece.x for piece in rows.own]  # Holding them keeps their ids unique.
    return gram


def output_gram(rows: Rows) -> Tensor:
    """Returns the sum of g gᵀ over the rows."""
    gram = None
    for piece in rows.own:
        for part in _output_grams(rows, piece):
            gram = part if gram is None else gram.add_(part)
    return rows.zeros(*rows.shape.output_factor) if gram is None else gram


def _output_grams(rows: Rows, piece: Piece) -> Iterator[Tensor]:
    if "output" in piece.grams:
        yield piece.grams["output"].clone()
        return
    for _, gy in rows.chunks(piece, rows.shape.outputs):
        yield piece.layer.output_gram(gy, rows.shape.diagonal_output)


def lookup_squares(rows: Rows) -> Tensor:
    """Returns each token's summed squared gradient in the tied embeddings, (vocabulary,)."""
    squares = rows.zeros(rows.shape.outputs + 1)  # The last entry collects the padding.
    for tokens, gradients in rows.lookup_rows():
        squares.index_add_(0, tokens, gradients.square().sum(-1))
    return squares[:-1]


def merge_lookups(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    """Adds a tied embedding's squared gradients to the diagonal of the head's output factor.

    They are divided by the input factor's trace, so that G ⊗ A gains the same trace as the true
    Fisher matrix does.
    """
    if "lookups" in measured:
        trace = diagonal_of(measured["input"]).sum()
        diagonal_of(measured["output"]).add_(measured.pop("lookups") / trace.where(trace > 0, 1))
    return measured
