"""The moments of a linearised net's outputs, on one batch."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.likelihood import values_of
from ekfac.curvature.by_example import ByExample
from ekfac.curvature.forward import Forward
from ekfac.curvature.parts import Part
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, true_products, working_dtype
from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import rotate

MOST_JOINT_OUTPUTS = 2**14  # whose covariance takes 1 GB in float32
_JACOBIAN_ELEMENTS = 2**24  # that are held at a time


class Linearised:
    """It answers one question, since the graph goes with the last backward pass.

    Args:
        covariances: Of the weights: each block's eigenvalues, in its part's basis.

    Attributes:
        values: The net's logits or means.
    """

    @torch.enable_grad()
    def __init__(
        self,
        forward: Forward,
        likelihood: str,
        parts: dict[Block, Part],
        covariances: dict[Block, Tensor],
    ) -> None:
        self._forward, self._parts, self._covariances = forward, parts, covariances
        self.values = values_of(likelihood, forward.output, is_lone=forward.examples == 1)
        self._likelihood, self._dtype = likelihood, working_dtype(self.values.dtype)

    @cached_property
    def class_axis(self) -> int | None:
        """Counted from the end, or None. Moments need no classes, as of one answer's reward."""
        if self._likelihood != "categorical":
            return None
        forward, values = self._forward, self.values
        axis = forward.meaning.axis_of(values, forward.output, None, forward.last_layer(values))
        return axis - values.ndim

    @torch.enable_grad()
    def variances(self, most: int | None = None) -> Tensor:
        """Of each value, at one backward pass for each of an example's. See `_along` for `most`."""
        return self._along(self.values[..., None], None, most)

    @torch.enable_grad()
    def spreads(self, most: int | None = None) -> Tensor:
        """For each target, the variance of its centred logits along their own direction."""
        if self.class_axis is None:
            return self.variances(most)
        logits = self.values.movedim(self.class_axis, -1)
        with self._arithmetic():
            directions = centred_directions(logits)
        return self._along(logits, directions, most)

    @torch.enable_grad()
    def covariance(self) -> Tensor:
        """Of all the values with each other."""
        shape, size = self.values.shape, self.values.numel()
        if size > MOST_JOINT_OUTPUTS:
            raise ValueError(
                f"the covariance of {size:,} outputs is too large to hold, and the most is "
                f"{MOST_JOINT_OUTPUTS:,}: pass fewer inputs, or use moments() for the variances"
            )
        total = self.values.new_zeros(size, size, dtype=self._dtype)
        if not (size and self._forward.destinations):
            return total.view(*shape, *shape)
        axis, examples = self._forward.example_axis(self.values), self._forward.examples
        grouped = self.values.movedim(axis, 0).reshape(examples, -1, 1)
        columns = list(self._jacobians(grouped, None, range(grouped.shape[1])))
        with self._arithmetic():
            for block in columns[0]:
                self._add_products([column[block] for column in columns], block, total)
        places = torch.arange(size, device=total.device).view(shape).movedim(axis, 0)
        order = places.reshape(examples, -1).T.flatten().argsort()
        return total[order[:, None], order].view(*shape, *shape)

    def _arithmetic(self) -> AbstractContextManager[object]:
        return true_products() if self._forward.side_pass.keeps_graph else full_precision()

    def _along(self, vectors: Tensor, directions: Tensor | None, most: int | None) -> Tensor:
        """The variance of each vector along its direction, or with None of its only entry.

        With `most`, only that many of each example's are found, and the others are NaN.
        """
        forward, total = self._forward, vectors.new_zeros(vectors.shape[:-1], dtype=self._dtype)
        if not total.numel():
            return total
        head = forward.head(self.values) if directions is None or self.class_axis == -1 else None
        if head is not None and (directions is None or head.sizes[-1] == directions.shape[-1]):
            forward.destinations = [other for other in forward.destinations if other is not head]
            with self._arithmetic():
                part, covariance = self._parts[head.call.block], self._covariances[head.call.block]
                total = head_variances(head.call.x, part, covariance, directions).view_as(total)
        axis, examples = forward.example_axis(vectors), max(forward.examples, 1)

        def grouped(tensor: Tensor) -> Tensor:
            return tensor.movedim(axis, 0).reshape(examples, -1, tensor.shape[-1])

        count = total.numel() // examples
        chosen = range(count) if most is None else _spread_out(count, most)
        found = total.new_full((examples, count), torch.nan)
        found[:, chosen] = 0
        memos: dict[Block, dict[str, Tensor]] = {block: {} for block in self._parts}
        slopes = None if directions is None else grouped(directions)
        for column, blocks in zip(
            chosen, self._jacobians(grouped(vectors), slopes, chosen), strict=False
        ):
            with self._arithmetic():
                for block, rows in blocks.items():
                    found[:, column] += rows.squares(self._covariances[block], memos[block]).to(
                        found
                    )
        return total + found.view_as(total.movedim(axis, 0)).movedim(0, axis)

    def _jacobians(
        self, vectors: Tensor, directions: Tensor | None, columns: Sequence[int]
    ) -> Iterator[dict[Block, ByExample]]:
        """For each column of (example, column, entry), every example's gradient."""
        if not self._forward.destinations:
            return
        ones = torch.ones_like(vectors[:, 0])
        seeds = ((vectors[:, k], ones if directions is None else directions[:, k]) for k in columns)
        for recording in self._forward.recordings(seeds):
            yield {
                b: ByExample(rows, self._parts[b].spectrum) for b, rows in recording.rows.items()
            }

    def _add_products(self, columns: list[ByExample], block: Block, total: Tensor) -> None:
        """A block's share of the covariance, with its outputs column by column."""
        roots, examples = self._covariances[block].sqrt(), self._forward.examples
        step = max(_JACOBIAN_ELEMENTS // roots.numel(), 1)
        spans = [slice(at, min(at + step, len(total))) for at in range(0, len(total), step)]

        def whitened(span: slice) -> Tensor:
            rows = roots.new_zeros(span.stop - span.start, *self._parts[block].shape.matrix)
            for index in range(span.start // examples, (span.stop - 1) // examples + 1):
                first = index * examples
                start, stop = max(span.start, first), min(span.stop, first + examples)
                into = rows[start - span.start : stop - span.start]
                columns[index].write_gradients(slice(start - first, stop - first), into)
            return (rows * roots).flatten(1).to(total)

        for count, span in enumerate(spans):
            rows = whitened(span)
            total[span, span] += rows @ rows.T
            for other in islice(spans, count):
                total[span, other] += (product := rows @ whitened(other).T)
                total[other, span] += product.T


def head_variances(x: Any, part: Part, covariance: Tensor, directions: Tensor | None) -> Tensor:
    """Returns a linear head's share of the variances, from its input `x` of shape (..., input).

    The gradient at the head's output is the direction itself, so no backward pass is needed.
    """
    rows = x.to(covariance.dtype).reshape(1, 1, -1, part.shape.channels)
    rows = F.pad(rows, (0, int(part.shape.bias)), value=1)
    along = matmul(rotate(rows, part.spectrum.input_basis)[0].square(), covariance.mT)
    basis = part.spectrum.output_basis
    if directions is not None:
        return (rotate(directions.reshape(1, *along.shape), basis)[0].square() * along).sum(-1)
    return (along if basis is None else matmul(along, basis.square().mT)).contiguous()


def centred_directions(logits: Tensor) -> Tensor:
    """Returns unit vectors along the logits of (..., class), less their mean."""
    wide = logits.to(working_dtype(logits.dtype))
    return F.normalize(wide - wide.mean(-1, keepdim=True), dim=-1)


def _spread_out(count: int, most: int) -> Sequence[int]:
    return (
        range(count) if count <= most else [(2 * k + 1) * count // (2 * most) for k in range(most)]
    )
