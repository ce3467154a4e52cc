"""Powers of a factor whose mean eigenvalue is 1, from all its eigenvalues or the largest few."""

from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.linalg.decomposer import compose
from ekfac.linalg.eigen import Eigen
from ekfac.linalg.products import is_flipped, matmul


class Power(NamedTuple):
    """A symmetric matrix for each group, in the cheapest of three forms.

    `matrix` is diagonal (group, n) or dense (group, n, n). With `leading` vectors (group, n, k)
    it is (group, k, n), and the whole is the identity plus `leading @ matrix`.
    """

    matrix: Tensor
    leading: Tensor | None = None

    @classmethod
    def of(cls, factor: Eigen, exponent: float, damping: Tensor) -> "Power":
        """The factor plus (group, 1) `damping`, to the `exponent`, up to a positive multiple."""
        (values, basis), bulk = factor, factor.bulk()
        if basis is None or bulk is None:
            return cls(compose((values + damping) ** exponent, basis))
        gains = ((values + damping) / (bulk + damping)) ** exponent - 1
        return cls((basis * gains[:, None]).mT.contiguous(), basis.clone())

    def copy_(self, other: "Power") -> None:
        for mine, theirs in zip(self, other, strict=True):
            if mine is not None and theirs is not None:
                mine.copy_(theirs)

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
