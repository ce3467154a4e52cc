"""An estimator's state as plain data. docs/checkpoints.md describes the format."""

import copy
from dataclasses import replace
from typing import Any

import torch

from ekfac.engine.estimator import Estimator
from ekfac.engine.saved import read_shape, require, require_header, require_tensor
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.options import integer, number
from ekfac.states.base import BaseState
from ekfac.states.life_cycle import LifeCycle

SCHEDULED = ("eps", "update_freq", "alpha", "max_fisher_norm")
NO_STATISTICS = LifeCycle().save() | {"overdue": True}  # a layer's entry before its first step


def save(estimator: Estimator) -> dict[str, Any]:
    schedule = estimator.schedule
    return {
        "version": estimator.method.version,
        "kind": estimator.method.kind,
        "steps": schedule.steps,
        "seed": estimator.sampler.seed,
        "options": {name: getattr(estimator.settings, name) for name in SCHEDULED},
        "layers": {
            block.name: _save_layer(block, state, schedule.is_overdue(block))
            for block, state in estimator.whole_view().items()
        },
    }


def _save_layer(block: Block, state: BaseState, overdue: bool) -> dict[str, Any]:
    entry = state.life.save()
    tensors = {name: tensor.clone() for name, tensor in entry["tensors"].items()}
    if not entry["ready"] and block.shape is not None and not block.objection:
        # torch.distributed.checkpoint restores only what a fresh object's state already has.
        tensors = {name: torch.zeros(sizes, **block.like) for name, sizes in state.layout().items()}
    overdue = overdue or not entry["ready"] or bool(block.refusal and block.objection)
    return entry | {"tensors": tensors, "overdue": overdue}


def check(estimator: Estimator, saved: Any) -> None:
    """Raises unless `load` will succeed."""
    method = estimator.method
    estimator.catch_up()
    require_header(saved, method.kind, ("steps", "seed", "options", "layers"), method.version)
    require(saved["options"], SCHEDULED, "the state's options")
    require(saved["layers"], (), "the state's layers")
    names = {block.name for block in estimator.blocks}
    if differing := sorted(names.symmetric_difference(saved["layers"])):
        side = "model" if differing[0] in names else "state"
        raise ValueError(
            f"the layers do not match, in {', '.join(map(repr, differing))}: {differing[0]!r} is "
            f"only in the {side}. Use the model, skip= and include= that the state was saved with"
        )
    try:
        integer("steps", saved["steps"], least=0)
        integer("seed", saved["seed"], least=0)
        replace(estimator.settings, **{name: saved["options"][name] for name in SCHEDULED})
        for block, state in estimator.states.items():
            _check_layer(block, state, saved["layers"][block.name])
    except TypeError as error:
        raise ValueError(f"the state is damaged: {error}") from error


def _check_layer(block: Block, state: BaseState, entry: Any) -> None:
    where = f"layer {block.name!r}"
    require(entry, NO_STATISTICS.keys() - {"tensors"}, f"the state of {where}")
    tensors = entry.get("tensors", {})
    if entry["shape"] is None and not entry["ready"]:
        return
    shape = read_shape(entry["shape"], where)
    _check_fit(block, shape, entry["ready"])
    if entry["ready"]:
        number(f"the positions of {where}", entry["positions"], above=0)
        layout = _layout(state, entry)
        require(tensors, layout, f"the state of {where}")
        for name, sizes in layout.items():
            require_tensor(tensors[name], sizes, f"{name!r} of {where}")
    else:
        for name, tensor in tensors.items():
            require_tensor(tensor, getattr(tensor, "shape", ()), f"{name!r} of {where}")


def _check_fit(block: Block, saved: Shape, ready: bool) -> None:
    if (shape := block.shape) is None:
        return
    for name, value in shape.save().items():
        # Which biases are trained matters only once both sides are at work.
        if name in ("bias", "diagonal_input") and (block.objection or not ready):
            continue
        if getattr(saved, name) != value:
            raise ValueError(
                f"the state of layer {block.name!r} does not fit: {name} is "
                f"{getattr(saved, name)} in the state and {value} here. Use the model and "
                "options that it was saved with"
            )


def load(estimator: Estimator, saved: Any) -> None:
    check(estimator, saved)
    entries = {}
    for block, state in estimator.states.items():
        entry = saved["layers"][block.name]
        if entry["ready"]:
            tensors = {
                name: entry["tensors"][name].detach().clone(memory_format=torch.contiguous_format)
                for name in _layout(state, entry)
            }
            entries[block] = {**entry, "tensors": tensors}
    estimator.restart(saved["steps"], entries)
    estimator.sampler.resume(saved["seed"])
    estimator.change(**{name: saved["options"][name] for name in SCHEDULED})


def _layout(state: BaseState, entry: Any) -> dict[str, tuple[int, ...]]:
    """The tensors that the state would keep, if it had the saved shape."""
    trial = copy.copy(state)
    trial.life.load({"shape": entry["shape"], "ready": False})
    return trial.layout()
