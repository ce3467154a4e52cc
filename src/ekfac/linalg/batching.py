"""Putting like work together, so that one set of kernels serves it all."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

Item = TypeVar("Item")


def bins(
    items: Iterable[Item],
    kind: Callable[[Item], Hashable],
    load: Callable[[Item], float] = lambda _: 0,
) -> list[list[Item]]:
    """Lists of items of one kind, in order. The loads in a list of several add up to at most 1."""
    found: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], float]] = {}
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
    """Along the first axis. A lone tensor is not copied."""
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors))
