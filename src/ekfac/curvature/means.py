"""Means of statistics over all of a loader's examples."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.batch import Batch, Counts, Recording
from ekfac.curvature.forward import Forward
from ekfac.engine.estimator import Estimator
from ekfac.engine.pooling import pool
from ekfac.engine.refresh import Measured
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, read_together
from ekfac.messages import NumericalWarning, warn

Measure = Callable[[Block, Batch], dict[str, Tensor]]


def means(
    estimator: Estimator, forwards: Iterable[Forward], generator: torch.Generator, measure: Measure
) -> tuple[Measured, dict[Block, Counts]]:
    """This rank's part of the means of `measure`, and the counts over all ranks.

    More backward passes through a batch add positions, so their statistics add up.
    """
    sums: Measured = {}
    rows = dict.fromkeys(estimator.blocks, (0.0, 0.0))

    def take_in(forward: Forward) -> int:
        # Unless padding is in play, the first pass's input factor serves for the later ones.
        repeated, draw = dict[Block, Tensor](), 0
        for draw, recording in enumerate(forward.recordings(forward.seeds(generator))):
            counted, finite = recording.answered(read_together(recording.questions(not draw)))
            if not finite:
                warn("fit() left out a batch that was not finite", NumericalWarning)
                return 0
            for block, (outputs, inputs) in counted.items():
                rows[block] = rows[block][0] + outputs, rows[block][1] + inputs
                batch = recording.batch(block, Counts(), 1)
                with full_precision(estimator.device):
                    measured = (
                        batch.output_factors() if block in repeated else measure(block, batch)
                    )
                if (
                    "input" in measured
                    and not draw
                    and batch.rows.padding() is None
                    and forward.calls
                ):
                    repeated[block] = measured.pop("input")
                _add(sums, block, measured)
        for block, factor in repeated.items():
            _add(sums, block, {"input": factor.mul_(draw + 1)})
        return forward.examples

    with estimator.join().together():
        examples = sum(map(take_in, forwards))
    counts = pool(estimator.join(), estimator.blocks, examples, examples, rows).counts
    # A rank that never called a layer adds zeros.
    empty: Any = partial(Recording([], ()).batch, counts=Counts(), gain=1)
    found = {block: sums.get(block) or measure(block, empty(block)) for block in counts}
    found = {block: dict(sorted(named.items())) for block, named in found.items()}  # for all ranks
    for block, measured in found.items():
        for name, total in measured.items():
            total /= counts[block].divisor(name)
    return found, counts


def _add(sums: Measured, block: Block, measured: dict[str, Tensor]) -> None:
    totals = sums.setdefault(block, {})
    for name, tensor in measured.items():
        totals[name] = totals[name].add_(tensor) if name in totals else tensor
