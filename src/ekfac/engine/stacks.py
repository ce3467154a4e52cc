"""Layers of one shape as one layer with more groups, so that one set of kernels serves them all."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed import is_sharded, local, split_like, whole
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype
from ekfac.states.base import BaseState

States = Mapping[Block, BaseState]
Tensors = Mapping[Tensor, Tensor]  # by parameter, each in its parameter's shape

# The most weights in a stack. A CPU gains nothing from more, and an accelerator's temporaries
# have to fit.
_CPU_ELEMENTS, _ACCELERATOR_ELEMENTS = 2**21, 2**26


def alike(
    states: States, blocks: Iterable[Block], key: Callable[[Block], Hashable]
) -> list[list[Block]]:
    """Sorts blocks into lists that may be stacked, and that agree in `key`."""
    lists: list[list[Block]] = []
    filling: dict[tuple[Any, ...], list[Block]] = {}
    for block in blocks:
        state, weight = states[block], block.weight
        shape = state.shape
        if not state.stackable or shape.sua:  # whose groups come after the taps
            lists.append([block])
            continue
        form = shape.unpacked, weight.shape[1:], weight.device, weight.dtype
        kind = type(state), form, key(block)
        room = _CPU_ELEMENTS if weight.is_cpu else _ACCELERATOR_ELEMENTS
        found = filling.get(kind)
        if found is None or (len(found) + 1) * math.prod(shape.matrix) > room:
            found = filling[kind] = []
            lists.append(found)
        found.append(block)
    return lists


class Stack:
    """Some blocks that are `alike`. Their gradients are read as one (group, output, input)."""

    def __init__(self, states: States, blocks: Sequence[Block]) -> None:
        self.blocks, self._members = blocks, [states[block] for block in blocks]
        self._shapes = [state.shape for state in self._members]
        self.shape = replace(self._shapes[0].unpacked, groups=self._shapes[0].groups * len(blocks))
        self._tensors: dict[str, Tensor] = {}
        self._parts: dict[str, tuple[Tensor, ...]] = {}  # what the members hold of each
        self._derived: dict[str, Any] = {}
        self._derived_from: list[dict[str, Any] | None] = [None] * len(blocks)

    @property
    def wants_gradients(self) -> bool:
        return self._members[0].wants_gradients()

    def fits(self, states: States) -> bool:
        shapes = zip(self.blocks, self._shapes, strict=True)
        return all(states[block].shape is shape for block, shape in shapes)

    def solver(self) -> BaseState:
        """A state that solves for all members.

        Its tensors last from step to step. The members are given views of them, so nothing is
        held twice, and what either changes in place the other sees.
        """
        lives = [state.life for state in self._members]
        if len(lives) == 1:
            return self._members[0]
        if any(
            life.derived is not old for life, old in zip(lives, self._derived_from, strict=True)
        ):
            self._derived, self._derived_from = {}, [life.derived for life in lives]
        for name in filter(lives[0].tensors.__contains__, self._members[0].decomposed):
            held, parts = [life.tensors[name] for life in lives], self._parts.get(name)
            if parts is None or any(a is not b for a, b in zip(held, parts, strict=True)):
                self._tensors[name] = torch.cat(held)
                self._parts[name] = self.split(self._tensors[name])
                self._derived.pop(name, None)
                for life, part in zip(lives, self._parts[name], strict=True):
                    life.take_tensors({name: part})
        return self._merged(self._tensors, self._derived, {})

    def decomposable(self) -> BaseState:
        """A state with copies of all that the members hold during a refresh."""
        if len(self._members) == 1:
            return self._members[0]
        tensors = _joined([state.life.tensors for state in self._members])
        return self._merged(tensors, {}, _joined([state.life.scratch for state in self._members]))

    def _merged(
        self, tensors: dict[str, Tensor], derived: dict[str, Any], scratch: dict[str, Any]
    ) -> BaseState:
        state = type(self._members[0])()
        state.life.stand_for(self._members[0].life, self.shape, tensors, derived, scratch)
        return state

    def release(self, kept: set[Block]) -> None:
        """Gives members that no stack has `kept` their own copies, so that ours can be freed."""
        for name, parts in self._parts.items():
            for block, state, part in zip(self.blocks, self._members, parts, strict=True):
                if block not in kept and state.tensors.get(name) is part:
                    state.life.take_tensors({name: part.clone()})

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Each member's groups."""
        return (tensor,) if len(self.blocks) == 1 else tensor.chunk(len(self.blocks))

    def gather(self, tensors: Tensors) -> dict[Tensor, Tensor]:
        """The members' tensors, whole. If they are sharded, every rank must ask."""
        parameters = dict.fromkeys(p for block in self.blocks for p in (block.weight, block.bias))
        return {p: whole(tensors[p]) for p in parameters if p in tensors}

    def read(self, gathered: Tensors, symmetric: bool = False) -> Tensor:
        """The matrix, which may be a view. `symmetric` is that of `Shape.read`."""
        weight, bias = (_cat(parts) if parts else None for parts in self._views(gathered))
        assert weight is not None
        return self.shape.read(weight, bias, working_dtype(weight.dtype), symmetric)

    def unread(self, matrix: Tensor, like: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        """A matrix as the members' weights and then their biases, shaped as in `like`."""
        found: list[Tensor] = []
        for tensor, parts in zip(self.shape.unread(matrix), like, strict=False):
            if tensor is not None and parts:
                tensor = tensor.reshape(len(parts), *parts[0].shape)
                # An accelerator copies a list in one kernel only if the strides agree.
                found += (tensor if tensor.is_cpu else tensor.contiguous()).unbind()
        return found

    def write(self, matrix: Tensor, gathered: Tensors, tensors: Tensors) -> None:
        """Copies a matrix into `tensors`, by way of what was `gathered` from them."""
        weights, biases = self._views(gathered)
        torch._foreach_copy_(weights + biases, self.unread(matrix, (weights, biases)))
        for parameter, full in gathered.items():
            if is_sharded(target := tensors[parameter]):
                local(target).copy_(local(split_like(full, target)))

    def _views(self, gathered: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        weights, biases = [], []
        for block, shape in zip(self.blocks, self._shapes, strict=True):
            weights.append(shape.part(gathered[block.weight], shape.weight_start))
            if shape.bias and (bias := gathered.get(block.bias)) is not None:
                biases.append(shape.part(bias, shape.bias_start))
        return weights, biases


class Plan:
    """The stacks of the last step, which serve again while the same layers take part."""

    def __init__(self, states: States) -> None:
        self._states = states
        self._stacks: dict[tuple[Block, ...], Stack] = {}

    def stacks(self, blocks: Sequence[Block], key: Callable[[Block], Hashable]) -> list[Stack]:
        old, self._stacks = self._stacks, {}
        for members in map(tuple, alike(self._states, blocks, key)):
            reusable = members in old and old[members].fits(self._states)
            self._stacks[members] = old.pop(members) if reusable else Stack(self._states, members)
        if old:
            kept = {block for members in self._stacks if len(members) > 1 for block in members}
            for stack in old.values():
                stack.release(kept)
        return list(self._stacks.values())

    def for_solving(
        self, blocks: Sequence[Block], tensors: Tensors, solver: Callable[[Block], Hashable]
    ) -> list[Stack]:
        return self.stacks(
            blocks, lambda b: (self._states[b].mean_positions, b.bias in tensors, solver(b))
        )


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


def _cat(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)


def _joined(dicts: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.cat([each[name] for each in dicts]) for name in dicts[0]}
