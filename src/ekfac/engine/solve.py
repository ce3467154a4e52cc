"""Having the states observe and solve a step's gradients, with norm control."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.distributed import local
from ekfac.engine.stacks import Stack, Tensors, rewrite
from ekfac.linalg.precision import widened
from ekfac.options import Settings


def precondition(
    stacks: list[Stack], gradients: Tensors, settings: Settings, weight: float = 0
) -> None:
    """Solves in place. With a `weight`, states that learn from gradients observe them first."""
    function = partial(solve, weight=weight)
    with record_function("ekfac.solve"):
        if settings.constraint_norm or settings.max_fisher_norm is not None:
            _rewrite_to_norm(stacks, gradients, function, settings.max_fisher_norm)
        else:
            rewrite(stacks, gradients, function)


def observe(stacks: list[Stack], gradients: Tensors, weight: float) -> None:
    """Shows the gradients to the states that learn from them, and leaves them as they are."""
    for stack in stacks if weight else ():
        if (state := stack.solver()).wants_gradients():
            state.observe_gradient(stack.read(stack.gather(gradients)), weight)


def solve(stack: Stack, matrix: Tensor, weight: float = 0) -> Tensor | None:
    state = stack.solver()
    if weight and state.wants_gradients():
        state.observe_gradient(matrix, weight)
    return state.solve(matrix)


def _rewrite_to_norm(
    stacks: list[Stack],
    gradients: Tensors,
    function: Callable[[Stack, Tensor], Tensor | None],
    limit: float | None,
) -> None:
    """`rewrite`, with the results clipped to a Fisher norm of `limit`, or if None scaled to 1."""
    # Half precision could overflow before the results are scaled down.
    parameters = _parameters(stacks, gradients)
    wide = dict(zip(parameters, widened([gradients[p] for p in parameters]), strict=True))
    products: dict[Stack, Tensor] = {}

    def measuring(stack: Stack, matrix: Tensor) -> Tensor | None:
        if (result := function(stack, matrix)) is not None:
            products[stack] = stack.shape.inner(matrix, result)
        return result

    rewrite(stacks, wide, measuring)
    if not products:
        return
    device = next(iter(products.values())).device
    squared_norm = torch.stack([product.to(device) for product in products.values()]).sum()
    scale = squared_norm.rsqrt() if limit is None else (limit * squared_norm.rsqrt()).clamp(max=1)
    scale = scale.where(squared_norm > 0, 1)
    solved = _parameters(list(products), gradients)
    for device in {parameter.device for parameter in solved}:
        results = [local(wide[p]) for p in solved if p.device == device]
        torch._foreach_mul_(results, scale.to(device))
    if narrow := [p for p in solved if wide[p] is not gradients[p]]:
        torch._foreach_copy_(
            [local(gradients[p]) for p in narrow], [local(wide[p]) for p in narrow]
        )


def _parameters(stacks: list[Stack], gradients: Tensors) -> list[Tensor]:
    blocks = (block for stack in stacks for block in stack.blocks)
    return list({p: None for block in blocks for p in (block.weight, block.bias) if p in gradients})
