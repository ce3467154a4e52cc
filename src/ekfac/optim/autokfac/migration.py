"""Fitting a state to this optimiser, if another one, or an earlier release, has saved it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.distributed.shards import full_tensor
from ekfac.formats import adamw
from ekfac.formats import autokfac as formats
from ekfac.layers.discovery import without_wrappers
from ekfac.optim import saving
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.matrices import GroupIndex, MatrixIndex, given_names
from ekfac.optim.autokfac.rate import DEFAULT_LR
from ekfac.optim.groups import Group, members
from ekfac.options import number
from ekfac.saved import Droppable, anything, count, listed, read
from ekfac.store import saving as stores

_BY_LAYER = ("layers", "spreads", "rows", "pulls")


def in_todays_format(
    optimizer: Optimizer, factors: RunningFactors, saved: Any
) -> tuple[saving.Saved, int | None]:
    """Also gives the version that it had, which is None for AdamW's."""
    if adamw.is_adamws(saved):
        return _from_adamw(optimizer, factors, saved), None
    shared = saving.shared_part(saved)
    if formats.is_old(shared):
        saved = formats.migrated(saved, [block.name for block in factors.index.blocks], old_pace)
    return saved, read(shared, {"version": count})["version"]


def _from_adamw(optimizer: Optimizer, factors: RunningFactors, saved: Any) -> dict[str, Any]:
    """The moments and the rates carry over. All else starts as in a new run, with its warm-up."""
    groups, entries = adamw.converted(saved, optimizer.param_groups)
    indices = [index for group in groups for index in group["params"]]
    idle = [place for place, index in enumerate(indices) if index not in entries]
    groups[0][saving.SHARED] = before_any_step(factors) | {"idle": idle}
    return {"state": entries, "param_groups": groups}


def before_any_step(factors: RunningFactors) -> dict[str, Any]:
    """The shared part of a state, with no tensor in it."""
    layers = {block.name: dict(formats.NO_STATISTICS) for block in factors.index.blocks}
    blank = formats.nothing_measured() | formats.unseen_mean(age=0)
    return stores.header(factors) | blank | {"steps": 0, "layers": layers}


def old_pace(shared: Mapping[str, Any]) -> float:
    """The share of a full step that a saved run had reached, without its warm-up."""
    pace = read(shared, {"pace": {"excess": number, "calm": number}})["pace"]
    scales = step_size.Scales(pace["excess"], pace["calm"])
    return scales.lr_scale(max(shared["steps"] + 1, step_size.WARM_UP))


def keep_size_of_steps(
    group: Group, entries: Mapping[Tensor, Any], index: MatrixIndex, had_net: bool
) -> None:
    """Gives a group whose rate was a number the multiplier that keeps its matrices' steps."""
    then = now = 0.0
    for block in index.in_use():
        if block.weight in entries and (shape := block.shape) is not None:
            weight = full_tensor(entries[block.weight].get("average", block.weight.detach()))
            rms = float(torch.linalg.vector_norm(weight.float())) / math.sqrt(weight.numel())
            inputs = 1 if block.description.one_hot else shape.inputs
            size = formats.number_as_size(index.net if had_net else None, inputs, block.watched)
            then += math.prod(shape.matrix) * size**2
            now += math.prod(shape.matrix) * step_size.matrix_size(block, rms) ** 2
    ratio = math.sqrt(then / now) if now else formats.GIVEN_ADAM_SIZE / step_size.ADAM_SIZE
    group["step_multiplier"] = ratio * DEFAULT_LR / step_size.FULL_RATE


def order_of(optimizer: Optimizer, index: MatrixIndex) -> tuple[str, ...]:
    """The names of the groups' parameters. One that is outside the net has none."""
    names = {parameter: without_wrappers(name) for name, parameter in index.named_parameters()}
    return tuple(names.get(parameter, "") for _, parameter in members(optimizer))


def saved_order(shared: Mapping[str, Any]) -> tuple[str, ...]:
    """Empty if it is not known."""
    return tuple(read(shared, {"order": Droppable(listed(anything), tuple)})["order"])


def require_order(optimizer: Optimizer, index: MatrixIndex, saved: tuple[str, ...]) -> None:
    """The entries go by position, and the layers by name. Both must be of the same weights."""
    present = order_of(optimizer, index)
    if isinstance(index, GroupIndex) and set(saved) != set(present):
        return  # its net was found under other names
    for place, (then, now) in enumerate(zip(saved, present, strict=False)):
        if then != now:
            raise ValueError(
                f"parameter {place} was {then!r} when the state was saved, and is {now!r} here: "
                "give the optimiser the same parameters, in the same order"
            )


def was_without_net(optimizer: Optimizer, index: MatrixIndex, shared: Mapping[str, Any]) -> bool:
    """Whether its layers were bare matrices, which went by the names in the groups."""
    given = set(given_names(optimizer.param_groups).values())
    shared = read(shared, dict.fromkeys(_BY_LAYER, Droppable({})))
    is_bare = given.issuperset([*shared["layers"], *saved_order(shared)])
    return isinstance(index, GroupIndex) and is_bare and not any(shared["rows"].values())


def renamed(optimizer: Optimizer, index: MatrixIndex, shared: Mapping[str, Any]) -> dict[str, Any]:
    """For a net that was found under other names than when the state was saved, or not at all.

    The factors that cannot be placed are measured again at the next step.
    """
    shared, order = read(shared, dict.fromkeys(_BY_LAYER, Droppable({}))), saved_order(shared)
    present, given = order_of(optimizer, index), given_names(optimizer.param_groups)
    if was_without_net(optimizer, index, shared):
        former = {block: given.get(block.weight) for block in index.blocks}
    elif isinstance(index, GroupIndex) and order and set(order) != set(present):
        former = dict.fromkeys(index.blocks)
    else:
        return dict(shared)
    kept = {
        block.name: name
        for block, name in former.items()
        if block.shape and shared["layers"].get(name, {}).get("shape") == block.shape.save()
    }
    found = {key: {new: shared[key].get(old) for new, old in kept.items()} for key in _BY_LAYER}
    found["layers"] = {block.name: formats.NO_STATISTICS for block in former} | found["layers"]
    return dict(shared) | found
