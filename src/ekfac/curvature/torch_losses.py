"""Recognising a loss that is one of torch's own, whose reduction is documented."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ekfac.linalg.precision import working_dtype

_OF_LABELS = (F.cross_entropy, F.nll_loss)
_JOINS = {Tensor.mean: "mean", torch.mean: "mean", Tensor.sum: "sum", torch.sum: "sum"}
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

    def describe(self, loss: Tensor | None, examples: int) -> tuple[Tensor | int, str | None]:
        """Returns what `loss` was divided by if it is a mean, and its reduction if it is plain.

        A plain loss is torch's mean or sum over a tensor with the examples on its first axis. It
        joins every batch's examples alike, so one check of it is enough.
        """
        if loss is None or self._call[0] is not loss:
            return examples, None
        _, function, args, options = self._call
        kind = _JOINS.get(function) or options["reduction"]
        plain = kind if args and args[0].shape[:1] == (examples,) and kind != "none" else None
        if function in _JOINS or kind != "mean":
            return examples, plain
        target, weight = args[1], options.get("weight")
        if function in _ELEMENTWISE or target.is_floating_point():
            return examples, plain if weight is None else None
        if target.numel() != examples:
            return examples, None
        # With one label for each example, the mean is over the weights of those that count.
        counts = target != options["ignore_index"]
        weights = counts if weight is None else weight[target.long() * counts] * counts
        return weights.sum(dtype=working_dtype(loss.dtype)), plain
