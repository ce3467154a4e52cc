"""Recognising a loss that is one of torch's own, whose reduction is documented."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ekfac.linalg.precision import working_dtype

_OF_LABELS = (F.cross_entropy, F.nll_loss)
_JOINS = (Tensor.mean, Tensor.sum, torch.mean, torch.sum)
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
        if function in _OF_LABELS or function in _ELEMENTWISE or function in _JOINS:
            self._call = result, function, args, kwargs
        return result

    def describe(
        self, loss: Tensor | None, output: Any, examples: int
    ) -> tuple[Tensor | int, bool]:
        """Returns what `loss` was divided by if it is a mean, and whether it is plain.

        A plain loss joins every batch's examples alike, so one check of it is enough. It is torch's
        loss of the output itself, or the mean or sum of a vector with one loss for each example.
        """
        if loss is None or self._call[0] is not loss:
            return examples, False
        _, function, args, options = self._call
        if function in _JOINS:
            return examples, bool(args) and args[0].shape == (examples,)
        (given, target, *_), weight = args, options.get("weight")
        if function in _ELEMENTWISE or target.is_floating_point():
            return examples, given is output and weight is None
        if target.numel() != examples or options["reduction"] != "mean":
            return examples, given is output and options["reduction"] != "mean"
        # With one label for each example, the mean is over the weights of those that count.
        counts = target != options["ignore_index"]
        weights = counts if weight is None else weight[target.long() * counts] * counts
        return weights.sum(dtype=working_dtype(loss.dtype)), given is output
