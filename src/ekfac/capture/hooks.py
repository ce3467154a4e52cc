"""The hooks on the model. They go on once, and a flag on each says whether it acts."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def _ignore(*arguments: Any) -> None:
    """What a hook becomes in a deep copy of the model."""


class Hook:
    """Calls `body` with a module hook's arguments, outside any compiled graph.

    While it is off it is plain enough for torch.compile to trace through.
    """

    def __init__(self, body: Callable[..., Any], module: nn.Module, weight_name: str = "") -> None:
        self.on = False
        self._body = torch.compiler.disable(body)
        self._module = module
        self._weight_name = weight_name

    def __call__(self, module: nn.Module, *arguments: Any) -> Any:
        if not self.on or (torch.compiler.is_compiling() and not torch.is_grad_enabled()):
            return None
        if self._weight_name:
            weight = self._module._parameters.get(self._weight_name)
            if weight is not None and not weight.requires_grad:
                return None
        return self._body(module, *arguments)

    def __deepcopy__(self, memo: Any) -> Callable[..., None]:
        return _ignore

    def __reduce__(self) -> tuple[Any, ...]:
        # None.__init__ takes any arguments and does nothing, and loads without this package.
        return getattr, (None, "__init__")
