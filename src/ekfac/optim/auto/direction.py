"""AutoKFAC's algebra: orthogonalise the momentum in the metric of EKFAC's table."""

import math
from dataclasses import dataclass
from functools import cache, reduce

import torch
from torch import Tensor

from ekfac.linalg import subspace
from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.newton_schulz import orthogonalise, resize

_TABLE_MEMORY = 0.95
_DAMPING = 1e-4  # as a share of the table's mean


@dataclass(frozen=True)
class Frame:
    """The coordinates in which a table holds second moments."""

    spectrum: Spectrum  # the whole bases, with the table as their values
    leading: dict[int, Tensor]  # by axis, the bases of leading directions only
    kernel: tuple[int, ...]  # of a convolution, whose taps are the first axis

    def enter(self, matrix: Tensor) -> Tensor:
        if self.kernel:
            cosines = _cosine_basis(self.kernel, matrix.dtype, matrix.device)
            matrix = (cosines @ matrix.flatten(1)).view(matrix.shape)
        matrix = self.spectrum.rotate(matrix)
        for axis, vectors in self.leading.items():
            matrix = subspace.separate(matrix, vectors, axis)
        return matrix

    def leave(self, matrix: Tensor, size: float, one_layer: list[int]) -> Tensor:
        """Undoes `enter`, and gives each layer a root mean square of `size`."""
        for axis, vectors in reversed(self.leading.items()):
            matrix = subspace.recombine(matrix, vectors, axis)
        matrix = self.spectrum.rotate_back(resize(matrix, size, one_layer))
        if self.kernel:
            cosines = _cosine_basis(self.kernel, matrix.dtype, matrix.device)
            matrix = (cosines.T @ matrix.flatten(1)).view(matrix.shape)
        return matrix


def average_squares(table: Tensor, rotated: Tensor, steps: int) -> Tensor:
    return table.lerp_(rotated.square(), max(1 - _TABLE_MEMORY, 1 / steps))


def even_out(rotated: Tensor, table: Tensor, one_layer: list[int], dtype: torch.dtype) -> Tensor:
    """S^-¼ ⊙ orthogonalise(S^-¼ ⊙ R). `one_layer` lists the axes that a layer spans."""
    damping = table.mean(one_layer, keepdim=True).mul_(_DAMPING).add_(torch.finfo(table.dtype).tiny)
    scale = (table + damping).rsqrt_().sqrt_()
    return scale.mul_(_orthogonalise_with_taps(rotated * scale, dtype))


def _orthogonalise_with_taps(update: Tensor, dtype: torch.dtype) -> Tensor:
    """A convolution has a first axis of taps, which count among its inputs."""
    if update.ndim == 3:
        return orthogonalise(update, dtype)
    wide = orthogonalise(update.permute(1, 2, 0, 3).flatten(2), dtype)
    return wide.unflatten(2, (len(update), -1)).permute(2, 0, 1, 3)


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
