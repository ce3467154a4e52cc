"""Kronecker factors: their checked decompositions, and matrices in their eigenbasis.

K-FAC (Martens and Grosse 2015) approximates a layer's Fisher matrix by G ⊗ A, where A is the second
moment of its inputs and G that of its output gradients. With A = Qa Λa Qaᵀ and G = Qg Λg Qgᵀ, any
function f of that matrix acts on a gradient W as

    Qg [f(S) ∘ (Qgᵀ W Qa)] Qaᵀ,   where S = diag(Λg) diag(Λa)ᵀ

EKFAC (George et al. 2018) keeps the two bases, and replaces S by measured second moments.

A factor has shape (group, n, n), or (group, n) if only its diagonal is kept. A basis is (group, n,
n), or None for the identity. Gradients are (..., group, output, input).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

from ekfac.linalg.noise import fixed_noise, probes
from ekfac.linalg.products import matmul

T = TypeVar("T")
Result = TypeVar("Result")

_MAX_ERROR = 0.02  # A wrong vector leaves an error of about 1, and rounding one of under 1e-3.


class Decomposer:
    """Decomposes Kronecker factors: dense (group, n, n), or diagonal (group, n).

    No method raises on a numerical failure. It answers from the factor's diagonal
    and sets `failed`, so that the caller can prefer an older decomposition.
    """

    def __init__(self) -> None:
        self.failed = False

    def eigen(self, factor: Tensor) -> tuple[Tensor, Tensor | None]:
        """Returns the eigenvalues, clamped at 0, and the eigenvectors as columns.

        A diagonal factor has None for its eigenvectors. A result that fails its check is computed
        again in float64 on the CPU.
        """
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
        """Returns the inverse of factor + damping × I, with one damping for each group.

        A dense factor is damped by at least its rounding error, since smaller eigenvalues are
        noise.
        """
        if factor.ndim == 3:
            trace = factor.diagonal(dim1=-2, dim2=-1).sum(-1)
            damping = damping.maximum(trace * torch.finfo(factor.dtype).eps)
        if factor.ndim == 3 and (inverse := _try_cholesky(factor, damping)) is not None:
            return inverse
        values, vectors = self.eigen(factor)
        return compose((values + damping[:, None]).reciprocal(), vectors)


def decompose_in_batches(
    batches: list[list[T]], decompose: Callable[[list[T], Decomposer], Result]
) -> Iterator[tuple[list[T], Result, bool]]:
    """Decomposes each batch, and yields it with its result and whether that failed.

    One check covers a whole batch. If it fails, each item is retried alone, so that one bad layer
    does not spoil the others.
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
    """Returns the factor that has these eigenvalues and eigenvectors."""
    if vectors is None:
        return values
    return matmul(vectors * values[:, None], vectors.mT).contiguous()


def with_cpu_fallback(function: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Calls a function on the CPU if the tensor's device lacks an operator, as MPS lacks QR."""
    try:
        return function(tensor)
    except NotImplementedError:
        return function(tensor.cpu()).to(tensor.device)


def is_out_of_memory(error: BaseException) -> bool:
    """Recognises a failed allocation, which on a CPU or on MPS is a plain RuntimeError."""
    signs = ("allocate memory", "out of memory", "not enough memory", "bad_alloc")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        sign in str(error) for sign in signs
    )


def _try_eigh(
    matrix: Tensor, check: Callable[[Tensor, Tensor, Tensor], Tensor]
) -> tuple[Tensor, Tensor] | None:
    """Returns the eigenvalues and eigenvectors, or None if the solver or the check fails."""
    try:
        values, vectors = torch.linalg.eigh(matrix.clone())  # On CUDA a failure can spoil it.
    except RuntimeError as error:  # This includes a device that lacks the operator.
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
    return (found - expected).abs().max() <= _MAX_ERROR


def _try_cholesky(factor: Tensor, damping: Tensor) -> Tensor | None:
    """Returns the damped inverse by a Cholesky factorisation, or None if that fails."""
    damped = factor.clone()
    damped.diagonal(dim1=-2, dim2=-1).add_(damping[:, None])
    try:
        # The matrix is symmetric, and its transpose is already in LAPACK's column order.
        triangle, status = torch.linalg.cholesky_ex(damped.mT, upper=True)
        del damped  # Otherwise three matrices of this size would be held at once.
        inverse = torch.cholesky_inverse(triangle, upper=True).mT.contiguous()
    except RuntimeError as error:  # This includes a device that lacks the operator.
        if is_out_of_memory(error):
            raise
        return None
    return inverse if inverse.sum().isfinite() & ~status.any() else None


_PROBES = 4
# This is in units of the dtype's epsilon. Rotating there and back loses about 10.
_ROUNDING = 32


def diagonal_of(factor: Tensor) -> Tensor:
    """Returns a view of a factor's diagonal, (group, n)."""
    return factor if factor.ndim == 2 else factor.diagonal(dim1=-2, dim2=-1)


def without_single_group(tensor: Tensor | None) -> Tensor | None:
    """Returns a tensor as users see it, with a group axis only if there are several groups."""
    return None if tensor is None else tensor.squeeze(0)


def transpose(factor: Tensor | None) -> Tensor | None:
    """Transposes a dense factor or basis. A diagonal one and None stay as they are."""
    return factor if factor is None or factor.ndim == 2 else factor.mT


def sandwich(left: Tensor | None, gradient: Tensor, right: Tensor | None) -> Tensor:
    """Returns left @ gradient @ right.T. Each dense product is made in its factor's dtype."""
    result = gradient
    if right is not None and right.ndim == 2:
        result = result * right[:, None]
    elif right is not None:
        result = matmul(result.to(right.dtype), right.mT)
    if left is not None and left.ndim == 2:
        result = result * left[:, :, None]
    elif left is not None:
        result = matmul(left, result.to(left.dtype))
    return result.to(gradient.dtype)


@dataclass(frozen=True)
class Spectrum:
    """A symmetric matrix whose eigenvectors are output_basis ⊗ input_basis.

    Attributes:
        values: Its eigenvalues, one for each weight, with the shape of the gradient matrix.
    """

    input_basis: Tensor | None
    output_basis: Tensor | None
    values: Tensor

    @classmethod
    def of_product(
        cls, input_factor: Tensor, output_factor: Tensor, scale: float, decomposer: Decomposer
    ) -> "Spectrum":
        """Returns the spectrum of scale × output_factor ⊗ input_factor."""
        input_values, input_basis = decomposer.eigen(input_factor)
        output_values, output_basis = decomposer.eigen(output_factor)
        values = (scale * output_values)[:, :, None] * input_values[:, None]
        return cls(input_basis, output_basis, values)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Spectrum":
        """Returns a spectrum with `function` applied to each of the three tensors."""
        first, second = (
            b if b is None else function(b) for b in (self.input_basis, self.output_basis)
        )
        return Spectrum(first, second, function(self.values))

    def damped(self, eps: float | Tensor) -> Tensor:
        """Returns the eigenvalues plus `eps`, or plus their rounding error if that is larger.

        Below the rounding error of the largest one, an eigenvalue is noise. So is the rotated
        gradient along it, and dividing the two would give a large step in a random direction.
        """
        if self.input_basis is None and self.output_basis is None:
            return self.values + eps
        noise = self.values.amax((-2, -1), keepdim=True) * torch.finfo(self.values.dtype).eps
        return self.values + noise.clamp(min=eps)

    def rotate(self, gradient: Tensor) -> Tensor:
        """Returns Qgᵀ W Qa, the gradient in the eigenbasis."""
        return sandwich(transpose(self.output_basis), gradient, transpose(self.input_basis))

    def rotate_back(self, rotated: Tensor) -> Tensor:
        """Undoes `rotate`."""
        return sandwich(self.output_basis, rotated, self.input_basis)

    def rotates_to(self, gradient: Tensor, rotated: Tensor) -> bool:
        """Returns whether `rotate(gradient)` equals `rotated`, judged on a few random vectors."""
        probes = fixed_noise(_PROBES, gradient.shape[-1]).to(gradient)[None]
        turned = sandwich(None, probes, transpose(self.input_basis))
        found = sandwich(self.output_basis, rotated @ turned.mT, None)
        expected = gradient @ probes.mT
        rounding = _ROUNDING * torch.finfo(gradient.dtype).eps
        # Groups may differ in scale, so each has to agree on its own.
        error, size = (torch.linalg.matrix_norm(m) for m in (found - expected, expected))
        return bool((error <= rounding * size).all())

    def apply(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Multiplies a gradient by a function of the matrix, such as its damped inverse."""
        return self.rotate_back(self.rotate(gradient) * function(self.values))
