"""Converting AutoKFAC's formats 1 to 3, and AdamW's state, to the current format 4.

Formats 1 to 3 kept the momenta and the averages by parameter, as format 4 does, and everything else
by layer. The eigenbases of formats 2 and 3 are reused on each side whose size still matches. Those
of format 1 belonged to other factors, which included the bias, so they are estimated again.

A migrated run should go on with steps of the same size, so `step_multiplier` absorbs the changes in
the step-size rule. In formats 1 and 2 a group was in one of two modes. At AutoKFAC's *own pace*,
its rate was a fraction of 0.007 that scaled an automatic step. With a *fixed rate*, that number
alone set the size of its steps. Format 1 had only fixed rates.
"""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac.distributed.shards import full_tensor
from ekfac.layers.shape import Shape
from ekfac.options import integer, number
from ekfac.saved import (
    Droppable,
    anything,
    basis,
    count,
    each,
    flag,
    is_of_version,
    listed,
    optional,
    read,
    squares,
    tensor,
    text,
)

SavedGroup = dict[str, Any]

_OWN_RATE, _DEFAULT_RATE = 0.007, 1e-3
_ADAM_SIZE = 4.0  # Adam's rate was this multiple of a group's fixed rate.
_MATRIX, _ADAM = 1, 2  # Format 4's values of "rule".
_OLD_WARM_UP, _OLD_HORIZON = 10, 300  # The steps decayed as 1 / √(1 + step / horizon).
_OLD_GROWTH = 0.07 * math.sqrt(3) / 4  # A full step was at least this part of the weights' size.
_FACTOR_TRACE = 5.0  # An old factor is given the weight of this many new gradients.
_SINCE_FORMAT_2 = {
    **{"betas": (0.8, 0.99), "eps": 1e-8, "step_multiplier": 1.0},
    **dict.fromkeys(("amsgrad", "maximize", "capturable"), False),
}
_NO_AVERAGE: dict[str, Any] = {
    **{"evaluating": False, "age": 0, "last_stray": None},
    **{"seen": "{}", "buffers": {}},
}
_NORM = re.compile(r"(?<!Weight)(?<!Spectral)Norm(?![a-z])|(Layer|Batch|Group|Instance|RMS)Normal")
_PROJECTIONS = {"query": "q", "key": "k", "value": "v"}


class Eigen(NamedTuple):
    """One side's (count, k) eigenvalues and (count, n, k) eigenvectors, in descending order."""

    values: Tensor
    vectors: Tensor


class StepRule(NamedTuple):
    """The current step-size rule. It is passed in, since this package cannot import `optim`.

    Attributes:
        full_size: Gives the size of a full step, from the parameter and the norm of its weights.
        schedule: Gives the warm-up and decay at a step.
    """

    full_size: Callable[[Tensor, float], float]
    schedule: Callable[[int], float]


class Migrated(NamedTuple):
    """A state in format 4, whose entries still lack the keys that the old format did not have.

    Attributes:
        eigen: For each parameter, the old eigenvectors of its "left" and "right" sides.
    """

    state: dict[str, Any]
    eigen: dict[Tensor, dict[str, Eigen]]


def migrated(
    saved: Any,
    present: Sequence[SavedGroup],
    names: Sequence[str],
    net: nn.Module | None,
    rule: StepRule,
) -> Migrated | None:
    """Converts a state of an earlier format, or of AdamW. For any other, it returns None.

    Args:
        present: The groups of the optimiser that loads it.
        names, net: The names of their parameters and their net, if those are known.
    """
    saved = _unflattened(read(saved, {}), present)
    today = {"version": 4, "kind": "AutoState", "update_freq": None, "order": ()}
    if is_adamw_state(saved):
        groups, entries = from_adamw(saved, present)
        indices = [index for group in groups for index in group["params"]]
        idle = [place for place, index in enumerate(indices) if index not in entries]
        groups[0]["ekfac"] = today | _NO_AVERAGE | {"steps": 0, "idle": idle}
        return Migrated({"state": entries, "param_groups": groups}, {})

    groups = read(saved, {"param_groups": listed({"params": listed(anything)})})["param_groups"]
    if not (groups and is_of_version(shared := groups[0].get("ekfac"), 1, 2, 3)):
        return None
    if shared.get("kind") != "AutoState":
        return None
    entries = read(saved["state"], each({}))
    if "floor_share" in groups[0] or any("clock" in entry for entry in entries.values()):
        raise ValueError(
            "this is only a part of an earlier release's state, as torch.distributed.checkpoint "
            "loads it into today's keys. To open it whole, convert the folder with "
            "torch.distributed.checkpoint.format_utils.dcp_to_torch_save, and pass the "
            "optimiser's part of that file to optimizer.load_state_dict()"
        )
    shared, indices = _read_shared(shared), [index for group in groups for index in group["params"]]
    parameters = [parameter for group in present for parameter in group["params"]]
    own = {
        p: entries.get(i) or entries.get(str(i), {})
        for i, p in zip(indices, parameters, strict=False)
    }

    if shared["version"] < 3:
        _upgrade_groups(groups, shared)
    for group, now in zip(groups, present, strict=False):
        matrices, floor_share = _matrices(now["params"], own, rule), 0.0
        if shared["version"] < 3 and group["peak"] is None:
            had_net = shared["version"] == 1 or any(shared["rows"].values())
            group["step_multiplier"] = _multiplier(matrices, net if had_net else None, rule)
        else:
            ratio = _ratio_of_steps(matrices, shared["steps"], rule)
            group["step_multiplier"] = number("step_multiplier", group["step_multiplier"]) * ratio
            floor_share = (shared["version"] == 3) / ratio  # The floor stays at AdamW's step.
        group.update(last_lr=0.0, announced=0.0, floor_share=floor_share)
        group["steps_per_epoch"] = now["steps_per_epoch"]

    given = [name for group in groups for name in group.get("param_names", ())]
    known = shared["order"] or given or names or list(map(str, range(len(parameters))))
    eigen = _eigen_by_parameter(shared, dict(zip(known, parameters, strict=False)))
    groups[0]["ekfac"] = (
        today
        | _average(shared, names)
        | {
            "steps": shared["steps"],
            "update_freq": shared["options"]["update_freq"],
            "idle": shared["idle"],
        }
    )
    upgraded = {index: _upgraded_entry(entry, shared) for index, entry in entries.items() if entry}
    return Migrated({"state": upgraded, "param_groups": groups}, eigen)


def _read_shared(shared: Mapping[str, Any]) -> dict[str, Any]:
    """Checks the shared part, and fills in what formats 1 and 2 did not have."""
    steps = read(shared, {"steps": count})["steps"]
    absent = {
        1: _NO_AVERAGE | {"pace": {"excess": 0.0, "calm": 1.0}},
        # The average of format 2 has no checksums, and is trusted to belong with the net.
        2: {"age": steps, "last_stray": None, "seen": "{}"},
        3: {},
    }
    schema = {
        "pace": {"excess": number, "calm": number},
        "options": {"update_freq": integer},
        **dict.fromkeys(("layers", "buffers"), Droppable(each({}))),
        **dict.fromkeys(("spreads", "rows"), Droppable({})),
        "order": Droppable(listed(text), list),
        "idle": Droppable(listed(count), list),
        **{"evaluating": flag, "age": lambda where, age: integer(where, age, least=-1)},
        **{"last_stray": optional(count), "seen": text},
    }
    return read(absent[shared["version"]] | dict(shared), schema)


def _upgraded_entry(entry: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Converts one parameter's entry. Only those that took Adam's step had a "square"."""
    numbers = {"clock": shared["steps"]} | {key: shared["pace"][key] for key in ("excess", "calm")}
    new: dict[str, Any] = {
        key: torch.tensor(float(value), dtype=torch.float64) for key, value in numbers.items()
    }
    new = _without_remainder(entry) | new | {"rule": _ADAM if "square" in entry else _MATRIX}
    for key in new.keys() & {"square", "max_square"}:
        if torch.is_tensor(new[key]) and new[key].is_complex():
            new[key] = new[key].real * (0.5 + 0.5j)  # The real and imaginary parts shared one sum.
    return new


def _without_remainder(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Drops "remainder", the part of an average that half precision had rounded off."""
    return {key: item for key, item in entry.items() if key != "remainder"}


def _average(shared: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """Returns the shared part of the weight average, under the names that the net has now.

    Old releases searched for the net of a list of parameters, and may have found a module around it
    or inside it. The saved names then differ from the present ones by a prefix.
    """
    order = shared["order"]
    try:
        seen = {name: mark[0] for name, mark in json.loads(shared["seen"]).items()}
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise ValueError("the state's 'seen' is damaged: use an earlier checkpoint") from error
    buffers = {name: _without_remainder(entry) for name, entry in shared["buffers"].items()}
    if names and len(order) == len(names) and set(order) != set(names):
        then, now = order[0].split("."), names[0].split(".")
        while then and now and then[-1] == now[-1]:
            del then[-1], now[-1]
        old, new = ("".join(f"{part}." for part in parts) for parts in (then, now))
        exactly = dict(zip(order, names, strict=True))
        seen, buffers = (
            {exactly.get(n, new + n.removeprefix(old)): item for n, item in table.items()}
            for table in (seen, buffers)
        )
        order = list(names)
    # A parameter outside the net had no name. Today it goes by its position.
    order = [name or str(place) for place, name in enumerate(order)]
    return {
        **{key: shared[key] for key in ("evaluating", "last_stray")},
        **{"age": max(shared["age"], 0), "order": order, "buffers": buffers},
        "seen": json.dumps(seen and dict.fromkeys(order) | seen),
    }


def _eigen_by_parameter(
    shared: Mapping[str, Any], parameters: Mapping[str, Tensor]
) -> dict[Tensor, dict[str, Eigen]]:
    """Matches each saved layer to a weight: by its name, or else to the next one of its size."""
    found: dict[Tensor, dict[str, Eigen]] = {}
    unnamed = []
    for name, layer in shared["layers"].items() if shared["version"] > 1 else ():
        where = f"the state of layer {name!r}"
        if not read(layer, {"ready": flag}, where)["ready"]:
            continue
        layer = read(layer, {"shape": Shape.load, "tensors": each(tensor())}, where)
        shape, sides = layer["shape"], _sides(layer, where)
        module, _, role = name.rpartition(".")
        packed = (
            ["in_proj_weight", f"{_PROJECTIONS[role]}_proj_weight"] if role in _PROJECTIONS else []
        )
        candidates = [f"{name}.weight", name, *(f"{module}.{key}".lstrip(".") for key in packed)]
        if (key := next((key for key in candidates if key in parameters), None)) is not None:
            found.setdefault(parameters[key], sides)
        elif shape.weight_start is None:
            unnamed.append((shape.groups * shape.outputs * shape.channels * shape.taps, sides))
    for size, sides in unnamed:
        free = (p for p in parameters.values() if p not in found and p.ndim > 1)
        if (parameter := next((p for p in free if p.numel() == size), None)) is not None:
            found[parameter] = sides
    return found


def _sides(layer: Mapping[str, Any], where: str) -> dict[str, Eigen]:
    """Returns a layer's eigenvectors, keyed by "left" and "right" as its weight is stored."""
    found, is_transposed = {}, layer["shape"].transposed
    sides = zip(
        ("output", "input"), ("right", "left") if is_transposed else ("left", "right"), strict=True
    )
    for old, new in sides:
        if f"{old}_basis" in layer["tensors"]:
            schema = {f"{old}_values": squares, f"{old}_basis": basis}
            values, vectors = map(read(layer["tensors"], schema, where).get, schema)
            # The values were ascending, and had a mean of 1.
            scale = _FACTOR_TRACE / vectors.shape[1]
            found[new] = Eigen(values.flip(-1).clamp(min=0) * scale, vectors.flip(-1))
    return found


def _upgrade_groups(groups: list[SavedGroup], shared: Mapping[str, Any]) -> None:
    """Gives the groups of formats 1 and 2 the options of format 3. A fixed rate gets no peak."""
    # Weights were measured only at AutoKFAC's own pace.
    was_measured = any(size is not None for size in shared["spreads"].values())
    own = [group for group in groups if group.pop("own_pace", was_measured)]
    rates = [number(key, g[key]) for g in own for key in ("lr", "initial_lr", "max_lr") if key in g]
    peak, pace = max([_OWN_RATE, *rates]), shared["pace"]
    # The weight decay was scaled by the fraction of a full step that the run had reached.
    reached = pace["calm"] / min(max(pace["excess"], 1), 32)
    reached /= math.sqrt(1 + max(shared["steps"], _OLD_WARM_UP - 1) / _OLD_HORIZON)
    for group in groups:
        group.update(_SINCE_FORMAT_2, peak=None, cohort=1)
    for group in own:
        group.update(peak=peak, cohort=0, step_multiplier=peak / _OWN_RATE)
        group["weight_decay"] = number("weight_decay", group.get("weight_decay")) * reached


class _Matrix(NamedTuple):
    """A matrix's number of weights, its fan-in, its root mean square and its full step today."""

    weights: int
    fan_in: int
    spread: float
    size: float


def _matrices(
    parameters: Sequence[Tensor], entries: Mapping[Tensor, Mapping[str, Any]], rule: StepRule
) -> list[_Matrix]:
    """Measures the parameters that stepped as matrices.

    It reads their saved averages, since the net may not have been loaded yet.
    """
    found = []
    for parameter in parameters:
        entry = entries.get(parameter, {})
        if not is_lazy(parameter) and parameter.ndim > 1 and entry and "square" not in entry:
            weight = full_tensor(entry.get("average", parameter.detach()))
            total, norm = weight.numel(), float(weight.float().norm())
            size = rule.full_size(parameter, norm)
            found.append(_Matrix(total, total // len(weight), norm / math.sqrt(total), size))
    return found


def _ratio_of_steps(matrices: Sequence[_Matrix], steps: int, rule: StepRule) -> float:
    """Returns the ratio of a group's old step size, at AutoKFAC's own pace, to the current one.

    The old steps decayed more slowly, and grew more with large weights.
    """
    then = sum(m.weights * max(m.size, _OLD_GROWTH * m.spread) ** 2 for m in matrices)
    now, steps = sum(m.weights * m.size**2 for m in matrices), max(steps, _OLD_WARM_UP - 1)
    slower = (1 + steps / _OLD_HORIZON) ** -0.5 / rule.schedule(steps + 1)
    return slower * (math.sqrt(then / now) if now else 1)


def _multiplier(matrices: Sequence[_Matrix], net: nn.Module | None, rule: StepRule) -> float:
    """Returns the `step_multiplier` that keeps the step size of a group with a fixed rate.

    A matrix's step had that rate as its root mean square. If the net was known, the step was
    smaller for a wide layer, and for a net without norm layers or sigmoids to bound its
    activations.
    """
    kinds = [base.__name__ for m in (net.modules() if net else ()) for base in type(m).__mro__]
    gain = 1 if any(name == "Sigmoid" or _NORM.search(name) for name in kinds) else 1 / 3
    then = sum(m.weights * (gain**2 * min(1, 256 / m.fan_in) if net else 1) for m in matrices)
    now = sum(m.weights * m.size**2 for m in matrices)
    ratio = math.sqrt(then / now) if now else _ADAM_SIZE / rule.full_size(torch.empty(1), 0)
    return ratio * _DEFAULT_RATE


def _unflattened(saved: dict[str, Any], present: Sequence[SavedGroup]) -> dict[str, Any]:
    """Undoes `flatten_optimizer_state_dict=True` for format 3, whose keys are not today's.

    Its keys are "state.NAME.KEY" and "param_groups.NAME.KEY", for each parameter's name.
    """
    parts = (item for key, item in saved.items() if str(key).endswith(".ekfac"))
    if not is_of_version(shared := next(parts, None), 3):
        return saved
    tables: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for path, item in saved.items():
        section, _, rest = path.partition(".")
        name, _, key = rest.rpartition(".")
        tables[section].setdefault(name, {})[key] = item
    by_name = tables["param_groups"]
    # The keys have the names of the module that was saved, which may be around the net.
    order = [
        min((full for full in by_name if f".{full}".endswith(f".{name}")), key=len, default=name)
        for name in read(shared, {"order": listed(text)})["order"]
    ]
    ends = list(accumulate(len(group["params"]) for group in present))
    members = [order[start:end] for start, end in zip([0, *ends], [*ends[:-1], None], strict=False)]
    groups = [by_name.get(names[0], {}) | {"params": names} for names in members if names]
    return {"state": tables["state"], "param_groups": groups}


def upgraded_pickle(packed: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    """Returns a pickle's own part in the current layout, with the old state under "saved".

    It also updates `fields`, the optimiser's attributes, in place.
    """
    if "saved" in packed:
        return packed
    store, groups = packed["estimator"], fields["param_groups"]
    net = store["net"]
    # It was a placeholder for bare parameters.
    if net is not None and "holds_bare_parameters" in vars(net):
        net = None
    parameters = [parameter for group in groups for parameter in group["params"]]
    entries = [fields["state"].get(parameter, {}) for parameter in parameters]
    # An entry whose tensors are empty held only the names of what was to come.
    state = {
        place: entry | {"step": torch.as_tensor(entry["step"], dtype=torch.float32)}
        for place, entry in enumerate(entries)
        if entry and torch.as_tensor(entry["step"]).numel()
    }
    places = iter(range(len(parameters)))
    saved = [group | {"params": [next(places) for _ in group["params"]]} for group in groups]
    idle = [place for place in range(len(parameters)) if place not in state]
    saved[0]["ekfac"] = packed | store["state"] | {"idle": idle, "kind": "AutoState"}

    fields["defaults"].pop("own_pace", None)
    fields["defaults"].update(_SINCE_FORMAT_2 | fields["defaults"], steps_per_epoch=None)
    for group in groups:
        group.update(_SINCE_FORMAT_2 | group, steps_per_epoch=None)
    # Format 1 did not keep the parameters' names, or train those that were added.
    model = None if net is None else (net, packed.get("whole", False), packed.get("names"))
    options = store["options"] | ({} if model else {"skip": (), "only": None, "include": ()})
    return {
        "saved": {"state": state, "param_groups": saved},
        "options": options,
        "average": True,
        "model": model,
    }


# States of Adam and AdamW

_KERNEL_OPTIONS = ("foreach", "fused", "decoupled_weight_decay")
_SQUARES = {"exp_avg_sq": "square", "max_exp_avg_sq": "max_square"}
_OWN_OPTIONS = ("momentum", "step_multiplier", "steps_per_epoch", "cohort")


def is_adamw_state(saved: Mapping[str, Any]) -> bool:
    """Returns whether this is a state of Adam or AdamW, and not a damaged one of ours."""
    groups = read(saved, {"state": {}, "param_groups": listed({})})["param_groups"]
    return bool(groups) and "betas" in groups[0] and not groups[0].keys() & {"peak", "ekfac"}


def from_adamw(
    saved: Mapping[str, Any], present: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """Returns the converted groups and entries. Options that AdamW lacks come from `present`."""
    saved = read(saved, {"param_groups": listed({"params": listed(anything)})})
    groups, entries = [], {}
    for place, theirs in enumerate(saved["param_groups"]):
        ours = present[min(place, len(present) - 1)]
        group = {key: ours[key] for key in _OWN_OPTIONS}
        group |= {"amsgrad": False, "maximize": False, "capturable": False}
        group |= {"peak": 0.0, "last_lr": 0.0, "announced": 0.0, "floor_share": 1.0}
        groups.append(
            group | {key: item for key, item in theirs.items() if key not in _KERNEL_OPTIONS}
        )
        for index in theirs["params"]:
            if entry := saved["state"].get(index):
                entries[index] = _adamw_entry(
                    entry, groups[-1]["maximize"], f"AdamW's state {index}"
                )
    return groups, entries


def _adamw_entry(saved: Any, maximize: bool, where: str) -> dict[str, Any]:
    moment = tensor(may_be_complex=True)
    saved = read(saved, {"step": anything, "exp_avg": moment, "exp_avg_sq": moment}, where)
    return {
        "step": torch.as_tensor(saved["step"], dtype=torch.float32),
        "momentum": -saved["exp_avg"] if maximize else saved["exp_avg"],
        **{ours: saved[theirs] for theirs, ours in _SQUARES.items() if theirs in saved},
    }
