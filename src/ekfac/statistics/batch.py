"""What a state may ask of the passes that are in `.grad`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ekfac.block import Block
from ekfac.capture.ledger import Pass
from ekfac.linalg import headroom
from ekfac.statistics.grams import input_gram, lookup_squares, output_gram
from ekfac.statistics.pieces import Pieces
from ekfac.statistics.table import Table

# The multiplications below which checking a shortcut costs more than it saves.
_LEAST_WORK = 2**22


@dataclass(frozen=True)
class Scaling:
    """What turns this rank's sums into its part of the means."""

    gain: float = 1  # from the gradient that autograd delivered to an example's own
    examples: float = 1
    rows: float = 1
    input_rows: float = 1


class Batch:
    """One layer's share of the passes that are in `.grad`. States take statistics from it.

    Each statistic is this rank's part of a mean: the library adds the ranks' parts up.
    """

    def __init__(self, block: Block, passes: list[Pass], shared: dict[Any, Tensor]) -> None:
        self._pieces = Pieces(block, passes)
        self._shared = shared  # among the batches of one step
        self._scaling = Scaling()

    def factors(self) -> dict[str, Tensor]:
        """The Kronecker factors, as `"input"` (A) and `"output"` (G).

        Each is (group, n, n), or (group, n) on a diagonal side. An output head with a tied
        embedding has one more entry, which the library merges into G before `fold`.
        """
        pieces, scaling = self._pieces, self._scaling
        weight = scaling.gain**2 / scaling.rows
        measured = {
            "input": input_gram(pieces, self._shared) / scaling.input_rows,
            "output": output_gram(pieces).mul_(weight),
        }
        return measured | ({"lookups": lookup_squares(pieces) * weight} if pieces.tied else {})

    def squared_gradients(
        self, input_basis: Tensor | None = None, output_basis: Tensor | None = None
    ) -> Tensor:
        """The mean over examples of each one's squared gradient, in the given bases.

        It has the shape of the layer's gradient matrix. A basis is (group, n, n), with its
        vectors as columns, or None for the identity.
        """
        return self._table(input_basis, output_basis).total

    def _table(
        self, input_basis: Tensor | None, output_basis: Tensor | None, with_gradient: bool = False
    ) -> Table:
        table = Table(self._pieces, input_basis, output_basis, with_gradient)
        table.total.mul_(self._scaling.gain**2 / self._scaling.examples)
        return table

    @property
    def _rows_are_cheaper(self) -> bool:
        """Whether the rotated gradient is much quicker to build from the rows than from `.grad`.

        They must all be on this rank. An accelerator would have to wait for the check.
        """
        pieces, shape, rows = self._pieces, self._pieces.shape, self._scaling.rows
        return (
            pieces.device.type == "cpu"
            and rows == pieces.counts()[0]
            and 2 * rows < shape.inputs + shape.outputs
            and rows * shape.inputs * shape.outputs >= _LEAST_WORK
        )


def all_finite(batches: Iterable[Batch], gain: float) -> bool:
    """Whether every statistic will be finite, so that none has to be computed and undone."""
    pieces = [piece for batch in batches for piece in batch._pieces.own + batch._pieces.lookups]
    inputs = {piece.key: piece.x for piece in pieces if piece.x.is_floating_point()}
    return headroom(inputs.values(), (piece.gy for piece in pieces), gain=gain)
