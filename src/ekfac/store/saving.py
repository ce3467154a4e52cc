"""A store as plain data, and inside a pickle. docs/checkpoints.md describes the format.

A pickle names no class of ours that is not public, so the rest is free to change.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any, TypeVar

import torch

from ekfac.layers.block import Block
from ekfac.layers.discovery import is_built
from ekfac.layers.registry import registrations_behind
from ekfac.layers.shape import Shape
from ekfac.options import number
from ekfac.saved import (
    Droppable,
    anything,
    basis,
    both,
    copied_to_cpu,
    count,
    each,
    factor,
    flag,
    optional,
    positive,
    read,
    read_versioned,
    squares,
    tensor,
)
from ekfac.store.layer_data import LayerData
from ekfac.store.layer_store import LayerStore

Store = TypeVar("Store", bound=LayerStore[Any])

_SCHEDULED = ("eps", "update_freq", "alpha", "max_fisher_norm")
_HEADER = {
    "steps": count,
    "seed": count,
    "options": dict.fromkeys(_SCHEDULED, anything),
    "layers": Droppable(each(anything)),
}
_LAYER = {
    **{"shape": anything, "tensors": Droppable(each(tensor())), "positions": optional(number)},
    **dict.fromkeys(("ready", "sound", "overdue"), flag),
}
_OUR_KINDS = ("KFACState", "EKFACState", "AutoState")  # a user's may hold anything, by any name
_OUR_TENSORS = {
    **dict.fromkeys(("input", "output", "input_inverse", "output_inverse"), factor),
    **dict.fromkeys(("table", "inverse", "input_values", "output_values"), squares),
    **dict.fromkeys(("input_basis", "output_basis"), basis),
}


def header(store: LayerStore[Any]) -> dict[str, Any]:
    return {
        "version": store.version,
        "kind": store.kind,
        "steps": store.steps,
        "seed": store.collector.sampler.seed,
        "options": {name: getattr(store.settings, name) for name in _SCHEDULED},
    }


def save(store: LayerStore[Any]) -> dict[str, Any]:
    layers = {b.name: _save_layer(store, b, data) for b, data in store.gathered_view().items()}
    return header(store) | {"layers": layers}


def _save_layer(store: LayerStore[Any], block: Block, data: LayerData) -> dict[str, Any]:
    entry = data.save()
    entry["tensors"] = copied_to_cpu(data.tensors)
    if not data.ready and block.shape is not None and not block.skip_reason:
        # torch.distributed.checkpoint restores only what a fresh object's state already has.
        layout = store.layout(block, block.shape)
        zeros = partial(torch.zeros, dtype=block.like["dtype"], device="cpu")
        entry["tensors"] = {name: zeros(sizes) for name, sizes in layout.items()}
    entry["overdue"] |= bool(block.hook_fault and block.skip_reason)
    return entry


def checked(store: LayerStore[Any], saved: Any) -> dict[str, Any]:
    """A copy for `load`, which cannot fail then."""
    store.collector.follow()
    saved = read_versioned(saved, store.kind, _HEADER, store.version)
    blocks = {block.name: block for block in store.index.blocks}
    if differing := sorted(blocks.keys() ^ saved["layers"].keys()):
        side = "model" if differing[0] in blocks else "state"
        raise ValueError(
            f"the layers do not match, in {', '.join(map(repr, differing))}: {differing[0]!r} is "
            f"only in the {side}. Use the model, skip= and include= that the state was saved with"
        )
    options = {name: saved["options"][name] for name in _SCHEDULED}
    settings = read(options, lambda _, options: store.settings.changed(**options))
    schema = {name: partial(_checked_layer, store, block) for name, block in blocks.items()}
    return read(saved, {"layers": schema}) | {"options": settings}


def _checked_layer(store: LayerStore[Any], block: Block, where: str, entry: Any) -> Any:
    entry = read(entry, _LAYER, where)
    if entry["shape"] is not None or entry["ready"]:
        shape = Shape.load(f"{where}['shape']", entry["shape"])
        _require_fit(block, shape, entry["ready"])
    if not entry["ready"]:
        return entry | {"shape": None}
    ranges = _OUR_TENSORS if store.kind.partition("(")[0] in _OUR_KINDS else {}
    layout = {
        name: both(tensor(sizes), ranges.get(name, anything))
        for name, sizes in store.layout(block, shape).items()
    }
    entry = read(entry, {"positions": positive, "tensors": layout}, where)
    how = block.like | {"copy": True, "memory_format": torch.contiguous_format}
    return entry | {"tensors": {name: entry["tensors"][name].detach().to(**how) for name in layout}}


def _require_fit(block: Block, saved: Shape, ready: bool) -> None:
    if (shape := block.shape) is None:
        return
    for name, value in shape.save().items():
        # Which biases are trained matters only once both sides are at work.
        if name in ("bias", "diagonal_input") and (block.skip_reason or not ready):
            continue
        if getattr(saved, name) != value:
            raise ValueError(
                f"the state of layer {block.name!r} does not fit: {name} is "
                f"{getattr(saved, name)} in the state and {value} here. Use the model and "
                "options that it was saved with"
            )


def load(store: LayerStore[Any], checked: Mapping[str, Any]) -> None:
    store.collector.sampler.resume(checked["seed"])
    store.configure(checked["options"])
    store.restart(checked["steps"], checked["layers"])


def pack(store: LayerStore[Any], state: dict[str, Any]) -> dict[str, Any]:
    """For a pickle: the store's arguments, and the `state` that was saved of it."""
    blocks = store.index.blocks
    return {
        "net": store.index.net,
        "options": dict(vars(store.settings)),
        "layer_types": registrations_behind(layer for block in blocks for layer in block.layers),
        "state": state,
        "closed": store.collector.closed,
        "layers": {block.name: {"refusal": block.hook_fault} for block in blocks},
    }


def unpack(packed: Mapping[str, Any], build: Callable[[], Store]) -> Callable[[], Store]:
    """A function that gives the store. `build` makes a new one from the packed arguments.

    A copy works on its own copy of the net. If it is a part of that net, which is then still being
    unpickled, it is built when first asked for, and has no hooks.
    """
    is_part = not is_built(packed["net"])

    @cache
    def restored() -> Store:
        store = resumed(build(), packed)
        if is_part:
            store.collector.close()
        return store

    if not is_part:
        restored()
    return restored


def resumed(store: Store, packed: Mapping[str, Any]) -> Store:
    """Nothing is refused: if the net had changed, the layers that still fit carry on."""
    for block in store.index.blocks:
        block.hook_fault = packed["layers"].get(block.name, {}).get("refusal")
    store.restart(packed["state"]["steps"], packed["state"]["layers"])
    if packed["closed"]:
        store.collector.close()
    return store
