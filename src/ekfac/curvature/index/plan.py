"""How an example's bytes are shared among the layers, and which directions each one keeps.

A layer's gradient has three sides: groups, outputs and inputs. Each side keeps its leading
directions in the eigenbasis. Where those are too many, neighbours are added up with random signs.
"""

import math
from collections.abc import Collection
from typing import TypedDict

import torch
from torch import Tensor

from ekfac.curvature.index.codes import BLOCK_BYTES, Signs
from ekfac.curvature.index.projection import Projection, Side
from ekfac.curvature.inverse import Inverse
from ekfac.layers.block import Block

_ENOUGH = 0.99  # of the variance of a layer's scores
_ENOUGH_OF_A_SIDE = 0.999
_CANDIDATES = 4  # coordinates for each sign that is kept
# At 0 a side keeps only as many directions as it has coordinates, and misses what is rare. At 1 it
# keeps all that matter, and drowns that in their noise.
_REACH = 2 / 3


class LayerPlan(TypedDict):
    """`signs` has a bit for each coordinate, set if its sign is kept. It is None for `Factors`."""

    eps: float
    bytes: int
    sides: list[Side]
    signs: str | None


def plan(inverse: Inverse, one_row: Collection[Block], room: int) -> dict[Block, LayerPlan]:
    """For up to `room` bytes in all."""

    def ranked(block: Block) -> _Box | _Vectors:
        variances = inverse.parts[block].spectrum.values * inverse.values[block]
        return (_Vectors if block in one_row else _Box)(variances.flatten(0, -3))

    needs, weights, found = {}, {}, {}
    for block in inverse.parts:
        layer = ranked(block)
        needs[block], weights[block] = layer.need, max(layer.dimension, 1) ** 0.5
    # Those that need less than their share come first, and leave the rest to the others.
    for block in sorted(needs, key=lambda block: needs[block] / weights[block]):
        spare = room - BLOCK_BYTES * len(weights)
        share = BLOCK_BYTES + int(spare * weights[block] / sum(weights.values()))
        size = min(share if block in one_row else share - share % BLOCK_BYTES, needs[block])
        sides, eps = ranked(block).sides(size), float(inverse.eps[block.name])
        signs = None if block in one_row else Signs.choose(Projection(sides, inverse, block), size)
        found[block] = LayerPlan(eps=eps, bytes=size, sides=sides, signs=signs)
        room -= size
        del weights[block]
    return {block: found[block] for block in inverse.parts}


class _Ranked:
    """A layer's directions, by how much they add to the variance of a score.

    Attributes:
        dimension: The effective one.
    """

    def __init__(self, variances: Tensor) -> None:
        """They are those of the whitened gradient, as (group, output, input)."""
        self.dimension, self._shares = float(variances.sum()), variances.square()
        margins = (self._shares.sum([a for a in range(3) if a != axis]) for axis in range(3))
        self._margins = [margin.sort(descending=True, stable=True) for margin in margins]

    def _leading(self, directions: list[int], coordinates: list[int]) -> list[Side]:
        return [
            Side(directions=margin.indices[:kept].tolist(), coordinates=count)
            for margin, kept, count in zip(self._margins, directions, coordinates, strict=True)
        ]


class _Vectors(_Ranked):
    """For a byte for each output and input."""

    @property
    def need(self) -> int:
        sums = (margin.values.cumsum(0) for margin in self._margins[1:])
        return sum(int((held < _ENOUGH_OF_A_SIDE * held[-1]).sum()) + 1 for held in sums)

    def sides(self, size: int) -> list[Side]:
        _, outputs, inputs = (margin.values[1:] for margin in self._margins)
        best = torch.cat([outputs, inputs]).topk(size - 2).indices
        kept = 1 + int((best < len(outputs)).sum())
        return self._leading([1, kept, size - kept], [1, kept, size - kept])


class _Box(_Ranked):
    """For a bit for each coordinate."""

    def __init__(self, variances: Tensor) -> None:
        super().__init__(variances)
        held = self._shares
        for axis, margin in enumerate(self._margins):
            held = held.index_select(axis, margin.indices).cumsum_(axis)
        self._held = held.clamp_(max=_ENOUGH * held[-1, -1, -1])  # by each box of leading ones
        self.need = math.ceil(math.prod(self._best(held.numel())) / 8 / BLOCK_BYTES) * BLOCK_BYTES

    def sides(self, size: int) -> list[Side]:
        most = 8 * size * _CANDIDATES
        box = self._best(int(most * max(8 * self.need / most, 1) ** _REACH))
        counts: dict[int, int] = {}
        for axis in sorted(range(3), key=box.__getitem__):
            rest = [length for other, length in enumerate(box) if other not in counts]
            shrinkage = min(most / math.prod(rest), 1) ** (1 / len(rest))
            counts[axis] = max(int(box[axis] * shrinkage), 1)
            most //= counts[axis]
        return self._leading(box, [counts[axis] for axis in range(3)])

    def _best(self, most: int) -> list[int]:
        """Of the boxes with up to so many directions that hold the most, the smallest."""
        groups, outputs, inputs = self._held.shape
        counts = [torch.arange(1, n + 1, device=self._held.device) for n in (groups, outputs)]
        rows = torch.outer(*counts)
        widest = (most // rows).clamp(max=inputs)
        held = self._held.gather(2, (widest - 1).clamp(min=0)[..., None])[..., 0]
        held = held.masked_fill(widest == 0, -1)
        columns = (self._held < held[..., None]).sum(2) + 1
        best = int((rows * columns).masked_fill(held < held.max(), most + 1).argmin())
        return [best // outputs + 1, best % outputs + 1, int(columns.flatten()[best])]
