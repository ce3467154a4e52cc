"""The arithmetic of influence scores, a batch and a layer at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.curvature.by_example import ByExample
from ekfac.curvature.forward import Forward
from ekfac.curvature.matrix import damped
from ekfac.curvature.order import Order
from ekfac.curvature.parts import Part
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.vectors import PerLayer
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.messages import NumericalWarning, warn
from ekfac.statistics.rows import Rows

_DAMPING = 0.1  # of a layer's mean eigenvalue
_ASSUMED_EXAMPLES = 10_000  # in a loader that does not say


class Queries(NamedTuple):
    """Some queries' gradients times the damped inverse, as (query, *matrix) for each block."""

    solved: dict[Block, Tensor]
    rotated: set[Block]  # those that are left in the eigenbasis


class Scorer:
    """Scores the examples of one loader, of which each rank has a share."""

    def __init__(
        self, sweep: Sweep, data: Order, parts: dict[Block, Part], eps: PerLayer | None
    ) -> None:
        self._sweep, self._data, self._parts = sweep, data, parts
        self._ranks, self._device = sweep.watch.ranks, sweep.watch.index.device
        named = {block.name: part for block, part in parts.items()}
        if eps is None:
            means = {name: part.spectrum.values.mean() * _DAMPING for name, part in named.items()}
            eps = {n: m.clamp(min=torch.finfo(m.dtype).tiny ** 0.5) for n, m in means.items()}
        values = damped(named, eps)
        self._inverses = {block: values.pop(block.name).detach().reciprocal_() for block in parts}
        self._like = next(reversed(self._inverses.values()))
        self._count: int | None = None  # of this rank's examples, once they have been swept
        self._queries = 0  # how many have been solved

    def own(self) -> Tensor:
        """Each example's influence on itself."""

        def of_batch(forward: Forward) -> Tensor:
            scores = self._like.new_zeros(forward.examples)
            for block, rows in _rows_of(forward).items():
                with full_precision():
                    examples = ByExample(rows, self._parts[block].spectrum)
                    scores += examples.squares(self._inverses[block]).to(scores)
            return scores

        with self._sweep.together():
            scores = torch.cat([self._like.new_zeros(0), *self._scores(of_batch)])
        return self._data.joined(scores)

    def solved(self, sweep: Sweep, queries: Order, size: int) -> Iterator[Queries]:
        """Chunks of up to `size` queries. Each is overwritten by the next."""
        size = min(size, queries.length() or size)
        room = {
            b: t.new_empty(size, *self._parts[b].shape.matrix) for b, t in self._inverses.items()
        }
        filled, positions = 0, dict.fromkeys(room, 1)
        for forward in sweep.forwards(queries, "queries"):
            blocks = {
                b: ByExample(r, self._parts[b].spectrum) for b, r in _rows_of(forward).items()
            }
            positions |= {block: examples.positions for block, examples in blocks.items()}
            start = 0
            while count := min(size - filled, forward.examples - start):
                with full_precision():
                    for block, gradients in room.items():
                        target = gradients[filled : filled + count].zero_()
                        if block in blocks:
                            blocks[block].write_gradients(slice(start, start + count), target)
                start, filled = start + count, filled + count
                if start == forward.examples:
                    blocks.clear()
                if filled == size:
                    yield self._solve(room, filled, positions)
                    filled = 0
        if filled:
            yield self._solve(room, filled, positions)

    def _solve(self, room: dict[Block, Tensor], count: int, positions: dict[Block, int]) -> Queries:
        """Either the queries are rotated back, or all the examples are rotated as they come."""
        examples = self._count or self._data.length() or _ASSUMED_EXAMPLES
        queries = Queries({block: gradients[:count] for block, gradients in room.items()}, set())
        self._require_finite(queries)
        with full_precision():
            for block, gradients in queries.solved.items():
                part = self._parts[block]
                gradients *= self._inverses[block]
                sides = part.shape.inputs, part.shape.outputs
                for_rows = examples * positions[block] * sum(side**2 for side in sides)
                if for_rows < count * math.prod(sides) * sum(sides):
                    queries.rotated.add(block)
                    continue
                for gradient in gradients:
                    gradient.copy_(part.spectrum.rotate_back(gradient))
        return queries

    def _require_finite(self, queries: Queries) -> None:
        sums = sum(each.flatten(1).sum(1).to(self._like) for each in queries.solved.values())
        for is_finite in torch.as_tensor(sums).isfinite().tolist():
            if not is_finite:
                raise ValueError(
                    f"the gradient of query {self._queries} is not finite: check its input and "
                    "its target"
                )
            self._queries += 1

    def against(self, queries: Queries, top_k: int | None) -> tuple[Tensor, ...]:
        """All the scores, or the values and indices of the highest."""
        count = len(next(iter(queries.solved.values())))

        def of_batch(forward: Forward) -> Tensor:
            scores = self._like.new_zeros(count, forward.examples)
            for block, rows in _rows_of(forward).items():
                spectrum = self._parts[block].spectrum if block in queries.rotated else None
                with full_precision():
                    scores += ByExample(rows, spectrum).inner(queries.solved[block]).to(scores)
            return scores

        batches, none = self._scores(of_batch), self._like.new_zeros(count, 0)
        if top_k is not None:
            return self._highest(batches, none, top_k)
        with self._sweep.together():
            scores = torch.cat([none, *batches], 1)
        return (self._data.joined(scores),)

    def _highest(
        self, batches: Iterable[Tensor], values: Tensor, top_k: int
    ) -> tuple[Tensor, Tensor]:
        indices, seen, ranks = values.long(), 0, self._ranks
        kept = top_k + self._data.repeats
        with self._sweep.together():
            for scores in batches:
                new = torch.arange(seen, (seen := seen + scores.shape[1]), device=scores.device)
                values, indices = _top([values, scores], [indices, new.expand_as(scores)], kept)
        where, total = self._data.places(seen)
        indices = where.to(indices.device)[indices]
        shares = ranks.gather((values.masked_fill(indices < 0, -math.inf).cpu(), indices.cpu()))
        found = _top([v for v, _ in shares], [i for _, i in shares], min(top_k, total))
        return found[0].to(values.device), found[1].to(values.device)

    def _scores(self, of_batch: Callable[[Forward], Tensor]) -> Iterator[Tensor]:
        """Each batch's (..., example). Those that are not finite are NaN."""
        count, most = 0, self._like.new_zeros(())
        for scores in map(of_batch, self._sweep.forwards(self._data, "scores")):
            scores = scores.nan_to_num_(math.nan, math.nan, math.nan)
            count, most = count + scores.shape[-1], most.maximum(scores.amax())
            yield scores
        if self._count not in (None, count):
            raise ValueError(
                f"{self._data.name} gave {self._count} examples and then {count}. It is swept once "
                "for each chunk of queries: pass a list or a DataLoader, or a larger query_chunk"
            )
        self._count = count
        if most.isnan():
            warn(
                f"some examples of {self._data.name} are not finite. Their scores are NaN, which "
                "top_k ranks last",
                NumericalWarning,
            )


def _rows_of(forward: Forward) -> dict[Block, Rows]:
    """With the gradient of each example's own loss."""
    recordings = forward.recordings(forward.seeds(torch.default_generator))
    return {block: rows for recording in recordings for block, rows in recording.rows.items()}


def _top(values: list[Tensor], indices: list[Tensor], count: int) -> tuple[Tensor, Tensor]:
    joined = torch.cat(values, 1)
    # torch.topk would put NaN first. Only a sampler's repeats, at -inf, come after it here.
    ranked = joined.nan_to_num(torch.finfo(joined.dtype).min, neginf=-math.inf)
    chosen = ranked.topk(min(count, joined.shape[1])).indices
    return joined.gather(1, chosen), torch.cat(indices, 1).gather(1, chosen)
