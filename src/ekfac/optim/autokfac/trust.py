"""How far a step would move the predictions, from what a refresh has recorded.

To first order a step lowers its own batch's loss by ⟨gradient, update⟩. If every output moved by
one unit against its gradient, the loss would fall by the sum of those gradients' sizes. The ratio
is the outputs' mean movement, whatever the loss's scale, reduction or clipping.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import full_tensor
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import sandwich
from ekfac.linalg.precision import read_together
from ekfac.linalg.products import matmul
from ekfac.statistics.calls import Sums
from ekfac.statistics.grams import input_gram
from ekfac.statistics.rows import Rows

_MOST_MOVEMENT = 0.5  # in units, which for logits are nats
_NATS_IN_SPREAD = 10  # logits that are larger than this have larger units
# Other outputs, such as pixels or prices, have no unit but their own spread.
_UNITS_IN_SPREAD, _LEAST_UNIT = 5, 0.2
_SETTLING = 30  # steps. Until then the spread says more of the initial weights than of the targets
# The ratio weighs each output by its error. If a few errors dwarf the others, it tells how far
# those few move, and they have further to go. So a tail beyond a normal one raises the unit.
_NORMAL_TAIL, _MOST_FOR_A_TAIL = math.pi / 2 - 1, 4
# A step that suited the first errors would drown what is left of them. So below this share of the
# largest errors the unit falls with them, though not far, since one outlier may be the largest.
_NEARLY_FITTED, _LEAST_FOR_A_FIT = 1 / 2, 1 / 4
# With no outputs to go by, the whole step may do this many times what the last matrix's does.
_MOST_TIMES_THE_LAST = 12.0
_MOST_BLIND_EXCESS = 8.0  # since the last matrix need not be the head


class Head(NamedTuple):
    """The layer that was called last on this rank, and what `measure_head` gave for it."""

    block: Block
    sums: Sums


class Errors(NamedTuple):
    """Of a step's gradients at the outputs, in the scale of `.grad`. All are 0 if unknown."""

    unit: float = 0.0  # the fall in the loss if every output moved by one unit against its own
    sizes: float = 0.0  # Σ |g|, with each g times the number of rows, which undoes a mean
    squares: float = 0.0  # Σ g², likewise


def excess(falls: Sequence[float], unit: float) -> float:
    """How many times too long a full step is, from each block's part of the fall in the loss.

    `unit` is that of `Errors`.
    """
    total = max(sum(falls), 0)
    if unit:
        return total / unit / _MOST_MOVEMENT
    last = next((fall for fall in reversed(falls) if fall > 0), 0)
    return min(total / last / _MOST_TIMES_THE_LAST, _MOST_BLIND_EXCESS) if last else 0


def errors_at_the_head(
    ranks: RankGroup,
    mine: Head | None,
    moving: list[Block],
    gradients: Mapping[Tensor, Tensor],
    steps: int,
    remaining: float,
) -> Errors:
    """`gradients` may have been unscaled or clipped since the passes were recorded.

    `remaining` is the size of the recent errors, as a share of the largest.
    """
    block, sums = mine or (None, {})
    votes = ranks.add_numbers([bool(sums) and block is other for other in moving])
    if not any(votes):
        return Errors()
    head = moving[votes.index(max(votes))]  # every rank must measure the same layer
    sums, gradient = sums if block is head else measure_head(Rows(head, [])), gradients[head.weight]
    assert head.shape is not None
    ranks.add(sums.values())
    recorded, inputs = sums["head_gradient"], sums["head_input"]
    weight, actual = (
        head.shape.read(full_tensor(t), None, inputs.dtype) for t in (head.weight, gradient)
    )
    if weight.shape[1] > 1:  # logits may share any offset
        weight = weight - weight.mean(1, keepdim=True)
    squares = (sandwich(None, weight, inputs) * weight).sum(-1).mean()  # of an output, over rows
    products = torch.stack([squares, actual.norm(), recorded.norm(), (actual * recorded).sum()])
    sizes, energy, drift, errors, rows, squared, norm, seen, overlap = read_together(
        [sums["head_sums"], products]
    )
    if not (seen and rows):
        return Errors()
    spread = max(squared / rows, 0) ** 0.5
    # A softmax's gradients sum to zero over the classes. Rows that do not make up the gradient
    # mean a loss of something other than the outputs, such as their derivatives.
    if drift < 0.01 * energy or overlap < 0.99 * norm * seen:
        unit = max(1, spread / _NATS_IN_SPREAD)
    else:
        unit = _unit_of_values(spread, errors * energy / sizes / sizes - 1, remaining, steps)
    scale = norm / seen
    return Errors(sizes * scale * unit, sizes * scale * rows, energy * scale * rows * scale * rows)


def _unit_of_values(spread: float, tail: float, remaining: float, steps: int) -> float:
    """For outputs that are not logits. `tail` is var(|g|) / mean(|g|)²."""
    for_the_tail = min(max(tail / _NORMAL_TAIL, 1), _MOST_FOR_A_TAIL)
    for_the_fit = min(max(remaining / _NEARLY_FITTED, _LEAST_FOR_A_FIT), 1)
    settled = max(spread / _UNITS_IN_SPREAD, _LEAST_UNIT) * for_the_tail
    return max(settled, 1 / (1 + (steps - 1) / _SETTLING)) * for_the_fit


def measure_head(rows: Rows) -> Sums:
    """The rows' gradient and input factor, and five sums.

    Those are Σ |g|, Σ g², Σ (a row's Σ g)², and the numbers of errors that are not 0 and of rows.
    """
    if rows.block.description.one_hot:
        return {}
    gradient, sums = rows.zeros(*rows.shape.matrix), rows.zeros(5)
    padding = rows.padding()
    sums[4] = rows.held_counts()[0] - (0 if padding is None else padding)
    for piece in (piece for piece in rows.own if not piece.grams):
        for x, gy in rows.chunks(piece, max(gradient.shape[1:])):
            for inputs, slopes in piece.layer.row_pairs(x, gy):
                gradient += matmul(slopes.flatten(1, 2).mT, inputs.flatten(1, 2))
                squares = (torch.linalg.vector_norm(t).square() for t in (slopes, slopes.sum(-1)))
                sizes, errors = (torch.linalg.vector_norm(slopes, order) for order in (1, 0))
                sums[:4] += torch.stack([sizes, *squares, errors])
    return {"head_gradient": gradient, "head_input": input_gram(rows, {}), "head_sums": sums}
