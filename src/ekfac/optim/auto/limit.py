"""How far a step would move the predictions, from what a refresh has recorded.

To first order a step lowers its own batch's loss by ⟨gradient, update⟩. If every output moved by
one unit against its gradient, the loss would fall by the sum of those gradients' sizes. The ratio
is the outputs' mean movement, whatever the loss's scale, reduction or clipping.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ekfac.capture.chunks import Rows
from ekfac.distributed import Team, whole
from ekfac.engine.estimator import Step
from ekfac.layers.block import Block
from ekfac.linalg.products import matmul

_MOST_MOVEMENT = 0.5  # in units, which for logits are nats
_NATS_IN_SPREAD = 10  # logits that are larger than this have larger units
# Other outputs, such as pixels or prices, have no unit but their own spread.
_UNITS_IN_SPREAD, _LEAST_UNIT = 5, 0.2
_SETTLING = 30  # steps. Until then the spread says more of the initial weights than of the targets
# With no outputs to go by, the whole step may do this many times what the last matrix's does.
_MOST_TIMES_THE_LAST = 12.0
_MOST_BLIND_EXCESS = 8.0  # since the last matrix need not be the head


def excess(team: Team, step: Step, falls: Mapping[Block, float], steps: int) -> float:
    """How many times too long a full step is, given each block's part of the fall in the loss."""
    total, mine = max(sum(falls.values()), 0), step.last_rows
    votes = team.add_numbers([mine is not None and mine.block is block for block in step.ready])
    if any(votes):  # every rank must measure the same layer
        head = step.ready[votes.index(max(votes))]
        rows = mine if mine is not None and mine.block is head else Rows(head, [])
        if unit := _fall_for_one_unit(team, rows, step.gradients[head.weight], steps):
            return total / unit / _MOST_MOVEMENT
    last = next((falls[block] for block in reversed(step.ready) if falls.get(block, 0) > 0), 0)
    return min(total / last / _MOST_TIMES_THE_LAST, _MOST_BLIND_EXCESS) if last else 0


def _fall_for_one_unit(team: Team, rows: Rows, gradient: Tensor, steps: int) -> float:
    """In the scale of `gradient`, which may have been unscaled or clipped since the pass."""
    weight, actual = (
        rows.shape.read(whole(tensor), None, rows.dtype) for tensor in (rows.block.weight, gradient)
    )
    recorded, sums = _sums(rows, weight)
    team.add([recorded, sums])
    products = torch.stack([actual.norm(), recorded.norm(), (actual * recorded).sum()])
    sizes, energy, drift, squares, count, norm, seen, overlap = torch.cat([sums, products]).tolist()
    if not (seen and count):
        return 0
    spread = (squares / count) ** 0.5
    # A softmax's gradients sum to zero over the classes. Rows that do not make up the gradient
    # mean a loss of something other than the outputs, such as their derivatives.
    if drift < 0.01 * energy or overlap < 0.99 * norm * seen:
        unit = max(1, spread / _NATS_IN_SPREAD)
    else:
        unit = max(spread / _UNITS_IN_SPREAD, _LEAST_UNIT, 1 / (1 + (steps - 1) / _SETTLING))
    return sizes * norm / seen * unit


def _sums(rows: Rows, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' own gradient of the weight; and Σ |g|, Σ g², Σ (a row's Σ g)², Σ output², Σ 1."""
    gradient, sums = torch.zeros_like(weight, memory_format=torch.contiguous_format), rows.zeros(5)
    for piece in rows.own:
        for x, gy in rows.chunks(piece, max(weight.shape[1:])):
            inputs = piece.layer.input_rows(x, gy).flatten(1, 2)
            slopes = piece.layer.output_rows(gy).flatten(1, 2)
            gradient += matmul(slopes.mT, inputs)
            outputs = matmul(inputs, weight.mT)
            if outputs.shape[-1] > 1:  # logits may share any offset
                outputs = outputs - outputs.mean(-1, keepdim=True)
            terms = slopes.abs(), slopes.square(), slopes.sum(-1).square(), outputs.square()
            sums[:4] += torch.stack([term.sum() for term in terms])
            sums[4] += outputs.numel()
    return gradient, sums
