"""Sharded state, and dividing the work on it among ranks.

A parameter is sharded if it is a DTensor, as FSDP2 and tensor parallelism make it. Between steps
its state is sharded too. Elementwise work is done on the local shards. The rotations need whole
matrices, so each matrix has an owner. In a step, one all-to-all takes a stack's shards to their
owners, and another brings the results back.

With `shard_state=True` the same is done for the curvature of parameters that every rank holds
whole. In all other cases AutoKFAC runs no collective, and each rank does its own work.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import (
    Route,
    as_shard,
    device_of,
    full_tensor,
    group_over,
    is_sharded,
    local,
    split_like,
)
from ekfac.linalg.precision import working_dtype
from ekfac.optim.autokfac.state import MATRIX, SIDES, rule_of
from ekfac.optim.common import Entry
from ekfac.options import Settings
from ekfac.runtime import outside_graphs


@outside_graphs
def all_reduced(ranks: RankGroup, tensor: Tensor) -> Tensor:
    """Replaces a tensor by its sum over the ranks, and returns it."""
    ranks.all_reduce([tensor])
    return tensor


class Sharding:
    """The ranks that share the work on some parameters. It is one rank unless state is sharded."""

    def __init__(self, parameters: Sequence[Any], settings: Settings) -> None:
        self._settings, self._device = settings, device_of(parameters[0])
        self._meshes = dict.fromkeys(p.device_mesh for p in parameters if is_sharded(p))
        self._assigned = 0

    @cached_property
    def _group(self) -> Any:
        group = self._settings.process_group
        if self._meshes:
            return group or group_over(self._meshes)
        return group if self._settings.shard_state else False

    @cached_property
    def ranks(self) -> RankGroup:
        return RankGroup(self._group, self._device)

    @cached_property
    def _mesh(self) -> DeviceMesh | None:
        """The mesh for the curvature of parameters that every rank holds whole, if it is split."""
        if not (self._settings.shard_state and self.ranks.size > 1):
            return None
        return DeviceMesh.from_group(self._group or dist.group.WORLD, self._device.type)  # type: ignore[arg-type]

    def place(self, entry: Entry, parameter: Any) -> None:
        """Moves an entry's tensors to the parameter's device, and shards or gathers them."""
        for key, tensor in entry.items():
            if not (torch.is_tensor(tensor) and tensor.ndim):
                continue
            is_basis = key.startswith(SIDES)
            is_curvature = rule_of(entry) == MATRIX and (is_basis or key == "square")
            if is_sharded(parameter) or (self._mesh and is_curvature):
                if not is_sharded(tensor):
                    like = self._by_rows(tensor, parameter) if is_basis or self._mesh else parameter
                    entry[key] = split_like(tensor.to(parameter.device), like)
            else:
                entry[key] = full_tensor(tensor).to(parameter.device)

    def _by_rows(self, tensor: Tensor, parameter: Any) -> Tensor:
        """Returns an empty DTensor like `tensor`, whose rows are split where the parameter is."""
        from torch.distributed.tensor import Shard, distribute_tensor

        mesh, placements = self._mesh, [Shard(0)]
        if is_sharded(parameter):
            if tensor.shape == parameter.shape:
                return parameter
            mesh = parameter.device_mesh
            placements = [
                each if each.is_replicate() else Shard(0) for each in parameter.placements
            ]
        empty = torch.empty_like(tensor, device=parameter.device)
        return distribute_tensor(empty, mesh, placements, src_data_rank=None).to(parameter.device)

    def as_dtensor(self, parameter: Tensor) -> Tensor:
        """Returns the parameter as a DTensor. One that every rank holds whole is replicated."""
        from torch.distributed.tensor import DTensor

        return parameter if is_sharded(parameter) else DTensor.from_local(parameter, self._mesh)

    def copy_fractions(self, tensors: Sequence[Any], like: Tensor) -> Tensor | None:
        """Returns, for each tensor, 1 over the number of ranks that hold the same shard of it.

        Weighting local sums by these counts each element once. With a single rank it returns None.
        """

        def parts(tensor: Any) -> int:
            placements = enumerate(tensor.placements if is_sharded(tensor) else ())
            return math.prod(
                tensor.device_mesh.size(i) for i, p in placements if not p.is_replicate()
            )

        size = self.ranks.size
        return None if size == 1 else like.new_tensor([parts(tensor) / size for tensor in tensors])

    def next_owners(self, count: int) -> list[int]:
        """Assigns the next `count` matrices to the ranks in turn."""
        self._assigned += count
        return [turn % self.ranks.size for turn in range(self._assigned - count, self._assigned)]


class ShardExchange:
    """Moves one stack's shards to the owners of its matrices, and back.

    Args:
        parameter, curvature: One of the stack's `count` parameters, and its sharded tensors.
    """

    def __init__(
        self, sharding: Sharding, parameter: Tensor, curvature: Mapping[str, Tensor], count: int
    ) -> None:
        self._ranks, self._owners = sharding.ranks, sharding.next_owners(count)
        self._mine = [i for i, owner in enumerate(self._owners) if owner == self._ranks.rank]
        self._like = torch.empty(
            (), dtype=working_dtype(parameter.dtype), device=device_of(parameter)
        )
        tensors = {"rows": sharding.as_dtensor(parameter.detach()), **curvature}
        self._layouts = {key: _layout_of(tensor) for key, tensor in tensors.items()}

    @outside_graphs
    def run(
        self,
        function: Callable[[Tensor, Mapping[str, Tensor], Tensor], Tensor],
        rows: Tensor,
        packed: Mapping[str, Tensor],
        numbers: Tensor,
        changes_bases: bool,
    ) -> Tensor:
        """Calls `function(rows, state, numbers)` on the owners, and writes the results back.

        Every tensor has one row for each parameter: of local elements here, and of all elements
        in the call. A call that `changes_bases` is a refresh. It can afford a host sync, and so
        raises an error from any rank on all of them.
        """
        shards, keys = {**packed, "rows": rows}, list(self._layouts)
        whole = {
            k: self._like.new_empty(len(self._mine), t.numel()) for k, t in self._layouts.items()
        }
        route, parts, fulls = self._route(keys, shards, whole)
        route.collect(parts, fulls)
        with (self._ranks if changes_bases else RankGroup()).together():
            if self._mine:
                whole["rows"] = function(whole["rows"], whole, numbers[self._mine].to(self._like))
        changed = [key for key in keys if changes_bases or not key.endswith("vectors")]
        route, parts, fulls = self._route(changed, shards, whole)
        route.deliver(fulls, parts)
        return rows

    def _route(
        self, keys: list[str], shards: Mapping[str, Tensor], whole: Mapping[str, Tensor]
    ) -> tuple[Route, list[Tensor], list[Tensor]]:
        """Returns the route of some keys, with the local and the whole tensors in its order."""
        layouts = [self._layouts[key] for key in keys for _ in self._owners]
        parts = (shards[k].view(len(self._owners), *local(self._layouts[k]).shape) for k in keys)
        fulls = (whole[k].view(len(self._mine), *self._layouts[k].shape) for k in keys)
        route = Route(self._ranks, layouts, self._owners * len(keys))
        return route, list(chain.from_iterable(parts)), list(chain.from_iterable(fulls))


def _layout_of(tensor: Tensor) -> Tensor:
    """Returns a DTensor that is sharded in the same way, and does not keep any memory alive."""
    return as_shard(local(tensor).new_empty(()).expand(local(tensor).shape), tensor)
