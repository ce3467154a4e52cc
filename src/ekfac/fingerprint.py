"""Checksums of tensors, which show whether one has changed without keeping a copy of it.

They are sums of the tensor's bits, read as integers. Integer addition gives the same result in any
order, so every device and compiler computes the same checksum.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial
from itertools import chain
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac._torch import saved_tensors_of, versions
from ekfac.distributed.shards import full_tensor, is_sharded
from ekfac.linalg.precision import read_together

Key = TypeVar("Key")
Fingerprints = dict[str, int | None]

# This is a prime, so that swapping rows or flipping all signs does not cancel within a column.
_COLUMNS = 8191
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_MODULUS = 2**31 - 1
_SMALL = 2**14  # `FingerprintCache` reads a tensor of up to this many elements in full.
_SAMPLED = 128  # It reads about this many elements of a larger one.
_PLAIN = {Tensor, nn.Parameter}


def column_sums(flat: Tensor) -> Tensor:
    """Lays a vector's bits out in rows, and returns the sum of each column, which wraps around."""
    bits = flat.view(_INTEGERS[flat.itemsize])
    if not (whole := len(bits) // _COLUMNS * _COLUMNS):
        return bits.clone()
    sums = bits[:whole].view(-1, _COLUMNS).sum(0, dtype=bits.dtype)
    sums[: len(bits) - whole].add_(bits[whole:])
    return sums


def fingerprints(tensors: Mapping[Key, Tensor]) -> dict[Key, int | None]:
    """Returns a checksum of each tensor's values, whatever its precision, strides or sharding.

    A lazy or meta tensor has no values, and gets None. If any is sharded, every rank must call
    this.
    """
    parts = {key: list(map(_fingerprint, dense_parts(tensor))) for key, tensor in tensors.items()}
    numbers = map(int, read_together([number for each in parts.values() for number in each]))
    return {
        key: sum((place + 1) * next(numbers) for place in range(len(each))) if each else None
        for key, each in parts.items()
    }


def fingerprints_of(net: nn.Module) -> Fingerprints:
    """Returns the checksums of the net's parameters, and of all else that it saves with them.

    Quantised layers save tensors that are neither parameters nor buffers. Their names end in `]`.
    """
    saved, buffers = net.state_dict(), dict(net.named_buffers())
    # Batch norm's count of batches changes no output, and older checkpoints lack it.
    names = (name for name in buffers if name in saved and not name.endswith("num_batches_tracked"))
    found = dict(net.named_parameters()) | {name: buffers[name] for name in names}
    named = net.named_parameters(remove_duplicate=False), net.named_buffers(remove_duplicate=False)
    known = dict(chain(*named))
    for name, entry in saved.items():
        for place, part in enumerate(entry if isinstance(entry, tuple) else [entry]):
            if isinstance(part, Tensor) and name not in known:
                found[f"{name}[{place}]"] = part
    return fingerprints(found)


def changed(then: Mapping[str, int | None], now: Mapping[str, int | None]) -> list[str]:
    """Returns the names of the tensors that differ. One whose saved checksum is None is skipped."""
    added = [name for name in now if name not in then and not name.endswith("]")]
    known = (name for name, number in then.items() if number is not None)
    compared = (name for name in known if name in now or not name.endswith("]"))
    return [name for name in compared if then[name] != now.get(name)] + added


class FingerprintCache:
    """Keeps checksums, and recomputes them only when a cheap comparison shows a change.

    The comparison covers each tensor's address and version, all values of a small tensor, and a
    fixed sample of a large one's. So it can only miss a write to a few values of a large tensor,
    made through `.data` or from outside torch.
    """

    def __init__(self) -> None:
        self._marks: list[int] | None = None
        self._samples: dict[object, Tensor] = {}
        self._found: Fingerprints = {}

    def of_net(self, modules: list[nn.Module]) -> Fingerprints:
        """Returns `fingerprints_of` the net, as the same object for as long as nothing changes.

        Args:
            modules: The result of `modules_of(net)`.
        """
        net = modules[0]
        # torch's quantised layers hide their weights in objects that have no address or version.
        if any(kind.__module__.startswith("torch.ao.") for kind in set(map(type, modules))):
            return fingerprints_of(net)
        return self.of(saved_tensors_of(modules), partial(fingerprints_of, net))

    @torch.no_grad()
    def of(self, tensors: list[Tensor], compute: Callable[[], Fingerprints]) -> Fingerprints:
        """Returns the cached result of `compute`, or a new one if the tensors have changed."""
        if any(tensor.is_quantized for tensor in tensors):
            return compute()  # `cat` cannot take quantised tensors.
        if not _PLAIN.issuperset(map(type, tensors)):
            if any(map(is_sharded, tensors)):
                return compute()  # This is a collective, so no rank may skip it.
            tensors = list(chain.from_iterable(map(_inner_tensors, tensors)))
        try:
            marks = [*map(Tensor.data_ptr, tensors), *versions(tensors)]
            kinds = defaultdict[object, list[Tensor]](list)
            for tensor in tensors:
                # Small tensors are kept apart, since `cat` is quicker if all are contiguous.
                is_small = tensor.numel() <= _SMALL
                sample = tensor.flatten() if is_small else _sample(tensor)
                kinds[tensor.dtype, tensor.device, is_small].append(sample)
            # They are compared as bytes, so that NaN equals itself.
            samples = [torch.cat(alike).view(torch.uint8) for alike in kinds.values()]
            is_same = marks == self._marks and list(kinds) == list(self._samples)
            if is_same and all(map(torch.equal, samples, self._samples.values())):
                return self._found
        except (RuntimeError, ValueError):  # For example, a sparse tensor has no address.
            return compute()
        self._found = compute()
        self._marks, self._samples = marks, dict(zip(kinds, samples, strict=True))
        return self._found


def dense_parts(tensor: Tensor) -> list[Tensor]:
    """Returns dense tensors that hold the values of a sparse, nested, quantised or wrapped one."""
    if is_lazy(tensor) or tensor.is_meta:
        return []
    if tensor.is_nested:
        return list(tensor.detach().unbind())
    if (inner := _inner_tensors(tensor))[0] is not tensor:
        return [part for each in inner for part in dense_parts(each)]
    if tensor.is_quantized:
        return [tensor.dequantize()]
    if tensor.layout == torch.strided or tensor.is_mkldnn:
        return [full_tensor(tensor.detach()).to_dense()]
    sparse = tensor.detach().to_sparse().coalesce()
    return [sparse.indices(), sparse.values()]


def _inner_tensors(tensor: Tensor) -> list[Tensor]:
    """Returns the tensors that a subclass such as torchao's wraps, or else the tensor itself."""
    if is_sharded(tensor) or not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [leaf for each in inner if isinstance(each, Tensor) for leaf in _inner_tensors(each)]


def _sample(tensor: Tensor) -> Tensor:
    """Returns a view of about `_SAMPLED` evenly spaced elements."""
    size = tensor.numel()
    # The sample follows the order in memory, so that no layout needs a copy. An odd step keeps it
    # from staying in a few columns.
    if not tensor.is_contiguous():
        size = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    step = size // _SAMPLED | 1
    return tensor.as_strided(((size - 1) // step + 1,), (step,))


def _fingerprint(values: Tensor) -> Tensor:
    """Returns the checksum of a dense tensor, as an int64 scalar on its device."""
    flat = (torch.view_as_real(values) if values.is_complex() else values).flatten().contiguous()
    if flat.is_floating_point():
        sums = column_sums(flat.float()).long()
    else:
        sums = column_sums(flat.int() if flat.itemsize < 4 else flat.long()).long()
    # Two more float32 values hold the rest of a float64. They are 0 if it was cast up from float32.
    for weight in (3, 5) if flat.dtype == torch.float64 else ():
        flat = flat - flat.float()
        sums += weight * column_sums(flat.float()).long()
    return (sums % _MODULUS * _weights(sums.device)[: len(sums)] % _MODULUS).sum()


@cache
def _weights(device: torch.device) -> Tensor:
    """Returns a fixed random weight for each column, from Lehmer's generator."""
    powers = [pow(48271, column + 2, _MODULUS) for column in range(_COLUMNS)]
    return torch.tensor(powers, device=device)
