"""Working with each example's own gradient, given a layer's rows.

`ByExample` computes products of the gradients without holding them all at once. `trace_rows` first
finds out which example each row belongs to, however the net has folded or reordered them.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ekfac.capture.side_pass import Seed
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.linalg.products import chunk_elements, matmul
from ekfac.statistics.calls import Call
from ekfac.statistics.example_gradients import ExampleGradients, regrouped, rotate
from ekfac.statistics.rows import Piece, Rows, examples_first

# A product with many queries needs larger chunks than usual, to run at full speed.
_LARGER = 8


def has_one_row_each(rows: Rows) -> bool:
    """Returns whether the block is a linear layer with one call, and one row for each example."""
    if len(rows.own) != 1 or rows.lookups or not rows.block.description.rows_are_input:
        return False
    return rows.own[0].aligned and rows.own[0].positions == 1 and rows.own[0].row_examples is None


def whole_pieces(rows: Rows) -> list[Piece]:
    """Returns the block's calls with the examples on their first axis, or raises."""
    pieces = [regrouped(piece, rows.examples) for piece in rows.own + rows.lookups]
    if not all(piece.aligned for piece in pieces):
        raise ValueError(
            f"the rows of layer {rows.block.name!r} cannot be told apart by example: "
            "pass examples=, or fit the curvature with the layer in skip="
        )
    return pieces


class ByExample:
    """One block's per-example gradients, in a spectrum's basis or, with None, unrotated."""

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
        """Returns each example's only input and output row, both (group, example, feature)."""
        (piece,) = self._pieces
        x, gy = self._rows.cut(piece, slice(0, len(piece.x)))
        ((inputs, outputs),) = self._gradients.row_pairs(piece.layer, x, gy)
        return inputs[:, :, 0], outputs[:, :, 0]

    def _chunks(self, pieces: list[Piece], copies: int = 1) -> Iterator[tuple[slice, Tensor]]:
        """Yields slices of examples with their gradients, (example, *matrix)."""
        for examples, gradients in self._gradients.chunks(pieces, copies) if pieces else ():
            yield examples, gradients.movedim(-3, 0)

    def squares(self, weights: Tensor, memo: dict[str, Tensor] | None = None) -> Tensor:
        """Returns the sum of weights × gradient² for each example.

        Args:
            memo: A cache of the input's part, for later backward passes through the same call.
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
        """Returns the sum of gradient² over examples that have one row each. See `squares`."""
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
        """Returns the sum of the examples' gradients, each times its weight."""
        if self._is_one_row:
            inputs, outputs = self._row()
            return matmul((outputs * weights[:, None]).mT, inputs)
        found = self._rows.zeros(*self._rows.shape.matrix)
        for examples, gradients in self._chunks(self._pieces):
            found += torch.tensordot(weights[examples], gradients, 1)
        return found

    def inner(self, others: Tensor) -> Tensor:
        """Returns the inner products of (other, *matrix) with the gradients, (other, example)."""
        if self._is_one_row and self._rows.shape.groups == 1:
            inputs, outputs = (rows[0] for rows in self._row())
            return bilinear(others.flatten(1, -2), outputs, inputs)
        found = self._rows.zeros(len(others), self._rows.examples)
        for examples, gradients in self._chunks(self._pieces, _LARGER):
            found[:, examples] = matmul(gradients.flatten(1), others.flatten(1).T).T
        return found


def bilinear(matrices: Tensor, outputs: Tensor, inputs: Tensor) -> Tensor:
    """Returns outputᵀ × matrix × input for each matrix and example, (matrix, example)."""
    # The result is allocated first. Small tensors between large temporaries would fragment the
    # heap.
    found = outputs.new_empty(len(matrices), len(outputs))
    step = max(_LARGER * chunk_elements(inputs.device) // max(outputs.numel(), 1), 1)
    for some, into in zip(matrices.split(step), found.split(step), strict=True):
        applied = matmul(inputs, some.flatten(0, 1).T).unflatten(1, some.shape[:2])
        into.copy_(torch.einsum("nqo,no->qn", applied, outputs))
    return found


# Tracing rows to their examples

_BASE, _BASE_IN_FLOAT16 = 32, 8  # One backward pass tells this many scales apart.
# These are tolerances for a row's relative error. An accelerator does not always add in the same
# order, which under flash attention in half precision changes a gradient by several percent. A
# float32 net that runs only its attention in half precision differs by about one percent.
_MAX_ERROR, _MAX_ERROR_IN_HALF = 0.04, 0.25
# The first and last examples' scales differ by at least 2 to this power, so weak mixing shows too.
_MIN_SPAN = 4

# A backward pass starts from a tensor, a gradient for it, and the example of each of its entries.
Start = tuple[Tensor, Tensor, Tensor]


def trace_rows(
    calls: Sequence[Call],
    starts: Sequence[Start],
    examples: int,
    differentiate: Callable[[Sequence[Seed]], object],
) -> set[Block]:
    """Sets `row_examples` on each call whose first axis is not simply the examples.

    It scales each example's gradient at the net's output by a different power of two, which is
    exact in any precision. A row's gradient is then scaled by its own example's power, and that
    identifies the example. A large batch takes one backward pass for each digit of the example's
    index.

    Returns:
        The blocks with a row that several examples share, which shows in that it is not simply
        scaled.
    """
    narrow = any(call.x is not None and call.x.dtype == torch.float16 for call in calls)
    base, spacing = _BASE_IN_FLOAT16 if narrow else _BASE, math.ceil(_MIN_SPAN / (examples - 1))
    differentiate([(tensor, grad) for tensor, grad, _ in starts])
    is_half = any(call.sampled is not None and call.sampled.itemsize == 2 for call in calls)
    most_error = _MAX_ERROR_IN_HALF if is_half else _MAX_ERROR
    # The pass above was unscaled. Each later pass is compared with it, row by row.
    plain = {call: _rows(call) for call in calls}
    found = {call: rows.new_zeros(len(rows), dtype=torch.long) for call, rows in plain.items()}
    faults = {call: rows.new_zeros((), dtype=torch.bool) for call, rows in plain.items()}
    sizes = {call: _sizes(call, rows) for call, rows in plain.items()}
    for place in (base**digit for digit in range(math.ceil(math.log(examples, base) - 1e-9))):
        powers = [(t, g, example_index // place % base * spacing) for t, g, example_index in starts]
        differentiate([(t, g * 2.0 ** power.to(g)) for t, g, power in powers])
        for call, before in plain.items():
            after, size = _rows(call), sizes[call]
            digits = ((after.abs().amax(1) / size).log2() / spacing).round().where(size > 0, 0)
            unscaled = after / 2 ** (spacing * digits[:, None])
            error = (unscaled - before).abs().amax(1).where(size > 0, 0)
            # Rounding can leave a row whose terms cancel with nothing but noise.
            allowed = most_error * size + size.max() * torch.finfo(size.dtype).eps * 16
            faults[call] |= (error > allowed).any() | (digits < 0).any() | (digits >= base).any()
            found[call] += place * digits.nan_to_num(0, 0, 0).clamp(0, base - 1).long()
    # A row without a gradient cannot be traced. It stays in order if all other rows are in order.
    device_scalars = []
    for call, rows in plain.items():
        in_order = torch.arange(len(rows), device=rows.device) * examples // len(rows)
        is_traced = sizes[call] > 0
        moved = ((found[call] != in_order) & is_traced).any()
        found[call] = found[call].where(is_traced, in_order.where(rows.any(1) & ~moved, -1))
        device_scalars += [faults[call] | (found[call] >= examples).any(), moved]
    answers, shared = iter(read_together(device_scalars)), set[Block]()
    for call in plain:
        is_shared, is_moved = next(answers), next(answers)
        if is_shared:
            shared.add(call.block)
        elif is_moved or call.length != examples:
            call.row_examples = found[call]
    return shared


def assign_rows_to_one(calls: Sequence[Call]) -> None:
    """Sets `row_examples` for a batch with a single example."""
    for call in calls:
        assert call.x is not None
        if call.length > 1:
            layer = call.layer.description
            rows = call.x.numel() // (1 if layer.one_hot else call.x.shape[-1])
            rows = rows if layer.on_last_axis else call.length
            call.row_examples = torch.zeros(rows, dtype=torch.long, device=call.x.device)


def _sizes(call: Call, rows: Tensor) -> Tensor:
    """Returns each row's largest entry, or 0 if it is not finite or is too small to trace."""
    assert call.sampled is not None
    dtype, sizes = call.sampled.dtype, rows.abs().amax(1)
    floor = torch.finfo(dtype).tiny ** (1 if dtype == torch.float16 else 0.5)
    return sizes.where((sizes > floor) & sizes.isfinite(), 0)


def _rows(call: Call) -> Tensor:
    """Returns a call's gradient as a matrix, with one row for each entry of `row_examples`."""
    assert call.sampled is not None
    gradient = examples_first(call, call.sampled).to(working_dtype(call.sampled.dtype))
    if call.layer.description.on_last_axis:
        return gradient.reshape(-1, gradient.shape[-1])
    return gradient.reshape(len(gradient), -1)
