"""A fit together with a prior and a noise. It never changes, so a failed tuning leaves no trace."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import modules_of
from ekfac.curvature.forward import Forward, Objective
from ekfac.curvature.laplace.anchor import Anchor
from ekfac.curvature.laplace.evidence import Evidence
from ekfac.curvature.laplace.fitting import Fitted, Fitter, Ratios
from ekfac.curvature.laplace.linearised import Linearised
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.pairing import meaning_of, paired
from ekfac.curvature.parts import Part
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.vectors import PerLayer, per_layer
from ekfac.distributed.shards import is_sharded
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.runtime import outside_inference_mode

Linearise = Callable[[Forward, float], Linearised]


@dataclass(frozen=True)
class Posterior:
    """`scale` is the noise that the outputs have in common."""

    anchor: Anchor
    fitter: Fitter
    fitted: Fitted
    prior: PerLayer
    scale: float

    @property
    def unit(self) -> Curvature:
        return self.fitted.unit.curvature

    @property
    def likelihood(self) -> str:
        return str(self.unit.likelihood)

    @property
    def ratios(self) -> Tensor:
        """One for each column of the totals."""
        ratios = self.fitted.ratios or [1.0] * self.fitted.totals.outputs
        return torch.tensor(ratios, dtype=torch.float64, device="cpu")

    def precisions(self, given: PerLayer | None = None) -> dict[str, float | Tensor]:
        given = self.prior if given is None else given
        return per_layer("prior_precision", given, self.unit._parts)

    def with_prior_times(self, factor: float) -> "Posterior":
        found = {name: float(value) * factor for name, value in self.precisions().items()}
        return replace(
            self, prior=found if isinstance(self.prior, Mapping) else next(iter(found.values()))
        )

    def widened(self, factor: float) -> "Posterior":
        """With every variance that many times as large, the noise's too."""
        return replace(self.with_prior_times(1 / factor), scale=self.scale * factor**0.5)

    def with_ratios(self, ratios: Ratios, tolerance: float) -> "Posterior | None":
        """The data is swept again, unless they are near enough. None if it is no longer there."""
        wanted = torch.tensor(ratios or [1.0], dtype=torch.float64, device="cpu")
        if (wanted / self.ratios).log().abs().max() <= tolerance:
            kept = None if ratios is None else tuple(self.ratios.tolist())
            return replace(self, fitted=replace(self.fitted, ratios=kept))
        self.anchor.check()
        fitted = self.fitter.again(self.fitted, ratios)
        return None if fitted is None else replace(self, fitted=fitted)

    @outside_inference_mode()
    def beside_the_net(self) -> "Posterior":
        """Moves the curvature to the devices of its layers. It raises for any other net."""
        with self.linearising():
            parts, net = dict(self.unit._parts), self.anchor.net
        for name, part in parts.items():
            weight = net.get_parameter(part.weight)
            if weight.device != part.spectrum.values.device:
                move = methodcaller("to", weight.device, working_dtype(weight.dtype))
                parts[name] = replace(part, spectrum=part.spectrum.map(move))
        moved = Curvature(parts, self.unit.shapes, self.unit.skipped, self.unit._notes)
        unit = replace(self.fitted.unit, curvature=moved)
        return replace(self, fitted=replace(self.fitted, unit=unit))

    def evidence(self) -> Evidence:
        parts, totals, size = self.unit._parts, self.fitted.totals, self.fitted.unit.examples
        weights = self.anchor.weights(list(self.unit.shapes))
        squares = read_together([_square(part, weights) for part in parts.values()])
        return Evidence(
            {name: part.spectrum.values * size for name, part in parts.items()},
            dict(zip(parts, squares, strict=True)),
            totals.losses,
            totals.targets * (self.likelihood == "gaussian"),
            self.ratios,
        )

    def covariances(self, parts: Iterable[Part], factor: float = 1) -> list[Tensor]:
        """Returns the eigenvalues of (M F + factor τ I)⁻¹ for all layers' parts, in their order."""
        weight, priors = self.fitted.unit.examples / self.scale**2, self.precisions().values()
        return [
            part.spectrum.damped(factor * float(prior) / weight).mul_(weight).reciprocal_()
            for part, prior in zip(parts, priors, strict=True)
        ]

    @contextmanager
    def linearising(self, is_labelled: bool = False) -> Iterator[tuple[Sweep, Linearise]]:
        """A sweep, and what linearises its passes under a multiple of the prior."""
        options: dict[str, Any] = {
            "process_group": False,
            "examples": self.fitter.settings.examples,
        }
        with paired(self.anchor.net, self.unit, options) as (watch, parts):
            if any(map(is_sharded, watch.net.parameters())):
                raise ValueError(
                    "a net that FSDP2 has sharded cannot predict: load its weights into a plain "
                    "copy, and give that to Laplace.from_state_dict"
                )
            self.anchor.check_in_eval(modules_of(watch.net))

            def linearise(forward: Forward, factor: float) -> Linearised:
                covariances = dict(
                    zip(parts, self.covariances(parts.values(), factor), strict=True)
                )
                return Linearised(forward, self.likelihood, parts, covariances)

            objective = Objective(None, self.fitter.likelihood if is_labelled else None, "exact")
            sweep = Sweep(watch, objective, meaning_of(self.unit, watch))
            if self.anchor.is_plain:
                sweep.take_for_plain()
            yield sweep, linearise
            self.anchor.is_plain = sweep.is_plain


def split(noises: Tensor) -> tuple[float, Ratios]:
    """A common noise, and each output's ratio to it."""
    logarithms = noises.log()
    ratios = tuple((logarithms - logarithms.mean()).exp().tolist()) if noises.numel() > 1 else None
    return math.exp(logarithms.mean()) if ratios else float(noises), ratios


def _square(part: Part, weights: Mapping[str, Tensor]) -> Tensor:
    weight, bias = weights[part.weight], weights.get(part.bias or "")
    return part.shape.read(weight, bias, working_dtype(weight.dtype)).square().sum()
