"""Each example's gradient in a Kronecker eigenbasis, and the sum of their squares.

An example's gradient is the sum over its positions of g aᵀ. In the bases Qg and Qa it is

    R = Σ (Qgᵀ g) (Qaᵀ a)ᵀ

The mean of R² over the examples is EKFAC's corrected eigenvalues (George et al. 2018). R is as
large as the weight, so it is built for only a few examples at a time. With one position, R² is the
outer product of two squared vectors, and R is never built.
"""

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
    """Returns the piece with its rows sorted by example, if `row_examples` is set.

    Examples with fewer rows than others are padded with zeros.
    """
    if piece.row_examples is None:
        return piece
    x, gy, by_row = piece.x, piece.gy, piece.layer.description.on_last_axis
    if by_row:
        x, gy = x.flatten(0, gy.ndim - 2), gy.flatten(0, -2)
    example_index, order = piece.row_examples.sort(stable=True)
    example_index, order = example_index[example_index >= 0], order[example_index >= 0]
    ranks = torch.arange(len(example_index), device=example_index.device) - torch.searchsorted(
        example_index, example_index
    )
    size = int(ranks.max()) + 1 if len(ranks) else 1
    x, gy = (
        t.new_zeros(examples * size, *t.shape[1:]).index_copy_(
            0, example_index * size + ranks, t[order]
        )
        for t in (x, gy)
    )
    if not by_row:
        return replace(piece, x=x, gy=gy, aligned=True, row_examples=None, entries=size)
    x, gy = (t.unflatten(0, (examples, size)) for t in (x, gy))
    return replace(piece, x=x, gy=gy, aligned=True, row_examples=None, positions=size)


class ExampleGradients:
    """Computes a block's per-example gradients in two bases.

    A basis is (group, n, k) with k ≤ n, or None for the identity.
    """

    def __init__(self, rows: Rows, input_basis: Tensor | None, output_basis: Tensor | None) -> None:
        self.rows, self._shape = rows, rows.shape
        self.input_basis, self.output_basis = (
            None if basis is None else basis.to(rows.device, rows.cut_dtype)
            for basis in (input_basis, output_basis)
        )

    def chunks(self, pieces: list[Piece], copies: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yields slices of examples with their gradients, (..., group, example, output, input).

        Args:
            pieces: The calls to sum over. Each must have the examples on its first axis.
            copies: A chunk may be this many times larger than usual.
        """
        shape = self._shape
        positions = sum(piece.positions * piece.entries for piece in pieces)
        width = 1 if self.rows.block.description.one_hot else shape.channels * shape.taps
        narrow = self._narrow_size()
        size = max(narrow or math.prod(shape.matrix), shape.groups * positions * width)
        # Either the rows or the finished gradients can be rotated. It is cheaper to rotate the rows
        # if an example has fewer positions than the layer has outputs.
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
        """Returns the size of a projected gradient, if it is cheaper to project the rows first."""
        if self.input_basis is None or self.output_basis is None:
            return None
        (*_, inputs, columns), (*_, outputs, rows) = self.input_basis.shape, self.output_basis.shape
        pays = (inputs + rows) * columns + outputs * rows < inputs * outputs
        return math.prod([*self._shape.matrix[:-2], rows, columns]) if pays else None

    def _of_piece(self, piece: Piece, examples: slice, rows_first: bool) -> Tensor:
        """Returns some examples' gradients in one call. They are rotated only if `rows_first`."""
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
        """Returns some examples' gradients of an embedding. A tied one has its sides swapped."""
        is_tied, shape = layer in self.rows.block.lookups, self._shape
        tokens, rows = layer.input_rows(x, gy)[0], layer.output_rows(gy)
        rows = F.pad(rows, (0, int(shape.bias)))
        rows = rotate(rows, self.input_basis if is_tied else self.output_basis)[0]
        # The last slot collects the padding.
        slots = (shape.outputs if is_tied else shape.inputs) + 1
        if (basis := self.output_basis if is_tied else self.input_basis) is None:
            table = rows.new_zeros(len(rows), slots, rows.shape[-1])
            table = table.scatter_add_(1, tokens.expand_as(rows), rows)[None, :, :-1]
        else:
            table = (basis[:, tokens[..., 0] % (slots - 1)] * (tokens < slots - 1)).mT @ rows
        return table if is_tied else table.mT

    def row_pairs(self, layer: LinearMap, x: Tensor, gy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields the layer's `row_pairs` in the bases, with the bias's 1 added to the inputs."""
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
    """Rotates (..., group, example, row, feature) into a basis."""
    if basis is None:
        return rows
    return matmul(rows.flatten(-3, -2), basis).unflatten(-2, rows.shape[-3:-1])


class SquaredGradients:
    """Sums the examples' squared gradients in two bases. The constructor does the work.

    Attributes:
        total: The sum, with the shape of the gradient matrix.
        gradient: With `with_gradient`, the rotated gradient summed over the rows that `_add_rows`
            handled.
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
            # An example with one position is a single row, and needs no matrix of its own.
            aligned = [piece for piece in calls if piece.aligned]
            several = sum(piece.positions * piece.entries for piece in aligned) > 1
            for _, gradients in self._examples.chunks(aligned) if several else ():
                self.total += gradients.square_().sum(-3, dtype=self.total.dtype)
            for piece in calls:
                if not (several and piece.aligned):
                    self._add_rows(piece)
        self._add_lookups()

    def _add_rows(self, piece: Piece) -> None:
        """Adds the square of each row's gradient, treating each row as an example."""
        width = max(self._shape.channels * self._shape.taps, self._shape.outputs)
        for x, gy in self._rows.chunks(piece, width):
            for pair in self._examples.row_pairs(piece.layer, x, gy):
                inputs, outputs = (rows.flatten(-3, -2) for rows in pair)
                self.total += matmul(outputs.square().mT, inputs.square())
                if self._with_gradient:
                    part = matmul(outputs.mT, inputs)
                    self.gradient = part if self.gradient is None else self.gradient.add_(part)

    def _add_tokens(self, calls: list[Piece]) -> None:
        """Adds an embedding's squares.

        Only repeats of a token within one example are summed first.
        """
        slots = self._shape.inputs + 1  # The last slot collects the padding.
        keys, rows = [], []
        examples = max(len(piece.x) for piece in calls)
        for piece in calls:
            x, gy = self._rows.cut(piece, slice(0, len(piece.x)))
            tokens = piece.layer.input_rows(x, gy)[0, :, :, 0]
            if piece.aligned:
                example_index = torch.arange(len(tokens), device=tokens.device)[:, None]
            else:  # Each row counts as an example.
                example_index = examples + torch.arange(
                    tokens.numel(), device=tokens.device
                ).view_as(tokens)
                examples += tokens.numel()
            keys.append((example_index * slots + tokens).flatten())
            rows.append(rotate(piece.layer.output_rows(gy), self._output_basis).flatten(0, 2))
        # Each row is added to the first with the same key. `unique` would cause a host sync.
        pairs = torch.cat(keys).sort().values
        sums = self._rows.zeros(len(pairs), self._shape.outputs)
        sums.index_add_(0, torch.searchsorted(pairs, torch.cat(keys)), torch.cat(rows))
        squares = self._rows.zeros(slots, self._shape.outputs)
        self.total += squares.index_add_(0, pairs % slots, sums.square_())[:-1].T

    def _add_lookups(self) -> None:
        """Adds the squares of the embeddings that are tied to this head, row by row."""
        shape, basis = self._shape, self._output_basis
        for tokens, rows in self._rows.lookup_rows():
            rows = rotate(F.pad(rows, (0, int(shape.bias)))[None, None], self._input_basis)[0, 0]
            squares = self._rows.zeros(shape.outputs + 1, shape.inputs)
            squares = squares.index_add_(0, tokens, rows.square())[None, :-1]
            self.total += squares if basis is None else matmul(basis.square().mT, squares)


def _product_dtype(rows: Rows) -> torch.dtype:
    """Returns `matmul_dtype`, unless it is float16, whose range is too small for squares.

    Layers whose work is not a matrix product keep the working dtype too.
    """
    dtype, layer = rows.block.settings.matmul_dtype, rows.block.description
    unfit = dtype == torch.float16 or layer.elementwise or layer.one_hot
    return dtype if dtype is not None and not (unfit or rows.tied) else rows.dtype
