"""Replacing recorded tensors by their sums, so that memory does not grow with accumulation.

There are two ways to do so. `offer` and `add_up` measure a whole pass once it has ended. With
`early`, a single call's input or gradient is replaced by its Gram matrix while the pass still runs.
"""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import has_saved_tensors_hooks, in_backward, save_as_activation
from ekfac.capture.batch_size import count_examples
from ekfac.capture.pass_log import Backlog, PassLog
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.batch import Batch, Counts, input_gram, output_gram
from ekfac.statistics.calls import Call, Pass, Sums
from ekfac.statistics.rows import Rows

# A smaller tensor is not worth the kernels that would free it.
MIN_ELEMENTS = 2**17
# This many of the latest calls stay whole, because one of them is the net's head, whose gradient
# the checks read. An unused pooler or a second head may come after it.
_SPARED_CALLS = 3


class GramAccumulator:
    """Measures calls before the step does, wherever the result is smaller than their tensors.

    Attributes:
        early: Whether a call may be reduced to Gram matrices during its pass. It can then give only
            the Kronecker factors, but activation checkpointing saves as much memory as it should.
    """

    def __init__(self, log: PassLog) -> None:
        self.early, self._log = False, log
        self._waiting: deque[tuple[weakref.ref[Call], torch.Size] | None] = deque()
        self._shared: dict[Any, Any] = {}  # This is the cache of `input_gram`.

    def after_call(self, call: Call, output: Tensor, is_compiled: bool) -> None:
        """Handles a new call during the forward pass, and reduces the input of an earlier one."""
        x, shape, is_lazy = call.x, call.block.shape, has_saved_tensors_hooks()
        assert x is not None
        assert shape is not None
        padded = call.block.settings.ignore_padding and call.layer.description.on_last_axis
        # Only the gradient shows which rows are padding. So the input has to wait for it, and is
        # saved as an activation until then.
        if padded and is_lazy and not is_compiled and _gram_is_smaller(call, x, shape.input_factor):
            call.recall = save_as_activation(x)
            call.keep(_placeholder(x.shape))
        if in_backward():  # Most calls that checkpointing recomputes get no gradient.
            return
        at_once = not padded and (is_lazy or not call.block.settings.ignore_padding)
        self._waiting.append((weakref.ref(call), output.shape) if at_once else None)
        if len(self._waiting) > _SPARED_CALLS and (due := self._waiting.popleft()):
            earlier, sizes = due[0](), due[1]
            if earlier is not None and earlier.pass_token is None:
                self._reduce_input(earlier, earlier.block.weight.new_ones(()).expand(sizes))

    def on_gradient(self, call: Call, gradient: Tensor) -> Tensor:
        """Reduces a call when its only gradient arrives, and returns that or a placeholder."""
        self._reduce_input(call, gradient)
        shape = call.block.shape
        if shape is None or not _gram_is_smaller(call, gradient, shape.output_factor):
            return gradient
        with full_precision():
            call.grams["output"] = output_gram(_rows(call, gradient))
        return _placeholder(gradient.shape)

    def offer(self, ended: Pass) -> None:
        """Adds a pass to the backlog of each block whose calls in it are complete."""
        for block, calls in ended.calls.items():
            if all(map(_is_complete, calls)):
                backlog = self._log.backlog.setdefault(block, Backlog())
                backlog.passes.append(ended)
                tensors = (tensor for call in calls for tensor in (call.x, call.gy))
                backlog.elements += sum(t.numel() for t in tensors if t is not None)

    def add_up(self, blocks: Iterable[Block], measure: Callable[[Batch], Sums]) -> None:
        """Measures the blocks' backlogs into the log's sums, where that saves memory."""
        for block in filter(self._is_worth_adding, blocks):
            for entry in self._log.backlog.pop(block).passes:
                if block not in entry.calls or not all(map(_is_complete, entry.calls[block])):
                    continue  # The pass has left `.grad` since, or was offered twice.
                rows = Rows(block, [entry])
                with full_precision():
                    sums = measure(Batch(rows, Counts(), 1, self._shared, {}))
                if (padding := rows.padding()) is not None:
                    sums["padding"] = padding
                self._log.add_sums(block, entry, sums)
                for index, call in enumerate(entry.calls[block]):
                    call.summed = (0, 0) if index else rows.held_counts()
                    call.release_tensors()
        self._shared.clear()

    def _is_worth_adding(self, block: Block) -> bool:
        backlog, shape = self._log.backlog.get(block), block.shape
        if backlog is None or shape is None or block.skip_reason:
            return False
        factor_elements = math.prod(shape.input_factor) + math.prod(shape.output_factor)
        return backlog.elements >= max(
            MIN_ELEMENTS, 0 if block in self._log.sums else factor_elements
        )

    def _reduce_input(self, call: Call, gradient: Tensor) -> None:
        """Replaces a call's input by its Gram matrix, if that is smaller."""
        x, shape = call.x, call.block.shape
        if (
            x is None
            or shape is None
            or call.grams
            or not _gram_is_smaller(call, x, shape.input_factor)
        ):
            return
        with full_precision():
            call.grams["input"] = input_gram(_rows(call, gradient), self._shared)
        call.keep(_placeholder(x.shape))


def _is_complete(call: Call) -> bool:
    """Returns whether a call can be measured. A faulty one is left for the step to report."""
    is_drawn = call.sampled is not None or call.block.settings.likelihood is None
    return call.final and call.x is not None and call.intact and is_drawn


def _gram_is_smaller(call: Call, tensor: Tensor, factor: tuple[int, ...]) -> bool:
    large = tensor.numel() >= max(MIN_ELEMENTS, math.prod(factor))
    return large and call.intact and not call.layer.description.one_hot


def _rows(call: Call, gradient: Tensor) -> Rows:
    """Returns the rows of one call. It also saves the padding mask, which is lost afterwards."""
    single = replace(call, gy=gradient)
    known = call.net_call.shapes is not None
    examples = count_examples([single], call.block.settings).examples if known else call.length
    rows = Rows(call.block, [Pass.of([single], examples)])
    call.live = rows.own[0].live
    return rows


def _placeholder(sizes: torch.Size) -> Tensor:
    """Returns a tensor that has a shape but no memory."""
    return torch.empty(sizes, device="meta")
