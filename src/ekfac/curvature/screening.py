"""A bad example costs a fit that example alone, and not the others of its batch."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from ekfac.curvature.forward import Forward
from ekfac.curvature.items import Item
from ekfac.curvature.sweep import Sweep
from ekfac.messages import NumericalWarning, warn


class Observer:
    """Is shown a sweep's batches. This one takes no notice."""

    def measure(self, forward: Forward) -> list[float]:
        """Before the backward pass. Unless all are finite, the batch is not taken in."""
        return []

    def take(self, item: Item, examples: int) -> None:
        """The batch that was last measured has been taken in."""


_PATIENCE = 256  # bad examples, before a sweep that is not over may be given up


class Screening:
    """One sweep, in which a batch that is not finite is halved until its bad examples are alone.

    Attributes:
        examples: How many were taken in.
    """

    def __init__(
        self, sweep: Sweep, loader: Iterable[Any], label: str, by_example: bool, observer: Observer
    ) -> None:
        self.sweep, self._items = sweep, sweep.items(loader, label)
        self._by_example, self._observer = by_example, observer
        self.examples = self._bad = self._unlabelled = 0

    def run(self, take_in: Callable[[Forward], bool]) -> None:
        """`take_in` returns False, having changed nothing, for a batch that is not finite."""
        for item in self._items:
            self._screen(self.sweep.forward(item, self._by_example), take_in)
            self._require_mostly_finite(_PATIENCE)
        self._require_mostly_finite(0)
        if self._bad or self._unlabelled:
            warn("examples that were not finite are left out of the curvature", NumericalWarning)

    def _screen(self, forward: Forward, take_in: Callable[[Forward], bool]) -> None:
        item, total = forward.item, forward.examples
        may_cut = not forward.is_sideways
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
        self, item: Item, examples: Sequence[int], total: int, take_in: Callable[[Forward], bool]
    ) -> bool:
        """False if the net or the loss cannot take a part of the batch."""
        if (part := item.part(examples, total)) is None:
            return False
        try:
            forward = self.sweep.forward(part, self._by_example)
        except (IndexError, RuntimeError):  # the whole batch ran, so the fault is in the cut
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
    """The examples that have any target, where a likelihood takes NaN for a missing one."""
    labels, total = forward.item.labels, forward.examples
    is_read = forward.objective.uses_named_likelihood
    is_soft = isinstance(labels, Tensor) and labels.is_floating_point() and not labels.is_nested
    if not (is_read and is_soft and labels.shape[:1] == (total,) and labels.numel()):
        return range(total)
    return (~labels.reshape(total, -1).isnan().all(1)).nonzero().flatten().tolist()
