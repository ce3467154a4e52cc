"""What the ranks must agree on, once at the start and then at each step with statistics."""

from collections.abc import Collection, Mapping, Sequence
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


class Pooled(NamedTuple):
    """Totals over the ranks."""

    examples: float
    counts: dict[Block, Counts]  # of the blocks that have rows
    flags: list[bool]  # each is set if it was on any rank
    marked: set[Block]  # on any rank
    agree: bool  # whether all ranks gave the same sign


def pool(
    ranks: RankGroup,
    blocks: list[Block],
    examples: int,
    measured: int,
    rows: Mapping[Block, Sequence[float]],
    flags: Sequence[bool] = (),
    marked: Collection[Block] = (),
    sign: float = 0,
) -> Pooled:
    """Settles all that the ranks must decide alike, in one small collective.

    `measured` is how many of the examples the rows are from.
    """
    mine: list[float] = [examples, measured, sign, sign**2, *flags]
    for block in blocks:
        mine += [*rows.get(block, (0, 0)), block.hook_fault is not None, block in marked]
    totals, first = ranks.add_numbers(mine), 4 + len(flags)
    counts = {}
    marked = set(compress(blocks, totals[first + 3 :: 4]))
    for block, start in zip(blocks, range(first, len(mine), 4), strict=True):
        output_rows, input_rows, given_up = totals[start : start + 3]
        if given_up:
            block.give_up("another rank could not take its statistics")
        elif output_rows and totals[1]:
            counts[block] = Counts(totals[1], output_rows, input_rows)
    agree = totals[2] ** 2 >= ranks.size * totals[3] * (1 - 1e-12)  # so they have no variance
    return Pooled(totals[0], counts, list(map(bool, totals[4:first])), marked, agree)


def gradient_sign(gradients: Collection[Tensor]) -> float:
    """A number that is the same on ranks that have averaged their gradients."""
    plain = [gradient for gradient in gradients if not is_sharded(gradient)]
    return float(norms_of([plain[0], plain[-1]]).float().sum()) * len(plain) if plain else 0


def describe(settings: Settings, blocks: list[Block]) -> dict[str, Any]:
    """What all ranks must have in common."""
    description = {
        f"option {field.name}": "a callable" if callable(value) else value
        for field in fields(settings)
        if field.name not in ("skip", "include", "only", "examples", "scaler", "process_group")
        for value in [getattr(settings, field.name)]
    }
    return description | {f"layer {block.name!r}": block.shape or "lazy" for block in blocks}
