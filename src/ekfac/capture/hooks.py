"""The hooks on the model. They go on once, and a flag on each says whether it acts."""

from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import nn

from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """Has torch.compile call the function as it is."""
    return cast(Function, torch.compiler.disable(function))


def _ignore(*arguments: Any) -> None:
    """What a hook becomes in a deep copy of the model."""


class Hook:
    """Calls `body` with a module hook's arguments, outside any compiled graph.

    torch.compile traces `traced` in its place, if there is one. While the hook is off, or the
    weight of `layer` is frozen, there is nothing to trace.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        blocks: Sequence[Block],
        layer: LinearMap | None = None,
        traced: Callable[..., Any] | None = None,
    ) -> None:
        self._on = False
        self._body, self._traced = outside_graphs(body), traced
        self._blocks, self._layer = blocks, layer

    def plan(self, recording: Collection[Block], counting: bool) -> None:
        self._on = counting or any(block in recording for block in self._blocks)

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if not self._on:
            return None
        compiling = torch.compiler.is_compiling()
        if compiling and (not torch.is_grad_enabled() or torch.compiler.is_exporting()):
            return None
        weight = None if self._layer is None else self._layer.weight
        if weight is not None and not weight.requires_grad:
            return None
        if compiling and self._traced is not None:
            return self._traced(module, *arguments)
        return self._body(module, *arguments)

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # None.__init__ takes any arguments and does nothing, and loads without this package.
        return getattr, (None, "__init__")
