"""The leading eigenvectors of a wide factor, as a cheap stand-in for its whole basis.

They are the columns of a (group, n, k) tensor. In their frame a side of a gradient has n + k
coordinates: what is left of the n once the leading directions are taken out, and then those.
"""

import torch
from torch import Tensor

from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.noise import fixed_noise
from ekfac.linalg.products import matmul

_ITERATIONS = 2


def first_guess(factor: Tensor, count: int) -> Tensor:
    """Vectors for `refine` to start from."""
    return _iterate(factor, fixed_noise(1, factor.shape[-1], count).to(factor))


def refine(factor: Tensor, guess: Tensor, decomposer: Decomposer) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues in ascending order, and their vectors, by subspace iteration."""
    span = _iterate(factor, guess)
    values, turn = decomposer.eigen(span.mT @ matmul(factor, span))
    assert turn is not None
    return values, span @ turn


def _iterate(factor: Tensor, vectors: Tensor) -> Tensor:
    for _ in range(_ITERATIONS):
        vectors = torch.linalg.qr(matmul(factor, vectors)).Q
    return vectors


def separate(matrix: Tensor, vectors: Tensor, axis: int) -> Tensor:
    """Takes the last or the last but one axis into the frame. The norm is unchanged."""
    leading = _times(matrix, vectors, axis)
    rest = _times(-leading, vectors.mT, axis).add_(matrix)
    return torch.cat([rest, leading], axis)


def recombine(matrix: Tensor, vectors: Tensor, axis: int) -> Tensor:
    """The transpose of `separate`, which also undoes it."""
    rest, leading = matrix.split(list(vectors.shape[-2:]), axis)
    return _times(leading - _times(rest, vectors, axis), vectors.mT, axis).add_(rest)


def _times(matrix: Tensor, vectors: Tensor, axis: int) -> Tensor:
    return matmul(matrix, vectors) if axis == -1 else matmul(vectors.mT, matrix)
