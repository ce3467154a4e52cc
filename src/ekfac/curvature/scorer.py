"""Influence scores from a loader, a batch and a layer at a time."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from ekfac.curvature import tables
from ekfac.curvature.by_example import ByExample
from ekfac.curvature.by_position import by_position
from ekfac.curvature.inverse import Inverse, normalisers
from ekfac.curvature.order import Order
from ekfac.curvature.queries import Solved
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.tables import Chosen
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.messages import NumericalWarning, warn
from ekfac.statistics.rows import Rows

_ASSUMED_EXAMPLES = 10_000  # in a loader that does not say


class Scoring(NamedTuple):
    """How a batch's rows and its number of examples give its table, for so many queries."""

    of_batch: Callable[[dict[Block, Rows], int], Tensor]
    queries: int


class Scorer:
    """Scores the examples of one loader, of which each rank has a share."""

    def __init__(
        self,
        sweep: Sweep,
        data: Order,
        inverse: Inverse,
        by: str | None = None,
        normalize: bool = False,
    ) -> None:
        self._sweep, self._data, self._inverse = sweep, data, inverse
        self._by, self._normalize, self._ranks = by, normalize, sweep.watch.ranks
        self._count: int | None = None  # of this rank's examples, once they have been swept

    def own(self) -> Tensor:
        """Each example's influence on itself."""
        inverse = self._inverse

        def of_batch(rows: dict[Block, Rows], examples: int) -> Tensor:
            return inverse.squares(inverse.rotated(rows), examples)[None, None]

        return self.table(Scoring(of_batch, 1))[0, 0]

    def against(self, queries: Solved, examples: int | None = None) -> Scoring:
        """Either the queries are rotated back, in place, or all the examples as they come."""
        inverse, rotated = self._inverse, set[Block]()
        examples = examples or self._count or self._data.length() or _ASSUMED_EXAMPLES
        for block, gradients in queries.matrices.items():
            part = inverse.parts[block]
            sides = part.shape.inputs, part.shape.outputs
            for_rows = examples * queries.positions[block] * sum(side**2 for side in sides)
            if for_rows < queries.size * math.prod(sides) * sum(sides) and self._by != "token":
                rotated.add(block)
                continue
            with full_precision():
                for gradient in gradients:
                    gradient.copy_(part.spectrum.rotate_back(gradient))

        def of_batch(rows: dict[Block, Rows], count: int) -> Tensor:
            terms = len(inverse.parts) if self._by == "layer" else 1
            table = inverse.like.new_zeros(terms, queries.size, count)
            if self._by == "token":
                table = by_position(rows, queries.matrices, table)
            for number, (block, part) in enumerate(inverse.parts.items()):
                if block in rows and self._by != "token":
                    gradients = ByExample(rows[block], part.spectrum if block in rotated else None)
                    table[number % terms] += gradients.inner(queries.matrices[block]).to(table)
            if self._normalize:
                table *= normalisers(inverse.squares(inverse.rotated(rows), count))
            return table

        return Scoring(of_batch, queries.size)

    def table(self, scoring: Scoring) -> Tensor:
        """All ranks' scores, in their examples' places."""
        with self._sweep.together():
            table = tables.joined(list(self._tables(scoring)), 2)
        return tables.placed(table, *self._data.places(table.shape[2]), self._ranks)

    def highest(self, scoring: Scoring, count: int) -> Chosen:
        with self._sweep.together():
            pieces = tables.numbered(self._tables(scoring))
            values, numbers = tables.highest(pieces, count + self._data.repeats)
        places, _ = self._data.places(self._count or 0)
        mine = Chosen(values, places.to(numbers.device)[numbers])
        return mine.among_ranks(self._ranks, count)

    def _tables(self, scoring: Scoring) -> Iterator[Tensor]:
        """An empty one, and then each batch's. Scores that are not finite are NaN."""
        count, most = 0, self._inverse.like.new_zeros(())
        yield most.new_zeros(1, scoring.queries, 0)
        for forward in self._sweep.forwards(self._data, "scores"):
            rows = forward.own_rows()
            with full_precision():
                table = scoring.of_batch(rows, forward.examples)
            table.nan_to_num_(math.nan, math.nan, math.nan)
            count, most = count + forward.examples, most.maximum(table.amax())
            del rows  # before the next batch's are made
            yield table
        if self._count not in (None, count):
            raise ValueError(
                f"{self._data.name} gave {self._count} examples and then {count}. It is swept once "
                "for each chunk of queries: pass a list or a DataLoader, or a larger query_chunk"
            )
        self._count = count
        if most.isnan():
            warn_of_nan(self._data.name)


def warn_of_nan(name: str) -> None:
    warn(
        f"some examples of {name} are not finite. Their scores are NaN, which top_k ranks last",
        NumericalWarning,
    )
