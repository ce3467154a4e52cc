"""Figures for a logger. They are worked out when asked for, so a step pays nothing for them."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ekfac.capture.pass_log import GradientMark
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Spectrum
from ekfac.precondition.stacks import Stack
from ekfac.summary import layer_figures


class Written:
    """Tells whether `.grad` still holds what a preconditioner wrote, without keeping it alive."""

    def __init__(self, blocks: Iterable[Block], gradients: Mapping[Tensor, Tensor]) -> None:
        self._marks = {block: GradientMark(gradients[block.weight]) for block in blocks}

    def intact(self) -> list[Block]:
        return [
            block
            for block, mark in self._marks.items()
            if block.weight is not None and mark.holds_for(block.weight.grad)
        ]


def of_written(lone: Stack, inverse: Spectrum | None) -> dict[str, float]:
    """The figures of a preconditioned `.grad`. Undoing `inverse` gives back the raw gradient."""
    (block,) = lone.blocks
    own = [parameter for parameter in (block.weight, block.bias) if parameter is not None]
    result = lone.read(lone.gather({p: p.grad for p in own if p.grad is not None}))
    weights = lone.read(lone.gather({p: p.detach() for p in own}))
    size, weight_rms = (float(t.square().mean().sqrt()) for t in (result, weights))
    if inverse is None:
        return layer_figures(block.name, size, weight_rms)
    raw = inverse.apply(torch.reciprocal, result)
    lengths = float(raw.norm() * result.norm())
    return layer_figures(
        block.name, size, weight_rms, float((raw * result).sum()) / lengths if lengths else 0
    )
