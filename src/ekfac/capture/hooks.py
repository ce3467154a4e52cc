"""The hook objects on a model, in eager mode and inside compiled graphs.

Hooks are installed once, and a flag turns each on and off, because `torch.compile` does not notice
hooks that come or go. An `Attachment` hides them from copies and pickles of the model.

Inside a compiled graph a Python hook would be a graph break, and one break in a loop over blocks
splits the model for good. So there a `CompiledHook` reports each call through two custom operators,
which the compiler treats as opaque.
"""

import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable, ValuesView
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ekfac.layers.base import LinearMap
from ekfac.runtime import outside_graphs

# Older compilers cannot trace the hooks. With those, each active hook breaks the graph.
TRACEABLE = torch.__version__ >= "2.13.0.dev0"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Returns whether `torch.export` is tracing.

    This is run and not traced, because older compilers replace torch's own function by True.
    """
    return torch.compiler.is_exporting()


class Hook:
    """A module hook that calls `body` outside any compiled graph, while it is `on`.

    Args:
        layer: While this layer's weight is frozen, the hook does nothing.
        traced: The function that `torch.compile` traces in place of `body`, if there is one.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        layer: LinearMap | None = None,
        traced: Callable[..., Any] | None = None,
    ) -> None:
        self.on = False
        self._body, self._traced = outside_graphs(body), traced if TRACEABLE else None
        self._layer = layer

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if not self.on or torch.jit.is_tracing():  # type: ignore[attr-defined]
            return None
        compiling = torch.compiler.is_compiling()
        if compiling and (not torch.is_grad_enabled() or _is_exporting()):
            return None
        weight = None if self._layer is None else self._layer.weight
        if weight is not None and not weight.requires_grad:
            return None
        if compiling and self._traced is not None:
            return self._traced(module, *arguments)
        return self._body(module, *arguments)


class Attachment:
    """The hooks on one module. Its deep copies, pickles and TorchScript versions do not get them.

    Args:
        first: Whether `after` runs before the module's other forward hooks.
    """

    def __init__(self, module: nn.Module, before: Hook | None, after: Hook, first: bool) -> None:
        always, self._hooks = before is not None, [hook for hook in (before, after) if hook]
        self._handles = [
            module.register_forward_hook(after, prepend=first, with_kwargs=True, always_call=always)
        ]
        if before is not None:
            self._handles.append(module.register_forward_pre_hook(before, with_kwargs=True))
        for table, key in self._entries():
            vars(table).setdefault("__reduce_ex__", _Filter(table)).hidden.add(key)
            table.values = table.__reduce_ex__.values

    def _entries(self) -> list[tuple[Any, int]]:
        """Returns each of the module's hook tables that lists one of these hooks, with its key."""
        return [
            (table, handle.id)
            for handle in self._handles
            for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)
            if (table := reference()) is not None and handle.id in table
        ]

    def remove(self) -> None:
        for hook in self._hooks:  # A running call of the module may still hold them.
            hook.on = False
        for table, key in self._entries():
            del table[key]
            if not table.__reduce_ex__.hidden & table.keys():
                del table.__reduce_ex__, table.values


class _Filter:
    """Replaces a hook table's `__reduce_ex__`, so that `copy` and `pickle` omit our hooks."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self._table, self.hidden = weakref.ref(table), set[int]()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._shown().items())

    def values(self) -> ValuesView[Any]:
        """Returns the visible hooks for `torch.jit.script`. A plain call uses `items` instead."""
        return self._shown().values()

    def _shown(self) -> dict[int, Any]:
        return {key: hook for key, hook in (self._table() or {}).items() if key not in self.hidden}


# Recording inside a compiled graph


class CallListener(Protocol):
    """The receiver of a layer's compiled calls."""

    def begin(self, x: Tensor, output: Tensor) -> Callable[[Tensor], None] | None:
        """Records a call, and returns a function that is to be given its output gradient.

        The compiled graph reuses the memory of all three tensors, so they have to be copied.
        """


# This tag keeps the operators out of CUDA graphs, which would replay them without their Python.
# torch 2.7 has no such tag, and does not need it.
_TAG = getattr(torch.Tag, "cudagraph_unsafe", None)
_NO_CUDA_GRAPH: dict[str, Any] = {} if _TAG is None else {"tags": (_TAG,)}

_numbers = itertools.count(1)
_listeners: weakref.WeakValueDictionary[int, CallListener] = weakref.WeakValueDictionary()
_receivers: dict[int, Callable[[Tensor], None]] = {}


class CompiledHook:
    """The `LayerHook` that torch.compile traces. It is simple enough to add few guards.

    Args:
        anchor: A leaf. Taking its gradient runs every call's backward, and fills no `.grad`.
    """

    def __init__(self, layer: LinearMap, listener: CallListener, anchor: Tensor | None) -> None:
        self.layer, self.keeps, self._anchor = layer, False, anchor
        _listeners[number := next(_numbers)] = self._listener = listener
        # As a tensor, the number is an input of the graph. So repeated blocks can share one graph.
        self._number = torch.tensor(number, device="cpu")

    @property
    def in_use(self) -> bool:
        return self.layer.weight is not None and self.layer.weight.requires_grad

    def accepts(self, module: nn.Module) -> bool:
        return module is self.layer.host

    def give_up(self) -> None:
        """Does nothing, since a graph cannot. The layer's lack of statistics is reported later."""

    def record(self, x: Tensor, output: Tensor) -> Tensor:
        if not output.requires_grad:
            return output
        ticket, zero = _begin(self._number, x.detach(), output.detach())
        return _Reporting.apply(output, zero, ticket, self._anchor)


class _Reporting(torch.autograd.Function):
    """The identity, whose backward pass reports the gradient.

    Each custom operator returns a zero that is added to the result. Otherwise the compiler would be
    free to move the operator or to drop it.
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
    """Reports a call. It returns a ticket that identifies the call in backward, and a zero."""
    listener, issued = _listeners.get(int(number)), next(_numbers)
    ticket = torch.tensor(issued, device="cpu")
    if listener is not None and (receiver := listener.begin(x, output)) is not None:
        _receivers[issued] = receiver
        # The graph keeps the ticket for as long as a gradient may come.
        weakref.finalize(ticket.untyped_storage(), _receivers.pop, issued)
    return ticket, output.new_zeros(())


@torch.library.custom_op("ekfac::report", mutates_args=(), **_NO_CUDA_GRAPH)
def _report(ticket: Tensor, gradient: Tensor) -> Tensor:
    """Reports the output gradient of the call that has this ticket, and returns a zero."""
    if (receiver := _receivers.get(int(ticket))) is not None:
        receiver(gradient)
    return gradient.new_zeros(())


_begin.register_fake(lambda number, x, output: (torch.empty_like(number), output.new_zeros(())))
_report.register_fake(lambda ticket, gradient: gradient.new_zeros(()))
