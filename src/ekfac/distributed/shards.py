"""DTensors, which FSDP2 or tensor parallelism has split among the ranks."""

import sys
from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

_GROUPS: WeakKeyDictionary[Any, dict[frozenset[int], Any]] = WeakKeyDictionary()


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and no DTensor can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def any_sharded(tensors: Iterable[Any]) -> bool:
    """Tells whether any of the tensors is sharded, without a Python call for each."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(
        issubclass(kind, module.DTensor) for kind in set(map(type, tensors))
    )


def local_parts(tensors: list[Tensor]) -> list[Tensor]:
    """Returns `local` of each tensor."""
    return list(map(local, tensors)) if any_sharded(tensors) else tensors


def full_tensor(tensor: Any) -> Tensor:
    """All of a tensor. If it is sharded, every rank must ask."""
    if not is_sharded(tensor):
        return tensor
    device = device_of(tensor)
    return (tensor if tensor.device == device else tensor.to(device)).full_tensor()


def device_of(tensor: Any) -> torch.device:
    """Where it is computed with. FSDP2's CPU offload keeps the shards somewhere else."""
    if not is_sharded(tensor) or tensor.device.type in (tensor.device_mesh.device_type, "meta"):
        return tensor.device
    return torch.device(tensor.device_mesh.device_type, torch.accelerator.current_device_index())


def split_like(full: Tensor, model: Any) -> Tensor:
    """A tensor that every rank has, sharded as `model` is, without communication."""
    if not is_sharded(model):
        return full
    from torch.distributed.tensor import distribute_tensor

    split = distribute_tensor(full, model.device_mesh, model.placements, src_data_rank=None)
    return split if split.device == model.device else split.to(model.device)


def as_shard(part: Tensor, model: Any) -> Tensor:
    """This rank's part of a tensor that is sharded as `model` is. The result shares its memory."""
    if not is_sharded(model):
        return part
    # DTensor.from_local would move an offloaded part to the mesh's device.
    with torch.no_grad():
        shard = torch.empty_like(model, dtype=part.dtype)
        local(shard).set_(part)  # type: ignore[call-overload]
    return shard


def placed_like(tensor: Any, model: Any) -> Tensor:
    """Returns a tensor with the placements of `model`. If they differ, every rank must ask.

    Under sequence parallelism, each rank has only its own term of a norm layer's gradient.
    """
    if not is_sharded(tensor) or tensor.placements == model.placements:
        return tensor
    return tensor.redistribute(placements=model.placements)


def group_over(meshes: Iterable[Any]) -> Any:
    """Returns the process group that spans some meshes, or None for the default group."""
    members = {mesh: frozenset(mesh.mesh.flatten().tolist()) for mesh in meshes}
    widest = max(members, key=lambda mesh: len(members[mesh]))
    ranks = members[widest]
    if not all(others <= ranks for others in members.values()):
        return None
    if widest.ndim == 1:
        return widest.get_group()
    if len(ranks) == dist.get_world_size():
        return None
    # The mesh is one stage of a pipeline. Each group costs a communicator, so it is made once.
    made = _GROUPS.setdefault(dist.group.WORLD, {})
    if ranks not in made:
        made[ranks] = dist.new_group(sorted(ranks), use_local_synchronization=True)
    return made[ranks]


def reshard(modules: Iterable[nn.Module]) -> None:
    """Has FSDP2's modules show the parameters that are trained, as their `state_dict()` does.

    A forward pass with no backward leaves the root showing gathered copies in their place.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and dist.is_initialized():
        for module in [module for module in modules if isinstance(module, fsdp.FSDPModule)]:
            module.reshard()
