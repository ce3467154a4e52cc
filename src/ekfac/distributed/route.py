"""Moving a DTensor's shards to the rank that owns its layer, and the results back."""

import math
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
    if ranks.size == 1 or (cuts := _cuts(mesh, placements)) is None:
        return None
    if not set(mesh.mesh.flatten().tolist()) <= set(ranks.members):
        return None
    boxes = []
    for coordinates in ranks.coordinates(mesh):
        spans = [range(size) for size in sizes]
        for mesh_axis in cuts:  # as torch.chunk cuts
            axis = placements[mesh_axis].dim
            step = -(-len(spans[axis]) // mesh.size(mesh_axis))
            spans[axis] = spans[axis][coordinates[mesh_axis] * step :][:step]
        boxes.append(tuple(slice(span.start, span.stop) for span in spans))
    return boxes


def _cuts(mesh: Any, placements: tuple[Any, ...]) -> list[int] | None:
    """Returns the mesh's axes that cut a tensor, in order. None if a part is not one block.

    As a rule the first axis cuts first. But FSDP2 cuts what tensor parallelism has cut already,
    and marks that with a strided shard, whose `split_factor` is the number of those earlier parts.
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
