"""The sum of the examples' squared gradients, in a Kronecker basis."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import ExampleGradients, regrouped, rotate
from ekfac.statistics.rows import Piece, Rows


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
        self._rows, self._shape = rows.cut_in(_product_dtype(rows)), rows.shape
        self._examples = ExampleGradients(self._rows, input_basis, output_basis)
        self._input_basis, self._output_basis = (
            self._examples.input_basis,
            self._examples.output_basis,
        )
        self.total = rows.zeros(*rows.shape.matrix)
        for calls in rows.by_pass:
            calls = [regrouped(piece, rows.examples) for piece in calls]
            if calls and calls[0].layer.description.one_hot:
                self._add_tokens(calls)
                continue
            # With one position an example is a row, and needs no tensor of its own.
            aligned = [piece for piece in calls if piece.aligned]
            several = sum(piece.positions * piece.entries for piece in aligned) > 1
            for _, gradients in self._examples.chunks(aligned) if several else ():
                self.total += gradients.square_().sum(-3, dtype=self.total.dtype)
            for piece in calls:
                if not (several and piece.aligned):
                    self._add_rows(piece)
        self._add_lookups()

    def _add_rows(self, piece: Piece) -> None:
        """Squares each row's gradient on its own."""
        width = max(self._shape.channels * self._shape.taps, self._shape.outputs)
        for x, gy in self._rows.chunks(piece, width):
            for pair in self._examples.row_pairs(piece.layer, x, gy):
                inputs, outputs = (rows.flatten(-3, -2) for rows in pair)
                self.total += matmul(outputs.square().mT, inputs.square())
                if self._with_gradient:
                    part = matmul(outputs.mT, inputs)
                    self.gradient = part if self.gradient is None else self.gradient.add_(part)

    def _add_tokens(self, calls: list[Piece]) -> None:
        """For one-hot rows, where only an example's repeats of a token add up."""
        slots = self._shape.inputs + 1  # the last takes the padding
        keys, rows = [], []
        examples = max(len(piece.x) for piece in calls)
        for piece in calls:
            x, gy = self._rows.cut(piece, slice(0, len(piece.x)))
            tokens = piece.layer.input_rows(x, gy)[0, :, :, 0]
            if piece.aligned:
                whose = torch.arange(len(tokens), device=tokens.device)[:, None]
            else:  # each row counts on its own
                whose = examples + torch.arange(tokens.numel(), device=tokens.device).view_as(
                    tokens
                )
                examples += tokens.numel()
            keys.append((whose * slots + tokens).flatten())
            rows.append(rotate(piece.layer.output_rows(gy), self._output_basis).flatten(0, 2))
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
            rows = rotate(F.pad(rows, (0, int(shape.bias)))[None, None], self._input_basis)[0, 0]
            squares = self._rows.zeros(shape.outputs + 1, shape.inputs)
            squares = squares.index_add_(0, tokens, rows.square())[None, :-1]
            self.total += squares if basis is None else matmul(basis.square().mT, squares)


def _product_dtype(rows: Rows) -> torch.dtype:
    """`matmul_dtype`, unless it has too little range for squares or the work is sums of rows."""
    dtype, layer = rows.block.settings.matmul_dtype, rows.block.description
    unfit = dtype == torch.float16 or layer.elementwise or layer.one_hot
    return dtype if dtype is not None and not (unfit or rows.tied) else rows.dtype
