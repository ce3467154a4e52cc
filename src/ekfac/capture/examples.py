"""How many examples a pass has. docs/support.md gives the rule in words."""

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
    is_guess: bool = False  # the layers disagreed, and there was nothing else to go by


def tensors_in(item: Any) -> Iterator[Tensor]:
    """Those of a call's arguments or result, with any logits first."""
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


def count(
    calls: Sequence[Call], settings: Settings | Meaning, targets: Sizes = (), pools: bool = False
) -> Count:
    """From `examples=`, the targets, the net's calls or the layers', whichever is there first.

    Args:
        pools: Whether a loss may pool several rows of the output for each target. The caller must
            then check the count, since the number of boxes in some pictures may divide it too.
    """
    net_calls = {call.net_call.shapes for call in calls if call.net_call.shapes is not None}
    if settings.examples is not None:
        return Count(_given(settings.examples, net_calls))
    if all(call.axis is None for call in calls):
        return Count(1)
    reader = Reader.of(calls, settings)
    found = [size for shapes in net_calls if (size := reader.of_net(shapes)) is not None]
    counted = Count(max(found)) if found else _from_layers(calls)
    if targets and (size := reader.size(targets)):
        # Other targets, such as the boxes in some pictures, have a count of their own.
        outputs = {reader.size(shapes.output) for shapes in net_calls if shapes.output}
        if size in outputs or (pools and size > 1 and counted.examples % size == 0):
            return Count(size)
    return counted


def _given(examples: Any, net_calls: set[CallShapes]) -> int:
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
class Reader:
    """Finds the examples in a tensor that no layer describes, by what the layers saw."""

    upright: set[int]  # the sizes that layers saw on a first axis
    sideways: set[int]  # and on a second one
    batch_first: bool

    @classmethod
    def of(cls, calls: Sequence[Call], settings: Settings | Meaning) -> "Reader":
        axes = [(call.length, call.layer.outer_axis(call.axis)) for call in calls]
        upright, sideways = ({size for size, axis in axes if axis == side} for side in (0, 1))
        return cls(upright, sideways, settings.batch_first)

    def axis(self, sizes: Sizes) -> int:
        if len(sizes) < 2:
            return 0
        first, second = sizes[0] in self.upright, sizes[1] in self.sideways
        if first != second:
            return int(second and (len(sizes) > 2 or sizes[0] not in self.sideways))
        return int(
            not self.batch_first and len(sizes) > 2 and (second or sizes[0] not in self.sideways)
        )

    def size(self, sizes: Sizes) -> int:
        return sizes[self.axis(sizes)]

    def of_net(self, shapes: CallShapes) -> int | None:
        """The loss averages over the output, unless that has positions folded into it."""
        given, output = [self.size(sizes) for sizes in shapes.inputs], shapes.output
        first = next((size for size in given if size != 1), None)
        if not output:
            return first if first is not None else min(given, default=None)
        made, seen = self.size(output), self.upright | self.sideways
        if made in given:
            return made if made != 1 or first not in output[1:-1] else first
        if len(output) > 2 and output[1] in given and output[1] in seen:  # a recurrent state
            return output[1]
        if first is None:
            return 1 if given and 1 in seen and len(seen) == 1 else made
        if any(made in sizes[1:2] for sizes in shapes.inputs) or made < first:
            return made
        return first if first in seen or (first and made % first == 0) else made


def _from_layers(calls: Sequence[Call]) -> Count:
    widest: dict[Block, Call] = {}
    for call in sorted(calls, key=lambda call: (call.length, call.rank)):
        if call.shows_examples and call.length > 1:  # a lone row may be broadcast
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
    rivals = {call.length for call in widest.values() if call.rank == top.rank}
    return Count(top.length, is_guess=len(rivals) > 1)
