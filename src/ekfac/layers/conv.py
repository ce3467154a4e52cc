"""Convolutions of one to three axes, plain and transposed (Grosse and Martens 2016).

A convolution is a linear layer on patches. Each output pixel is a row, whose input is the patch
under the kernel there. A *tap* is one position within the kernel. Building all patches copies the
image once for each tap, so the code works in bands, and avoids building them where it can.

Images here are (example, group, channel, *space), and are already padded.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from ekfac._torch import conv_forward
from ekfac.layers.base import Description, LinearMap, moments
from ekfac.linalg.products import chunk_elements, gram, matmul


@dataclass(frozen=True)
class Window:
    """A kernel's size, stride and dilation, with one entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    def bands(self, image: Tensor, copies: int) -> Iterator[tuple[Tensor, range]]:
        """Splits an image along its first spatial axis, so that `copies` of a band fit a chunk.

        It yields each band with the range of output lines that it produces.
        """
        stride, span = self.stride[0], self.dilation[0] * (self.kernel[0] - 1) + 1
        lines = (image.shape[3] - span) // stride + 1
        size = image.numel() * copies / math.prod(self.stride)
        # The limit is two chunks, so that padding alone does not split a chunk of small images.
        step = math.ceil(lines / math.ceil(size / (2 * chunk_elements(image.device))))
        for start in range(0, lines, step):
            count = min(step, lines - start)
            band = image.narrow(3, start * stride, (count - 1) * stride + span)
            yield band, range(start, start + count)

    def slide(self, image: Tensor, first_axis: int = 0) -> Tensor:
        """Returns a view (example, group, channel, *positions, *taps), from `first_axis` on."""
        for axis in range(first_axis, len(self.kernel)):
            dilation = self.dilation[axis]
            span = dilation * (self.kernel[axis] - 1) + 1
            image = image.unfold(3 + axis, span, self.stride[axis])[..., ::dilation]
        return image

    def patches(self, image: Tensor) -> Tensor:
        """Returns the patches as (group, example, position, channel × tap)."""
        axes = len(self.kernel)
        positions, taps = range(3, 3 + axes), range(3 + axes, 3 + 2 * axes)
        # With positions last, the copy moves whole lines of pixels.
        columns = self.slide(image).permute(1, 0, 2, *taps, *positions)
        return columns.flatten(3 + axes).flatten(2, 2 + axes).mT

    def moments(self, image: Tensor, with_sum: bool) -> tuple[Tensor, Tensor | None]:
        """Returns the patches' Gram matrix and their sum, without building the patches.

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
        """Returns (group, line, example × position in the line, tap in the line × channel)."""
        axes = len(self.kernel)
        # With channels last, the copy moves a whole strip at a time.
        image = image.movedim(2, -1).contiguous().movedim(-1, 2)
        positions, taps = range(4, 3 + axes), range(3 + axes, 2 + 2 * axes)
        strips = self.slide(image, first_axis=1).permute(1, 3, 0, *positions, *taps, 2)
        return strips.contiguous().flatten(2 + axes).flatten(2, 1 + axes)


def _shared_runs(starts: list[int], count: int, stride: int) -> list[tuple[int, int, list[int]]]:
    """Splits overlapping ranges of `count` strided lines into runs that do not overlap.

    Each run is (first line, number of lines, indices of the ranges that contain it).
    """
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


# With fewer input channels or output pixels than these, building the patches is as quick as a
# grouped convolution.
_MIN_CHANNELS, _MIN_PIXELS = 16, 128


class Conv(LinearMap):
    """A convolution, whose rows are the patches under the kernel at each output pixel."""

    def describe(self) -> Description:
        kernel, groups = tuple(map(int, self.module.kernel_size)), int(self.module.groups)
        return Description(kernel=kernel, groups=groups, sua=self.placement.sua)

    @property
    def _window(self) -> Window:
        return Window(self.description.kernel, self.module.stride, self.module.dilation)

    def example_axis(self, x: Tensor) -> int | None:
        return 0 if x.ndim == len(self.description.kernel) + 2 else None

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return self._rows_of(self._image(x, gy))

    def _rows_of(self, image: Tensor) -> Tensor:
        """Returns an image's patches. Under SUA each tap has its own rows, on a new first axis."""
        patches = self._window.patches(image)
        if self.description.sua:
            return patches.unflatten(-1, (image.shape[2], -1)).movedim(-1, 0)
        return patches

    def row_pairs(self, x: Tensor, gy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        for band, lines in self._window.bands(self._image(x, gy), self._window.taps):
            yield self._rows_of(band), self.output_rows(self._output_lines(gy, lines))

    def example_gradients(self, x: Tensor, gy: Tensor) -> Tensor:
        if not self._grouping_is_quicker(x, gy):
            return super().example_gradients(x, gy)
        # If each example is a group of one wide image, its gradient is a part of that weight's.
        module, examples, groups = self.module, len(x), self.description.groups
        gradients: Tensor = conv2d_weight(
            self._image(x, gy).flatten(0, 2)[None],
            (examples * gy.shape[1], x.shape[1] // groups, *self.description.kernel),
            gy.flatten(0, 1)[None],
            stride=module.stride,
            dilation=module.dilation,
            groups=examples * groups,
        )
        return gradients.reshape(examples, groups, gy.shape[1] // groups, -1).transpose(0, 1)

    def _grouping_is_quicker(self, x: Tensor, gy: Tensor) -> bool:
        """Tells whether oneDNN's kernel, which builds no patches, suits this call.

        It is up to twice as fast where the patches are much larger than the gradients.
        """
        description = self.description
        return (
            x.is_cpu
            and x.dtype == torch.float32
            and x.ndim == 4
            and not (description.transposed or description.sua)
            and self._window.taps > 1
            and x.shape[1] >= _MIN_CHANNELS
            and gy.shape[2:].numel() >= max(_MIN_PIXELS, 2 * gy.shape[1] // description.groups)
        )

    def _output_lines(self, gy: Tensor, lines: range) -> Tensor:
        return gy.narrow(2, lines.start, len(lines))

    def output_rows(self, gy: Tensor) -> Tensor:
        return gy.flatten(2).unflatten(1, (self.description.groups, -1)).permute(1, 0, 3, 2)

    def input_count(self, x: Tensor, rows: int) -> int:
        return x.numel() // x.shape[1] if self.description.sua else rows

    def input_moments(
        self, x: Tensor, gy: Tensor, diagonal: bool, with_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        if self.description.sua:
            total = self.output_rows(x).sum((1, 2)) if with_sum else None
            return self.output_gram(x, diagonal), total
        window = self._window
        # A dense factor is made from strips of the patches, one line of the kernel high.
        copies = window.taps if diagonal else window.taps // window.kernel[0]
        parts = (
            moments(window.patches(band), True, with_sum)
            if diagonal
            else window.moments(band, with_sum)
            for band, _ in window.bands(self._image(x, gy), copies)
        )
        found, summed = next(parts)
        for part, more in parts:
            found += part
            summed = None if summed is None or more is None else summed + more
        return found, summed

    def output_gram(self, gy: Tensor, diagonal: bool) -> Tensor:
        rows = self.output_rows(gy)
        # One product for each example spares the copy that puts the channels last.
        if gy.is_contiguous() and rows.shape[2] >= 2 * rows.shape[3]:
            return gram(rows.transpose(0, 1), diagonal).sum(0)
        return gram(rows.flatten(1, 2), diagonal)

    def plain_output(self, x: Tensor, output: Tensor) -> Tensor:
        return conv_forward(self.placement.plain_type)(self.module, x, self.weight, self.bias)

    def _image(self, x: Tensor, gy: Tensor) -> Tensor:
        """Returns the padded image for the kernel, (example, group, channel, *space)."""
        module = self.module
        padding: list[int] = []
        for axis, size in enumerate(self.description.kernel):
            if isinstance(module.padding, str):
                total = module.dilation[axis] * (size - 1) if module.padding == "same" else 0
            else:
                total = 2 * module.padding[axis]
            padding = [total // 2, total - total // 2, *padding]
        if any(padding):
            mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
            x = F.pad(x, padding, mode)
        return x.unflatten(1, (self.description.groups, -1))


class TransposedConv(Conv):
    """A transposed convolution, treated as a plain one.

    It equals a plain convolution, with a mirrored kernel, of the input spread out by the stride.
    Mirroring the image and the output instead keeps the taps in the weight's own order.
    """

    def describe(self) -> Description:
        return replace(super().describe(), transposed=True)

    @property
    def _window(self) -> Window:
        return Window(
            self.description.kernel, (1,) * len(self.description.kernel), self.module.dilation
        )

    def _rows_of(self, image: Tensor) -> Tensor:
        return super()._rows_of(image).flip(-2)

    def _output_lines(self, gy: Tensor, lines: range) -> Tensor:
        return gy.narrow(2, gy.shape[2] - lines.stop, len(lines))

    def plain_output(self, x: Tensor, output: Tensor) -> Tensor:
        size = output.shape[-len(self.description.kernel) :]
        return self.placement.plain_type.forward(self.module, x, size)

    def _image(self, x: Tensor, gy: Tensor) -> Tensor:
        module = self.module
        steps = zip(x.shape[2:], module.stride, strict=True)
        spread = x.new_zeros(*x.shape[:2], *[(size - 1) * stride + 1 for size, stride in steps])
        spread[(slice(None), slice(None), *[slice(None, None, step) for step in module.stride])] = x
        padding: list[int] = []
        for axis, size in enumerate(self.description.kernel):
            span = module.dilation[axis] * (size - 1)
            before = span - module.padding[axis]
            after = gy.shape[2 + axis] + span - before - spread.shape[2 + axis]
            padding = [before, after, *padding]
        # Padding comes before cropping, since the crop on one side may be wider than the image.
        image = F.pad(spread, [max(amount, 0) for amount in padding])
        image = F.pad(image, [min(amount, 0) for amount in padding])
        return torch.flip(image, list(range(2, x.ndim))).unflatten(1, (self.description.groups, -1))
