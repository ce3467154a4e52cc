"""The ranks that share a batch, and tensors that FSDP2 has split among them."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

Item = TypeVar("Item")

# Tensors are packed into collectives of about this size, which bounds the memory for packing.
_BUCKET_BYTES = 2**27


class Team:
    """The ranks of a process group. Alone, every method is free."""

    def __init__(self, group: Any = False, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self._group, self._device = group, device
        if group is not False and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            if dist.get_backend(group) == "nccl" and (device is None or device.type != "cuda"):
                self._device = torch.device("cuda", torch.cuda.current_device())

    def gather(self, item: Item) -> list[Item]:
        """Every rank's item."""
        items = [item] * self.size
        if self.size > 1:
            # NCCL would use the current device, which is 0 on every rank unless it was set.
            on_cuda = self._device is not None and self._device.type == "cuda"
            with torch.cuda.device(self._device) if on_cuda else nullcontext():
                dist.all_gather_object(items, item, group=self._group)
        return items

    @property
    def members(self) -> list[int]:
        """Each rank's number in the default group."""
        return dist.get_process_group_ranks(self._group or dist.group.WORLD)

    def agree(self, description: dict[str, Any]) -> None:
        """Raises on every rank unless all give the same description."""
        first, *others = self.gather(description)
        for rank, other in enumerate(others, start=1):
            for key in first | other:
                if first.get(key) != other.get(key):
                    raise RuntimeError(
                        f"the ranks differ in {key}: rank 0 has {first.get(key)} and rank {rank} "
                        f"has {other.get(key)}. Give all the same model, options and checkpoint, "
                        "or pass process_group=False if they train apart"
                    )

    @contextmanager
    def together(self, sums: Sequence[Tensor] = ()) -> Iterator[None]:
        """For work without collectives. If it raises on one rank, it does on all.

        The same collective then adds up `sums`, which the work may have filled.
        """
        if self.size == 1:
            yield
            return
        failed = torch.zeros(1, dtype=sums[0].dtype if sums else torch.float32, device=self._device)
        try:
            yield
        except Exception:
            self.add([failed.fill_(1), *sums])
            raise
        self.add([failed, *sums])
        if failed.item():
            raise RuntimeError("another rank has raised an error, whose message gives the cause")

    def add_numbers(self, numbers: Sequence[float]) -> Sequence[float]:
        if self.size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        dist.all_reduce(total, group=self._group)
        return total.tolist()

    def add(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""
        if self.size > 1:
            for bucket in _buckets(tensors):
                flat = self._pack(bucket)
                dist.all_reduce(flat, group=self._group)
                _unpack(flat, bucket)

    def share(self, tensors_of_rank: list[list[Tensor]]) -> None:
        """Fills each rank's list of tensors from that rank."""
        if self.size == 1:
            return
        for rank, tensors in enumerate(tensors_of_rank):
            for bucket in _buckets(tensors):
                if rank == self.rank:
                    dist.broadcast(self._pack(bucket), group=self._group, group_src=rank)
                else:
                    flat = bucket[0].new_empty(sum(map(torch.numel, bucket)), device=self._device)
                    dist.broadcast(flat, group=self._group, group_src=rank)
                    _unpack(flat, bucket)

    def swap(
        self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]], dtype: torch.dtype
    ) -> None:
        """Sends each rank its list, and fills the list that is expected from it, all at once."""
        for source, target in zip(outgoing[self.rank], incoming[self.rank], strict=True):
            target.copy_(source)
        sent, filled = (
            [[] if r == self.rank else part for r, part in enumerate(side)]
            for side in (outgoing, incoming)
        )
        sizes_in, sizes_out = (
            [sum(map(torch.numel, part)) for part in side] for side in (filled, sent)
        )
        arrived = torch.empty(sum(sizes_in), dtype=dtype, device=self._device)
        leaving = arrived.new_empty(sum(sizes_out))
        tensors = [tensor for part in sent for tensor in part]
        for tensor, room in zip(tensors, leaving.split([t.numel() for t in tensors]), strict=True):
            room.view(tensor.shape).copy_(tensor)
        dist.all_to_all_single(arrived, leaving, sizes_in, sizes_out, group=self._group)
        _unpack(arrived, [tensor for part in filled for tensor in part])

    def _pack(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.flatten().to(self._device) for tensor in tensors])


def divide(costs: Sequence[float], ranks: int, loads: Sequence[float] = ()) -> list[int]:
    """An owner for each job: the dearest job first, to the rank with the least work.

    `loads` is the work that the ranks have already.
    """
    owners, loads = [0] * len(costs), list(loads) or [0.0] * ranks
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def _buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    buckets: list[list[Tensor]] = []
    filled = 0
    for tensor in sorted(tensors, key=lambda tensor: str(tensor.dtype)):
        if not buckets or filled >= _BUCKET_BYTES or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            filled = 0
        buckets[-1].append(tensor)
        filled += tensor.nbytes
    return buckets


def _unpack(flat: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))


def is_sharded(tensor: Any) -> bool:
    # The module is slow to import, and no DTensor can exist before someone has.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's part of a tensor, as a view."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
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


def managed_by_fsdp2(module: nn.Module) -> bool:
    return bool(vars(module).get("_is_fsdp_managed_module"))


def reshard(net: nn.Module) -> None:
    """Has FSDP2's modules show the parameters that are trained, as their `state_dict()` does.

    A forward pass with no backward leaves the root showing gathered copies in their place.
    """
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and dist.is_initialized():
        for module in net.modules():
            if isinstance(module, fsdp.FSDPModule):
                module.reshard()


def refuse_fsdp1(net: nn.Module) -> None:
    if any(getattr(parameter, "_fsdp_flattened", False) for parameter in net.parameters()):
        raise ValueError(
            "FullyShardedDataParallel (FSDP1) flattens the weights and is not supported: "
            "use torch.distributed.fsdp.fully_shard (FSDP2)"
        )


def refuse_deepspeed(*objects: Any) -> None:
    """Looks at any of a net, an optimiser and a trainer's strategy."""
    classes = [base for item in objects for base in type(item).__mro__]
    names = (name for c in classes for name in (c.__module__.partition(".")[0], c.__name__))
    nets = (item for item in objects if isinstance(item, nn.Module))
    marks = ("ds_id", "_hp_mapping", "_z3_optimizer")
    if any(name == "deepspeed" or "DeepSpeed" in name for name in names) or any(
        hasattr(parameter, mark) for net in nets for parameter in net.parameters() for mark in marks
    ):
        raise ValueError(
            "DeepSpeed keeps the gradients and takes the step itself, so nothing would be "
            "preconditioned: use DDP or torch.distributed.fsdp.fully_shard (FSDP2)"
        )
