"""Signs that the net's output, or the loss, is not what `likelihood=` takes it for."""

import math

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.linalg.precision import read_together, working_dtype

_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Permute", "Transpose")
_FEWEST_TARGETS = 4  # with fewer for each example, a mean cannot be told from a sum
_CLASS_AXIS = "pass class_axis=1 if the classes are second, or class_axis=-1 if they are last"


def of_output(prediction: Prediction, axis_is_known: bool) -> str | None:
    """It waits for the device."""
    likelihood, values = prediction.likelihood, prediction.values.detach().float()
    if likelihood == "categorical" and values.ndim > 3 and not axis_is_known:
        return (
            f"likelihood='categorical' takes the last axis of {tuple(values.shape)} for the "
            f"classes: {_CLASS_AXIS}"
        )
    if likelihood == "gaussian" or values.is_meta or not values.numel():
        return None
    low, high, off = read_together([*values.aminmax(), (values.sum(-1) - 1).abs().max()])
    if likelihood == "categorical":
        probable = off < 1e-2
    else:
        probable = high - low > 0.5 or _last_operation(prediction.values).startswith("Sigmoid")
    if probable and 0 <= low <= high <= 1:
        return (
            f"likelihood={likelihood!r} expects logits, but the net's output looks like "
            "probabilities: move the last softmax or sigmoid out of the net, into the loss"
        )
    return None


def _last_operation(tensor: Tensor) -> str:
    node = tensor.grad_fn
    while node is not None and node.name().startswith(_RESHAPING):
        node = node.next_functions[0][0]
    return "" if node is None else node.name()


def compare(prediction: Prediction, drawn: Tensor, gradient: Tensor) -> Tensor:
    """Sums for `of_loss`, from the output's gradients for drawn targets and for the real loss."""
    gradient = gradient.detach().to(working_dtype(gradient.dtype))
    live, targets = prediction.live, gradient.new_full((), math.prod(prediction.targets))
    targets = targets if live is None else targets * live.to(targets).mean()
    has_choice = prediction.likelihood == "categorical" and gradient.ndim > 2
    drifts = [gradient.sum(-1), gradient.sum(1)] if has_choice else [gradient.new_zeros(())] * 2
    return torch.stack([drawn, *(t.square().sum() for t in (gradient, *drifts)), targets])


def of_loss(sums: Tensor, examples: float, gain: float) -> str | None:
    """`gain` turns the gradient into that of an example's own loss. 0 if scale is no matter."""
    drawn, real, last_drift, second_drift, targets = sums.tolist()
    # A softmax's gradients sum to zero over the classes.
    if second_drift < 1e-4 * real < 1e-2 * last_drift:
        return f"the loss seems to find the classes on another axis than likelihood=: {_CLASS_AXIS}"
    each = targets / max(examples, 1)
    # A sum over the targets has gradients about as large as the drawn ones. A mean has 1 / each.
    if each >= _FEWEST_TARGETS and 0 < real * gain**2 * each < drawn:
        return (
            f"the loss seems to be a mean over an example's {each:.0f} outputs or positions, but "
            "likelihood= gives the Fisher matrix of their sum, so the steps are far too short at "
            f"any eps: sum the loss over them, or multiply it by {each:.0f}"
        )
    return None
