"""Evening out the singular values of an update, and setting its size."""

import math

import torch
from torch import Tensor

from ekfac.linalg.products import matmul

# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)


def orthogonaliser(gram: Tensor) -> Tensor:
    """The Q for which Q X is two Newton-Schulz steps on X, from (group, n, n) X Xᵀ alone."""
    # This bounds the largest singular value far more tightly than the norm of X would.
    gram = gram / norms(gram)
    first = _polynomial(gram)
    return matmul(first, _polynomial(matmul(matmul(first, gram), first)))


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, square = _POLYNOMIAL
    result = matmul(gram, gram).mul_(square).add_(gram, alpha=linear)
    result.diagonal(dim1=-2, dim2=-1).add_(constant)
    return result


def resize(matrices: Tensor, size: Tensor) -> Tensor:
    """Scales each of (group, rows, columns) in place, to a root mean square of `size`."""
    return matrices.mul_(size * math.sqrt(matrices[0].numel()) / norms(matrices))


def norms(matrices: Tensor) -> Tensor:
    """(group, 1, 1), lifted to where dividing by a square does not overflow."""
    norm = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    return norm.clamp_(min=torch.finfo(norm.dtype).tiny ** 0.5)
