"""Recording from inside a compiled graph, without breaking it.

One graph break in a loop over blocks would split the model for good. So a call is reported by
two custom operators, which the compiler treats as black boxes that run Python.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ekfac.layers.base import LinearMap


class Listener(Protocol):
    """Who is told of a layer's compiled calls as they run."""

    def begin(self, x: Tensor, output: Tensor) -> Callable[[Tensor], None] | None:
        """Returns what is to be told the output's gradient. The graph will reuse all three."""


# A CUDA graph would replay the kernels without the Python. torch 2.7 has no tag, and no use for it.
_TAG = getattr(torch.Tag, "cudagraph_unsafe", None)
_NO_CUDA_GRAPH: dict[str, Any] = {} if _TAG is None else {"tags": (_TAG,)}

_numbers = itertools.count(1)
_listeners: weakref.WeakValueDictionary[int, Listener] = weakref.WeakValueDictionary()
_receivers: dict[int, Callable[[Tensor], None]] = {}


class CompiledHook:
    """The `LayerHook` that torch.compile traces. It is simple enough to add few guards.

    Args:
        anchor: A leaf. Taking its gradient runs every call's backward, and fills no `.grad`.
    """

    def __init__(self, layer: LinearMap, listener: Listener, anchor: Tensor | None) -> None:
        self.layer, self.keeps, self._anchor = layer, False, anchor
        _listeners[number := next(_numbers)] = self._listener = listener
        # As a tensor it is an input of the graph, which blocks of one class can then share.
        self._number = torch.tensor(number, device="cpu")

    @property
    def in_use(self) -> bool:
        return self.layer.weight is not None and self.layer.weight.requires_grad

    def accepts(self, module: nn.Module) -> bool:
        return module is self.layer.host

    def give_up(self) -> None:
        """A graph cannot. The layer has no statistics then, and that is reported."""

    def record(self, x: Tensor, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        ticket, zero = _begin(self._number, x.detach(), output.detach())
        return _Reporting.apply(output, zero, ticket, self._anchor)


class _Reporting(torch.autograd.Function):
    """The identity, whose backward pass reports the gradient.

    Each operator gives a zero that is added, or the compiler would be free to move or drop it.
    """

    @staticmethod
    def forward(context: Any, output: Tensor, zero: Tensor, ticket: Tensor, anchor: Any) -> Tensor:
        context.save_for_backward(ticket)
        context.anchored = anchor is not None
        return output + zero

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zero = _report(*context.saved_tensors, gradient.detach())
        return gradient + zero, None, None, zero.float().cpu() if context.anchored else None


@torch.library.custom_op("ekfac::begin", mutates_args=(), **_NO_CUDA_GRAPH)
def _begin(number: Tensor, x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    listener, issued = _listeners.get(int(number)), next(_numbers)
    ticket = torch.tensor(issued, device="cpu")
    if listener is not None and (receiver := listener.begin(x, output)) is not None:
        _receivers[issued] = receiver
        # The graph keeps the ticket for as long as a gradient may come.
        weakref.finalize(ticket.untyped_storage(), _receivers.pop, issued)
    return ticket, output.new_zeros(())


@torch.library.custom_op("ekfac::report", mutates_args=(), **_NO_CUDA_GRAPH)
def _report(ticket: Tensor, gradient: Tensor) -> Tensor:
    if (receiver := _receivers.get(int(ticket))) is not None:
        receiver(gradient)
    return gradient.new_zeros(())


_begin.register_fake(lambda number, x, output: (torch.empty_like(number), output.new_zeros(())))
_report.register_fake(lambda ticket, gradient: gradient.new_zeros(()))
