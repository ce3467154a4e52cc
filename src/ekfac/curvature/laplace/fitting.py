"""The sweeps of a posterior's training data: the first, those that add to it, and repeats."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import nn

from ekfac.curvature.estimate import Estimate
from ekfac.curvature.fit import Samples, estimate
from ekfac.curvature.forward import Forward, Objective
from ekfac.curvature.items import Item
from ekfac.curvature.laplace.reservoir import Reservoir
from ekfac.curvature.laplace.totals import Totals
from ekfac.curvature.screening import Observer
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import device_of
from ekfac.options import Likelihood, Settings

Ratios = tuple[float, ...] | None  # of the outputs' noises to a common one. None: they share it


@dataclass(frozen=True)
class Fitted:
    """What the sweeps found. The last two hold the user's data, and are never saved.

    Attributes:
        unit: The curvature, at a common noise of 1.
        loaders: All the data, if it can be swept again and may have to be.
    """

    unit: Estimate
    totals: Totals
    ratios: Ratios
    reservoir: Reservoir = field(default_factory=Reservoir)
    loaders: tuple[Iterable[Any], ...] | None = None


@dataclass(frozen=True)
class Fitter:
    """How a posterior's data is swept."""

    net: nn.Module
    settings: Settings
    likelihood: Likelihood
    samples: Samples | None
    method: str
    progress: bool

    def fit(
        self,
        loader: Iterable[Any],
        ratios: Ratios,
        generator: torch.Generator | None,
        earlier: Fitted | None = None,
    ) -> Fitted:
        loader = list(loader) if isinstance(loader, list) else loader  # The user may add to theirs.
        samples = self.samples or "exact if few"
        objective = Objective(None, self.likelihood, samples, deviations=ratios)
        is_gaussian = self.likelihood == "gaussian"
        reservoir = None if is_gaussian else earlier.reservoir if earlier else Reservoir()
        observers = _Tally(ratios, reservoir), _Loss()
        how = self.settings, objective, self.method, generator, self.progress, observers
        unit = estimate(self.net, loader, *how, earlier.unit if earlier else None)
        ranks = RankGroup(self.settings.process_group, device_of(next(self.net.parameters())))
        shares = ranks.gather((observers[0].totals, None if ranks.rank else observers[0].reservoir))
        parts = [totals for totals, _ in shares] + [earlier.totals if earlier else None]
        totals = reduce(add, (totals for totals in parts if totals is not None))
        before, loaders = earlier.loaders if earlier else (), None
        if totals.outputs > 1 and before is not None and not isinstance(loader, Iterator):
            loaders = *before, loader
        return Fitted(unit, totals, ratios, shares[0][1] or Reservoir(), loaders)

    def again(self, fitted: Fitted, ratios: Ratios) -> Fitted | None:
        """For other ratios. None if the data is not there to be swept."""
        if fitted.loaders is None:
            return None
        found = self.fit(_Chain(fitted.loaders), ratios, torch.Generator("cpu").manual_seed(0))
        if found.unit.examples != fitted.unit.examples:
            raise ValueError(
                f"the loader gave {fitted.unit.examples} examples and now gives "
                f"{found.unit.examples}, so it cannot be swept for each output's noise: fit anew"
            )
        return replace(found, loaders=fitted.loaders)


@dataclass(frozen=True)
class _Chain:
    loaders: tuple[Iterable[Any], ...]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.loaders)


class _Loss(Observer):
    """So that the second sweep leaves out what the first did."""

    def measure(self, forward: Forward) -> list[float]:
        return [float(forward.prediction(needs_labels=True).losses().detach().sum())]


class _Tally(Observer):
    def __init__(self, ratios: Ratios, reservoir: Reservoir | None) -> None:
        self.reservoir, self._noises = reservoir, None if ratios is None else len(ratios)
        self.totals: Totals | None = None

    def measure(self, forward: Forward) -> list[float]:
        self._last = Totals.of(forward, self._noises)
        return self._last.losses.tolist()

    def take(self, item: Item, examples: int) -> None:
        self.totals = self._last + self.totals
        if self.reservoir is not None:
            self.reservoir = self.reservoir.with_batch(item, examples)
