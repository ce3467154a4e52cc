"""What the graph behind a net's output says of it. Sizes alone may be equal by chance."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from ekfac.autograd import axis_argument, made_by
from ekfac.statistics.calls import Sizes

_FEATURE_AXES = {"Addmm": -1, "Mm": -1, "Linear": -1, "Convolution": 1}
_RESHAPES = ("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze")
_REARRANGING = (*_RESHAPES, "Select", "Permute", "Transpose", "T", "Clone", "ToCopy")
_MOST_STEPS = 32


class Step(NamedTuple):
    """An operation on the way to the output."""

    name: str
    node: Node
    sizes: Sizes  # of its result


class Head(NamedTuple):
    """The last product before the output."""

    axis: int | None  # of the output, that holds its features. None if they cannot be followed
    width: int
    rows: int


def _steps(output: Tensor) -> Iterator[Step]:
    """From the output back, by way of each operation's largest operand."""
    operands: list[tuple[Node | None, int]] = [(output.grad_fn, output.output_nr)]
    for _ in range(_MOST_STEPS):
        found = [(node, made_by(node, index)) for node, index in operands if node is not None]
        if not found:
            return
        node, sizes = max(found, key=lambda operand: math.prod(operand[1]))
        yield Step(node.name().partition("Backward")[0], node, sizes)
        operands = list(node.next_functions)


def last_operation(output: Tensor) -> str:
    """The last that changed the values, and not just their places."""
    return next((step.name for step in _steps(output) if step.name not in _REARRANGING), "")


def lost_its_first_axis(output: Tensor) -> bool:
    """Whether `squeeze()` has taken the axis of a lone example."""
    steps = _steps(output)
    step = next((step for step in steps if step.sizes != output.shape), None)
    return step is not None and step.sizes[:1] == (1,) and _squeezed(step.sizes) == output.shape


def _squeezed(sizes: Sizes) -> Sizes:
    return tuple(size for size in sizes if size != 1)


def head_of(output: Tensor) -> Head | None:
    later: list[Step] = []
    for step in _steps(output):
        if step.name == "Bmm":  # in which either side may hold the features
            break
        if step.name in _FEATURE_AXES:
            start = _FEATURE_AXES[step.name] % len(step.sizes)
            axis, sizes, width = start, step.sizes, step.sizes[start]
            rows = math.prod(sizes) // max(width, 1)
            for following in reversed(later):
                if (moved := _followed(axis, sizes, following)) is None:
                    return Head(None, width, rows)
                axis, sizes = moved, following.sizes
            return Head(axis, width, rows)
        later.append(step)
    return None


def _followed(axis: int, before: Sizes, step: Step) -> int | None:
    """Where an axis is after an operation."""
    name, node, after = step
    if name == "Permute":
        return axis_argument(node, "dims", len(after)).index(axis)
    if name in ("Transpose", "T"):
        names = ("dim0", "dim1") if name == "Transpose" else ()
        first, second = [axis_argument(node, each, len(after))[0] for each in names] or (0, 1)
        return {first: second, second: first}.get(axis, axis)
    places = [place for place, size in enumerate(after) if size == before[axis]]
    if name in _RESHAPES:
        inner = math.prod(before[axis + 1 :])
        return next((place for place in places if math.prod(after[place + 1 :]) == inner), None)
    if len(after) == len(before):
        return axis if axis in places else None
    places = [place for place in places if place]  # the first holds the examples
    return places[0] if len(places) == 1 else None
