"""Scoring the examples of a loader against solved queries, one batch and one layer at a time."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.curvature.data.order import Order
from ekfac.curvature.influence import tables
from ekfac.curvature.influence.queries import Inverse, Queries, Request, SolvedQueries, normalisers
from ekfac.curvature.influence.tables import TopScores
from ekfac.curvature.passes.by_example import ByExample
from ekfac.curvature.passes.sweep import Sweep
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import ExampleGradients
from ekfac.statistics.rows import Piece, Rows

_ASSUMED_EXAMPLES = 10_000  # This is assumed for a loader of unknown length.


class Scoring(NamedTuple):
    """A function from a batch's rows and size to its table of scores, for this many queries."""

    of_batch: Callable[[dict[Block, Rows], int], Tensor]
    queries: int


class Scorer:
    """Scores the examples of one loader, of which each rank has a shard."""

    def __init__(self, sweep: Sweep, data: Order, inverse: Inverse, request: Request) -> None:
        self._sweep, self._data, self._inverse = sweep, data, inverse
        self._request, self._ranks = request, sweep.watch.ranks
        self._count: int | None = None  # This rank's number of examples, after the first sweep.

    def own(self) -> Tensor:
        """Returns each example's influence on itself."""
        inverse = self._inverse

        def of_batch(rows: dict[Block, Rows], examples: int) -> Tensor:
            return inverse.squares(inverse.rotated(rows), examples)[None, None]

        return self.table(Scoring(of_batch, 1))[0, 0]

    def answer(self, queries: Queries) -> Tensor | TopScores:
        """Returns the whole table of scores, or the `top_k` of each query."""
        scorings, top_k = map(self.against, queries.chunks()), self._request.top_k
        if top_k is None:
            return tables.joined(list(map(self.table, scorings)), 1)
        return tables.stacked([self._highest(scoring, top_k) for scoring in scorings])

    def against(self, queries: SolvedQueries, examples: int | None = None) -> Scoring:
        """Prepares to score against one chunk of queries.

        The two sides must be in the same basis. For each layer it takes the cheaper way: either it
        rotates the queries back now, in place, or it rotates each example's rows as they come.
        """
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
        self, queries: SolvedQueries, rotated: set[Block], rows: dict[Block, Rows], examples: int
    ) -> Tensor:
        """Returns one batch's table. The queries of the `rotated` blocks are in the eigenbasis."""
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
        """Sweeps the data, and returns all ranks' scores in their examples' columns."""
        with self._sweep.together():
            table = tables.joined(list(self._tables(scoring)), 2)
        return tables.placed(table, *self._data.places(table.shape[2]), self._ranks)

    def _highest(self, scoring: Scoring, count: int) -> TopScores:
        """Sweeps the data, and returns the `count` highest scores of each query over all ranks."""
        with self._sweep.together():
            pieces = tables.numbered(self._tables(scoring))
            values, numbers = tables.highest(pieces, count + self._data.repeats)
        places, _ = self._data.places(self._count or 0)
        mine = TopScores(values, places.to(numbers.device)[numbers])
        return mine.among_ranks(self._ranks, count)

    def _tables(self, scoring: Scoring) -> Iterator[Tensor]:
        """Yields an empty table, and then that of each batch."""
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


# Splitting a score by token


def by_position(rows: Mapping[Block, Rows], others: Mapping[Block, Tensor], none: Tensor) -> Tensor:
    """Returns the terms of the scores by position, (position, query, example).

    A position's term is what the use of the weights at that token adds to the example's gradient.

    Args:
        others: Each block's solved queries, (query, *matrix), in the weights' own basis.
        none: Zeros with shape (1, query, example).
    """
    pieces = {block: _in_order(each) for block, each in rows.items()}
    positions = max((piece.positions for each in pieces.values() for piece in each), default=1)
    for block, each in pieces.items():
        if (found := [piece.positions for piece in each]) != [1] and set(found) - {positions}:
            raise _without_positions(block, f"has calls on {found} positions of {positions}")
    table, whole = none.repeat(positions, 1, 1), none.clone()
    live = table.new_zeros(positions, 1, table.shape[2], dtype=torch.bool)
    for block, each in pieces.items():
        for piece in each:
            terms = _piece_terms(rows[block], piece, others[block]).to(table)
            if piece.positions == positions:
                table += terms
                live[:, 0] |= piece.layer.output_rows(piece.gy).any(-1).any(0).T.to(live.device)
            else:
                whole += terms
    # A layer with one row for each example, such as a classifier's head, is spread evenly over the
    # positions that are not padding.
    live |= ~live.any(0)
    return table.addcmul_(whole / live.sum(0), live)


def _in_order(rows: Rows) -> list[Piece]:
    """Returns the block's calls, with any positions that were folded into the batch restored."""
    pieces = []
    for piece in rows.own + rows.lookups:
        if (example_index := piece.row_examples) is not None:
            in_order = (
                torch.arange(len(example_index), device=example_index.device)
                * rows.examples
                // len(example_index)
            )
            is_even = (
                piece.layer.description.on_last_axis and not len(example_index) % rows.examples
            )
            if is_even and ((example_index == in_order) | (example_index < 0)).all():
                axes, size = piece.gy.ndim - 2, len(example_index) // rows.examples
                x, gy = (t.flatten(0, axes).unflatten(0, (-1, size)) for t in (piece.x, piece.gy))
                piece = replace(piece, x=x, gy=gy, positions=size, aligned=True, row_examples=None)
        if piece.row_examples is not None or not piece.aligned:
            raise _without_positions(rows.block, "gets its rows in another order than the tokens'")
        pieces.append(piece)
    return pieces


def _without_positions(block: Block, fault: str) -> ValueError:
    return ValueError(
        f"by='token' needs the same positions in all layers, but layer {block.name!r} {fault}: "
        "fit the curvature with such layers in skip=, or pass by='layer'"
    )


def _piece_terms(rows: Rows, piece: Piece, others: Tensor) -> Tensor:
    """Returns one call's terms, (position, query, example)."""
    found = rows.zeros(piece.positions, len(others), rows.examples)
    width = piece.gy[0].numel() * (rows.shape.taps if rows.shape.sua else 1)
    for examples in rows.ranges(rows.examples, width):
        x, gy = rows.cut(piece, examples)
        if piece.layer.description.one_hot:
            found[:, :, examples] = _of_lookup(rows, piece, x, gy, others)
            continue
        start = 0
        for inputs, outputs in ExampleGradients(rows, None, None).row_pairs(piece.layer, x, gy):
            band = slice(start, start := start + inputs.shape[-2])
            for number, other in enumerate(others):
                terms = matmul(inputs.flatten(-3, -2), other.mT) * outputs.flatten(-3, -2)
                by_row = terms.sum(-1).reshape(-1, *inputs.shape[-3:-1]).sum(0)
                found[band, number, examples] = by_row.T
    return found


def _of_lookup(rows: Rows, piece: Piece, x: Tensor, gy: Tensor, others: Tensor) -> Tensor:
    """Returns an embedding's terms. If it is tied to an output head, its sides are swapped."""
    tables = others[:, 0] if piece.layer in rows.block.lookups else others[:, 0].mT
    tokens, grads = piece.layer.input_rows(x, gy)[0, :, :, 0].T, piece.layer.output_rows(gy)[0]
    is_padding = tokens == tables.shape[1]
    grads = F.pad(grads.transpose(0, 1), (0, int(rows.shape.bias))) * ~is_padding[..., None]
    return torch.stack([(t[tokens.masked_fill(is_padding, 0)] * grads).sum(-1) for t in tables], 1)
