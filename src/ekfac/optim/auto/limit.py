"""How far a step would move the predictions, from what a refresh has recorded.

To first order a step lowers its own batch's loss by ⟨gradient, update⟩. If every output moved by
one unit against its gradient, the loss would fall by the sum of those gradients' sizes. The ratio
is the outputs' mean movement, whatever the loss's scale, reduction or clipping.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from ekfac.capture.calls import Sums
from ekfac.capture.chunks import Rows
from ekfac.capture.grams import input_gram
from ekfac.distributed import Team, whole
from ekfac.engine.estimator import Step
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import sandwich
from ekfac.linalg.precision import read_together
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
    total, (mine, sums) = max(sum(falls.values()), 0), step.head or (None, {})
    votes = team.add_numbers([bool(sums) and mine is block for block in step.ready])
    if any(votes):  # every rank must measure the same layer
        head = step.ready[votes.index(max(votes))]
        sums = sums if mine is head else measure_head(Rows(head, []))
        if unit := _fall_for_one_unit(team, head, sums, step.gradients[head.weight], steps):
            return total / unit / _MOST_MOVEMENT
    last = next((falls[block] for block in reversed(step.ready) if falls.get(block, 0) > 0), 0)
    return min(total / last / _MOST_TIMES_THE_LAST, _MOST_BLIND_EXCESS) if last else 0


def _fall_for_one_unit(team: Team, head: Block, sums: Sums, gradient: Tensor, steps: int) -> float:
    """In the scale of `gradient`, which may have been unscaled or clipped since the pass."""
    assert head.shape is not None
    team.add(sums.values())
    recorded, inputs = sums["gradient"], sums["input"]
    weight, actual = (
        head.shape.read(whole(t), None, inputs.dtype) for t in (head.weight, gradient)
    )
    if weight.shape[1] > 1:  # logits may share any offset
        weight = weight - weight.mean(1, keepdim=True)
    squares = (sandwich(None, weight, inputs) * weight).sum(-1).mean()  # of an output, over rows
    products = torch.stack([squares, actual.norm(), recorded.norm(), (actual * recorded).sum()])
    sizes, energy, drift, rows, squared, norm, seen, overlap = read_together([sums["g"], products])
    if not (seen and rows):
        return 0
    spread = max(squared / rows, 0) ** 0.5
    # A softmax's gradients sum to zero over the classes. Rows that do not make up the gradient
    # mean a loss of something other than the outputs, such as their derivatives.
    if drift < 0.01 * energy or overlap < 0.99 * norm * seen:
        unit = max(1, spread / _NATS_IN_SPREAD)
    else:
        unit = max(spread / _UNITS_IN_SPREAD, _LEAST_UNIT, 1 / (1 + (steps - 1) / _SETTLING))
    return sizes * norm / seen * unit


def measure_head(rows: Rows) -> Sums:
    """The rows' gradient and input factor, and "g": Σ |g|, Σ g², Σ (a row's Σ g)² and Σ 1."""
    if rows.block.description.one_hot:
        return {}
    gradient, sums = rows.zeros(*rows.shape.matrix), rows.zeros(4)
    padding = rows.padding()
    sums[3] = rows.held_counts()[0] - (0 if padding is None else padding)
    for piece in (piece for piece in rows.own if not piece.grams):
        for x, gy in rows.chunks(piece, max(gradient.shape[1:])):
            for inputs, slopes in piece.layer.row_pairs(x, gy):
                gradient += matmul(slopes.flatten(1, 2).mT, inputs.flatten(1, 2))
                squares = (torch.linalg.vector_norm(t).square() for t in (slopes, slopes.sum(-1)))
                sums[:3] += torch.stack([slopes.abs().sum(), *squares])
    return {"gradient": gradient, "input": input_gram(rows, {}), "g": sums}
