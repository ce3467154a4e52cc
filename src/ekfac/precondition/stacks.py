"""Layers of one shape as one layer with more groups, so that one set of kernels serves them all."""

import copy
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import foreach_copy_
from ekfac.distributed.shards import any_sharded, full_tensor, local, split_like
from ekfac.layers.block import Block
from ekfac.layers.index import are_same
from ekfac.linalg.batching import bins, joined
from ekfac.linalg.precision import working_dtype
from ekfac.precondition.states.base import BaseState, with_data

States = Mapping[Block, BaseState]
# Each tensor has its parameter's shape. The key is the parameter's `id`, since hashing a tensor
# takes a Python call.
Tensors = Mapping[int, Tensor]

# The most weights in a stack. A CPU gains nothing from more, and an accelerator's temporaries
# have to fit.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**26


def alike(
    states: States, blocks: Iterable[Block], key: Callable[[Block], Hashable]
) -> list[list[Block]]:
    """Sorts blocks into lists that may be stacked, and that agree in `key`."""

    def kind(block: Block) -> Hashable:
        state, weight = states[block], block.weight
        if not state.stackable or state.shape.sua:  # whose groups come after the taps
            return block
        # On CUDA, `_foreach_copy_` has written wrong values into a list of mixed precisions.
        dtypes = weight.dtype, getattr(block.bias, "dtype", None)
        form = state.shape.unpacked, weight.shape[1:], weight.device, dtypes
        return id(type(state)), form, key(block)

    def load(block: Block) -> float:
        room = _CPU_ELEMENTS if block.weight.is_cpu else _ACCELERATOR_ELEMENTS
        return math.prod(states[block].shape.matrix) / max(room, 1)

    return bins(blocks, kind, load)


class Stack:
    """Some blocks that are `alike`. Their gradients are read as one (group, output, input).

    Attributes:
        rank: The one that solves for all, or None if each solves for itself.
        keys: The `id` of each of the members' parameters.
    """

    def __init__(self, states: States, blocks: Sequence[Block], rank: int | None = None) -> None:
        self.rank = rank
        self.blocks, self._members = blocks, [states[block] for block in blocks]
        self._shapes = [state.shape for state in self._members]
        self.shape = replace(self._shapes[0].unpacked, groups=self._shapes[0].groups * len(blocks))
        self._tensors: dict[str, Tensor] = {}
        self._parts: dict[str, tuple[Tensor, ...]] = {}  # what the members hold of each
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
        shapes = zip(self.blocks, self._shapes, strict=True)
        return rank == self.rank and all(states[block].shape is shape for block, shape in shapes)

    def solver(self) -> BaseState:
        """A state that solves for all members.

        Its tensors last from step to step. The members are given views of them, so nothing is
        held twice, and what either changes in place the other sees.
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
        """A state with copies of all that the members hold during a refresh."""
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
        """Gives members that no stack has `kept` their own copies, so that ours can be freed."""
        for name, parts in self._parts.items():
            for block, state, part in zip(self.blocks, self._members, parts, strict=True):
                if block not in kept and state.tensors.get(name) is part:
                    state.tensors[name] = part.clone()

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Each member's groups."""
        return (tensor,) if len(self.blocks) == 1 else tensor.chunk(len(self.blocks))

    def gather(self, tensors: Tensors) -> dict[int, Tensor]:
        """The members' full tensors. If they are sharded, every rank must ask."""
        own = {key: tensors[key] for key in self.keys if key in tensors}
        return {key: full_tensor(t) for key, t in own.items()} if any_sharded(own.values()) else own

    def read(self, gathered: Tensors, symmetric: bool = False) -> Tensor:
        """The matrix, which may be a view. `symmetric` is that of `Shape.read`."""
        weight, bias = (joined(parts) if parts else None for parts in self._views(gathered))
        assert weight is not None
        return self.shape.read(weight, bias, working_dtype(weight.dtype), symmetric)

    def write(self, matrix: Tensor, gathered: Tensors, tensors: Tensors) -> None:
        """Copies a matrix into `tensors`, by way of what was `gathered` from them."""
        for result, parts in zip(self.shape.unread(matrix), self._views(gathered), strict=True):
            if result is not None and parts:
                result = result.reshape(len(parts), *parts[0].shape)
                # An accelerator copies a list in one kernel only if the strides agree.
                foreach_copy_(parts, (result if result.is_cpu else result.contiguous()).unbind())
        for key, full in gathered.items():
            if (target := tensors[key]) is not full:
                local(target).copy_(local(split_like(full, target)))

    def _views(self, gathered: Tensors) -> list[list[Tensor]]:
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
    """The stacks of the last step, which serve again while the same layers take part."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._stacks: dict[tuple[Block, ...], Stack] = {}
        self._sorted_by: object = None

    def stacks(
        self, ranks: Mapping[Block, int | None], tensors: Tensors, revision: int
    ) -> list[Stack]:
        """Returns the stacks of some blocks, which come with the rank that solves for each.

        Args:
            revision: That of the `LayerIndex`, which tells whether any parameter has changed.
        """
        data = [self._states[block].layer_data for block in ranks]
        sorted_by = revision, ranks, list(tensors), [(d.shape, d.positions) for d in data]
        if sorted_by != self._sorted_by:
            self._sort(ranks, tensors)
            self._sorted_by = sorted_by
        return list(self._stacks.values())

    def _sort(self, ranks: Mapping[Block, int | None], tensors: Tensors) -> None:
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
                self._stacks[members] = Stack(states, members, rank)
        if old:
            kept = {block for members in self._stacks if len(members) > 1 for block in members}
            for stack in old.values():
                stack.release(kept)


def singly(states: States, blocks: Iterable[Block]) -> list[Stack]:
    """For work that must leave the states' tensors as they are."""
    return [Stack(states, [block]) for block in blocks]


def rewrite(
    stacks: Iterable[Stack],
    tensors: Tensors,
    function: Callable[[Stack, Tensor], Tensor | None],
    symmetric: bool = False,
) -> None:
    """Replaces each stack's matrix in `tensors` by `function` of it, unless that is None."""
    for stack in stacks:
        gathered = stack.gather(tensors)
        if (result := function(stack, stack.read(gathered, symmetric))) is not None:
            stack.write(result, gathered, tensors)


def _joined(dicts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([each[name] for each in dicts]) for name in dicts[0]}
