"""The record of which calls are in `.grad`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

from torch import Tensor, nn

from ekfac.capture.autograd import after_backward, version
from ekfac.distributed import is_sharded, local, managed_by_fsdp2
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block


@dataclass(eq=False)
class Call:
    """One forward call of a layer. Until a gradient arrives, only the graph keeps it alive."""

    block: Block
    layer: LinearMap
    examples: int | None  # the size of the batch, if the call shows it
    length: int  # the size of the axis that would hold the examples
    x: Tensor | None = None  # None if the call is only counted
    x_version: int = 0
    gy: Tensor | None = None  # from the training loss, summed over backward passes
    sampled: Tensor | None = None  # from targets drawn from the model
    owner: object = None  # the token of the pass that the call is in

    @property
    def gradient(self) -> Tensor | None:
        """The output gradient that statistics are taken from."""
        return self.gy if self.sampled is None else self.sampled

    @property
    def intact(self) -> bool:
        return self.x is not None and version(self.x) == self.x_version


@dataclass(eq=False)
class Pass:
    """The calls that first met in one backward pass, and so share their examples."""

    examples: int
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
    def counted(cls, calls: list[Call]) -> "Pass":
        """An empty pass with as many examples as the first call that shows any."""
        shown = (call.examples for call in calls if call.examples is not None)
        return cls(next(shown, calls[0].length))

    def add(self, call: Call) -> None:
        call.owner, self.last = self.token, call.block
        self.calls.setdefault(call.block, []).append(call)


@dataclass
class _Backward:
    """A backward pass that is under way."""

    gradients: dict[Call, Tensor | None] = field(default_factory=dict)
    reached: set[Block] = field(default_factory=set)  # those whose .grad it has changed


class Ledger:
    """Keeps the calls whose gradients are in `.grad`, by pass, and drops those that leave it.

    Args:
        on_close: Is told one of the blocks that a backward pass reached, as that pass ends.
    """

    def __init__(self, on_close: Callable[[Block], None] | None = None) -> None:
        self.passes: list[Pass] = []
        self._backward: _Backward | None = None
        self._shards: list[nn.Parameter] = []  # sharded weights that hold the passes' gradient
        self._on_close = on_close

    @property
    def examples(self) -> int:
        return sum(entry.examples for entry in self.passes)

    def calls(self, block: Block) -> list[Call]:
        return [call for entry in self.passes for call in entry.calls.get(block, ())]

    def latest(self, block: Block) -> Call | None:
        """The block's last call in `.grad` that kept its tensors, lookups aside."""
        self.forget_cleared()
        for call in reversed(self.calls(block)):
            if call.x is not None and call.gradient is not None and call.layer in block.layers:
                return call
        return None

    def open(self) -> _Backward:
        """Notes that a backward pass is running, before it has changed any `.grad`."""
        if self._backward is None:
            self.forget_cleared()
            self._backward = _Backward()
            after_backward(partial(self._close, self._backward))
        return self._backward

    def abandon(self) -> None:
        """Drops a backward pass that raised, and so never closed."""
        self._backward = None

    def receive(self, call: Call, gradient: Tensor) -> None:
        kept = gradient.detach() if gradient.requires_grad else gradient
        self.open().gradients[call] = None if call.x is None else kept

    def reach(self, block: Block) -> None:
        if self._backward is not None:
            self._backward.reached.add(block)

    def _close(self, backward: _Backward) -> None:
        self._backward = None
        # Gradients arrive last call first, even for calls that checkpointing made again.
        calls = [call for call in reversed(backward.gradients) if call.block in backward.reached]
        if not calls:
            return
        revisited = {call.owner for call in calls if call.examples is not None}
        entry = next((entry for entry in self.passes if entry.token in revisited), None)
        if entry is None:
            entry = Pass.counted(calls)
            self.passes.append(entry)
        for call in calls:
            gradient = backward.gradients[call]
            if call.owner is None:
                entry.add(call)
            if gradient is not None:
                call.gy = gradient if call.gy is None else call.gy + gradient
        if self._on_close is not None:
            self._on_close(calls[0].block)
        # While FSDP2's gradient sync is off, nothing lands in the shards for zero_grad to clear.
        shards = [block.weight for block in backward.reached if is_sharded(block.weight)]
        if any(map(_holds_gradient, shards)):
            self._shards = shards

    def forget_cleared(self) -> None:
        """Drops the calls whose gradient `zero_grad` has removed."""
        if self._shards and not any(map(_holds_gradient, self._shards)):
            self._shards = []
            cleared = self._blocks()
        else:
            cleared = {
                block
                for block in self._blocks()
                if not managed_by_fsdp2(block.layers[0].module)
                and not _holds_gradient(block.weight)
            }
        for entry in self.passes:
            for block in cleared.intersection(entry.calls):
                for call in entry.calls.pop(block):
                    call.owner = call.gy = None
        self.passes = [entry for entry in self.passes if entry.calls]

    def clear(self) -> None:
        """Lets go of every tensor, even if the user keeps the graph alive."""
        for entry in self.passes:
            for call in chain.from_iterable(entry.calls.values()):
                call.owner = call.x = call.gy = call.sampled = None
        self.passes, self._shards, self._backward = [], [], None

    def _blocks(self) -> set[Block]:
        return {block for entry in self.passes for block in entry.calls}


def _holds_gradient(parameter: nn.Parameter) -> bool:
    if parameter.grad is None or parameter.grad.is_sparse:
        return False
    gradient = local(parameter.grad)
    # One row nearly always settles it, and spares a sweep of the whole gradient.
    return bool(gradient[:1].any() or gradient.any())
