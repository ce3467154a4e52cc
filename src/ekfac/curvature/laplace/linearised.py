"""The predictive variances of a linearised net, on one batch (Immer et al. 2021).

With J the Jacobian of an output in the weights and Σ the posterior's covariance, the output's
variance is J Σ Jᵀ. Σ is diagonal in the Kronecker eigenbasis, so that is a weighted sum of the
squared, rotated gradient. Each output of an example takes one backward pass.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.likelihood import values_of
from ekfac.curvature.parts import LayerCurvature
from ekfac.curvature.passes.by_example import ByExample
from ekfac.curvature.passes.forward import Forward
from ekfac.layers.block import Block
from ekfac.linalg.precision import exact_matmuls, full_precision, working_dtype
from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import rotate

MAX_JOINT_OUTPUTS = 2**14  # The covariance of this many outputs takes 1 GB in float32.
_JACOBIAN_ELEMENTS = 2**24  # This many elements of the Jacobian are held at a time.


class Linearised:
    """One batch's linearisation. It can be asked only once, since that frees the graph.

    Args:
        covariances: Each block's eigenvalues of Σ.

    Attributes:
        values: The net's logits or means.
    """

    @torch.enable_grad()
    def __init__(
        self,
        forward: Forward,
        likelihood: str,
        parts: dict[Block, LayerCurvature],
        covariances: dict[Block, Tensor],
    ) -> None:
        self._forward, self._parts, self._covariances = forward, parts, covariances
        self.values = values_of(likelihood, forward.output, is_single=forward.examples == 1)
        self._likelihood, self._dtype = likelihood, working_dtype(self.values.dtype)

    @cached_property
    def class_axis(self) -> int | None:
        """The class axis counted from the end, or None. Only probabilities need to know it."""
        if self._likelihood != "categorical":
            return None
        forward, values = self._forward, self.values
        axis = forward.meaning.axis_of(values, forward.output, None, forward.last_layer(values))
        return axis - values.ndim

    @torch.enable_grad()
    def variances(self, most: int | None = None) -> Tensor:
        """Returns the variance of each value. See `_along` for `most`."""
        return self._along(self.values[..., None], None, most)

    @torch.enable_grad()
    def logit_variances(self, most: int | None = None) -> Tensor:
        """Returns, for each target, the variance of its centred logits along their own direction.

        That measures how uncertain the prediction's confidence is, in one backward pass for all
        classes.
        """
        if self.class_axis is None:
            return self.variances(most)
        logits = self.values.movedim(self.class_axis, -1)
        with self._arithmetic():
            directions = centred_directions(logits)
        return self._along(logits, directions, most)

    @torch.enable_grad()
    def covariance(self) -> Tensor:
        """Returns the covariance of all the values with each other."""
        shape, size = self.values.shape, self.values.numel()
        if size > MAX_JOINT_OUTPUTS:
            raise ValueError(
                f"the covariance of {size:,} outputs is too large to hold, and the most is "
                f"{MAX_JOINT_OUTPUTS:,}: pass fewer inputs, or use moments() for the variances"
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
        return exact_matmuls() if self._forward.side_pass.keeps_graph else full_precision()

    def _along(self, vectors: Tensor, directions: Tensor | None, most: int | None) -> Tensor:
        """Returns the variance of each vector along its direction, or with None of its only entry.

        Args:
            most: If given, only that many of each example's variances are computed. The rest are
                NaN.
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
        """Yields every example's gradient for each column of (example, column, entry)."""
        if not self._forward.destinations:
            return
        ones = torch.ones_like(vectors[:, 0])
        seeds = ((vectors[:, k], ones if directions is None else directions[:, k]) for k in columns)
        for recording in self._forward.recordings(seeds):
            yield {
                b: ByExample(rows, self._parts[b].spectrum) for b, rows in recording.rows.items()
            }

    def _add_products(self, columns: list[ByExample], block: Block, total: Tensor) -> None:
        """Adds one block's term to the covariance, whose outputs are ordered column by column."""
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


def head_variances(
    x: Any, part: LayerCurvature, covariance: Tensor, directions: Tensor | None
) -> Tensor:
    """Returns a linear head's term of the variances, from its input `x` of shape (..., input).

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
    """Returns unit vectors along the logits, (..., class), after subtracting their mean."""
    wide = logits.to(working_dtype(logits.dtype))
    return F.normalize(wide - wide.mean(-1, keepdim=True), dim=-1)


def _spread_out(count: int, most: int) -> Sequence[int]:
    """Returns up to `most` evenly spaced indices below `count`."""
    return (
        range(count) if count <= most else [(2 * k + 1) * count // (2 * most) for k in range(most)]
    )
