"""Detecting a loss scale that the statistics and the gradients do not share.

Statistics are quadratic in the loss's scale, so a `GradScaler` has to be named as `scaler=`. If it
is not, there are two ways to notice:

- A loop that calls `unscale_` divides `.grad` by a power of two between backward and `step()`.
- A loop that leaves that to `scaler.step()`, or that clips, leaves no such trace. So if the output
  gradients are implausibly large, this file searches the heap for a scaler, once. No other file in
  the package does anything of the kind.
"""

import gc
import math
import weakref

from torch import Tensor
from torch.amp import GradScaler

from ekfac._torch import has_scaled_a_loss
from ekfac.distributed.shards import local
from ekfac.layers.block import Block
from ekfac.options import Settings
from ekfac.statistics.calls import Pass

_MIN_LOSS_SCALE = 256
# A limit on the L1 norm of an example's gradient at the last layer. A cross-entropy's is at most 2.
_MAX_PLAUSIBLE_NORM = 16
# A norm above this fraction of a scaler's scale is taken for its work at once.
_CLEARLY_SCALED = 1 / 8
_STILL_SCALED = "the gradients are still scaled: call scaler.unscale_(optimizer) before step()"
_NOT_NAMED = (
    "the loss seems to be scaled by a GradScaler, which the statistics must be divided by: pass it "
    "as scaler=. If it scales another loss, pass scaler=torch.amp.GradScaler(enabled=False)"
)


class LossScaleCheck:
    """Compares the last layer's gradient after backward with what the first step finds."""

    def __init__(self) -> None:
        self._is_done = False
        self._measured: tuple[Block, Tensor, list[Tensor]] | None = None
        # The scalers that might have scaled the first step, each with its state at that time.
        self._suspects = weakref.WeakKeyDictionary[GradScaler, object]()

    def end_pass(self, ended: Pass, settings: Settings) -> None:
        """Records the L1 norms of the last layer's `.grad` and output gradients, on the device."""
        block = ended.last
        if self._is_done or settings.is_automatic or block is None or block.weight.grad is None:
            return
        examples = max(ended.examples, 1) if settings.loss_reduction == "sum" else 1
        kept = (c.gy for c in ended.calls[block] if c.gy is not None and "output" not in c.grams)
        self._measured = block, _l1_norm(block.weight.grad), [_l1_norm(g) / examples for g in kept]

    def fault(self, settings: Settings, is_linear: bool) -> str | None:
        """Returns an error message if a loss scale would make this step wrong.

        Args:
            is_linear: Whether the step is linear in `.grad`, so that it may be unscaled afterwards.
        """
        # A scaler that belongs to this loop has been updated since the last step.
        is_in_use = any(scaler.state_dict() != then for scaler, then in self._suspects.items())
        if is_in_use and settings.scaler is None:
            return _NOT_NAMED
        self._suspects.clear()
        if (measured := self._measured) is None:
            return None
        fault = self._judge(*measured, settings, is_linear)
        self._measured, self._is_done = None, fault is None
        return fault

    def _judge(
        self, block: Block, norm: Tensor, outputs: list[Tensor], settings: Settings, is_linear: bool
    ) -> str | None:
        """Compares what `end_pass` measured with the gradient as it is now."""
        if block.weight.grad is None or norm.is_meta:
            return None
        ratio = float(norm / _l1_norm(block.weight.grad))
        if settings.scaler is not None:
            is_scaled = ratio == 1 != settings.scaler.get_scale()
            return _STILL_SCALED if is_scaled and not is_linear else None
        if settings.likelihood is not None and (is_linear or ratio != 1):
            return None  # Statistics come from sampled targets, whose loss is not scaled.
        if math.frexp(ratio)[0] == 0.5 and ratio >= _MIN_LOSS_SCALE:
            return _NOT_NAMED
        output_norm = float(sum(outputs)) if outputs else math.inf
        scalers = _find_scalers() if output_norm > _MAX_PLAUSIBLE_NORM else []
        if any(output_norm > _CLEARLY_SCALED * scaler.get_scale() for scaler in scalers):
            return _NOT_NAMED
        # A loss that is summed over many outputs is this large too, so the next step decides.
        self._suspects.update({scaler: scaler.state_dict() for scaler in scalers})
        return None


def _l1_norm(gradient: Tensor) -> Tensor:
    return local(gradient).detach().float().abs().sum()


def _find_scalers() -> list[GradScaler]:
    """Returns the scalers in this process that have scaled some loss."""

    def scan() -> list[GradScaler]:
        kinds = [GradScaler]
        for kind in kinds:  # The list grows as it is read.
            kinds += kind.__subclasses__()
        scalers = (item for item in gc.get_referrers(*kinds) if type(item) in kinds)
        return [each for each in scalers if has_scaled_a_loss(each) and each.get_scale() != 1]

    if not scan():
        return []
    gc.collect()  # One may be garbage from an earlier run.
    return scan()
