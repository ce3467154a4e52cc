"""What the optimisers share in handling their parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def members(optimizer: Optimizer) -> list[tuple[dict[str, Any], Tensor]]:
    """Each parameter, after its group."""
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


def look_started(optimizer: Optimizer) -> None:
    """Checkpoint helpers take a step of their own on an optimiser whose state is empty."""
    optimizer.state.update({parameter: {} for _, parameter in members(optimizer)})


@torch.enable_grad()
def evaluate(closure: Callable[[], Any] | None) -> Any:
    return None if closure is None else closure()
