"""Staying out of the graphs of `torch.compile`, and noticing those of CUDA."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """Has torch.compile call the function as it is."""
    return cast(Function, torch.compiler.disable(function))


def is_capturing() -> bool:
    """Whether kernels go into a CUDA graph, to be replayed with no Python around them."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
