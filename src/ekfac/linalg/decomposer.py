"""Decompositions that are checked, and what happens when one fails."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ekfac.linalg.products import matmul

Item = TypeVar("Item")
Result = TypeVar("Result")


class Decomposer:
    """Decomposes Kronecker factors: dense (group, n, n), or diagonal (group, n).

    No method raises on a numerical failure. It answers from the factor's diagonal
    and sets `failed`, so that the caller can prefer an older decomposition.
    """

    def __init__(self) -> None:
        self.failed = False

    def eigen(self, factor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Eigenvalues clamped at 0, and eigenvectors as columns (None for a diagonal factor)."""
        if factor.ndim == 2:
            return factor.clamp(min=0), None
        # On CUDA a failure can spoil its input, so each attempt gets a copy.
        found = _try_eigh(factor.clone()) or _try_eigh(factor.to("cpu", copy=True).double())
        if found is None:
            self.failed = True
            diagonal = factor.diagonal(dim1=-2, dim2=-1)
            found = diagonal, torch.diag_embed(torch.ones_like(diagonal))
        values, vectors = (tensor.to(factor.dtype).to(factor.device) for tensor in found)
        return values.clamp(min=0), vectors.contiguous()

    def inverse(self, factor: Tensor, damping: Tensor) -> Tensor:
        """The inverse of factor + damping * I, with one damping for each group.

        A dense factor's damping is at least its rounding error, below which eigenvalues are noise.
        """
        if factor.ndim == 3:
            trace = factor.diagonal(dim1=-2, dim2=-1).sum(-1)
            damping = damping.maximum(trace * torch.finfo(factor.dtype).eps)
        if factor.ndim == 3 and (inverse := _try_cholesky(factor, damping)) is not None:
            return inverse
        values, vectors = self.eigen(factor)
        return compose((values + damping[:, None]).reciprocal(), vectors)


def together_or_alone(
    batches: list[list[Item]], decompose: Callable[[list[Item], Decomposer], Result]
) -> Iterator[tuple[list[Item], Result, bool]]:
    """Each batch, its result, and whether that failed.

    A batch has one check. If that fails, each of its items is tried alone.
    """
    waiting = list(batches)
    while waiting:
        items, decomposer = waiting.pop(), Decomposer()
        result = decompose(items, decomposer)
        if decomposer.failed and len(items) > 1:
            waiting += ([item] for item in items)
        else:
            yield items, result, decomposer.failed


def compose(values: Tensor, vectors: Tensor | None) -> Tensor:
    """The factor that has these eigenvalues and eigenvectors."""
    if vectors is None:
        return values
    return matmul(vectors * values[:, None], vectors.mT).contiguous()


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a plain RuntimeError."""
    signs = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _try_eigh(matrix: Tensor) -> tuple[Tensor, Tensor] | None:
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except RuntimeError as error:  # also where the device lacks the operator
        if is_out_of_memory(error):
            raise
        return None
    # eigh can return NaN without raising.
    return (values, vectors) if (values.sum() + vectors.sum()).isfinite() else None


def _try_cholesky(factor: Tensor, damping: Tensor) -> Tensor | None:
    damped = factor.clone()
    damped.diagonal(dim1=-2, dim2=-1).add_(damping[:, None])
    try:
        # The matrix is symmetric, and its transpose is already in LAPACK's column order.
        triangle, status = torch.linalg.cholesky_ex(damped.mT, upper=True)
        del damped  # or three matrices of this size would be held at once
        inverse = torch.cholesky_inverse(triangle, upper=True).mT.contiguous()
    except RuntimeError as error:  # also where the device lacks the operator
        if is_out_of_memory(error):
            raise
        return None
    return inverse if inverse.sum().isfinite() & ~status.any() else None
