"""Saving AutoKFAC's state as plain data, and validating one that is loaded.

Format 4 is a torch state dict. `state.py` lists the keys of each parameter's entry. The first group
also holds a shared part under "ekfac":

| Key | Content |
|---|---|
| `version`, `kind` | 4 and "AutoState" |
| `steps`, `update_freq` | The count of steps, and the option |
| `order` | Each parameter's name, if the net is known |
| `idle` | The positions of the parameters that have no entry |
| `evaluating`, `age`, `last_stray`, `seen`, `buffers` | See `WeightAverage.saved` |

`ekfac.formats` converts earlier formats, and AdamW's, before they are validated here.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.distributed.shards import full_tensor, is_sharded
from ekfac.formats import autokfac as formats
from ekfac.layers.discovery import is_built
from ekfac.linalg.eigenbasis import Basis
from ekfac.linalg.precision import working_dtype
from ekfac.optim import common
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.averaging import WeightAverage, with_average
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.sharding import Sharding
from ekfac.optim.autokfac.state import (
    ADAM,
    SIDES,
    Scalars,
    completed,
    matrix_shape,
    stored_rule,
    validated,
)
from ekfac.optim.common import Entry, Group, members
from ekfac.options import integer, number
from ekfac.saved import (
    Droppable,
    anything,
    both,
    count,
    each,
    flag,
    listed,
    optional,
    read,
    read_versioned,
    squares,
    tensor,
    text,
)

_KIND, _VERSION = "AutoState", 4


def contents(optimizer: Optimizer, run: Run) -> tuple[common.Entries, dict[str, Any]]:
    """Returns the entries and the shared part, which share their tensors with the optimiser.

    After the first step, a parameter that has had no gradient gets a fresh entry too, because a
    distributed checkpoint must have every key that the optimiser which loads it has.
    """
    entries, has_average = {}, run.keeps_average or bool(run.saved_names)
    for group, parameter in members(optimizer) if any(optimizer.state.values()) else ():
        entry = optimizer.state.get(parameter, {})
        if is_lazy(parameter) or not (entry or parameter.requires_grad):
            continue
        entry = completed(entry, parameter, group, run.settings)
        entries[parameter] = entry = with_average(entry, parameter) if has_average else entry
        if is_sharded(parameter):
            Sharding([parameter], run.settings).place(entry, parameter)
        else:  # With `shard_state=True`, this gathers the curvature.
            entry.update({key: full_tensor(item) for key, item in entry.items()})
    names = run.names(optimizer) if run.model or has_average else {}
    return entries, {
        **{"version": _VERSION, "kind": _KIND, "steps": run.counts(optimizer)[0]},
        "update_freq": run.settings.update_freq,
        "order": tuple(names.get(parameter, "") for _, parameter in members(optimizer)),
        **run.average.saved(),
    }


def checked(optimizer: Optimizer, run: Run, saved: Any) -> common.Checked:
    """Raises a ValueError if the state does not fit. Nothing changes until `finish` is called."""
    group_of, model = {p: group for group, p in members(optimizer)}, run.model
    # A pickle's net has not been read yet, and may not even be whole.
    labels = run.names(optimizer) if model and model.names else {}
    names = [labels[parameter] for _, parameter in members(optimizer) if labels]
    net = model.net if model and is_built(model.net) else None
    rule = formats.StepRule(partial(step_size.full_size, is_matrix=True), step_size.schedule)
    old = formats.migrated(saved, optimizer.param_groups, names, net, rule)
    saved = saved if old is None else old.state
    schema = {
        **{"steps": count, "order": listed(text), "evaluating": flag},
        **{"update_freq": optional(integer), "age": count, "last_stray": optional(count)},
        "seen": _read_checksums,
        "buffers": Droppable(each(both({"average": anything}, each(_read_copy)))),
    }
    shared = read_versioned(common.shared_part(saved), _KIND, schema, _VERSION)
    if shared["steps"] and not saved["state"]:
        raise ValueError(
            "the state has counted steps, but its 'state' is empty. torch.distributed.checkpoint "
            "loads only the keys that it is given: take them from get_optimizer_state_dict()"
        )

    if shared["age"] and old is None and run.keeps_average and model and model.reasons:
        read(shared, {"buffers": dict.fromkeys(run.net_tensors(optimizer).statistics, anything)})

    # In eval(), "average" holds the weights that are being trained, so those must never be lost.
    needs_average = bool(shared["age"]) and (run.keeps_average or shared["evaluating"])

    def read_entry(parameter: Tensor, entry: Entry, is_needed: bool, where: str) -> Entry:
        if not (entry or (is_needed and saved["state"])):
            return {}
        if is_lazy(parameter):  # Its shape is not known until the net is loaded too.
            return read(entry, dict.fromkeys(entry, _read_copy) | {"rule": _read_rule}, where)
        group = group_of[parameter] | {"amsgrad": "max_square" in entry}
        fresh = completed({}, parameter, group, run.settings)
        needed = list(fresh) if old is None else ["step", "momentum"]
        entry = read(entry, dict.fromkeys(needed + ["average"] * needs_average, anything), where)
        if old is not None:
            _adopt_bases(fresh, parameter, old.eigen.get(parameter, {}))
        Sharding([parameter], run.settings).place(fresh, parameter)
        found = fresh | _read_tensors(entry, fresh, where)
        if "square" not in entry and found["rule"] == ADAM:  # Format 1 had none for biases.
            found["square"] = found["momentum"].square()
        return found if found["step"] else {}

    groups, entries = common.read_groups(optimizer, saved, _checked_group, read_entry, labels)
    _require_same_order(shared["order"], names)
    for group, present in zip(groups, optimizer.param_groups, strict=True):
        group["capturable"] = present["capturable"]  # It belongs to the program, not to the run.

    def finish() -> None:
        update_freq = shared["update_freq"] or run.settings.update_freq
        run.settings = replace(run.settings, update_freq=update_freq)
        run.plan, run.steps, run.settled_steps = None, shared["steps"], shared["steps"]
        named = zip((p for _, p in members(optimizer)), shared["order"], strict=False)
        run.average, run.saved_names = WeightAverage(shared), dict(named) if shared["age"] else {}

    return common.Checked(groups, {p: entry for p, entry in entries.items() if entry}, finish)


def _read_tensors(entry: Entry, fresh: Entry, where: str) -> Entry:
    """Returns checked copies of the entry's items, laid out as those of a `fresh` entry are."""
    schema: dict[str, Any] = {"rule": _read_rule}
    for key, like in (fresh | {"average": fresh["momentum"]}).items():
        if key in Scalars._fields:
            schema[key] = both(both(tensor(()), squares), _read_copy)
        elif key != "rule":
            schema[key] = partial(common.read_like, like)
            if key.endswith("square") and not like.is_complex():
                schema[key] = both(schema[key], squares)
    keys = schema.keys() & entry.keys()
    found = read({key: entry[key] for key in keys}, {key: schema[key] for key in keys}, where)
    return found | ({"rule": fresh["rule"]} if fresh["rule"] == ADAM else {})


def _read_rule(where: str, saved: Any) -> Tensor:
    rule = saved if type(saved) is int else float(read(saved, tensor(()), where))
    if rule not in range(ADAM + 1):
        raise ValueError(f"{where} should be 0, 1 or 2, but is {rule:g}")
    return stored_rule(int(rule))


def _read_copy(where: str, saved: Any) -> Tensor:
    saved = read(full_tensor(saved), tensor(may_be_complex=True), where)
    return saved.to(working_dtype(saved.dtype), copy=True)


def _read_checksums(where: str, saved: Any) -> dict[str, int | None]:
    checksum = optional(partial(integer, least=-1))
    try:
        return read(json.loads(text(where, saved)), each(checksum), where)
    except json.JSONDecodeError as error:
        raise ValueError(f"{where} is damaged: use an earlier checkpoint") from error


def _checked_group(group: Group) -> Group:
    history = dict.fromkeys(("last_lr", "announced", "floor_share"), _checked_number)
    schema = history | {"peak": optional(_checked_number), "cohort": count}
    return validated(read(group, schema, "a group"))


def _checked_number(where: str, saved: Any) -> Any:
    """Validates a number and keeps its type, so that a tensor rate rounds as it did."""
    number(where, saved)
    return saved


def _require_same_order(saved: Sequence[str], present: Sequence[str]) -> None:
    """Raises if the names differ, since entries are matched to parameters by position."""
    pairs = zip_longest(saved, present, fillvalue="nothing") if saved and present else ()
    for place, (then, now) in enumerate(pairs):
        if then and then != now:
            raise ValueError(
                f"parameter {place} was {then!r} in the 'order' of the state, and is {now!r} "
                "here: give the optimiser the same parameters, in the same order"
            )


def _adopt_bases(entry: Entry, parameter: Tensor, eigen: Mapping[str, formats.Eigen]) -> None:
    """Starts a fresh entry's bases from an earlier format's, on the sides that still match."""
    matrices, *widths = matrix_shape(parameter) or (0, 0, 0)
    for side, width in zip(SIDES, widths, strict=True):
        if side not in eigen or f"{side}_vectors" not in entry:
            continue
        values, vectors = eigen[side]
        own, factor = (
            entry[f"{side}_{k}"].view(matrices, width, -1) for k in ("vectors", "factor")
        )
        kept = factor.shape[2]
        if vectors.shape[:2] == (matrices, width) and vectors.shape[2] >= kept:
            Basis(own, factor, side == "left").adopt(vectors[..., :kept], values[..., :kept])
