"""AutoKFAC's algebra: orthogonalise the momentum in the metric of EKFAC's table."""

import math
from collections.abc import Sequence
from functools import cache, reduce

import torch
from torch import Tensor

from ekfac import leading
from ekfac.factor import Spectrum
from ekfac.polar import orthogonalise, resize
from ekfac.products import fastest_dtype
from ekfac.states.auto import AXES, AutoState

_TABLE_MEMORY = 0.95
_DAMPING = 1e-4  # as a share of the table's mean
_GROUP_AXIS = -3


def directions(
    states: Sequence[AutoState], momenta: Sequence[Tensor], steps: int, size: float
) -> Sequence[Tensor]:
    """Each layer's update, with a root mean square of `size`. The momenta enter the tables too.

    Several layers must be alike and have no groups. They are stacked on the group axis, because
    for a small layer the calls cost more than the arithmetic.
    """
    first, momentum = states[0], _stack(momenta)
    one_layer = list(range(-momentum.ndim, 0))  # the axes that a layer spans
    if len(states) > 1:
        one_layer.remove(_GROUP_AXIS)
    if not first._ready:
        return resize(momentum.clone(), size, one_layer).chunk(len(states), _GROUP_AXIS)
    dtype = first.settings.matmul_dtype or fastest_dtype(momentum)
    spectrum, partial_bases = _bases(states, dtype)

    if first.shape.sua:
        cosines = _cosine_basis(first.shape.kernel, momentum.dtype, momentum.device)
        momentum = (cosines @ momentum.flatten(1)).view(momentum.shape)
    rotated = spectrum.rotate(momentum)
    for axis, vectors in partial_bases.items():
        rotated = leading.separate(rotated, vectors, axis)

    table = spectrum.values.lerp_(rotated.square(), max(1 - _TABLE_MEMORY, 1 / steps))
    if len(states) > 1:
        for state, part in zip(states, table.split(1, _GROUP_AXIS), strict=True):
            state.tensors["table"].copy_(part)
    damping = table.mean(one_layer, keepdim=True).mul_(_DAMPING).add_(torch.finfo(table.dtype).tiny)
    scale = (table + damping).rsqrt_().sqrt_()
    update = scale.mul_(_orthogonalise_with_taps(rotated * scale, dtype))

    for axis, vectors in reversed(partial_bases.items()):
        update = leading.recombine(update, vectors, axis)
    update = spectrum.rotate_back(resize(update, size, one_layer))
    if first.shape.sua:
        update = (cosines.T @ update.flatten(1)).view(update.shape)
    return update.chunk(len(states), _GROUP_AXIS)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), _GROUP_AXIS)


def _bases(states: Sequence[AutoState], dtype: torch.dtype) -> tuple[Spectrum, dict[int, Tensor]]:
    """The whole bases with the table, and by axis the bases of leading directions only."""
    whole, partial = {}, {}
    for side, axis in AXES.items():
        name = f"{side}_basis"
        if name not in states[0].tensors:
            continue
        width, kept = states[0].tensors[name].shape[-2:]
        if kept < width:
            partial[axis] = _stack([state.tensors[name] for state in states])
        else:
            operands = (state._operand(name, dtype) for state in states)
            whole[side] = _stack([basis for basis in operands if basis is not None])
    table = _stack([state.tensors["table"] for state in states])
    return Spectrum(whole.get("input"), whole.get("output"), table), partial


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
