"""The sums behind the Kronecker factors."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ekfac._torch import version
from ekfac.linalg.kronecker import diagonal_of
from ekfac.statistics.rows import Piece, Rows


def input_gram(rows: Rows, latest: dict[Any, Any]) -> Tensor:
    """`latest` keeps the last result, since query, key and value read the same tensor."""
    shape = rows.shape
    key = (shape.input_factor, shape.bias, *((p.key, version(p.x)) for p in rows.own))
    padding = rows.padding()
    shareable = all(p.layer.description.rows_are_input and not p.grams for p in rows.own)
    shareable = shareable and padding is None
    if shareable and key in latest:
        return latest[key][0]
    latest.clear()
    gram = rows.zeros(*shape.input_factor)
    width = shape.inputs - shape.bias
    # A convolution builds strips of its patches, one line of the kernel high.
    lines = shape.kernel[0] if shape.kernel and not (shape.diagonal_input or shape.sua) else 1
    for piece in rows.own:
        if "input" in piece.grams:
            gram += piece.grams["input"]
            continue
        elements = 1 if piece.layer.description.one_hot else width // lines
        for x, gy in rows.live_chunks(piece, elements):
            part, total = piece.layer.input_moments(x, gy, shape.diagonal_input, shape.bias)
            if shape.diagonal_input:
                gram[:, :width] += part
                continue
            gram[:, :width, :width] += part
            if total is not None:
                gram[:, -1, :width] += total
                gram[:, :width, -1] += total
    if shape.bias:
        diagonal_of(gram)[:, -1] = rows.held_counts()[1] - (0 if padding is None else padding)
    if shareable:
        latest[key] = gram, [piece.x for piece in rows.own]  # so that no other gets their address
    return gram


def output_gram(rows: Rows) -> Tensor:
    gram = None
    for piece in rows.own:
        for part in _output_grams(rows, piece):
            gram = part if gram is None else gram.add_(part)
    return rows.zeros(*rows.shape.output_factor) if gram is None else gram


def _output_grams(rows: Rows, piece: Piece) -> Iterator[Tensor]:
    if "output" in piece.grams:
        yield piece.grams["output"].clone()
        return
    for _, gy in rows.chunks(piece, rows.shape.outputs):
        yield piece.layer.output_gram(gy, rows.shape.diagonal_output)


def lookup_squares(rows: Rows) -> Tensor:
    """For each token, the summed squared gradients of the tied embeddings' rows."""
    squares = rows.zeros(rows.shape.outputs + 1)  # the last takes the padding
    for tokens, gradients in rows.lookup_rows():
        squares.index_add_(0, tokens, gradients.square().sum(-1))
    return squares[:-1]


def merge_lookups(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    """Puts a tied embedding's squared gradients on the diagonal of the head's output factor.

    Dividing by the input factor's trace adds to G ⊗ A just what they add to the Fisher's trace.
    """
    if "lookups" in measured:
        trace = diagonal_of(measured["input"]).sum()
        diagonal_of(measured["output"]).add_(measured.pop("lookups") / trace.where(trace > 0, 1))
    return measured
