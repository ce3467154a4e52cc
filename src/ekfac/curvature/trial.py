"""A trial on a few examples of the first batch, for what the batch's shapes do not show."""

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from ekfac.curvature.forward import Forward
from ekfac.curvature.items import Item
from ekfac.linalg.precision import read_together

_EXAMPLES = 8

# "mean" and "sum" are of losses that the examples would have on their own. A "weighted" loss is
# an uneven mean of such, and a "coupled" one is none of these.
Reduction = Literal["mean", "sum", "weighted", "coupled"]


class Trial:
    """Runs parts of a batch on their own.

    Attributes:
        few: A pass of the first few examples. None if the net or the loss cannot take a part.
    """

    def __init__(self, whole: Forward, run: Callable[[Item], Forward]) -> None:
        self._item, self._total, self._run = whole.item, whole.examples, run
        self._count = min(whole.examples, _EXAMPLES)
        self.few = None if self._count < 2 or whole.is_sideways else self._part(0, self._count)

    def _part(self, start: int, stop: int) -> Forward | None:
        item = self._item.part(slice(start, stop), self._total)
        try:
            part = None if item is None else self._run(item)
        except Exception:  # the whole batch ran, so the fault is in the way that it was cut
            return None
        return part if part is not None and part.examples == stop - start else None

    def reduction(self) -> Reduction | None:
        """How the loss joins the examples. None if that cannot be told."""
        if self.few is None or self.few.loss is None:
            return None
        split = self._count // 2
        parts = [self.few, self._part(0, split), self._part(split, self._count)]
        losses = [part.loss for part in parts if part is not None and part.loss is not None]
        if len(losses) < len(parts):
            return None
        both, first, second = read_together([loss.detach().sum() for loss in losses])
        error = _tolerance(losses[0]) * (abs(both) + abs(first) + abs(second))
        mean = (split * first + (self._count - split) * second) / self._count
        if not abs(both - mean) > error and not self.few.has_each_loss:
            return "mean"
        if not abs(both - first - second) > error:
            return "sum"
        again = self._part(0, self._count)
        if again is None or again.loss is None or abs(again.loss.sum().item() - both) > error:
            return None  # it is random
        return "weighted" if min(first, second) <= both <= max(first, second) else "coupled"


def _tolerance(loss: Tensor) -> float:
    """An accelerator's float32 may be TF32, and its kernels differ with the batch's size."""
    if loss.dtype == torch.float64:
        return 1e-6  # some models take their softmax in float32
    exact = loss.dtype == torch.float32 and loss.is_cpu and not torch.is_autocast_enabled("cpu")
    return 1e-4 if exact else 2e-2
