"""Saving and loading a preconditioner's state, as plain data and inside a pickle.

The state, in format 1, has these keys:

| Key | Content |
|---|---|
| `version`, `kind` | 1, and `Estimator.kind` |
| `steps`, `seed` | The count of steps, and the seed of the next sampled targets |
| `options` | The options that may be scheduled |
| `layers` | For each block's name, what `StateData.save` returns |

A pickle names only public classes, so that all others are free to change.
"""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import torch

from ekfac.layers.block import Block
from ekfac.layers.discovery import is_built
from ekfac.layers.registry import registrations_behind
from ekfac.layers.shape import Shape
from ekfac.options import number
from ekfac.precondition.estimator import Estimator
from ekfac.precondition.states.base import StateData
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
# The ranges below apply only to our own states. A user's may use any name for anything.
_OUR_KINDS = ("KFACState", "EKFACState", "AutoState")
_OUR_TENSORS = {
    **dict.fromkeys(("input", "output", "input_inverse", "output_inverse"), factor),
    **dict.fromkeys(("table", "inverse", "input_values", "output_values"), squares),
    **dict.fromkeys(("input_basis", "output_basis"), basis),
}


def save(estimator: Estimator) -> dict[str, Any]:
    """Returns a copy of the state on the CPU. If it is sharded, every rank must call this."""
    states = estimator.gathered_states()
    layers = {b.name: _save_layer(estimator, b, state.layer_data) for b, state in states.items()}
    return {
        **{"version": 1, "kind": estimator.kind, "steps": estimator.steps},
        "seed": estimator.collector.sampler.seed,
        "options": {name: getattr(estimator.settings, name) for name in _SCHEDULED},
        "layers": layers,
    }


def _save_layer(estimator: Estimator, block: Block, data: StateData) -> dict[str, Any]:
    entry = data.save()
    entry["tensors"] = copied_to_cpu(data.tensors)
    if not data.ready and block.shape is not None and not block.skip_reason:
        # torch.distributed.checkpoint restores only what a fresh object's state already has.
        layout = estimator.layout(block, block.shape)
        zeros = partial(torch.zeros, dtype=block.like["dtype"], device="cpu")
        entry["tensors"] = {name: zeros(sizes) for name, sizes in layout.items()}
    entry["overdue"] |= bool(block.hook_fault and block.skip_reason)
    return entry


def checked(estimator: Estimator, saved: Any) -> dict[str, Any]:
    """Validates a state and returns a copy for `load`, which then cannot fail halfway."""
    estimator.collector.follow()
    saved = read_versioned(saved, estimator.kind, _HEADER)
    blocks = {block.name: block for block in estimator.index.blocks}
    if differing := sorted(blocks.keys() ^ saved["layers"].keys()):
        side = "model" if differing[0] in blocks else "state"
        raise ValueError(
            f"the layers do not match, in {', '.join(map(repr, differing))}: {differing[0]!r} is "
            f"only in the {side}. Use the model, skip= and include= that the state was saved with"
        )
    options = {name: saved["options"][name] for name in _SCHEDULED}
    settings = read(options, lambda _, options: estimator.settings.changed(**options))
    schema = {name: partial(_checked_layer, estimator, block) for name, block in blocks.items()}
    return read(saved, {"layers": schema}) | {"options": settings}


def _checked_layer(estimator: Estimator, block: Block, where: str, entry: Any) -> Any:
    """Validates one layer's entry, and copies its tensors to the layer's device."""
    entry = read(entry, _LAYER, where)
    if entry["shape"] is not None or entry["ready"]:
        shape = Shape.load(f"{where}['shape']", entry["shape"])
        _require_fit(block, shape, entry["ready"])
    if not entry["ready"]:
        return entry | {"shape": None}
    ranges = _OUR_TENSORS if estimator.kind.partition("(")[0] in _OUR_KINDS else {}
    layout = {
        name: both(tensor(sizes), ranges.get(name, anything))
        for name, sizes in estimator.layout(block, shape).items()
    }
    entry = read(entry, {"positions": positive, "tensors": layout}, where)
    how = block.like | {"copy": True, "memory_format": torch.contiguous_format}
    return entry | {"tensors": {name: entry["tensors"][name].detach().to(**how) for name in layout}}


def _require_fit(block: Block, saved: Shape, ready: bool) -> None:
    """Raises unless a saved shape is the block's."""
    if (shape := block.shape) is None:
        return
    for name, value in shape.save().items():
        # Whether the bias is trained matters only if the state has statistics and the layer is in
        # use.
        if name in ("bias", "diagonal_input") and (block.skip_reason or not ready):
            continue
        if getattr(saved, name) != value:
            raise ValueError(
                f"the state of layer {block.name!r} does not fit: {name} is "
                f"{getattr(saved, name)} in the state and {value} here. Use the model and "
                "options that it was saved with"
            )


def load(estimator: Estimator, checked: Mapping[str, Any]) -> None:
    """Loads what `checked` returned."""
    estimator.collector.sampler.resume(checked["seed"])
    estimator.configure(checked["options"])
    estimator.restart(checked["steps"], checked["layers"])


def pack(estimator: Estimator, state: dict[str, Any]) -> dict[str, Any]:
    """Returns what a pickle needs: the estimator's arguments, and its saved `state`."""
    blocks = estimator.index.blocks
    return {
        "net": estimator.index.net,
        "options": dict(vars(estimator.settings)),
        "layer_types": registrations_behind(layer for block in blocks for layer in block.layers),
        "state": state,
        "closed": estimator.collector.closed,
        "layers": {block.name: {"refusal": block.hook_fault} for block in blocks},
    }


def unpack(packed: Mapping[str, Any], build: Callable[[], Estimator]) -> Callable[[], Estimator]:
    """Returns a function that gives the restored estimator. `build` makes a blank one.

    The copy works on its own copy of the net. If the preconditioner was an attribute of that net,
    the net is still being unpickled. The estimator is then built on first use, and has no hooks.
    """
    is_part = not is_built(packed["net"])

    @cache
    def restored() -> Estimator:
        estimator = resumed(build(), packed)
        if is_part:
            estimator.collector.close()
        return estimator

    if not is_part:
        restored()
    return restored


def resumed(estimator: Estimator, packed: Mapping[str, Any]) -> Estimator:
    """Loads a pickle's state. It refuses nothing: the layers that still fit carry on."""
    for block in estimator.index.blocks:
        block.hook_fault = packed["layers"].get(block.name, {}).get("refusal")
    estimator.restart(packed["state"]["steps"], packed["state"]["layers"])
    if packed["closed"]:
        estimator.collector.close()
    return estimator
