"""Trading recorded tensors for their sums, so that memory does not grow with the passes."""

import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac.autograd import saves_lazily
from ekfac.capture.examples import count
from ekfac.capture.pass_log import PassLog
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
        self._waiting: deque[tuple[weakref.ref[Call], torch.Size, bool]] = deque()
        self._shared: dict[Any, Any] = {}  # the last input's Gram matrix

    def after_call(self, call: Call, output: Tensor) -> None:
        # The gradient shows the padding, and it costs nothing to wait while autograd holds x too.
        at_once = saves_lazily() or not call.block.settings.ignore_padding
        self._waiting.append((weakref.ref(call), output.shape, at_once))
        if len(self._waiting) > _SPARED_CALLS:
            reference, sizes, at_once = self._waiting.popleft()
            if at_once and (earlier := reference()) is not None and earlier.pass_token is None:
                self._trade_input(earlier, _stand_in(earlier, sizes))

    def on_gradient(self, call: Call, gradient: Tensor) -> Tensor:
        """Takes a call's only gradient, and returns what is left of it."""
        self._trade_input(call, gradient)
        shape = call.block.shape
        if shape is None or not _pays(call, gradient, shape.output_factor):
            return gradient
        with full_precision():
            call.grams["output"] = output_gram(_rows(call, gradient))
        return _hollow(gradient.shape)

    def add_up(
        self, blocks: Iterable[Block], passes: list[Pass], measure: Callable[[Batch, Pass], Sums]
    ) -> None:
        """Moves the blocks' complete calls in `passes` to the log's sums, where that pays."""
        for block in blocks:
            for entry in self._worth_adding(block, passes):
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

    def _worth_adding(self, block: Block, passes: list[Pass]) -> list[Pass]:
        complete = [
            p for p in passes if block in p.calls and all(map(_is_complete, p.calls[block]))
        ]
        calls = (call for entry in complete for call in entry.calls[block])
        held = sum(t.numel() for call in calls for t in (call.x, call.gy) if t is not None)
        if (shape := block.shape) is None or block.skip_reason or held < LEAST_ELEMENTS:
            return []
        room = math.prod(shape.input_factor) + math.prod(shape.output_factor)
        return complete if held >= room or block in self._log.sums else []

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


def _stand_in(call: Call, sizes: torch.Size) -> Tensor:
    """For a gradient that has yet to come. It is zero where the net's mask is."""
    mask, one = call.net_call.mask, call.block.weight.new_ones(())
    if isinstance(mask, Tensor) and mask.shape == sizes[:-1]:
        return mask.to(one)[..., None].expand(sizes)
    return one.expand(sizes)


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
