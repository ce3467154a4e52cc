"""Signs that a net or its loop is not what the statistics take it for. Each gives the cure."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.distributed.shards import local
from ekfac.layers.block import Block
from ekfac.linalg.precision import overflow_ratio, read_together, working_dtype
from ekfac.messages import NumericalWarning, listed, warn

# Skipped steps in a row. A GradScaler skips many while it looks for its scale.
_PATIENCE, _PATIENCE_WITH_SCALER = 5, 25
_OR_SKIP = "or name the layers in skip="
_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Reshape", "Select", "Permute", "Transpose")
_FEWEST_TARGETS = 4  # with fewer for each example, a mean cannot be told from a sum
_CLASS_AXIS = "pass class_axis=1 if the classes are second, or class_axis=-1 if they are last"


@dataclass
class Findings:
    """The blocks with a part of their gradient that their recorded calls do not explain."""

    direct: set[Block] = field(default_factory=set)  # the net also uses the weight itself
    broadcast: set[Block] = field(default_factory=set)  # all examples share a call
    differentiated: set[Block] = field(default_factory=set)  # a loss may hold their derivatives
    replaced: set[Block] = field(default_factory=set)  # `.grad` is not what backward left

    def messages(self) -> list[str]:
        kinds = {
            "the loss depends on derivatives through {}, and that part of the gradient is missing "
            f"from the curvature: train with AutoKFAC, {_OR_SKIP}": self.differentiated,
            "the net uses the parameters of {} directly as well, and that part of the gradient is "
            f"missing from the curvature: call the module each time, {_OR_SKIP}": (
                self.direct - self.differentiated
            ),
            "all examples share one call of {}, so the curvature is of their summed gradient: "
            f"expand the input to one row for each example, {_OR_SKIP}": self.broadcast,
            "`.grad` of {} was replaced after backward(), and the curvature is of the last passes: "
            "change the gradients after step(), or train with AutoKFAC": self.replaced,
        }
        return [
            message.format(listed("layer", sorted(block.name for block in blocks)))
            for message, blocks in kinds.items()
            if blocks
        ]


class Skips:
    """Counts the steps that were not finite, and warns of a run that has stalled."""

    def __init__(self) -> None:
        self.total = self.in_a_row = 0

    def add(
        self,
        gradients: Iterable[tuple[str, Tensor | None]],
        has_scaler: bool = False,
        steps: int = 1,
    ) -> None:
        """`gradients` are by name, and are read only for the warning. Their norms will do."""
        self.total, before, self.in_a_row = self.total + steps, self.in_a_row, self.in_a_row + steps
        if not before < (_PATIENCE_WITH_SCALER if has_scaler else _PATIENCE) <= self.in_a_row:
            return
        found = {name: local(g).to_dense() for name, g in gradients if g is not None}
        if names := [name for name, gradient in found.items() if not gradient.isfinite().all()]:
            cause = f"the gradient of {listed('parameter', names)} is not finite"
        else:
            names = sorted(found, key=lambda name: -found[name].abs().sum().item())[:1]
            cause = f"statistics overflow, here or on another rank. The largest gradient is {names}"
        warn(
            f"{self.in_a_row} of the last steps were skipped, because {cause}. Look at the data "
            "and the rate, and find the cause with torch.autograd.detect_anomaly()",
            NumericalWarning,
        )


def gradient_overflow_ratio(gradients: Iterable[Tensor]) -> list[Tensor]:
    """`overflow_ratio` of this rank's part of some gradients, sparse or not."""
    return overflow_ratio(g.coalesce().values() if g.is_sparse else local(g) for g in gradients)


def warn_of_failures(blocks: Iterable[Block]) -> None:
    for block in blocks:
        warn(
            f"the decomposition of layer {block.name!r} failed, in float64 on the CPU too. The "
            "last good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            NumericalWarning,
        )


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
