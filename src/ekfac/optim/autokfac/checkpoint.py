"""AutoKFAC's state as plain data, and inside a pickle. docs/checkpoints.md describes the format."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.formats import autokfac as formats
from ekfac.formats.options import settings_of
from ekfac.linalg.precision import working_dtype
from ekfac.optim import saving
from ekfac.optim.autokfac import average
from ekfac.optim.autokfac.average import Averages
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.matrices import BareIndex, MatrixIndex
from ekfac.optim.autokfac.membership import Membership
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.step_size import Scales
from ekfac.optim.groups import Entry, members, started
from ekfac.options import number
from ekfac.saved import Droppable, each, finite, optional, read
from ekfac.store import saving as stores

BOUNDS = {"lr": float("inf"), "momentum": 1, "weight_decay": float("inf")}
_MEASURED = {
    "pace": {"excess": number, "calm": partial(number, above=0, at_most=1), "agreement": finite},
    "spreads": Droppable(each(optional(number))),
    "rows": Droppable(each(optional(number))),
}


def contents(optimizer: Optimizer, run: Run) -> tuple[saving.Entries, dict[str, Any]]:
    """Each parameter's entry as its next step would find it, and the rest."""
    entries = _completed(_entries(optimizer, run), run)
    factors, measured = _measured(run)
    shared = factors | measured | run.averages.save(run.factors.index.net)
    return {p: average.to_save(entry, p) for p, entry in entries.items()}, shared


def _entries(optimizer: Optimizer, run: Run) -> dict[Tensor, Entry]:
    entries = {p: dict(started(optimizer.state.get(p))) for _, p in members(optimizer)}
    for member, momentum in run.plan.sharded_momenta() if run.plan else ():
        if entries.get(member.tensor) and optimizer.state[member.tensor] is member.entry:
            entries[member.tensor]["momentum"] = momentum
    return entries


def _completed(entries: dict[Tensor, Entry], run: Run) -> dict[Tensor, Entry]:
    matrices = {block.weight for block in run.factors.index.in_use()}
    for parameter, entry in entries.items():
        if is_lazy(parameter) or not parameter.requires_grad:
            continue
        like = parameter.device, working_dtype(parameter.dtype)
        momentum = (
            entry["momentum"].to(*like) if entry else torch.zeros_like(parameter, dtype=like[1])
        )
        entry |= average.fitted(entry, parameter) | {
            "momentum": momentum,
            "step": entry.get("step", 0),
        }
        if parameter in matrices:
            entry.pop("square", None)
        else:
            square = entry["square"] if "square" in entry else momentum * momentum.conj()
            entry["square"] = square.to(*like)
    return entries


def _measured(run: Run) -> tuple[dict[str, Any], dict[str, Any]]:
    """The factors, and all else that the refreshes have measured."""
    factors, (masked, agreement) = stores.save(run.factors), run.read()
    factors |= {"steps": factors["steps"] - masked, "seed": factors["seed"] - masked}
    scales, data = run.scales, run.factors.data
    return factors, {
        "pace": {"excess": scales.excess, "calm": scales.oscillation_scale, "agreement": agreement},
        "spreads": {block.name: each.weight_rms for block, each in data.items()},
        "rows": {block.name: each.rows for block, each in data.items()},
    }


def _load_measured(optimizer: Optimizer, run: Run, saved: Mapping[str, Any]) -> None:
    run.scales = Scales(saved["pace"]["excess"], saved["pace"]["calm"])
    run.plan, run.agreement = None, saved["pace"]["agreement"]
    for block, data in run.factors.data.items():
        data.weight_rms, data.rows = (saved[key].get(block.name) for key in ("spreads", "rows"))
    for entry in optimizer.state.values():
        if started(entry) and not entry["step"]:  # it was saved only to make the keys complete
            entry.clear()
    run.name_entries(optimizer)


def checked(optimizer: Optimizer, run: Run, saved: saving.Saved) -> saving.Checked:
    index, optional_keys = run.factors.index, {"square"}
    if formats.is_first(saving.shared_part(saved)):
        saved = formats.migrated(saved, [block.name for block in index.blocks])
        optional_keys.add("average")
    shared = read(stores.checked(run.factors, saving.shared_part(saved)), _MEASURED)
    averages = Averages.read(shared, index.net)
    needed = {"step", "momentum", "average"} - optional_keys
    required = {p: needed for _, p in members(optimizer) if p.requires_grad and not is_lazy(p)}
    names = {parameter: name for name, parameter in index.named_parameters()}

    def finish() -> None:
        stores.load(run.factors, shared)
        _load_measured(optimizer, run, shared)
        run.averages = averages

    return saving.Checked(*saving.read_groups(optimizer, saved, BOUNDS, required, names), finish)


def pack(optimizer: Optimizer, run: Run) -> tuple[dict[Tensor, Entry], dict[str, Any]]:
    """For a pickle: torch's `state`, and the rest. Each view would take its whole buffer along."""

    def copied(entry: Entry) -> Entry:
        return {key: item.clone() if torch.is_tensor(item) else item for key, item in entry.items()}

    state = {p: copied(e or optimizer.state[p]) for p, e in _entries(optimizer, run).items()}
    factors, measured = _measured(run)
    return defaultdict(dict, state), measured | {
        "estimator": stores.pack(run.factors, factors),
        "share": run.share,
        "evaluating": run.averages.evaluating,
        "buffers": {name: copied(entry) for name, entry in run.averages.buffers.items()},
        "names": run.membership.names,
        "whole": run.membership.trains_all,
    }


def unpack(optimizer: Optimizer, packed: dict[str, Any]) -> Callable[[Optimizer], Run]:
    """A function that gives the run, as in `store.saving.unpack`."""
    groups = optimizer.param_groups
    packed = formats.upgraded_pickle(packed, [optimizer.defaults, *groups])
    store = packed["estimator"]

    def build() -> RunningFactors:
        net, settings = store["net"], settings_of(store["options"])
        index = (
            BareIndex(groups, settings)
            if net is None
            else MatrixIndex(net, settings, store["layer_types"])
        )
        return RunningFactors(index, settings, store["state"]["seed"])

    factors = stores.unpack(store, build)

    def restored(optimizer: Optimizer) -> Run:
        membership = Membership.of(factors().index.net, packed["whole"])
        membership.names = packed["names"] or membership.names
        run = Run(factors(), membership, packed["share"])
        run.averages = Averages(packed["evaluating"], packed["buffers"])
        _load_measured(optimizer, run, packed)
        return run

    return restored
