"""What the ranks must agree on: their set-up, each step's counts, and each block's owner."""

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from itertools import compress
from typing import Any, NamedTuple

from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import is_sharded
from ekfac.layers.block import Block
from ekfac.linalg.precision import norms_of
from ekfac.options import Settings
from ekfac.statistics.batch import Counts


class RankTotals(NamedTuple):
    """A step's counts and flags, combined over the ranks."""

    examples: float
    counts: dict[Block, Counts]  # It has the blocks that have rows.
    flags: list[bool]  # Each is set if it was on any rank.
    marked: set[Block]  # These were marked on any rank.
    agree: bool  # It is True if all ranks gave the same signature.


def pool(
    ranks: RankGroup,
    blocks: list[Block],
    examples: int,
    measured: int,
    rows: Mapping[Block, Sequence[float]],
    flags: Sequence[bool] = (),
    marked: Collection[Block] = (),
    signature: float = 0,
) -> RankTotals:
    """Combines all that the ranks must decide alike, in one small collective.

    A block that one rank has stopped preconditioning is stopped on all of them.

    Args:
        measured: How many of the examples the rows come from.
        rows: Each block's numbers of output and input rows.
        signature: The result of `gradient_signature`.
    """
    mine: list[float] = [examples, measured, signature, signature**2, *flags]
    for block in blocks:
        mine += [*rows.get(block, (0, 0)), block.hook_fault is not None, block in marked]
    totals, first = ranks.sum_numbers(mine), 4 + len(flags)
    counts = {}
    marked = set(compress(blocks, totals[first + 3 :: 4]))
    for block, start in zip(blocks, range(first, len(mine), 4), strict=True):
        output_rows, input_rows, given_up = totals[start : start + 3]
        if given_up:
            block.give_up("another rank could not take its statistics")
        elif output_rows and totals[1]:
            counts[block] = Counts(totals[1], output_rows, input_rows)
    agree = totals[2] ** 2 >= ranks.size * totals[3] * (1 - 1e-12)  # This means no variance.
    return RankTotals(totals[0], counts, list(map(bool, totals[4:first])), marked, agree)


def gradient_signature(gradients: Collection[Tensor]) -> float:
    """Returns a number that is equal on ranks that have averaged their gradients."""
    plain = [gradient for gradient in gradients if not is_sharded(gradient)]
    return float(norms_of([plain[0], plain[-1]]).float().sum()) * len(plain) if plain else 0


def shared_description(settings: Settings, blocks: list[Block]) -> dict[str, Any]:
    """Returns the options and the layers' shapes, which all ranks must have in common."""
    description = {
        f"option {field.name}": "a callable" if callable(value) else value
        for field in fields(settings)
        if field.name not in ("skip", "include", "only", "examples", "scaler", "process_group")
        for value in [getattr(settings, field.name)]
    }
    return description | {f"layer {block.name!r}": block.shape or "lazy" for block in blocks}


# Dividing the blocks among the ranks

# Solves are weighted by this much against decompositions, since they run more often.
_SOLVES_A_REFRESH = 4


def assign_owners(
    owners: dict[Block, int], blocks: Iterable[Block], ranks: int
) -> dict[Block, int]:
    """Returns `owners`, extended to all the blocks. Every rank computes the same result."""
    loads, jobs = [0.0] * ranks, dict[Hashable, list[Block]]()
    for block in blocks:
        if block not in owners:  # Attention's projections share parameters, and so an owner.
            packed = block.description.bias_start is not None
            jobs.setdefault(block.layers[0].module if packed else block, []).append(block)
    for block, rank in owners.items() if jobs else ():
        loads[rank] += _cost(block)
    chosen = divide([sum(map(_cost, job)) for job in jobs.values()], ranks, loads)
    return owners | {b: rank for job, rank in zip(jobs.values(), chosen, strict=True) for b in job}


def divide(costs: Sequence[float], ranks: int, loads: Sequence[float] = ()) -> list[int]:
    """Returns an owner for each job, by giving the costliest to the least loaded rank in turn.

    `loads` is the work that the ranks have already.
    """
    owners, loads = [0] * len(costs), list(loads) or [0.0] * ranks
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def _cost(block: Block) -> int:
    """Returns the relative cost of decomposing both factors, and of solving with them."""
    if (shape := block.shape) is None:
        return 0
    widths = [side[1] for side in (shape.input_factor, shape.output_factor) if len(side) == 3]
    solving = math.prod(shape.matrix) * (1 + sum(widths))
    return shape.groups * sum(width**3 for width in widths) + _SOLVES_A_REFRESH * solving
