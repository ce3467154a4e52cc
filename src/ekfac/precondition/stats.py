"""Figures for a logger. They are worked out when asked for, so a step pays nothing for them."""

from collections.abc import Callable, Mapping

from torch import Tensor

from ekfac.capture.pass_log import marks_of
from ekfac.layers.block import Block
from ekfac.precondition.stacks import Stack
from ekfac.summary import layer_figures


class Written:
    """Tells whether `.grad` still holds what a preconditioner wrote, without keeping it alive."""

    def __init__(self, gradients: Mapping[Block, Tensor]) -> None:
        self._marks = dict(zip(gradients, marks_of(list(gradients.values())), strict=True))

    def intact(self) -> list[Block]:
        return [
            block
            for block, mark in self._marks.items()
            if (gradient := getattr(block.weight, "grad", None)) is not None
            and not gradient.is_sparse
            and marks_of([gradient]) == [mark]
        ]


def of_written(lone: Stack, undo: Callable[[Tensor], Tensor] | None) -> dict[str, float]:
    """Returns the figures of a preconditioned `.grad`.

    `undo` gives back the raw gradient, or a positive multiple of it.
    """
    (block,) = lone.blocks
    own = [parameter for parameter in (block.weight, block.bias) if parameter is not None]
    result = lone.read(lone.gather({id(p): p.grad for p in own if p.grad is not None}))
    weights = lone.read(lone.gather({id(p): p.detach() for p in own}))
    size, weight_rms = (float(t.square().mean().sqrt()) for t in (result, weights))
    if undo is None:
        return layer_figures(block.name, size, weight_rms)
    raw = undo(result)
    lengths = float(raw.norm() * result.norm())
    return layer_figures(
        block.name, size, weight_rms, float((raw * result).sum()) / lengths if lengths else 0
    )
