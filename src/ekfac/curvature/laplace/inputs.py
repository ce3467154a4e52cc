"""Results that are differentiable in the net's inputs, and never in its weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.attention import SDPBackend, sdpa_kernel

from ekfac._torch import modules_of
from ekfac.capture.preserving import eval_mode
from ekfac.curvature.items import Item
from ekfac.runtime import ProcessWide


@contextmanager
def _plain_kernels() -> Iterator[None]:
    was_enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cudnn.enabled = was_enabled


# Fused attention, and cuDNN's recurrent layers, have no second derivative.
TWICE_DIFFERENTIABLE = ProcessWide(_plain_kernels)


class Inputs:
    """A batch, cut off from the caller's graph.

    Attributes:
        item: With leaves of its own in place of the tensors that require a gradient.
    """

    def __init__(self, item: Item) -> None:
        self._outer, self._inner = list[Tensor](), list[Tensor]()
        self.item = item.map(self._cut)

    @property
    def are_differentiated(self) -> bool:
        return bool(self._inner)

    def _cut(self, tensor: Tensor) -> Tensor:
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor.detach() if tensor.requires_grad else tensor
        self._outer.append(tensor)
        self._inner.append(tensor.detach().requires_grad_())
        return self._inner[-1].clone()  # which the net may write into

    def joined(self, net: nn.Module, results: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """The results, back in the caller's graph."""
        if not self._inner:
            return tuple(result.detach() for result in results)
        return _Bridge.apply((net, results, self._inner), *self._outer)


class _Bridge(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inner: Any, *outer: Tensor) -> tuple[Tensor, ...]:
        context.inner = inner
        return tuple(result.detach() for result in inner[1])

    @staticmethod
    @once_differentiable
    def backward(context: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        net, results, leaves = context.inner
        pairs = [pair for pair in zip(results, slopes, strict=True) if pair[0].requires_grad]
        with eval_mode(modules_of(net)):  # in which checkpointing must run it again
            ends, given = [end for end, _ in pairs], [slope for _, slope in pairs]
            return None, *torch.autograd.grad(ends, leaves, given, True, materialize_grads=True)
