"""Which rank decomposes and solves each layer."""

import math
from collections.abc import Hashable, Iterable, Sequence

from ekfac.layers.block import Block

_SOLVES_A_REFRESH = 4  # in units of a decomposition's cost for each multiplication


def assign(owners: dict[Block, int], blocks: Iterable[Block], ranks: int) -> dict[Block, int]:
    """`owners`, with a rank for each of the blocks that has none. All come to the same result."""
    loads, jobs = [0.0] * ranks, dict[Hashable, list[Block]]()
    for block in blocks:
        if block not in owners:  # attention's projections are packed in the same parameters
            packed = block.description.bias_start is not None
            jobs.setdefault(block.layers[0].module if packed else block, []).append(block)
    for block, rank in owners.items() if jobs else ():
        loads[rank] += _cost(block)
    chosen = divide([sum(map(_cost, job)) for job in jobs.values()], ranks, loads)
    return owners | {b: rank for job, rank in zip(jobs.values(), chosen, strict=True) for b in job}


def divide(costs: Sequence[float], ranks: int, loads: Sequence[float] = ()) -> list[int]:
    """An owner for each job: the dearest job first, to the rank with the least work.

    `loads` is the work that the ranks have already.
    """
    owners, loads = [0] * len(costs), list(loads) or [0.0] * ranks
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def _cost(block: Block) -> int:
    """The relative cost of decomposing both factors, and of solving with them."""
    if (shape := block.shape) is None:
        return 0
    widths = [side[1] for side in (shape.input_factor, shape.output_factor) if len(side) == 3]
    solving = math.prod(shape.matrix) * (1 + sum(widths))
    return shape.groups * sum(width**3 for width in widths) + _SOLVES_A_REFRESH * solving
