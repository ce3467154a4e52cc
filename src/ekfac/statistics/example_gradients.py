"""Each example's gradient in a Kronecker basis, a few examples at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.layers.base import LinearMap, total
from ekfac.linalg.products import matmul
from ekfac.statistics.rows import Piece, Rows


def regrouped(piece: Piece, examples: int) -> Piece:
    """With its rows sorted by their examples, if those are known. Zeros fill up the groups."""
    if piece.row_examples is None:
        return piece
    x, gy, by_row = piece.x, piece.gy, piece.layer.description.on_last_axis
    if by_row:
        x, gy = x.flatten(0, gy.ndim - 2), gy.flatten(0, -2)
    whose, order = piece.row_examples.sort(stable=True)
    whose, order = whose[whose >= 0], order[whose >= 0]
    ranks = torch.arange(len(whose), device=whose.device) - torch.searchsorted(whose, whose)
    size = int(ranks.max()) + 1 if len(ranks) else 1
    x, gy = (
        t.new_zeros(examples * size, *t.shape[1:]).index_copy_(0, whose * size + ranks, t[order])
        for t in (x, gy)
    )
    if not by_row:
        return replace(piece, x=x, gy=gy, aligned=True, row_examples=None, entries=size)
    x, gy = (t.unflatten(0, (examples, size)) for t in (x, gy))
    return replace(piece, x=x, gy=gy, aligned=True, row_examples=None, positions=size)


class ExampleGradients:
    """A block's rows, rotated. A basis is (group, n, n or fewer), or None for the identity."""

    def __init__(self, rows: Rows, input_basis: Tensor | None, output_basis: Tensor | None) -> None:
        self.rows, self._shape = rows, rows.shape
        self.input_basis, self.output_basis = (
            None if basis is None else basis.to(rows.device, rows.cut_dtype)
            for basis in (input_basis, output_basis)
        )

    def chunks(self, pieces: list[Piece], copies: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Some examples and their (..., group, example, output, input), summed over the pieces.

        The pieces are aligned. `copies` lets a chunk be that many times larger than usual.
        """
        shape = self._shape
        positions = sum(piece.positions * piece.entries for piece in pieces)
        width = 1 if self.rows.block.description.one_hot else shape.channels * shape.taps
        narrow = self._narrow_size()
        size = max(narrow or math.prod(shape.matrix), shape.groups * positions * width)
        # Rotating costs the same for each row as for each output, so the fewer are rotated.
        rows_first = positions < shape.outputs or shape.sua or bool(narrow)
        rows_first = rows_first or any(piece.layer.description.one_hot for piece in pieces)
        for examples in self.rows.ranges(len(pieces[0].x) // pieces[0].entries, -(-size // copies)):
            gradients = total(self._of_piece(piece, examples, rows_first) for piece in pieces)
            if not rows_first:
                gradients = rotate(gradients, self.input_basis)
                if self.output_basis is not None:
                    gradients = self.output_basis.mT[:, None] @ gradients
            yield examples, gradients

    def _narrow_size(self) -> int | None:
        """Of an example's gradient, if the bases keep so little that it pays to project rows."""
        if self.input_basis is None or self.output_basis is None:
            return None
        (*_, inputs, columns), (*_, outputs, rows) = self.input_basis.shape, self.output_basis.shape
        pays = (inputs + rows) * columns + outputs * rows < inputs * outputs
        return math.prod([*self._shape.matrix[:-2], rows, columns]) if pays else None

    def _of_piece(self, piece: Piece, examples: slice, rows_first: bool) -> Tensor:
        layer, (x, gy) = piece.layer, self.rows.cut(piece, examples)
        if layer.description.one_hot:
            return self._of_lookup(layer, x, gy)
        if rows_first:
            found = total(outputs.mT @ inputs for inputs, outputs in self.row_pairs(layer, x, gy))
        else:
            found = layer.example_gradients(x, gy)
            if self._shape.bias:
                found = torch.cat([found, layer.output_rows(gy).sum(2)[..., None]], -1)
        return found if piece.entries == 1 else found.unflatten(-3, (-1, piece.entries)).sum(-3)

    def _of_lookup(self, layer: LinearMap, x: Tensor, gy: Tensor) -> Tensor:
        """An embedding's row. One that is tied to an output head has the sides swapped."""
        is_tied, shape = layer in self.rows.block.lookups, self._shape
        tokens, rows = layer.input_rows(x, gy)[0], layer.output_rows(gy)
        rows = F.pad(rows, (0, int(shape.bias)))
        rows = rotate(rows, self.input_basis if is_tied else self.output_basis)[0]
        slots = (shape.outputs if is_tied else shape.inputs) + 1  # the last takes the padding
        if (basis := self.output_basis if is_tied else self.input_basis) is None:
            table = rows.new_zeros(len(rows), slots, rows.shape[-1])
            table = table.scatter_add_(1, tokens.expand_as(rows), rows)[None, :, :-1]
        else:
            table = (basis[:, tokens[..., 0] % (slots - 1)] * (tokens < slots - 1)).mT @ rows
        return table if is_tied else table.mT

    def row_pairs(self, layer: LinearMap, x: Tensor, gy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """`LinearMap.row_pairs`, with the bias's 1, in the bases."""
        basis = self.input_basis
        for inputs, outputs in layer.row_pairs(x, gy):
            if not self._shape.bias:
                inputs = rotate(inputs, basis)
            elif basis is None:
                inputs = F.pad(inputs, (0, 1), value=1)
            else:
                inputs = rotate(inputs, basis[:, :-1]).add_(basis[:, None, None, -1])
            yield inputs, rotate(outputs, self.output_basis)


def rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    """(..., group, example, row, feature) in the basis."""
    if basis is None:
        return rows
    return matmul(rows.flatten(-3, -2), basis).unflatten(-2, rows.shape[-3:-1])
