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


def refuse_saving_on_one_rank() -> None:
    """For a state that is spread over DDP's ranks. The first save would wait for ever."""
    trainer = _caller("transformers.trainer", "Trainer.")
    if trainer and trainer.args.save_strategy != "no" and not trainer.args.save_only_model:
        raise ValueError(
            "under DDP, Hugging Face's Trainer saves the optimiser on rank 0 alone, which "
            "shard_state=True leaves with a part of it. Leave shard_state out, use FSDP2, or pass "
            "save_only_model=True"
        )


def is_accelerate_moving_the_state() -> bool:
    """`prepare` saves the state, moves it to the device and loads it, before FSDP2 shards it."""
    return _caller("accelerate.optimizer", "AcceleratedOptimizer.__init__") is not None


def is_torch_merging_a_state() -> bool:
    return _caller("torch.distributed.checkpoint.state_dict", "_load_optim_state_dict") is not None


def _caller(module: str, function: str) -> Any:
    """If a function whose name starts so is running, its `self`, or else True."""
    frame = inspect.currentframe()
    while frame is not None:
        is_in_module = frame.f_globals.get("__name__") == module
        if is_in_module and frame.f_code.co_qualname.startswith(function):
            return frame.f_locals.get("self", True)
        frame = frame.f_back
    return None
