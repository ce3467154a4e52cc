"""What the optimisers share in handling their parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def members(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    """Each parameter, after its group."""
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


def started(entry: dict[str, Any] | None) -> dict[str, Any]:
    """A parameter's entry, or an empty one if it holds nothing but the names of what is to come."""
    step = (entry or {}).get("step")
    return {} if entry is None or (isinstance(step, Tensor) and not step.numel()) else entry


@torch.enable_grad()
def evaluate(closure: Callable[[], Any] | None) -> Any:
    return None if closure is None else closure()
