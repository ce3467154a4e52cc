"""A net's blocks and their states, kept in line with a net that changes."""

import operator
from collections.abc import Hashable
from itertools import chain
from typing import Any

from torch import nn

from ekfac.engine.method import Method
from ekfac.layers.block import Block
from ekfac.layers.discovery import discover
from ekfac.layers.registry import Registry
from ekfac.options import Settings
from ekfac.states.base import BaseState


class Roster:
    """Its collections are changed in place, so others may hold on to them.

    Attributes:
        reasons: Why each module that gave no block was passed over.
        by_key: The states, as users find them.
        revision: Grows whenever a module or a parameter is replaced, added or removed.
        lost: The names of layers that a change left without a block, until they are reported.
    """

    def __init__(
        self, net: nn.Module, settings: Settings, method: Method, layer_types: Registry
    ) -> None:
        self._net, self._settings, self._method = net, settings, method
        self._layer_types = dict(layer_types)
        self.blocks: list[Block] = []
        self.states: dict[Block, BaseState] = {}
        self.by_key: dict[Any, BaseState] = {}
        self.reasons: dict[nn.Module, str] = {}
        self.lost: list[str] = []
        self.revision = 0
        self._earlier: dict[Hashable, tuple[Block, BaseState]] = {}
        self._discover(strict=True)
        self._modules = list(net.modules())
        self._contents, self._structure = self._look(), self._describe()

    def follow(self) -> bool:
        """Returns whether the blocks have changed. It is quick if the net has not."""
        contents = self._look()
        if len(contents) == len(self._contents) and all(
            map(operator.is_, contents, self._contents)
        ):
            return False
        self._modules = list(self._net.modules())
        self._contents, before, self._structure = self._look(), self._structure, self._describe()
        self.revision += 1
        if self._structure == before:  # parameters were swapped, and layers look those up
            return False
        self._discover(strict=False)
        return True

    def _look(self) -> list[Any]:
        tables = (table for m in self._modules for table in (m._modules, m._parameters))
        return [item for table in tables for item in chain(table, table.values())]

    def _describe(self) -> list[Any]:
        """Equal as long as the same modules hold parameters of the same names, tied alike."""
        first: dict[int, int] = {}
        return [
            (name, module, [(key, first.setdefault(id(p), len(first))) for key, p in parameters])
            for name, module in self._net.named_modules()
            for parameters in [[item for item in module._parameters.items() if item[1] is not None]]
        ]

    def _discover(self, strict: bool) -> None:
        found, reasons = discover(self._net, self._settings, self._layer_types, strict)
        present = {_identity(block): (block, state) for block, state in self.states.items()}
        # A change that is undone, as `functional_call` or a trial of pruning is, loses nothing.
        known, states = self._earlier | present, {}
        for new in found:
            block, state = known.get(_identity(new)) or (new, self._method.new_state(new))
            block.name, states[block] = new.name, state
        by_key = {x.key: state for b, state in states.items() for x in b.layers + b.lookups}
        names = {block.name for block in states}
        gone = (b.name for b in self.blocks if not b.objection or b.weight is None)
        kept = {b.name for b in self.blocks if b.layers[0].key in by_key} | names
        self.lost = [name for name in (*self.lost, *gone) if name not in kept]
        self._earlier = {key: pair for key, pair in present.items() if pair[0] not in states}
        self.blocks[:] = states
        _replace(self.states, states)
        _replace(self.by_key, by_key)
        _replace(self.reasons, reasons)


def _replace(held: dict[Any, Any], new: dict[Any, Any]) -> None:
    held.clear()
    held.update(new)


def _identity(block: Block) -> Hashable:
    layers = ((layer.module, layer.description) for layer in block.layers + block.lookups)
    return tuple(layers), block.owns_bias
