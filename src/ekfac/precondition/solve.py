"""Preconditioning a step's gradients, one stack of like layers at a time.

Layers of one shape are treated as a single layer with more groups, so that one set of kernels
serves them all. With several ranks, each stack is solved by its owner alone.
"""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac._torch import foreach_copy_
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import Route, any_sharded, full_tensor, is_sharded, local, split_like
from ekfac.layers.block import Block
from ekfac.layers.index import are_same
from ekfac.linalg.batching import bins, joined
from ekfac.linalg.precision import working_dtype
from ekfac.options import Settings
from ekfac.precondition.states.base import BaseState, with_data

States = Mapping[Block, BaseState]
# Each tensor has its parameter's shape. The key is the parameter's `id`, since hashing a tensor
# takes a Python call.
TensorsById = Mapping[int, Tensor]

# A stack has at most this many weights. A CPU gains nothing from more, and an accelerator's
# temporaries have to fit in its memory.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**26


def alike(
    states: States, blocks: Iterable[Block], key: Callable[[Block], Hashable]
) -> list[list[Block]]:
    """Groups blocks into lists that can be stacked, and that also agree in `key`."""

    def kind(block: Block) -> Hashable:
        state, weight = states[block], block.weight
        if not state.stackable or state.shape.sua:  # Under SUA the groups are not first.
            return block
        # On CUDA, `_foreach_copy_` has written wrong values into a list of mixed precisions.
        dtypes = weight.dtype, getattr(block.bias, "dtype", None)
        form = state.shape.unpacked, weight.shape[1:], weight.device, dtypes
        return id(type(state)), form, key(block)

    def load(block: Block) -> float:
        capacity = _CPU_ELEMENTS if block.weight.is_cpu else _ACCELERATOR_ELEMENTS
        return math.prod(states[block].shape.matrix) / max(capacity, 1)

    return bins(blocks, kind, load)


class LayerStack:
    """Some blocks that are `alike`, whose gradients are read as one (group, output, input).

    Attributes:
        rank: The rank that solves for all, or None if each rank solves for itself.
        keys: The `id` of each of the members' parameters.
    """

    def __init__(self, states: States, blocks: Sequence[Block], rank: int | None = None) -> None:
        self.rank = rank
        self.blocks, self._members = blocks, [states[block] for block in blocks]
        self._shapes = [state.shape for state in self._members]
        self.shape = replace(self._shapes[0].unpacked, groups=self._shapes[0].groups * len(blocks))
        self._tensors: dict[str, Tensor] = {}
        self._parts: dict[str, tuple[Tensor, ...]] = {}  # The members' views of each tensor.
        self._derived: dict[str, Any] = {}
        self._derived_from: list[dict[str, Any]] = []
        self.find_parameters()

    def find_parameters(self) -> None:
        """Looks up the members' parameters, which may have been replaced."""
        pairs = list(zip(self.blocks, self._shapes, strict=True))
        # Each parameter comes with the member's rows, if it packs several linear maps.
        self._weights = [(id(b.weight), shape.rows(shape.weight_start)) for b, shape in pairs]
        self._biases = [
            (id(b.bias), shape.rows(shape.bias_start)) for b, shape in pairs if shape.bias
        ]
        self.keys = list(dict.fromkeys(key for key, _ in self._weights + self._biases))

    @property
    def wants_gradients(self) -> bool:
        return self._members[0].wants_gradients()

    def fits(self, states: States, rank: int | None) -> bool:
        """Returns whether the stack can be reused, because no shape or owner has changed."""
        shapes = zip(self.blocks, self._shapes, strict=True)
        return rank == self.rank and all(states[block].shape is shape for block, shape in shapes)

    def solver(self) -> BaseState:
        """Returns a state that solves for all members.

        Its tensors last from step to step. The members get views of them, so nothing is held twice,
        and a change in place on either side is seen by the other.
        """
        members = [state.layer_data for state in self._members]
        if len(members) == 1:
            return self._members[0]
        if not are_same(derived := [data.derived for data in members], self._derived_from):
            self._derived, self._derived_from = {}, derived
        for name in filter(members[0].tensors.__contains__, self._members[0].decomposed):
            held, parts = [data.tensors[name] for data in members], self._parts.get(name)
            if parts is None or not are_same(held, parts):
                self._tensors[name] = torch.cat(held)
                self._parts[name] = self.split(self._tensors[name])
                self._derived.pop(name, None)
                for data, part in zip(members, self._parts[name], strict=True):
                    data.tensors[name] = part
        return self._merged(self._tensors, self._derived, {})

    def decomposable(self) -> BaseState:
        """Returns a state with stacked copies of all that the members hold during a refresh."""
        if len(self._members) == 1:
            return self._members[0]
        tensors = _joined([state.layer_data.tensors for state in self._members])
        return self._merged(
            tensors, {}, _joined([state.layer_data.scratch for state in self._members])
        )

    def _merged(
        self, tensors: dict[str, Tensor], derived: dict[str, Any], scratch: dict[str, Any]
    ) -> BaseState:
        data = copy.copy(self._members[0].layer_data)
        data.shape, data.tensors, data.derived, data.scratch = self.shape, tensors, derived, scratch
        return with_data(self._members[0], data)

    def release(self, kept: set[Block]) -> None:
        """Gives a copy to each member that is not `kept` in any stack, so ours can be freed."""
        for name, parts in self._parts.items():
            for block, state, part in zip(self.blocks, self._members, parts, strict=True):
                if block not in kept and state.tensors.get(name) is part:
                    state.tensors[name] = part.clone()

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Splits a stacked tensor into each member's groups."""
        return (tensor,) if len(self.blocks) == 1 else tensor.chunk(len(self.blocks))

    def gather(self, tensors: TensorsById) -> dict[int, Tensor]:
        """Returns the members' full tensors. If they are sharded, every rank must call this."""
        own = {key: tensors[key] for key in self.keys if key in tensors}
        return {key: full_tensor(t) for key, t in own.items()} if any_sharded(own.values()) else own

    def read(self, gathered: TensorsById, symmetric: bool = False) -> Tensor:
        """Returns the stacked matrix, which may be a view. See `Shape.read` for `symmetric`."""
        weight, bias = (joined(parts) if parts else None for parts in self._views(gathered))
        assert weight is not None
        return self.shape.read(weight, bias, working_dtype(weight.dtype), symmetric)

    def write(self, matrix: Tensor, gathered: TensorsById, tensors: TensorsById) -> None:
        """Copies a matrix into the `gathered` tensors, and then into any sharded `tensors`."""
        for result, parts in zip(self.shape.unread(matrix), self._views(gathered), strict=True):
            if result is not None and parts:
                result = result.reshape(len(parts), *parts[0].shape)
                # An accelerator copies a list in one kernel only if the strides agree.
                foreach_copy_(parts, (result if result.is_cpu else result.contiguous()).unbind())
        for key, full in gathered.items():
            if (target := tensors[key]) is not full:
                local(target).copy_(local(split_like(full, target)))

    def _views(self, gathered: TensorsById) -> list[list[Tensor]]:
        """Returns the members' parts of the weights' tensors, and those of the biases'."""
        return [
            [
                gathered[key] if rows is None else gathered[key][rows]
                for key, rows in parameters
                if key in gathered
            ]
            for parameters in (self._weights, self._biases)
        ]


class StackCache:
    """Keeps the last step's stacks, and reuses them while the same layers take part."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._stacks: dict[tuple[Block, ...], LayerStack] = {}
        self._sorted_by: object = None

    def stacks(
        self, ranks: Mapping[Block, int | None], tensors: TensorsById, revision: int
    ) -> list[LayerStack]:
        """Returns the stacks for some blocks, each of which comes with the rank that solves it.

        Args:
            revision: `LayerIndex.revision`, which shows whether any parameter has changed.
        """
        data = [self._states[block].layer_data for block in ranks]
        sorted_by = revision, ranks, list(tensors), [(d.shape, d.positions) for d in data]
        if sorted_by != self._sorted_by:
            self._sort(ranks, tensors)
            self._sorted_by = sorted_by
        return list(self._stacks.values())

    def _sort(self, ranks: Mapping[Block, int | None], tensors: TensorsById) -> None:
        states, old, self._stacks = self._states, self._stacks, {}
        lists = alike(
            states, ranks, lambda b: (states[b].mean_positions, id(b.bias) in tensors, ranks[b])
        )
        for members in map(tuple, lists):
            rank = ranks[members[0]]
            if members in old and old[members].fits(states, rank):
                self._stacks[members] = old.pop(members)
                self._stacks[members].find_parameters()
            else:
                self._stacks[members] = LayerStack(states, members, rank)
        if old:
            kept = {block for members in self._stacks if len(members) > 1 for block in members}
            for stack in old.values():
                stack.release(kept)


def singly(states: States, blocks: Iterable[Block]) -> list[LayerStack]:
    """Returns a stack for each block, for work that must not rearrange the states' tensors."""
    return [LayerStack(states, [block]) for block in blocks]


def rewrite(
    stacks: Iterable[LayerStack],
    tensors: TensorsById,
    function: Callable[[LayerStack, Tensor], Tensor | None],
    symmetric: bool = False,
) -> None:
    """Replaces each stack's matrix in `tensors` by `function` of it, unless that is None."""
    for stack in stacks:
        gathered = stack.gather(tensors)
        if (result := function(stack, stack.read(gathered, symmetric))) is not None:
            stack.write(result, gathered, tensors)


def _joined(dicts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([each[name] for each in dicts]) for name in dicts[0]}


# Solving


class _GradientExchange:
    """Brings the gradients to the ranks that solve for them, and the results back.

    Attributes:
        stacks: Those that this rank solves.
        work: The gradients to solve, by parameter. Only sharded ones are copies.
    """

    def __init__(self, ranks: RankGroup, stacks: list[LayerStack], gradients: TensorsById) -> None:
        self.stacks = [stack for stack in stacks if stack.rank in (None, ranks.rank)]
        self._ranks, self._gradients = ranks, gradients
        self._owner_by_parameter = {
            key: stack.rank
            for stack in stacks
            if stack.rank is not None
            for key in stack.keys
            if key in gradients
        }
        owners = {p: r for p, r in self._owner_by_parameter.items() if is_sharded(gradients[p])}
        self._sharded = [gradients[parameter] for parameter in owners]
        self._route = Route(ranks, self._sharded, list(owners.values()))
        self._fulls = self._route.new_fulls()
        self._route.collect(self._sharded, self._fulls)
        mine = [parameter for parameter, rank in owners.items() if rank == ranks.rank]
        self.work = {**gradients, **dict(zip(mine, self._fulls, strict=True))}

    def hand_back(self) -> None:
        """Sends each result from its solver to the other ranks."""
        self._route.deliver(self._fulls, list(map(local, self._sharded)))
        owned = ((rank, self._gradients[p]) for p, rank in self._owner_by_parameter.items())
        self._ranks.broadcast([(rank, g) for rank, g in owned if not is_sharded(g)])


def precondition(
    ranks: RankGroup,
    stacks: list[LayerStack],
    gradients: TensorsById,
    settings: Settings,
    weight: float = 0,
) -> None:
    """Preconditions the gradients in place, and applies any norm control.

    Args:
        weight: Unless it is 0, the states that learn from gradients observe them first.
    """
    if not stacks:
        return
    with record_function("ekfac.solve"):
        exchange = _GradientExchange(ranks, stacks, gradients)
        if settings.constraint_norm or settings.max_fisher_norm is not None:
            like = stacks[0].blocks[0].like
            _solve_to_norm(
                ranks, exchange, torch.zeros(2, **like), settings.max_fisher_norm, weight
            )
        else:
            with ranks.together():
                rewrite(exchange.stacks, exchange.work, partial(solve, weight=weight))
        exchange.hand_back()


def _solve_to_norm(
    ranks: RankGroup, exchange: _GradientExchange, zeros: Tensor, limit: float | None, weight: float
) -> None:
    """Scales the results to a Fisher norm of 1, or clips them to `limit` if that is given.

    The squared Fisher norm is the inner product of the raw and the preconditioned gradient.
    """
    # The squared norm has a term from the stacks that this rank owns, and one from those that every
    # rank solves.
    own, common = zeros
    gathered = [stack.gather(exchange.work) for stack in exchange.stacks]
    results: list[tuple[LayerStack, Tensor, dict[int, Tensor]]] = []
    with ranks.together([own]):
        for stack, tensors in zip(exchange.stacks, gathered, strict=True):
            if (result := solve(stack, matrix := stack.read(tensors), weight)) is not None:
                total = common if stack.rank is None else own
                total += stack.shape.inner(matrix, result).to(total.device)
                results.append((stack, result, tensors))
    squared = own + common
    scale = squared.rsqrt() if limit is None else (limit * squared.rsqrt()).clamp(max=1)
    scale = scale.where(squared > 0, 1)
    for stack, result, tensors in results:  # Unscaled, they could overflow half precision.
        stack.write(result * scale.to(result.device), tensors, exchange.work)


def observe(
    ranks: RankGroup, stacks: list[LayerStack], gradients: TensorsById, weight: float
) -> None:
    """Shows the gradients to the states that learn from them, and leaves them as they are."""
    exchange = _GradientExchange(
        ranks, [s for s in stacks if weight and s.wants_gradients], gradients
    )
    for stack in exchange.stacks:
        stack.solver().observe_gradient(stack.read(stack.gather(exchange.work)), weight)


def solve(stack: LayerStack, matrix: Tensor, weight: float = 0) -> Tensor | None:
    """Returns a stack's preconditioned matrix, or None if its state leaves the gradient alone."""
    state = stack.solver()
    if weight and state.wants_gradients():
        state.observe_gradient(matrix, weight)
    return state.solve(matrix)
