"""Sums of a tensor's bits, which show whether it has changed without a copy to compare it with.

Integers add up the same in any order, so every device and compiler gives the same sums.
"""

from collections.abc import Mapping
from functools import cache
from typing import TypeVar

import torch
from torch import Tensor, nn

from ekfac.distributed.shards import full_tensor, is_sharded
from ekfac.linalg.precision import read_together

Key = TypeVar("Key")

# A prime, so that rows which change places, or signs that all change, do not cancel in a column.
_COLUMNS = 8191
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULUS = 2**31 - 1


def column_sums(flat: Tensor) -> Tensor:
    """Lays a vector's bits out in rows, and adds up each column. The sums wrap around."""
    bits = flat.view(_INTEGERS[flat.itemsize])
    if not (whole := len(bits) // _COLUMNS * _COLUMNS):
        return bits.clone()
    sums = bits[:whole].view(-1, _COLUMNS).sum(0, dtype=bits.dtype)
    sums[: len(bits) - whole].add_(bits[whole:])
    return sums


def fingerprints(tensors: Mapping[Key, Tensor]) -> dict[Key, int | None]:
    """A number for each tensor's values, whatever its dtype, layout and sharding. In one read.

    It is None for those that have no plain values. If some are sharded, every rank must ask.
    """
    plain = {key: _fingerprint(t) for key, t in tensors.items() if _has_plain_values(t)}
    numbers = map(int, read_together(list(plain.values())))
    return dict.fromkeys(tensors) | dict(zip(plain, numbers, strict=True))


def fingerprints_of(net: nn.Module) -> dict[str, int | None]:
    """Of its parameters, and of the buffers that are saved with them."""
    buffers = dict(net.named_buffers())
    saved = net.state_dict().keys() if buffers else ()
    return fingerprints(
        dict(net.named_parameters()) | {k: t for k, t in buffers.items() if k in saved}
    )


def changed(then: Mapping[str, int | None], now: Mapping[str, int | None]) -> list[str]:
    return [name for name in {**then, **now} if then.get(name) != now.get(name)]


def _has_plain_values(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, nn.Parameter) or is_sharded(tensor)
    is_dense = is_plain and tensor.layout == torch.strided and not tensor.is_meta
    return is_dense and (tensor.is_floating_point() or tensor.is_complex())


def _fingerprint(tensor: Tensor) -> Tensor:
    values = full_tensor(tensor.detach())
    flat = (torch.view_as_real(values) if values.is_complex() else values).flatten().contiguous()
    sums = column_sums(flat.float()).long()
    # Two more float32s hold the rest of a float64. They are 0 if it was cast from one.
    for weight in (3, 5) if flat.dtype == torch.float64 else ():
        flat = flat - flat.float()
        sums += weight * column_sums(flat.float()).long()
    return (sums % _MODULUS * _weights(sums.device)[: len(sums)] % _MODULUS).sum()


@cache
def _weights(device: torch.device) -> Tensor:
    """Lehmer's random numbers."""
    powers = [pow(48271, column + 2, _MODULUS) for column in range(_COLUMNS)]
    return torch.tensor(powers, device=device)
