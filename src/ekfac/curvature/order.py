"""Which column of a result belongs to which example, when ranks share the data."""

from collections.abc import Iterable, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ekfac.capture.examples import tensors_in
from ekfac.distributed.group import RankGroup


def require_fixed(name: str, loader: Any) -> None:
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor | dict):
        raise TypeError(
            f"{name} must be a loader or a list of batches, not {type(loader).__name__}"
        )
    samplers = (
        getattr(holder, "sampler", None)
        for holder in (loader, getattr(loader, "batch_sampler", None))
    )
    if any(
        isinstance(s, RandomSampler | SubsetRandomSampler | WeightedRandomSampler) for s in samplers
    ):
        raise ValueError(
            f"{name} shuffles, so no score could be traced to its example: pass shuffle=False"
        )


def length(loader: Any) -> int | None:
    """A guess at the number of examples, where one is to be had without a sweep."""
    if isinstance(loader, list | tuple):
        firsts = (next(tensors_in(batch), None) for batch in loader)
        return sum(len(first) for first in firsts if first is not None and first.ndim)
    sampler = getattr(loader, "sampler", None)
    return len(sampler) if isinstance(sampler, Sized) else None


def places(ranks: RankGroup, name: str, loader: Any, count: int) -> tuple[Tensor, int]:
    """The place in the result of each of this rank's examples, and how many places there are.

    A `DistributedSampler` gives them the data set's order, and -1 to the repeats that it fills up
    with. Otherwise the ranks' shares follow each other.
    """
    counts, sampler = ranks.gather(count), getattr(loader, "sampler", None)
    if not sum(counts):
        raise ValueError(f"{name} is empty")
    if not (isinstance(sampler, DistributedSampler) and sampler.num_replicas == ranks.size):
        return torch.arange(count, device="cpu") + sum(counts[: ranks.rank]), sum(counts)
    total, indices = len(loader.dataset), torch.tensor(list(sampler)[:count], device="cpu")
    turns = torch.arange(count, device="cpu") * ranks.size + sampler.rank
    return indices.where(turns < total, -1), total


def joined(ranks: RankGroup, scores: Tensor, where: Tensor, total: int) -> Tensor:
    """All ranks' (..., example), in their places. An example that a sampler drops gets NaN."""
    if ranks.size == 1 and torch.equal(where, torch.arange(total, device="cpu")):
        return scores
    whole = torch.full((*scores.shape[:-1], total), torch.nan, dtype=scores.dtype, device="cpu")
    for part, spots in ranks.gather((scores.cpu(), where)):
        whole[..., spots[spots >= 0]] = part[..., spots >= 0]
    return whole.to(scores.device)
