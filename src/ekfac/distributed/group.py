"""The ranks that share a batch, and the collectives among them."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from ekfac.distributed.waiting import WaitMonitor
from ekfac.linalg.batching import bins

T = TypeVar("T")

ANOTHER_RANK = "another rank has raised an error, whose message gives the cause"

# Tensors are packed into collectives of about this size, which bounds the memory for packing.
_BUCKET_BYTES = 2**27


class RankGroup:
    """The ranks of a process group. Every rank must make the same calls in the same order.

    Args:
        group: A process group, None for the default one, or False for this rank alone.
        device: The preferred device for collectives.
    """

    def __init__(self, group: Any = False, device: torch.device | None = None) -> None:
        self.rank, self.size = 0, 1
        self._group, self._device = group, device
        if group is not False and dist.is_available() and dist.is_initialized():
            self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
            self._device = _collective_device(group, device)
        self._coordinates: dict[Any, list[Sequence[int]]] = {}

    @cached_property
    def _monitor(self) -> WaitMonitor:
        return WaitMonitor(self.members)

    def gather(self, item: T) -> list[T]:
        """Returns every rank's picklable item, in the order of the ranks."""
        items = [item] * self.size
        if self.size > 1:
            # NCCL would use the current device, which is 0 on every rank unless it was set.
            on_cuda = self._device is not None and self._device.type == "cuda"
            current = torch.cuda.device(self._device) if on_cuda else nullcontext()
            with current, self._monitor.waiting():
                dist.all_gather_object(items, item, group=self._group)
        return items

    @property
    def members(self) -> list[int]:
        """Each rank's number in the default group."""
        return dist.get_process_group_ranks(self._group or dist.group.WORLD)

    def coordinates(self, mesh: Any) -> list[Sequence[int]]:
        """Returns each rank's place in a mesh. At the first call for a mesh, every rank must ask.

        A mesh may be a slice of a larger one. The ranks outside it then have slices of their own.
        """
        if mesh not in self._coordinates:
            self._coordinates[mesh] = self.gather(mesh.get_coordinate())
        return self._coordinates[mesh]

    def require_equal(self, description: dict[str, Any]) -> None:
        """Raises on every rank, naming the first difference, unless all descriptions are equal."""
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
        """Wraps local work, so that an error on one rank is raised on all of them.

        Otherwise the others would hang in their next collective. The work itself must have none.

        Args:
            sums: Tensors that the work fills in. The same collective sums them over the ranks.
        """
        if self.size == 1:
            yield
            return
        failed = torch.zeros(1, dtype=sums[0].dtype if sums else torch.float32, device=self._device)
        try:
            yield
        except Exception:
            self.all_reduce([failed.fill_(1), *sums])
            raise
        self.all_reduce([failed, *sums])
        with self._monitor.waiting():  # NCCL returns at once, and the reading waits.
            has_failed = failed.item()
        if has_failed:
            raise RuntimeError(ANOTHER_RANK)

    @contextmanager
    def at_own_pace(self) -> Iterator[None]:
        """Wraps local work that may take hours longer on some ranks. An error is raised on all."""
        if self.size == 1:
            yield
            return
        meeting = self.gather(secrets.token_hex(8))[0]
        with self.together(), self._monitor.at_own_pace(meeting):
            yield

    def on_first_rank(self, work: Callable[[], T]) -> T:
        """Runs the work on rank 0, and gives every rank its result or raises its error."""
        if self.size == 1:
            return work()
        try:
            outcome: Any = work() if self.rank == 0 else None
        except Exception as error:
            self.gather(error)
            raise
        if isinstance(outcome := self.gather(outcome)[0], Exception):
            raise outcome
        return outcome

    def sum_numbers(self, numbers: Sequence[float]) -> Sequence[float]:
        """Returns the sum over the ranks of each Python number."""
        if self.size == 1:
            return numbers
        total = torch.tensor(numbers, dtype=torch.float64, device=self._device)
        with self._monitor.waiting():
            dist.all_reduce(total, group=self._group)
            return total.tolist()

    def all_reduce(self, tensors: Iterable[Tensor]) -> None:
        """Replaces each tensor by its sum over the ranks."""
        if self.size > 1:
            for bucket in _buckets(tensors):
                flat = self._pack(bucket)
                with self._monitor.waiting():
                    dist.all_reduce(flat, group=self._group)
                _unpack(flat, bucket)

    def broadcast(self, owned: Sequence[tuple[int, Tensor]]) -> None:
        """Fills each tensor from the rank that it is paired with."""
        if self.size == 1:
            return
        for rank in range(self.size):
            for bucket in _buckets(tensor for owner, tensor in owned if owner == rank):
                if rank == self.rank:
                    flat = self._pack(bucket)
                else:
                    flat = bucket[0].new_empty(sum(map(torch.numel, bucket)), device=self._device)
                with self._monitor.waiting():
                    dist.broadcast(flat, group=self._group, group_src=rank)
                if rank != self.rank:
                    _unpack(flat, bucket)

    def all_to_all(
        self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]], dtype: torch.dtype
    ) -> None:
        """Sends `outgoing[r]` to each rank r and fills `incoming[r]` from it, in one collective."""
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
        tensors = [tensor for part in sent for tensor in part]
        leaving = self._pack(tensors).to(dtype) if tensors else arrived.new_empty(0)
        with self._monitor.waiting():
            dist.all_to_all_single(arrived, leaving, sizes_in, sizes_out, group=self._group)
        _unpack(arrived, [tensor for part in filled for tensor in part])

    def _pack(self, tensors: list[Tensor]) -> Tensor:
        return torch.cat([tensor.flatten().to(self._device) for tensor in tensors])


def _collective_device(group: Any, device: torch.device | None) -> torch.device:
    """Returns `device`, unless the group cannot send from it, as NCCL cannot from the CPU."""
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if device is not None and device.type in kinds:
        return device
    if "cpu" in kinds:
        return torch.device("cpu")
    return torch.device(kinds[0], torch.accelerator.current_device_index())


def _buckets(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    return bins(tensors, lambda tensor: tensor.dtype, lambda tensor: tensor.nbytes / _BUCKET_BYTES)


def _unpack(flat: Tensor, tensors: list[Tensor]) -> None:
    for tensor, part in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(part.view(tensor.shape))
