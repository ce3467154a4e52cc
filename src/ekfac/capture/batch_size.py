"""Counting the examples in a pass.

A mean loss divides each example's gradient by that number, so the statistics have to multiply it
back. It is not always the first size of a layer's input: tokens or frames may be folded into the
batch axis, and a sequence may come first. So the count is read from the shapes of the net's inputs
and output, and compared with what the layers saw. Users can declare it with `examples=`.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ekfac.capture.meaning import Meaning
from ekfac.layers.block import Block
from ekfac.options import Settings, integer
from ekfac.statistics.calls import Call, CallShapes, Sizes


class Count(NamedTuple):
    """A pass's number of examples."""

    examples: int
    is_guess: bool = False  # It is True if the layers disagreed, and there was no other evidence.


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Yields the tensors in nested arguments or outputs, with any logits first."""
    if isinstance(item, Tensor):
        yield item
    elif isinstance(item, Mapping):
        for key in sorted(item, key=lambda key: key != "logits"):
            yield from tensors_in(item[key])
    elif isinstance(item, tuple | list):
        for part in item:
            yield from tensors_in(part)
    elif hasattr(item, "logits"):
        yield from tensors_in(item.logits)


def takes_arguments(function: Callable[..., Any]) -> bool:
    return bool(inspect.signature(function).parameters)


def count_examples(
    calls: Sequence[Call], settings: Settings | Meaning, targets: Sizes = (), pools: bool = False
) -> Count:
    """Counts by the first that is available: `examples=`, targets, net's calls, layers' calls.

    Args:
        targets: The shape of the batch's targets, if they are known.
        pools: Whether the loss may pool several rows of the output for each target. The caller must
            then verify the count, since an unrelated number, such as that of the boxes in some
            images, may divide the rows too.
    """
    net_calls = {call.net_call.shapes for call in calls if call.net_call.shapes is not None}
    if settings.examples is not None:
        return Count(_given(settings.examples, net_calls))
    if all(call.axis is None for call in calls):
        return Count(1)
    axes = ExampleAxes.of(calls, settings)
    found = [size for shapes in net_calls if (size := axes.of_net(shapes)) is not None]
    counted = Count(max(found)) if found else _from_layers(calls)
    if targets and (size := axes.size(targets)):
        # Targets count only if they match the output. Boxes in images, for example, do not.
        outputs = {axes.size(shapes.output) for shapes in net_calls if shapes.output}
        if size in outputs or (pools and size > 1 and counted.examples % size == 0):
            return Count(size)
    return counted


def _given(examples: Any, net_calls: set[CallShapes]) -> int:
    """Returns the count that the option `examples=` declares."""
    if not callable(examples):
        return examples
    if not takes_arguments(examples):
        return integer("the result of examples=", examples(), least=0)
    if not net_calls:
        raise RuntimeError(
            "examples= is given the net's arguments, but the net was not called as a whole: "
            "use net(x), or pass an integer or a function without parameters"
        )
    return max(integer("the result of examples=", o.examples, least=0) for o in net_calls)


@dataclass(frozen=True)
class ExampleAxes:
    """Finds the example axis of the net's inputs and outputs, from the sizes that layers saw."""

    sizes_on_dim0: set[int]  # These are the batch sizes that layers saw on their first axis.
    sizes_on_dim1: set[int]  # These were on the second axis, as in a sequence-first layer.
    batch_first: bool

    @classmethod
    def of(cls, calls: Sequence[Call], settings: Settings | Meaning) -> "ExampleAxes":
        axes = [(call.length, call.layer.outer_axis(call.axis)) for call in calls]
        sizes_on_dim0, sizes_on_dim1 = (
            {size for size, axis in axes if axis == side} for side in (0, 1)
        )
        return cls(sizes_on_dim0, sizes_on_dim1, settings.batch_first)

    def axis(self, sizes: Sizes) -> int:
        """Returns 0 or 1, the axis that holds the examples in a tensor of this shape."""
        if len(sizes) < 2:
            return 0
        first, second = sizes[0] in self.sizes_on_dim0, sizes[1] in self.sizes_on_dim1
        # Exactly one of the two axes has a size that some layer saw there.
        if first != second:
            return int(second and (len(sizes) > 2 or sizes[0] not in self.sizes_on_dim1))
        return int(
            not self.batch_first
            and len(sizes) > 2
            and (second or sizes[0] not in self.sizes_on_dim1)
        )

    def size(self, sizes: Sizes) -> int:
        """Returns the length of that axis."""
        return sizes[self.axis(sizes)]

    def of_net(self, shapes: CallShapes) -> int | None:
        """Returns the number of examples in one call of the net, or None if nothing shows it.

        The loss averages over the output, so the output decides, unless positions are folded into
        it.
        """
        given, output = [self.size(sizes) for sizes in shapes.inputs], shapes.output
        first = next((size for size in given if size != 1), None)
        if not output:
            return first if first is not None else min(given, default=None)
        made, seen = self.size(output), self.sizes_on_dim0 | self.sizes_on_dim1
        # The output has as many examples as one of the inputs.
        if made in given:
            return made if made != 1 or first not in output[1:-1] else first
        # This is a recurrent state.
        if len(output) > 2 and output[1] in given and output[1] in seen:
            return output[1]
        # No input shows a batch of more than one.
        if first is None:
            return 1 if given and 1 in seen and len(seen) == 1 else made
        # The inputs are sequence-first, or the net pools several of them into one example.
        if any(made in sizes[1:2] for sizes in shapes.inputs) or made < first:
            return made
        # The output is longer than the input, so positions may have been folded into it.
        return first if first in seen or (first and made % first == 0) else made


def _from_layers(calls: Sequence[Call]) -> Count:
    """Counts by the layers' inputs alone, for a net that was not called as a whole."""
    widest: dict[Block, Call] = {}
    for call in sorted(calls, key=lambda call: (call.length, call.rank)):
        if call.shows_examples and call.length > 1:  # A single row may be broadcast.
            widest[call.block] = call
    votes = Counter(call.length for call in widest.values())
    if len(votes) < 2:
        shown = [call.length for call in calls if call.shows_examples and call.length]
        return Count(max(shown or [call.length for call in calls]))
    # Frames, windows and tokens that were folded into the batch multiply its size.
    least = min(votes)
    pools = any(call.length == least and call.downstream for call in widest.values())
    top = max(widest.values(), key=lambda call: (call.rank, votes[call.length], call.length))
    if all(size % least == 0 for size in votes) and (pools or top.length == least):
        return Count(least)
    # Otherwise the input with the most axes decides, and a tie makes the count a guess.
    rivals = {call.length for call in widest.values() if call.rank == top.rank}
    return Count(top.length, is_guess=len(rivals) > 1)
