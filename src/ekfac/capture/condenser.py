"""Trading a call's large tensors for their Gram matrices, while the pass is still under way."""

import math
import weakref
from collections import deque
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.calls import Call, Pass
from ekfac.capture.chunks import Rows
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
        self._waiting: deque[tuple[weakref.ref[Call], torch.Size]] = deque()
        self._shared: dict[Any, Any] = {}

    def after_call(self, call: Call, output: Tensor) -> None:
        self._waiting.append((weakref.ref(call), output.shape))
        if len(self._waiting) > _SPARED_CALLS:
            reference, sizes = self._waiting.popleft()
            if (earlier := reference()) is not None and earlier.owner is None:
                self._condense_input(earlier, sizes)

    def on_gradient(self, call: Call, gradient: Tensor) -> Tensor:
        """Takes a call's only gradient, and returns what is left of it."""
        self._condense_input(call, gradient.shape)
        self._shared.clear()
        shape = call.block.shape
        if shape is None or not _pays(call, gradient, shape.output_factor):
            return gradient
        with full_precision(gradient.device):
            call.grams["output"] = output_gram(_rows(call, gradient))
        return _hollow(gradient.shape)

    def _condense_input(self, call: Call, output_sizes: torch.Size) -> None:
        x, shape = call.x, call.block.shape
        if x is None or shape is None or call.grams or not _pays(call, x, shape.input_factor):
            return
        with full_precision(x.device):
            rows = _rows(call, x.new_zeros(()).expand(output_sizes))
            call.grams["input"] = input_gram(rows, self._shared)
        call.keep(_hollow(x.shape))


def _pays(call: Call, tensor: Tensor, factor: tuple[int, ...]) -> bool:
    large = tensor.numel() >= max(LEAST_ELEMENTS, math.prod(factor))
    return large and call.intact and not call.layer.description.one_hot


def _rows(call: Call, gradient: Tensor) -> Rows:
    lone = Call(call.block, call.layer, call.examples, call.length, call.x, gy=gradient)
    return Rows(call.block, [Pass.of([lone])])


def _hollow(sizes: torch.Size) -> Tensor:
    return torch.empty(sizes, device="meta")
