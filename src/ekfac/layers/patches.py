"""The patches under a convolution's kernel, and their Gram matrix.

Images are (example, group, channel, *space), and already padded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from torch import Tensor

from ekfac.linalg.products import chunk_elements, matmul


@dataclass(frozen=True)
class Window:
    """A kernel's extent and movement, with one entry for each axis of space."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def bands(self, image: Tensor, copies: int) -> Iterator[tuple[Tensor, range]]:
        """Cuts a large image across its first axis of space, if it is to be copied many times.

        Each band comes with the lines of the output that it gives.
        """
        stride, span = self.stride[0], self.dilation[0] * (self.kernel[0] - 1) + 1
        lines = (image.shape[3] - span) // stride + 1
        size = image.numel() * copies / math.prod(self.stride)
        # Twice a chunk, so that the padding alone does not cut up a chunk of small images.
        step = math.ceil(lines / math.ceil(size / (2 * chunk_elements(image.device))))
        for start in range(0, lines, step):
            count = min(step, lines - start)
            band = image.narrow(3, start * stride, (count - 1) * stride + span)
            yield band, range(start, start + count)

    def slide(self, image: Tensor, first_axis: int = 0) -> Tensor:
        """A view (example, group, channel, *positions, *taps), from `first_axis` of space on."""
        for axis in range(first_axis, len(self.kernel)):
            dilation = self.dilation[axis]
            span = dilation * (self.kernel[axis] - 1) + 1
            image = image.unfold(3 + axis, span, self.stride[axis])[..., ::dilation]
        return image

    def patches(self, image: Tensor) -> Tensor:
        """(group, example, position, channel * tap)."""
        axes = len(self.kernel)
        positions, taps = range(3, 3 + axes), range(3 + axes, 3 + 2 * axes)
        # With positions last, the copy moves whole lines of pixels.
        columns = self.slide(image).permute(1, 0, 2, *taps, *positions)
        return columns.flatten(3 + axes).flatten(2, 2 + axes).mT

    def moments(self, image: Tensor, with_sum: bool) -> tuple[Tensor, Tensor | None]:
        """The patches' Gram matrix and their sum, without building the patches.

        A patch is a stack of strips, one from each line of the image under the kernel. Two
        strips that lie the same distance apart meet in several blocks of the Gram matrix, so
        their product is made once. For a 3x3 kernel that is a third of the work.
        """
        strips = self._strips(image)
        groups, channels, height = image.shape[1], image.shape[2], self.kernel[0]
        stride, dilation, width = self.stride[0], self.dilation[0], strips.shape[-1]
        reach = (image.shape[3] - dilation * (height - 1) - 1) // stride + 1

        def lines(start: int, count: int) -> Tensor:
            return strips[:, start::stride][:, :count].flatten(1, 2)

        blocks = image.new_zeros(groups, height, width, height, width)
        for gap in range(height):
            starts = [tap * dilation for tap in range(height - gap)]
            for start, count, taps in _shared_runs(starts, reach, stride):
                product = matmul(lines(start, count).mT, lines(start + gap * dilation, count))
                for tap in taps:
                    blocks[:, tap, :, tap + gap] += product
                    if gap:
                        blocks[:, tap + gap, :, tap] += product.mT
        # Strips are (tap, channel), and the weight is (channel, tap).
        order = (groups, math.prod(self.kernel), channels)
        gram = blocks.view(*order, *order[1:]).permute(0, 2, 1, 4, 3).flatten(3).flatten(1, 2)
        if not with_sum:
            return gram, None
        total = self.patches(image.sum(0, keepdim=True)).sum((1, 2))
        return gram, total

    def _strips(self, image: Tensor) -> Tensor:
        """(group, line, example * position in the line, tap in the line * channel)."""
        axes = len(self.kernel)
        # With channels last, the copy moves a whole strip at a time.
        image = image.movedim(2, -1).contiguous().movedim(-1, 2)
        positions, taps = range(4, 3 + axes), range(3 + axes, 2 + 2 * axes)
        strips = self.slide(image, first_axis=1).permute(1, 3, 0, *positions, *taps, 2)
        return strips.contiguous().flatten(2 + axes).flatten(2, 1 + axes)


def _shared_runs(starts: list[int], count: int, stride: int) -> list[tuple[int, int, list[int]]]:
    """Cuts ranges of `count` lines into runs: (first line, lines, the ranges that hold it)."""
    runs = []
    for phase in sorted({start % stride for start in starts}):
        ranges = {
            index: (start, start + count * stride)
            for index, start in enumerate(starts)
            if start % stride == phase
        }
        for first, last in pairwise(sorted({cut for span in ranges.values() for cut in span})):
            holders = [index for index, (low, high) in ranges.items() if low <= first < high]
            if holders:
                runs.append((first, (last - first) // stride, holders))
    return runs
