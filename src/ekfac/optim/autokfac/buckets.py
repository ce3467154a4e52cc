"""Parameters that step together, with their state in flat buffers. `optimizer.state` has views."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekfac.capture.hooks import outside_graphs
from ekfac.distributed.group import RankGroup
from ekfac.distributed.route import Route
from ekfac.distributed.shards import as_shard, device_of, is_sharded, local
from ekfac.fingerprint import column_sums, padding_for
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype
from ekfac.optim.autokfac.layout import Layout
from ekfac.optim.autokfac.stacks import Form, Stacks
from ekfac.optim.groups import Entry


class Member(NamedTuple):
    """A parameter, or a buffer whose mean is kept."""

    tensor: Tensor
    entry: Entry
    group: Mapping[str, Any] = MappingProxyType({})
    blocks: tuple[tuple[Block, Form], ...] = ()  # several where attention packs its projections
    owner: int | None = None  # the rank that solves for all, or None if each solves for itself


class Scalars(NamedTuple):
    """A bucket's numbers. On the device each is a vector: by member, or with one entry for all.

    The first five are zero for a member with no gradient, and on a step that is masked.
    """

    rate: Any
    shrink: Any  # `lr` times the weight decay
    momentum_gain: Any  # the weight of the new gradient
    square_gain: Any
    taken: Any  # 1 or 0
    nesterov: Any  # the momentum's weight in Nesterov's
    eps: Any
    momentum: Any
    square_memory: Any


class Averaged:
    """Tensors of one dtype and device, and their running mean."""

    def __init__(self, members: list[Member]) -> None:
        self.members, self.tensors = members, [member.tensor for member in members]
        self.is_sharded = is_sharded(self.tensors[0])
        self._parts = [local(tensor).detach() for tensor in self.tensors]
        self.layout, first = Layout(self._parts), self._parts[0]
        self.device, self.dtype = first.device, working_dtype(first.dtype)
        stored = self.layout.as_stored(self._parts)
        is_dense = all(part.is_contiguous() for part in stored)
        # Flat views that last spare each step two calls for each tensor.
        self._flat_parts = [part.view(-1) for part in stored] if is_dense else None
        self.mean = self.hold("average", _values)
        self._padding = first.new_zeros(padding_for(len(self.mean)))

    def packed(self, name: str, start: Callable[[Member], Tensor]) -> Tensor:
        found = (m.entry[name] if name in m.entry else start(m) for m in self.members)
        return self.layout.pack([local(tensor).to(self.device, self.dtype) for tensor in found])

    def hold(self, name: str, start: Callable[[Member], Tensor]) -> Tensor:
        """Moves a tensor of each entry into a new buffer. `start` gives it if there is none."""
        flat = self.packed(name, start)
        for member, view in zip(self.members, self.layout.unpack(flat), strict=True):
            member.entry[name] = as_shard(view, member.tensor)
        return flat

    def read(self) -> Tensor:
        """A copy of the tensors, with the zeros after it that `column_sums` needs."""
        return torch.cat([*(self._flat_parts or [self.layout.pack(self._parts)]), self._padding])

    def unpadded(self, flat: Tensor) -> Tensor:
        return flat[: len(self.mean)]

    def write(self, flat: Tensor) -> None:
        if self._flat_parts:
            torch._foreach_copy_(self._flat_parts, flat.split_with_sizes(self.layout.sizes))
        else:
            torch._foreach_copy_(self._parts, self.layout.unpack(flat))

    def sums_now(self) -> Tensor | None:
        """`column_sums` of the tensors wherever they have moved. None if a shape has changed."""
        parts = [local(tensor).detach() for tensor in self.tensors]
        if any(now.shape != then.shape for now, then in zip(parts, self._parts, strict=True)):
            return None
        flat = self.layout.pack([part.to(self._padding) for part in parts])
        return column_sums(torch.cat([flat, self._padding]))


class Bucket(Averaged):
    """Parameters that move.

    Attributes:
        momentum_layout: That of the gradient and the momentum.
        table: `Scalars`, as (scalar, member). The host writes it when a number has changed.
        is_uniform: Whether its columns are all the same.
        master: The weights in float32, if the net has them in half precision.
    """

    momentum: Tensor

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        is_half, places = self.tensors[0].dtype != self.dtype, dict[int, int]()
        self.master = self.hold("master", _values) if is_half else None
        self.groups = list({id(member.group): member.group for member in members}.values())
        self._places = [places.setdefault(id(member.group), len(places)) for member in members]
        self.decays = any(group["weight_decay"] for group in self.groups)
        self.table = self.mean.new_zeros(len(Scalars._fields), len(members))
        self.is_uniform = True
        self._written: object = None
        counts = [
            torch.as_tensor(member.entry.get("step", 0), device=self.device) for member in members
        ]
        self.steps = torch.stack([count.float() for count in counts])
        for member, count in zip(members, self.steps.unbind(), strict=True):
            member.entry["step"] = count
        self.momentum_layout = self.layout

    def write_table(self, by_group: list[Scalars], absent: Sequence[int]) -> None:
        """`absent` are the places of the members that have no gradient."""
        on_device = [each for each in by_group if isinstance(each.rate, Tensor)]
        if not on_device and (by_group, absent) == self._written:
            return
        self._written = None if on_device else (by_group, absent)
        self.is_uniform = len(by_group) == 1 and not absent
        known = [(1, 1, *each[2:]) if on_device else each for each in by_group]
        table = torch.tensor(known, dtype=self.dtype, device="cpu").T
        if not self.is_uniform:
            table = table[:, self._places]
            table[: Scalars._fields.index("taken") + 1, absent] = 0
        self.table.copy_(table, non_blocking=True)
        if on_device:
            like: dict[str, Any] = {"dtype": self.dtype, "device": self.device}
            rates = [torch.as_tensor(x, **like).reshape(()) for e in by_group for x in e[:2]]
            self.table[:2] *= torch.stack(rates).view(-1, 2).T[:, self._places]

    def scalars(self, taken: Tensor, schedule: Tensor) -> Scalars:
        """For this step. `schedule` is 0 unless it is `taken`."""
        table = self.table[:, :1] if self.is_uniform else self.table
        rate, gains = table[0] * schedule.to(self.device), table[1:5] * taken.to(self.device)
        return Scalars(rate, *gains.unbind(), *table[5:].unbind())

    def held(self, values: Tensor) -> Tensor:
        """Of values by member, those of the members in `momentum_layout`."""
        return values

    def gather(self, gradients: list[Tensor]) -> Tensor:
        """A copy, laid out as the momentum is."""
        parts = list(map(local, gradients)) if self.is_sharded else gradients
        return self.layout.pack(parts).to(self.dtype)


def _values(member: Member) -> Tensor:
    return member.tensor.detach()


def _zeros(member: Member) -> Tensor:
    return torch.zeros_like(member.tensor)


class AdamBucket(Bucket):
    """The parameters that are no matrix.

    Attributes:
        max_square: AMSGrad's largest square so far, if the groups ask for it.
    """

    def __init__(self, members: list[Member]) -> None:
        super().__init__(members)
        self.momentum = self.hold("momentum", _zeros)
        # A parameter that comes to Adam late goes on from the size of its momentum.
        self.square = self.hold(
            "square", lambda m: m.entry["momentum"] * m.entry["momentum"].conj()
        )
        self.max_square = None
        self._shares = self.mean.new_ones(2, len(members))
        if members[0].group["amsgrad"]:
            self.max_square = self.hold("max_square", lambda m: m.entry["square"])

    def write_gains(self, gains: list[float]) -> None:
        """Multiples of the members' steps. They go into a correction, and so cost no kernel."""
        self._shares[0] = self._shares.new_tensor([1 / gain for gain in gains])

    def corrections(self) -> Tensor:
        """The weight that each member's momentum has gathered so far, and that of its square."""
        return torch.addcmul(self._shares, self._shares, self.table[-2:] ** self.steps, value=-1)


class MatrixBucket(Bucket):
    """Matrices, in the order of their owners. Each rank has every momentum, so it can save alone.

    Attributes:
        solved_members: Those that this rank solves for.
        solved: Their elements in the momentum.
        stacks: Theirs, unless there are none.
        pulls: The guard's. Each member's weights, times this, are added to its gradient.
    """

    def __init__(
        self, members: list[Member], ranks: RankGroup, matmul_dtype: torch.dtype | None
    ) -> None:
        super().__init__(members)
        self.ranks = ranks
        self.pulls, self.is_pulled = self.mean.new_zeros(len(members)), False
        mine = [place for place, m in enumerate(members) if m.owner in (None, ranks.rank)]
        self.solved_members = slice(mine[0], mine[-1] + 1) if mine else slice(0, 0)
        blocks = [pair for member in members[self.solved_members] for pair in member.blocks]
        self.stacks = Stacks(blocks, matmul_dtype) if blocks else None
        for member in members:
            member.entry.pop("square", None)
            member.entry.pop("max_square", None)
        self.hold_momentum()

    def hold_momentum(self) -> None:
        sizes, mine = self.layout.sizes, self.solved_members
        self.momentum = self.hold("momentum", _zeros)
        self.solved = slice(sum(sizes[: mine.start]), sum(sizes[: mine.stop]))
        self._sizes_by_rank = [0] * self.ranks.size
        for member, size in zip(self.members, sizes, strict=True):
            self._sizes_by_rank[member.owner or 0] += size
        self._is_divided = self.members[0].owner is not None

    def deliver(self, direction: Tensor) -> Tensor:
        """Every member's direction, laid out as the weights are, from what each rank has solved."""
        return self._broadcast(direction) if self._is_divided else direction

    @outside_graphs
    def _broadcast(self, direction: Tensor) -> Tensor:
        parts = direction.split_with_sizes(self._sizes_by_rank)
        self.ranks.broadcast([(rank, part) for rank, part in enumerate(parts) if len(part)])
        return direction


class ShardedBucket(MatrixBucket):
    """Matrices under FSDP2. A momentum lives whole on its owner, so only gradients travel there."""

    def hold_momentum(self) -> None:
        self._route = Route(
            self.ranks, self.tensors, [member.owner or 0 for member in self.members]
        )
        shapes = [tensor.shape for tensor in self.tensors[self.solved_members]]
        self.momentum_layout = Layout([torch.empty(shape, device="meta") for shape in shapes])
        self.solved = slice(None)
        found = [m.entry["momentum"] if "momentum" in m.entry else _zeros(m) for m in self.members]
        self.momentum = self.gather(found)
        for member in self.members:  # torch's checkpoints restore only the keys that they find
            member.entry["momentum"] = self.momentum.new_empty(0)
        views = self.momentum_layout.unpack(self.momentum)
        for member, view in zip(self.members[self.solved_members], views, strict=True):
            member.entry["momentum"] = view

    def held(self, values: Tensor) -> Tensor:
        mine = values if len(values) == 1 else values[self.solved_members]
        return mine.to(self.momentum.device)

    @outside_graphs
    def gather(self, gradients: list[Tensor]) -> Tensor:
        size, device = sum(self.momentum_layout.sizes), device_of(self.tensors[0])
        flat = torch.empty(size, dtype=self.dtype, device=device)
        self._route.collect(gradients, self.momentum_layout.unpack(flat))
        return flat

    @outside_graphs
    def deliver(self, direction: Tensor) -> Tensor:
        flat = torch.empty_like(self.mean)
        self._route.deliver(self.momentum_layout.unpack(direction), self.layout.unpack(flat))
        return flat

    def sharded_momenta(self) -> list[Tensor]:
        """Copies, sharded as the parameters are. Every rank must ask."""
        parts = self.layout.unpack(self.deliver(self.momentum))
        return list(map(as_shard, parts, self.tensors))
