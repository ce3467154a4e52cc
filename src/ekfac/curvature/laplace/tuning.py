"""Choosing the prior, the noise and the temperature. docs/curvature.md gives the reasons."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from ekfac.curvature.laplace import held_out as passes
from ekfac.curvature.laplace.posterior import Posterior, split
from ekfac.curvature.laplace.temperature import Temperature, likeliest, safe_floor, within_budget
from ekfac.curvature.laplace.totals import Totals
from ekfac.distributed.shards import is_sharded

_POWER = 10  # of the share of the targets that is determined, for the share that a net has fitted
_NEAR_ENOUGH = 0.03  # for the outputs' noises. So large an error adds 0.001 to the loss
_MOST_SWEEPS = 2
_PRIOR_FACTORS = (1.0, 10.0, 1e2, 1e3, 1e6)  # that held-out data chooses among
_WORTHWHILE = 0.003  # a gain in held-out loss, for which error bars may widen less with distance
_LEAST_SQUARE = 1e-30


def _at_most_evidence(
    posterior: Posterior, per_layer: bool, tunes_noise: bool
) -> tuple[Posterior, float]:
    """Also the share of a Gaussian's targets that the weights are free to fit."""
    evidence = posterior.evidence()
    start = {name: float(value) for name, value in posterior.precisions().items()}
    found, scale = evidence.maximise(start, posterior.scale, per_layer, tunes_noise)
    prior = found if per_layer else next(iter(found.values()))
    targets = float(posterior.fitted.totals.targets.sum())
    share = min(evidence.determined(found, scale) / max(targets, 1), 1)
    return replace(posterior, prior=prior, scale=scale), share


def prior_alone(posterior: Posterior, per_layer: bool, held_out: Iterable[Any] | None) -> Posterior:
    """The noise stays as it is. `held_out` is a regression's."""
    posterior, _ = _at_most_evidence(posterior, per_layer, tunes_noise=False)
    if held_out is None:
        return posterior
    passes.totals_of(posterior, held_out)  # which raises if the data cannot serve
    return _likeliest_regression(posterior, held_out, tunes_noise=False)


def regression(
    posterior: Posterior, per_layer: bool, calibrates: bool, held_out: Iterable[Any] | None
) -> Posterior:
    """With the noise tuned too."""
    unseen = None if held_out is None else passes.totals_of(posterior, held_out)
    posterior, share = _at_most_evidence(posterior, per_layer, tunes_noise=True)
    has_several = posterior.fitted.totals.outputs > 1
    for _ in range(_MOST_SWEEPS * (has_several and posterior.fitted.loaders is not None)):
        fitted = _fitted_share(posterior, share)
        scale, ratios = split(_squares(posterior.fitted.totals, fitted, unseen).sqrt())
        before, posterior = posterior, posterior.with_ratios(ratios, _NEAR_ENOUGH) or posterior
        if posterior.unit is before.unit:
            break
        posterior, share = _at_most_evidence(replace(posterior, scale=scale), per_layer, True)
    if calibrates and not _is_linear(posterior):
        posterior = posterior.widened(_shrinkage(posterior, share))
    return posterior if held_out is None else _likeliest_regression(posterior, held_out, True)


def _is_linear(posterior: Posterior) -> bool:
    """One layer, and nothing else that was trained: the evidence then counts its weights aright."""
    return len(posterior.unit.layers) == 1 and not posterior.unit.skipped


def _fitted_share(posterior: Posterior, share: float) -> float:
    return 0.0 if _is_linear(posterior) and share < 0.9 else share**_POWER


def _squares(training: Totals, fitted: float, unseen: Totals | None) -> Tensor:
    """Each output's squared error, up to a common factor.

    The training errors say the less of it, the more of the targets the net has fitted.
    """
    errors = training.squared_errors.clamp(min=_LEAST_SQUARE)
    found = errors ** (1 - fitted) * training.variances.fmax(errors) ** fitted
    if unseen is not None:
        found = unseen.squared_errors.clamp(min=_LEAST_SQUARE).where(unseen.targets > 0, found)
    return found.nan_to_num(float(found.log().nanmean().exp()))  # for an output without targets


def _shrinkage(posterior: Posterior, share: float) -> float:
    """From the evidence's squared noise, error / (1 - g), to error / (1 - g¹⁰) / √(1 + g)."""
    factor = 1 / sum(share**power for power in range(_POWER)) / math.sqrt(1 + share)
    totals = posterior.fitted.totals
    # Predictions are seldom further off than the targets' mean would be.
    most = (
        totals.variances.maximum(totals.squared_errors) / (posterior.scale * posterior.ratios) ** 2
    )
    most = most[most > 0] / (1 + share)
    return min(factor, float(most.log().mean().exp())) if len(most) else factor


def _likeliest_regression(
    posterior: Posterior, held_out: Iterable[Any], tunes_noise: bool
) -> Posterior:
    squares, logarithms = passes.standardised(posterior, held_out, _PRIOR_FACTORS)
    squares = squares.clamp(min=_LEAST_SQUARE)
    losses = ((squares.log() if tunes_noise else squares) + logarithms) / 2
    best = int((losses <= losses.min() + _WORTHWHILE).int().argmax())
    posterior = posterior.with_prior_times(_PRIOR_FACTORS[best])
    least = _LEAST_SQUARE / posterior.scale**2  # a flawless net's variance must not round to 0
    return posterior.widened(max(float(squares[best]), least)) if tunes_noise else posterior


def temperature(
    posterior: Posterior, held_out: Iterable[Any] | None, known: Temperature | None
) -> Temperature:
    """`known` is one that was chosen under the same prior."""
    if held_out is not None:
        count = float(passes.totals_of(posterior, held_out).targets.sum())
        return likeliest(passes.held_out_targets(posterior, held_out, count))
    floor = safe_floor(posterior.fitted.totals)
    can_run = not any(map(is_sharded, posterior.anchor.net.parameters()))
    has_examples = posterior.fitted.reservoir.items and can_run
    if has_examples and (training := passes.training_targets(posterior)) is not None:
        return within_budget(floor, training)
    return known or Temperature(floor, 0.0)
