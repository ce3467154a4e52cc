"""The queries' side of a score: their gradients times the damped inverse, a chunk at a time."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.curvature.data.order import Order
from ekfac.curvature.matrix import damped
from ekfac.curvature.parts import LayerCurvature, PerLayer, per_layer
from ekfac.curvature.passes.by_example import ByExample
from ekfac.curvature.passes.sweep import Sweep
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.options import integer
from ekfac.statistics.rows import Rows


@dataclass(frozen=True)
class Request:
    """The arguments of `influence` that say in which form the scores are wanted."""

    by: str | None = None
    pool: str | None = None
    normalize: bool = False
    top_k: int | None = None
    query_chunk: int | None = None
    progress: bool = False
    largest: bool = True

    def __post_init__(self) -> None:
        if self.by not in (None, "layer", "token"):
            raise ValueError(f"by must be 'layer', 'token' or None, not {self.by!r}")
        if self.pool not in (None, "mean"):
            raise ValueError(f"pool must be 'mean' or None, not {self.pool!r}")
        for name in "normalize", "largest":
            if not isinstance(value := getattr(self, name), bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name in "top_k", "query_chunk":
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, integer(name, value))


# The default damping is this fraction of a block's trace, divided by the number of examples.
_DAMPING = 0.02
_LEAST, _MOST = 0.1, 10  # It is kept between these multiples of the block's mean eigenvalue.


class Inverse:
    """The matrix (F + eps I)⁻¹.

    Attributes:
        parts: Each block's curvature, in the order of `Curvature.layers`.
        eps: The damping, by the blocks' names.
        values: Each block's eigenvalues of the inverse.
        like: A tensor with the scores' dtype and device.
    """

    def __init__(
        self, parts: dict[Block, LayerCurvature], eps: PerLayer | None, examples: int | None = None
    ) -> None:
        self.parts = parts
        named = {block.name: part for block, part in parts.items()}
        if eps is None:
            eps = {name: _damping(part.spectrum.values, examples) for name, part in named.items()}
        self.eps, values = per_layer("eps", eps, named), damped(named, eps)
        self.values = {block: values.pop(block.name).detach().reciprocal_() for block in parts}
        self.like = next(reversed(self.values.values()))

    def rotated(self, rows: Mapping[Block, Rows]) -> dict[Block, ByExample]:
        """Returns each block's per-example gradients in its eigenbasis."""
        return {block: ByExample(each, self.parts[block].spectrum) for block, each in rows.items()}

    def squares(self, blocks: Mapping[Block, ByExample], examples: int) -> Tensor:
        """Returns each example's influence on itself, from what `rotated` returned."""
        total = self.like.new_zeros(examples)
        with full_precision():
            for block, gradients in blocks.items():
                total += gradients.squares(self.values[block]).to(total)
        return total


def _damping(values: Tensor, examples: int | None) -> Tensor:
    """Returns a block's default damping.

    It is larger for a layer with many weights for each example, since more of its directions are
    then mostly noise.
    """
    fraction = _DAMPING * values.numel() / examples if examples else _LEAST
    damping = values.mean() * min(max(fraction, _LEAST), _MOST)
    return damping.clamp(min=torch.finfo(values.dtype).tiny ** 0.5)


def normalisers(squares: Tensor) -> Tensor:
    """Returns 1 / √squares, or 0 for an example without a gradient."""
    return squares.rsqrt().masked_fill_(squares == 0, 0)


_CHUNK_ELEMENTS = 2**26  # By default, the gradients of a chunk have about this many elements.


class SolvedQueries(NamedTuple):
    """A chunk of queries times the inverse. The next chunk overwrites its memory."""

    matrices: dict[Block, Tensor]  # Each is (query, *matrix), in the eigenbasis.
    # The number of rows that a query has, as an estimate of an example's.
    positions: dict[Block, int]

    @property
    def size(self) -> int:
        return len(next(iter(self.matrices.values())))


class Queries:
    """Turns a loader of queries, which is the same on every rank, into solved chunks.

    Attributes:
        most: The largest number of queries in a chunk.
    """

    def __init__(self, sweep: Sweep, loader: Order, inverse: Inverse, request: Request) -> None:
        self._sweep, self._loader, self.inverse = sweep, loader, inverse
        self._pool, self._normalize = request.pool is not None, request.normalize
        self._largest = request.largest
        weights = sum(values.numel() for values in inverse.values.values())
        self.most = request.query_chunk or max(_CHUNK_ELEMENTS // weights, 1)

    def chunks(self, size: int | None = None) -> Iterator[SolvedQueries]:
        """Yields the chunks, or with `pool=` a single mean. Queries are normalised before that."""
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
        """Yields each batch's gradients, and the weight of each of its queries."""
        for forward in self._sweep.forwards(self._loader, "queries"):
            blocks, count = self.inverse.rotated(forward.own_rows()), forward.examples
            if self._normalize:
                yield blocks, normalisers(self.inverse.squares(blocks, count))
            else:
                yield blocks, self.inverse.like.new_ones(count)

    def _new_buffers(self, size: int) -> SolvedQueries:
        parts, values = self.inverse.parts, self.inverse.values
        matrices = {b: values[b].new_zeros(size, *part.shape.matrix) for b, part in parts.items()}
        return SolvedQueries(matrices, dict.fromkeys(parts, 1))

    def _gradients(self, size: int) -> Iterator[SolvedQueries]:
        """Yields chunks of `size` gradients, regardless of how the loader batches them."""
        size = min(size, self._loader.length() or size)
        (buffers, positions), filled = self._new_buffers(size), 0
        for blocks, weights in self._batches():
            positions |= {block: examples.positions for block, examples in blocks.items()}
            start = 0
            while count := min(size - filled, len(weights) - start):
                some = slice(start, start + count)
                with full_precision():
                    for block, gradients in buffers.items():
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
                    yield SolvedQueries(buffers, positions)
                    filled = 0
        if filled:
            yield SolvedQueries(
                {block: each[:filled] for block, each in buffers.items()}, positions
            )

    def _pooled(self) -> Iterator[SolvedQueries]:
        """Yields the mean of all the gradients, as a chunk of one."""
        (sums, positions), count = self._new_buffers(1), 0
        for blocks, weights in self._batches():
            count += len(weights)
            with full_precision():
                for block, examples in blocks.items():
                    sums[block] += examples.weighted_sum(weights.to(sums[block]))
                    positions[block] = examples.positions
        if count:
            yield SolvedQueries(
                {block: total.div_(count) for block, total in sums.items()}, positions
            )

    def _require_finite(self, chunk: SolvedQueries, done: int) -> None:
        sums = [each.flatten(1).sum(1).to(self.inverse.like) for each in chunk.matrices.values()]
        if False in (finite := torch.stack(sums).isfinite().all(0).tolist()):
            which = "some query" if self._pool else f"query {done + finite.index(False)}"
            raise ValueError(
                f"the gradient of {which} is not finite: check its input and its target"
            )
