"""What the ranks must agree on, once at the start and then at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

from ekfac.capture.batch import Counts
from ekfac.distributed import Team
from ekfac.layers.block import Block
from ekfac.options import Settings


class Pooled(NamedTuple):
    """Totals over the ranks."""

    examples: float
    counts: dict[Block, Counts]  # of the blocks that have rows
    flags: list[bool]  # each is set if it was on any rank


def pool(
    team: Team,
    blocks: list[Block],
    examples: int,
    measured: int,
    rows: Mapping[Block, Sequence[float]],
    flags: Sequence[bool] = (),
) -> Pooled:
    """Settles all that the ranks must decide alike, in one small collective.

    `measured` is how many of the examples the rows are from.
    """
    mine: list[float] = [examples, measured, *flags]
    for block in blocks:
        mine += [*rows.get(block, (0, 0)), block.refusal is not None]
    totals, first = team.add_numbers(mine), 2 + len(flags)
    counts = {}
    for block, start in zip(blocks, range(first, len(mine), 3), strict=True):
        output_rows, input_rows, refused = totals[start : start + 3]
        if refused:
            block.refuse("it is not a plain linear map on another rank")
        elif output_rows and totals[1]:
            counts[block] = Counts(totals[1], output_rows, input_rows)
    return Pooled(totals[0], counts, list(map(bool, totals[2:first])))


def describe(settings: Settings, blocks: list[Block]) -> dict[str, Any]:
    """What all ranks must have in common."""
    description = {
        f"option {field.name}": "a callable" if callable(value) else value
        for field in fields(settings)
        if field.name not in ("skip", "include", "only", "examples", "scaler", "process_group")
        for value in [getattr(settings, field.name)]
    }
    return description | {f"layer {block.name!r}": block.shape or "lazy" for block in blocks}
