"""What is recorded: a layer's calls, and the backward passes in which they meet."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ekfac._torch import version
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block

Sums = dict[str, Tensor]  # Statistics by name, as plain sums over rows or examples.
Sizes = tuple[int, ...]


def add_to(totals: Sums, sums: Sums) -> None:
    """Adds `sums` to `totals` in place. A tensor under a new name is taken over, not copied."""
    for name, tensor in sums.items():
        totals[name] = totals[name].add_(tensor) if name in totals else tensor


class CallShapes(NamedTuple):
    """The evidence of the batch size in one call of the whole net."""

    inputs: tuple[Sizes, ...]
    output: Sizes  # The shape of the first output, or () if there is only a loss.
    examples: Any  # The result of a function that was given as `examples=`.


@dataclass(eq=False)
class NetCall:
    """One call of the whole net, which its layers' calls point to. `shapes` is set at its end."""

    shapes: CallShapes | None = None


@dataclass(eq=False)
class Call:
    """One forward call of a layer. Until a gradient arrives, only the graph keeps it alive.

    Attributes:
        axis, length: The input's example axis, or None if it is unbatched, and that axis's length.
        rank: The input's number of axes.
        shows_examples: Whether `length` is evidence of the batch size.
        downstream: Whether the input depends on something that is trained.
        x: The input. It is None if the call is only counted, or has been added to a sum.
        x_version: The input's version when it was kept, to detect a later write.
        gy: The training loss's gradient at the output, summed over backward passes.
        sampled: The output gradient from a side pass, such as that of targets drawn from the model.
        pass_token: The `token` of the pass that the call belongs to.
        final: Whether its graph has been freed, so that no more gradient can come.
        grams: Gram matrices that have replaced `x` or `gy`, which are then meta tensors.
        summed: Its numbers of output and input rows, once they have been added to a sum.
        cut: The axis along which `shorten` kept only the first `length` examples.
        live: The mask of rows that are not padding, for a call with `grams`.
        recall: It returns `x` during backward, if checkpointing has dropped that.
        is_remade: Whether checkpointing made the call again, during a backward pass.
        row_examples: The example of each row, if the input's layout does not show it.
    """

    block: Block
    layer: LinearMap
    net_call: NetCall
    axis: int | None
    length: int
    rank: int
    shows_examples: bool
    downstream: bool
    x: Tensor | None = None
    x_version: int = 0
    gy: Tensor | None = None
    sampled: Tensor | None = None
    pass_token: object = None
    final: bool = False
    grams: Sums = field(default_factory=dict)
    summed: tuple[int, int] | None = None
    cut: int | None = None
    live: Tensor | None = None
    recall: Callable[[], Tensor] | None = None
    is_remade: bool = False
    row_examples: Tensor | None = None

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
        """Whether the call can still give statistics, because its input has not been written to."""
        if self.x is None:
            return self.summed is not None
        return version(self.x) == self.x_version

    def keep(self, x: Tensor) -> None:
        """Keeps an input, and notes its version."""
        self.x, self.x_version = x, version(x)

    def add_gradient(self, gradient: Tensor) -> None:
        """Adds the training gradient of one backward pass."""
        gradient = self._shortened(gradient)
        self.gy = gradient if self.gy is None else self.gy + gradient

    def shorten(self, fraction: float) -> None:
        """Keeps only a fraction of the examples, for `stats_examples`. `gy` must not be set yet."""
        if self.x is None or not self.intact:
            return
        self.cut = self.axis
        if self.cut is None and not fraction:  # An unbatched input is kept whole, or not at all.
            self.cut = 0
        if self.cut is not None:
            self.length = math.ceil(round(self.length * fraction, 6))
            self.keep(self._shortened(self.x))
            self.sampled = None if self.sampled is None else self._shortened(self.sampled)

    def _shortened(self, tensor: Tensor) -> Tensor:
        # This copies, because a view would keep the other examples alive.
        return tensor if self.cut is None else tensor.narrow(self.cut, 0, self.length).clone()

    def release_tensors(self) -> None:
        """Frees the call's tensors."""
        self.x = self.gy = self.sampled = self.live = None
        self.grams = {}


@dataclass(eq=False)
class Pass:
    """The calls that first got a gradient in the same backward pass, and so share their examples.

    Attributes:
        measured: How many of the examples statistics are taken from.
        token: It identifies the pass without keeping it alive.
        last: The block of the latest call, which is usually the net's head.
        number: Its position among the step's passes, including those that were dropped.
    """

    examples: int
    measured: int
    calls: dict[Block, list[Call]] = field(default_factory=dict)
    token: object = field(default_factory=object)
    last: Block | None = None
    number: int = 0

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
