"""Passes over labelled examples, for what tuning has to know of their predictions."""

from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import torch
from torch import Tensor

from ekfac.curvature.items import Item
from ekfac.curvature.laplace.posterior import Posterior
from ekfac.curvature.laplace.temperature import Targets
from ekfac.curvature.laplace.totals import Totals
from ekfac.curvature.sweep import Sweep
from ekfac.distributed.shards import device_of

_MOST_PASSES = 64  # for each batch. An example's further targets are left out
_ENOUGH_TARGETS = 2048  # of the training data
_MOST_TARGETS = 2**14  # of the held-out data, evenly spread over it


@contextmanager
def _blaming_held_out() -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise
        raise ValueError(
            f"held_out must have batches like those that the posterior was fitted on: {error}"
        ) from error


def totals_of(posterior: Posterior, held_out: Iterable[Any]) -> Totals:
    """It takes no backward pass, and raises if the data cannot serve."""
    outputs = posterior.fitted.totals.outputs
    found: Totals | None = None
    with posterior.linearising(is_labelled=True) as (sweep, _), _blaming_held_out():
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
    """Some of the reservoir's. None if there are none."""
    device, found = device_of(next(posterior.anchor.net.parameters())), list[Targets]()
    items = (item.map(lambda t: t.to(device)) for item in posterior.fitted.reservoir.items)
    with closing(_targets(posterior, lambda _: items)) as parts:
        for part in parts:
            found.append(part)
            if sum(len(each.spreads) for each in found) >= _ENOUGH_TARGETS:
                break
    return Targets.joined(found) if any(len(each.spreads) for each in found) else None


def held_out_targets(posterior: Posterior, held_out: Iterable[Any], count: float) -> Targets:
    """`count` is how many targets it has."""
    stride, seen, found = int(count // _MOST_TARGETS) + 1, 0, []
    for part in _targets(posterior, lambda sweep: sweep.items(held_out, "")):
        found.append(Targets(*(rows[-seen % stride :: stride].clone() for rows in part)))
        seen += len(part.spreads)
    if not seen:
        raise ValueError("held_out has no target among those that were tried: give it more")
    return Targets.joined(found)


def _targets(
    posterior: Posterior, items: Callable[[Sweep], Iterable[Item]]
) -> Generator[Targets, None, None]:
    with posterior.linearising(is_labelled=True) as (sweep, linearise):
        for item in items(sweep):
            if (forward := sweep.forward(item, by_example=True)).examples:
                prediction = forward.prediction(needs_labels=True)
                yield Targets.of(prediction, linearise(forward, 1).spreads(_MOST_PASSES))


def standardised(
    posterior: Posterior, held_out: Iterable[Any], factors: Sequence[float]
) -> tuple[Tensor, Tensor]:
    """For each multiple of the prior: the means of error² / variance, and of log variance."""
    sums = torch.zeros(len(factors), 3, dtype=torch.float64, device="cpu")
    noises = (posterior.scale * posterior.ratios) ** 2
    with posterior.linearising(is_labelled=True) as (sweep, linearise):
        items = sweep.items(held_out, "")
        for item, row, factor in ((item, *each) for item in items for each in enumerate(factors)):
            if not (forward := sweep.forward(item, by_example=True)).examples:
                continue
            prediction = forward.prediction(needs_labels=True)
            variances = linearise(forward, factor).variances(_MOST_PASSES)
            variances = variances + (noises if posterior.fitted.ratios else noises[0]).to(variances)
            squares = 2 * prediction.losses().detach() / variances
            live = prediction.live_among(squares.isfinite())
            found = (t.where(live, 0).sum() for t in (squares, variances.log(), live.to(squares)))
            sums[row] += torch.stack(list(found)).cpu()
    return sums[:, 0] / sums[:, 2], sums[:, 1] / sums[:, 2]
