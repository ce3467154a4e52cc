"""Signs that the net's output, or the training loss, is not what `likelihood=` takes it for."""

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.capture.head import Head
from ekfac.capture.likelihood import Prediction, along
from ekfac.capture.meaning import CLASS_AXIS
from ekfac.linalg.precision import read_together
from ekfac.messages import warn

_FEWEST_TARGETS = 4  # for each example. With fewer, a mean is too like a sum for it to matter
_FEWEST_VALUES = 64  # fewer logits may look like probabilities by chance
_LEAST_PROBABILITY = 1e-4  # that a gradient is divided by


def of_output(prediction: Prediction, head: Head | None) -> str | None:
    """Looks for probabilities in place of logits. It waits for the device."""
    likelihood, values = prediction.likelihood, prediction.values
    if likelihood == "gaussian" or values.is_meta or not values.numel():
        return None
    rounding, wide = 16 * torch.finfo(values.dtype).eps, values.detach().float()
    low, high, off = read_together([*wide.aminmax(), (wide.sum(-1) - 1).abs().max()])
    if not 0 <= low <= high <= 1:
        return None
    looks_so = off < 1e-2 if likelihood == "categorical" else high - low > 0.5
    looks_so = looks_so and values.numel() >= _FEWEST_VALUES
    if likelihood == "categorical":
        looks_so = looks_so or off < max(rounding, 1e-5)
    elif head and head.feature is not None:
        slope = head.gradient(torch.ones_like(values))
        assert slope is not None
        # A sigmoid's derivative is p (1 - p), and that of the head's own output is 1.
        found, of_sigmoid = read_together([slope.float().sum(), (wide * (1 - wide)).sum()])
        is_near = partial(math.isclose, found, rel_tol=max(rounding, 1e-3))
        looks_so = is_near(of_sigmoid) or (looks_so and not is_near(values.numel()))
    if looks_so:
        return (
            f"likelihood={likelihood!r} expects logits, but the net's output looks like "
            "probabilities: move the last softmax or sigmoid out of the net, into the loss"
        )
    return None


class Comparison(NamedTuple):
    """What the training loss's gradient at the net's output shows, for one backward pass."""

    sums: Tensor  # the targets, and the squares of the gradient and of its sums along two axes
    weight: Tensor  # of a target in the loss. It is 0 where that cannot be seen

    @classmethod
    def of(cls, prediction: Prediction, gradient: Tensor) -> "Comparison":
        means, live = prediction.means(), prediction.live
        gradient = gradient.detach().to(means)
        targets = gradient.new_full((), math.prod(prediction.targets))
        targets = targets if live is None else targets * live.to(targets).mean()
        has_choice = prediction.likelihood == "categorical" and gradient.ndim > 2
        drifts = [gradient.sum(-1), gradient.sum(1)] if has_choice else [targets * 0] * 2
        squares = [tensor.square().sum() for tensor in (gradient, *drifts)]
        if prediction.likelihood == "gaussian":
            # A loss of w r² / 2 has the gradient w r, and the likelihood says that r is about 1.
            weight = (squares[0] / targets).sqrt()
        else:  # the gradient is w (p - y), and some y is at 0 or 1
            room = means.where(gradient > 0, 1 - means)
            ratios = (gradient.abs() / room).where(room > _LEAST_PROBABILITY, 0)
            weight = (ratios if live is None else ratios * along(live, ratios)).max()
        return cls(torch.stack([targets, *squares]), weight)

    def joined(self, other: "Comparison") -> "Comparison":
        return Comparison(self.sums + other.sums, self.weight.maximum(other.weight))

    def fault(self, examples: float, gain: float, is_gaussian: bool) -> str | None:
        """`gain` turns the gradient into that of an example's own loss. 0 if scale is no matter."""
        targets, squares, last_drift, second_drift, weight = read_together(self)
        # A softmax's gradients sum to zero over the classes.
        if second_drift < 1e-4 * squares < 1e-2 * last_drift:
            return f"the loss finds the classes on another axis than likelihood=: {CLASS_AXIS}"
        each = targets / max(examples, 1)
        # In a sum over an example's targets each has a weight of 1, and in a mean 1 / each.
        if not (each >= _FEWEST_TARGETS and 0.25 / each < weight * gain < 2.5 * each**-0.8):
            return None
        message = (
            f"the loss is a mean over an example's {each:.0f} outputs or positions, but "
            "likelihood= gives the Fisher matrix of their sum, so the steps would be far too "
            f"short at any eps: sum the loss over them, or multiply it by {each:.0f}"
        )
        if not is_gaussian:
            return message
        # A summed loss with small residuals has the very same gradient, and must not be refused.
        warn(f"unless the residuals are as small as {weight * gain:.1g}, {message}")
        return None
