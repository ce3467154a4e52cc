"""AutoKFAC's `summary()` and `stats()`. Neither changes anything."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.distributed.shards import is_sharded
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.buckets import weights_by_group
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.state import (
    DEFAULTS,
    FIRST_SCALARS,
    MATRIX,
    SIDES,
    UNDECIDED,
    Scalars,
    basis_shapes,
    is_vocabulary,
    matrix_shape,
    rule_of,
)
from ekfac.optim.autokfac.step_size import trust_limit
from ekfac.optim.common import Entry, Group
from ekfac.summary import (
    LayerSummary,
    ParameterSummary,
    Summary,
    layer_figures,
    state_size_line,
    weight_counts_line,
)


class _NextStep(NamedTuple):
    """A parameter's coming step, unless a refresh changes it first. See `step_size.rates`."""

    group: int
    is_matrix: bool
    own: float
    floor: float
    limit: float
    calm: float

    @property
    def rate(self) -> float:
        return max(self.own, self.floor)


def summary(optimizer: Optimizer, run: Run) -> Summary:
    """Describes each parameter of the net and of the groups."""
    steps, reasons = run.counts(optimizer)[0], run.model.reasons if run.model else {}
    groups = [dict(group) for group in optimizer.param_groups]
    step_size.track_peaks(groups)
    options = step_size.group_options(groups, weights_by_group(groups), steps + 1)
    places = {p: place for place, group in enumerate(groups) for p in group["params"]}
    names = {p: name for p, name in _all_names(optimizer, run).items() if not is_lazy(p)}
    trained = {p: optimizer.state.get(p, {}) for p in names if p.requires_grad and p in places}
    for_adam = {p: _reason_for_adam(p, rule_of(entry), reasons) for p, entry in trained.items()}
    rows = {p: 2 * places[p] + (not reason) for p, reason in for_adam.items()}
    coming = _next_steps(trained, rows, options, steps)

    layers, skipped, parameters = {}, {}, {}
    for parameter, name in names.items():
        if parameter not in trained:
            parameters[name] = ParameterSummary("not trained", 0.0)
            if parameter.requires_grad:
                skipped[name] = "it is in no parameter group"
            continue
        if reason := for_adam[parameter]:
            skipped[name] = reason
        else:
            layers[name.removesuffix(".weight")] = _layer(parameter, run.settings.max_factor_dim)
        rule = "Adam" if reason else "curvature from gradients"
        parameters[name] = ParameterSummary(rule, coming[parameter].rate)

    overview = []
    for place, group in enumerate(groups):
        if own := [step for step in coming.values() if step.group == place]:
            overview += _about_a_group(place, group, options[2 * place], own, steps + 1)
    counts = {
        "take a preconditioned step": sum(p.numel() for p in trained if not for_adam[p]),
        "take Adam's step": sum(p.numel() for p in trained if for_adam[p]),
        "are not trained": sum(p.numel() for p in names if p not in trained),
    }
    size = sum(_state_bytes(p, groups[places[p]], run) for p in trained)
    holds = f"It holds {'a' if run.keeps_average else 'no'} weight average."
    overview += [weight_counts_line(counts), state_size_line(size, trained, holds)]
    return Summary(layers, skipped, parameters, tuple(overview))


def _about_a_group(
    place: int, group: Group, options: step_size.GroupOptions, own: list[_NextStep], step: int
) -> list[str]:
    """Says what a group's `lr` comes to in the next step, and which rule decides that."""
    kinds = {"moves its matrices by {} (root mean square)": True, "gives Adam a rate of {}": False}
    effects = [
        phrase.format(_span(rates))
        for phrase, is_matrix in kinds.items()
        if (rates := [each.rate for each in own if each.is_matrix == is_matrix])
    ]
    lr, multiplier, first = float(group["lr"]), group["step_multiplier"], own[0]
    said = f"Group {place}: in step {step}, lr={lr:g} {' and '.join(effects)}."
    if not (lr and multiplier):
        return [said]
    relative, highest = float(options.relative_rate), float(options.highest_rate)
    factors = {"warm-up and decay": step_size.schedule(step), "overshoot": first.calm}
    if group["peak"] is None:  # The group is from format 1 or 2.
        factors = {"overshoot": first.calm, "lr / 0.001": lr / DEFAULTS["lr"]}
    elif highest < first.limit * relative:
        factors["lr / 0.001"] = highest / multiplier
    else:
        factors |= {"trust region": first.limit, "lr / peak": relative / multiplier}
    factors["step_multiplier"] = multiplier
    shown = [f"{value:.2g} ({name})" for name, value in factors.items() if f"{value:.2g}" != "1"]
    formula = " x ".join(["the full size for its fan-in", *shown])
    at_floor = sum(each.floor > each.own for each in own)
    if at_floor == len(own):
        return [said, "  That is AdamW's step at this lr, which is larger than AutoKFAC's own."]
    floor = f" For {at_floor} of {len(own)} parameters it is AdamW's at this lr, which is larger."
    return [said, f"  Each step is {formula}.{floor if at_floor else ''}"]


def _span(values: list[float]) -> str:
    return " to ".join(dict.fromkeys(f"{value:.2g}" for value in (min(values), max(values))))


def _state_bytes(parameter: Tensor, group: Group, run: Run) -> int:
    """Returns the size that a parameter's entry has, or will have, without its few scalars."""
    dtype = working_dtype(parameter.dtype)
    bases = basis_shapes(parameter, run.settings.max_factor_dim)
    copies = 2 + group["amsgrad"] + (dtype != parameter.dtype) + run.keeps_average
    return (copies * parameter.numel() + sum(map(math.prod, bases.values()))) * dtype.itemsize


def _reason_for_adam(parameter: Tensor, rule: int, reasons: Mapping[Tensor, str | None]) -> str:
    """Returns why a parameter takes Adam's step, or "" if it steps as a matrix."""
    if matrix_shape(parameter) is None:
        return "it is not a matrix, so it takes Adam's step"
    if parameter in reasons:
        return reasons[parameter] or ""
    is_table = is_vocabulary(parameter) if rule == UNDECIDED else rule != MATRIX
    return "its shape or its gradient is a lookup table's, so it takes Adam's step" * is_table


def _layer(parameter: Tensor, max_factor_dim: int) -> LayerSummary:
    count, *widths = matrix_shape(parameter) or (0, 0, 0)
    shapes = basis_shapes(parameter, max_factor_dim)
    output, input = (
        (count, width, width) if f"{side}_factor" in shapes else (count, width)
        for side, width in zip(SIDES, widths, strict=True)
    )
    elements = parameter.numel() + sum(map(math.prod, shapes.values()))
    return LayerSummary(input, output, elements * working_dtype(parameter.dtype).itemsize)


def _next_steps(
    entries: Mapping[Tensor, Entry],
    rows: Mapping[Tensor, int],
    options: Sequence[step_size.GroupOptions],
    steps: int,
) -> dict[Tensor, _NextStep]:
    """Works out the rates as a step would. `rows` gives each parameter's place in `options`."""
    if not entries:
        return {}
    known = {
        (p, key): entry[key]
        for p, entry in entries.items()
        for key in Scalars._fields
        if key in entry and not entry[key].is_meta
    }
    # The norm of a sharded parameter would need a collective, and one rank may ask alone.
    for p in (p for p in entries if not (is_sharded(p) or p.is_meta)):
        known[p, "norm"] = torch.linalg.vector_norm(p.detach(), dtype=working_dtype(p.dtype))
    read = dict(zip(known, read_together(list(known.values())), strict=True))
    by_row, columns = [list(map(float, each)) for each in options], []
    for p in entries:
        numbers = {key: read.get((p, key), first) for key, first in FIRST_SCALARS.items()}
        if not numbers["size"]:
            numbers["size"] = step_size.full_size(p, read.get((p, "norm"), 0), bool(rows[p] % 2))
        columns.append([*(numbers | {"clock": steps + 1}).values(), *by_row[rows[p]]])
    table, scalars = torch.tensor(columns, dtype=torch.float64, device="cpu").T, len(FIRST_SCALARS)
    state = Scalars(*table[:scalars])
    own, floor = step_size.rates(state, step_size.GroupOptions(*table[scalars:]))
    found = torch.stack([own, floor, trust_limit(state.excess), state.calm], 1).tolist()
    pairs = zip(entries, found, strict=True)
    return {p: _NextStep(rows[p] // 2, bool(rows[p] % 2), *each) for p, each in pairs}


def figures(optimizer: Optimizer, run: Run) -> dict[str, float]:
    """Returns the figures of `stats()`."""
    (steps, skipped), plan, names = run.counts(optimizer), run.plan, _all_names(optimizer, run)
    found, limit, calm, extra_decay, weights = dict[str, float](), 1.0, 1.0, 0.0, 0
    if plan is not None:
        # The extra decay and the rates are negative in a group that maximises.
        first, largest = (
            plan.members[0].entry,
            step_size.GroupOptions(*plan.options).extra_decay.abs().max(),
        )
        limit, calm, extra_decay = read_together(
            [trust_limit(first["excess"]), first["calm"], largest]
        )
        norms = read_together([member.entry["weight_norm"] for member in plan.members])
        rates, slopes, gradient_norms = plan.last_step
        rows = torch.stack([rates.abs(), plan.totals(slopes), gradient_norms], 1).tolist()
        for member, weight_norm, (rate, slope, norm) in zip(plan.members, norms, rows, strict=True):
            if member.is_matrix and member.parameter in names:
                weights += (elements := member.parameter.numel())
                root, name = math.sqrt(elements), names[member.parameter].removesuffix(".weight")
                if norm:
                    found |= layer_figures(name, rate, weight_norm / root, slope / norm / root)
    trainable = sum(p.numel() for p in names if p.requires_grad and not is_lazy(p))
    skipped += run.skips.total
    counts = {"steps": steps, "skipped_steps": skipped, "refreshes": run.refreshes}
    pace = step_size.schedule(max(steps, 1)) * limit * calm
    factors = {"pace": pace, "limit": limit, "calm": calm, "pull": extra_decay}
    overall = counts | {"curvature_share": weights / max(trainable, weights, 1)} | factors
    return {key: float(value) for key, value in (overall | found).items()}


def _all_names(optimizer: Optimizer, run: Run) -> dict[Tensor, str]:
    return (run.model.names if run.model else {}) | run.names(optimizer)
