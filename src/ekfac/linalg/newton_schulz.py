"""Evening out the singular values of an update."""

import torch
from torch import Tensor

from ekfac.linalg.noise import probes
from ekfac.linalg.products import is_flipped, matmul

# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
# Two steps raise the small values about twelve times against the largest. `flatten_leading` lowers
# the largest as far, starting from those whose squares are this share of the largest square.
_FLOOR, _KNEE = 1 / 12, 1 / 72
_LEAST_PROBES = 16


def orthogonaliser(gram: Tensor) -> Tensor:
    """The Q for which Q X is two Newton-Schulz steps on X, from (group, n, n) X Xᵀ alone."""
    # This bounds the largest singular value far more tightly than the norm of X would.
    gram = gram / norms(gram)
    first = _polynomial(gram)
    return matmul(first, _polynomial(matmul(matmul(first, gram), first)))


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, square = _POLYNOMIAL
    result = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
    result.diagonal(dim1=-2, dim2=-1).add_(constant)
    return result


def flatten_leading(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Much the same for only the largest singular values of (group, m, n), and in place.

    With S the Nyström estimate of X Xᵀ from a few probes, and c the knee, X becomes
    (floor + (1 - floor) c (S + c)⁻¹) X. That costs m n times the probes, not m² n.
    """
    if is_flipped(x):
        return flatten_leading(x.mT, dtype).mT
    count, narrow = max(min(x.shape[1:]) // 16, _LEAST_PROBES), x.to(dtype)
    once = matmul(probes(count, x.shape[1], dtype, x.device).expand(len(x), -1, -1), narrow)
    twice = matmul(once, narrow.mT)
    thrice, once, twice = (t.to(x.dtype) for t in (matmul(twice, narrow), once, twice))
    # Its norm is that of X Xᵀ, which is what Newton-Schulz takes for the largest square.
    knee = norms(twice) * (_KNEE / count**0.5)
    small = torch.baddbmm(once @ once.mT * knee, twice, twice.mT)
    diagonal = small.diagonal(dim1=-2, dim2=-1)
    # X may have a lower rank than there are probes.
    diagonal += diagonal.mean(-1, keepdim=True) * 1e-5 + torch.finfo(x.dtype).tiny ** 0.5
    solved = torch.linalg.solve_ex(small, twice).result
    return x.baddbmm_(solved.mT, thrice, alpha=_FLOOR - 1)


def norms(matrices: Tensor) -> Tensor:
    """(group, 1, 1), lifted to where dividing by a square does not overflow."""
    norm = torch.linalg.vector_norm(matrices, dim=(-2, -1), keepdim=True)
    return norm.clamp_(min=torch.finfo(norm.dtype).tiny ** 0.5)
