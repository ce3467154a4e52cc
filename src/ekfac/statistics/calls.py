"""What is recorded: a layer's calls, and the backward passes in which they meet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ekfac._torch import version
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block

Sums = dict[str, Tensor]  # statistics by name, as plain sums over rows or examples
Sizes = tuple[int, ...]


def add_to(totals: Sums, sums: Sums) -> None:
    """`totals` takes over the tensors that it has no name for yet."""
    for name, tensor in sums.items():
        totals[name] = totals[name].add_(tensor) if name in totals else tensor


class CallShapes(NamedTuple):
    """What a call of the net as a whole says of its examples."""

    inputs: tuple[Sizes, ...]
    output: Sizes  # empty if it has no axis for examples
    examples: Any  # what `examples=` made of the arguments


@dataclass(eq=False)
class NetCall:
    """Shared by the layers' calls in one call of the net. Its shapes come when that ends."""

    shapes: CallShapes | None = None


@dataclass(eq=False)
class Call:
    """One forward call of a layer. Until a gradient arrives, only the graph keeps it alive."""

    block: Block
    layer: LinearMap
    net_call: NetCall
    axis: int | None  # that would hold the examples. None for a lone example
    length: int  # of that axis
    rank: int  # the number of the input's axes
    shows_examples: bool  # whether the length says anything of the batch
    downstream: bool  # whether its input depends on something that is trained
    x: Tensor | None = None  # None if the call is only counted, or is in a sum
    x_version: int = 0
    gy: Tensor | None = None  # from the training loss, summed over backward passes
    sampled: Tensor | None = None  # from targets drawn from the model
    pass_token: object = None  # of the pass that the call is in
    final: bool = False  # whether its graph is gone, so that no more gradient can come
    grams: Sums = field(default_factory=dict)  # by side, where `x` or `gy` is now only a shape
    summed: tuple[int, int] | None = None  # its output and input rows, once they are in a sum
    cut: int | None = None  # the axis along which only the first `length` were kept
    live: Tensor | None = None  # for a call with `grams`, `Piece.live`
    recall: Callable[[], Tensor] | None = None  # gives `x`, while checkpointing has dropped it
    is_remade: bool = False  # whether checkpointing made it, during a backward pass
    row_examples: Tensor | None = None  # the example of each row, if the layout hides it

    @classmethod
    def of(cls, block: Block, layer: LinearMap, net_call: NetCall, x: Tensor) -> "Call":
        axis = layer.example_axis(x)
        length = 1 if axis is None else x.shape[axis]
        shows = axis is not None and layer.shows_examples(x)
        return cls(block, layer, net_call, axis, length, x.ndim, shows, x.grad_fn is not None)

    @property
    def gradient(self) -> Tensor | None:
        """The output gradient that statistics are taken from."""
        return self.gy if self.sampled is None else self.sampled

    @property
    def intact(self) -> bool:
        if self.x is None:
            return self.summed is not None
        return version(self.x) == self.x_version

    def keep(self, x: Tensor) -> None:
        self.x, self.x_version = x, version(x)

    def add_gradient(self, gradient: Tensor) -> None:
        gradient = self._shortened(gradient)
        self.gy = gradient if self.gy is None else self.gy + gradient

    def shorten(self, share: float) -> None:
        """Keeps only a share of its examples, before any training gradient has come."""
        if self.x is None or not self.intact:
            return
        self.cut = self.axis
        if self.cut is None and not share:  # a lone example is kept whole, or not at all
            self.cut = 0
        if self.cut is not None:
            self.length = math.ceil(round(self.length * share, 6))
            self.keep(self._shortened(self.x))
            self.sampled = None if self.sampled is None else self._shortened(self.sampled)

    def _shortened(self, tensor: Tensor) -> Tensor:
        # A copy, or the view would keep the rest alive.
        return tensor if self.cut is None else tensor.narrow(self.cut, 0, self.length).clone()

    def let_go(self) -> None:
        self.x = self.gy = self.sampled = self.live = None
        self.grams = {}


@dataclass(eq=False)
class Pass:
    """The calls that first met in one backward pass, and so share their examples."""

    examples: int
    measured: int  # those of them that statistics are taken from
    calls: dict[Block, list[Call]] = field(default_factory=dict)
    token: object = field(default_factory=object)
    last: Block | None = None  # of the latest call, which is as a rule the net's head
    number: int = 0  # its place among the step's passes, those that were dropped included

    @classmethod
    def of(cls, calls: list[Call], examples: int) -> "Pass":
        entry = cls(examples, examples)
        for call in calls:
            entry.add(call)
        return entry

    def add(self, call: Call) -> None:
        call.pass_token, self.last = self.token, call.block
        self.calls.setdefault(call.block, []).append(call)
        if self.measured < self.examples:
            call.shorten(self.measured / self.examples)
