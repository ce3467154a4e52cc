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


def in_batches(function: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> list[Tensor]:
    """`function` of each, with one call for all that agree in everything but their first axis."""
    found = list(tensors)
    for indices in bins(range(len(tensors)), lambda i: (tensors[i].shape[1:], tensors[i].dtype)):
        alike = [tensors[index] for index in indices]
        batch, lengths = function(joined(alike)), [tensor.shape[0] for tensor in alike]
        results = (batch,) if len(alike) == 1 else batch.split_with_sizes(lengths)
        for index, result in zip(indices, results, strict=True):
            found[index] = result
    return found
