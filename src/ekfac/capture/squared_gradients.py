"""The sum of the examples' squared gradients, in a Kronecker basis."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.chunks import Piece, Rows
from ekfac.layers.base import LinearMap, total
from ekfac.linalg.products import matmul


class SquaredGradients:
    """`total` holds the sum, in the shape of the gradient matrix.

    With `with_gradient`, `gradient` is the plain sum over the rows that were squared one by one.
    """

    def __init__(
        self,
        rows: Rows,
        input_basis: Tensor | None,
        output_basis: Tensor | None,
        with_gradient: bool = False,
    ) -> None:
        self._with_gradient = with_gradient
        self.gradient: Tensor | None = None
        self._rows, self._shape = rows.cut_in(dtype := _product_dtype(rows)), rows.shape
        self._input_basis, self._output_basis = (
            None if basis is None else basis.to(dtype) for basis in (input_basis, output_basis)
        )
        self.total = rows.zeros(*rows.shape.matrix)
        for calls in rows.by_pass:
            if calls and calls[0].layer.description.one_hot:
                self._add_tokens(calls)
                continue
            # With one position an example is a row, and needs no tensor of its own.
            several = sum(piece.positions for piece in calls if piece.aligned) > 1
            if several:
                self._add_examples([piece for piece in calls if piece.aligned])
            for piece in calls:
                if not (several and piece.aligned):
                    self._add_rows(piece)
        self._add_lookups()

    def _add_rows(self, piece: Piece) -> None:
        """Squares each row's gradient on its own."""
        width = max(self._shape.channels * self._shape.taps, self._shape.outputs)
        for x, gy in self._rows.chunks(piece, width):
            for pair in self._rotated_rows(piece.layer, x, gy):
                inputs, outputs = (rows.flatten(-3, -2) for rows in pair)
                self.total += matmul(outputs.square().mT, inputs.square())
                if self._with_gradient:
                    part = matmul(outputs.mT, inputs)
                    self.gradient = part if self.gradient is None else self.gradient.add_(part)

    def _add_examples(self, calls: list[Piece]) -> None:
        """Squares each example's gradient, summed over its positions and calls."""
        shape = self._shape
        positions = sum(piece.positions for piece in calls)
        size = max(self.total.numel(), shape.groups * positions * shape.channels * shape.taps)
        # Rotating costs the same for each row as for each output, so the fewer are rotated.
        rows_first = positions < shape.outputs or shape.sua
        gradients_of = self._rotated_gradients if rows_first else self._gradients
        for examples in self._rows.ranges(len(calls[0].x), size):
            gradients = total(gradients_of(p.layer, *self._rows.cut(p, examples)) for p in calls)
            if not rows_first:
                gradients = _rotate(gradients, self._input_basis)
                if self._output_basis is not None:
                    gradients = self._output_basis.mT[:, None] @ gradients
            self.total += gradients.square_().sum(-3, dtype=self.total.dtype)

    def _add_tokens(self, calls: list[Piece]) -> None:
        """The same for one-hot rows, where only an example's repeats of a token add up."""
        slots = self._shape.inputs + 1  # the last takes the padding
        keys, rows = [], []
        owners = max(len(piece.x) for piece in calls)
        for piece in calls:
            x, gy = self._rows.cut(piece, slice(None))
            tokens = piece.layer.input_rows(x, gy)[0, :, :, 0]
            if piece.aligned:
                owner = torch.arange(len(tokens), device=tokens.device)[:, None]
            else:  # each row counts on its own
                owner = owners + torch.arange(tokens.numel(), device=tokens.device).view_as(tokens)
                owners += tokens.numel()
            keys.append((owner * slots + tokens).flatten())
            rows.append(_rotate(piece.layer.output_rows(gy), self._output_basis).flatten(0, 2))
        # Each row is added to the first of its equals. Counting them would wait for the device.
        pairs = torch.cat(keys).sort().values
        sums = self._rows.zeros(len(pairs), self._shape.outputs)
        sums.index_add_(0, torch.searchsorted(pairs, torch.cat(keys)), torch.cat(rows))
        squares = self._rows.zeros(slots, self._shape.outputs)
        self.total += squares.index_add_(0, pairs % slots, sums.square_())[:-1].T

    def _add_lookups(self) -> None:
        """A tied embedding's row is the head's with the sides swapped."""
        shape, basis = self._shape, self._output_basis
        for tokens, rows in self._rows.lookup_rows():
            rows = _rotate(F.pad(rows, (0, int(shape.bias)))[None, None], self._input_basis)[0, 0]
            squares = self._rows.zeros(shape.outputs + 1, shape.inputs)
            squares = squares.index_add_(0, tokens, rows.square())[None, :-1]
            self.total += squares if basis is None else matmul(basis.square().mT, squares)

    def _gradients(self, layer: LinearMap, x: Tensor, gy: Tensor) -> Tensor:
        """(group, example, output, input)."""
        gradients = layer.example_gradients(x, gy)
        if not self._shape.bias:
            return gradients
        return torch.cat([gradients, layer.output_rows(gy).sum(2)[..., None]], -1)

    def _rotated_gradients(self, layer: LinearMap, x: Tensor, gy: Tensor) -> Tensor:
        return total(outputs.mT @ inputs for inputs, outputs in self._rotated_rows(layer, x, gy))

    def _rotated_rows(
        self, layer: LinearMap, x: Tensor, gy: Tensor
    ) -> Iterator[tuple[Tensor, Tensor]]:
        basis = self._input_basis
        for inputs, outputs in layer.row_pairs(x, gy):
            if not self._shape.bias:
                inputs = _rotate(inputs, basis)
            elif basis is None:
                inputs = F.pad(inputs, (0, 1), value=1)
            else:
                inputs = _rotate(inputs, basis[:, :-1]).add_(basis[:, None, None, -1])
            yield inputs, _rotate(outputs, self._output_basis)


def _product_dtype(rows: Rows) -> torch.dtype:
    """`matmul_dtype`, unless it has too little range for squares or the work is sums of rows."""
    dtype, layer = rows.block.settings.matmul_dtype, rows.block.description
    unfit = dtype == torch.float16 or layer.elementwise or layer.one_hot
    return dtype if dtype is not None and not (unfit or rows.tied) else rows.dtype


def _rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    """(..., group, example, row, feature) in the basis."""
    if basis is None:
        return rows
    return matmul(rows.flatten(-3, -2), basis).unflatten(-2, rows.shape[-3:-1])
