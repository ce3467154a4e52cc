"""Frameworks that need something else than they ask for. Only the call stack shows who asks."""

import inspect
from typing import Any

_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def refuse_zero_redundancy(cure: str) -> None:
    if _caller(_ZERO, "ZeroRedundancyOptimizer.") is not None:
        raise ValueError(
            "ZeroRedundancyOptimizer gives each rank a part of the net, and saves only what is of "
            f"one parameter. {cure}, or use torch.distributed.fsdp.fully_shard"
        )


def _caller(module: str, function: str) -> Any:
    """If a function whose name starts so is running, its `self`, or else True."""
    frame = inspect.currentframe()
    while frame is not None:
        is_in_module = frame.f_globals.get("__name__") == module
        if is_in_module and frame.f_code.co_qualname.startswith(function):
            return frame.f_locals.get("self", True)
        frame = frame.f_back
    return None
