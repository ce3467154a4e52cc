"""The hooks on the model. They go on once, and a flag on each says whether it acts."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import nn

from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block


def _ignore(*arguments: Any) -> None:
    """What a hook becomes in a deep copy of the model."""


class Hook:
    """Calls `body` with a module hook's arguments, outside any compiled graph.

    While it is off, or the weight of `layer` is frozen, it is plain enough for torch.compile
    to trace through.
    """

    def __init__(
        self, body: Callable[..., Any], blocks: Sequence[Block], layer: LinearMap | None = None
    ) -> None:
        self._on = False
        self._body = torch.compiler.disable(body)
        self._blocks, self._layer = blocks, layer

    def plan(self, recording: Collection[Block], counting: bool) -> None:
        self._on = counting or any(block in recording for block in self._blocks)

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if not self._on or (torch.compiler.is_compiling() and not torch.is_grad_enabled()):
            return None
        weight = None if self._layer is None else self._layer.weight
        if weight is not None and not weight.requires_grad:
            return None
        return self._body(module, *arguments)

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # None.__init__ takes any arguments and does nothing, and loads without this package.
        return getattr, (None, "__init__")
