"""Powers of a factor whose mean eigenvalue is 1, from all its eigenvalues or the largest few."""

from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from ekfac.linalg.decomposer import compose
from ekfac.linalg.products import is_flipped, matmul


class Power(NamedTuple):
    """A symmetric matrix for each group, in the cheapest of three forms.

    `matrix` is diagonal (group, n) or dense (group, n, n). With `leading` vectors (group, n, k)
    it is (group, k, n), and the whole is the identity plus `leading @ matrix`.
    """

    matrix: Tensor
    leading: Tensor | None = None

    @classmethod
    def of(cls, values: Tensor, basis: Tensor | None, exponent: float, damping: float) -> "Power":
        """The damped factor to the `exponent`, up to a positive multiple."""
        if not _is_leading(basis):
            return cls(compose((values + damping) ** exponent, basis))
        gains = ((values + damping) / (bulk(values, basis) + damping)) ** exponent - 1
        return cls((basis * gains[:, None]).mT.contiguous(), basis)

    def before(self, x: Tensor) -> Tensor:
        """self @ x, stored in the same order as x."""
        if is_flipped(x):
            return self.after(x.mT).mT
        if self.leading is not None:
            return torch.baddbmm(x, self.leading, matmul(self.matrix, x))
        return x * self.matrix[:, :, None] if self.matrix.ndim == 2 else matmul(self.matrix, x)

    def after(self, x: Tensor) -> Tensor:
        """x @ self, stored in the same order as x."""
        if is_flipped(x):
            return self.before(x.mT).mT
        if self.leading is not None:
            return torch.baddbmm(x, matmul(x, self.leading), self.matrix)
        return x * self.matrix[:, None] if self.matrix.ndim == 2 else matmul(x, self.matrix)


def _is_leading(basis: Tensor | None) -> TypeGuard[Tensor]:
    """Whether the basis holds only the leading eigenvectors."""
    return basis is not None and basis.shape[-1] < basis.shape[-2]


def bulk(values: Tensor, basis: Tensor) -> Tensor:
    """The mean of the eigenvalues that are not kept, (group, 1)."""
    width, kept = basis.shape[-2:]
    return (width - values.sum(-1, keepdim=True)).clamp_(min=0) / (width - kept)


def rebuild(values: Tensor, basis: Tensor | None) -> Tensor:
    """The factor, with the eigenvalues that are not kept all alike."""
    if not _is_leading(basis):
        return compose(values, basis)
    rest = bulk(values, basis)
    factor = compose(values - rest, basis)
    factor.diagonal(dim1=-2, dim2=-1).add_(rest)
    return factor
