"""Having the states observe and solve a step's gradients, with norm control."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from ekfac.distributed import local
from ekfac.engine.refresh import States
from ekfac.engine.rewrite import Rewriter, by_weight, rewrite
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype
from ekfac.options import Settings

Gradients = Mapping[Tensor, Tensor]  # by parameter


def precondition(
    states: States, blocks: list[Block], gradients: Gradients, settings: Settings, weight: float = 0
) -> None:
    """Solves in place. With a `weight`, states that learn from gradients observe them first."""

    def observe_and_solve(some: list[Block], matrices: list[Tensor]) -> Iterable[Tensor | None]:
        _show(states, weight, some, matrices)
        return solve(states, some, matrices)

    if settings.constraint_norm or settings.max_fisher_norm is not None:
        _rewrite_to_norm(blocks, gradients, observe_and_solve, settings.max_fisher_norm)
    else:
        rewrite(by_weight(blocks), gradients, observe_and_solve)


def observe(states: States, blocks: list[Block], gradients: Gradients, weight: float) -> None:
    """Shows the gradients to the states that learn from them, and leaves them as they are."""
    learners = (block for block in blocks if weight and states[block].wants_gradients())
    rewrite(by_weight(learners), gradients, partial(_show, states, weight))


def solve(states: States, blocks: list[Block], matrices: list[Tensor]) -> Iterable[Tensor | None]:
    """A `Rewriter`, once it is given the states. The blocks' states are of one class."""
    return type(states[blocks[0]]).solve_all([states[block] for block in blocks], matrices)


def _show(states: States, weight: float, blocks: list[Block], matrices: list[Tensor]) -> list[None]:
    for block, matrix in zip(blocks, matrices, strict=True):
        if weight and states[block].wants_gradients():
            states[block].observe_gradient(matrix, weight)
    return [None] * len(blocks)


def _rewrite_to_norm(
    blocks: list[Block], gradients: Gradients, function: Rewriter, limit: float | None
) -> None:
    """`rewrite`, with the results clipped to a Fisher norm of `limit`, or if None scaled to 1."""
    # Half precision could overflow before the results are scaled down.
    wide = {
        parameter: gradients[parameter].to(working_dtype(gradients[parameter].dtype))
        for block in blocks
        for parameter in (block.weight, block.bias)
        if parameter in gradients
    }
    products: dict[Block, Tensor] = {}

    def measuring(some: list[Block], matrices: list[Tensor]) -> Iterator[Tensor | None]:
        for block, matrix, result in zip(some, matrices, function(some, matrices), strict=True):
            if result is not None and block.shape is not None:
                products[block] = block.shape.inner(matrix, result)
            yield result

    rewrite(by_weight(blocks), wide, measuring)
    if not products:
        return
    device = next(iter(products.values())).device
    squared_norm = torch.stack([product.to(device) for product in products.values()]).sum()
    scale = squared_norm.rsqrt() if limit is None else (limit * squared_norm.rsqrt()).clamp(max=1)
    scale = scale.where(squared_norm > 0, 1)
    for parameter in {p for block in products for p in (block.weight, block.bias) if p in wide}:
        result = local(wide[parameter])
        local(gradients[parameter]).copy_(result.mul_(scale.to(result.device)))
