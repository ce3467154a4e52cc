"""Kinds of parallelism that would leave nothing preconditioned."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from ekfac._torch import is_flattened_by_fsdp1


def refuse_fsdp1(parameters: Iterable[Tensor]) -> None:
    if any(map(is_flattened_by_fsdp1, parameters)):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens the weights and is not supported: "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )


def refuse_partial(parameters: Iterable[Tensor]) -> None:
    placements = (each for p in parameters for each in getattr(p, "placements", ()))
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            "a parameter is a DTensor with a Partial placement, so no rank holds its value: "
            "redistribute it to Replicate or Shard. Its gradient may be Partial"
        )


def refuse_deepspeed(*objects: Any) -> None:
    """Looks at any of a net, a parameter, an optimiser and a trainer's strategy."""
    classes = [base for item in objects for base in type(item).__mro__]
    names = (name for c in classes for name in (c.__module__.partition(".")[0], c.__name__))
    nets = (item for item in objects if isinstance(item, nn.Module))
    parameters = [*objects, *(parameter for net in nets for parameter in net.parameters())]
    marks = ("ds_id", "_hp_mapping", "_z3_optimizer")
    if any(name == "deepspeed" or "DeepSpeed" in name for name in names) or any(
        hasattr(parameter, mark) for parameter in parameters for mark in marks
    ):
        raise ValueError(
            "DeepSpeed keeps the gradients and takes the step itself, so nothing would be "
            "preconditioned: use DDP or torch.distributed.fsdp.fully_shard (FSDP2)"
        )
