"""`Posterior`: a fitted curvature together with a prior, a noise and the net's weights."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor, nn

from ekfac._torch import modules_of
from ekfac.capture.isolation import eval_mode, reserved
from ekfac.curvature.laplace.evidence import Evidence
from ekfac.curvature.laplace.fitting import Fitted, Fitter, Ratios
from ekfac.curvature.laplace.linearised import Linearised
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import LayerCurvature, PerLayer, per_layer
from ekfac.curvature.passes.forward import Forward, Objective
from ekfac.curvature.passes.sweep import Sweep, meaning_of, paired
from ekfac.distributed.shards import full_tensor, is_sharded
from ekfac.fingerprint import FingerprintCache, Fingerprints, changed
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.messages import listed
from ekfac.runtime import outside_inference_mode


class Anchor:
    """The net that a posterior is centred on, which must keep the weights that it had.

    Attributes:
        fingerprints: The checksums of those weights. If it is empty, the first check fills it.
        is_plain: Whether a sweep has found `Sweep.is_plain`, so that later ones can skip their
            checks.
        full_checks: How many checks had to read all weights. It grows whenever the net changes or
            moves.
    """

    def __init__(self, net: nn.Module, fingerprints: dict[str, int | None]) -> None:
        self.net, self.fingerprints = net, fingerprints
        self.is_plain, self._cache = False, FingerprintCache()
        self._checked: Fingerprints | None = None
        self.full_checks = 0

    def check(self) -> None:
        """Raises if the net's weights have changed."""
        # Some modules change their weights for eval().
        with reserved(self.net) as modules, eval_mode(modules):
            self.check_in_eval(modules)

    def check_in_eval(self, modules: list[nn.Module]) -> None:
        """Checks the weights of a net that the caller has already reserved and put in `eval()`."""
        if (now := self._cache.of_net(modules)) is self._checked:
            return
        self.fingerprints = then = self.fingerprints or now
        if moved := changed(then, now):
            raise ValueError(
                f"the net's {listed('tensor', moved)} changed since the posterior was fitted "
                "(they differ from its fingerprints): load those weights, or fit a new Laplace"
            )
        self._checked, self.full_checks = now, self.full_checks + 1

    def weights(self, names: list[str]) -> dict[str, Tensor]:
        """Checks the net, and returns the full tensors of these parameters."""
        self.check()
        return {name: full_tensor(self.net.get_parameter(name).detach()) for name in names}


Linearise = Callable[[Forward, float], Linearised]


@dataclass(frozen=True)
class Posterior:
    """A posterior over the weights. It is immutable, so a failed tuning changes nothing.

    Attributes:
        prior: The prior's precision, for all layers or for each.
        scale: The noise that the outputs have in common.
    """

    anchor: Anchor
    fitter: Fitter
    fitted: Fitted
    prior: PerLayer
    scale: float

    @property
    def unit(self) -> Curvature:
        """The curvature at a common noise of 1."""
        return self.fitted.unit.curvature

    @property
    def likelihood(self) -> str:
        return str(self.unit.likelihood)

    @property
    def ratios(self) -> Tensor:
        """Each output's noise divided by `scale`."""
        ratios = self.fitted.ratios or [1.0] * self.fitted.totals.outputs
        return torch.tensor(ratios, dtype=torch.float64, device="cpu")

    def precisions(self, given: PerLayer | None = None) -> dict[str, float | Tensor]:
        """Returns each layer's validated precision, from `given` or else from `prior`."""
        given = self.prior if given is None else given
        return per_layer("prior_precision", given, self.unit._parts)

    def with_prior_times(self, factor: float) -> "Posterior":
        found = {name: float(value) * factor for name, value in self.precisions().items()}
        return replace(
            self, prior=found if isinstance(self.prior, Mapping) else next(iter(found.values()))
        )

    def widened(self, factor: float) -> "Posterior":
        """Returns a posterior in which every variance, including the noise's, is multiplied."""
        return replace(self.with_prior_times(1 / factor), scale=self.scale * factor**0.5)

    def with_ratios(self, ratios: Ratios, tolerance: float) -> "Posterior | None":
        """Returns the posterior for other ratios, or None if that needs data that was not kept.

        The data is swept again, unless the present ratios are within `tolerance`.
        """
        wanted = torch.tensor(ratios or [1.0], dtype=torch.float64, device="cpu")
        if (wanted / self.ratios).log().abs().max() <= tolerance:
            kept = None if ratios is None else tuple(self.ratios.tolist())
            return replace(self, fitted=replace(self.fitted, ratios=kept))
        self.anchor.check()
        fitted = self.fitter.again(self.fitted, ratios)
        return None if fitted is None else replace(self, fitted=fitted)

    @outside_inference_mode()
    def moved_to_the_net(self) -> "Posterior":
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

    def covariances(self, parts: Iterable[LayerCurvature], factor: float = 1) -> list[Tensor]:
        """Returns the eigenvalues of (M F + factor τ I)⁻¹ for all layers' parts, in their order."""
        weight, priors = self.fitted.unit.examples / self.scale**2, self.precisions().values()
        return [
            part.spectrum.damped(factor * float(prior) / weight).mul_(weight).reciprocal_()
            for part, prior in zip(parts, priors, strict=True)
        ]

    @contextmanager
    def linearising(self, is_labelled: bool = False) -> Iterator[tuple[Sweep, Linearise]]:
        """Hooks the net, and yields a sweep and a function that linearises the sweep's passes.

        That function's second argument is a factor on the prior's precision.
        """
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
                sweep.skip_checks()
            yield sweep, linearise
            self.anchor.is_plain = sweep.is_plain


def split(noises: Tensor) -> tuple[float, Ratios]:
    """Returns the noises' geometric mean, and each one's ratio to it if there are several."""
    logarithms = noises.log()
    ratios = tuple((logarithms - logarithms.mean()).exp().tolist()) if noises.numel() > 1 else None
    return math.exp(logarithms.mean()) if ratios else float(noises), ratios


def _square(part: LayerCurvature, weights: Mapping[str, Tensor]) -> Tensor:
    """Returns the sum of a layer's squared weights."""
    weight, bias = weights[part.weight], weights.get(part.bias or "")
    return part.shape.read(weight, bias, working_dtype(weight.dtype)).square().sum()
