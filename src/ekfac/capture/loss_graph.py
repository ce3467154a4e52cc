"""What a loss's graph says of how it was reduced, and of what it was scaled by."""

import math
from typing import Literal

from torch import Tensor
from torch.autograd.graph import Node

from ekfac.autograd import argument, made_by

_MEAN, _SUM = 1, 2  # as torch's losses number their reductions
_BENDS = ("Sqrt", "Pow", "LogBackward", "Log10", "Log2", "Log1p", "ExpBackward")


def last_steps(loss: Tensor) -> list[Node]:
    """The reductions that end in one number, and the arithmetic after them. The last is first."""
    found = [] if loss.grad_fn is None else [loss.grad_fn]
    for node in found:  # which grows
        if not _reduces(node):
            operands = ((before, i) for before, i in node.next_functions if before is not None)
            found += [b for b, i in operands if b not in found and math.prod(made_by(b, i)) == 1]
    return found


def _reduces(node: Node) -> bool:
    return node.name().startswith(("Sum", "Mean")) or argument(node, "reduction") is not None


def has_step(loss: Tensor, operation: str) -> bool:
    return any(node.name().startswith(f"{operation}Backward") for node in last_steps(loss))


def reduction(loss: Tensor, examples: int) -> Literal["mean", "sum"] | None:
    """None for a plain `sum()`, since a mean over the examples may have come before it.

    A division makes a mean only if it is by a multiple of the number of examples.
    """
    kinds = {argument(node, "reduction") for node in last_steps(loss)}
    if _MEAN in kinds or has_step(loss, "Mean"):
        return "mean"
    if has_step(loss, "Div"):
        return "mean" if any(d % examples == 0 for d in divisors(loss)) else None
    return "sum" if _SUM in kinds and not has_step(loss, "Mul") else None


def is_bent(loss: Tensor) -> bool:
    """Whether it is a root, a logarithm or a power of a reduction, as the RMSE is."""
    node, bends = loss.grad_fn, 0
    while node is not None and not _reduces(node):
        bends += node.name().startswith(_BENDS)
        operands = [(before, i) for before, i in node.next_functions if before is not None]
        if len(operands) != 1 or math.prod(made_by(*operands[0])) != 1:
            return False
        node = operands[0][0]
    return node is not None and bends == 1  # two may undo each other


def _is_a_mean_over_labels(node: Node) -> bool:
    return node.name().startswith("NllLoss") and argument(node, "reduction") == _MEAN


def label_weight(loss: Tensor, examples: int) -> Tensor | None:
    """What the loss was divided by, if it is torch's cross-entropy of one label an example."""
    node = loss.grad_fn
    if node is None or not _is_a_mean_over_labels(node):
        return None
    return argument(node, "total_weight") if argument(node, "target").numel() == examples else None


def weighs_classes(loss: Tensor) -> bool:
    """Whether it is divided by the weights of the classes that happen to be in its batch."""
    nodes = filter(_is_a_mean_over_labels, last_steps(loss))
    return any(argument(node, "weight") is not None for node in nodes)


def has_uneven_labels(loss: Tensor, examples: int) -> bool:
    """Whether it is a mean over labels of which the examples cannot all have equally many."""
    nodes = filter(_is_a_mean_over_labels, last_steps(loss))
    return any(argument(node, "total_weight") % examples for node in nodes)


def divisors(loss: Tensor) -> list[float]:
    """All that it was divided by, such as its numbers of examples or of tokens."""
    return [float(found) for node in last_steps(loss) if (found := _divisor(node)) is not None]


def _divisor(node: Node) -> Tensor | float | None:
    if _is_a_mean_over_labels(node):
        return argument(node, "total_weight").detach()
    if node.name().startswith("DivBackward"):
        other = argument(node, "other")
        return other.detach() if isinstance(other, Tensor) else other
    before, index = node.next_functions[0] if node.next_functions else (None, 0)
    is_mean = node.name().startswith("Mean") or argument(node, "reduction") == _MEAN
    return math.prod(made_by(before, index)) if is_mean and before is not None else None
