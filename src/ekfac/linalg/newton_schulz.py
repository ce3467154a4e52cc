"""Evening out the singular values of an update."""

import torch
from torch import Tensor

from ekfac.linalg.products import matmul

# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
# Two steps raise the small values about twelve times against the largest. `flatten_leading` lowers
# the largest as far, starting from those whose squares are this share of the largest square.
_FLOOR, _KNEE = 1 / 12, 1 / 72
_RIDGE = 1e-5


def orthogonaliser(gram: Tensor) -> Tensor:
    """The Q for which Q X is two Newton-Schulz steps on X, from (group, n, n) X Xᵀ alone."""
    # This bounds the largest singular value far more tightly than the norm of X would.
    gram = gram / torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=least_norm(gram.dtype))
    first = _polynomial(gram)
    return matmul(first, _polynomial(matmul(matmul(first, gram), first)))


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, square = _POLYNOMIAL
    result = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
    result.diagonal(dim1=-2, dim2=-1).add_(constant)
    return result


def flatten_leading(x: Tensor, probes: Tensor) -> Tensor:
    """Much the same for only the largest singular values of (group, m, n), and in place.

    With S the Nyström estimate of X Xᵀ from a few probes, and c the knee, X becomes
    (floor + (1 - floor) c (S + c)⁻¹) X. That costs m n times the probes, not m² n.
    """
    once = matmul(probes.expand(x.shape[0], -1, -1), x)
    exact = torch.promote_types(x.dtype, torch.float32)
    once, twice = once.to(exact), matmul(once, x.mT).to(exact)
    # Its norm is that of X Xᵀ, which is what Newton-Schulz takes for the largest square.
    small = (once @ once.mT).mul_(torch.linalg.matrix_norm(twice, keepdim=True))
    small.baddbmm_(twice, twice.mT, beta=_KNEE / probes.shape[1] ** 0.5)
    # X may have a lower rank than there are probes.
    diagonal = small.diagonal(dim1=-2, dim2=-1)
    diagonal.add_(diagonal.mean(-1, keepdim=True), alpha=_RIDGE)
    # Unlike a general solve, these two never wait for the device. If X is zero, or rounding has
    # made the matrix indefinite after all, X stays as it is.
    triangle, failed = torch.linalg.cholesky_ex(small)
    leading = torch.linalg.solve_triangular(triangle, twice, upper=False)
    leading = leading.masked_fill_(failed.bool()[:, None, None], 0).to(x.dtype)
    return x.baddbmm_(leading.mT, matmul(leading, x), alpha=_FLOOR - 1)


def least_norm(dtype: torch.dtype) -> float:
    """Dividing by the square of a norm that is lifted to this does not overflow."""
    return torch.finfo(dtype).tiny ** 0.5
