"""Kronecker factors, and matrices that are diagonal in the product of their eigenbases.

A factor is a tensor: dense (group, n, n) or diagonal (group, n). A basis is dense, or None
for the identity. Gradients are (..., group, output, input).
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.noise import fixed_noise
from ekfac.linalg.products import matmul

_PROBES = 4
# In units of the dtype's precision. Rotating a gradient there and back loses about 10 of them.
_ROUNDING = 32


def diagonal_of(factor: Tensor) -> Tensor:
    """A view of the diagonal, (group, n)."""
    return factor if factor.ndim == 2 else factor.diagonal(dim1=-2, dim2=-1)


def without_lone_group(tensor: Tensor | None) -> Tensor | None:
    """A tensor as users see it, with a group axis only if there are several groups."""
    return None if tensor is None else tensor.squeeze(0)


def transpose(factor: Tensor | None) -> Tensor | None:
    return factor if factor is None or factor.ndim == 2 else factor.mT


def sandwich(left: Tensor | None, gradient: Tensor, right: Tensor | None) -> Tensor:
    """left @ gradient @ right.T, with each dense product made in its factor's dtype."""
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
    """A matrix with eigenvectors output_basis ⊗ input_basis, and one value per weight."""

    input_basis: Tensor | None
    output_basis: Tensor | None
    values: Tensor

    @classmethod
    def of_product(
        cls, input_factor: Tensor, output_factor: Tensor, scale: float, decomposer: Decomposer
    ) -> "Spectrum":
        """The spectrum of scale * output_factor ⊗ input_factor."""
        input_values, input_basis = decomposer.eigen(input_factor)
        output_values, output_basis = decomposer.eigen(output_factor)
        values = (scale * output_values)[:, :, None] * input_values[:, None]
        return cls(input_basis, output_basis, values)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Spectrum":
        first, second = (
            b if b is None else function(b) for b in (self.input_basis, self.output_basis)
        )
        return Spectrum(first, second, function(self.values))

    def damped(self, eps: float | Tensor) -> Tensor:
        """The values plus `eps`, or plus the largest one's rounding error if that is more.

        Smaller values are noise, and so is the part of a rotated gradient along them.
        """
        if self.input_basis is None and self.output_basis is None:
            return self.values + eps
        noise = self.values.amax((-2, -1), keepdim=True) * torch.finfo(self.values.dtype).eps
        return self.values + noise.clamp(min=eps)

    def rotate(self, gradient: Tensor) -> Tensor:
        return sandwich(transpose(self.output_basis), gradient, transpose(self.input_basis))

    def rotate_back(self, rotated: Tensor) -> Tensor:
        return sandwich(self.output_basis, rotated, self.input_basis)

    def rotates_to(self, gradient: Tensor, rotated: Tensor) -> bool:
        """Whether `rotate(gradient)` is `rotated`, to rounding, judged on a few random vectors."""
        probes = fixed_noise(_PROBES, gradient.shape[-1]).to(gradient)[None]
        turned = sandwich(None, probes, transpose(self.input_basis))
        found = sandwich(self.output_basis, rotated @ turned.mT, None)
        expected = gradient @ probes.mT
        rounding = _ROUNDING * torch.finfo(gradient.dtype).eps
        # Groups may differ in scale, so each has to agree on its own.
        error, size = (torch.linalg.matrix_norm(m) for m in (found - expected, expected))
        return bool((error <= rounding * size).all())

    def apply(self, function: Callable[[Tensor], Tensor], gradient: Tensor) -> Tensor:
        """Multiplies by any function of the matrix: itself, a damped inverse, a square root."""
        return self.rotate_back(self.rotate(gradient) * function(self.values))
