"""Decompositions that are checked, and what happens when one fails."""

from collections.abc import Callable, Iterator
from typing import TypeVar

import torch
from torch import Tensor

from ekfac.linalg.noise import probes
from ekfac.linalg.products import matmul

Item = TypeVar("Item")
Result = TypeVar("Result")

_MOST_ERROR = 0.02  # A wrong vector leaves an error of about 1, and rounding one of under 1e-3.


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
        found = _try_eigh(factor, _is_accurate) or _try_eigh(factor.cpu().double(), _is_finite)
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


def here_or_on_cpu(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Calls a function on the CPU if the tensor's device lacks an operator, as MPS lacks QR."""
    try:
        return function(tensor)
    except NotImplementedError:
        return function(tensor.cpu()).to(tensor.device)


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators raise a plain RuntimeError."""
    signs = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _try_eigh(
    matrix: Tensor, check: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor] | None:
    try:
        values, vectors = torch.linalg.eigh(matrix.clone())  # On CUDA a failure can spoil it.
    except RuntimeError as error:  # also where the device lacks the operator
        if is_out_of_memory(error):
            raise
        return None
    return (values, vectors) if check(matrix, values, vectors) else None


def _is_finite(matrix: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """Catches the NaN that LAPACK can return without raising."""
    return (values.sum() + vectors.sum()).isfinite()


def _is_accurate(matrix: Tensor, values: Tensor, vectors: Tensor) -> Tensor:
    """Tests Vᵀ V = I and Vᵀ A V = Λ on a few random vectors, at a cost of O(n²). NaN fails.

    Batched solvers on GPUs have returned finite but wrong vectors without an error
    (pytorch#192483, rocm-libraries#9118).
    """
    drawn = probes(2, matrix.shape[-1], matrix.dtype, matrix.device)
    rotated, values = drawn @ vectors.mT, values[:, None]
    largest = values.abs().amax(-1, keepdim=True).clamp_(min=torch.finfo(values.dtype).tiny)
    found = torch.cat([rotated, rotated @ matrix / largest], 1) @ vectors
    expected = torch.cat([drawn.expand_as(rotated), drawn * (values / largest)], 1)
    return (found - expected).abs().max() <= _MOST_ERROR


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
