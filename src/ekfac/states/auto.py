"""AutoKFAC's algebra: orthogonalise the momentum in the metric of EKFAC's table."""

import math
from functools import cache, reduce

import torch
from torch import Tensor

from ekfac.factor import Spectrum, diagonal_of
from ekfac.linalg import Decomposer, compose
from ekfac.products import fastest_dtype
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch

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
    _ignores_scale = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout = {"table": self.shape.matrix}
        for side, sizes in zip(
            _SIDES, (self.shape.input_factor, self.shape.output_factor), strict=True
        ):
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
        # The table stays: both bases are sorted by eigenvalue, so an entry keeps its rank.
        # Projecting it onto the new basis blurs it, and trained more slowly.
        result: dict[str, Tensor] = {}
        for side, factor in self._factors.items():
            if factor.ndim == 2:  # the table scales a diagonal side by itself
                continue
            # With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters.
            factor = (
                factor
                / diagonal_of(factor)
                .mean(-1)
                .clamp_(min=torch.finfo(factor.dtype).tiny)[:, None, None]
            )
            diagonal_of(factor).add_(torch.linspace(0, _TIE_BREAK, factor.shape[-1]).to(factor))
            if self._ready:
                old = compose(self.tensors[f"{side}_values"], self.tensors[f"{side}_basis"])
                factor.lerp_(old, _FACTOR_MEMORY)
            values, basis = decomposer.eigen(factor)
            assert basis is not None
            result |= {f"{side}_values": values, f"{side}_basis": basis}
        return result

    def direction(self, momentum: Tensor, steps: int, size: float) -> Tensor:
        """The update, with a root mean square of `size`. The momentum enters the table too."""
        if not self._ready:
            return _resize(momentum.clone(), size)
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
        damping = table.sum().mul_(_DAMPING / table.numel()).add_(torch.finfo(table.dtype).tiny)
        scale = (table + damping).rsqrt_().sqrt_()
        update = rotated * scale
        if shape.sua:  # the taps of a convolution are among its inputs
            wide = _orthogonalise(update.permute(1, 2, 0, 3).flatten(2), dtype)
            update = wide.unflatten(2, (shape.taps, -1)).permute(2, 0, 1, 3)
        else:
            update = _orthogonalise(update, dtype)

        update = spectrum.rotate_back(_resize(scale.mul_(update), size))
        return (cosines.T @ update.flatten(1)).view(table.shape) if shape.sua else update


def _resize(update: Tensor, size: float) -> Tensor:
    return update.div_(
        _positive(torch.linalg.vector_norm(update)).div_(size * math.sqrt(update.numel()))
    )


def _orthogonalise(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Evens out the larger singular values of each of (group, rows, columns)."""
    groups, rows, columns = matrices.shape
    if min(rows, columns) == 1:
        return matrices / _positive(torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True))
    # float16 has too little range for a Gram matrix that is not yet normalised.
    result = matrices.squeeze(0).to(matrices.dtype if dtype == torch.float16 else dtype)
    multiply_add = torch.addmm if groups == 1 else torch.baddbmm
    first, third, fifth = _POLYNOMIAL
    for step in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.mT if rows <= columns else result.mT @ result
        if step == 0:
            # This bounds the largest singular value far more tightly than the matrix's own norm.
            bound = _positive(torch.linalg.vector_norm(gram, dim=(-2, -1), keepdim=True))
            gram /= bound
            result = result * bound.rsqrt_()
        polynomial = multiply_add(gram, gram, gram, beta=third, alpha=fifth)
        pair = (polynomial, result) if rows <= columns else (result, polynomial)
        result = multiply_add(result, *pair, beta=first)
    return result.view(groups, rows, columns)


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
    """Lifts a norm to where its square does not underflow."""
    return divisor.clamp_(min=torch.finfo(divisor.dtype).tiny ** 0.5)
