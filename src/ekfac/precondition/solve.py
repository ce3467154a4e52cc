"""Having the states observe and solve a step's gradients, with norm control."""

from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.distributed.group import RankGroup
from ekfac.distributed.route import Route
from ekfac.distributed.shards import is_sharded, local
from ekfac.options import Settings
from ekfac.precondition.stacks import Stack, Tensors, rewrite


class _Exchange:
    """Brings the gradients to the ranks that solve for them, and the results back.

    Attributes:
        work: This rank's gradients, by parameter. Those that needed no journey are not copied.
    """

    def __init__(self, ranks: RankGroup, stacks: list[Stack], gradients: Tensors) -> None:
        self.stacks = [stack for stack in stacks if stack.rank in (None, ranks.rank)]
        self._ranks, self._gradients = ranks, gradients
        self._owner_by_parameter = {
            key: stack.rank
            for stack in stacks
            if stack.rank is not None
            for key in stack.keys
            if key in gradients
        }
        owners = {p: r for p, r in self._owner_by_parameter.items() if is_sharded(gradients[p])}
        self._sharded = [gradients[parameter] for parameter in owners]
        self._route = Route(ranks, self._sharded, list(owners.values()))
        self._fulls = self._route.new_fulls()
        self._route.collect(self._sharded, self._fulls)
        mine = [parameter for parameter, rank in owners.items() if rank == ranks.rank]
        self.work = {**gradients, **dict(zip(mine, self._fulls, strict=True))}

    def hand_back(self) -> None:
        self._route.deliver(self._fulls, list(map(local, self._sharded)))
        owned = ((rank, self._gradients[p]) for p, rank in self._owner_by_parameter.items())
        self._ranks.broadcast([(rank, g) for rank, g in owned if not is_sharded(g)])


def precondition(
    ranks: RankGroup, stacks: list[Stack], gradients: Tensors, settings: Settings, weight: float = 0
) -> None:
    """Solves in place. With a `weight`, states that learn from gradients observe them first."""
    if not stacks:
        return
    with record_function("ekfac.solve"):
        exchange = _Exchange(ranks, stacks, gradients)
        if settings.constraint_norm or settings.max_fisher_norm is not None:
            like = stacks[0].blocks[0].like
            _solve_to_norm(
                ranks, exchange, torch.zeros(2, **like), settings.max_fisher_norm, weight
            )
        else:
            with ranks.together():
                rewrite(exchange.stacks, exchange.work, partial(solve, weight=weight))
        exchange.hand_back()


def _solve_to_norm(
    ranks: RankGroup, exchange: _Exchange, zeros: Tensor, limit: float | None, weight: float
) -> None:
    """Clips the results to a Fisher norm of `limit`, or if that is None scales them to 1."""
    own, common = zeros  # of the squared norm: this rank's part, and that which every rank has
    gathered = [stack.gather(exchange.work) for stack in exchange.stacks]
    results: list[tuple[Stack, Tensor, dict[int, Tensor]]] = []
    with ranks.together([own]):
        for stack, tensors in zip(exchange.stacks, gathered, strict=True):
            if (result := solve(stack, matrix := stack.read(tensors), weight)) is not None:
                total = common if stack.rank is None else own
                total += stack.shape.inner(matrix, result).to(total.device)
                results.append((stack, result, tensors))
    squared = own + common
    scale = squared.rsqrt() if limit is None else (limit * squared.rsqrt()).clamp(max=1)
    scale = scale.where(squared > 0, 1)
    for stack, result, tensors in results:  # only now, since half precision could overflow before
        stack.write(result * scale.to(result.device), tensors, exchange.work)


def observe(ranks: RankGroup, stacks: list[Stack], gradients: Tensors, weight: float) -> None:
    """Shows the gradients to the states that learn from them, and leaves them as they are."""
    exchange = _Exchange(ranks, [s for s in stacks if weight and s.wants_gradients], gradients)
    for stack in exchange.stacks:
        stack.solver().observe_gradient(stack.read(stack.gather(exchange.work)), weight)


def solve(stack: Stack, matrix: Tensor, weight: float = 0) -> Tensor | None:
    state = stack.solver()
    if weight and state.wants_gradients():
        state.observe_gradient(matrix, weight)
    return state.solve(matrix)
