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
_UNITS_IN_SPREAD = 10  # outputs that are larger than this, such as raw prices, have larger units
# With no outputs to go by, the whole step may do this many times what the last matrix's does.
_MOST_TIMES_THE_LAST = 12.0
_MOST_BLIND_EXCESS = 8.0  # since the last matrix need not be the head


def excess(team: Team, step: Step, falls: Mapping[Block, float]) -> float:
    """How many times too long a full step is, given each block's part of the fall in the loss."""
    total, mine = max(sum(falls.values()), 0), step.last_rows
    votes = team.add_numbers([mine is not None and mine.block is block for block in step.ready])
    if any(votes):  # every rank must measure the same layer
        head = step.ready[votes.index(max(votes))]
        rows = mine if mine is not None and mine.block is head else Rows(head, [])
        if unit := _fall_for_one_unit(team, rows, step.gradients[head.weight]):
            return total / unit / _MOST_MOVEMENT
    last = next((falls[block] for block in reversed(step.ready) if falls.get(block, 0) > 0), 0)
    return min(total / last / _MOST_TIMES_THE_LAST, _MOST_BLIND_EXCESS) if last else 0


def _fall_for_one_unit(team: Team, rows: Rows, gradient: Tensor) -> float:
    """In the scale of `gradient`, which may have been unscaled or clipped since the pass."""
    weight = rows.shape.read(whole(rows.block.weight), None, rows.dtype)
    recorded, sums = _sums(rows, weight)
    team.add([recorded, sums])
    norms = [tensor.to(rows.dtype).norm() for tensor in (whole(gradient), recorded)]
    sizes, squares, count, actual, seen = torch.cat([sums, torch.stack(norms)]).tolist()
    if not (seen and count):
        return 0
    return sizes * actual / seen * max(1, (squares / count) ** 0.5 / _UNITS_IN_SPREAD)


def _sums(rows: Rows, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The rows' own gradient of the weight; and Σ |output gradient|, Σ output², and the count."""
    gradient, sums = torch.zeros_like(weight, memory_format=torch.contiguous_format), rows.zeros(3)
    for piece in rows.own:
        for x, gy in rows.chunks(piece, max(weight.shape[1:])):
            inputs = piece.layer.input_rows(x, gy).flatten(1, 2)
            slopes = piece.layer.output_rows(gy).flatten(1, 2)
            gradient += matmul(slopes.mT, inputs)
            outputs = matmul(inputs, weight.mT)
            if outputs.shape[-1] > 1:  # logits may share any offset
                outputs = outputs - outputs.mean(-1, keepdim=True)
            sums[0] += slopes.abs().sum()
            sums[1] += outputs.square().sum()
            sums[2] += outputs.numel()
    return gradient, sums
