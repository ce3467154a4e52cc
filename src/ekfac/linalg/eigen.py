"""A running factor with a mean eigenvalue of 1, as all its eigenvectors or the leading few."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ekfac.linalg.batching import joined
from ekfac.linalg.decomposer import Decomposer, compose
from ekfac.linalg.kronecker import diagonal_of
from ekfac.linalg.noise import fixed_noise
from ekfac.linalg.products import matmul

# On a wider side the leading directions give nearly all that the whole basis would, for a small
# part of the products and no large decomposition.
_WIDEST_WHOLE_BASIS = 300
_MEMORY = 0.6  # the weight of the old factor
# Added along a wide factor's diagonal, as a share of its mean eigenvalue. It splits repeated
# eigenvalues, so that which directions lead depends on the data and not on rounding.
_TIE_BREAK = 1e-4
_ITERATIONS = 2


class Eigen(NamedTuple):
    """Ascending values (group, k), and vectors (group, n, k) unless the factor is diagonal."""

    values: Tensor
    basis: Tensor | None

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        bases = [part.basis for part in parts if part.basis is not None]
        return cls(joined([part.values for part in parts]), joined(bases) if bases else None)

    def split(self, groups: list[int]) -> list["Eigen"]:
        bases = [None] * len(groups) if self.basis is None else self.basis.split(groups)
        return list(map(Eigen, self.values.split(groups), bases))

    def bulk(self) -> Tensor | None:
        """The mean of the eigenvalues that are not kept, (group, 1), if there are any."""
        if self.basis is None or self.basis.shape[1] == self.basis.shape[2]:
            return None
        width, kept = self.basis.shape[1:]
        return (width - self.values.sum(-1, keepdim=True)).clamp_(min=0) / (width - kept)


def kept_directions(width: int) -> int:
    return width if width <= _WIDEST_WHOLE_BASIS else max(width // 16, 32)


def running_eigen(factor: Tensor, old: Eigen | None, decomposer: Decomposer) -> Eigen:
    """Of a new factor's average with the old one."""
    # With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters.
    mean = diagonal_of(factor).mean(-1).clamp_(min=torch.finfo(factor.dtype).tiny)
    mean, width = mean.view(-1, *[1] * (factor.ndim - 1)), factor.shape[-1]
    if factor.ndim == 2 or kept_directions(width) == width:
        factor = factor / mean
        return Eigen(
            *decomposer.eigen(factor if old is None else factor.lerp_(compose(*old), _MEMORY))
        )
    ties = torch.linspace(0, _TIE_BREAK, width, out=factor.new_empty(width))[:, None]
    bulk = None if old is None else old.bulk()

    def times(vectors: Tensor) -> Tensor:
        """The average is never built: that would take several more copies of a wide factor."""
        product = matmul(factor, vectors) / mean
        if old is not None and old.basis is not None and bulk is not None:
            along = (old.values - bulk)[:, :, None] * (old.basis.mT @ vectors)
            product.lerp_(torch.baddbmm(bulk[:, :, None] * vectors, old.basis, along), _MEMORY)
        return product.addcmul_(ties, vectors)

    if old is None or old.basis is None:
        guess = _iterate(times, fixed_noise(1, width, kept_directions(width)).to(factor))
    else:
        guess = old.basis
    span = _iterate(times, guess)
    values, turn = decomposer.eigen(span.mT @ times(span))
    assert turn is not None
    return Eigen(values, span @ turn)


def _iterate(times: Callable[[Tensor], Tensor], vectors: Tensor) -> Tensor:
    """Subspace iteration."""
    for _ in range(_ITERATIONS):
        product = times(vectors)
        # MPS has no QR decomposition.
        vectors = torch.linalg.qr(product.cpu() if product.is_mps else product).Q.to(product.device)
    return vectors
