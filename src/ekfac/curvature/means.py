"""Averaging statistics over all of a loader's examples, without those that are not finite."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.ranks import pool
from ekfac.curvature.data.batches import LoaderBatch
from ekfac.curvature.passes.forward import Forward
from ekfac.curvature.passes.sweep import Sweep
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, read_together
from ekfac.messages import NumericalWarning, warn
from ekfac.statistics.batch import Batch, Counts, Recording
from ekfac.statistics.calls import Sums, add_to


class Observer:
    """Sees each batch of a sweep, so that `Laplace` can add up losses. This one does nothing."""

    def measure(self, forward: Forward) -> list[float]:
        """Runs before the backward pass. The batch counts only if all results are finite."""
        return []

    def take(self, item: LoaderBatch, examples: int) -> None:
        """Runs once the batch that was last measured has been counted."""


_PATIENCE = 256  # An unfinished sweep is not stopped for fewer bad examples than this.


class Screening:
    """One sweep in which a bad example costs only itself.

    A batch that is not finite is halved again and again, until its bad examples are alone.

    Attributes:
        examples: The number that have been counted.
    """

    def __init__(
        self, sweep: Sweep, loader: Iterable[Any], label: str, by_example: bool, observer: Observer
    ) -> None:
        self.sweep, self._items = sweep, sweep.items(loader, label)
        self._by_example, self._observer = by_example, observer
        self.examples = self._bad = self._unlabelled = 0

    def run(self, take_in: Callable[[Forward], bool]) -> None:
        """Calls `take_in` on each batch.

        For one that is not finite, that must only return False.
        """
        for item in self._items:
            self._screen(self.sweep.forward(item, self._by_example), take_in)
            self._require_mostly_finite(_PATIENCE)
        self._require_mostly_finite(0)
        if self._bad or self._unlabelled:
            warn("examples that were not finite are left out of the curvature", NumericalWarning)

    def _screen(self, forward: Forward, take_in: Callable[[Forward], bool]) -> None:
        """Counts a batch, or else its labelled or finite parts."""
        item, total = forward.item, forward.examples
        may_cut = not forward.examples_on_dim1
        labelled = _labelled(forward) if may_cut else range(total)
        if len(labelled) < total and (
            not labelled or self._screen_part(item, labelled, total, take_in)
        ):
            self._unlabelled += total - len(labelled)
            return
        if not total:
            return
        if all(map(math.isfinite, self._observer.measure(forward))) and take_in(forward):
            self.examples += total
            self._observer.take(item, total)
            return
        for half in (range(total // 2), range(total // 2, total)):
            if not (may_cut and total > 1 and self._screen_part(item, half, total, take_in)):
                self._bad += len(half)

    def _screen_part(
        self,
        item: LoaderBatch,
        examples: Sequence[int],
        total: int,
        take_in: Callable[[Forward], bool],
    ) -> bool:
        """Screens some of a batch's examples. It returns False if the batch cannot be split."""
        if (part := item.part(examples, total)) is None:
            return False
        try:
            forward = self.sweep.forward(part, self._by_example)
        except (IndexError, RuntimeError):  # The whole batch ran, so the split is at fault.
            return False
        if fits := forward.examples == len(examples):
            self._screen(forward, take_in)
        return fits

    def _require_mostly_finite(self, patience: int) -> None:
        if self._bad > max(self.examples, patience):
            raise ValueError(
                f"{self._bad} of the loader's first {self._bad + self.examples} examples have an "
                "input, a loss or a gradient that is not finite: check the data and the weights"
            )


def _labelled(forward: Forward) -> Sequence[int]:
    """Returns the examples that have any target. A named likelihood takes NaN as missing."""
    labels, total = forward.item.labels, forward.examples
    is_read = forward.objective.uses_named_likelihood
    is_soft = isinstance(labels, Tensor) and labels.is_floating_point() and not labels.is_nested
    if not (is_read and is_soft and labels.shape[:1] == (total,) and labels.numel()):
        return range(total)
    return (~labels.reshape(total, -1).isnan().all(1)).nonzero().flatten().tolist()


# A measure's last argument is a cache for the block, which lasts over all backward passes through
# one batch.
Measure = Callable[[Block, Batch, Sums], Sums]


def means(
    screening: Screening, generator: torch.Generator, measure: Measure
) -> tuple[dict[Block, Sums], dict[Block, Counts]]:
    """Returns the means of `measure` over all ranks' examples, and the counts behind them.

    Several backward passes through one batch act as more positions, so their statistics add up.
    """
    watch, sums = screening.sweep.watch, dict[Block, Sums]()
    rows = dict.fromkeys(watch.index.blocks, (0.0, 0.0))

    def take_in(forward: Forward) -> bool:
        # Without padding, the input factor is the same in each backward pass, so it is reused.
        repeated, draw = dict[Block, Tensor](), 0
        stream, memos = generator.get_state(), defaultdict[Block, Sums](dict)
        for draw, recording in enumerate(forward.recordings(forward.seeds(generator))):
            counted, finite = recording.read_counts(
                read_together(recording.device_scalars(not draw))
            )
            if not finite and draw:
                raise ValueError("some targets' gradients overflow: cast the net to a wider dtype")
            if not finite:
                # The other examples then draw as if this one were absent.
                generator.set_state(stream)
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
    # The order must be the same on all ranks.
    found = {block: dict(sorted(named.items())) for block, named in found.items()}
    for block, measured in found.items():
        for name, total in measured.items():
            total /= counts[block].divisor(name)
    watch.ranks.all_reduce(total for measured in found.values() for total in measured.values())
    return found, counts
