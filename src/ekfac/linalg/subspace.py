"""The leading eigenvectors of a wide factor, as a cheap stand-in for its whole basis.

They are the columns of a (group, n, k) tensor.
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
        vectors = matmul(factor, vectors)
        # MPS has no QR decomposition.
        vectors = torch.linalg.qr(vectors.cpu() if vectors.is_mps else vectors).Q.to(factor.device)
    return vectors
