"""How a weight and its bias are laid out as one matrix."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ekfac.saved import Droppable, count, flag, listed, optional, read

# These keys are the saved format, so they must stay even if the class changes.
_SCHEMA = {
    **dict.fromkeys(("groups", "outputs", "channels"), count),
    "kernel": Droppable(listed(count), tuple),
    **dict.fromkeys(("bias", "transposed", "sua", "elementwise"), flag),
    **dict.fromkeys(("diagonal_input", "diagonal_output"), flag),
    **dict.fromkeys(("weight_start", "bias_start"), optional(count)),
}


@dataclass(frozen=True)
class Shape:
    """The sizes of one linear map, and the conversion between its parameters and its matrix.

    The matrix is [weight | bias], with shape (group, output, input). Under SUA, the spatially
    uncorrelated approximation, each tap of a kernel has its own matrix, on a new first axis.

    Attributes:
        outputs, channels: The numbers of output and input features in each group.
        transposed, elementwise, weight_start, bias_start: See `Description`.
        diagonal_input, diagonal_output: Whether only the diagonal of that factor is kept.
    """

    groups: int
    outputs: int
    channels: int
    kernel: tuple[int, ...]
    bias: bool
    transposed: bool
    sua: bool
    elementwise: bool
    diagonal_input: bool
    diagonal_output: bool
    weight_start: int | None
    bias_start: int | None

    def save(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in _SCHEMA}

    @classmethod
    def load(cls, where: str, saved: Any) -> "Shape":
        saved = read(saved, _SCHEMA, where)
        saved["kernel"] = tuple(saved["kernel"])
        return cls(**{key: saved[key] for key in _SCHEMA})

    @cached_property
    def taps(self) -> int:
        """The number of positions in the kernel, which is 1 for a linear layer."""
        return math.prod(self.kernel)

    @cached_property
    def inputs(self) -> int:
        """The number of columns of the matrix, including one for a bias."""
        return self.channels * (1 if self.sua else self.taps) + self.bias

    @cached_property
    def matrix(self) -> tuple[int, ...]:
        """The shape of a gradient: (group, output, input), after a tap axis under SUA."""
        return (*([self.taps] if self.sua else []), self.groups, self.outputs, self.inputs)

    @cached_property
    def input_factor(self) -> tuple[int, ...]:
        return (self.groups, *[self.inputs] * (1 if self.diagonal_input else 2))

    @cached_property
    def output_factor(self) -> tuple[int, ...]:
        return (self.groups, *[self.outputs] * (1 if self.diagonal_output else 2))

    @cached_property
    def unpacked(self) -> "Shape":
        """The shape that this map would have if it had its parameters to itself."""
        return replace(self, weight_start=None, bias_start=None)

    def read(
        self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, symmetric: bool = False
    ) -> Tensor:
        """Returns the matrix [weight | bias], which may be a view. A missing bias reads as zero.

        Under SUA the bias is repeated on every tap, or with `symmetric` it is put on the centre
        only.
        """
        weight = self.part(weight, self.weight_start).to(dtype)
        if self.transposed:
            weight = weight.reshape(self.groups, self.channels, self.outputs, -1).transpose(1, 2)
        weight = weight.reshape(self.groups, self.outputs, self.channels, self.taps)
        matrix = weight.movedim(-1, 0) if self.sua else weight.flatten(2)
        if not self.bias:
            return matrix
        column = matrix.new_zeros(*matrix.shape[:-1], 1)
        if bias is not None:
            target = column[self._centre] if self.sua and symmetric else column
            target.copy_(self.part(bias, self.bias_start).reshape(self.groups, -1, 1))
        return torch.cat([matrix, column], -1)

    def unread(self, matrix: Tensor) -> tuple[Tensor, Tensor | None]:
        """Splits a matrix into weight and bias, with the right order of elements but any shape."""
        column = None
        if self.bias:
            matrix, column = matrix[..., :-1], matrix[..., -1]
            column = column[self._centre] if self.sua else column
        if self.sua:
            matrix = matrix.movedim(0, -1)
        if self.transposed:
            matrix = matrix.reshape(self.groups, self.outputs, self.channels, -1).transpose(1, 2)
        return matrix, column

    def write(self, matrix: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """Copies a matrix into `weight` and `bias`, which keep their dtype and strides."""
        targets = (weight, self.weight_start), (bias, self.bias_start)
        for source, (target, start) in zip(self.unread(matrix), targets, strict=True):
            if source is not None and target is not None:
                target = self.part(target, start)
                target.copy_(source.reshape(target.shape))

    def inner(self, first: Tensor, second: Tensor) -> Tensor:
        """Returns the inner product of two matrices, in which SUA's repeated bias counts once."""
        product = first * second
        if self.sua and self.bias:
            return product[..., :-1].sum() + product[self._centre, ..., -1].sum()
        return product.sum()

    @cached_property
    def _centre(self) -> int:
        """The flat index of the kernel's central tap."""
        index = 0
        for size in self.kernel:
            index = index * size + size // 2
        return index

    def rows(self, start: int | None) -> slice | None:
        """Returns this map's rows of a parameter that packs several maps, or else None."""
        return None if start is None else slice(start, start + self.outputs)

    def part(self, tensor: Tensor, start: int | None) -> Tensor:
        """Returns this map's rows of a parameter."""
        return tensor if start is None else tensor[self.rows(start)]
