"""Moving FSDP2's shards to the rank that owns their layer, and its results back."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed import Team, device_of, local, split_like, whole
from ekfac.linalg.precision import working_dtype

Box = tuple[slice, ...]
Parcels = list[list[Tensor]]  # for each rank


def collect(team: Team, tensors: list[tuple[int, Any]]) -> list[Tensor | None]:
    """For each owner and sharded tensor: the whole on the owner, and elsewhere None."""
    outgoing, incoming, found = _parcels(team), _parcels(team), list[Tensor | None]()
    for owner, tensor in tensors:
        if (boxes := _boxes(team, tensor)) is None:
            full = whole(tensor)
            found.append(full if owner == team.rank else None)
            continue
        # Of the ranks that hold the same part, the nearest sends it.
        turn = sorted(range(team.size), key=lambda rank: -abs(rank - owner))
        senders = {str(boxes[rank]): rank for rank in turn}.values()
        if team.rank in senders:
            outgoing[owner].append(local(tensor))
        found.append(None)
        if owner == team.rank:
            found[-1] = full = _room_for(tensor)
            for rank in senders:
                incoming[rank].append(full[boxes[rank]])
    _swap(team, outgoing, incoming, tensors)
    return found


def deliver(team: Team, tensors: list[tuple[int, Any]], results: Mapping[int, Tensor]) -> None:
    """Fills each sharded tensor from its owner's whole result. Those are by place in the list."""
    outgoing, incoming = _parcels(team), _parcels(team)
    for place, (owner, tensor) in enumerate(tensors):
        if (boxes := _boxes(team, tensor)) is None:
            full = _room_for(tensor)
            if place in results:
                full.copy_(results[place])
            team.share([[full] * (rank == owner) for rank in range(team.size)])
            local(tensor).copy_(local(split_like(full, tensor)))
            continue
        incoming[owner].append(local(tensor))
        for rank in range(team.size) if owner == team.rank else ():
            outgoing[rank].append(results[place][boxes[rank]])
    _swap(team, outgoing, incoming, tensors)


def _room_for(tensor: Any) -> Tensor:
    return torch.empty(tensor.shape, dtype=working_dtype(tensor.dtype), device=device_of(tensor))


def _parcels(team: Team) -> Parcels:
    return [[] for _ in range(team.size)]


def _swap(team: Team, outgoing: Parcels, incoming: Parcels, tensors: list[tuple[int, Any]]) -> None:
    if tensors:
        wide = any(tensor.dtype == torch.float64 for _, tensor in tensors)
        team.swap(outgoing, incoming, torch.float64 if wide else torch.float32)


def _boxes(team: Team, tensor: Any) -> list[Box] | None:
    return _layout(team, tensor.device_mesh, tuple(tensor.placements), tuple(tensor.shape))


@lru_cache(maxsize=256)
def _layout(
    team: Team, mesh: Any, placements: tuple[Any, ...], sizes: tuple[int, ...]
) -> list[Box] | None:
    """Each rank's part of a tensor. None for a layout that only torch can put together."""
    from torch.distributed.tensor import Replicate, Shard

    ranks, members = mesh.mesh, team.members
    is_plain = all(type(placement) in (Shard, Replicate) for placement in placements)
    if not is_plain or sorted(ranks.flatten().tolist()) != sorted(members):
        return None
    boxes = []
    for member in members:
        spans = [range(size) for size in sizes]
        coordinates = (ranks == member).nonzero()[0].tolist()
        for placement, index, count in zip(placements, coordinates, ranks.shape, strict=True):
            if isinstance(placement, Shard):  # as torch.chunk cuts
                step = -(-len(spans[placement.dim]) // count)
                spans[placement.dim] = spans[placement.dim][index * step :][:step]
        boxes.append(tuple(slice(span.start, span.stop) for span in spans))
    return boxes
