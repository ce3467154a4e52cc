"""Keeping the device busy, by batching like work and by avoiding host syncs."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ekfac._torch import foreach_add_, foreach_copy_, foreach_zero_

T = TypeVar("T")


def bins(
    items: Iterable[T],
    kind: Callable[[T], Hashable],
    load: Callable[[T], float] = lambda _: 0,
) -> list[list[T]]:
    """Groups items of the same `kind` into lists, so that one set of kernels can serve each list.

    Args:
        load: Gives an item's size as a fraction of a full list. A list with several items never
            exceeds 1, which bounds the memory of the batched work.
    """
    found: list[list[T]] = []
    filling: dict[Hashable, tuple[list[T], float]] = {}
    for item in items:
        key, more = kind(item), load(item)
        members, total = filling.get(key, (None, 0.0))
        if members is None or total + more > 1:
            members, total = [], 0.0
            found.append(members)
        members.append(item)
        filling[key] = members, total + more
    return found


def joined(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenates along the first axis. A single tensor is returned without a copy."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))


class DeviceNumbers:
    """A tensor on the device whose elements follow numbers on the host.

    The numbers travel as the arguments of a kernel. A blocking copy would wait for the device, and
    on MPS a non-blocking one may read its source after that has been freed (pytorch#189690).

    Attributes:
        tensor: It must start as zeros. It is only written in place, so a CUDA graph can read it.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self._cells = tensor, tensor.view(-1).unbind()
        self._sent: Sequence[float | None] = [0.0] * len(self._cells)

    def set(self, numbers: Sequence[Any]) -> bool:
        """Writes one number for each element, and returns whether any may have changed.

        A number may also be a one-element tensor. One that is on the device is copied there, with
        no sync.
        """
        on_device = {}
        if any(map(Tensor.__instancecheck__, numbers)):
            tensors = {i: number for i, number in enumerate(numbers) if torch.is_tensor(number)}
            on_device = {i: t for i, t in tensors.items() if self.tensor.is_cpu or not t.is_cpu}
            numbers = [None if i in on_device else float(n) for i, n in enumerate(numbers)]
        if not on_device and numbers == self._sent:
            return False
        changed = [i for i, new in enumerate(numbers) if new is not None and new != self._sent[i]]
        if cells := [self._cells[i] for i in changed]:
            foreach_zero_(cells)
            foreach_add_(cells, [float(numbers[i]) for i in changed])
        if cells := [self._cells[i] for i in on_device]:
            foreach_copy_(cells, [t.to(self.tensor).reshape(()) for t in on_device.values()])
        self._sent = numbers
        return True
