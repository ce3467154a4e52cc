"""Evening out the singular values of an update, and setting its size."""

import math

import torch
from torch import Tensor

from ekfac.linalg.products import gram, has_strips

# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 2


def orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Evens out the larger singular values of each of (group, rows, columns)."""
    groups, rows, columns = matrices.shape
    if min(rows, columns) == 1:
        return matrices / _positive(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True))
    # float16 has too little range for a Gram matrix that is not yet normalised.
    result = matrices.squeeze(0).to(matrices.dtype if dtype == torch.float16 else dtype)
    multiply_add = torch.addmm if groups == 1 else torch.baddbmm
    first, third, fifth = _POLYNOMIAL
    wide = rows <= columns
    for step in range(_NEWTON_SCHULZ_STEPS):
        square = gram(result.mT if wide else result)
        if step == 0:
            # This bounds the largest singular value far more tightly than the matrix's own norm.
            bound = _positive(torch.linalg.vector_norm(square, dim=(-2, -1), keepdim=True))
            square /= bound
            result = result * bound.rsqrt_()
        if has_strips(square):
            polynomial = gram(square).mul_(fifth).add_(square, alpha=third)
        else:
            polynomial = multiply_add(square, square, square, beta=third, alpha=fifth)
        pair = (polynomial, result) if wide else (result, polynomial)
        result = multiply_add(result, *pair, beta=first)
    return result.view(groups, rows, columns)


def resize(update: Tensor, size: float, axes: list[int]) -> Tensor:
    """Scales the update in place to a root mean square of `size` over the axes."""
    norm = _positive(torch.linalg.vector_norm(update, dim=axes, keepdim=True))
    return update.div_(norm.div_(size * math.sqrt(update.numel() / norm.numel())))


def _positive(divisor: Tensor) -> Tensor:
    """Lifts a norm to where its square does not underflow."""
    return divisor.clamp_(min=torch.finfo(divisor.dtype).tiny ** 0.5)
