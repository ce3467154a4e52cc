"""Signs of a loss scale that the statistics and the gradients do not share."""

import gc
import math

from torch import Tensor
from torch.amp import GradScaler

from ekfac.distributed.shards import local
from ekfac.layers.block import Block
from ekfac.options import Settings
from ekfac.statistics.calls import Call

_LEAST_LOSS_SCALE = 256
# For the sum of the sizes of the head's output gradients. A mean cross-entropy's is at most 2.
_MOST_PLAUSIBLE = 16
_STILL_SCALED = "the gradients are still scaled: call scaler.unscale_(optimizer) before step()"
_NOT_NAMED = (
    "the loss seems to be scaled by a GradScaler, which the statistics must be divided by: pass it "
    "as scaler=. If it scales another loss, pass scaler=torch.amp.GradScaler(enabled=False)"
)


class ScaleProbe:
    """Made as a backward pass ends, to tell at the step what has become of its gradient."""

    def __init__(self, block: Block, calls: list[Call]) -> None:
        self._block, self._size = block, _size(block)
        kept = (call.gy for call in calls if call.gy is not None and "output" not in call.grams)
        self._output_sizes = [gradient.float().abs().sum() for gradient in kept]

    def fault(self, settings: Settings, is_linear: bool) -> str | None:
        """If the step `is_linear` in the gradient, the scale may be divided out afterwards."""
        if self._block.weight.grad is None or self._size.is_meta:
            return None
        ratio = float(self._size / _size(self._block))
        if settings.scaler is not None:
            is_scaled = ratio == 1 != settings.scaler.get_scale()
            return _STILL_SCALED if is_scaled and not is_linear else None
        if settings.likelihood is not None and (is_linear or ratio != 1):
            return None  # the gradients of drawn targets have no scale
        was_divided = math.frexp(ratio)[0] == 0.5 and ratio >= _LEAST_LOSS_SCALE
        # Clipping hides the division, and a loop may leave it to `scaler.step`.
        is_large = not self._output_sizes or float(sum(self._output_sizes)) > _MOST_PLAUSIBLE
        return _NOT_NAMED if was_divided or (is_large and _any_is_scaling()) else None


def _size(block: Block) -> Tensor:
    return local(block.weight.grad).detach().float().abs().sum()


def _any_is_scaling() -> bool:
    """A scaler leaves no other trace, so it is looked for among Python's objects."""

    def found() -> bool:
        kinds = [GradScaler]
        for kind in kinds:  # which grows
            kinds += kind.__subclasses__()
        scalers = (item for item in gc.get_referrers(*kinds) if type(item) in kinds)
        return any(vars(s).get("_scale") is not None and s.get_scale() != 1 for s in scalers)

    if not found():
        return False
    gc.collect()  # it may be left over from an earlier run
    return found()
