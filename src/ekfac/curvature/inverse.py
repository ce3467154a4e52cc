"""The damped inverse that stands between a query's gradient and a training example's."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ekfac.curvature.by_example import ByExample
from ekfac.curvature.matrix import damped
from ekfac.curvature.parts import Part
from ekfac.curvature.vectors import PerLayer, per_layer
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

_DAMPING = 0.02  # of the trace that one example adds to a layer's block
_LEAST, _MOST = 0.1, 10  # as multiples of the layer's mean eigenvalue


class Inverse:
    """(F + eps I)⁻¹.

    Attributes:
        parts: In the order of the curvature's `layers`.
        eps: By the blocks' names.
        values: Each block's eigenvalues.
        like: A tensor with the scores' dtype and device.
    """

    def __init__(
        self, parts: dict[Block, Part], eps: PerLayer | None, examples: int | None = None
    ) -> None:
        self.parts = parts
        named = {block.name: part for block, part in parts.items()}
        if eps is None:
            eps = {name: _damping(part.spectrum.values, examples) for name, part in named.items()}
        self.eps, values = per_layer("eps", eps, named), damped(named, eps)
        self.values = {block: values.pop(block.name).detach().reciprocal_() for block in parts}
        self.like = next(reversed(self.values.values()))

    def rotated(self, rows: Mapping[Block, Rows]) -> dict[Block, ByExample]:
        return {block: ByExample(each, self.parts[block].spectrum) for block, each in rows.items()}

    def squares(self, blocks: Mapping[Block, ByExample], examples: int) -> Tensor:
        """Each example's influence on itself."""
        total = self.like.new_zeros(examples)
        with full_precision():
            for block, gradients in blocks.items():
                total += gradients.squares(self.values[block]).to(total)
        return total


def _damping(values: Tensor, examples: int | None) -> Tensor:
    """A layer with many weights for each example has many directions that are little but noise."""
    share = _DAMPING * values.numel() / examples if examples else _LEAST
    damping = values.mean() * min(max(share, _LEAST), _MOST)
    return damping.clamp(min=torch.finfo(values.dtype).tiny ** 0.5)


def normalisers(squares: Tensor) -> Tensor:
    """An example without a gradient keeps its scores of 0."""
    return squares.rsqrt().masked_fill_(squares == 0, 0)
