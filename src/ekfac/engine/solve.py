"""Having the states observe and solve a step's gradients, with norm control."""

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.distributed import local
from ekfac.engine.ownership import Ownership
from ekfac.engine.stacks import Stack, Tensors, rewrite
from ekfac.linalg.precision import widened
from ekfac.options import Settings


def precondition(
    ownership: Ownership,
    stacks: list[Stack],
    gradients: Tensors,
    settings: Settings,
    weight: float = 0,
) -> None:
    """Solves in place. With a `weight`, states that learn from gradients observe them first."""
    blocks = [block for stack in stacks for block in stack.blocks]
    duties, team = ownership.duties(blocks, gradients), ownership.team
    if not duties:
        return
    with record_function("ekfac.solve"):
        (work,) = ownership.collect(duties, gradients)
        to_norm = settings.constraint_norm or settings.max_fisher_norm is not None
        if to_norm:  # half precision could overflow before the results are scaled down
            work = dict(zip(work, widened(list(work.values())), strict=True))
        # The parts of the squared norm that are this rank's own, and that every rank has.
        own, common = torch.zeros(2, **blocks[0].like).unbind() if to_norm else (None, None)
        solved: list[Stack] = []

        def solving(stack: Stack, matrix: Tensor) -> Tensor | None:
            result = solve(stack, matrix, weight)
            if result is not None and own is not None and common is not None:
                total = common if ownership.solver(stack.blocks[0]) is None else own
                total += stack.shape.inner(matrix, result).to(total.device)
                solved.append(stack)
            return result

        with team.together([] if own is None else [own]):
            rewrite([stack for stack in stacks if ownership.solves(stack.blocks[0])], work, solving)
        if own is not None and common is not None:
            results = [
                work[p] for p in ownership.duties((b for s in solved for b in s.blocks), work)
            ]
            _scale(results, own + common, settings.max_fisher_norm)
        found = ownership.deliver(duties, work, gradients).items()
        if pairs := [(local(gradients[p]), part) for p, part in found if part is not gradients[p]]:
            torch._foreach_copy_([target for target, _ in pairs], [part for _, part in pairs])
        ownership.share_observed(blocks if weight else ())


def observe(ownership: Ownership, stacks: list[Stack], gradients: Tensors, weight: float) -> None:
    """Shows the gradients to the states that learn from them, and leaves them as they are."""
    stacks = [stack for stack in stacks if weight and stack.wants_gradients]
    blocks = [block for stack in stacks for block in stack.blocks]
    (work,) = ownership.collect(ownership.duties(blocks, gradients), gradients)
    for stack in stacks:
        if ownership.solves(stack.blocks[0]):
            stack.solver().observe_gradient(stack.read(stack.gather(work)), weight)
    ownership.share_observed(blocks)


def solve(stack: Stack, matrix: Tensor, weight: float = 0) -> Tensor | None:
    state = stack.solver()
    if weight and state.wants_gradients():
        state.observe_gradient(matrix, weight)
    return state.solve(matrix)


def _scale(results: list[Tensor], squared_norm: Tensor, limit: float | None) -> None:
    """Clips them to a Fisher norm of `limit`, or if that is None scales them to 1."""
    scale = squared_norm.rsqrt() if limit is None else (limit * squared_norm.rsqrt()).clamp(max=1)
    scale = scale.where(squared_norm > 0, 1)
    for device in {result.device for result in results}:
        torch._foreach_mul_([r for r in results if r.device == device], scale.to(device))
