"""The statistics of one block's recorded calls, computed a few examples at a time."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.block import Block
from ekfac.capture.ledger import Call, Pass
from ekfac.factor import diagonal_of
from ekfac.layers.base import Layer
from ekfac.linalg import headroom, working_dtype
from ekfac.products import matmul

# Elements in a chunk's largest temporary: near the cache's size on a CPU, and enough to
# fill an accelerator.
_CPU_CHUNK, _ACCELERATOR_CHUNK = 2**20, 2**26


@dataclass(frozen=True)
class Counts:
    """What the sums are divided by."""

    examples: float = 1
    rows: float = 1
    input_rows: float = 1


@dataclass(frozen=True)
class _Piece:
    """A call's tensors, example axis first."""

    layer: Layer
    x: Tensor
    gy: Tensor
    aligned: bool  # whether that axis holds the examples of the pass

    @classmethod
    def of(cls, call: Call, examples: int) -> "_Piece":
        x, gy = call.x, call.gy if call.sampled is None else call.sampled
        assert x is not None and gy is not None
        axis = call.layer.example_axis(x)
        x, gy = (t[None] if axis is None else t.movedim(axis, 0) for t in (x, gy))
        return cls(call.layer, x, gy, len(x) == examples)


class Batch:
    """One layer's share of the passes that are in `.grad`. States take statistics from it.

    Each statistic is this rank's part of a mean: the library adds the ranks' parts up.
    """

    def __init__(self, block: Block, passes: list[Pass], shared: dict[Any, Tensor]) -> None:
        assert block.shape is not None
        self._shape = block.shape
        self._block = block
        self._shared = shared  # the latest input Gram matrix, which the next layer may share
        self._like = {"dtype": working_dtype(block.weight.dtype), "device": block.weight.device}
        self._counts = Counts()
        self._gain = 1.0  # turns the gradient that autograd delivered into an example's own
        self._passes: list[list[_Piece]] = []
        self._lookups: list[_Piece] = []
        for entry in passes:
            calls = [call for call in entry.calls.get(block, ()) if call.x is not None]
            pieces = [_Piece.of(call, entry.examples) for call in calls]
            pieces = [piece for piece in pieces if piece.gy.numel()]
            self._passes.append([piece for piece in pieces if piece.layer not in block.lookups])
            self._lookups += [piece for piece in pieces if piece.layer in block.lookups]
        self._pieces = [piece for pieces in self._passes for piece in pieces]

    def factors(self) -> dict[str, Tensor]:
        """The Kronecker factors, as `"input"` (A) and `"output"` (G).

        Each is (group, n, n), or (group, n) on a diagonal side. An output head with a tied
        embedding has one more entry, which the library merges into G before `fold`.
        """
        gain = self._gain**2 / self._counts.rows
        measured = {
            "input": self._input_gram() / self._counts.input_rows,
            "output": self._output_gram().mul_(gain),
        }
        if self._block.lookups:
            squares = self._zeros(self._shape.outputs + 1)
            for tokens, rows in self._lookup_rows():
                squares.index_add_(0, tokens, rows.square().sum(-1))
            measured["lookups"] = squares[:-1] * gain
        return measured

    def squared_gradients(
        self, input_basis: Tensor | None = None, output_basis: Tensor | None = None
    ) -> Tensor:
        """The mean over examples of each one's squared gradient, in the given bases.

        It has the shape of the layer's gradient matrix. A basis is (group, n, n), with its
        vectors as columns, or None for the identity.
        """
        table = self._zeros(*self._shape.matrix)
        for pieces in self._passes:
            aligned = [piece for piece in pieces if piece.aligned]
            # With one position an example is a row, and needs no tensor of its own.
            if sum(map(self._positions, aligned)) <= 1:
                aligned = []
            if aligned and aligned[0].layer._one_hot:
                self._add_tokens(table, aligned, output_basis, by_example=True)
            elif aligned:
                self._add_examples(table, aligned, input_basis, output_basis)
            for piece in pieces:
                if aligned and piece.aligned:
                    continue
                if piece.layer._one_hot:
                    self._add_tokens(table, [piece], output_basis, by_example=False)
                else:
                    self._add_rows(table, piece, input_basis, output_basis)
        self._add_lookups(table, input_basis, output_basis)
        return table.mul_(self._gain**2 / self._counts.examples)

    def _local_counts(self) -> tuple[int, int]:
        """This rank's output rows and input rows."""
        rows = [len(piece.gy) * self._positions(piece) for piece in self._pieces]
        inputs = (p.layer._input_count(p.x, n) for p, n in zip(self._pieces, rows, strict=True))
        return sum(rows), sum(inputs)

    def _input_gram(self) -> Tensor:
        shape = self._shape
        # Query, key and value projections read the same tensor.
        key = (
            shape.input_factor,
            shape.bias,
            *((type(p.layer), p.x.data_ptr(), p.x.shape, p.x.stride()) for p in self._pieces),
        )
        if key in self._shared:
            return self._shared[key]
        self._shared.clear()
        gram = self._zeros(*shape.input_factor)
        width = shape.inputs - shape.bias
        for piece in self._pieces:
            lines = shape.kernel[0] if shape.kernel and not shape.diagonal_input else 1
            for x, gy in self._chunks(piece, shape.channels * shape.taps // lines):
                part, total = piece.layer._input_moments(x, gy, shape.diagonal_input, shape.bias)
                if shape.diagonal_input:
                    gram[:, :width] += part
                    continue
                gram[:, :width, :width] += part
                if total is not None:
                    gram[:, -1, :width] += total
                    gram[:, :width, -1] += total
        if shape.bias:
            diagonal_of(gram)[:, -1] = self._local_counts()[1]
        if all(type(piece.layer).__name__ == "Linear" for piece in self._pieces):
            self._shared[key] = gram
        return gram

    def _output_gram(self) -> Tensor:
        gram = None
        for piece in self._pieces:
            for _, gy in self._chunks(piece, self._shape.outputs):
                part = piece.layer._output_gram(gy, self._shape.diagonal_output)
                gram = part if gram is None else gram.add_(part)
        return self._zeros(*self._shape.output_factor) if gram is None else gram

    def _add_rows(
        self, table: Tensor, piece: _Piece, input_basis: Tensor | None, output_basis: Tensor | None
    ) -> None:
        """Squares each row's gradient on its own."""
        for x, gy in self._chunks(piece, self._shape.channels * self._shape.taps):
            inputs = self._input_rows(piece.layer, x, gy, input_basis).flatten(-3, -2)
            outputs = _rotate(piece.layer.output_rows(gy), output_basis).flatten(-3, -2)
            table += matmul(outputs.square().mT, inputs.square())

    def _add_examples(
        self,
        table: Tensor,
        pieces: list[_Piece],
        input_basis: Tensor | None,
        output_basis: Tensor | None,
    ) -> None:
        """Squares each example's gradient, summed over its positions and calls."""
        shape = self._shape
        positions = sum(map(self._positions, pieces))
        size = max(table.numel(), shape.groups * positions * shape.channels * shape.taps)
        # Rotating costs the same for each row as for each output, so the fewer are rotated.
        rows_first = positions < shape.outputs or shape.sua
        for examples in self._ranges(len(pieces[0].x), size):
            total = None
            for piece in pieces:
                layer, x, gy = piece.layer, *self._cut(piece, examples)
                if rows_first:
                    outputs = _rotate(layer.output_rows(gy), output_basis)
                    part = outputs.mT @ self._input_rows(layer, x, gy, input_basis)
                else:
                    part = layer._example_gradients(x, gy)
                    if shape.bias:
                        part = torch.cat([part, layer.output_rows(gy).sum(2)[..., None]], -1)
                total = part if total is None else total.add_(part)
            assert total is not None
            if not rows_first:
                total = _rotate(total, input_basis)
                if output_basis is not None:
                    total = output_basis.mT[:, None] @ total
            table += total.square_().sum(-3)

    def _add_tokens(
        self, table: Tensor, pieces: list[_Piece], output_basis: Tensor | None, by_example: bool
    ) -> None:
        """The same for one-hot rows, where only an example's repeats of a token add up."""
        tokens = torch.cat([p.layer.input_rows(p.x, p.gy)[0, :, :, 0] for p in pieces], 1)
        rows = torch.cat([p.layer.output_rows(p.gy.to(table.dtype)) for p in pieces], 2)
        rows = _rotate(rows, output_basis).flatten(0, 2)
        slots = self._shape.inputs + 1  # the last takes the padding
        if by_example:
            examples = torch.arange(len(tokens), device=tokens.device)[:, None]
            pairs, index = (examples * slots + tokens).flatten().unique(return_inverse=True)
            rows = self._zeros(len(pairs), rows.shape[1]).index_add_(0, index, rows)
            tokens = pairs % slots
        squares = self._zeros(slots, rows.shape[1]).index_add_(0, tokens.flatten(), rows.square())
        table += squares[:-1].T

    def _add_lookups(
        self, table: Tensor, input_basis: Tensor | None, output_basis: Tensor | None
    ) -> None:
        """A tied embedding's row is the head's with the sides swapped."""
        for tokens, rows in self._lookup_rows():
            rows = _rotate(F.pad(rows, (0, int(self._shape.bias)))[None, None], input_basis)[0, 0]
            squares = self._zeros(self._shape.outputs + 1, self._shape.inputs)
            squares = squares.index_add_(0, tokens, rows.square())[:-1]
            table += squares if output_basis is None else matmul(output_basis.square().mT, squares)

    def _lookup_rows(self) -> Iterator[tuple[Tensor, Tensor]]:
        for piece in self._lookups:
            rows = piece.layer.output_rows(piece.gy).flatten(0, 2).to(self._like["dtype"])
            yield piece.layer.input_rows(piece.x, piece.gy).flatten(), rows

    def _input_rows(self, layer: Layer, x: Tensor, gy: Tensor, basis: Tensor | None) -> Tensor:
        rows = layer.input_rows(x, gy)
        if not self._shape.bias:
            return _rotate(rows, basis)
        if basis is None:
            return F.pad(rows, (0, 1), value=1)
        return _rotate(rows, basis[:, :-1]).add_(basis[:, None, None, -1])

    def _positions(self, piece: _Piece) -> int:
        return math.prod(piece.gy.shape[1:]) // (self._shape.groups * self._shape.outputs)

    def _chunks(self, piece: _Piece, width: int) -> Iterator[tuple[Tensor, Tensor]]:
        size = self._shape.groups * self._positions(piece) * (1 if piece.layer._one_hot else width)
        for examples in self._ranges(len(piece.x), size):
            yield self._cut(piece, examples)

    def _ranges(self, examples: int, size: int) -> Iterator[slice]:
        """Even ranges of examples, for temporaries of `size` elements an example."""
        budget = _CPU_CHUNK if self._like["device"].type == "cpu" else _ACCELERATOR_CHUNK
        step = math.ceil(examples / math.ceil(examples * size / budget))
        return (slice(start, start + step) for start in range(0, examples, step))

    def _cut(self, piece: _Piece, examples: slice) -> tuple[Tensor, Tensor]:
        dtype, x = self._like["dtype"], piece.x[examples]
        return x if piece.layer._one_hot else x.to(dtype), piece.gy[examples].to(dtype)

    def _zeros(self, *sizes: int) -> Tensor:
        return torch.zeros(sizes, **self._like)


def all_finite(batches: Iterable[Batch], gain: float) -> bool:
    """Whether every statistic will be finite, so that none has to be computed and undone."""
    pieces = [piece for batch in batches for piece in batch._pieces + batch._lookups]
    inputs = (piece.x for piece in pieces if piece.x.is_floating_point())
    return headroom(inputs, (piece.gy for piece in pieces), gain=gain)


def merge_lookups(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    """Puts a tied embedding's squared gradients on the diagonal of the head's output factor.

    Dividing by the input factor's trace adds to G ⊗ A just what they add to the Fisher's trace.
    """
    if "lookups" in measured:
        trace = diagonal_of(measured["input"]).sum()
        diagonal_of(measured["output"]).add_(measured.pop("lookups") / trace.where(trace > 0, 1))
    return measured


def _rotate(rows: Tensor, basis: Tensor | None) -> Tensor:
    """(..., group, example, row, feature) in the basis."""
    if basis is None:
        return rows
    return matmul(rows.flatten(-3, -2), basis).unflatten(-2, rows.shape[-3:-1])
