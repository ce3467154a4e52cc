"""A block's recorded tensors, arranged by example and read in chunks of bounded size."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ekfac.layers.base import LinearMap, total
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype
from ekfac.linalg.products import chunk_elements
from ekfac.statistics.calls import Call, Pass, Sums


@dataclass(frozen=True)
class Piece:
    """One call's input and output gradient, with the example axis first.

    Attributes:
        positions: The number of rows in each entry of the first axis.
        aligned: Whether the first axis holds exactly the examples of the pass.
        grams, row_examples: Those of the `Call`.
        padded: Whether a row with a gradient of zero counts as padding.
        live_at_first: The value of `live` from before `grams` replaced the tensors.
        entries: How many entries of the first axis each example has.
    """

    layer: LinearMap
    x: Tensor
    gy: Tensor
    positions: int
    aligned: bool
    grams: Sums
    padded: bool
    live_at_first: Tensor | None
    row_examples: Tensor | None
    entries: int = 1

    @cached_property
    def live(self) -> Tensor | None:
        """The mask of rows that are not padding, or None if none can be."""
        if self.grams or not self.padded:
            return self.live_at_first
        live = self.gy.any(-1)
        # On a CPU this needs no host sync, and it may save a copy of the input.
        return None if live.is_cpu and live.all() else live

    @property
    def key(self) -> tuple[Any, ...]:
        """A key that is equal for pieces whose input is the very same tensor."""
        x = self.x
        return id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()


def examples_first(call: Call, tensor: Tensor) -> Tensor:
    """Moves the example axis of a call's input or gradient to the front, or adds one."""
    return tensor[None] if call.axis is None else tensor.movedim(call.axis, 0)


class Rows:
    """All calls of one block on this rank, as pieces.

    Args:
        sampled: With False, the gradients are the training loss's even if targets were drawn.

    Attributes:
        own, by_pass: The calls of the block's own layers, in one list and by pass.
        lookups: The calls of embeddings that are tied to the block.
    """

    def __init__(self, block: Block, passes: list[Pass], sampled: bool = True) -> None:
        assert block.shape is not None
        self.block, self.shape, self._sampled = block, block.shape, sampled
        self.dtype, self.device = working_dtype(block.weight.dtype), block.device
        self.cut_dtype, self.tied = self.dtype, bool(block.lookups)
        self.by_pass: list[list[Piece]] = []
        self.examples = sum(entry.measured for entry in passes)
        self.lookups: list[Piece] = []
        self._summed: list[tuple[int, int]] = []
        for entry in passes:
            calls = entry.calls.get(block, ())
            self._summed += [call.summed for call in calls if call.summed]
            several = sum(call.layer not in block.lookups for call in calls) > 1
            pieces = [self._arrange(c, entry.measured, several) for c in calls if not c.summed]
            pieces = [piece for piece in pieces if piece.gy.numel()]
            self.by_pass.append([piece for piece in pieces if piece.layer not in block.lookups])
            self.lookups += [piece for piece in pieces if piece.layer in block.lookups]
        self.own = [piece for pieces in self.by_pass for piece in pieces]

    def _arrange(self, call: Call, examples: int, several: bool) -> Piece:
        """Makes a call's piece. `several` says that the block has other calls in the same pass."""
        x, gy, layer = call.x, call.gradient if self._sampled else call.gy, call.layer
        assert x is not None
        assert gy is not None
        each_row = self.shape.groups * self.shape.outputs
        padded = self.block.settings.ignore_padding and layer.description.on_last_axis
        padded = padded and (several or gy.numel() != examples * each_row)
        if padded and call.gy is not None and gy is not call.gy:
            gy = gy * call.gy.any(-1, keepdim=True)  # Only the training loss knows the mask.
        x, gy = examples_first(call, x), examples_first(call, gy)
        if layer.description.on_last_axis and gy.ndim > 2 and gy.shape[:2] == (1, examples):
            x, gy = x[0], gy[0]  # This is a recurrent state, (1, example, feature).

        each_row = gy.shape[-1] if layer in self.block.lookups else each_row
        positions, aligned = math.prod(gy.shape[1:]) // each_row, len(x) == examples
        padded = padded and not self.shape.elementwise
        return Piece(
            layer, x, gy, positions, aligned, call.grams, padded, call.live, call.row_examples
        )

    def padding(self) -> Tensor | None:
        """Returns the number of padding rows as a scalar on the device, or None if none can be."""
        masks = [piece.live for piece in self.own if piece.live is not None]
        return total((~live).sum(dtype=self.dtype) for live in masks) if masks else None

    def counts(self) -> tuple[int, int]:
        """Returns this rank's numbers of output and input rows, including those already summed."""
        outputs, inputs = zip(self.held_counts(), *self._summed, strict=True)
        return sum(outputs), sum(inputs)

    def held_counts(self) -> tuple[int, int]:
        """Returns the numbers of output and input rows whose tensors are still held."""
        rows = [len(piece.gy) * piece.positions for piece in self.own]
        inputs = (p.layer.input_count(p.x, count) for p, count in zip(self.own, rows, strict=True))
        return sum(rows), sum(inputs)

    def ranges(self, examples: int, size: int) -> Iterator[slice]:
        """Splits the examples into even slices, for temporaries of `size` elements each."""
        step = math.ceil(examples / math.ceil(examples * size / chunk_elements(self.device)))
        return (slice(start, start + step) for start in range(0, examples, step))

    def cut(self, piece: Piece, examples: slice) -> tuple[Tensor, Tensor]:
        """Returns the input and output gradient of some examples, in `cut_dtype`."""
        entries = slice(examples.start * piece.entries, examples.stop * piece.entries)
        x, gy = piece.x[entries], piece.gy[entries].to(self.cut_dtype)
        return x if piece.layer.description.one_hot else x.to(self.cut_dtype), gy

    def cut_in(self, dtype: torch.dtype) -> "Rows":
        """Returns the same rows with another `cut_dtype`."""
        other = copy.copy(self)
        other.cut_dtype = dtype
        return other

    def chunks(self, piece: Piece, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `cut` of each slice of examples, for temporaries of `width` elements a row."""
        size = self.shape.groups * piece.positions * width
        return (self.cut(piece, examples) for examples in self.ranges(len(piece.x), size))

    def live_chunks(self, piece: Piece, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the piece's tensors in chunks, with zeros for the inputs of padding rows."""
        start = 0
        for x, gy in self.chunks(piece, width):
            if piece.live is not None:
                x = piece.layer.without_padding(x, piece.live[start : (start := start + len(x))])
            yield x, gy

    def lookup_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the tokens that each tied embedding read, (row,), and gradients, (row, width)."""
        for piece in self.lookups:
            rows = piece.layer.output_rows(piece.gy).flatten(0, 2).to(self.dtype)
            yield piece.layer.input_rows(piece.x, piece.gy).flatten(), rows

    def zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, dtype=self.dtype, device=self.device)
