"""The sums behind the Kronecker factors."""

from typing import Any

from torch import Tensor

from ekfac.factor import diagonal_of
from ekfac.statistics.pieces import Pieces


def input_gram(pieces: Pieces, latest: dict[Any, Tensor]) -> Tensor:
    """`latest` keeps the last result, since query, key and value read the same tensor."""
    shape = pieces.shape
    key = (shape.input_factor, shape.bias, *(piece.key for piece in pieces.own))
    shareable = all(piece.layer._rows_are_input for piece in pieces.own)
    if shareable and key in latest:
        return latest[key]
    latest.clear()
    gram = pieces.zeros(*shape.input_factor)
    width = shape.inputs - shape.bias
    # A convolution builds strips of its patches, one line of the kernel high.
    lines = shape.kernel[0] if shape.kernel and not (shape.diagonal_input or shape.sua) else 1
    for piece in pieces.own:
        for x, gy in pieces.chunks(piece, 1 if piece.layer._one_hot else width // lines):
            part, total = piece.layer._input_moments(x, gy, shape.diagonal_input, shape.bias)
            if shape.diagonal_input:
                gram[:, :width] += part
                continue
            gram[:, :width, :width] += part
            if total is not None:
                gram[:, -1, :width] += total
                gram[:, :width, -1] += total
    if shape.bias:
        diagonal_of(gram)[:, -1] = pieces.counts()[1]
    if shareable:
        latest[key] = gram
    return gram


def output_gram(pieces: Pieces) -> Tensor:
    gram = None
    for piece in pieces.own:
        for _, gy in pieces.chunks(piece, pieces.shape.outputs):
            part = piece.layer._output_gram(gy, pieces.shape.diagonal_output)
            gram = part if gram is None else gram.add_(part)
    return pieces.zeros(*pieces.shape.output_factor) if gram is None else gram


def lookup_squares(pieces: Pieces) -> Tensor:
    """For each token, the summed squared gradients of the tied embeddings' rows."""
    squares = pieces.zeros(pieces.shape.outputs + 1)  # the last takes the padding
    for tokens, rows in pieces.lookup_rows():
        squares.index_add_(0, tokens, rows.square().sum(-1))
    return squares[:-1]


def merge_lookups(measured: dict[str, Tensor]) -> dict[str, Tensor]:
    """Puts a tied embedding's squared gradients on the diagonal of the head's output factor.

    Dividing by the input factor's trace adds to G ⊗ A just what they add to the Fisher's trace.
    """
    if "lookups" in measured:
        trace = diagonal_of(measured["input"]).sum()
        diagonal_of(measured["output"]).add_(measured.pop("lookups") / trace.where(trace > 0, 1))
    return measured
