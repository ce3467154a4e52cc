"""DTensors, which FSDP2 or tensor parallelism has split among the ranks.

Most helpers accept plain tensors too, so callers need not tell the two apart. The file ends with
the checks for kinds of parallelism that the library does not support.
"""

import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ekfac._torch import is_flattened_by_fsdp1
from ekfac.distributed.group import RankGroup
from ekfac.linalg.precision import working_dtype

_GROUPS: WeakKeyDictionary[Any, dict[frozenset[int], Any]] = WeakKeyDictionary()


def is_sharded(tensor: Any) -> bool:
    """Returns whether this is a DTensor."""
    # The module is slow to import, and no DTensor can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """Returns this rank's shard of a tensor, as a view."""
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
    """Returns the whole tensor. If it is sharded, every rank must call this."""
    if not is_sharded(tensor):
        return tensor
    device = device_of(tensor)
    return (tensor if tensor.device == device else tensor.to(device)).full_tensor()


def device_of(tensor: Any) -> torch.device:
    """Returns the device that computes with a tensor. CPU offload stores its shards elsewhere."""
    if not is_sharded(tensor) or tensor.device.type in (tensor.device_mesh.device_type, "meta"):
        return tensor.device
    return torch.device(tensor.device_mesh.device_type, torch.accelerator.current_device_index())


def split_like(full: Tensor, model: Any) -> Tensor:
    """Shards a tensor that every rank has in the same way as `model`, without communication."""
    if not is_sharded(model):
        return full
    from torch.distributed.tensor import distribute_tensor

    split = distribute_tensor(full, model.device_mesh, model.placements, src_data_rank=None)
    return split if split.device == model.device else split.to(model.device)


def as_shard(part: Tensor, model: Any) -> Tensor:
    """Wraps a local shard in a DTensor that is laid out as `model` is, and shares its memory."""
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
    """Makes FSDP2's modules expose the sharded parameters, as their `state_dict()` does.

    After a forward pass with no backward, the root module still exposes gathered copies.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and dist.is_initialized():
        for module in [module for module in modules if isinstance(module, fsdp.FSDPModule)]:
            module.reshard()


# Moving shards to the rank that owns their layer, and back

Box = tuple[slice, ...]  # The position of a shard in the full tensor.


class Route:
    """Moves the shards of some tensors to one owner each, and moves the results back.

    Each direction is one all-to-all, in which every rank must take part. `fulls` always holds a
    full tensor for each parameter that this rank owns, in order.
    """

    def __init__(self, ranks: RankGroup, parameters: Sequence[Any], owners: Sequence[int]) -> None:
        self._ranks, self._parameters, self._owners = ranks, parameters, owners
        self._boxes = [_boxes(ranks, p.device_mesh, p.placements, p.shape) for p in parameters]
        wide = any(parameter.dtype == torch.float64 for parameter in parameters)
        self._dtype = torch.float64 if wide else torch.float32

    def new_fulls(self) -> list[Tensor]:
        """Allocates `fulls`."""
        pairs = zip(self._parameters, self._owners, strict=True)
        return [_full_buffer(parameter) for parameter, owner in pairs if owner == self._ranks.rank]

    def collect(self, tensors: Sequence[Tensor], fulls: Sequence[Tensor]) -> None:
        """Fills `fulls` from the shards of `tensors`, which has one entry for each parameter."""
        ranks, outgoing, incoming = self._ranks, self._per_rank_lists(), self._per_rank_lists()
        for parameter, tensor, owner, boxes, full in self._transfers(tensors, fulls):
            if boxes is None:
                gathered = full_tensor(as_shard(local(tensor), parameter))
                if full is not None:
                    full.copy_(gathered)
                continue
            # Of the ranks that hold the same part, the nearest sends it.
            turn = sorted(range(ranks.size), key=lambda rank: -abs(rank - owner))
            senders = {str(boxes[rank]): rank for rank in turn}.values()
            if ranks.rank in senders:
                outgoing[owner].append(local(tensor))
            if full is not None:
                for rank in senders:
                    incoming[rank].append(full[boxes[rank]])
        if any(self._boxes):
            ranks.all_to_all(outgoing, incoming, self._dtype)

    def deliver(self, fulls: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        """Fills `parts`, this rank's shard for each parameter, from the owners' `fulls`."""
        ranks, outgoing, incoming = self._ranks, self._per_rank_lists(), self._per_rank_lists()
        for parameter, part, owner, boxes, full in self._transfers(parts, fulls):
            if boxes is None:
                full = (
                    _full_buffer(parameter) if full is None else _full_buffer(parameter).copy_(full)
                )
                ranks.broadcast([(owner, full)])
                part.copy_(local(split_like(full, parameter)))
                continue
            incoming[owner].append(part)
            if full is not None:
                for rank in range(ranks.size):
                    outgoing[rank].append(full[boxes[rank]])
        if any(self._boxes):
            ranks.all_to_all(outgoing, incoming, self._dtype)

    def _transfers(
        self, shards: Sequence[Tensor], fulls: Sequence[Tensor]
    ) -> Iterator[tuple[Any, Tensor, int, Sequence[Box] | None, Tensor | None]]:
        """Pairs each parameter with its shard, owner, boxes and, on the owner, full tensor."""
        mine = iter(fulls)
        owned = [next(mine) if owner == self._ranks.rank else None for owner in self._owners]
        return zip(self._parameters, shards, self._owners, self._boxes, owned, strict=True)

    def _per_rank_lists(self) -> list[list[Tensor]]:
        return [[] for _ in range(self._ranks.size)]


def _full_buffer(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=working_dtype(tensor.dtype), device=device_of(tensor))


@lru_cache(maxsize=256)
def _boxes(
    ranks: RankGroup, mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...]
) -> list[Box] | None:
    """Returns the position of each rank's shard, or None if only torch can assemble the tensor."""
    if ranks.size == 1 or (cuts := _cuts(mesh, placements)) is None:
        return None
    if not set(mesh.mesh.flatten().tolist()) <= set(ranks.members):
        return None
    boxes = []
    for coordinates in ranks.coordinates(mesh):
        spans = [range(size) for size in sizes]
        for mesh_axis in cuts:  # This splits as `torch.chunk` does.
            axis = placements[mesh_axis].dim
            step = -(-len(spans[axis]) // mesh.size(mesh_axis))
            spans[axis] = spans[axis][coordinates[mesh_axis] * step :][:step]
        boxes.append(tuple(slice(span.start, span.stop) for span in spans))
    return boxes


def _cuts(mesh: Any, placements: tuple[Any, ...]) -> list[int] | None:
    """Returns the mesh axes that split a tensor, in order, or None if a shard is not one block.

    Usually the first axis splits first. But FSDP2 splits what tensor parallelism has split already.
    It marks that with a strided shard, whose `split_factor` is the number of those earlier parts.
    """
    cutting = [i for i, placement in enumerate(placements) if not placement.is_replicate()]
    if not all(hasattr(placements[i], "dim") for i in cutting):
        return None
    strided = [i for i in cutting if hasattr(placements[i], "split_factor")]
    for i in strided:
        later = (j for j in cutting if j > i and placements[j].dim == placements[i].dim)
        if placements[i].split_factor != math.prod(map(mesh.size, later)):
            return None
    return [i for i in cutting if i not in strided] + strided[::-1]


# Unsupported kinds of parallelism


def refuse_fsdp1(parameters: Iterable[Tensor]) -> None:
    """Raises if FSDP1 manages any of the parameters."""
    if any(map(is_flattened_by_fsdp1, parameters)):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens the weights and is not supported: "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )


def refuse_partial(parameters: Iterable[Tensor]) -> None:
    """Raises if a parameter is a DTensor whose value is spread over the ranks as a sum."""
    placements = (each for p in parameters for each in getattr(p, "placements", ()))
    if any(placement.is_partial() for placement in placements):
        raise ValueError(
            "a parameter is a DTensor with a Partial placement, so no rank holds its value: "
            "redistribute it to Replicate or Shard. Its gradient may be Partial"
        )


def refuse_deepspeed(*objects: Any) -> None:
    """Raises if any object, such as a net, an optimiser or a strategy, is DeepSpeed's."""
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
