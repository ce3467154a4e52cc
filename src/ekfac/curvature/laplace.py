"""A Gaussian posterior around trained weights."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Literal, Self, Unpack

import torch
from torch import Tensor, nn

from ekfac.autograd import outside_inference_mode
from ekfac.capture.examples import tensors_in
from ekfac.capture.likelihood import values_of
from ekfac.capture.preserving import eval_mode
from ekfac.capture.reservation import reserved
from ekfac.curvature.evidence import Evidence
from ekfac.curvature.fit import Samples, check_samples, estimate
from ekfac.curvature.forward import Forward, Objective
from ekfac.curvature.items import Item
from ekfac.curvature.matrix import Curvature, notes_of, parts_of
from ekfac.curvature.pairing import meaning_of, paired
from ekfac.curvature.parts import Part
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.variance import variances
from ekfac.curvature.vectors import PerLayer, per_layer
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import device_of, full_tensor
from ekfac.fingerprint import fingerprints_of
from ekfac.formats.curvature import todays_laplace
from ekfac.layers.discovery import unwrap
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.messages import listed
from ekfac.options import LIKELIHOODS, ModelOptions, Settings, integer, known, number, spelled_out
from ekfac.saved import anything, count, each, one_of, optional, positive, read, read_versioned

_NUMBERS = ("noise", "prior_precision", "loss", "targets")
_SCHEMA = {
    **{"noise": positive, "prior_precision": anything, "loss": number, "targets": number},
    "curvature": {"examples": integer, "likelihood": one_of(*LIKELIHOODS)},
    "fingerprints": each(optional(count)),
}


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
        noise: The standard deviation of a Gaussian likelihood.
        prior_precision: τ: one number, or a dict with one for each of `curvature.layers`.
        samples: As for `fit`. None is `"exact"` up to 64 outputs an example, and otherwise 1.
        method: As for `fit`.
        generator: As for `fit`.
        progress: Draw a progress bar on standard error.
        **options: As for `fit`. With `only=` the last layer, predictions need no backward pass.

    Attributes:
        noise: As given or tuned. It may be assigned.
        prior_precision: The same.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 3)
        >>> data = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> laplace = Laplace(net, data, "categorical", progress=False).tune()
        >>> laplace.predict(torch.randn(2, 4)).shape
        torch.Size([2, 3])
    """

    @spelled_out(ModelOptions)
    def __init__(
        self,
        net: nn.Module,
        loader: Iterable[Any],
        likelihood: Literal["categorical", "bernoulli", "gaussian"],
        *,
        noise: float = 1.0,
        prior_precision: PerLayer = 1.0,
        samples: Samples | None = None,
        method: Literal["ekfac", "kfac"] = "ekfac",
        generator: torch.Generator | None = None,
        progress: bool = True,
        **options: Unpack[ModelOptions],
    ) -> None:
        if likelihood not in LIKELIHOODS:
            raise ValueError(f"likelihood must be one of {LIKELIHOODS}, not {likelihood!r}")
        check_samples(1 if samples is None else samples, likelihood)
        _check_noise(noise, likelihood)
        if not isinstance(prior_precision, Mapping):
            number("prior_precision", prior_precision, above=0)
        settings = Settings(**known(options, ModelOptions))
        objective = Objective(None, likelihood, samples or "exact if few")
        self._net, self._examples_in = unwrap(net), settings.examples
        self._unit, sums = estimate(
            net, loader, settings, objective, method, generator, progress, _loss_and_targets
        )
        ranks = RankGroup(settings.process_group, device_of(next(net.parameters())))
        self._loss, self._targets = ranks.add_numbers(sums or [0.0, 0.0])
        self._fingerprints: dict[str, int | None] = {}
        self._require_its_weights()
        self.noise, self.prior_precision = noise, prior_precision
        self._precisions()

    @property
    @outside_inference_mode()
    def curvature(self) -> Curvature:
        """F, which for a Gaussian likelihood includes 1 / noise²."""
        unit, noise = self._unit, _check_noise(self.noise, self._unit.likelihood)
        if noise == 1:
            return unit
        parts = {
            name: replace(p, spectrum=replace(p.spectrum, values=p.spectrum.values / noise**2))
            for name, p in parts_of(unit).items()
        }
        return Curvature(parts, unit.shapes, unit.skipped, notes_of(unit))

    @property
    def skipped(self) -> dict[str, str]:
        """For each trainable parameter that stays fixed, the reason."""
        return self._unit.skipped

    def log_evidence(
        self, prior_precision: PerLayer | None = None, noise: float | Tensor | None = None
    ) -> Tensor:
        """The log marginal likelihood of the data, at the present prior and noise or the given.

        It is differentiable in those that are tensors.
        """
        noise = self.noise if noise is None else noise
        _check_noise(noise, self._unit.likelihood)
        return self._evidence()(self._precisions(prior_precision), noise)

    @outside_inference_mode()
    def tune(self, *, per_layer: bool | None = None, noise: bool = True) -> Self:
        """Sets the prior, and a Gaussian likelihood's noise, to those with the most evidence.

        Args:
            per_layer: Find a precision for each layer. By default the prior keeps its form.
            noise: Whether to tune the noise too.
        """
        per_layer = isinstance(self.prior_precision, Mapping) if per_layer is None else per_layer
        start = {name: float(value) for name, value in self._precisions().items()}
        tunes_noise = noise and self._unit.likelihood == "gaussian"
        found, self.noise = self._evidence().maximise(
            start, float(self.noise), per_layer, tunes_noise
        )
        self.prior_precision = found if per_layer else next(iter(found.values()))
        return self

    def moments(self, x: Any) -> tuple[Tensor, Tensor]:
        """The mean and the variance of each output, without any observation noise.

        Args:
            x: A batch of inputs: a tensor, a tuple of arguments, or a mapping of them.
        """
        return self._linearised(x)[:2]

    def _linearised(self, x: Any) -> tuple[Tensor, Tensor, int]:
        """The moments, and the axis that holds any classes."""
        curvature, size, precisions = self.curvature, self._size, self._precisions()
        layers = {(p.weight, p.shape.weight_start): name for name, p in parts_of(curvature).items()}
        options = {"process_group": False, "examples": self._examples_in}
        batch = x if isinstance(x, Mapping) else (*x, None) if isinstance(x, tuple) else (x, None)
        with paired(self._net, curvature, options) as (watch, parts):
            self._compare_weights()
            covariances = {}
            for block, part in parts.items():
                eps = float(precisions[layers[part.weight, part.shape.weight_start]]) / size
                covariances[block] = part.spectrum.damped(eps).mul_(size).reciprocal_()
            sweep = Sweep(watch, Objective(None, None, "exact"), meaning_of(curvature, watch))
            forward = sweep.forward(Item.of(batch, self._net), by_example=True)
            likelihood, output, axis = str(curvature.likelihood), forward.output, -1
            with torch.enable_grad():
                values = values_of(likelihood, output, is_lone=forward.examples == 1)
            if likelihood == "categorical":
                axis = sweep.meaning.axis_of(values, output, None) - values.ndim
            moments = values.detach(), variances(forward, values, parts, covariances)
        is_squeezed = values.ndim > next(tensors_in(output), values).ndim
        mean, variance = (moment[0] if is_squeezed else moment for moment in moments)
        return mean, variance, axis

    def predict(self, x: Any) -> Any:
        """Probabilities, by the probit approximation.

        For a Gaussian likelihood, the mean and the variance of an observation, noise included.
        """
        (mean, variance, axis), likelihood = self._linearised(x), self._unit.likelihood
        if likelihood == "gaussian":
            return mean, variance + float(self.noise) ** 2
        logits = mean / (1 + math.pi / 8 * variance).sqrt()
        return logits.softmax(axis) if likelihood == "categorical" else logits.sigmoid()

    def sample(
        self, count: int | None = None, generator: torch.Generator | None = None
    ) -> dict[str, Tensor]:
        """The covered parameters, drawn from the posterior, for `torch.func.functional_call`.

        With a `count`, that many draws are stacked on a first axis.
        """
        curvature, size, weights = self.curvature, self._size, self._weights()
        eps = {name: precision / size for name, precision in self._precisions().items()}
        times = 1 if count is None else integer("count", count)
        draws = [curvature.sample(eps, generator) for _ in range(times)]
        stacked = {
            name: weight + torch.stack([draw[name] for draw in draws]).to(weight) / size**0.5
            for name, weight in weights.items()
        }
        return stacked if count else {name: tensor[0] for name, tensor in stacked.items()}

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data. It leaves out the net's weights."""
        found = {name: float(value) for name, value in self._precisions().items()}
        prior = found if isinstance(self.prior_precision, Mapping) else next(iter(found.values()))
        numbers = float(self.noise), prior, self._loss, self._targets
        header = {"version": 2, "kind": "Laplace", "curvature": self._unit.state_dict()}
        header["fingerprints"] = dict(self._fingerprints)
        return header | dict(zip(_NUMBERS, numbers, strict=True))

    @classmethod
    def from_state_dict(
        cls, net: nn.Module, state: Mapping[str, Any], examples: Any = None
    ) -> Self:
        """Rebuilds it for a net that has the same weights. `examples` is the option, if needed."""
        laplace = cls.__new__(cls)
        laplace.__setstate__({"net": unwrap(net), "state": state, "examples": examples})
        with paired(net, laplace.curvature, {"process_group": False}):
            cls._compare_weights(laplace)
        return laplace

    def __getstate__(self) -> dict[str, Any]:
        return {"net": self._net, "state": self.state_dict(), "examples": self._examples_in}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        state = read_versioned(todays_laplace(pickled["state"]), "Laplace", _SCHEMA, version=2)
        self._net, self._examples_in = pickled["net"], pickled["examples"]
        self._unit = Curvature.from_state_dict(state["curvature"])
        self.noise, self.prior_precision = state["noise"], state["prior_precision"]
        self._loss, self._targets = state["loss"], state["targets"]
        self._fingerprints = state["fingerprints"]
        read(
            state, lambda *_: (self._precisions(), _check_noise(self.noise, self._unit.likelihood))
        )

    @property
    def _size(self) -> int:
        return self._unit.examples or 1

    def _precisions(self, given: PerLayer | None = None) -> dict[str, float | Tensor]:
        given = self.prior_precision if given is None else given
        return per_layer("prior_precision", given, parts_of(self._unit))

    def _require_its_weights(self) -> None:
        with reserved(self._net), eval_mode(self._net):
            self._compare_weights()

    def _compare_weights(self) -> None:
        """In `eval()`, which some modules change their weights for."""
        now = fingerprints_of(self._net)
        self._fingerprints = then = self._fingerprints or now
        if moved := [name for name in then | now if then.get(name) != now.get(name)]:
            raise ValueError(
                f"the net's {listed('tensor', moved)} changed since the posterior was fitted "
                "(they differ from its fingerprints): load those weights, or fit a new Laplace"
            )

    def _weights(self) -> dict[str, Tensor]:
        self._require_its_weights()
        return {
            name: full_tensor(self._net.get_parameter(name).detach()) for name in self._unit.shapes
        }

    def _evidence(self) -> Evidence:
        parts, weights = parts_of(self._unit), self._weights()
        squares = read_together([_square(part, weights) for part in parts.values()])
        return Evidence(
            {name: part.spectrum.values * self._size for name, part in parts.items()},
            dict(zip(parts, squares, strict=True)),
            self._loss,
            self._targets if self._unit.likelihood == "gaussian" else 0,
        )


def _loss_and_targets(forward: Forward) -> list[float]:
    prediction = forward.prediction(needs_labels=True)
    with torch.no_grad():
        losses, live = prediction.losses(), prediction.live
        share = losses.new_ones(()) if live is None else live.to(losses).mean()
        loss, targets = read_together([losses.sum(), share * losses.numel()])
    return [loss, round(targets)]


def _square(part: Part, weights: Mapping[str, Tensor]) -> Tensor:
    weight = weights[part.weight]
    return (
        part.shape.read(weight, weights.get(part.bias or ""), working_dtype(weight.dtype))
        .square()
        .sum()
    )


def _check_noise(noise: Any, likelihood: str | None) -> float:
    if (value := number("noise", noise, above=0)) != 1 and likelihood != "gaussian":
        raise ValueError(f"noise is for likelihood='gaussian': leave it out for {likelihood!r}")
    return value
