"""Influence scores from a loader, a batch and a layer at a time."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from torch import Tensor

from ekfac.curvature import tables
from ekfac.curvature.by_example import ByExample
from ekfac.curvature.by_position import by_position
from ekfac.curvature.inverse import Inverse, normalisers
from ekfac.curvature.order import Order
from ekfac.curvature.queries import Queries, Solved
from ekfac.curvature.request import Request
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.tables import Chosen
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

_ASSUMED_EXAMPLES = 10_000  # in a loader that does not say


class Scoring(NamedTuple):
    """How a batch's rows and its number of examples give its table, for so many queries."""

    of_batch: Callable[[dict[Block, Rows], int], Tensor]
    queries: int


class Scorer:
    """Scores the examples of one loader, of which each rank has a share."""

    def __init__(self, sweep: Sweep, data: Order, inverse: Inverse, request: Request) -> None:
        self._sweep, self._data, self._inverse = sweep, data, inverse
        self._request, self._ranks = request, sweep.watch.ranks
        self._count: int | None = None  # of this rank's examples, once they have been swept

    def own(self) -> Tensor:
        """Each example's influence on itself."""
        inverse = self._inverse

        def of_batch(rows: dict[Block, Rows], examples: int) -> Tensor:
            return inverse.squares(inverse.rotated(rows), examples)[None, None]

        return self.table(Scoring(of_batch, 1))[0, 0]

    def answer(self, queries: Queries) -> Tensor | Chosen:
        scorings, top_k = map(self.against, queries.chunks()), self._request.top_k
        if top_k is None:
            return tables.joined(list(map(self.table, scorings)), 1)
        return tables.stacked([self._highest(scoring, top_k) for scoring in scorings])

    def against(self, queries: Solved, examples: int | None = None) -> Scoring:
        """Either the queries are rotated back, in place, or all the examples as they come."""
        inverse, by, rotated = self._inverse, self._request.by, set[Block]()
        examples = examples or self._count or self._data.length() or _ASSUMED_EXAMPLES
        for block, gradients in queries.matrices.items():
            part = inverse.parts[block]
            sides = part.shape.inputs, part.shape.outputs
            for_rows = examples * queries.positions[block] * sum(side**2 for side in sides)
            if for_rows < queries.size * math.prod(sides) * sum(sides) and by != "token":
                rotated.add(block)
                continue
            with full_precision():
                for gradient in gradients:
                    gradient.copy_(part.spectrum.rotate_back(gradient))

        return Scoring(partial(self._of_batch, queries, rotated), queries.size)

    def _of_batch(
        self, queries: Solved, rotated: set[Block], rows: dict[Block, Rows], examples: int
    ) -> Tensor:
        inverse, by = self._inverse, self._request.by
        terms = len(inverse.parts) if by == "layer" else 1
        table = inverse.like.new_zeros(terms, queries.size, examples)
        with full_precision():
            if by == "token":
                table = by_position(rows, queries.matrices, table)
            for number, (block, part) in enumerate(inverse.parts.items()):
                if block in rows and by != "token":
                    gradients = ByExample(rows[block], part.spectrum if block in rotated else None)
                    table[number % terms] += gradients.inner(queries.matrices[block]).to(table)
        if self._request.normalize:
            table *= normalisers(inverse.squares(inverse.rotated(rows), examples))
        return table

    def table(self, scoring: Scoring) -> Tensor:
        """All ranks' scores, in their examples' places."""
        with self._sweep.together():
            table = tables.joined(list(self._tables(scoring)), 2)
        return tables.placed(table, *self._data.places(table.shape[2]), self._ranks)

    def _highest(self, scoring: Scoring, count: int) -> Chosen:
        with self._sweep.together():
            pieces = tables.numbered(self._tables(scoring))
            values, numbers = tables.highest(pieces, count + self._data.repeats)
        places, _ = self._data.places(self._count or 0)
        mine = Chosen(values, places.to(numbers.device)[numbers])
        return mine.among_ranks(self._ranks, count)

    def _tables(self, scoring: Scoring) -> Iterator[Tensor]:
        """An empty one, and then each batch's."""
        count, like = 0, self._inverse.like
        yield like.new_zeros(1, scoring.queries, 0)
        with tables.flagging(self._data.name, like) as flag:
            for forward in self._sweep.forwards(self._data, "scores"):
                count += forward.examples
                yield flag(scoring.of_batch(forward.own_rows(), forward.examples))
        if self._count not in (None, count):
            raise ValueError(
                f"{self._data.name} gave {self._count} examples and then {count}. It is swept once "
                "for each chunk of queries: pass a list or a DataLoader, or a larger query_chunk"
            )
        self._count = count
