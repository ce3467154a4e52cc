"""Dividing an example's bytes among the layers, and choosing the directions that each keeps.

A layer's gradient has three sides: groups, outputs and inputs. Each side keeps its leading
directions in the eigenbasis, ranked by how much they add to the variance of a score. The plan
depends only on the curvature, and is stored in the header. `benchmarks/programs/datamodeling.py`
measures its quality.
"""

import math
from collections.abc import Collection
from typing import TypedDict

import torch
from torch import Tensor

from ekfac.curvature.index.codes import BIT_CODES, BLOCK_BYTES, Projector, Side
from ekfac.curvature.influence.queries import Inverse
from ekfac.layers.block import Block

_ENOUGH = 0.99  # A layer needs no more bytes once it keeps this fraction of its scores' variance.
_ENOUGH_OF_A_SIDE = 0.999
_CANDIDATES = 4  # The projection has this many coordinates for each sign that is kept.
# This exponent sets how many directions share the coordinates. At 0 none share, and rare ones are
# lost. At 1 all that matter are kept, and rare ones drown in the noise of sharing.
_REACH = 2 / 3
# A box that is too large by up to this factor is truncated, which loses less than sharing.
_FOLD_FROM = 2
_PEAKS_FROM = 2  # A layer that needs this many times the bytes that it gets is coded by `PeakCode`.
_POWER = 0.75  # A layer's bytes are in proportion to this power of its effective dimension.
# The weakest directions count as unseen while their variance is within `_UNSEEN` of the kept ones'.
# They get one coordinate each, up to `_MIN_SPARE` or to `_SPARE` of the side's others, whichever is
# more.
_UNSEEN, _MIN_SPARE, _SPARE = 0.02, 32, 1 / 16


class LayerPlan(TypedDict):
    """How one layer is stored.

    Attributes:
        code: "signs", "peaks" or "factors", for the three codes of `codes.py`.
        signs, added: The masks that `SignCode.choose` returned.
    """

    code: str
    eps: float
    bytes: int
    sides: list[Side]
    signs: str
    added: str


def plan_layers(
    inverse: Inverse, one_row: Collection[Block], budget: int
) -> dict[Block, LayerPlan]:
    """Returns each block's plan, for up to `budget` bytes in all.

    Args:
        one_row: The blocks that have one row for each example, and so get an `OuterProductCode`.
    """

    def ranked(block: Block) -> _BoxPlanner | _OuterProductPlanner:
        variances = inverse.parts[block].spectrum.values * inverse.values[block]
        return (_OuterProductPlanner if block in one_row else _BoxPlanner)(variances.flatten(0, -3))

    needs, weights, found = {}, {}, {}
    for block in inverse.parts:
        layer = ranked(block)
        needs[block], weights[block] = layer.need, max(layer.dimension, 1) ** _POWER
    # Layers that need less than their portion come first, and leave the rest to the others.
    for block in sorted(needs, key=lambda block: needs[block] / weights[block]):
        spare = budget - BLOCK_BYTES * len(weights)
        share = BLOCK_BYTES + int(spare * weights[block] / sum(weights.values()))
        size = min(share if block in one_row else share - share % BLOCK_BYTES, needs[block])
        sides, eps = ranked(block).sides(size), float(inverse.eps[block.name])
        if block in one_row:
            code, signs, added = "factors", "", ""
            size = sum(side["coordinates"] + side["spare"] for side in sides[1:])
        else:
            code = "peaks" if needs[block] > _PEAKS_FROM * size else "signs"
            signs, added = BIT_CODES[code].choose(Projector(sides, inverse, block), sides, size)
        found[block] = LayerPlan(
            code=code, eps=eps, bytes=size, sides=sides, signs=signs, added=added
        )
        budget -= size
        del weights[block]
    return {block: found[block] for block in inverse.parts}


class _Planner:
    """Ranks a layer's directions by how much they add to the variance of a score.

    Attributes:
        dimension: The layer's effective dimension, which is the trace of F (F + eps I)⁻¹.
    """

    def __init__(self, variances: Tensor) -> None:
        """Takes the variances of the whitened gradient, (group, output, input)."""
        self.dimension, self._shares = float(variances.sum()), variances.square()
        margins = (self._shares.sum([a for a in range(3) if a != axis]) for axis in range(3))
        self._margins = [margin.sort(descending=True, stable=True) for margin in margins]

    def _side(self, axis: int, kept: int, coordinates: int, most_spare: float = math.inf) -> Side:
        """Returns the side with `kept` leading directions, and the unseen among the others."""
        variances, order = self._margins[axis].values.sqrt(), self._margins[axis].indices.tolist()
        from_last = variances[kept:].flip(0).cumsum(0)
        unseen = int((from_last <= _UNSEEN * variances[:kept].sum()).sum())
        spare = int(min(unseen, max(_MIN_SPARE, _SPARE * coordinates), most_spare))
        last = order[len(order) - unseen :] if spare else []
        return Side(directions=order[:kept], coordinates=coordinates, unseen=last, spare=spare)


class _OuterProductPlanner(_Planner):
    """Plans an `OuterProductCode`, which costs one byte for each kept output and input."""

    @property
    def need(self) -> int:
        """The number of bytes beyond which the layer gains almost nothing."""
        return sum(side["coordinates"] + side["spare"] for side in self._enough())

    def _enough(self) -> list[Side]:
        sums = (margin.values.cumsum(0) for margin in self._margins[1:])
        counts = (int((held < _ENOUGH_OF_A_SIDE * held[-1]).sum()) + 1 for held in sums)
        return [self._side(axis, count, count) for axis, count in enumerate(counts, start=1)]

    def sides(self, size: int) -> list[Side]:
        """Returns the best three sides for `size` bytes."""
        if size >= self.need:
            return [self._side(0, 1, 1), *self._enough()]
        spare = [min(side["spare"], max(int(_SPARE * size), 1)) for side in self._enough()]
        _, outputs, inputs = (margin.values[1:] for margin in self._margins)
        best = torch.cat([outputs, inputs]).topk(size - sum(spare) - 2).indices
        counts = [1 + int(chosen.sum()) for chosen in (best < len(outputs), best >= len(outputs))]
        both = (self._side(1 + n, counts[n], counts[n], spare[n]) for n in range(2))
        return [self._side(0, 1, 1), *both]


class _BoxPlanner(_Planner):
    """Plans a `SignCode` or a `PeakCode`, which keep a box of leading directions."""

    def __init__(self, variances: Tensor) -> None:
        super().__init__(variances)
        held = self._shares
        for axis, margin in enumerate(self._margins):
            held = held.index_select(axis, margin.indices).cumsum_(axis)
        # Each entry is the variance that the box up to that corner holds.
        self._held = held.clamp_(max=_ENOUGH * held[-1, -1, -1])
        self.need = math.ceil(math.prod(self._best(held.numel())) / 8 / BLOCK_BYTES) * BLOCK_BYTES

    def sides(self, size: int) -> list[Side]:
        """Returns the best three sides for `size` bytes."""
        most = 8 * size * _CANDIDATES
        box = self._best(int(most * max(8 * self.need / most / _FOLD_FROM, 1) ** _REACH))
        counts: dict[int, int] = {}
        for axis in sorted(range(3), key=box.__getitem__):
            rest = [length for other, length in enumerate(box) if other not in counts]
            shrinkage = min(most / math.prod(rest), 1) ** (1 / len(rest))
            counts[axis] = max(int(box[axis] * shrinkage), 1)
            most //= counts[axis]
        return [self._side(axis, box[axis], counts[axis]) for axis in range(3)]

    def _best(self, most: int) -> list[int]:
        """Returns the smallest box that holds the most variance in up to `most` directions."""
        groups, outputs, inputs = self._held.shape
        counts = [torch.arange(1, n + 1, device=self._held.device) for n in (groups, outputs)]
        rows = torch.outer(*counts)
        widest = (most // rows).clamp(max=inputs)
        held = self._held.gather(2, (widest - 1).clamp(min=0)[..., None])[..., 0]
        held = held.masked_fill(widest == 0, -1)
        columns = (self._held < held[..., None]).sum(2) + 1
        best = int((rows * columns).masked_fill(held < held.max(), most + 1).argmin())
        return [best // outputs + 1, best % outputs + 1, int(columns.flatten()[best])]
