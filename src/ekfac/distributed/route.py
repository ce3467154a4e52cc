"""Moving FSDP2's shards to the rank that owns their layer, and its results back."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import as_shard, device_of, full_tensor, local, split_like
from ekfac.linalg.precision import working_dtype

Box = tuple[slice, ...]


class Route:
    """The way between some sharded parameters and their owners. Every rank must take it together.

    In both directions, `fulls` has a full tensor for each parameter that this rank owns.
    """

    def __init__(self, ranks: RankGroup, parameters: Sequence[Any], owners: Sequence[int]) -> None:
        self._ranks, self._parameters, self._owners = ranks, parameters, owners
        self._boxes = [_boxes(ranks, p.device_mesh, p.placements, p.shape) for p in parameters]
        wide = any(parameter.dtype == torch.float64 for parameter in parameters)
        self._dtype = torch.float64 if wide else torch.float32

    def new_fulls(self) -> list[Tensor]:
        pairs = zip(self._parameters, self._owners, strict=True)
        return [_room_for(parameter) for parameter, owner in pairs if owner == self._ranks.rank]

    def collect(self, tensors: Sequence[Tensor], fulls: Sequence[Tensor]) -> None:
        """Fills `fulls` from this rank's part of a tensor for each parameter."""
        ranks, mine = self._ranks, iter(fulls)
        outgoing, incoming = self._parcels(), self._parcels()
        legs = zip(self._parameters, tensors, self._owners, self._boxes, strict=True)
        for parameter, tensor, owner, boxes in legs:
            full = next(mine) if owner == ranks.rank else None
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
            ranks.swap(outgoing, incoming, self._dtype)

    def deliver(self, fulls: Sequence[Tensor], parts: Sequence[Tensor]) -> None:
        """Fills this rank's part of each parameter's tensor from its owner's `fulls`."""
        ranks, mine = self._ranks, iter(fulls)
        outgoing, incoming = self._parcels(), self._parcels()
        legs = zip(self._parameters, parts, self._owners, self._boxes, strict=True)
        for parameter, part, owner, boxes in legs:
            full = next(mine) if owner == ranks.rank else None
            if boxes is None:
                full = _room_for(parameter) if full is None else _room_for(parameter).copy_(full)
                ranks.broadcast([(owner, full)])
                part.copy_(local(split_like(full, parameter)))
                continue
            incoming[owner].append(part)
            if full is not None:
                for rank in range(ranks.size):
                    outgoing[rank].append(full[boxes[rank]])
        if any(self._boxes):
            ranks.swap(outgoing, incoming, self._dtype)

    def _parcels(self) -> list[list[Tensor]]:
        return [[] for _ in range(self._ranks.size)]


def _room_for(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=working_dtype(tensor.dtype), device=device_of(tensor))


@lru_cache(maxsize=256)
def _boxes(
    ranks: RankGroup, mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...]
) -> list[Box] | None:
    """Each rank's part of a tensor. None for a layout that only torch can put together."""
    from torch.distributed.tensor import Replicate, Shard

    grid, members = mesh.mesh, ranks.members
    is_plain = all(type(placement) in (Shard, Replicate) for placement in placements)
    if ranks.size == 1 or not is_plain or sorted(grid.flatten().tolist()) != sorted(members):
        return None
    boxes = []
    for member in members:
        spans = [range(size) for size in sizes]
        coordinates = (grid == member).nonzero()[0].tolist()
        for placement, index, count in zip(placements, coordinates, grid.shape, strict=True):
            if isinstance(placement, Shard):  # as torch.chunk cuts
                step = -(-len(spans[placement.dim]) // count)
                spans[placement.dim] = spans[placement.dim][index * step :][:step]
        boxes.append(tuple(slice(span.start, span.stop) for span in spans))
    return boxes
