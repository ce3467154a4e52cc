"""Sweeping a posterior's training data: at first, to add more, and again for other noises.

Besides the curvature, a sweep gathers the `Totals` of the losses and a `Reservoir` of examples.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import reduce
from itertools import chain
from operator import add
from typing import Any

import torch
from torch import Tensor, nn

from ekfac.capture.batch_size import tensors_in
from ekfac.capture.likelihood import Prediction
from ekfac.curvature.data.batches import LoaderBatch
from ekfac.curvature.fit import Estimate, Samples, estimate
from ekfac.curvature.means import Observer
from ekfac.curvature.passes.forward import Forward, Objective
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import device_of
from ekfac.options import Likelihood, Settings, integer, number
from ekfac.saved import finite, listed, optional, read

_ROWS = ("targets", "losses", "sums", "squares")


@dataclass(frozen=True)
class Totals:
    """Sums over a data set's targets, for the evidence and the calibration.

    There is one column for each output that may have its own noise, and otherwise a single column.

    Attributes:
        table: A float64 tensor on the CPU, with the rows of `_ROWS`. A Gaussian's loss is half the
            squared error. The last two rows sum its targets and their squares, or are NaN if
            unknown.
        classes: The number of classes.
    """

    table: Tensor
    classes: int

    @classmethod
    @torch.no_grad()
    def of(cls, forward: Forward, noises: int | None, lenient: bool = False) -> "Totals":
        """Returns the totals of one batch.

        Args:
            noises: The number of noises that the user gave, if there are several.
            lenient: Whether to leave out losses that are not finite.
        """
        prediction = forward.prediction(needs_labels=True)
        values, losses = prediction.values, prediction.losses()
        width = _width(forward, prediction, noises)
        live = losses.isfinite() if lenient else torch.ones_like(losses, dtype=torch.bool)
        live = prediction.live_among(live)
        labels = prediction.labels.to(losses) if prediction.likelihood == "gaussian" else losses
        live, losses, labels = (t.where(live, 0).reshape(-1, width) for t in (live, losses, labels))
        # Targets are centred first, since in float32 a large mean would swamp their variance.
        means = labels.sum(0) / live.sum(0).clamp(min=1)
        found = live.sum(0), losses.sum(0), means, ((labels - means) * live).square().sum(0)
        counts, loss, mean, spread = torch.stack(found).cpu().double()
        table = torch.stack([counts, loss, counts * mean, spread + counts * mean**2])
        return cls(table, values.shape[-1] if prediction.likelihood == "categorical" else 2)

    def __add__(self, other: "Totals | None") -> "Totals":
        if other is None:
            return self
        if self.outputs != other.outputs:
            return self.pooled() + other.pooled()
        return Totals(self.table + other.table, max(self.classes, other.classes))

    def pooled(self) -> "Totals":
        """Returns the totals with all outputs in one column."""
        return Totals(self.table.sum(1, keepdim=True), self.classes)

    @property
    def outputs(self) -> int:
        return self.table.shape[1]

    @property
    def targets(self) -> Tensor:
        return self.table[0]

    @property
    def losses(self) -> Tensor:
        return self.table[1]

    @property
    def squared_errors(self) -> Tensor:
        """Each output's mean squared error, for a Gaussian likelihood."""
        return 2 * self.losses / self.targets

    @property
    def variances(self) -> Tensor:
        """The variance of each output's targets, for a Gaussian likelihood."""
        return (self.table[3] / self.targets - (self.table[2] / self.targets) ** 2).clamp(min=0)

    def save(self) -> dict[str, Any]:
        rows = (None if any(map(math.isnan, row)) else row for row in self.table.tolist())
        return dict(zip(_ROWS, rows, strict=True)) | {"classes": self.classes}

    @classmethod
    def load(cls, where: str, saved: Any) -> "Totals":
        schema = {"targets": listed(number), "losses": listed(number), "classes": integer}
        schema |= {"sums": optional(listed(finite)), "squares": optional(listed(number))}
        saved = read(saved, schema, where)
        rows = [[math.nan] * len(saved["targets"]) if saved[k] is None else saved[k] for k in _ROWS]
        if len(set(map(len, rows))) != 1 or not rows[0]:
            raise ValueError(f"{where} should have one number for each output in each of {_ROWS}")
        return cls(torch.tensor(rows, dtype=torch.float64, device="cpu"), saved["classes"])


def _width(forward: Forward, prediction: Prediction, noises: int | None) -> int:
    """Returns the number of columns of the totals."""
    values = prediction.values
    if prediction.likelihood != "gaussian":
        return 1
    if noises is None:
        return forward.meaning.outputs_of(values, forward.last_layer(values))
    require_length(noises, values.shape[-1] if values.ndim > 1 else 1)
    return noises


def require_length(noises: int, outputs: int) -> None:
    """Raises unless there is one noise for each output."""
    if noises != outputs:
        raise ValueError(
            f"noise has length {noises}, for outputs that take {outputs}: give one number, or one "
            "for each entry of the output's last axis"
        )


_MAX_EXAMPLES, _MAX_BYTES = 512, 2**24


@dataclass(frozen=True)
class Reservoir:
    """A few hundred training examples on the CPU, on which calibration measures variances.

    It keeps a part of every `stride`-th batch, so that sorted data is covered evenly. The stride
    doubles whenever the reservoir is full.
    """

    items: tuple[LoaderBatch, ...] = ()
    loads: tuple[float, ...] = ()  # The fraction of the capacity that each item takes.
    stride: int = 1
    seen: int = 0

    def with_batch(self, item: LoaderBatch, examples: int) -> "Reservoir":
        """Returns the reservoir after it has seen one more batch."""
        if self.seen % self.stride:
            return replace(self, seen=self.seen + 1)
        size = sum(t.numel() * t.itemsize for t in tensors_in((item.args, item.kwargs)))
        load = max(examples / _MAX_EXAMPLES, size / _MAX_BYTES)
        if load > 0.5:
            count = max(int(examples / load / 2), 1)
            part = item.part([index * examples // count for index in range(count)], examples)
            item, load = (item, load) if part is None else (part, load * count / examples)
        items = *self.items, item.map(lambda tensor: tensor.detach().to("cpu", copy=True))
        loads, step = (*self.loads, load), 2 if self.items and sum(self.loads) + load > 1 else 1
        return Reservoir(items[::step], loads[::step], self.stride * step, self.seen + 1)


# Each output's noise over a common one, or None if they share it.
Ratios = tuple[float, ...] | None


@dataclass(frozen=True)
class Fitted:
    """What the sweeps found. The last two fields hold the user's data, and are never saved.

    Attributes:
        unit: The curvature, at a common noise of 1.
        loaders: All the data, if a change of the ratios may need another sweep and it allows one.
    """

    unit: Estimate
    totals: Totals
    ratios: Ratios
    reservoir: Reservoir = field(default_factory=Reservoir)
    loaders: tuple[Iterable[Any], ...] | None = None


@dataclass(frozen=True)
class Fitter:
    """The net and the options with which a posterior's data is swept."""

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
        """Sweeps a loader, and merges the result with any `earlier` one."""
        # The user may append to their list.
        loader = list(loader) if isinstance(loader, list) else loader
        samples = self.samples or "exact if few"
        objective = Objective(None, self.likelihood, samples, deviations=ratios)
        is_gaussian = self.likelihood == "gaussian"
        reservoir = None if is_gaussian else earlier.reservoir if earlier else Reservoir()
        observers = _TotalsObserver(ratios, reservoir), _FiniteLossCheck()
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
        """Sweeps all the data again for other ratios. It returns None if the data was not kept."""
        if fitted.loaders is None:
            return None
        found = self.fit(
            _ChainedLoaders(fitted.loaders), ratios, torch.Generator("cpu").manual_seed(0)
        )
        if found.unit.examples != fitted.unit.examples:
            raise ValueError(
                f"the loader gave {fitted.unit.examples} examples and now gives "
                f"{found.unit.examples}, so it cannot be swept for each output's noise: fit anew"
            )
        return replace(found, loaders=fitted.loaders)


@dataclass(frozen=True)
class _ChainedLoaders:
    loaders: tuple[Iterable[Any], ...]

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self.loaders)


class _FiniteLossCheck(Observer):
    """Makes the second sweep leave out the same examples as the first."""

    def measure(self, forward: Forward) -> list[float]:
        return [float(forward.prediction(needs_labels=True).losses().detach().sum())]


class _TotalsObserver(Observer):
    """Gathers the totals and the reservoir during the first sweep."""

    def __init__(self, ratios: Ratios, reservoir: Reservoir | None) -> None:
        self.reservoir, self._noises = reservoir, None if ratios is None else len(ratios)
        self.totals: Totals | None = None

    def measure(self, forward: Forward) -> list[float]:
        self._last = Totals.of(forward, self._noises)
        return self._last.losses.tolist()

    def take(self, item: LoaderBatch, examples: int) -> None:
        self.totals = self._last + self.totals
        if self.reservoir is not None:
            self.reservoir = self.reservoir.with_batch(item, examples)
