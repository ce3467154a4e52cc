"""Several tensors in one flat buffer, so that elementwise work on all of them is one kernel."""

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor


def is_channels_last(tensor: Tensor) -> bool:
    return not tensor.is_contiguous() and tensor.ndim > 3 and tensor.movedim(1, -1).is_contiguous()


class Layout:
    """Where each tensor lies. It keeps the order that it has in memory, so copies are plain."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self.sizes = [tensor.numel() for tensor in tensors]
        self._turned = [index for index, tensor in enumerate(tensors) if is_channels_last(tensor)]
        self._shapes = [tensor.shape for tensor in self.as_stored(tensors)]
        self._runs = [(len(list(run)), size) for size, run in groupby(self.sizes)]

    def as_stored(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Views with their axes in the buffer's order."""
        views = list(tensors)
        for index in self._turned:
            views[index] = views[index].movedim(1, -1)
        return views

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """A new buffer."""
        return torch.cat([t if t.ndim == 1 else t.reshape(-1) for t in self.as_stored(tensors)])

    def unpack(self, flat: Tensor) -> list[Tensor]:
        """Views in the tensors' own shapes."""
        parts = zip(flat.split_with_sizes(self.sizes), self._shapes, strict=True)
        views = [part.view(shape) for part, shape in parts]
        for index in self._turned:
            views[index] = views[index].movedim(-1, 1)
        return views

    def align(self, values: Tensor, *flats: Tensor) -> list[tuple[Tensor, ...]]:
        """Parts of the values and the buffers that broadcast together, as few as may be.

        The last axis of `values` has an entry for each tensor, or one for all.
        """
        if values.shape[-1] == 1:
            return [(values, *flats)]
        counts, lengths = [n for n, _ in self._runs], [n * size for n, size in self._runs]
        rows = [
            [
                part.view(run)
                for part, run in zip(flat.split_with_sizes(lengths), self._runs, strict=True)
            ]
            for flat in flats
        ]
        return list(zip(values.unsqueeze(-1).split_with_sizes(counts, -2), *rows, strict=True))
