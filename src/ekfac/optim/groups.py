"""What the optimisers share in handling their parameters."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

Group = dict[str, Any]
Entry = dict[str, Any]  # a parameter's tensors and its count of steps, in `optimizer.state`


def members(optimizer: Optimizer) -> list[tuple[Group, Tensor]]:
    """Each parameter, after its group."""
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


def exact(stored: Tensor, master: Tensor | None) -> Tensor:
    """The values of a float32 master, except where the user has written others into the net."""
    if master is None or stored.itemsize != 2:
        return stored.to(torch.promote_types(stored.dtype, torch.float32))
    # By their bits, or a compiler might leave out the rounding.
    agree = master.to(stored.dtype).view(torch.int16) == stored.view(torch.int16)
    return torch.where(agree, master, stored)


def evaluate(closure: Callable[[], Any] | None) -> Any:
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()
