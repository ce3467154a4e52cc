"""Queries' gradients times the damped inverse, a chunk at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.curvature.by_example import ByExample
from ekfac.curvature.inverse import Inverse, normalisers
from ekfac.curvature.order import Order
from ekfac.curvature.request import Request
from ekfac.curvature.sweep import Sweep
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision

_CHUNK_ELEMENTS = 2**26  # in the gradients of a chunk, by default


class Solved(NamedTuple):
    """A chunk. It is overwritten by the next."""

    matrices: dict[Block, Tensor]  # (query, *matrix), in the eigenbasis
    positions: dict[Block, int]  # how many rows an example has

    @property
    def size(self) -> int:
        return len(next(iter(self.matrices.values())))


class Queries:
    """A loader, which is the same on every rank. Each query is normalised before they are pooled.

    Attributes:
        most: How many a chunk may have.
    """

    def __init__(self, sweep: Sweep, loader: Order, inverse: Inverse, request: Request) -> None:
        self._sweep, self._loader, self.inverse = sweep, loader, inverse
        self._pool, self._normalize = request.pool is not None, request.normalize
        self._largest = request.largest
        weights = sum(values.numel() for values in inverse.values.values())
        self.most = request.query_chunk or max(_CHUNK_ELEMENTS // weights, 1)

    def chunks(self, size: int | None = None) -> Iterator[Solved]:
        done = 0
        for chunk in self._pooled() if self._pool else self._gradients(size or self.most):
            self._require_finite(chunk, done)
            for block, gradients in chunk.matrices.items():
                gradients *= self.inverse.values[block]
                if not self._largest:  # The lowest scores are the highest of the negated query.
                    gradients.neg_()
            done += chunk.size
            yield chunk
        if not done:
            raise ValueError("queries is empty")

    def _batches(self) -> Iterator[tuple[dict[Block, ByExample], Tensor]]:
        """Each one's gradients, and the weight of each of its queries."""
        for forward in self._sweep.forwards(self._loader, "queries"):
            blocks, count = self.inverse.rotated(forward.own_rows()), forward.examples
            if self._normalize:
                yield blocks, normalisers(self.inverse.squares(blocks, count))
            else:
                yield blocks, self.inverse.like.new_ones(count)

    def _room(self, size: int) -> Solved:
        parts, values = self.inverse.parts, self.inverse.values
        matrices = {b: values[b].new_zeros(size, *part.shape.matrix) for b, part in parts.items()}
        return Solved(matrices, dict.fromkeys(parts, 1))

    def _gradients(self, size: int) -> Iterator[Solved]:
        size = min(size, self._loader.length() or size)
        (room, positions), filled = self._room(size), 0
        for blocks, weights in self._batches():
            positions |= {block: examples.positions for block, examples in blocks.items()}
            start = 0
            while count := min(size - filled, len(weights) - start):
                some = slice(start, start + count)
                with full_precision():
                    for block, gradients in room.items():
                        target = gradients[filled : filled + count]
                        if block in blocks:
                            blocks[block].write_gradients(some, target)
                        else:
                            target.zero_()
                        if self._normalize:
                            target.movedim(0, -1).mul_(weights[some].to(target))
                start, filled = start + count, filled + count
                if start == len(weights):
                    blocks.clear()
                if filled == size:
                    yield Solved(room, positions)
                    filled = 0
        if filled:
            yield Solved({block: each[:filled] for block, each in room.items()}, positions)

    def _pooled(self) -> Iterator[Solved]:
        (sums, positions), count = self._room(1), 0
        for blocks, weights in self._batches():
            count += len(weights)
            with full_precision():
                for block, examples in blocks.items():
                    sums[block] += examples.weighted_sum(weights.to(sums[block]))
                    positions[block] = examples.positions
        if count:
            yield Solved({block: total.div_(count) for block, total in sums.items()}, positions)

    def _require_finite(self, chunk: Solved, done: int) -> None:
        sums = [each.flatten(1).sum(1).to(self.inverse.like) for each in chunk.matrices.values()]
        if False in (finite := torch.stack(sums).isfinite().all(0).tolist()):
            which = "some query" if self._pool else f"query {done + finite.index(False)}"
            raise ValueError(
                f"the gradient of {which} is not finite: check its input and its target"
            )
