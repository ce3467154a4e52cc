"""An estimator's state as plain data. docs/checkpoints.md describes the format."""

import copy
from dataclasses import asdict, replace
from typing import Any

import torch

from ekfac.block import Block
from ekfac.estimator import Estimator
from ekfac.linalg import working_dtype
from ekfac.options import integer, number
from ekfac.saved import VERSION, read_shape, require, require_header, require_tensor
from ekfac.shape import Shape
from ekfac.states.base import BaseState

_SCHEDULED = ("eps", "update_freq", "alpha", "max_fisher_norm")
_ENTRY = ("shape", "tensors", "ready", "sound", "overdue", "positions")


def save(estimator: Estimator) -> dict[str, Any]:
    estimator.follow_model()
    return {
        "version": VERSION,
        "kind": _kind(estimator),
        "steps": estimator.steps,
        "seed": estimator.sampler.seed,
        "options": {name: getattr(estimator.settings, name) for name in _SCHEDULED},
        "layers": {
            block.name: _save_layer(block, state)
            | {"overdue": block in estimator.overdue or block.refusal is not None}
            for block, state in estimator.states.items()
        },
    }


def _save_layer(block: Block, state: BaseState) -> dict[str, Any]:
    tensors = {name: tensor.clone() for name, tensor in state.tensors.items()}
    if not state._ready and block.shape is not None and not block.objection:
        # torch.distributed.checkpoint restores only what a fresh object's state already has.
        like = {"dtype": working_dtype(block.weight.dtype), "device": block.weight.device}
        tensors = {name: torch.zeros(sizes, **like) for name, sizes in state.layout().items()}
    return {
        "shape": asdict(state.shape) if hasattr(state, "shape") else None,
        "tensors": tensors,
        "ready": state._ready,
        "sound": state._sound,
        "positions": state._positions,
    }


def check(estimator: Estimator, saved: Any) -> None:
    """Raises unless `load` will succeed."""
    require_header(saved, _kind(estimator), ("steps", "seed", "options", "layers"))
    require(saved["options"], _SCHEDULED, "the state's options")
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
        replace(estimator.settings, **{name: saved["options"][name] for name in _SCHEDULED})
        for block, state in estimator.states.items():
            _check_layer(block, state, saved["layers"][block.name])
    except TypeError as error:
        raise ValueError(f"the state is damaged: {error}") from error


def _check_layer(block: Block, state: BaseState, entry: Any) -> None:
    where = f"layer {block.name!r}"
    require(entry, _ENTRY, f"the state of {where}")
    if entry["shape"] is None and not entry["ready"]:
        return
    shape = read_shape(entry["shape"], where)
    _check_fit(block, shape, entry["ready"])
    if entry["ready"]:
        number(f"the positions of {where}", entry["positions"], above=0)
        blank = copy.copy(state)
        blank.shape = shape
        require(entry["tensors"], blank.layout(), f"the state of {where}")
        for name, sizes in blank.layout().items():
            require_tensor(entry["tensors"][name], sizes, f"{name!r} of {where}")
    else:
        for name, tensor in entry["tensors"].items():
            require_tensor(tensor, getattr(tensor, "shape", ()), f"{name!r} of {where}")


def _check_fit(block: Block, saved: Shape, ready: bool) -> None:
    if (shape := block.shape) is None:
        return
    for name, value in asdict(shape).items():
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
    estimator.reset()
    estimator.steps, estimator.sampler.seed = saved["steps"], saved["seed"]
    for block, state in estimator.states.items():
        entry = saved["layers"][block.name]
        if not entry["ready"]:
            continue
        state.shape = read_shape(entry["shape"], block.name)
        state.tensors = {
            name: entry["tensors"][name].detach().clone(memory_format=torch.contiguous_format)
            for name in state.layout()
        }
        state._ready, state._sound, state._positions = True, entry["sound"], entry["positions"]
        if not entry["overdue"]:
            estimator.overdue.discard(block)
    estimator.follow_model()
    estimator.change(**{name: saved["options"][name] for name in _SCHEDULED})


def _kind(estimator: Estimator) -> str:
    return estimator.state_type.__name__ + ("(ra=True)" if estimator.settings.ra else "")
