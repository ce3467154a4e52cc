"""Verifying that each example has a loss of its own, and finding how the loss is reduced.

An example has its own loss only if its gradient does not depend on the rest of its batch. So a
`Trial` runs a few examples again on their own. Under a sum their gradients stay the same, and under
a mean they grow as the batch shrinks. `Reduction` refuses anything else.

A mean over tokens equals a mean over examples until the first batch that has padding. So every
batch is checked, unless the loss is one of torch's whose reduction is known.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.isolation import restoring
from ekfac.capture.meaning import Meaning
from ekfac.curvature.data.batches import LoaderBatch, cut, is_dense, mapped
from ekfac.curvature.passes.forward import Forward
from ekfac.curvature.passes.watch import Watch
from ekfac.linalg.precision import read_together, working_dtype


class Trial(ExitStack):
    """Runs some of the examples of the pass `whole` again, on their own.

    Each method returns None if the net or the loss cannot take that part. The whole batch ran, so
    any error comes from the way in which it was split. Leaving the context restores the net's
    buffers and the random state.
    """

    def __init__(self, watch: Watch, whole: Forward) -> None:
        super().__init__()
        self._watch, self._whole, self._is_preserved = watch, whole, False
        self._lengths = {whole.examples, *(t.shape[axis] for t, axis in whole.ends()[:1])}

    def through_net(self, examples: Sequence[int]) -> Forward | None:
        """Runs the net and the loss again."""
        whole = self._whole
        if not self._is_preserved:
            self._is_preserved = True
            self.enter_context(restoring(self._watch.net, self._watch.index.device))
        with suppress(Exception):
            if (item := whole.item.part(examples, whole.examples, self._axis_of)) is not None:
                part = Forward(self._watch, item, whole.objective, whole.meaning, len(examples))
                # An object, such as a batch of graphs, may have gone through uncut.
                is_cut = _rows_each(part) == _rows_each(whole)
                return part if is_cut and part.has_each_loss == whole.has_each_loss else None
        return None

    @torch.enable_grad()
    def on_outputs(
        self, examples: Sequence[int], nudge: bool = False, attach: bool = True
    ) -> Forward | None:
        """Runs the loss alone, on detached copies of those examples' outputs.

        Args:
            nudge: Whether to change the first example's outputs.
            attach: Whether the copies require a gradient. If not, the loss must not either.
        """
        whole = self._whole

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if (axis := whole.axis_of(leaf)) is None:
                return None  # It belongs to the whole batch, as a loss that the net returns does.
            part = cut(leaf.detach(), examples, whole.examples, lambda _: axis)
            if nudge and leaf.requires_grad:
                first = part.narrow(axis, 0, part.shape[axis] // len(examples))
                first.mul_(0.5).add_(0.1)
            return part.requires_grad_(attach and leaf.requires_grad)

        with suppress(Exception):
            target = cut(whole.item.target, examples, whole.examples, self._axis_of)
            output, item = map_output(copy, whole.output), LoaderBatch((), {}, target)
            part = whole.with_output(item, output, len(examples))
            assert part.loss is not None
            is_alike = part.has_each_loss == whole.has_each_loss
            return part if is_alike and part.loss.requires_grad == attach else None
        return None

    def _axis_of(self, tensor: Tensor) -> int | None:
        """Returns the axis to split along, if it is as long as the batch or as the output's."""
        axis = self._whole.axis_of(tensor) if is_dense(tensor) else None
        return axis if axis is not None and tensor.shape[axis] in self._lengths else None


def _rows_each(forward: Forward) -> list[float]:
    """Returns how many rows an example has in the first output, or else in the last call."""
    lengths = [t.shape[axis] for t, axis in forward.ends()[:1]] or [
        c.length for c in forward.calls[-1:]
    ]
    return [length / forward.examples for length in lengths]


def map_output(function: Any, output: Any) -> Any:
    """Applies a function to each leaf of a net's output. Hugging Face's keeps its class."""
    if is_dataclass(output) and not isinstance(output, type):
        return replace(output, **mapped(function, vars(output)))
    return mapped(function, output)


_EACH_LOSS = "one loss for each example, of shape (N,), that depends on that example alone"
_KINDS = ("mean", "sum")
_COUPLED = "coupled"
_THROUGH_THE_NET = 10  # The net rounds differently in a smaller batch, so the tolerance is wider.
_ROUNDING = 4e-6  # A confident classifier's gradient may be nothing but this.

Rerun = Callable[[Sequence[int]], Forward | None]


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
        """Finds out whether a scalar loss is a mean or a sum, and raises if it is neither."""
        name, meaning, norms = whole.objective.name, whole.meaning, whole.gradient_norms()
        usable = [n for n, norm in enumerate(norms) if math.isfinite(norm)]
        usable.sort(key=norms.__getitem__)
        if norms and not any(norms[n] for n in usable):
            return  # No example has a gradient to scale.
        # The largest and the smallest gradient belong to the examples that differ most in length.
        chosen = list(dict.fromkeys([*usable[-1:], *usable[:1], *usable[len(usable) // 2 :]]))
        # A loss over pairs or triples may pass with one size of part, but not with both.
        sizes = {min(size, whole.examples - 1) for size in ((2, 3) if self._is_first else (2,))}
        parts = [sorted(chosen[:size]) for size in sizes if chosen]
        found = None
        # Rerunning the loss alone is cheaper. But one that also uses the weights needs the net.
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
        """Returns torch's or the user's reduction, if the loss is random or cannot be split."""
        name, declared = whole.objective.name, whole.plain_reduction or whole.meaning.reduction
        if whole.is_folded and whole.meaning.examples is None:
            raise ValueError(
                f"nothing shows how the net's output is divided among {whole.examples} examples: "
                f"have {name} return {_EACH_LOSS}, or pass examples="
            )
        if self._is_first and _couples_examples(self._watch, whole, trial):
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
    whole: Forward, norms: list[float], parts: list[list[int]], run: Rerun, slack: float
) -> str | None:
    """Returns the reduction that all parts confirm, or `_COUPLED`, or None if they cannot tell."""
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
    """Returns whether the losses of two parts add up to the whole batch's.

    This catches terms that the gradient at the outputs does not show.
    """
    rest = [n for n in range(whole.examples) if n not in examples]
    passes = [each for each in (whole, *map(trial.through_net, (examples, rest))) if each]
    total, *terms = (float(_losses(each).sum() * _gain(each, kind)) for each in passes)
    allowed = _tolerance(whole) * _THROUGH_THE_NET * sum(map(abs, terms))
    return len(terms) < 2 or not abs(total - sum(terms)) > allowed + _ROUNDING * whole.examples


def _couples_examples(watch: Watch, whole: Forward, trial: Trial) -> bool:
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
    """Returns whether two lists are close.

    Entries whose expected value is not finite are skipped.
    """
    pairs = [pair for pair in zip(found, expected, strict=False) if math.isfinite(pair[1])]
    allowed = tolerance * max((abs(value) for _, value in pairs), default=0) + floor
    return len(found) == len(expected) and all(abs(a - b) <= allowed for a, b in pairs)


def _tolerance(forward: Forward) -> float:
    """Returns the relative tolerance for the pass's precision.

    An accelerator's float32 may be TF32, and some float64 models take a softmax in float32.
    """
    tensors = [_losses(forward), *(tensor for tensor, _ in forward.ends())]
    size = min(tensor.itemsize for tensor in tensors)
    return 1e-6 if size == 8 else 2e-2 if size < 4 else 1e-4 if tensors[0].is_cpu else 2e-3


def _coupled(name: str) -> ValueError:
    return ValueError(
        f"{name} couples the examples of a batch, or weighs each example by the rest of it, as a "
        f"mean over the tokens of examples that differ in length does. Return {_EACH_LOSS}"
    )


# Comparing the likelihood with a loss that the net returns itself

_MIN_GRADIENT_SQUARE = 1e-6  # A smaller gradient is mostly rounding.
_MARGIN = 0.01  # The other shift of the labels must have a cosine that is this much higher.
_MIN_COSINE = 0.5  # The other shift is accepted only if its cosine is also above this.


def compare_with_own_loss(forward: Forward) -> bool:
    """Checks the likelihood against a `loss` in the net's output, as Hugging Face's have.

    It compares their gradients at the logits, since the two are reduced differently. That settles
    whether the labels are shifted, and a default loss that still differs is an error.

    Returns:
        Whether the check is finished. With one label for each example it never is, since comparing
        is cheap and a weight on a rare class shows only in a batch that has that class.
    """
    output, meaning = forward.output, forward.meaning
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not (isinstance(own, Tensor) and own.requires_grad):
        return True
    logits = forward.values()
    if not (logits.requires_grad and forward.prediction().is_labelled):
        return True
    theirs = forward.gradients(own, [logits])[0]
    if theirs is None:  # The loss was computed from another tensor.
        return True
    tolerance = 1e-4 if logits.dtype.itemsize > 2 else 1e-2
    if (cosine := _cosine(forward, meaning, logits, theirs)) is None:
        return False
    if cosine < 1 - tolerance and meaning.shifted is not None:
        other = _cosine(forward, replace(meaning, shifted=not meaning.shifted), logits, theirs)
        if other is not None and other > max(cosine + _MARGIN, _MIN_COSINE):
            meaning.shifted, cosine = not meaning.shifted, other
    if forward.objective.is_default_loss and cosine < 1 - tolerance:
        raise ValueError(
            f"the net returns a loss of its own, which is not that of likelihood="
            f"{forward.likelihood!r} on the batch's labels: pass as {forward.objective.name} a "
            "function that returns the net's loss for each example, of shape (N,)"
        )
    return not (forward.objective.is_default_loss and logits.ndim == 2)


@torch.enable_grad()
def _cosine(forward: Forward, meaning: Meaning, logits: Tensor, theirs: Tensor) -> float | None:
    """Returns the cosine between the two gradients, or None if ours is too small.

    It leaves out padding, which a model's own loss counts unless its labels mask it.
    """
    losses = forward.prediction(meaning=meaning).losses()
    if (ours := forward.gradients(losses.sum(), [logits])[0]) is None:
        return None
    ours = ours.to(working_dtype(ours.dtype))
    theirs = theirs.to(ours).where(ours != 0, 0)
    pairs = (ours, theirs), (ours, ours), (theirs, theirs)
    inner, square, their_square = read_together([(left * right).sum() for left, right in pairs])
    if not (square > _MIN_GRADIENT_SQUARE and their_square >= 0):
        return None
    return inner / (square * their_square) ** 0.5 if their_square else 0.0
