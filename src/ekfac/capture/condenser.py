"""Trading a call's large tensors for their Gram matrices, while the pass is still under way."""

import math
import weakref
from collections import deque
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.autograd import saves_lazily
from ekfac.capture.calls import Call, Pass
from ekfac.capture.chunks import Rows
from ekfac.capture.examples import count
from ekfac.capture.grams import input_gram, output_gram
from ekfac.linalg.precision import full_precision

# Fewer elements than this are not worth the kernels that would free them.
LEAST_ELEMENTS = 2**15
# The last calls stay whole, because one of them is the net's head. An unused pooler or a second
# head may come after it.
_SPARED_CALLS = 3


class Condenser:
    """For a method that needs only factors. Without it, hooks would undo checkpointing."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[weakref.ref[Call], torch.Size, bool]] = deque()
        self._shared: dict[Any, Any] = {}

    def after_call(self, call: Call, output: Tensor) -> None:
        # The gradient shows the padding, and it costs nothing to wait while autograd holds x too.
        early = saves_lazily() or not call.block.settings.ignore_padding
        self._waiting.append((weakref.ref(call), output.shape, early))
        if len(self._waiting) > _SPARED_CALLS:
            reference, sizes, early = self._waiting.popleft()
            if early and (earlier := reference()) is not None and earlier.owner is None:
                self._condense_input(earlier, _stand_in(earlier, sizes))

    def on_gradient(self, call: Call, gradient: Tensor) -> Tensor:
        """Takes a call's only gradient, and returns what is left of it."""
        self._condense_input(call, gradient)
        shape = call.block.shape
        if shape is None or not _pays(call, gradient, shape.output_factor):
            return gradient
        with full_precision(gradient.device):
            call.grams["output"] = output_gram(_rows(call, gradient))
        return _hollow(gradient.shape)

    def end_pass(self) -> None:
        self._shared.clear()

    def _condense_input(self, call: Call, gradient: Tensor) -> None:
        x, shape = call.x, call.block.shape
        if x is None or shape is None or call.grams or not _pays(call, x, shape.input_factor):
            return
        with full_precision(x.device):
            call.grams["input"] = input_gram(_rows(call, gradient), self._shared)
        call.keep(_hollow(x.shape))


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
    known = call.net_call.outline is not None
    examples = count([lone], call.block.settings).examples if known else call.length
    rows = Rows(call.block, [Pass.of([lone], examples)])
    call.live = rows.own[0].live
    return rows


def _hollow(sizes: torch.Size) -> Tensor:
    return torch.empty(sizes, device="meta")
