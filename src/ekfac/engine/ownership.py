"""Which rank decomposes and solves each layer."""

import copy
import math
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import Tensor

from ekfac.distributed import Team, divide, is_sharded, local, split_like, whole
from ekfac.engine import shards
from ekfac.engine.stacks import States, Tensors
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.states.base import BaseState

# Each parameter's owner, or None if every rank works on it.
Duties = Mapping[Tensor, int | None]

_SOLVES_A_REFRESH = 4  # in units of a decomposition's cost for each multiplication


class Ownership:
    """Gives each block to one rank, for good. Alone, a rank owns them all at no cost.

    Attributes:
        shards_state: Whether the owner alone keeps a block's state.
    """

    def __init__(self, team: Team, states: States, shards_state: bool) -> None:
        self.team, self._states = team, states
        self.shards_state = shards_state and team.size > 1
        self._gradients_agree = True
        self._owners: dict[Block, int] = {}

    def assign(self, blocks: list[Block], gradients_agree: bool = True) -> None:
        """Finds owners for those that have none. All ranks come to the same result.

        Unless this step's `.grad` is the same on all ranks, each must solve for its own.
        """
        if self.team.size == 1:
            return
        if self.shards_state and not gradients_agree:
            raise RuntimeError(
                "the ranks' gradients differ, so no layer's owner can solve for all: average them "
                "before step(), as DDP does, or pass shard_state=False"
            )
        self._gradients_agree = gradients_agree
        self._owners = {
            block: rank for block, rank in self._owners.items() if block in self._states
        }
        if new := [block for block in blocks if block not in self._owners]:
            self._divide(new)
        for block in self._owners if self.shards_state else ():
            if not self.keeps(block):
                self._states[block].life.let_go()

    def _divide(self, blocks: list[Block]) -> None:
        loads, jobs = [0.0] * self.team.size, dict[Hashable, list[Block]]()
        for block, rank in self._owners.items():
            loads[rank] += cost(self._states[block].shape)
        for block in blocks:  # attention's projections are packed in the same parameters
            packed = block.description.bias_start is not None
            jobs.setdefault(block.layers[0].module if packed else block, []).append(block)
        costs = [sum(cost(self._states[b].shape) for b in job) for job in jobs.values()]
        for job, rank in zip(jobs.values(), divide(costs, self.team.size, loads), strict=True):
            self._owners |= dict.fromkeys(job, rank)

    def owner(self, block: Block) -> int:
        return self._owners.get(block, 0)

    def is_private(self, block: Block) -> bool:
        """Whether only its owner has its state. Every rank needs the basis that it measures in."""
        state = self._states[block]
        return (
            self.shards_state
            and block in self._owners
            and state.stackable
            and not state.remeasured()
        )

    def keeps(self, block: Block) -> bool:
        return not self.is_private(block) or self.owner(block) == self.team.rank

    def solver(self, block: Block) -> int | None:
        """None if every rank must solve, as for a state that does not tell how it changes."""
        state = self._states[block]
        tells = state.stackable and (state.observed or not state.wants_gradients())
        return self.owner(block) if self.team.size > 1 and tells and self._gradients_agree else None

    def solves(self, block: Block) -> bool:
        return self.solver(block) in (None, self.team.rank)

    def duties(self, blocks: Iterable[Block], tensors: Tensors) -> Duties:
        return {p: self.solver(b) for b in blocks for p in (b.weight, b.bias) if p in tensors}

    def collect(self, duties: Duties, *kinds: Tensors) -> list[dict[Tensor, Tensor]]:
        """Of each kind, the whole tensors that this rank works on. Plain ones are not copied."""
        found: list[dict[Tensor, Tensor]] = [{} for _ in kinds]
        wanted = []
        for tensors, mine in zip(kinds, found, strict=True):
            for parameter, owner in duties.items():
                if owner is not None and is_sharded(tensors[parameter]):
                    wanted.append((mine, parameter, (owner, tensors[parameter])))
                elif owner in (None, self.team.rank):
                    mine[parameter] = whole(tensors[parameter])
        arrived = shards.collect(self.team, [pair for *_, pair in wanted])
        for (mine, parameter, _), tensor in zip(wanted, arrived, strict=True):
            if tensor is not None:
                mine[parameter] = tensor
        return found

    def deliver(self, duties: Duties, results: Tensors, like: Tensors) -> dict[Tensor, Tensor]:
        """This rank's part of the solvers' whole `results`, laid out as `like`."""
        found, sharded = {}, list[Tensor]()
        plain: list[list[Tensor]] = [[] for _ in range(self.team.size)]
        for parameter, owner in duties.items():
            if owner is None:
                found[parameter] = split_like(results[parameter], like[parameter])
            elif is_sharded(like[parameter]):
                found[parameter] = torch.empty_like(like[parameter])
                sharded.append(parameter)
            else:
                mine = owner == self.team.rank
                found[parameter] = results[parameter] if mine else torch.empty_like(like[parameter])
                plain[owner].append(found[parameter])
        self.team.share(plain)
        places = {place: results[p] for place, p in enumerate(sharded) if p in results}
        shards.deliver(self.team, [(duties[p] or 0, found[p]) for p in sharded], places)
        return {parameter: local(tensor) for parameter, tensor in found.items()}

    def share_observed(self, blocks: Iterable[Block]) -> None:
        """Sends what the solvers have learnt from the gradients to the others who keep it."""
        shares: list[list[Tensor]] = [[] for _ in range(self.team.size)]
        for block in blocks if self.team.size > 1 else ():
            state, owner = self._states[block], self.solver(block)
            if owner is not None and state.wants_gradients() and not self.is_private(block):
                shares[owner] += [state.tensors[name] for name in state.observed]
        self.team.share(shares)

    def completed(self, states: dict[Block, BaseState]) -> dict[Block, BaseState]:
        """With copies that have their owners' tensors. If state is sharded, every rank must ask."""
        shares: list[list[Tensor]] = [[] for _ in range(self.team.size)]
        for block in states if self.shards_state else ():
            if self.is_private(block) and (state := states[block]).life.ready:
                if not self.keeps(block):
                    states[block] = state = copy.copy(state)
                    state.tensors = {
                        n: torch.empty(s, **block.like) for n, s in state.layout().items()
                    }
                shares[self.owner(block)] += [state.tensors[name] for name in state.layout()]
        self.team.share(shares)
        return states


def cost(shape: Shape) -> int:
    """The relative cost of decomposing both factors, and of solving with them."""
    widths = [side[1] for side in (shape.input_factor, shape.output_factor) if len(side) == 3]
    solving = math.prod(shape.matrix) * (1 + sum(widths))
    return shape.groups * sum(width**3 for width in widths) + _SOLVES_A_REFRESH * solving
