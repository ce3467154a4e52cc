"""AutoKFAC's state as plain data. docs/checkpoints.md describes the format."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.linalg.precision import working_dtype
from ekfac.optim import callers, saving
from ekfac.optim.autokfac import average, hyperparameters, migration, modes, rate
from ekfac.optim.autokfac.average import Averages
from ekfac.optim.autokfac.guard import Guard
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.step_size import Cosines, Scales
from ekfac.optim.autokfac.strides import Stride
from ekfac.optim.groups import Entry, Group, members, started
from ekfac.options import integer, number
from ekfac.saved import Droppable, anything, count, each, finite, optional, read
from ekfac.store import saving as stores

_MEASURED = {
    "pace": {
        **dict.fromkeys(("excess", "drift", "swing", "squares", "heard"), number),
        **{"calm": partial(number, above=0, at_most=1), "agreement": finite},
        **{"stride": partial(integer, least=1), "waiting": count},
    },
    "guard": Guard.read,
    "tables": Droppable(each(optional(number))),
    "pulls": Droppable(each(optional(number))),
    "spreads": Droppable(each(optional(number))),
    "rows": Droppable(each(optional(number))),
}


def contents(optimizer: Optimizer, run: Run) -> tuple[saving.Entries, dict[str, Any]]:
    """Each parameter's entry as its next step would find it, and the rest."""
    entries = entries_of(optimizer, run)
    is_new = not (run.factors.steps or any(entries.values()))
    if is_new and callers.is_accelerate_moving_the_state():
        # Zeros for all that is to come would be larger than the net that FSDP2 has yet to shard.
        return {}, migration.before_any_step(run.factors)
    entries = _completed(optimizer, entries, run)
    factors, rest = shared_of(optimizer, run)
    return {p: average.to_save(entry) for p, entry in entries.items()}, factors | rest


def entries_of(optimizer: Optimizer, run: Run) -> dict[Tensor, Entry]:
    entries = {p: dict(started(optimizer.state.get(p))) for _, p in members(optimizer)}
    entries = {p: entry if average.has_shape_of(entry, p) else {} for p, entry in entries.items()}
    for member, momentum in run.plan.sharded_momenta() if run.plan else ():
        if entries.get(member.tensor) and optimizer.state[member.tensor] is member.entry:
            entries[member.tensor]["momentum"] = momentum
    return entries


def _completed(optimizer: Optimizer, entries: dict[Tensor, Entry], run: Run) -> dict[Tensor, Entry]:
    matrices = {block.weight for block in run.factors.index.in_use()}
    for group, parameter in members(optimizer):
        entry = entries[parameter]
        if is_lazy(parameter) or not parameter.requires_grad:
            continue
        like = parameter.device, working_dtype(parameter.dtype)
        momentum = (
            entry["momentum"].to(*like) if entry else torch.zeros_like(parameter, dtype=like[1])
        )
        entry = entries[parameter] = average.fitted(entry, parameter) | {
            "momentum": momentum,
            "step": entry.get("step", 0),
        }
        if parameter in matrices:
            entry.pop("square", None)
            entry.pop("max_square", None)
        else:
            square = entry["square"] if "square" in entry else momentum * momentum.conj()
            entry["square"] = square.to(*like)
            if group["amsgrad"]:
                entry.setdefault("max_square", square)
                entry["max_square"] = entry["max_square"].to(*like)
    return entries


def shared_of(optimizer: Optimizer, run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """The factors, and all else that is not of one parameter."""
    factors, (masked, cosines) = stores.save(run.factors), run.read()
    factors |= {"steps": factors["steps"] - masked, "seed": factors["seed"] - masked}
    scales, stride, data = run.scales, run.factors.stride, run.factors.data
    return factors, {
        "pace": {
            **{"excess": scales.excess, "calm": scales.oscillation_scale},
            **{"drift": scales.drift, "swing": scales.swing},
            **{"agreement": cosines.total, "squares": cosines.squares, "heard": cosines.steps},
            **{"stride": stride.length, "waiting": stride.waiting},
        },
        "guard": run.guard.save(),
        "tables": {name: run.table_rms.get(name) for name in run.factors.index.tables()},
        "pulls": {block.name: each.pull for block, each in data.items()},
        "spreads": {block.name: each.weight_rms for block, each in data.items()},
        "rows": {block.name: each.rows for block, each in data.items()},
        "order": migration.order_of(optimizer, run.factors.index),
        **modes.save(run),
    }


def read_measured(saved: Mapping[str, Any]) -> dict[str, Any]:
    return read(saved, _MEASURED)


def load_measured(optimizer: Optimizer, run: Run, saved: Mapping[str, Any]) -> None:
    """Takes what `read_measured` gave."""
    pace = saved["pace"]
    run.scales = Scales(pace["excess"], pace["calm"], pace["drift"], pace["swing"])
    run.guard = saved["guard"]
    run.plan, run.cosines = None, Cosines(pace["agreement"], pace["squares"], pace["heard"])
    run.factors.stride = Stride(pace["stride"], pace["waiting"])
    run.factors.arm()
    run.table_rms = saved["tables"]
    for block, data in run.factors.data.items():
        data.weight_rms, data.rows = (saved[key].get(block.name) for key in ("spreads", "rows"))
        data.pull = saved["pulls"].get(block.name) or 0.0
    for entry in optimizer.state.values():
        if started(entry) and not entry["step"]:  # it was saved only to make the keys complete
            entry.clear()
    run.name_entries(optimizer)


def checked(optimizer: Optimizer, run: Run, saved: saving.Saved) -> saving.Checked:
    index = run.factors.index
    saved, version = migration.in_todays_format(optimizer, run.factors, saved)
    shared = saving.shared_part(saved)
    is_whole = version not in (None, 1, 2) and _require_whole(shared)
    had_net = not migration.was_without_net(optimizer, index, shared)
    shared = migration.renamed(optimizer, index, shared)
    shared = stores.checked(run.factors, shared)
    measured = read_measured(shared)
    needed = ["step", "momentum"] if version in (None, 1) else ["step", "momentum", "average"]
    averages = Averages.read(shared, run.statistics(lazy=True))
    required = {p: needed for _, p in members(optimizer) if p.requires_grad and not is_lazy(p)}
    if is_whole and migration.saved_order(shared) == migration.order_of(optimizer, index):
        held: dict[str, Any] = {"tables": index.tables(), "buffers": run.statistics(lazy=True)}
        read(shared, {key: dict.fromkeys(names, anything) for key, names in held.items() if names})
    weights = {block.weight for block in index.blocks}
    required |= {
        p: [*needed, "square"] for p in required if is_whole and p.ndim < 2 and p not in weights
    }
    names = {parameter: name for name, parameter in index.named_parameters()}
    groups, entries = saving.read_groups(optimizer, saved, _checked_group, required, names)
    migration.require_order(optimizer, index, migration.saved_order(shared))
    rate.raise_peaks(groups)
    for group, present in zip(groups, optimizer.param_groups, strict=True):
        group["capturable"] = present["capturable"]  # which is of the program, not of the run
        if version in (1, 2) and group["peak"] is None:
            own = {parameter: entries[parameter] for parameter in present["params"]}
            migration.keep_size_of_steps(group, own, index, had_net)

    def finish() -> None:
        stores.load(run.factors, shared)
        load_measured(optimizer, run, measured)
        run.averages = averages

    return saving.Checked(groups, entries, finish)


def _require_whole(shared: Mapping[str, Any]) -> bool:
    """Whether it has taken a step. From then on, a state in today's format lacks nothing."""
    shared = read(shared, {"steps": count, "layers": Droppable({})})
    if shared["steps"] and shared["layers"]:
        layers = dict.fromkeys(shared["layers"], anything)
        read(shared, {"order": anything} | dict.fromkeys(("pulls", "spreads", "rows"), layers))
    return bool(shared["steps"])


def _checked_group(group: Group) -> Group:
    group.pop("own_pace", None)  # see formats.with_room_for_format_2
    return hyperparameters.checked(read(group, {"peak": anything, "cohort": count}, "a group"))
