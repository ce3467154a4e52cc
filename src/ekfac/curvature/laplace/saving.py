"""A posterior as plain data. docs/checkpoints.md describes the format."""

import copy
from collections.abc import Mapping
from dataclasses import asdict
from glob import escape
from typing import Any

from torch import nn

from ekfac.curvature.estimate import Estimate
from ekfac.curvature.laplace.anchor import Anchor
from ekfac.curvature.laplace.fitting import Fitted, Fitter
from ekfac.curvature.laplace.posterior import Posterior
from ekfac.curvature.laplace.temperature import Temperature
from ekfac.curvature.laplace.totals import Totals
from ekfac.curvature.matrix import Curvature, contents_of
from ekfac.curvature.pairing import options_of
from ekfac.formats.curvature import todays_laplace
from ekfac.options import LIKELIHOODS, Settings, integer, number
from ekfac.saved import (
    anything,
    count,
    each,
    listed,
    one_of,
    optional,
    positive,
    read,
    read_versioned,
)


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


def save(posterior: Posterior, temperature: Temperature | None) -> dict[str, Any]:
    """Returns plain data, which shares its tensors with the posterior."""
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


def load(
    net: nn.Module, state: Mapping[str, Any], examples: Any
) -> tuple[Posterior, Temperature | None]:
    """It does not look at the net, which may still be being unpickled."""
    state = read_versioned(todays_laplace(state), "Laplace", _SCHEMA, version=2)
    unit, ratios, options = (
        Curvature.from_state_dict(state["curvature"]),
        state["ratios"],
        state["options"],
    )
    _require_fit(state, unit)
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


def _require_fit(state: Mapping[str, Any], unit: Curvature) -> None:
    ratios, factors = state["ratios"], state["factors"]
    if ratios is not None and len(ratios) != state["totals"].outputs:
        raise ValueError("the state's 'ratios' and 'totals' are of different numbers of outputs")
    if unit.likelihood != "gaussian" and state["noise"] != 1:
        raise ValueError(f"the state has a 'noise', which likelihood={unit.likelihood!r} has not")
    for name, part in unit._parts.items():
        if name in factors and len(factors[name]["traces"]) != part.shape.groups:
            raise ValueError(f"the state's 'traces' of layer {name!r} should be one for each group")
