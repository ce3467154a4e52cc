"""Iterating over a loader in a known order, so that each score can be traced to its example."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from ekfac.capture.batch_size import tensors_in
from ekfac.curvature.data.batches import require_loader
from ekfac.distributed.group import RankGroup

_RANDOM = RandomSampler | SubsetRandomSampler | WeightedRandomSampler


class Order:
    """A loader, of which each rank has a shard, and the column of each example in the result.

    If a sampler divides one data set among the ranks, the columns follow the data set. Otherwise
    they follow the loader, with one rank's shard after another.

    Attributes:
        name: The argument's name, for error messages.
        repeats: How many of this rank's examples a sampler has repeated to even out the shards.
    """

    def __init__(self, name: str, loader: Any, ranks: RankGroup) -> None:
        self.name, self._loader, self._ranks = name, loader, ranks
        with ranks.together():
            indices = self._indices()
        self._places = self._shared_out(indices)
        self.repeats = 0 if self._places is None else int((self._places < 0).sum())
        with ranks.together():
            # Such a sampler may wrap around at its end.
            is_strided = getattr(_sampler(loader), "shuffle", None) is False
            if self._places is None and indices and indices != sorted(indices) and not is_strided:
                raise self._untraceable("give it `list(sampler)`, which then names the examples")

    def __iter__(self) -> Iterator[Any]:
        """Yields the batches. A stream is then restarted, since only that shows if it shuffles."""
        batches, first = iter(self._loader), None
        for batch in batches:
            first = _mark(batch) if first is None and self._is_stream else first
            yield batch
        again = None if first is None else _mark(next(iter(self._loader), None))
        if first is not None and again is not None and not torch.equal(first, again):
            raise self._untraceable(f"pass `list({self.name})`, and keep that list")

    def __len__(self) -> int:
        return len(self._loader)

    def length(self) -> int | None:
        """Returns an estimate of the number of examples, or None if that would take a sweep."""
        if isinstance(self._loader, list | tuple):
            firsts = (next(tensors_in(batch), None) for batch in self._loader)
            return sum(first.size(0) for first in firsts if first is not None and first.ndim)
        sampler = getattr(self._loader, "sampler", None)
        return len(sampler) if isinstance(sampler, Sized) else None

    def places(self, count: int) -> tuple[Tensor, int]:
        """Returns the column of each of this rank's `count` examples, and the number of columns.

        A repeat gets the column -1.
        """
        with self._ranks.together():
            if self._places is not None and count != len(self._places):
                raise ValueError(
                    f"the sampler of {self.name} names {len(self._places)} examples, but its "
                    f"batches hold {count}: pass `list({self.name})`, for scores rank after rank"
                )
        if not sum(counts := self._ranks.gather(count)):
            raise ValueError(f"{self.name} is empty")
        if self._places is not None:
            return self._places, len(self._loader.dataset)
        return torch.arange(count, device="cpu") + sum(counts[: self._ranks.rank]), sum(counts)

    def local_places(self, start: int, count: int) -> Tensor:
        """Returns some of `places` during a sweep, without the offset of the earlier ranks."""
        if self._places is None:
            return torch.arange(start, start + count, device="cpu")
        known = self._places[start : start + count]  # `places` raises later if there are more.
        return F.pad(known, (0, count - len(known)), value=-1)

    @property
    def _is_stream(self) -> bool:
        if isinstance(self._loader, DataLoader):
            return isinstance(self._loader.dataset, IterableDataset)
        return not isinstance(self._loader, Sequence | Iterator)

    def _indices(self) -> list[int] | None:
        """Returns the indices that a sampler will draw, or raises if they are random.

        It returns None if they are in plain order, or come from the user's own list.
        """
        loader, sampler = self._loader, _sampler(self._loader)
        require_loader(self.name, loader)
        inner = getattr(sampler, "sampler", None)
        says_so = getattr(loader, "shuffle", None) is True
        if says_so or isinstance(sampler, _RANDOM) or isinstance(inner, _RANDOM):
            raise self._untraceable()
        if getattr(loader, "num_workers", 0) and not getattr(loader, "in_order", True):
            raise self._untraceable("leave `in_order` on")
        is_known = isinstance(sampler, SequentialSampler | Sequence | Tensor | Iterator)
        if is_known or hasattr(sampler, "tolist") or self._is_stream or sampler is None:
            return None
        with torch.random.fork_rng([]):
            indices, again = _drawn(loader), _drawn(loader)
        if indices != again:
            raise self._untraceable("give it `list(sampler)`, which then names the examples")
        return indices if all(isinstance(index, int) for index in indices) else None

    def _shared_out(self, indices: list[int] | None) -> Tensor | None:
        """Returns this rank's columns if the samplers divide one data set, and otherwise None."""
        ranks, sampler = self._ranks, _sampler(self._loader)
        is_split = isinstance(sampler, DistributedSampler) and sampler.num_replicas == ranks.size
        if ranks.size == 1 and not is_split:
            return None
        data = getattr(self._loader, "dataset", None)
        size = len(data) if indices is not None and isinstance(data, Sized) else None
        shares, sizes = zip(*ranks.gather((indices, size)), strict=True)
        if size is None or set(sizes) != {size}:
            return None
        if not is_split and len({tuple(share[:1]) for share in shares}) < ranks.size:
            return None
        seen, places = {index for share in shares[: ranks.rank] for index in share}, []
        for index in shares[ranks.rank]:
            places.append(-1 if index in seen else index)
            seen.add(index)
        return torch.tensor(places, dtype=torch.long, device="cpu")

    def _untraceable(self, other_fix: str = "") -> ValueError:
        return ValueError(
            f"{self.name} shuffles, so no score could be traced to its example: pass shuffle=False"
            + (f", or {other_fix}" if other_fix else "")
        )


def _sampler(loader: Any) -> Any:
    """Returns the object that chooses a loader's examples, or None."""
    batches = getattr(loader, "batch_sampler", None)
    if batches is None:
        return getattr(loader, "sampler", None)
    return batches.sampler if type(batches) is BatchSampler else batches


def _drawn(loader: Any) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    return _flat(list(loader.sampler if batches is None else batches))


def _flat(drawn: Any) -> list[Any]:
    drawn = drawn.tolist() if hasattr(drawn, "tolist") else drawn
    return [i for part in drawn for i in _flat(part)] if isinstance(drawn, list) else [drawn]


def _mark(batch: Any) -> Tensor | None:
    """Returns a tensor that identifies a batch.

    Labels are preferred, as inputs may be augmented.
    """
    if isinstance(batch, Mapping):
        batch = [batch, batch.get("labels")]
    found = next(tensors_in(batch[::-1]), None) if isinstance(batch, tuple | list) else None
    return None if found is None or found.layout != torch.strided else found.nan_to_num()


# The progress bar. It is written here so that torch stays the only dependency.

T = TypeVar("T")

_WIDTH = 30
_SECONDS_BETWEEN_DRAWS = 0.2


def with_progress(items: Iterable[T], label: str) -> Iterator[T]:
    """Yields the items, and draws a progress bar on standard error."""
    total = 0
    # A DataLoader over a stream has a __len__ that raises.
    with suppress(TypeError):
        total = len(items) if isinstance(items, Sized) else 0
    start = drawn = time.monotonic()
    done = 0

    def draw(end: str) -> None:
        bar = f"[{'#' * min(_WIDTH * done // total, _WIDTH):{_WIDTH}}] " if total else ""
        count = f"{done}/{total}" if total else done
        seconds = time.monotonic() - start
        print(f"\r{label} {bar}{count}, {seconds:.0f} s", end=end, file=sys.stderr, flush=True)

    draw("")
    try:
        for item in items:
            yield item
            done += 1
            if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWS:
                drawn = time.monotonic()
                draw("")
    finally:
        draw("\n")
