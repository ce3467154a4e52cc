"""Small data is read once, since a loader takes longer over it than a small net does."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from ekfac.curvature.items import is_dense

_MOST_BYTES = 2**22


class Replay:
    """A loader, or once that has been read through, copies of its batches if they are small."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self._batches: Any = loader
        self._is_read = False

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[Any]:
        if self._is_read:
            yield from self._batches
            return
        copies, size = list[Any](), 0.0
        for batch in self._batches:
            size += _bytes(batch)
            if size <= _MOST_BYTES:
                copies.append([tensor.detach().clone() for tensor in batch])
            else:
                copies.clear()
            yield batch
        self._batches, self._is_read = copies if size <= _MOST_BYTES else self._batches, True


def _bytes(batch: Any) -> float:
    """Only plain tuples of tensors are copied."""
    is_plain = type(batch) in (tuple, list) and all(
        type(t) is Tensor and is_dense(t) for t in batch
    )
    return sum(tensor.nbytes for tensor in batch) if is_plain else math.inf
