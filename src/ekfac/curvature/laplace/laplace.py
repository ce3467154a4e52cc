"""`Laplace`, the public class, and its saved form."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from glob import escape
from typing import Any, Literal, Self, Unpack

import torch
from torch import Tensor, nn

from ekfac.capture.batch_size import tensors_in
from ekfac.curvature.data.batches import LoaderBatch, require_loader
from ekfac.curvature.fit import Estimate, Samples, check_samples
from ekfac.curvature.laplace import tuning
from ekfac.curvature.laplace.fitting import Fitted, Fitter, Totals, require_length
from ekfac.curvature.laplace.linearised import Linearised
from ekfac.curvature.laplace.posterior import Anchor, Posterior, split
from ekfac.curvature.laplace.prediction import (
    TWICE_DIFFERENTIABLE,
    HeadMoments,
    Inputs,
    LastLayer,
    buffer_values,
)
from ekfac.curvature.laplace.tuning import Temperature
from ekfac.curvature.matrix import Curvature, contents_of
from ekfac.curvature.parts import PerLayer
from ekfac.curvature.passes.sweep import options_of
from ekfac.formats.curvature import migrated_laplace
from ekfac.layers.discovery import unwrap
from ekfac.linalg.precision import full_precision
from ekfac.options import LIKELIHOODS, ModelOptions, Settings, integer, known, number, spelled_out
from ekfac.runtime import outside_inference_mode
from ekfac.saved import (
    anything,
    copied_to_cpu,
    count,
    each,
    listed,
    one_of,
    optional,
    positive,
    read,
    read_versioned,
)

Noise = float | Sequence[float] | Tensor

_SAME_NOISE = 1e-5  # Two noises within this relative distance count as the same.


class Laplace:
    """The Laplace approximation (MacKay 1992), with a Kronecker-factored Fisher matrix F.

    With M examples and a Gaussian prior of precision τ, the posterior is centred on the net's
    weights and has precision M F + τ I. Predictions are of the linearised net (Immer et al. 2021).
    Parameters that F does not cover stay fixed, and `skipped` lists them. If the net's weights
    change, it refuses to answer until they are put back.

    Args:
        net: The trained model.
        loader: Its training data, with targets, as for `fit`.
        likelihood: `"categorical"` or `"bernoulli"` for logits, or `"gaussian"` for means.
        noise: The standard deviation of a Gaussian likelihood, or one for each output.
        prior_precision: τ: one number, or a dict with one for each of `curvature.layers`.
        samples: As for `fit`. None is `"exact"` up to 64 outputs an example, and otherwise
            `fit`'s random signs.
        method: As for `fit`.
        generator: As for `fit`.
        ignore_index: As for `fit`.
        progress: Draw a progress bar on standard error.
        **options: As for `fit`. With `only=` the last layer, predictions need no backward pass.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 3)
        >>> data = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> laplace = Laplace(net, data, "categorical", progress=False).tune()
        >>> laplace.predict(torch.randn(2, 4)).shape
        torch.Size([2, 3])
    """

    # The fast path, once a prediction has shown that it applies.
    _last_layer: LastLayer | None = None

    @spelled_out(ModelOptions)
    def __init__(
        self,
        net: nn.Module,
        loader: Iterable[Any],
        likelihood: Literal["categorical", "bernoulli", "gaussian"],
        *,
        noise: Noise = 1.0,
        prior_precision: PerLayer = 1.0,
        samples: Samples | None = None,
        method: Literal["ekfac", "kfac"] = "ekfac",
        generator: torch.Generator | None = None,
        ignore_index: int = -100,
        progress: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        if likelihood not in LIKELIHOODS:
            raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}")
        check_samples(1 if samples is None else samples, likelihood)
        scale, ratios = split(_checked_noise(noise, likelihood))
        if not isinstance(prior_precision, Mapping):
            number("prior_precision", prior_precision, above=0)
        settings = Settings(ignore_index=ignore_index, **known(options, ModelOptions))
        net = unwrap(net)
        fitter = Fitter(net, settings, likelihood, samples, method, progress)
        fitted = fitter.fit(loader, ratios, generator)
        self._posterior = Posterior(Anchor(net, {}), fitter, fitted, prior_precision, scale)
        self._temperature: Temperature | None = None
        self._posterior.precisions()
        self._posterior.anchor.check()

    @property
    def noise(self) -> Any:
        """The noise: a number, or a tensor with one for each output. It may be assigned."""
        posterior = self._posterior
        if posterior.fitted.ratios is None:
            return posterior.scale
        like = next(iter(posterior.unit._parts.values())).spectrum.values
        return (posterior.scale * posterior.ratios).to(like)

    @noise.setter
    def noise(self, noise: Noise) -> None:
        self._posterior = self._with_noise(noise)

    @property
    def prior_precision(self) -> Any:
        """The precision: a number, or a dict with one for each layer. It may be assigned."""
        return self._posterior.prior

    @prior_precision.setter
    def prior_precision(self, prior: PerLayer) -> None:
        self._posterior.precisions(prior)
        self._posterior = replace(self._posterior, prior=prior)

    @property
    @outside_inference_mode()
    def curvature(self) -> Curvature:
        """The matrix F, which for a Gaussian likelihood includes 1 / noise²."""
        unit, scale = self._posterior.unit, self._posterior.scale
        if scale == 1:
            return unit
        parts = {
            name: replace(p, spectrum=replace(p.spectrum, values=p.spectrum.values / scale**2))
            for name, p in unit._parts.items()
        }
        return Curvature(parts, unit.shapes, unit.skipped, unit._notes)

    @property
    def skipped(self) -> dict[str, str]:
        """For each trainable parameter that stays fixed, the reason."""
        return self._posterior.unit.skipped

    def log_evidence(
        self, prior_precision: PerLayer | None = None, noise: Noise | None = None
    ) -> Tensor:
        """Returns the data's log marginal likelihood, at the given or present prior and noise.

        It is differentiable in a prior that is a tensor, and in the noises' common scale.
        """
        posterior = self._posterior if noise is None else self._with_noise(noise)
        noise = noise if isinstance(noise, Tensor) else posterior.scale
        return posterior.evidence()(posterior.precisions(prior_precision), noise)

    @outside_inference_mode()
    def tune(
        self,
        held_out: Iterable[Any] | None = None,
        *,
        per_layer: bool | None = None,
        noise: bool = True,
        calibrate: bool = True,
    ) -> Self:
        """Sets the prior and the noise from the evidence, and calibrates `predict`.

        To give each output of a regression its own noise, it may sweep the training data again.

        Args:
            held_out: Unseen data to calibrate on. Every rank gives all of it.
            per_layer: Find a precision for each layer. By default the prior keeps its form.
            noise: Whether to tune a Gaussian likelihood's noise too.
            calibrate: With False it only maximises the evidence, as the textbook method does.
        """
        if held_out is not None:
            if not calibrate:
                raise ValueError("held_out is for calibration: leave it out, or calibrate=False")
            require_loader("held_out", held_out)
        held_out = list(held_out) if isinstance(held_out, Iterator) else held_out
        old, temperature = self._posterior, None
        per_layer = isinstance(old.prior, Mapping) if per_layer is None else per_layer
        is_gaussian = old.likelihood == "gaussian"
        if is_gaussian and noise:
            new = tuning.regression(old, per_layer, calibrate, held_out)
        else:
            new = tuning.prior_alone(old, per_layer, held_out if is_gaussian else None)
        if calibrate and not is_gaussian:
            pairs = zip(old.precisions().values(), new.precisions().values(), strict=True)
            is_same = all(math.isclose(a, b, rel_tol=0.01) for a, b in pairs)
            temperature = tuning.choose_temperature(
                new, held_out, self._temperature if is_same else None
            )
        self._posterior, self._temperature = new, temperature
        return self

    def update(self, loader: Iterable[Any], generator: torch.Generator | None = None) -> Self:
        """Adds more data, at the same weights, without sweeping the old data again.

        The prior, the noise and the calibration stay as they are until the next `tune()`.
        """
        old = self._posterior
        old.anchor.check()
        fitted = old.fitter.fit(loader, old.fitted.ratios, generator, old.fitted)
        self._posterior = replace(old, fitted=fitted)
        return self

    def moments(self, x: Any) -> tuple[Tensor, Tensor]:
        """Returns the mean and the variance of each output, without any observation noise.

        Like `covariance` and `predict`, it is differentiable in inputs that require a gradient.

        Args:
            x: A batch of inputs: a tensor, a tuple of arguments, or a mapping of them.
        """
        mean, variance = self._evaluate(x, lambda net: (net.values, net.variances()))
        return mean, variance

    def covariance(self, x: Any) -> Tensor:
        """Returns the joint covariance of up to 16,384 outputs, (*output.shape, *output.shape)."""
        return self._evaluate(x, lambda net: [net.covariance()], copies=2)[0]

    def predict(self, x: Any) -> Any:
        """Returns probabilities. After `tune()` they are calibrated, and keep the net's top class.

        For a Gaussian likelihood it returns the mean and the variance of an observation, with its
        noise.
        """
        if self._posterior.likelihood != "gaussian":
            return self._evaluate(x, self._probabilities)[0]
        (mean, variance), noise = self.moments(x), self.noise
        if isinstance(noise, Tensor):
            require_length(len(noise), mean.shape[-1])
            noise = noise.to(variance)
        return mean, variance + noise**2

    def sample(
        self, count: int | None = None, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """Returns the covered parameters, drawn from the posterior, for `functional_call`.

        With a `count`, that many draws are stacked on a first axis.
        """
        curvature, posterior = self.curvature, self._posterior
        size, weights = (
            posterior.fitted.unit.examples,
            posterior.anchor.weights([*curvature.shapes]),
        )
        eps = {name: precision / size for name, precision in posterior.precisions().items()}
        times = 1 if count is None else integer("count", count)
        draws = [curvature.sample(eps, generator) for _ in range(times)]
        stacked = {
            name: weight + torch.stack([draw[name] for draw in draws]).to(weight) / size**0.5
            for name, weight in weights.items()
        }
        return stacked if count else {name: tensor[0] for name, tensor in stacked.items()}

    def state_dict(self) -> dict[str, Any]:
        """Returns a copy as plain data on the CPU, without the net's weights or any example."""
        return copied_to_cpu(_save(self._posterior, self._temperature))

    @classmethod
    def from_state_dict(
        cls, net: nn.Module, state: Mapping[str, Any], examples: Any = None
    ) -> Self:
        """Rebuilds a posterior for a net with the same weights.

        If it was fitted with the option `examples`, pass that again.
        """
        laplace = cls.__new__(cls)
        laplace.__setstate__({"net": unwrap(net), "state": state, "examples": examples})
        laplace._posterior = laplace._posterior.moved_to_the_net()
        return laplace

    def __getstate__(self) -> dict[str, Any]:
        fitter, state = self._posterior.fitter, _save(self._posterior, self._temperature)
        return {"net": fitter.net, "state": state, "examples": fitter.settings.examples}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        self._posterior, self._temperature = _load(**pickled)

    def _with_noise(self, noise: Noise) -> Posterior:
        """Returns the posterior with another noise. New ratios need another sweep of the data."""
        posterior = self._posterior
        scale, ratios = split(_checked_noise(noise, posterior.likelihood))
        if ratios is not None:
            require_length(len(ratios), posterior.fitted.totals.outputs)
        if (found := posterior.with_ratios(ratios, _SAME_NOISE)) is None:
            raise ValueError(
                "noise has other ratios between the outputs, and the training data is not there to "
                "be swept again: give a multiple of the present noise, or fit a new Laplace with it"
            )
        return replace(found, scale=scale)

    @outside_inference_mode()
    def _evaluate(
        self, x: Any, quantity: Callable[[Any], Sequence[Tensor]], copies: int = 1
    ) -> tuple[Tensor, ...]:
        """Runs the net on `x`, and returns what `quantity` computes from its linearisation.

        Args:
            copies: How many times each result has the output's axes. It is 2 for a covariance.
        """
        net = self._posterior.anchor.net
        batch = x if isinstance(x, Mapping) else (*x, None) if isinstance(x, tuple) else (x, None)
        inputs, posterior = Inputs(LoaderBatch.of(batch, net)), self._posterior
        last_layer = self._last_layer if copies == 1 and not inputs.are_differentiated else None
        if last_layer and (quick := last_layer.moments(posterior, inputs.item)):
            with full_precision():
                return tuple(quantity(quick))
        kernels = TWICE_DIFFERENTIABLE if inputs.are_differentiated else nullcontext()
        with posterior.linearising() as (sweep, linearise), kernels:
            buffers = buffer_values(posterior)
            forward = sweep.forward(
                inputs.item, by_example=True, keeps_graph=inputs.are_differentiated
            )
            linearised = linearise(forward, 1)
            if buffer_values(posterior) == buffers:
                self._last_layer = LastLayer.found_in(forward, linearised.values, posterior)
            shape = linearised.values.shape
            if len(shape) > next(tensors_in(forward.output), linearised.values).ndim:
                shape = shape[1:]  # The net's squeeze() removed the axis of a single example.
            answers = [answer.reshape(shape * copies) for answer in quantity(linearised)]
        return inputs.joined(net, answers)

    def _probabilities(self, net: Linearised | HeadMoments) -> list[Tensor]:
        """Returns probabilities, from the tuned temperature or the probit approximation."""
        axis = net.class_axis
        if self._temperature is None:
            divisors = (1 + math.pi / 8 * net.variances()).sqrt()
        else:
            divisors = self._temperature(net.logit_variances())
            divisors = divisors if axis is None else divisors.unsqueeze(axis)
        logits = net.values / divisors
        return [logits.sigmoid() if axis is None else logits.softmax(axis)]


def _checked_noise(noise: Any, likelihood: str) -> Tensor:
    given = noise.tolist() if hasattr(noise, "tolist") else noise
    noises = [
        number("noise", each, above=0)
        for each in (given if isinstance(given, list | tuple) else [given])
    ]
    if noises != [1] and likelihood != "gaussian":
        raise ValueError(f"noise is for likelihood='gaussian': leave it out for {likelihood!r}")
    if not noises:
        raise ValueError("noise is empty: give one number, or one for each output")
    return torch.tensor(noises, dtype=torch.float64, device="cpu")


# The saved form, which is format 2. It has the keys of this schema.


def _samples(where: str, saved: Any) -> Any:
    return read(saved, one_of("exact") if isinstance(saved, str) else integer, where)


_SCHEMA = {
    "curvature": {"examples": integer, "likelihood": one_of(*LIKELIHOODS)},
    "prior_precision": anything,
    "noise": positive,
    "ratios": optional(listed(positive)),
    "temperature": optional({"floor": positive, "slope": number}),
    "totals": Totals.load,
    "factors": each({"rows": positive, "traces": listed(number)}),
    "options": {
        "method": one_of("ekfac", "kfac"),
        "samples": optional(_samples),
        "max_factor_dim": integer,
    },
    "fingerprints": each(optional(count)),
}


def _save(posterior: Posterior, temperature: Temperature | None) -> dict[str, Any]:
    """Returns plain data, which shares its tensors with the posterior.

    `curvature` is at a common noise of 1. `noise` is that common noise, and `ratios` has each
    output's ratio to it. `factors` and `options` are what `update` needs, and `fingerprints` has a
    checksum of each tensor of the net.
    """
    fitted, fitter = posterior.fitted, posterior.fitter
    options = {"method": fitter.method, "samples": fitter.samples}
    return {
        **{"version": 2, "kind": "Laplace", "curvature": contents_of(posterior.unit)},
        "prior_precision": posterior.with_prior_times(1).prior,
        "noise": posterior.scale,
        "ratios": fitted.ratios and list(fitted.ratios),
        "temperature": temperature and asdict(temperature),
        "totals": fitted.totals.save(),
        "factors": copy.deepcopy(dict(fitted.unit.sizes)),
        "options": options | {"max_factor_dim": fitter.settings.max_factor_dim},
        "fingerprints": dict(posterior.anchor.fingerprints),
    }


def _load(
    net: nn.Module, state: Mapping[str, Any], examples: Any
) -> tuple[Posterior, Temperature | None]:
    """Validates and restores a saved form. It does not read the net, which may be incomplete."""
    state = read_versioned(migrated_laplace(state), "Laplace", _SCHEMA, version=2)
    unit, ratios, options = (
        Curvature.from_state_dict(state["curvature"]),
        state["ratios"],
        state["options"],
    )
    _require_consistent(state, unit)
    only, widest = list(map(escape, unit.shapes)), options["max_factor_dim"]
    settings = Settings(only=only, examples=examples, max_factor_dim=widest, **options_of(unit))
    likelihood = state["curvature"]["likelihood"]
    posterior = Posterior(
        Anchor(net, state["fingerprints"]),
        Fitter(net, settings, likelihood, options["samples"], options["method"], progress=False),
        Fitted(Estimate(unit, state["factors"]), state["totals"], ratios and tuple(ratios)),
        state["prior_precision"],
        state["noise"],
    )
    read(state, lambda *_: posterior.precisions())
    found = state["temperature"]
    return posterior, found and Temperature(found["floor"], found["slope"])


def _require_consistent(state: Mapping[str, Any], unit: Curvature) -> None:
    ratios, factors = state["ratios"], state["factors"]
    if ratios is not None and len(ratios) != state["totals"].outputs:
        raise ValueError("the state's 'ratios' and 'totals' differ in their number of outputs")
    if unit.likelihood != "gaussian" and state["noise"] != 1:
        raise ValueError(f"the state has a 'noise', but its likelihood is {unit.likelihood!r}")
    for name, part in unit._parts.items():
        if name in factors and len(factors[name]["traces"]) != part.shape.groups:
            raise ValueError(f"the state's 'traces' of layer {name!r} should be one for each group")
