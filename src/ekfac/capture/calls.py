"""What is recorded: a layer's calls, and the backward passes in which they meet."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from ekfac.capture.autograd import version
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block

Sums = dict[str, Tensor]  # statistics by name, as plain sums over rows or examples


@dataclass(eq=False)
class Call:
    """One forward call of a layer. Until a gradient arrives, only the graph keeps it alive."""

    block: Block
    layer: LinearMap
    examples: int | None  # the size of the batch, if the call shows it
    length: int  # the size of the axis that would hold the examples
    x: Tensor | None = None  # None if the call is only counted, or was folded
    x_version: int = 0
    gy: Tensor | None = None  # from the training loss, summed over backward passes
    sampled: Tensor | None = None  # from targets drawn from the model
    owner: object = None  # the token of the pass that the call is in
    final: bool = False  # whether its graph is gone, so that no more gradient can come
    grams: Sums = field(default_factory=dict)  # by side, where `x` or `gy` is now only a shape
    folded: tuple[int, int] | None = None  # its output and input rows, once they are in a sum
    cut: int | None = None  # the axis along which only the first `length` were kept

    @property
    def gradient(self) -> Tensor | None:
        """The output gradient that statistics are taken from."""
        return self.gy if self.sampled is None else self.sampled

    @property
    def intact(self) -> bool:
        if self.x is None:
            return self.folded is not None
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
        self.cut = self.layer.example_axis(self.x)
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
        self.x = self.gy = self.sampled = None
        self.grams = {}


@dataclass(eq=False)
class Pass:
    """The calls that first met in one backward pass, and so share their examples."""

    examples: int
    measured: int  # those of them that statistics are taken from
    calls: dict[Block, list[Call]] = field(default_factory=dict)
    token: object = field(default_factory=object)
    last: Block | None = None  # of the latest call, which is as a rule the net's head

    @classmethod
    def of(cls, calls: list[Call]) -> "Pass":
        entry = cls.counted(calls)
        for call in calls:
            entry.add(call)
        return entry

    @classmethod
    def counted(cls, calls: list[Call], room: float = math.inf) -> "Pass":
        """An empty pass with as many examples as the first call that shows any."""
        shown = (call.examples for call in calls if call.examples is not None)
        examples = next(shown, calls[0].length)
        return cls(examples, int(min(examples, room)))

    def add(self, call: Call) -> None:
        call.owner, self.last = self.token, call.block
        self.calls.setdefault(call.block, []).append(call)
        if self.measured < self.examples:
            call.shorten(self.measured / self.examples)
