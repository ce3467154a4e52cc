"""Keeping the list of a net's blocks up to date as the net changes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from itertools import chain
from operator import attrgetter, is_, methodcaller
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac._torch import children_table, managed_by_fsdp2, parameter_table
from ekfac.distributed.shards import refuse_fsdp1, reshard
from ekfac.layers import registry
from ekfac.layers.block import Block
from ekfac.layers.discovery import discover, module_of, unwrap
from ekfac.options import Settings


class LayerIndex:
    """The blocks of a net. Call `follow` before using it, to catch up with any change.

    Args:
        layer_types: Users' types of layer. By default, those that are registered.

    Attributes:
        blocks: The list is changed in place, so others may hold on to it.
        retired: The blocks that the last change removed. They come back if it is undone.
        revision: It grows whenever a module or a parameter is replaced, added or removed, and
            whenever a parameter is frozen, unfrozen, resized, cast or moved.
        parameters: The net's parameters.
        weights: The weight of each block that is trained and has its final shape. Like
            `parameters`, it is as `follow` last found it outside a forward pass.
        lost: The names of layers that a change left without a block, until they are reported.
    """

    _has_lazy: bool
    _forms: list[Any] | None  # Each parameter's `_FORM`, as it was last seen.

    def __init__(
        self, net: nn.Module, settings: Settings, layer_types: registry.Registry | None = None
    ) -> None:
        self.blocks, self.retired, self.revision = list[Block](), list[Block](), 0
        self.net, self.settings, self.lost = unwrap(net), settings, list[str]()
        self._layer_types = dict(registry.REGISTRY if layer_types is None else layer_types)
        refuse_fsdp1(self.net.parameters())
        reshard(self.net.modules())
        self.rediscover(strict=True)
        self._structure = self._read_structure()
        self._follow_parameters()

    def in_use(self) -> list[Block]:
        """Returns the blocks that a step preconditions. `follow` must have been called."""
        return [block for block in self.weights if not block.hook_fault]

    def select(self, tensors: Mapping[int, Tensor]) -> dict[Block, Tensor]:
        """Takes tensors by their parameter's `id`, and returns that of each used block's weight."""
        keys = zip(self.weights, map(id, self.weights.values()), strict=True)
        return {b: tensors[key] for b, key in keys if key in tensors and not b.hook_fault}

    @property
    def device(self) -> torch.device:
        """The device of the last block in use, which is usually where the loss is."""
        found = (block.device for block in reversed(self.blocks) if not block.skip_reason)
        return next(found, torch.device("cpu"))

    def _take(self, found: Iterable[Block]) -> None:
        """Replaces the blocks, and keeps the old object for each one that is unchanged.

        States are keyed by those objects. So a change that is undone again, as that of
        `functional_call` is, loses no statistics.
        """
        before = list(self.blocks)
        known = {_identity(block): block for block in self.retired + before}
        self.blocks.clear()
        for new in found:
            self.blocks.append(known.get(_identity(new), new))
            self.blocks[-1].name = new.name
        present = set(self.blocks)
        self.retired = [block for block in before if block not in present]

    def require_blocks(self) -> None:
        """Raises if the net has no block."""
        if not self.blocks:
            raise ValueError(
                "net has no supported layer. It needs a Linear, convolution or attention layer "
                "that skip= and only= leave, or a layer that include= names"
            )

    def follow(self, in_forward: bool = False) -> bool:
        """Catches up with the net, and returns whether the blocks have changed.

        It is cheap if nothing has. `in_forward` says that a forward pass is running.
        """
        if in_forward and self._is_sharded:  # FSDP2 exposes gathered copies then.
            return False
        if in_forward:
            return self._follow_modules(in_forward)
        reshard(self._modules)
        has_changed = self._follow_modules(in_forward)
        self._follow_parameters()
        return has_changed

    def _follow_parameters(self) -> None:
        """Notices parameters that were frozen, unfrozen, resized, cast or moved."""
        # Reading a lazy parameter's shape is an error.
        forms = None if self._has_lazy else list(map(_FORM, self.parameters))
        if forms is not None and forms == self._forms:
            return
        self.revision, self._forms = self.revision + 1, forms
        self._has_lazy = any(map(is_lazy, self.parameters))
        trained = (block for block in self.blocks if not block.weight_fault)
        self.weights = {block: block.weight for block in trained if not is_lazy(block.weight)}

    def _follow_modules(self, in_forward: bool) -> bool:
        """Notices modules and parameters that were replaced, and finds the blocks again."""
        if are_same(self._identities(), self._contents):
            return False
        if not in_forward:
            reshard(self.net.modules())
        before, self._structure = self._structure, self._read_structure()
        if self._structure == before:  # Only parameter objects changed, and layers look those up.
            return False
        self.rediscover(strict=False)
        return True

    def _identities(self) -> list[Any]:
        """Lists the objects that make up the net, for a cheap comparison at every step."""
        modules = self._modules
        return contents([*map(children_table, modules), *map(parameter_table, modules)])

    def _read_structure(self) -> list[Any]:
        """Re-reads the net, and returns a description of its modules, parameter names and ties."""
        # A scripted module cannot change.
        self._modules = [m for m in self.net.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._contents = self._identities()
        self._is_sharded = any(map(managed_by_fsdp2, self._modules))
        self.parameters = list(self.net.parameters())
        self._has_lazy = any(map(is_lazy, self.parameters))
        self._forms = None
        first: dict[int, int] = {}
        return [
            (name, module, [(key, first.setdefault(id(p), len(first))) for key, p in parameters])
            for name, module in self.net.named_modules()
            for parameters in [[i for i in parameter_table(module).items() if i[1] is not None]]
        ]

    def rediscover(self, strict: bool) -> None:
        """Finds the blocks again, and adds the layers that no longer have one to `lost`."""
        served = [
            (b.name, b.layers[0].key) for b in self.blocks if not b.skip_reason or b.weight is None
        ]
        blocks, self._reasons = discover(self.net, self.settings, self._layer_types, strict)
        self._take(blocks)
        keys = {layer.key for block in blocks for layer in block.layers + block.lookups}
        names = {block.name for block in blocks}
        gone = [name for name, key in served if key not in keys]
        self.lost = [name for name in self.lost + gone if name not in names]

    def skipped(self) -> dict[str, str]:
        """Returns the reason for each trainable parameter that is not preconditioned, by name."""
        covered = {id(p) for b in self.blocks if not b.skip_reason for p in (b.weight, b.bias)}
        by_parameter = {
            id(parameter): block.skip_reason
            or self._reasons.get(layer.module, "the bias is not shared just as the weight is")
            for block in self.blocks
            for layer in block.layers
            for parameter in (layer.weight, layer.bias)
        }
        skipped, modules = {}, dict(self.net.named_modules())
        for name, parameter in self.net.named_parameters():
            if parameter.requires_grad and id(parameter) not in covered:
                module = module_of(name, modules)
                other = (
                    f"it is not the weight or bias of a supported layer ({type(module).__name__})"
                )
                skipped[name] = by_parameter.get(id(parameter)) or self._reasons.get(module, other)
        return skipped


# These run at every step, so they leave the looping to C.
_VALUES = methodcaller("values")
_FORM = attrgetter("requires_grad", "shape", "dtype", "device", "__class__")


def contents(tables: Sequence[Any]) -> list[Any]:
    """Returns the keys and the values of some dicts, as one list."""
    return [*chain.from_iterable(tables), *chain.from_iterable(map(_VALUES, tables))]


def are_same(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Returns whether two lists hold the very same objects."""
    return len(first) == len(second) and all(map(is_, first, second))


def _identity(block: Block) -> Hashable:
    """Returns a key that is equal for blocks with the same layers."""
    layers = ((layer.module, layer.description) for layer in block.layers + block.lookups)
    return tuple(layers), block.owns_bias
