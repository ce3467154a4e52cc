"""Matrices of one shape that lie side by side in a flat buffer, with the roots of their factors."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.linalg.batching import joined
from ekfac.linalg.eigen import Eigen
from ekfac.linalg.newton_schulz import probes_for
from ekfac.linalg.powers import Power
from ekfac.linalg.products import fastest_dtype
from ekfac.optim.autokfac.factors import Factors

# Newton-Schulz costs as much as a forward and backward pass of 1 to 3 rows for each unit of the
# shorter side. With few rows, most of the small singular values are noise in any case.
_LEAST_ROWS_A_UNIT, _ALWAYS_WHOLE = 4, 128
_INPUT_POWER = 1 / 4  # taken twice, it whitens the inputs


def has_few_rows(shape: Shape, rows: float | None) -> bool:
    """With 0 rows they are not known."""
    short = min(shape.outputs, shape.inputs)
    return short > _ALWAYS_WHOLE and 0 < (rows or 0) < _LEAST_ROWS_A_UNIT * short


class Form(NamedTuple):
    """What the blocks of a stack have in common."""

    shape: Shape
    channels_last: int  # the length of the axis that is last in memory, if it was moved there
    few_rows: bool


class Stack:
    """Its part of a buffer reads as (matrix, row, column). Each group of a block is a matrix.

    Attributes:
        left, right: The roots of the rows' factor and of the columns'.
        dtype: That of the largest products.
    """

    left: Power
    right: Power

    def __init__(self, blocks: list[Block], form: Form, matmul_dtype: torch.dtype | None) -> None:
        shape, like = form.shape, blocks[0].like
        self.blocks, self.few_rows, self._groups = blocks, form.few_rows, shape.groups
        self.count = count = shape.groups * len(blocks)
        # The update treats both sides alike, so a transposed matrix may stay as it is stored.
        is_swapped = shape.transposed and shape.taps == 1
        self._sides = ("input", "output") if is_swapped else ("output", "input")
        sizes = (shape.inputs, shape.outputs) if is_swapped else (shape.outputs, shape.inputs)
        self.sizes, self.is_tall = (count, *sizes), sizes[0] > sizes[1]
        self._stored: tuple[int, ...] = self.sizes
        self._order: tuple[int, ...] = ()  # the stored axes as (matrix, output, channel, tap)
        if shape.transposed and not is_swapped:
            inner = (
                (shape.taps, shape.outputs) if form.channels_last else (shape.outputs, shape.taps)
            )
            self._stored = (count, shape.channels, *inner)
            self._order = (0, 3, 1, 2) if form.channels_last else (0, 2, 1, 3)
        elif form.channels_last:
            self._stored = (count, sizes[0], sizes[1] // form.channels_last, form.channels_last)
            self._order = (0, 1, 3, 2)
        # float16 has too little range for a Gram matrix that is not yet normalised.
        chosen = like["dtype"] if matmul_dtype == torch.float16 else matmul_dtype
        self.dtype = chosen or fastest_dtype(torch.empty((), **like).expand(shape.matrix))
        self.probes = probes_for(*sizes, self.dtype, like["device"]) if self.few_rows else None

    def read(self, part: Tensor) -> Tensor:
        """A view, unless the kernel's taps have to be put in order."""
        stored = part.view(self._stored)
        return stored.permute(self._order).reshape(self.sizes) if self._order else stored

    def unread(self, matrices: Tensor, scale: Tensor, out: Tensor | None = None) -> Tensor:
        """Undoes `read`, and scales each matrix on its way."""
        if self._order:
            matrices = matrices.reshape([self._stored[axis] for axis in self._order])
            matrices = matrices.movedim((0, 1, 2, 3), self._order)
        scale = scale.view(-1, *[1] * (len(self._stored) - 1))
        return torch.mul(matrices, scale, out=None if out is None else out.view(self._stored))

    def write_roots(
        self, factors: Sequence[Factors], dampings: Sequence[float], output_power: float
    ) -> None:
        """In place after the first time, since a CUDA graph holds their addresses."""
        each_matrix = [[damping] for damping in dampings for _ in range(self._groups)]
        damping = torch.tensor(each_matrix, **self.blocks[0].like)
        # Newton-Schulz needs only the short side's Gram matrix, so both long roots go on at once.
        repeats = (2, 2) if self.few_rows else (2, 1) if self.is_tall else (1, 2)
        powers = {"input": _INPUT_POWER, "output": output_power}
        left, right = (
            Power.of(Eigen.joined([f.eigen(side) for f in factors]), -times * powers[side], damping)
            for side, times in zip(self._sides, repeats, strict=True)
        )
        if "left" in vars(self):
            self.left.copy_(left)
            self.right.copy_(right)
        else:
            self.left, self.right = left, right
        for side, root in zip(self._sides, (self.left, self.right), strict=True):
            # The root has the very basis, so the layers' own copies can go.
            if root.leading is not None:
                for each, basis in zip(factors, root.leading.chunk(len(factors)), strict=True):
                    each.tensors[f"{side}_basis"] = basis


class Stacks:
    """The stacks of one buffer, in its order.

    Attributes:
        lengths: For each matrix, the norm of a full step at a rate of 1.
    """

    def __init__(
        self, blocks: Sequence[tuple[Block, Form]], matmul_dtype: torch.dtype | None
    ) -> None:
        runs = groupby(blocks, key=lambda pair: pair[1])
        self.each = [Stack([block for block, _ in run], form, matmul_dtype) for form, run in runs]
        self.counts = [stack.count for stack in self.each]
        self._sizes = [math.prod(stack.sizes) for stack in self.each]
        self._has_groups = sum(self.counts) > len(blocks)
        self.lengths = torch.zeros(sum(self.counts), **blocks[0][0].like)

    def split(self, flat: Tensor) -> list[Tensor]:
        """Each stack's part, as (matrix, element)."""
        parts = zip(flat.split_with_sizes(self._sizes), self.counts, strict=True)
        return [part.view(count, -1) for part, count in parts]

    def write(self, matrices: list[Tensor], scales: Sequence[Tensor], flat: Tensor) -> None:
        """Empties `matrices`, so that each is freed once it is written."""
        if torch.compiler.is_compiling():  # which would copy all of `flat` for each part
            parts = map(Stack.unread, self.each, matrices, scales)
            flat.copy_(torch.cat([part.flatten() for part in parts]))
            return
        for stack, scale, part in zip(self.each, scales, self.split(flat), strict=True):
            stack.unread(matrices.pop(0), scale, part)

    def norms(self, parts: Sequence[Tensor]) -> Tensor:
        """Of each matrix."""
        dtype = self.lengths.dtype
        # One kernel serves a list, but a depthwise layer would bring it thousands of tensors.
        if self._has_groups or torch.compiler.is_compiling():
            return joined(
                [torch.linalg.vector_norm(p.flatten(1), dim=1, dtype=dtype) for p in parts]
            )
        matrices = [matrix for part in parts for matrix in part.unbind()]
        return torch.stack(torch._foreach_norm(matrices, 2, dtype=dtype))

    def inner(self, first: Tensor, *others: Tensor) -> Tensor:
        """Of each matrix in one buffer with its fellows in the others, as (other, matrix)."""
        if max(self.counts) == 1:  # with no temporary
            parts, *rest = (flat.split_with_sizes(self._sizes) for flat in (first, *others))
            dots = [a.dot(b) for each in rest for a, b in zip(parts, each, strict=True)]
            return torch.stack(dots).view(len(others), -1)
        if torch.compiler.is_compiling():
            products = torch.stack(others) * first
        else:  # side by side, so that one kernel adds up a stack's
            products = first.new_empty(len(others), len(first))
            for other, product in zip(others, products, strict=True):
                torch.mul(first, other, out=product)
        each = zip(products.split_with_sizes(self._sizes, 1), self.counts, strict=True)
        return torch.cat([part.unflatten(1, (count, -1)).sum(2) for part, count in each], 1)
