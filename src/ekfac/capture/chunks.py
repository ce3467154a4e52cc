"""A block's recorded tensors, and how they are cut into chunks of bounded size."""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.calls import Call, Pass, Sums
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype
from ekfac.linalg.products import chunk_elements


@dataclass(frozen=True)
class Piece:
    """A call's tensors, example axis first."""

    layer: LinearMap
    x: Tensor
    gy: Tensor
    positions: int
    aligned: bool  # whether the first axis holds the examples of the pass
    grams: Sums  # by side, where the tensor is only a shape

    @property
    def key(self) -> tuple[Any, ...]:
        """Equal for pieces that have the very same input."""
        x = self.x
        return id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride()


class Rows:
    """One block's calls on this rank, to be read a chunk of examples at a time.

    With `sampled` off, the gradients are the training loss's even if targets were drawn.
    """

    def __init__(self, block: Block, passes: list[Pass], sampled: bool = True) -> None:
        assert block.shape is not None
        self.block, self.shape, self._sampled = block, block.shape, sampled
        self.dtype, self.device = working_dtype(block.weight.dtype), block.weight.device
        self.cut_dtype, self.tied = self.dtype, bool(block.lookups)
        self.by_pass: list[list[Piece]] = []
        self.lookups: list[Piece] = []  # the calls of embeddings that are tied to the block
        self._folded: list[tuple[int, int]] = []
        for entry in passes:
            calls = entry.calls.get(block, ())
            self._folded += [call.folded for call in calls if call.folded]
            pieces = [self._arrange(call, entry.measured) for call in calls if not call.folded]
            pieces = [piece for piece in pieces if piece.gy.numel()]
            self.by_pass.append([piece for piece in pieces if piece.layer not in block.lookups])
            self.lookups += [piece for piece in pieces if piece.layer in block.lookups]
        self.own = [piece for pieces in self.by_pass for piece in pieces]

    def _arrange(self, call: Call, examples: int) -> Piece:
        x, gy = call.x, call.gradient if self._sampled else call.gy
        assert x is not None
        assert gy is not None
        axis = call.layer.example_axis(x)
        x, gy = (t[None] if axis is None else t.movedim(axis, 0) for t in (x, gy))
        positions = math.prod(gy.shape[1:]) // (self.shape.groups * self.shape.outputs)
        return Piece(call.layer, x, gy, positions, len(x) == examples, call.grams)

    def counts(self) -> tuple[int, int]:
        """This rank's output rows and input rows, with those that were folded."""
        outputs, inputs = zip(self.held_counts(), *self._folded, strict=True)
        return sum(outputs), sum(inputs)

    def held_counts(self) -> tuple[int, int]:
        rows = [len(piece.gy) * piece.positions for piece in self.own]
        inputs = (p.layer.input_count(p.x, count) for p, count in zip(self.own, rows, strict=True))
        return sum(rows), sum(inputs)

    def ranges(self, examples: int, size: int) -> Iterator[slice]:
        """Even ranges of examples, for temporaries of `size` elements an example."""
        step = math.ceil(examples / math.ceil(examples * size / chunk_elements(self.device)))
        return (slice(start, start + step) for start in range(0, examples, step))

    def cut(self, piece: Piece, examples: slice) -> tuple[Tensor, Tensor]:
        x, gy = piece.x[examples], piece.gy[examples].to(self.cut_dtype)
        return x if piece.layer.description.one_hot else x.to(self.cut_dtype), gy

    def cut_in(self, dtype: torch.dtype) -> "Rows":
        """The same rows, with their chunks in another precision."""
        other = copy.copy(self)
        other.cut_dtype = dtype
        return other

    def chunks(self, piece: Piece, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        """The piece's tensors, for temporaries of `width` elements a row."""
        size = self.shape.groups * piece.positions * width
        return (self.cut(piece, examples) for examples in self.ranges(len(piece.x), size))

    def lookup_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The tokens that tied embeddings read, and the gradient that each got."""
        for piece in self.lookups:
            rows = piece.layer.output_rows(piece.gy).flatten(0, 2).to(self.dtype)
            yield piece.layer.input_rows(piece.x, piece.gy).flatten(), rows

    def zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, dtype=self.dtype, device=self.device)
