"""Finding and checking how a loss joins its examples.

An example has a loss of its own only if its gradient does not depend on the rest of its batch. So a
few examples are run again on their own. Under a sum their gradients stay the same, and under a mean
they grow as the batch shrinks. Anything else is refused. A mean over tokens is a mean over
examples until the first batch that has padding, so every batch is checked unless the loss is plain.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ekfac.capture.preserving import restoring
from ekfac.curvature.forward import Forward
from ekfac.curvature.trial import Trial
from ekfac.curvature.watch import Watch

_EACH_LOSS = "one loss for each example, of shape (N,), that depends on that example alone"
_KINDS = ("mean", "sum")
_COUPLED = "coupled"
_THROUGH_THE_NET = 10  # The net rounds differently in a smaller batch, so the tolerance is wider.
_ROUNDING = 4e-6  # A confident classifier's gradient may be nothing but this.

Route = Callable[[Sequence[int]], Forward | None]


class Reduction:
    """Checks the loss of one sweep, and writes what it finds into the sweep's `Meaning`."""

    def __init__(self, watch: Watch) -> None:
        self._watch, self._is_first = watch, True

    def gain(self, forward: Forward) -> Tensor | float:
        """Returns the factor that turns the batch's loss into the sum of its examples' own."""
        is_settled = not self._is_first and (forward.has_each_loss or forward.plain_reduction)
        if forward.examples > 1 and not is_settled:
            with Trial(self._watch, forward) as trial:
                if forward.has_each_loss:
                    _check_each_loss(forward, trial)
                    self._is_first = False
                else:
                    self._settle(forward, trial)
        return _gain(forward, forward.meaning.reduction or "mean")

    def _settle(self, whole: Forward, trial: Trial) -> None:
        name, meaning, norms = whole.objective.name, whole.meaning, whole.gradient_norms()
        usable = [n for n, norm in enumerate(norms) if math.isfinite(norm)]
        usable.sort(key=norms.__getitem__)
        if norms and not any(norms[n] for n in usable):
            return  # No example has a gradient to scale.
        # The largest and the smallest gradients are of the examples that differ most in length.
        chosen = list(dict.fromkeys([*usable[-1:], *usable[:1], *usable[len(usable) // 2 :]]))
        # A loss over pairs or triples may pass with one size of part, but not with both.
        sizes = {min(size, whole.examples - 1) for size in ((2, 3) if self._is_first else (2,))}
        parts = [sorted(chosen[:size]) for size in sizes if chosen]
        found = None
        # A loss that reaches the weights in another way than by the outputs needs the net.
        if parts and (not self._is_first or trial.on_outputs(parts[0], attach=False)):
            found = _by_gradients(whole, norms, parts, trial.on_outputs, 1)
        if found not in _KINDS:
            found = _by_gradients(whole, norms, parts, trial.through_net, _THROUGH_THE_NET) or found
            if self._is_first and found in _KINDS and not _adds_up(whole, parts[0], trial, found):
                found = _COUPLED
        if found is None:
            found = self._as_declared(whole, trial)
        if found == _COUPLED or (found != meaning.reduction and not self._is_first):
            raise _coupled(name)
        if meaning.reduction not in (None, found):
            raise ValueError(
                f"{name} is a {found} over the examples, but loss_reduction is "
                f"{meaning.reduction!r}: leave loss_reduction out"
            )
        meaning.reduction, self._is_first = found, False

    def _as_declared(self, whole: Forward, trial: Trial) -> str:
        """Believes torch or the user, if the loss is random or the batch cannot be cut."""
        name, declared = whole.objective.name, whole.plain_reduction or whole.meaning.reduction
        if whole.is_folded and whole.meaning.examples is None:
            raise ValueError(
                f"nothing shows how the net's output is divided among {whole.examples} examples: "
                f"have {name} return {_EACH_LOSS}, or pass examples="
            )
        if self._is_first and _moves_others(self._watch, whole, trial):
            return _COUPLED
        if declared is None:
            raise ValueError(
                f"nothing shows whether {name} is a mean or a sum over the examples: pass "
                f"loss_reduction=, or return {_EACH_LOSS}"
            )
        return declared


def _gain(forward: Forward, kind: str) -> Tensor | float:
    return 1.0 if kind == "sum" or forward.has_each_loss else forward.divisor


def _by_gradients(
    whole: Forward, norms: list[float], parts: list[list[int]], run: Route, slack: float
) -> str | None:
    """Returns the reduction that all parts bear out, or `_COUPLED`, or None if they cannot tell."""
    kinds, tolerance, floor = set(_KINDS), _tolerance(whole) * slack, _ROUNDING * (slack > 1)
    for examples in parts:
        if (part := run(examples)) is None:
            continue
        found, expected = part.gradient_norms(), [norms[n] for n in examples]
        growth = float(whole.divisor / part.divisor)
        for kind, scale in ("mean", growth), ("sum", 1):
            if not _agree(found, [norm * scale for norm in expected], tolerance, floor):
                kinds.discard(kind)
        if not kinds:
            again = run(examples)
            is_random = again is None or not _agree(again.gradient_norms(), found, tolerance, floor)
            return None if is_random else _COUPLED
    return kinds.pop() if len(kinds) == 1 else None


def _adds_up(whole: Forward, examples: list[int], trial: Trial, kind: Any) -> bool:
    """Checks the loss's value, for terms that the gradient at the outputs does not show."""
    rest = [n for n in range(whole.examples) if n not in examples]
    passes = [each for each in (whole, *map(trial.through_net, (examples, rest))) if each]
    total, *terms = (float(_losses(each).sum() * _gain(each, kind)) for each in passes)
    allowed = _tolerance(whole) * _THROUGH_THE_NET * sum(map(abs, terms))
    return len(terms) < 2 or not abs(total - sum(terms)) > allowed + _ROUNDING * whole.examples


def _moves_others(watch: Watch, whole: Forward, trial: Trial) -> bool:
    """Tells whether a change of one example's outputs changes another's gradient."""
    norms = []
    for nudge in False, True:
        # A random loss must draw the same numbers both times.
        with restoring(watch.net, watch.index.device):
            part = trial.on_outputs(range(whole.examples), nudge)
        norms.append([] if part is None else part.gradient_norms()[1:])
    return all(norms) and not _agree(norms[0], norms[1], _tolerance(whole))


def _check_each_loss(whole: Forward, trial: Trial) -> None:
    """Checks that each loss stays the same in a smaller batch."""
    is_default = whole.objective.is_default_loss
    if is_default and not whole.is_folded:
        return
    run, losses = trial.through_net if is_default else trial.on_outputs, _losses(whole).tolist()

    def agrees(examples: range) -> bool | None:
        if (part := run(examples)) is None:
            return None
        expected, tolerance = [losses[n] for n in examples], _tolerance(whole) * _THROUGH_THE_NET
        return _agree(_losses(part).tolist(), expected, tolerance, _ROUNDING)

    if agrees(range(min(2, whole.examples - 1))) is not False:
        return
    if is_default:
        raise ValueError(
            "the net's output does not hold each example's rows one after the other: pass as "
            f"{whole.objective.name} a function that returns {_EACH_LOSS}"
        )
    # If the reversed batch disagrees too, the cut is at fault or the loss is random.
    if agrees(range(whole.examples)[::-1]):
        raise _coupled(whole.objective.name)


def _losses(forward: Forward) -> Tensor:
    assert forward.loss is not None
    return forward.loss.detach()


def _agree(found: list[float], expected: list[float], tolerance: float, floor: float = 0) -> bool:
    """Examples that are not finite do not count."""
    pairs = [pair for pair in zip(found, expected, strict=False) if math.isfinite(pair[1])]
    allowed = tolerance * max((abs(value) for _, value in pairs), default=0) + floor
    return len(found) == len(expected) and all(abs(a - b) <= allowed for a, b in pairs)


def _tolerance(forward: Forward) -> float:
    """An accelerator's float32 may be TF32, and some float64 models take a softmax in float32."""
    tensors = [_losses(forward), *(tensor for tensor, _ in forward.ends())]
    size = min(tensor.itemsize for tensor in tensors)
    return 1e-6 if size == 8 else 2e-2 if size < 4 else 1e-4 if tensors[0].is_cpu else 2e-3


def _coupled(name: str) -> ValueError:
    return ValueError(
        f"{name} couples the examples of a batch, or weighs each example by the rest of it, as a "
        f"mean over the tokens of examples that differ in length does. Return {_EACH_LOSS}"
    )
