"""Trading recorded tensors for their sums, so that memory does not grow with the passes."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import has_saved_tensors_hooks, in_backward, save_as_activation
from ekfac.capture.examples import count
from ekfac.capture.pass_log import Backlog, PassLog
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.batch import Batch, Counts
from ekfac.statistics.calls import Call, Pass, Sums
from ekfac.statistics.grams import input_gram, output_gram
from ekfac.statistics.rows import Rows

# Fewer elements than this are not worth the kernels that would free them.
LEAST_ELEMENTS = 2**17
# The last calls stay whole, because one of them is the net's head. An unused pooler or a second
# head may come after it.
_SPARED_CALLS = 3


class GramAccumulator:
    """Measures calls before the step does, wherever the result takes less room than they do.

    Attributes:
        early: Whether a call may give up its tensors for Gram matrices while its pass is under
            way. Only factors can be had from it then, but checkpointing saves what it should.
    """

    def __init__(self, log: PassLog) -> None:
        self.early, self._log = False, log
        self._waiting: deque[tuple[weakref.ref[Call], torch.Size] | None] = deque()
        self._shared: dict[Any, Any] = {}  # the last input's Gram matrix

    def after_call(self, call: Call, output: Tensor, is_compiled: bool) -> None:
        x, shape, is_lazy = call.x, call.block.shape, has_saved_tensors_hooks()
        assert x is not None
        assert shape is not None
        padded = call.block.settings.ignore_padding and call.layer.description.on_last_axis
        # Only the gradient shows the padding, so the input waits for it as autograd's own do.
        if padded and is_lazy and not is_compiled and _pays(call, x, shape.input_factor):
            call.recall = save_as_activation(x)
            call.keep(_hollow(x.shape))
        if in_backward():  # most calls that checkpointing makes again get no gradient
            return
        at_once = not padded and (is_lazy or not call.block.settings.ignore_padding)
        self._waiting.append((weakref.ref(call), output.shape) if at_once else None)
        if len(self._waiting) > _SPARED_CALLS and (due := self._waiting.popleft()):
            earlier, sizes = due[0](), due[1]
            if earlier is not None and earlier.pass_token is None:
                self._trade_input(earlier, earlier.block.weight.new_ones(()).expand(sizes))

    def on_gradient(self, call: Call, gradient: Tensor) -> Tensor:
        """Takes a call's only gradient, and returns what is left of it."""
        self._trade_input(call, gradient)
        shape = call.block.shape
        if shape is None or not _pays(call, gradient, shape.output_factor):
            return gradient
        with full_precision():
            call.grams["output"] = output_gram(_rows(call, gradient))
        return _hollow(gradient.shape)

    def offer(self, ended: Pass) -> None:
        """Puts a pass in the backlog of each block whose calls in it are complete."""
        for block, calls in ended.calls.items():
            if all(map(_is_complete, calls)):
                backlog = self._log.backlog.setdefault(block, Backlog())
                backlog.passes.append(ended)
                tensors = (tensor for call in calls for tensor in (call.x, call.gy))
                backlog.elements += sum(t.numel() for t in tensors if t is not None)

    def add_up(self, blocks: Iterable[Block], measure: Callable[[Batch, Pass], Sums]) -> None:
        """Moves the blocks' backlogs to the log's sums, where that pays."""
        for block in filter(self._is_worth_adding, blocks):
            for entry in self._log.backlog.pop(block).passes:
                if block not in entry.calls or not all(map(_is_complete, entry.calls[block])):
                    continue  # it has left `.grad` since, or was offered twice
                rows = Rows(block, [entry])
                with full_precision():
                    sums = measure(Batch(rows, Counts(), 1, self._shared, {}), entry)
                if (padding := rows.padding()) is not None:
                    sums["padding"] = padding
                self._log.add_sums(block, entry, sums)
                for index, call in enumerate(entry.calls[block]):
                    call.summed = (0, 0) if index else rows.held_counts()
                    call.let_go()
        self._shared.clear()

    def _is_worth_adding(self, block: Block) -> bool:
        backlog, shape = self._log.backlog.get(block), block.shape
        if backlog is None or shape is None or block.skip_reason:
            return False
        room = math.prod(shape.input_factor) + math.prod(shape.output_factor)
        return backlog.elements >= max(LEAST_ELEMENTS, 0 if block in self._log.sums else room)

    def _trade_input(self, call: Call, gradient: Tensor) -> None:
        x, shape = call.x, call.block.shape
        if x is None or shape is None or call.grams or not _pays(call, x, shape.input_factor):
            return
        with full_precision():
            call.grams["input"] = input_gram(_rows(call, gradient), self._shared)
        call.keep(_hollow(x.shape))


def _is_complete(call: Call) -> bool:
    """One that lacks its drawn targets' gradient is left for the step, which says what is wrong."""
    is_drawn = call.sampled is not None or call.block.settings.likelihood is None
    return call.final and call.x is not None and call.intact and is_drawn


def _pays(call: Call, tensor: Tensor, factor: tuple[int, ...]) -> bool:
    large = tensor.numel() >= max(LEAST_ELEMENTS, math.prod(factor))
    return large and call.intact and not call.layer.description.one_hot


def _rows(call: Call, gradient: Tensor) -> Rows:
    """Also leaves the call its padding, which could not be found later."""
    lone = replace(call, gy=gradient)
    known = call.net_call.shapes is not None
    examples = count([lone], call.block.settings).examples if known else call.length
    rows = Rows(call.block, [Pass.of([lone], examples)])
    call.live = rows.own[0].live
    return rows


def _hollow(sizes: torch.Size) -> Tensor:
    return torch.empty(sizes, device="meta")
