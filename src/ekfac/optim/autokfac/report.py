"""AutoKFAC's `summary()` and `stats()`. Neither changes anything."""

import math
from collections.abc import Mapping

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
    FIRST_SCALARS,
    MATRIX,
    SIDES,
    UNDECIDED,
    Scalars,
    basis_shapes,
    is_vocabulary,
    matrix_shape,
)
from ekfac.optim.autokfac.step_size import trust_limit
from ekfac.summary import LayerSummary, ParameterSummary, Summary, layer_figures


def summary(optimizer: Optimizer, run: Run) -> Summary:
    """Describes each parameter of the net and of the groups."""
    steps, reasons = run.counts(optimizer)[0], run.model.reasons if run.model else {}
    groups = [dict(group) for group in optimizer.param_groups]
    step_size.track_peaks(groups)
    options = step_size.group_options(groups, weights_by_group(groups), steps + 1)
    places = {p: place for place, group in enumerate(groups) for p in group["params"]}
    layers, skipped, parameters = {}, {}, {}
    for parameter, name in _all_names(optimizer, run).items():
        if is_lazy(parameter):
            continue
        if not (parameter.requires_grad and parameter in places):
            parameters[name] = ParameterSummary("not trained", 0.0)
            if parameter.requires_grad:
                skipped[name] = "it is in no parameter group"
            continue
        entry = optimizer.state.get(parameter, {})
        if reason := _reason_for_adam(parameter, entry.get("rule", UNDECIDED), reasons):
            skipped[name] = reason
        else:
            layers[name.removesuffix(".weight")] = _layer(parameter, run.settings.max_factor_dim)
        rate = _next_rate(parameter, entry, options[2 * places[parameter] + (not reason)], steps)
        parameters[name] = ParameterSummary("Adam" if reason else "curvature from gradients", rate)
    return Summary(layers, skipped, parameters)


def _reason_for_adam(parameter: Tensor, rule: int, reasons: Mapping[Tensor, str | None]) -> str:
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


def _next_rate(
    parameter: Tensor, entry: Mapping[str, Tensor], options: step_size.Options, steps: int
) -> float:
    """Works out the parameter's next rate as a step would, unless a refresh changes it first."""
    known = [key for key in Scalars._fields if key in entry and not entry[key].is_meta]
    values = read_together([entry[key] for key in known])
    numbers = FIRST_SCALARS | dict(zip(known, values, strict=True))
    if not numbers["size"]:
        # The norm of a sharded parameter would need a collective, and one rank may ask alone.
        is_plain = not (is_sharded(parameter) or parameter.is_meta)
        norm = float(torch.linalg.vector_norm(parameter.detach())) if is_plain else 0.0
        numbers["size"] = step_size.full_size(parameter, norm, bool(options.is_matrix))
    rows = [*(numbers | {"clock": steps + 1}).values(), *map(float, options)]
    vectors = torch.tensor(rows, dtype=torch.float64, device="cpu")[:, None]
    state, own = Scalars(*vectors[: len(numbers)]), step_size.Options(*vectors[len(numbers) :])
    return max(map(float, step_size.rates(state, own)))


def figures(optimizer: Optimizer, run: Run) -> dict[str, float]:
    """Returns the figures of `stats()`."""
    (steps, skipped), plan, names = run.counts(optimizer), run.plan, _all_names(optimizer, run)
    found, limit, calm, pull, weights = dict[str, float](), 1.0, 1.0, 0.0, 0
    if plan is not None:
        # The pull and the rates are negative where a group maximises.
        first, largest = plan.members[0].entry, step_size.Options(*plan.options).pull.abs().max()
        limit, calm, pull = read_together([trust_limit(first["excess"]), first["calm"], largest])
        norms = read_together([member.entry["weight_norm"] for member in plan.members])
        rates, slopes, gradient_norms = plan.last_step
        rows = torch.stack([rates.abs(), plan.totals(slopes), gradient_norms], 1).tolist()
        for member, weight_norm, (rate, slope, norm) in zip(plan.members, norms, rows, strict=True):
            if member.entry["rule"] == MATRIX and member.parameter in names:
                weights += (elements := member.parameter.numel())
                root, name = math.sqrt(elements), names[member.parameter].removesuffix(".weight")
                if norm:
                    found |= layer_figures(name, rate, weight_norm / root, slope / norm / root)
    trainable = sum(p.numel() for p in names if p.requires_grad and not is_lazy(p))
    skipped += run.skips.total
    counts = {"steps": steps, "skipped_steps": skipped, "refreshes": run.refreshes}
    pace = step_size.schedule(max(steps, 1)) * limit * calm
    factors = {"pace": pace, "limit": limit, "calm": calm, "pull": pull}
    overall = counts | {"curvature_share": weights / max(trainable, weights, 1)} | factors
    return {key: float(value) for key, value in (overall | found).items()}


def _all_names(optimizer: Optimizer, run: Run) -> dict[Tensor, str]:
    return (run.model.names if run.model else {}) | run.names(optimizer)
