"""Products of each example's gradient, made from a layer's rows without holding the gradients."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.products import chunk_elements, matmul
from ekfac.statistics.example_gradients import ExampleGradients, regrouped, rotate
from ekfac.statistics.rows import Piece, Rows

# A product with many queries needs larger chunks than usual, to run at full speed.
_LARGER = 8


def has_one_row_each(rows: Rows) -> bool:
    """Whether the block is a linear layer that was called once, on a row for each example."""
    if len(rows.own) != 1 or rows.lookups or not rows.block.description.rows_are_input:
        return False
    return rows.own[0].aligned and rows.own[0].positions == 1 and rows.own[0].row_examples is None


def whole_pieces(rows: Rows) -> list[Piece]:
    """The block's calls, each with the examples on its first axis."""
    pieces = [regrouped(piece, rows.examples) for piece in rows.own + rows.lookups]
    if not all(piece.aligned for piece in pieces):
        raise ValueError(
            f"the rows of layer {rows.block.name!r} cannot be told apart by example: "
            "pass examples=, or fit the curvature with the layer in skip="
        )
    return pieces


class ByExample:
    """One block's examples, in a spectrum's basis or with None in the weights' own."""

    def __init__(self, rows: Rows, spectrum: Spectrum | None) -> None:
        bases = (None, None) if spectrum is None else (spectrum.input_basis, spectrum.output_basis)
        self._rows, self._gradients = rows, ExampleGradients(rows, *bases)
        self._pieces = whole_pieces(rows)
        self.positions = sum(piece.positions * piece.entries for piece in self._pieces)
        layer = rows.block.description
        # Then an example's gradient is g aᵀ, and is never built.
        self._is_one_row = (
            self.positions == 1 and bool(rows.own) and not (layer.one_hot or layer.sua)
        )

    def _row(self) -> tuple[Tensor, Tensor]:
        """(group, example, input) and (group, example, output)."""
        (piece,) = self._pieces
        x, gy = self._rows.cut(piece, slice(0, len(piece.x)))
        ((inputs, outputs),) = self._gradients.row_pairs(piece.layer, x, gy)
        return inputs[:, :, 0], outputs[:, :, 0]

    def _chunks(self, pieces: list[Piece], copies: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """(example, *matrix)."""
        for examples, gradients in self._gradients.chunks(pieces, copies) if pieces else ():
            yield examples, gradients.movedim(-3, 0)

    def squares(self, weights: Tensor, memo: dict[str, Tensor] | None = None) -> Tensor:
        """Σ weights · gradient², for each example.

        `memo` keeps what other gradients for the same input will need.
        """
        if not self._is_one_row:
            found = self._rows.zeros(self._rows.examples)
            for examples, gradients in self._chunks(self._pieces):
                found[examples] = gradients.square_().mul_(weights).flatten(1).sum(1)
            return found
        memo = {} if memo is None else memo
        if "inputs" in memo:
            outputs = self._output_row()
        else:
            inputs, outputs = self._row()
            memo["inputs"] = matmul(inputs.square(), weights.mT)
        return (outputs.square() * memo["inputs"]).sum((0, 2))

    def summed_squares(self, memo: dict[str, Tensor]) -> Tensor:
        """Σ gradient² over the examples, if each has one row. `memo` is as for `squares`."""
        if "inputs" in memo:
            outputs = self._output_row()
        else:
            inputs, outputs = self._row()
            memo["inputs"] = inputs.square()
        return matmul(outputs.square().mT, memo["inputs"])

    def _output_row(self) -> Tensor:
        (piece,) = self._pieces
        outputs = piece.layer.output_rows(piece.gy.to(self._rows.dtype))
        return rotate(outputs, self._gradients.output_basis)[:, :, 0]

    def write_gradients(self, examples: slice, into: Tensor) -> None:
        """Fills (example, *matrix) with some examples' gradients."""

        def part(piece: Piece) -> Piece:
            entries = slice(examples.start * piece.entries, examples.stop * piece.entries)
            return replace(piece, x=piece.x[entries], gy=piece.gy[entries])

        if not self._pieces:
            into.zero_()
        for chunk, gradients in self._chunks(list(map(part, self._pieces))):
            into[chunk] = gradients

    def weighted_sum(self, weights: Tensor) -> Tensor:
        """Σ weight · gradient over the examples."""
        if self._is_one_row:
            inputs, outputs = self._row()
            return matmul((outputs * weights[:, None]).mT, inputs)
        found = self._rows.zeros(*self._rows.shape.matrix)
        for examples, gradients in self._chunks(self._pieces):
            found += torch.tensordot(weights[examples], gradients, 1)
        return found

    def inner(self, others: Tensor) -> Tensor:
        """The inner products of (other, *matrix) with the gradients, as (other, example)."""
        if self._is_one_row and self._rows.shape.groups == 1:
            inputs, outputs = (rows[0] for rows in self._row())
            return bilinear(others.flatten(1, -2), outputs, inputs)
        found = self._rows.zeros(len(others), self._rows.examples)
        for examples, gradients in self._chunks(self._pieces, _LARGER):
            found[:, examples] = matmul(gradients.flatten(1), others.flatten(1).T).T
        return found


def bilinear(matrices: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
    """outputᵀ · matrix · input, as (matrix, example)."""
    # Small results that were kept between the large temporaries would split up a CPU's heap.
    found = outputs.new_empty(len(matrices), len(outputs))
    step = max(_LARGER * chunk_elements(inputs.device) // max(outputs.numel(), 1), 1)
    for some, into in zip(matrices.split(step), found.split(step), strict=True):
        applied = matmul(inputs, some.flatten(0, 1).T).unflatten(1, some.shape[:2])
        into.copy_(torch.einsum("nqo,no->qn", applied, outputs))
    return found
