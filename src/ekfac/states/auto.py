"""AutoKFAC's algebra: orthogonalise the momentum in the metric of EKFAC's table."""

import math
from functools import cache, reduce

import torch
from torch import Tensor

from ekfac.batch import Batch
from ekfac.factor import Spectrum, diagonal_of
from ekfac.linalg import Decomposer, compose
from ekfac.products import fastest_dtype, matmul
from ekfac.states.base import BaseState

_SIDES = ("input", "output")
_FACTOR_MEMORY = 0.6  # the weight of the old factor at a refresh
_TABLE_MEMORY = 0.95
_DAMPING = 1e-4  # as a share of the table's mean
# Added along a factor's diagonal, as a share of its mean eigenvalue. It splits repeated
# eigenvalues, so that the basis depends on the data and not on rounding.
_TIE_BREAK = 1e-4
# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
_NEWTON_SCHULZ_STEPS = 2


class AutoState(BaseState):
    """Keeps no factors: their eigenvalues and bases are the running average."""

    decomposed = ("input_values", "input_basis", "output_values", "output_basis")

    def __init__(self) -> None:
        super().__init__()
        self._factors: dict[str, Tensor] = {}  # held only during a refresh

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout = {"table": self.shape.matrix}
        for side, sizes in zip(_SIDES, (self.shape.input_factor, self.shape.output_factor), strict=True):
            if len(sizes) == 3:
                layout |= {f"{side}_values": sizes[:2], f"{side}_basis": sizes}
        return layout

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self._factors = measured
        if "table" not in self.tensors:
            self.tensors["table"] = measured["input"].new_zeros(self.shape.matrix)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        result = {}
        for side, factor in self._factors.items():
            if factor.ndim == 2:  # the table scales a diagonal side by itself
                continue
            # With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters.
            factor = factor / _positive(diagonal_of(factor).mean(-1))[:, None, None]
            diagonal_of(factor).add_(torch.linspace(0, _TIE_BREAK, factor.shape[-1]).to(factor))
            if self._ready:
                old = compose(self.tensors[f"{side}_values"], self.tensors[f"{side}_basis"])
                factor.lerp_(old, _FACTOR_MEMORY)
            values, basis = decomposer.eigen(factor)
            assert basis is not None
            result |= {f"{side}_values": values, f"{side}_basis": basis}
        return result

    def _end_refresh(self) -> None:
        # The table stays: both bases are sorted by eigenvalue, so an entry keeps its rank.
        # Projecting it onto the new basis blurs it, and trained more slowly.
        super()._end_refresh()
        self._factors = {}

    def direction(self, momentum: Tensor, steps: int) -> Tensor:
        """The update, with a root mean square of 1. The momentum enters the table too."""
        if not self._ready:
            return _unit(momentum.clone())
        table, shape = self.tensors["table"], self.shape
        dtype = self.settings.matmul_dtype or fastest_dtype(table)
        bases = (f"{side}_basis" for side in _SIDES)
        input_basis, output_basis = (self._operand(name, dtype) for name in bases)
        spectrum = Spectrum(input_basis, output_basis, table)
        if shape.sua:
            cosines = _cosine_basis(shape.kernel, table.dtype, table.device)
            momentum = (cosines @ momentum.flatten(1)).view(table.shape)
        rotated = spectrum.rotate(momentum)

        table.lerp_(rotated.square(), max(1 - _TABLE_MEMORY, 1 / steps))
        scale = (table / _positive(table.mean())).add_(_DAMPING).rsqrt_().sqrt_()
        update = rotated * scale
        if shape.sua:  # the taps of a convolution are among its inputs
            wide = _orthogonalise(update.permute(1, 2, 0, 3).flatten(2), dtype)
            update = wide.unflatten(2, (shape.taps, -1)).permute(2, 0, 1, 3)
        else:
            update = _orthogonalise(update, dtype)

        update = spectrum.rotate_back(_unit(scale.mul_(update)))
        return (cosines.T @ update.flatten(1)).view(table.shape) if shape.sua else update


def _unit(update: Tensor) -> Tensor:
    norm = torch.linalg.vector_norm(update)
    return update.div_(_positive(norm / math.sqrt(update.numel())))


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Evens out the larger singular values of each of (group, rows, columns)."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT, dtype).mT
    norms = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    result = (matrices / _positive(norms)).to(dtype)
    if result.shape[1] == 1:
        return result
    for step in range(_NEWTON_SCHULZ_STEPS):
        first, third, fifth = _POLYNOMIAL
        gram = matmul(result, result.mT)
        if step == 0:
            # The Gram matrix's norm bounds the largest singular value far more tightly.
            bound = _positive(torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True))
            gram /= bound
        polynomial = matmul(gram, gram).mul_(fifth).add_(gram, alpha=third)
        diagonal_of(polynomial).add_(first)
        result = matmul(polynomial.mul_(bound.rsqrt()) if step == 0 else polynomial, result)
    return result


@cache
def _cosine_basis(kernel: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    """The discrete cosine transform over a kernel's taps, with basis vectors as rows.

    It nearly diagonalises the correlation of neighbouring pixels, and needs no statistics.
    """
    axes = []
    for size in kernel:
        index = torch.arange(size, dtype=torch.float64)
        waves = torch.cos(math.pi / size * index[:, None] * (index + 0.5))
        axes.append(waves / waves.norm(dim=1, keepdim=True))
    return reduce(torch.kron, axes).to(device, dtype)


def _positive(divisor: Tensor) -> Tensor:
    return divisor.clamp_(min=torch.finfo(divisor.dtype).tiny)
