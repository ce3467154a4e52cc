"""How a loss joins its examples, so that each can be given the gradient of its own loss."""

import math
from typing import Literal

import torch
from torch import Tensor

from ekfac.capture import loss_graph
from ekfac.curvature.forward import Forward
from ekfac.curvature.trial import FEW, Trial, trying
from ekfac.curvature.watch import Watch
from ekfac.linalg.precision import read_together

# "mean" and "sum" are of losses that the examples would have on their own. A "weighted" loss is
# an uneven mean of such, and a "coupled" one is none of these.
Kind = Literal["mean", "sum", "weighted", "coupled"]

_EACH_LOSS = "Return one loss for each example, of shape (N,), that depends on that example alone"
_FAULTS = {
    "weighted": "weighs each example by the rest of its batch, as a mean over tokens of examples "
    "that differ in length does",
    "coupled": "couples the examples of a batch, or the net does, so they have no gradients of "
    "their own",
}
_MOST_TRIALS = 4  # on one batch, in search of a few examples whose loss is finite


class Reduction:
    """That of one loss. It is tried again whenever the loss is divided by something new."""

    def __init__(self, watch: Watch) -> None:
        self._watch = watch
        self._kind: str | None = None
        self._tried: set[tuple[float, ...]] = set()

    def gain(self, forward: Forward) -> Tensor | float:
        """What turns the batch's loss into the sum of its examples' own."""
        if forward.examples == 1:
            return _gain(forward, "mean")
        shares = tuple(divisor / forward.examples for divisor in _divisors(forward))
        if shares not in self._tried and all(map(math.isfinite, shares)):
            self._settle(forward)
            self._tried.add(shares)
        return _gain(forward, self._kind or forward.objective.reduction or "mean")

    def _settle(self, forward: Forward) -> None:
        name, stated = forward.objective.name, forward.objective.reduction
        found: str | None
        if _is_unknown_mean(forward) and loss_graph.weighs_classes(_loss(forward)):
            found = "weighted"
        elif loss_graph.is_bent(_loss(forward)):  # which a trial sees only to second order
            found = "coupled"
        else:
            with trying(self._watch, forward) as trial:
                found = _by_trial(forward, trial)
        if found is None and not forward.has_each_loss:
            found = _by_graph(forward, self._kind or stated)
        if found in _FAULTS:
            raise ValueError(f"{name} {_FAULTS[found]}. {_EACH_LOSS}")
        if forward.has_each_loss:
            return
        if found is None or self._kind not in (None, found):
            raise ValueError(
                f"nothing shows whether {name} is a mean or a sum over the examples: pass "
                "loss_reduction=, or return one loss for each example"
            )
        if stated not in (None, found):
            raise ValueError(
                f"{name} is a {found} over the examples, but loss_reduction is {stated!r}: "
                "leave loss_reduction out"
            )
        self._kind = found


def _loss(forward: Forward) -> Tensor:
    assert forward.loss is not None
    return forward.loss


def _is_unknown_mean(forward: Forward) -> bool:
    if forward.has_each_loss:
        return False
    return loss_graph.label_weight(_loss(forward), forward.examples) is None


def _divisors(forward: Forward) -> list[float]:
    return loss_graph.divisors(_loss(forward)) if _is_unknown_mean(forward) else []


def _gain(forward: Forward, kind: str) -> Tensor | float:
    if kind == "sum" or forward.has_each_loss:
        return 1.0
    weight = loss_graph.label_weight(_loss(forward), forward.examples)
    return forward.examples if weight is None else weight


def _by_graph(forward: Forward, presumed: str | None) -> str | None:
    """For a loss that is random, or a batch that cannot be cut."""
    loss = _loss(forward)
    if _is_unknown_mean(forward) and loss_graph.has_uneven_labels(loss, forward.examples):
        return "weighted"
    return presumed or loss_graph.reduction(loss, forward.examples)


def _by_trial(whole: Forward, trial: Trial) -> Kind | None:
    for start in range(0, whole.examples - 1, FEW)[:_MOST_TRIALS]:
        examples = range(start, min(start + FEW, whole.examples))
        if (few := trial(examples)) is None:
            return None
        if _loss(few).isfinite().all():
            kind = _by_parts(few, examples, trial)
            return "weighted" if kind == "mean" and not _is_divided_alike(few, whole) else kind
    return None


def _by_parts(few: Forward, examples: range, trial: Trial) -> Kind | None:
    # Parts of unlike size, or sorted data could hide an uneven mean. A part of one may be special.
    split = max(len(examples) // 2 - 1, min(len(examples) // 2, 2))
    parts = [part for half in (examples[:split], examples[split:]) if (part := trial(half))]
    if len(parts) < 2:
        return None
    totals = {kind: _totals([few, *parts], kind) for kind in ("mean", "sum")}
    if not all(map(math.isfinite, totals["mean"])):
        return None
    tolerance, floor = _tolerances(_loss(few))
    errors = {
        kind: tolerance * sum(map(abs, found)) + floor * len(examples) ** (kind == "mean")
        for kind, found in totals.items()
    }
    is_mean, is_sum = (abs(both - a - b) <= errors[kind] for kind, (both, a, b) in totals.items())
    if is_mean and not is_sum and not all(_is_divided_alike(part, few) for part in parts):
        return "weighted"  # though the examples' losses are too alike to show it
    if is_mean or is_sum:
        return None if is_mean and is_sum else "mean" if is_mean else "sum"
    both, *halves = totals["sum"]
    if (again := trial(examples)) is None or abs(_totals([again], "sum")[0] - both) > floor:
        return None  # it is random
    return "weighted" if min(halves) <= both <= max(halves) else "coupled"


def _totals(forwards: list[Forward], kind: str) -> list[float]:
    return read_together([_loss(each).detach().sum() * _gain(each, kind) for each in forwards])


def _is_divided_alike(few: Forward, whole: Forward) -> bool:
    """Whether each divisor is a constant, or as much for every example."""
    return all(
        math.isclose(all_, some) or math.isclose(all_ * few.examples, some * whole.examples)
        for some, all_ in zip(_divisors(few), _divisors(whole), strict=False)
    )


def _tolerances(loss: Tensor) -> tuple[float, float]:
    """Relative and absolute. An accelerator's float32 may be TF32, with kernels for each size."""
    if loss.dtype == torch.float64:
        return 1e-6, 1e-9  # some models take their softmax in float32
    return (1e-4, 1e-6) if loss.dtype == torch.float32 and loss.is_cpu else (2e-2, 1e-4)
