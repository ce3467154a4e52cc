"""Tracking which recorded calls are in `.grad`.

A call enters the log when a backward pass adds its gradient to its weight's `.grad`. It leaves when
`zero_grad()` clears that. torch has no hook for `zero_grad()`, so the log has to notice it:

- If `.grad` is None, its calls are dropped at once.
- If torch's version counter shows a write, the values are read to see whether they are all zero.
- A write through `.data` shows in neither. Reading the values before every backward pass would
  stall the device, so that test stays on the device until the step's one host sync.
"""

import math
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, compress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ekfac._torch import after_backward, managed_by_fsdp2, retains_graph, versions
from ekfac.capture.batch_size import count_examples
from ekfac.distributed.shards import is_sharded, local, local_parts
from ekfac.layers.block import Block
from ekfac.linalg.precision import norms_of, read_together
from ekfac.options import Settings
from ekfac.statistics.calls import Call, Pass, Sums, add_to

GradientMark = tuple[int, int, weakref.ref[torch.UntypedStorage]]


def marks_of(gradients: list[Tensor]) -> list[GradientMark]:
    """Returns a mark for each gradient, which changes if the gradient is replaced or written to.

    A mark neither reads its gradient nor keeps it alive.
    """
    # The weak reference is to the storage, since `swap_tensors` refuses a tensor that has one.
    storages = map(weakref.ref, map(Tensor.untyped_storage, local_parts(gradients)))
    return list(zip(map(id, gradients), versions(gradients), storages, strict=True))


@dataclass
class Backward:
    """A backward pass that is under way."""

    final: bool  # It frees its graph, so no other pass can follow.
    gradients: dict[Call, Tensor | None] = field(default_factory=dict)
    reached: set[Block] = field(default_factory=set)  # The blocks whose `.grad` it has changed.
    is_running: Callable[[], bool] = bool  # It returns False once the pass has raised.


@dataclass
class Backlog:
    """A block's finished passes that still hold their tensors, and the size of those."""

    passes: list[Pass] = field(default_factory=list)
    elements: int = 0


class _PendingZeroGradCheck(NamedTuple):
    """The result of testing whether some blocks' gradients were zero, still on the device."""

    # Each block's index in `until`.
    places: dict[Block, int]
    until: Tensor  # For each block, the passes before this number have been cleared.


class PassLog:
    """Keeps the calls whose gradients are in `.grad`, grouped by pass.

    Adding a pass takes the same time however many came before it.

    Args:
        on_close: It is given each pass when a backward pass through it ends.

    Attributes:
        guessed: Whether some pass's number of examples had to be guessed.
        repeated: Whether reentrant checkpointing may have recorded the same calls twice.
        sums: For each block, the statistics of the calls whose tensors have been freed.
        backlog: For each block, the passes that are ready to be added to `sums`.
        lock: Hooks hold it, since autograd runs those of each device in a thread of its own.
    """

    def __init__(self, on_close: Callable[[Pass], None], settings: Settings) -> None:
        self.guessed = self.repeated = self._may_repeat = False
        self.passes: list[Pass] = []
        self.sums: dict[Block, Sums] = {}
        self.backlog: dict[Block, Backlog] = {}
        # The blocks that the passes have calls of, in order, and whether FSDP2 manages each.
        self._blocks: dict[Block, bool] = {}
        self._measured = self._next_number = 0
        self._backward: Backward | None = None
        self._shards: list[nn.Parameter] = []  # FSDP2's shards that hold the passes' gradient.
        self._marks: dict[Block, GradientMark] = {}
        self._pending_checks: list[_PendingZeroGradCheck] = []
        self._on_close, self._settings = on_close, settings
        self.lock = threading.RLock()

    @property
    def examples(self) -> int:
        return sum(entry.examples for entry in self.passes)

    @property
    def size(self) -> int:
        """A number that falls whenever calls are dropped."""
        return sum(len(entry.calls) for entry in self.passes)

    def measurable(self, blocks: Iterable[Block]) -> list[Block]:
        """Returns the blocks whose calls in `.grad` were all recorded, and are intact."""
        recorded = {
            call.block
            for entry in self.passes
            for calls in entry.calls.values()
            for call in calls
            if call.x is not None or call.summed
        }
        return [b for b in blocks if b in recorded and all(c.intact for c in self.calls(b))]

    def calls(self, block: Block) -> list[Call]:
        return [call for entry in self.passes for call in entry.calls.get(block, ())]

    def latest(self, block: Block) -> Call | None:
        """Returns the block's last call that still has its tensors, ignoring tied embeddings."""
        self.settle()
        for call in reversed(self.calls(block)):
            kept = call.x is not None and call.gradient is not None
            if kept and call.layer in block.layers and (call.length or call.cut is None):
                return call
        return None

    def open(self) -> Backward:
        """Returns the running backward pass. A new one first checks for `zero_grad()`."""
        with self.lock:
            if self._backward is None or not self._backward.is_running():
                self.forget_cleared()
                self._check_for_zero_grad()
                backward = Backward(final=not retains_graph())
                backward.is_running = after_backward(partial(self._close, backward))
                self._backward = backward
            return self._backward

    def receive(self, call: Call, gradient: Tensor) -> None:
        """Notes a call's output gradient.

        It counts only if the pass goes on to `reach` the block.
        """
        self.open().gradients[call] = None if call.x is None else gradient

    def reach(self, block: Block) -> None:
        """Notes that the running backward pass has added to the block's `.grad`."""
        if self._backward is not None:
            self._backward.reached.add(block)

    def _close(self, backward: Backward) -> None:
        """Moves the calls of a finished backward pass into a `Pass`.

        A second backward pass through the same graph joins the first one's `Pass`.
        """
        self._backward = None
        # Gradients arrive last call first, even for calls that checkpointing made again.
        calls = [call for call in reversed(backward.gradients) if call.block in backward.reached]
        if not calls:
            return
        if any(call.is_remade for call in calls):
            self.repeated |= self._may_repeat and bool(self.passes)
            self._may_repeat = not backward.final
        revisited = {call.pass_token for call in calls if call.shows_examples} - {None}
        earlier = (entry for entry in reversed(self.passes) if entry.token in revisited)
        entry = (next(earlier, None) if revisited else None) or self._new_pass(calls)
        for call in calls:
            call.final = backward.final
            if call.pass_token is None:
                entry.add(call)
                self._blocks[call.block] = managed_by_fsdp2(call.block.layers[0].module)
            if (gradient := backward.gradients.pop(call)) is not None:
                call.add_gradient(gradient)
        self._mark(backward.reached)
        self._on_close(entry)
        # While FSDP2's gradient sync is off, nothing lands in the shards for zero_grad to clear.
        shards = [block.weight for block in backward.reached if is_sharded(block.weight)]
        if _have_gradient(shards):
            self._shards = shards

    def _new_pass(self, calls: list[Call]) -> Pass:
        examples, is_guess = count_examples(calls, self._settings)
        measured = int(min(examples, (self._settings.stats_examples or math.inf) - self._measured))
        self.passes.append(Pass(examples, measured, number=self._next_number))
        self._measured, self._next_number = self._measured + measured, self._next_number + 1
        self.guessed |= is_guess
        return self.passes[-1]

    def add_sums(self, block: Block, entry: Pass, sums: Sums) -> None:
        """Adds a pass's statistics to `sums`, unless a pending check finds that it was cleared."""
        for check in self._pending_checks:
            if block in check.places:
                _zero_where(sums, check.until[check.places[block]] > entry.number)
        add_to(self.sums.setdefault(block, {}), sums)

    # Noticing zero_grad()

    def forget_cleared(self) -> None:
        """Drops the calls whose gradient `zero_grad` has removed."""
        self.forget_removed()
        gradients = self._plain_gradients()
        marks = zip(gradients, marks_of(list(gradients.values())), strict=True)
        touched = [block for block, mark in marks if mark != self._marks.get(block)]
        if touched:
            are_zero = _are_zero([gradients[block] for block in touched]).tolist()
            self._drop(self.passes, set(compress(touched, are_zero)))
            self._mark(touched)

    def settle(self, more: Sequence[Tensor] = ()) -> list[float]:
        """Drops every call that has been cleared. It reads `more` in the same host sync."""
        self.forget_removed()
        self._check_for_zero_grad()
        checks, self._pending_checks = self._pending_checks, []
        values = iter(read_together([check.until for check in checks] + list(more)))
        for check in checks:
            ends = dict(zip(check.places, values, strict=False))
            for end in set(ends.values()) - {0}:
                stale = [entry for entry in self.passes if entry.number < end]
                self._drop(stale, {block for block in ends if ends[block] == end})
        return list(values)

    def forget_removed(self) -> None:
        """Drops the calls whose `.grad` is None. Outside FSDP2, that needs no host sync."""
        if self._shards and not _have_gradient(self._shards):
            self._shards = []
            self._drop(self.passes, set(self._blocks))
        gone = {b for b, grad in self._plain_gradients().items() if grad is None or grad.is_sparse}
        self._drop(self.passes, gone)

    def forget(self, blocks: Collection[Block]) -> None:
        self._drop(self.passes, blocks)

    def _check_for_zero_grad(self) -> None:
        """Tests on the device which gradients are zero, and zeroes those blocks' sums."""
        if not (gradients := self._plain_gradients()):
            return
        places = {block: place for place, block in enumerate(gradients)}
        zero = _are_zero(list(gradients.values()))
        if not self._pending_checks or self._pending_checks[-1].places != places:
            self._pending_checks.append(
                _PendingZeroGradCheck(places, torch.zeros_like(zero, dtype=torch.float32))
            )
        self._pending_checks[-1].until.masked_fill_(zero, self._next_number)
        for block in self.sums.keys() & places:
            _zero_where(self.sums[block], zero[places[block]])

    def _mark(self, blocks: Iterable[Block]) -> None:
        """Remembers the blocks' present gradients, so that a later write can be detected."""
        gradients = ((block, block.weight.grad) for block in blocks)
        dense = {block: g for block, g in gradients if not (g is None or g.is_sparse)}
        self._marks.update(zip(dense, marks_of(list(dense.values())), strict=True))

    def _drop(self, passes: list[Pass], blocks: Collection[Block]) -> None:
        """Removes the blocks' calls from these passes."""
        if not blocks:
            return
        for entry in passes:
            for call in chain.from_iterable(entry.calls.pop(block, ()) for block in blocks):
                call.pass_token = call.gy = None
        self.passes = [entry for entry in self.passes if entry.calls]
        self._blocks = {
            block: self._blocks[block] for entry in self.passes for block in entry.calls
        }
        self._measured = sum(entry.measured for entry in self.passes)
        self._pending_checks = self._pending_checks if self.passes else []
        self.backlog = {b: each for b, each in self.backlog.items() if b in self._blocks}
        for block in self.sums.keys() & blocks:
            if not any(call.summed for call in self.calls(block)):
                del self.sums[block]

    def release(self, block: Block) -> None:
        """Lets go of a block's tensors, once a batch has them."""
        self.sums.pop(block, None)
        for call in self.calls(block):
            call.release_tensors()

    def clear(self) -> None:
        """Empties the log and frees every tensor, even if the user keeps the graph alive."""
        for entry in self.passes:
            for call in chain.from_iterable(entry.calls.values()):
                call.pass_token = call.summed = None
                call.release_tensors()
        self.passes, self._shards, self._pending_checks, self._backward = [], [], [], None
        self.sums, self.backlog, self._blocks, self._marks = {}, {}, {}, {}
        self._measured = self._next_number = 0
        self.guessed = self.repeated = self._may_repeat = False

    def _plain_gradients(self) -> dict[Block, Any]:
        """Returns the weight's `.grad` for each block in the passes that FSDP2 does not manage."""
        return {b: b.weight.grad for b, is_managed in self._blocks.items() if not is_managed}


@torch.no_grad()
def _are_zero(gradients: list[Tensor]) -> Tensor:
    # This uses the L1 norm, because squares could underflow.
    return norms_of(local_parts(gradients), 1) == 0


def _zero_where(sums: Sums, condition: Tensor) -> None:
    for tensor in sums.values():
        tensor.masked_fill_(condition.to(tensor.device), 0)


def _have_gradient(shards: list[nn.Parameter]) -> bool:
    """Returns whether any of the shards has a gradient that is not zero."""
    gradients = [local(shard.grad) for shard in shards if shard.grad is not None]
    return bool(gradients) and bool(norms_of(gradients, 1).any())
