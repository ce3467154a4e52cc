"""What a step needs, laid out once and kept until the net or the optimiser changes."""

import math
from collections.abc import Hashable, Mapping, Sequence
from itertools import chain, zip_longest
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import is_sharded, local
from ekfac.layers.discovery import without_wrappers
from ekfac.layers.index import are_same, contents
from ekfac.linalg.batching import bins
from ekfac.optim.autokfac import rate, step_size
from ekfac.optim.autokfac.buckets import (
    AdamBucket,
    Averaged,
    MatrixBucket,
    Member,
    Scalars,
    ShardedBucket,
)
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.hyperparameters import adam_betas, matrix_momentum
from ekfac.optim.autokfac.monitor import Monitor
from ekfac.optim.autokfac.running_statistics import Snapshot, Statistic, statistics_tables
from ekfac.optim.autokfac.step_size import Cosines, Scales
from ekfac.optim.autokfac.strides import Stride
from ekfac.optim.groups import Group

Gradients = list[list[Tensor]]  # by bucket and member

# The most elements that a rank works on in one bucket. A CPU gains nothing from more, and an
# accelerator has to find room for three copies.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**27
_LEAST_EPS = 1e-30  # or a member with no gradient yet would take 0 / 0
_GRAD, _REQUIRES_GRAD, _SHAPE = map(attrgetter, ("grad", "requires_grad", "shape"))


class Plan:
    """The buckets, and the numbers on the device that they step by.

    Attributes:
        unmoved: Frozen parameters and running statistics, of which only the mean is kept up.
        names: Of the parameters that move.
        snapshot: The running statistics, as the last step left them.
        is_outdated: Set by those who know of a change that `is_stale` cannot see.
        absent: For each bucket, the places of the members that had no gradient in the last step.
    """

    def __init__(
        self,
        moving: list[Member],
        unmoved: list[Member],
        factors: RunningFactors,
        statistics: Mapping[str, Statistic],
        age: int,
        cosines: Cosines,
    ) -> None:
        self.outline, self.is_outdated, ranks = outline(moving, unmoved), False, factors.ranks
        self.matrices = [
            (ShardedBucket if is_sharded(members[0].tensor) else MatrixBucket)(
                members, ranks, factors.settings.matmul_dtype
            )
            for members in _matrix_bins([member for member in moving if member.blocks], ranks)
        ]
        # Neighbours of one size can share the kernels that apply their own numbers.
        others = sorted((m for m in moving if not m.blocks), key=lambda m: local(m.tensor).numel())
        self.others = [AdamBucket(members) for members in bins(others, _kind, _load)]
        self.buckets: list[MatrixBucket | AdamBucket] = [*self.matrices, *self.others]
        for member in unmoved:  # or their views would keep an earlier plan's buffers alive
            member.entry.update(
                {key: torch.as_tensor(t).clone() for key, t in member.entry.items()}
            )
        self.unmoved = [Averaged(members) for members in bins(unmoved, _kind, _load)]
        self.monitor = Monitor(self.buckets, ranks, factors.steps, age, cosines)
        self.snapshot, moved = Snapshot(statistics), set(self.monitor.parameters)
        named = factors.index.named_parameters()
        self.names = {without_wrappers(name): p for name, p in named if p in moved}
        self.absent: list[list[int]] = [[] for _ in self.buckets]
        self._tensors = [member.tensor for member in moving + unmoved]
        self.has_shards = any(map(is_sharded, self._tensors))
        self._tables = statistics_tables(factors.index.net)

    def remember_values(self) -> None:
        self.monitor.sums.copy_(self.monitor.sums_now())
        self.snapshot.take()

    def is_edited(self) -> bool:
        """Whether a weight that it moves is not as it was left. It waits for the device."""
        return not (self.monitor.sums.is_meta or self.monitor.sums_now().equal(self.monitor.sums))

    def remember(self, optimizer: Optimizer) -> None:
        self._objects, self._values = self._glance(optimizer)

    def is_stale(self, optimizer: Optimizer) -> bool:
        """Whether a tensor has moved or was replaced, or a group has changed in kind."""
        objects, values = self._glance(optimizer)
        return self.is_outdated or values != self._values or not are_same(objects, self._objects)

    def _glance(self, optimizer: Optimizer) -> tuple[list[Any], list[Any]]:
        """It runs at every step, so it leaves the looping to C."""
        groups, state, tensors = optimizer.param_groups, optimizer.state, self._tensors
        objects = [*groups, *contents([state, *state.values(), *self._tables])]
        addresses = map(Tensor.data_ptr, map(local, tensors) if self.has_shards else tensors)
        kinds = [(group["amsgrad"], not group["weight_decay"]) for group in groups]
        return objects, [*kinds, *addresses, *map(_SHAPE, tensors), *map(_REQUIRES_GRAD, tensors)]

    def gradients(self) -> Gradients | None:
        """Zeros stand in for those that are None, and `absent` says where. None if all are."""
        found = [list(map(_GRAD, bucket.tensors)) for bucket in self.buckets]
        absent = [[place for place, g in enumerate(each) if g is None] for each in found]
        if sum(map(len, absent)) == sum(map(len, found)):
            return None
        self.absent = absent
        for bucket, each, places in zip(self.buckets, found, absent, strict=True):
            for place in places:
                each[place] = torch.zeros_like(bucket.tensors[place])
        return [[g.to_dense() if g.is_sparse else g for g in each] for each in found]

    # The host's numbers go to the device in place, since a CUDA graph holds their addresses.

    def write_scalars(
        self, groups: Sequence[Group], scales: Scales, stride: Stride, step: int
    ) -> None:
        """Only what has changed is sent, and nothing waits for it."""
        rate.raise_peaks(groups, is_first_step=step == 1)
        rates = {id(group): rate.rate(group, group["peak"], scales, step) for group in groups}
        absent = []
        for bucket, places in zip(self.buckets, self.absent, strict=True):
            is_adam = isinstance(bucket, AdamBucket)
            by_group = [_scalars(g, rates[id(g)], scales, stride, is_adam) for g in bucket.groups]
            bucket.write_table(by_group, places)
            absent += [bucket.tensors[place] for place in places]
        self.monitor.write_weights(absent)

    def write_roots(self, factors: RunningFactors, scales: Scales) -> None:
        for bucket in self.matrices:
            for stack in bucket.stacks.each if bucket.stacks else ():
                data = [factors.data[block] for block in stack.blocks]
                dampings = [scales.damping(from_gradient=not each.rows) for each in data]
                stack.write_roots(data, dampings, scales.output_power)

    def write_sizes(self, factors: RunningFactors, table_rms: Mapping[Tensor, Any]) -> None:
        for adam in self.others:
            sizes = (step_size.adam_size(table_rms.get(tensor)) for tensor in adam.tensors)
            adam.write_gains([size / step_size.ADAM_SIZE for size in sizes])
        for bucket in self.matrices:
            lengths = [
                step_size.matrix_size(block, factors.data[block].weight_rms)
                * math.sqrt(form.shape.outputs * form.shape.inputs)
                for member in bucket.members[bucket.solved_members]
                for block, form in member.blocks
                for _ in range(form.shape.groups)
            ]
            if bucket.stacks is not None:
                bucket.stacks.lengths.copy_(bucket.stacks.lengths.new_tensor(lengths))

    def write_pulls(self, factors: RunningFactors, is_captured: bool) -> None:
        """A CUDA graph must have the pull's kernels from the start."""
        for bucket in self.matrices:
            pulls = [
                _sign(member.group) * min(factors.data[block].pull for block, _ in member.blocks)
                for member in bucket.members
            ]
            if bucket.is_pulled or any(pulls):
                bucket.pulls.copy_(bucket.pulls.new_tensor(pulls))
            bucket.is_pulled = is_captured or any(pulls)

    def sharded_momenta(self) -> list[tuple[Member, Tensor]]:
        """Those that live on their owners, as shards. Every rank must ask."""
        sharded = (bucket for bucket in self.matrices if isinstance(bucket, ShardedBucket))
        return [pair for b in sharded for pair in zip(b.members, b.sharded_momenta(), strict=True)]


def outline(moving: list[Member], unmoved: list[Member]) -> list[Any]:
    """Equal for members that give the same plan."""
    return [[(id(m.tensor), m.blocks, m.owner) for m in each] for each in (moving, unmoved)]


def _scalars(group: Any, rate: Any, scales: Scales, stride: Stride, is_adam: bool) -> Scalars:
    momentum, memory = adam_betas(group, scales) if is_adam else (matrix_momentum(group, scales), 0)
    momentum, shrink = stride.memory(momentum), group["lr"] * group["weight_decay"]
    # Adam divides by the noise of one batch, where a matrix's step divides by that of the stride.
    size = step_size.ADAM_SIZE * stride.step_gain**2 if is_adam else stride.step_gain
    return Scalars(
        rate=rate * size * _sign(group),
        shrink=shrink if stride.length == 1 else 1 - (1 - shrink) ** stride.length,
        momentum_gain=1 - momentum,
        square_gain=1 - memory,
        taken=1,
        nesterov=momentum * (1 - (1 - momentum) / stride.length),
        eps=max(group["eps"], _LEAST_EPS),
        momentum=momentum,
        square_memory=memory,
    )


def _sign(group: Mapping[str, Any]) -> int:
    """Every direction is odd in the gradient, so only the rate and the pull turn to go uphill."""
    return -1 if group["maximize"] else 1


def _kind(member: Member) -> Hashable:
    tensor, is_amsgrad = member.tensor, member.group.get("amsgrad") and not member.blocks
    return is_sharded(tensor), tensor.device, tensor.dtype, bool(is_amsgrad)


def _load(member: Member) -> float:
    room = _CPU_ELEMENTS if member.tensor.is_cpu else _ACCELERATOR_ELEMENTS
    return member.tensor.numel() / max(room, 1)


def _matrix_bins(members: list[Member], ranks: RankGroup) -> list[list[Member]]:
    """Like matrices are neighbours. Each bucket has work for every owner, so they solve at once."""
    in_order = chain.from_iterable(bins(members, lambda m: tuple(form for _, form in m.blocks)))
    found = []
    for alike in bins(in_order, _kind):
        by_rank = ([m for m in alike if (m.owner or 0) == rank] for rank in range(ranks.size))
        rounds = zip_longest(*(bins(owned, _kind, _load) for owned in by_rank), fillvalue=())
        found += [list(chain.from_iterable(each)) for each in rounds]
    return found
