"""The hooks on the model. They go on once, and a flag on each says whether it acts."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, ValuesView
from typing import Any

import torch
from torch import nn

from ekfac.layers.base import LinearMap
from ekfac.runtime import outside_graphs

# Older compilers cannot follow the hooks. There each one that is on breaks the graph instead.
TRACEABLE = torch.__version__ >= "2.13.0.dev0"


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_exporting() -> bool:
    """Run, not traced: older compilers replace torch's function by True, exporting or not."""
    return torch.compiler.is_exporting()


class Hook:
    """Calls `body` with a module hook's arguments, outside any compiled graph.

    torch.compile traces `traced` in its place, if there is one. While the hook is off, or the
    weight of `layer` is frozen, there is nothing to trace.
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
    """Hooks on one module, which its deep copies, pickles and scripts do not get.

    Args:
        first: Whether `after` comes before the module's other hooks.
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
        """Each of the module's tables that lists a hook, with the hook's key."""
        return [
            (table, handle.id)
            for handle in self._handles
            for reference in (handle.hooks_dict_ref, *handle.extra_dict_ref)
            if (table := reference()) is not None and handle.id in table
        ]

    def remove(self) -> None:
        for hook in self._hooks:  # the collector may be freed in the middle of a call that has them
            hook.on = False
        for table, key in self._entries():
            del table[key]
            if not table.__reduce_ex__.hidden & table.keys():
                del table.__reduce_ex__, table.values


class _Filter:
    """Tells `copy` and `pickle` to rebuild a table of hooks without the hidden ones."""

    def __init__(self, table: OrderedDict[int, Any]) -> None:
        self._table, self.hidden = weakref.ref(table), set[int]()

    def __call__(self, protocol: int) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self._shown().items())

    def values(self) -> ValuesView[Any]:
        """What torch.jit.script compiles. A call of the module goes by the table's `items`."""
        return self._shown().values()

    def _shown(self) -> dict[int, Any]:
        return {key: hook for key, hook in (self._table() or {}).items() if key not in self.hidden}
