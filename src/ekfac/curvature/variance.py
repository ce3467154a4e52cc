"""The variance of a linearised net's outputs."""

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.capture.side_pass import Destination
from ekfac.curvature.by_example import ByExample
from ekfac.curvature.forward import Forward
from ekfac.curvature.parts import Part
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.linalg.products import matmul
from ekfac.statistics.example_gradients import rotate


def variances(
    forward: Forward, output: Tensor, parts: dict[Block, Part], covariances: dict[Block, Tensor]
) -> Tensor:
    """Jᵀ C J for each entry of `output`, where C has `covariances` in the parts' bases.

    It takes a backward pass for each of an example's outputs, and holds one at a time.
    """
    total = torch.zeros_like(output, dtype=working_dtype(output.dtype))
    if not output.numel():
        return total
    if (head := forward.head(output)) is not None:
        forward.destinations = [other for other in forward.destinations if other is not head]
        block = head.call.block
        with full_precision():
            total += _of_head(head, parts[block], covariances[block]).view_as(total)
    if not forward.destinations:
        return total
    axis, examples = forward.example_axis(output), forward.examples
    found = total.new_zeros(examples, total.numel() // examples)
    units = ((output, unit) for unit in forward.exact(Prediction("gaussian", output)))
    memos: dict[Block, dict[str, Tensor]] = {block: {} for block in parts}
    for column, recording in enumerate(forward.recordings(units)):
        with full_precision():
            for block, rows in recording.rows.items():
                squares = ByExample(rows, parts[block].spectrum).squares(
                    covariances[block], memos[block]
                )
                found[:, column] += squares.to(found)
    return total + found.view_as(total.movedim(axis, 0)).movedim(0, axis)


def _of_head(head: Destination, part: Part, covariance: Tensor) -> Tensor:
    """Each output's gradient there is a unit vector, so all come from two products."""
    assert head.call.x is not None
    rows = head.call.x.to(covariance.dtype).reshape(1, 1, -1, part.shape.channels)
    rows = torch.nn.functional.pad(rows, (0, int(part.shape.bias)), value=1)
    along = matmul(rotate(rows, part.spectrum.input_basis)[0].square(), covariance.mT)
    basis = part.spectrum.output_basis
    return (along if basis is None else matmul(along, basis.square().mT)).contiguous()
