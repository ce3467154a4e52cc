"""Choosing a posterior's prior, its noise and its temperature.

The evidence is maximised first. That alone is often badly calibrated, so a second stage follows:

- A classifier divides its logits by a `Temperature` that grows with their variance. With held-out
  data, it is the one with the lowest loss there. Otherwise it is the steepest that raises the
  training loss by only a small budget.
- A regression's noise is rescaled, since the evidence overestimates it when a net has about as many
  effective parameters as there are targets. Held-out data sets it directly.

The constants were fitted on other nets than those that the calibration benchmark reports.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.curvature.data.batches import LoaderBatch
from ekfac.curvature.laplace.fitting import Totals
from ekfac.curvature.laplace.posterior import Posterior, split
from ekfac.curvature.passes.sweep import Sweep
from ekfac.distributed.shards import device_of, is_sharded

# The temperature of a classifier

# The floor alone may raise the training loss by the first of these, and the whole temperature by
# the second.
_FLOOR_BUDGET, _BUDGET = 0.005, 0.008
_UNSEEN = 4.0  # An unseen example may have this many times a training example's variance.
_MIN_LOSS = 1e-8  # A smaller loss is rounding.
# Losses are tabulated at these logarithms of the temperature.
_LOWEST, _STEP, _STEPS = -2.0, 0.1, 71
_TABLE_ELEMENTS = 2**22


@dataclass(frozen=True)
class Temperature:
    """The divisor max(floor, slope × √v), for a target whose logits have the variance v."""

    floor: float
    slope: float

    def __call__(self, logit_variances: Tensor) -> Tensor:
        return (self.slope**2 * logit_variances).clamp(min=self.floor**2).sqrt()


class Targets(NamedTuple):
    """What the choice of a temperature needs to know about some targets, on the CPU."""

    losses: Tensor  # The table of losses, (target, temperature).
    logit_variances: Tensor
    margins: Tensor  # By how much the top class's logit leads.

    @classmethod
    @torch.no_grad()
    def of(cls, prediction: Prediction, logit_variances: Tensor) -> "Targets":
        """Tabulates the targets that have a label and whose variance was computed."""
        chosen = prediction.live_among(logit_variances.isfinite() & prediction.losses().isfinite())
        logits, labels = prediction.values[chosen].to(logit_variances), prediction.labels[chosen]
        temperatures = (torch.arange(_STEPS).to(logits) * _STEP + _LOWEST).exp()
        losses = []
        for some in temperatures.split(max(_TABLE_ELEMENTS // max(logits.numel(), 1), 1)):
            cooled = logits / some.view(-1, *[1] * logits.ndim)
            repeated = labels.expand(len(some), *labels.shape)
            losses.append(Prediction(prediction.likelihood, cooled, None, repeated).losses())
        margins = logits.abs() if logits.ndim == 1 else -logits.topk(2).values.diff()[:, 0]
        return cls(
            *(t.cpu().double() for t in (torch.cat(losses).T, logit_variances[chosen], margins))
        )

    @classmethod
    def joined(cls, parts: Sequence["Targets"]) -> "Targets":
        return cls(*map(torch.cat, zip(*parts, strict=True)))

    def loss(self, temperatures: Tensor) -> Tensor:
        """Returns the interpolated mean loss for each column of temperatures, (target, choice)."""
        places = ((temperatures.log() - _LOWEST) / _STEP).clamp(0, _STEPS - 1.001)
        below, above = (self.losses.gather(1, places.long() + step) for step in (0, 1))
        return below.lerp(above, places.frac()).mean(0)

    def slopes(self, count: int) -> Tensor:
        """Returns candidate slopes, from one that affects no target to one that affects most."""
        deviations = self.logit_variances.sqrt().clamp(min=1e-15)
        least, most = 0.05 / deviations.max(), 50 / deviations.median()
        return torch.linspace(least.log(), most.log(), count, device="cpu").exp().double()


def safe_floor(totals: Totals) -> float:
    """Returns the highest temperature that is sure to keep the training loss within its budget.

    The loss rises most if all targets have the same loss, and all wrong classes have equal odds. A
    temperature T takes those odds to their T-th root.
    """
    loss = max(float(totals.losses.sum() / totals.targets.sum()), _MIN_LOSS)
    now, allowed = (
        math.expm1(min(x, 50)) / (totals.classes - 1) for x in (loss, loss + _FLOOR_BUDGET)
    )
    return math.log(now) / math.log(allowed) if allowed < 0.5 else 1.0


def within_budget(floor: float, training: Targets) -> Temperature:
    """Returns the temperature with the steepest slope that the training loss allows."""
    plain = training.loss(torch.ones_like(training.logit_variances)[:, None])
    # A net with no training loss is overconfident, or flawless. Any other may be underconfident, so
    # it must also stay within its budget on examples that are less familiar than these.
    logit_variances = training.logit_variances * _UNSEEN ** (plain / (plain + _BUDGET))
    slopes = training.slopes(256)
    losses = training.loss((slopes * logit_variances.sqrt()[:, None]).clamp(min=floor))
    allowed = slopes[(losses <= plain + _BUDGET).cumprod(0).bool()]
    return Temperature(floor, float(allowed[-1]) if len(allowed) else 0.0)


def best_on_held_out(held_out: Targets) -> Temperature:
    """Returns the temperature with the lowest held-out loss.

    It counts half a mistake more than it sees. Otherwise data without any would drive it to zero.
    """
    floors = torch.arange(_LOWEST, _LOWEST + _STEP * _STEPS, _STEP / 4, device="cpu").double().exp()
    found = []
    for slope in [0.0, *held_out.slopes(32).tolist()]:
        temperatures = floors.maximum(slope * held_out.logit_variances.sqrt()[:, None])
        penalty = (held_out.margins[:, None] / temperatures).mean(0) / (2 * len(temperatures))
        loss, best = (held_out.loss(temperatures) + penalty).min(0)
        found.append((float(loss), slope, float(floors[best])))
    _, slope, floor = min(found)
    return Temperature(floor, slope)


# Passes over labelled examples

# A batch gets at most this many backward passes. An example's further targets are left out.
_MAX_PASSES = 64
_ENOUGH_TARGETS = 2048  # This many training targets are enough.
_MAX_TARGETS = 2**14  # At most this many held-out targets are used, evenly spread.


@contextmanager
def _naming_held_out() -> Iterator[None]:
    """Re-raises an error from the net as one that names the argument `held_out`."""
    try:
        yield
    except (IndexError, RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"held_out must have batches like those that the posterior was fitted on: {error}"
        ) from error


def totals_of(posterior: Posterior, held_out: Iterable[Any]) -> Totals:
    """Returns the held-out data's totals, or raises if it is unusable.

    It needs no backward pass.
    """
    outputs = posterior.fitted.totals.outputs
    found: Totals | None = None
    with posterior.linearising(is_labelled=True) as (sweep, _), _naming_held_out():
        for item in sweep.items(held_out, ""):
            if (forward := sweep.forward(item, by_example=False)).examples:
                totals = Totals.of(forward, outputs if outputs > 1 else None, True)
                found = totals + found
    if found is None or not found.targets.sum():
        raise ValueError(
            "held_out is empty, or has no finite target: give it some, or leave it out"
        )
    return found.pooled() if outputs == 1 else found


def training_targets(posterior: Posterior) -> Targets | None:
    """Returns targets from the reservoir, or None if it has none."""
    device, found = device_of(next(posterior.anchor.net.parameters())), list[Targets]()
    items = (item.map(lambda t: t.to(device)) for item in posterior.fitted.reservoir.items)
    with closing(_targets(posterior, lambda _: items)) as parts:
        for part in parts:
            found.append(part)
            if sum(len(each.logit_variances) for each in found) >= _ENOUGH_TARGETS:
                break
    return Targets.joined(found) if any(len(each.logit_variances) for each in found) else None


def held_out_targets(posterior: Posterior, held_out: Iterable[Any], count: float) -> Targets:
    """Returns evenly spread targets from held-out data that has `count` of them."""
    stride, seen, found = int(count // _MAX_TARGETS) + 1, 0, []
    for part in _targets(posterior, lambda sweep: sweep.items(held_out, "")):
        found.append(Targets(*(rows[-seen % stride :: stride].clone() for rows in part)))
        seen += len(part.logit_variances)
    if not seen:
        raise ValueError("held_out has no target among those that were tried: give it more")
    return Targets.joined(found)


def _targets(
    posterior: Posterior, items: Callable[[Sweep], Iterable[LoaderBatch]]
) -> Generator[Targets, None, None]:
    with posterior.linearising(is_labelled=True) as (sweep, linearise):
        for item in items(sweep):
            if (forward := sweep.forward(item, by_example=True)).examples:
                prediction = forward.prediction(needs_labels=True)
                yield Targets.of(prediction, linearise(forward, 1).logit_variances(_MAX_PASSES))


def standardised(
    posterior: Posterior, held_out: Iterable[Any], factors: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """Returns the means of error² / variance and of log variance, for each factor on the prior."""
    sums = torch.zeros(len(factors), 3, dtype=torch.float64, device="cpu")
    noises = (posterior.scale * posterior.ratios) ** 2
    with posterior.linearising(is_labelled=True) as (sweep, linearise):
        items = sweep.items(held_out, "")
        for item, row, factor in ((item, *each) for item in items for each in enumerate(factors)):
            if not (forward := sweep.forward(item, by_example=True)).examples:
                continue
            prediction = forward.prediction(needs_labels=True)
            variances = linearise(forward, factor).variances(_MAX_PASSES)
            variances = variances + (noises if posterior.fitted.ratios else noises[0]).to(variances)
            squares = 2 * prediction.losses().detach() / variances
            live = prediction.live_among(squares.isfinite())
            found = (t.where(live, 0).sum() for t in (squares, variances.log(), live.to(squares)))
            sums[row] += torch.stack(list(found)).cpu()
    return sums[:, 0] / sums[:, 2], sums[:, 1] / sums[:, 2]


# The prior and the noise

_FITTED_POWER = (
    # Let g be the effective number of parameters for each target. A net is taken to have fitted the
    # fraction g¹⁰ of the noise in its targets.
    10
)
_NEAR_ENOUGH = 0.03  # The outputs' noises need only be this exact, which adds 0.001 to the loss.
_MAX_SWEEPS = 2
_PRIOR_FACTORS = (1.0, 10.0, 1e2, 1e3, 1e6)  # Held-out data chooses among these.
# A stronger prior makes error bars grow less far from the data. So it is chosen only if it lowers
# the held-out loss by more than this.
_WORTHWHILE = 0.003
_MIN_SQUARE = 1e-30


def _at_max_evidence(
    posterior: Posterior, per_layer: bool, tunes_noise: bool
) -> tuple[Posterior, float]:
    """Returns the posterior with the highest evidence, and its effective parameters per target."""
    evidence = posterior.evidence()
    start = {name: float(value) for name, value in posterior.precisions().items()}
    found, scale = evidence.maximise(start, posterior.scale, per_layer, tunes_noise)
    prior = found if per_layer else next(iter(found.values()))
    targets = float(posterior.fitted.totals.targets.sum())
    fraction = min(evidence.determined(found, scale) / max(targets, 1), 1)
    return replace(posterior, prior=prior, scale=scale), fraction


def prior_alone(posterior: Posterior, per_layer: bool, held_out: Iterable[Any] | None) -> Posterior:
    """Tunes the prior, and leaves the noise. Only a regression passes `held_out`."""
    posterior, _ = _at_max_evidence(posterior, per_layer, tunes_noise=False)
    if held_out is None:
        return posterior
    totals_of(posterior, held_out)  # This raises if the data is unusable.
    return _calibrated_regression(posterior, held_out, tunes_noise=False)


def regression(
    posterior: Posterior, per_layer: bool, calibrates: bool, held_out: Iterable[Any] | None
) -> Posterior:
    """Tunes a regression's prior and noise, sweeping again if the outputs' ratios change."""
    unseen = None if held_out is None else totals_of(posterior, held_out)
    posterior, fraction = _at_max_evidence(posterior, per_layer, tunes_noise=True)
    has_several = posterior.fitted.totals.outputs > 1
    for _ in range(_MAX_SWEEPS * (has_several and posterior.fitted.loaders is not None)):
        fitted = _fitted_fraction(posterior, fraction)
        scale, ratios = split(_squared_errors(posterior.fitted.totals, fitted, unseen).sqrt())
        before, posterior = posterior, posterior.with_ratios(ratios, _NEAR_ENOUGH) or posterior
        if posterior.unit is before.unit:
            break
        posterior, fraction = _at_max_evidence(replace(posterior, scale=scale), per_layer, True)
    if calibrates and not _is_linear(posterior):
        posterior = posterior.widened(_shrinkage(posterior, fraction))
    return posterior if held_out is None else _calibrated_regression(posterior, held_out, True)


def _is_linear(posterior: Posterior) -> bool:
    """Returns whether one layer is all that was trained. The evidence is then exact."""
    return len(posterior.unit.layers) == 1 and not posterior.unit.skipped


def _fitted_fraction(posterior: Posterior, fraction: float) -> float:
    return 0.0 if _is_linear(posterior) and fraction < 0.9 else fraction**_FITTED_POWER


def _squared_errors(training: Totals, fitted: float, unseen: Totals | None) -> Tensor:
    """Estimates each output's squared error on new data, up to a common factor.

    The more of the targets the net has `fitted`, the less its training errors say. The estimate
    then moves towards the targets' variance.
    """
    errors = training.squared_errors.clamp(min=_MIN_SQUARE)
    found = errors ** (1 - fitted) * training.variances.fmax(errors) ** fitted
    if unseen is not None:
        found = unseen.squared_errors.clamp(min=_MIN_SQUARE).where(unseen.targets > 0, found)
    # This fills in outputs without targets.
    return found.nan_to_num(float(found.log().nanmean().exp()))


def _shrinkage(posterior: Posterior, fraction: float) -> float:
    """Returns the factor that calibrates the evidence's squared noise, for the `fraction` g.

    The evidence gives error / (1 − g), and the calibrated value is error / (1 − g¹⁰) / √(1 + g).
    """
    factor = 1 / sum(fraction**power for power in range(_FITTED_POWER)) / math.sqrt(1 + fraction)
    totals = posterior.fitted.totals
    # Predictions are seldom further off than the targets' mean would be.
    most = (
        totals.variances.maximum(totals.squared_errors) / (posterior.scale * posterior.ratios) ** 2
    )
    most = most[most > 0] / (1 + fraction)
    return min(factor, float(most.log().mean().exp())) if len(most) else factor


def _calibrated_regression(
    posterior: Posterior, held_out: Iterable[Any], tunes_noise: bool
) -> Posterior:
    """Returns the posterior whose prior, and perhaps noise, fit the held-out data best."""
    squares, logarithms = standardised(posterior, held_out, _PRIOR_FACTORS)
    squares = squares.clamp(min=_MIN_SQUARE)
    losses = ((squares.log() if tunes_noise else squares) + logarithms) / 2
    best = int((losses <= losses.min() + _WORTHWHILE).int().argmax())
    posterior = posterior.with_prior_times(_PRIOR_FACTORS[best])
    least = _MIN_SQUARE / posterior.scale**2  # A flawless net's variance must not round to 0.
    return posterior.widened(max(float(squares[best]), least)) if tunes_noise else posterior


def choose_temperature(
    posterior: Posterior, held_out: Iterable[Any] | None, known: Temperature | None
) -> Temperature:
    """Returns a classifier's temperature.

    Args:
        known: One that was chosen under the same prior. It is kept if there is no data to choose
            by.
    """
    if held_out is not None:
        count = float(totals_of(posterior, held_out).targets.sum())
        return best_on_held_out(held_out_targets(posterior, held_out, count))
    floor = safe_floor(posterior.fitted.totals)
    can_run = not any(map(is_sharded, posterior.anchor.net.parameters()))
    has_examples = posterior.fitted.reservoir.items and can_run
    if has_examples and (training := training_targets(posterior)) is not None:
        return within_budget(floor, training)
    return known or Temperature(floor, 0.0)
