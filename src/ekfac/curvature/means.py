"""Means of statistics over all of a loader's examples."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.pooling import pool
from ekfac.curvature.forward import Forward
from ekfac.curvature.screening import Screening
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, read_together
from ekfac.statistics.batch import Batch, Counts, Recording
from ekfac.statistics.calls import Sums, add_to

# The last argument is kept for the block, from one backward pass through a batch to the next.
Measure = Callable[[Block, Batch, Sums], Sums]


def means(
    screening: Screening, generator: torch.Generator, measure: Measure
) -> tuple[dict[Block, Sums], dict[Block, Counts]]:
    """The means of `measure` and their counts, over all ranks.

    More backward passes through a batch add positions, so their statistics add up.
    """
    watch, sums = screening.sweep.watch, dict[Block, Sums]()
    rows = dict.fromkeys(watch.index.blocks, (0.0, 0.0))

    def take_in(forward: Forward) -> bool:
        # Unless padding is in play, the first pass's input factor serves for the later ones.
        repeated, draw = dict[Block, Tensor](), 0
        stream, memos = generator.get_state(), defaultdict[Block, Sums](dict)
        for draw, recording in enumerate(forward.recordings(forward.seeds(generator))):
            counted, finite = recording.answered(read_together(recording.questions(not draw)))
            if not finite and draw:
                raise ValueError("some targets' gradients overflow: cast the net to a wider dtype")
            if not finite:
                generator.set_state(stream)  # so that the others draw as they would without it
                return False
            for block, (outputs, inputs) in counted.items():
                rows[block] = rows[block][0] + outputs, rows[block][1] + inputs
                batch = recording.batch(block, Counts(), 1)
                with full_precision():
                    measured = (
                        batch.output_factors()
                        if block in repeated
                        else measure(block, batch, memos[block])
                    )
                if (
                    "input" in measured
                    and not draw
                    and batch.rows.padding() is None
                    and forward.calls
                ):
                    repeated[block] = measured.pop("input")
                add_to(sums.setdefault(block, {}), measured)
        for block, factor in repeated.items():
            add_to(sums.setdefault(block, {}), {"input": factor.mul_(draw + 1)})
        return True

    with screening.sweep.together():
        screening.run(take_in)
    examples = screening.examples
    counts = pool(watch.ranks, watch.index.blocks, examples, examples, rows).counts
    # A rank that never called a layer adds zeros.
    empty: Any = partial(Recording([], ()).batch, counts=Counts(), gain=1)
    found = {block: sums.get(block) or measure(block, empty(block), {}) for block in counts}
    found = {block: dict(sorted(named.items())) for block, named in found.items()}  # for all ranks
    for block, measured in found.items():
        for name, total in measured.items():
            total /= counts[block].divisor(name)
    watch.ranks.add(total for measured in found.values() for total in measured.values())
    return found, counts
