"""Figures for a logger. They are worked out when asked for, so a step pays nothing for them."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ekfac.capture.ledger import GradientMark
from ekfac.engine.estimator import Estimator
from ekfac.engine.stacks import Stack, States
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Spectrum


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


def overall(estimator: Estimator, states: States) -> dict[str, float]:
    trained = [p for p in estimator.net.parameters() if p.requires_grad and not is_lazy(p)]
    covered = {
        id(parameter)
        for block, state in states.items()
        if state.life.ready and not block.objection
        for parameter in (block.weight, block.bias)
    }
    share = sum(p.numel() for p in trained if id(p) in covered) / max(
        sum(map(torch.numel, trained)), 1
    )
    return {
        "steps": float(estimator.schedule.steps),
        "skipped_steps": float(estimator.skips.total),
        "refreshes": float(estimator.refreshes),
        "curvature_share": share,
    }


def of_layer(
    block: Block, size: float, spread: float, cosine: float | None = None
) -> dict[str, float]:
    """`size` and `spread` are the root mean squares of the step and of the weights."""
    ratio = size / spread if spread else math.inf
    figures = {"size": size, "ratio": ratio, "cosine": cosine}
    return {
        f"{key}/{block.name}": float(value) for key, value in figures.items() if value is not None
    }


def of_written(lone: Stack, inverse: Spectrum | None) -> dict[str, float]:
    """The figures of a preconditioned `.grad`. Undoing `inverse` gives back the raw gradient."""
    (block,) = lone.blocks
    own = [parameter for parameter in (block.weight, block.bias) if parameter is not None]
    result = lone.read(lone.gather({p: p.grad for p in own if p.grad is not None}))
    weights = lone.read(lone.gather({p: p.detach() for p in own}))
    size, spread = (float(t.square().mean().sqrt()) for t in (result, weights))
    if inverse is None:
        return of_layer(block, size, spread)
    raw = inverse.apply(torch.reciprocal, result)
    lengths = float(raw.norm() * result.norm())
    return of_layer(block, size, spread, float((raw * result).sum()) / lengths if lengths else 0)
