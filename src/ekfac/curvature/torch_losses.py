"""Recognising a loss that is one of torch's own, whose reduction is documented."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ekfac.linalg.precision import working_dtype

_OF_LABELS = (F.cross_entropy, F.nll_loss)
_ELEMENTWISE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)


class TorchLoss(TorchFunctionMode):
    """Notes the last call of such a loss inside it: as a module, a function, or in a lambda."""

    def __init__(self) -> None:
        super().__init__()
        self._call: tuple[Any, ...] = (None,)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in _OF_LABELS or function in _ELEMENTWISE:
            self._call = result, function, *args[:2], kwargs
        return result

    def describe(
        self, loss: Tensor | None, output: Any, examples: int
    ) -> tuple[Tensor | int, bool]:
        """Returns what `loss` was divided by if it is a mean, and whether it is plain.

        A plain loss is torch's, of the output itself, and joins every batch's examples alike.
        """
        if loss is None or self._call[0] is not loss:
            return examples, False
        _, function, given, target, options = self._call
        weight = options.get("weight")
        if function in _ELEMENTWISE or target.is_floating_point():
            return examples, given is output and weight is None
        if target.numel() != examples or options["reduction"] != "mean":
            return examples, given is output and options["reduction"] != "mean"
        # With one label for each example, the mean is over the weights of those that count.
        counts = target != options["ignore_index"]
        weights = counts if weight is None else weight[target.long() * counts] * counts
        return weights.sum(dtype=working_dtype(loss.dtype)), given is output
