"""One step of AutoKFAC: from the gradients to the moved weights."""

import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from ekfac.distributed import Team, is_sharded, local
from ekfac.engine.estimator import Estimator, Step
from ekfac.engine.stacks import Stack, Tensors
from ekfac.layers.block import Block
from ekfac.optim.auto import limit, moments, sizes
from ekfac.optim.auto.direction import Readings, Recipe, direction, has_few_rows
from ekfac.optim.auto.pace import Pace
from ekfac.optim.auto.state import AutoState
from ekfac.optim.groups import members, started

Group = dict[str, Any]

DEFAULT_RATE = 0.007
_UNMEASURED = Pace()  # whose momentum and damping serve groups that have a rate of their own


class Stepper:
    """Works out each parameter's update and rate, and keeps what those are measured from.

    Attributes:
        share: Of a rate that is a number, for the whole net.
        spreads: By layer name, the root mean square of the weights at the last refresh.
        readings: The blocks and the readings of each stack, from the last step.
        rates: Each parameter's rate in the last step.
    """

    def __init__(self, estimator: Estimator, share: float) -> None:
        self.estimator, self.share = estimator, share
        self.pace = Pace()
        self.spreads: dict[str, float] = {}
        self.readings: list[tuple[list[Block], Readings]] = []
        self.rates: dict[Tensor, float] = {}
        self._rows: dict[str, float] = {}  # behind each layer's latest factors; 0 for a gradient

    def step(self, optimizer: Optimizer, step: Step) -> None:
        group_of = {p: group for group, p in members(optimizer) if p in step.gradients}
        matrices, state = {block.weight for block in step.ready}, optimizer.state
        for parameter in group_of:
            state[parameter] = moments.fitted(
                started(state[parameter]), parameter, parameter not in matrices
            )
        self._rows |= {block.name: rows for block, rows in step.rows.items()}
        with record_function("ekfac.directions"):
            momenta = {parameter: state[parameter]["momentum"] for parameter in matrices}
            updates = self._directions(step, group_of, momenta)
        self._measure(step, [block for block in step.ready if group_of[block.weight]["own_pace"]])
        rates = self.rates_for(group_of, step.ready, self.estimator.schedule.steps)
        self.rates = {parameter: rate * size for parameter, (rate, size) in rates.items()}
        with record_function("ekfac.update"):
            for group in optimizer.param_groups:
                if moving := [p for p in group["params"] if p in step.gradients]:
                    self._move(optimizer, group, moving, step.gradients, updates, rates)

    def _move(
        self,
        optimizer: Optimizer,
        group: Group,
        moving: list[Tensor],
        gradients: Tensors,
        updates: dict[Tensor, Tensor],
        rates: Mapping[Tensor, tuple[float, float]],
    ) -> None:
        """Steps one group, whose matrices' updates are given."""
        state, momentum = optimizer.state, self._pace_of(group).momentum(group["momentum"])
        moments.advance([state[p] for p in moving], [gradients[p] for p in moving], momentum)
        factors = {parameter: rates[parameter][1] for parameter in moving}
        if others := [parameter for parameter in moving if parameter not in updates]:
            found = moments.adam([state[parameter] for parameter in others], momentum)
            for parameter, update, factor in zip(others, *found, strict=True):
                updates[parameter] = update
                factors[parameter] *= factor
        weights, changes = [local(p) for p in moving], [updates.pop(p) for p in moving]
        torch._foreach_mul_(changes, list(factors.values()))
        if group["weight_decay"]:
            # One rounding: on its own, the decay would vanish in half precision.
            torch._foreach_add_(changes, weights, alpha=group["weight_decay"])
        torch._foreach_sub_(weights, changes, alpha=rates[moving[0]][0])

    def _pace_of(self, group: Group) -> Pace:
        return self.pace if group["own_pace"] else _UNMEASURED

    def goes_by_gradient(self, block: Block) -> bool:
        """Whether its latest factors came from its gradient, or else its first ones will."""
        return not self._rows.get(block.name, block.description.watched)

    def _recipe(self, block: Block, group: Group) -> Recipe:
        pace, rows = self._pace_of(group), self._rows.get(block.name, 0)
        few_rows = has_few_rows(self.estimator.states[block].shape, rows)
        return Recipe(pace.momentum(group["momentum"]), pace.damping(not rows), few_rows)

    def _directions(
        self, step: Step, group_of: dict[Tensor, Group], momenta: Tensors
    ) -> dict[Tensor, Tensor]:
        """This rank's part of each matrix's update, at a unit size."""
        recipes = {block: self._recipe(block, group_of[block.weight]) for block in step.ready}
        ownership = self.estimator.ownership()
        stacks = self.estimator.plan.stacks(step.ready, lambda b: (recipes[b], ownership.owner(b)))
        duties = ownership.duties(step.ready, step.gradients)
        wholes, updates = ownership.collect(duties, step.gradients, momenta), dict[Tensor, Tensor]()
        # Every rank paces itself by all the readings, so they are added up over the ranks.
        sums = [_no_readings(stack) for stack in stacks] if ownership.team.size > 1 else []
        found: list[Readings] = []
        with ownership.team.together(sums):
            for index, stack in enumerate(stacks):
                if not ownership.solves(first := stack.blocks[0]):
                    continue
                matrices = (stack.read(stack.gather(tensors)) for tensors in wholes)
                update, readings = direction(
                    cast(AutoState, stack.solver()), recipes[first], *matrices
                )
                found.append(readings)
                if sums and ownership.owner(first) == ownership.team.rank:
                    torch.stack(readings, out=sums[index])
                _hand_out(stack, update, wholes[1], updates)
        found = [Readings(*total) for total in sums] or found
        self.readings = [
            (list(stack.blocks), each) for stack, each in zip(stacks, found, strict=True)
        ]
        return ownership.deliver(duties, updates, momenta)

    def _measure(self, step: Step, paced: list[Block]) -> None:
        """Tells the pace of the blocks that follow it."""
        if not paced:
            return
        self.pace.note(self._agreement())
        if step.refreshes or any(block.name not in self.spreads for block in paced):
            team, steps = self.estimator.join(), self.estimator.schedule.steps
            self.spreads |= zip((b.name for b in paced), sizes.spreads(paced, team), strict=True)
            (blocks, readings), chosen = self.by_block(), set(paced)
            falls = {
                block: DEFAULT_RATE * sizes.own_size(block, self.spreads[block.name]) * slope
                for block, slope in zip(blocks, readings[2].tolist(), strict=True)
                if block in chosen
            }
            self.pace.refresh(limit.excess(team, step, falls, steps))

    def _agreement(self) -> Tensor:
        """The mean over layers of the gradient's cosine with the earlier momentum."""
        device = self.readings[0][1].gradient.device
        gradient, earlier, overlap = (
            torch.cat([readings[field].to(device) for _, readings in self.readings])
            for field in range(3)
        )
        # A norm can underflow where the product with a larger tensor does not.
        lengths = (gradient * earlier).clamp_(min=torch.finfo(gradient.dtype).tiny)
        cosines = (overlap / lengths).clamp_(-1, 1).split([len(r.size) for _, r in self.readings])
        counts = [len(blocks) for blocks, _ in self.readings]
        shares = [n / len(cosine) / sum(counts) for n, cosine in zip(counts, cosines, strict=True)]
        return torch.cat(torch._foreach_mul(cosines, shares)).sum()

    def by_block(self) -> tuple[list[Block], Tensor]:
        """The last step's blocks, and rows of their gradients' norms, sizes and slopes."""
        parts = []
        for blocks, readings in self.readings:
            gradient, _, _, size, slope = (tensor.view(len(blocks), -1) for tensor in readings)
            size = size.norm(dim=1) / math.sqrt(size.shape[1])
            parts.append(torch.stack([gradient.norm(dim=1), size, slope.sum(1)]))
        joined = torch.cat([part.to(parts[0].device) for part in parts], 1)
        return [block for blocks, _ in self.readings for block in blocks], joined

    def rates_for(
        self, group_of: dict[Tensor, Group], blocks: list[Block], count: int
    ) -> dict[Tensor, tuple[float, float]]:
        """For step number `count`, each parameter's rate and the multiple of it that it takes."""
        matrices = {block.weight: block for block in blocks}
        biases = {
            layer.bias: block
            for block in blocks
            for layer in block.layers
            if block.owns_bias and block.watched
        }
        share, rates = self.pace.share(count), {}
        for parameter, group in group_of.items():
            rate, block = float(group["lr"]), matrices.get(parameter)
            if group["own_pace"]:
                size = sizes.OWN_ADAM if block is None else self._own_size(block)
                rates[parameter] = rate * share, size
            else:  # a bias has the size of step that it had as a column of its matrix
                block = block or biases.get(parameter)
                size = sizes.GIVEN_ADAM if block is None else sizes.given_size(block, self.share)
                rates[parameter] = rate, size
        return rates

    def save(self) -> dict[str, Any]:
        blocks = self.estimator.blocks
        return {
            "pace": self.pace.save(),
            "spreads": {block.name: self.spreads.get(block.name) for block in blocks},
            "rows": {block.name: self._rows.get(block.name) for block in blocks},
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self.pace = Pace(**{name: saved["pace"][name] for name in Pace().save()})
        self.spreads, self._rows = (
            {name: value for name, value in saved[key].items() if value is not None}
            for key in ("spreads", "rows")
        )
        self.readings = []

    def _own_size(self, block: Block) -> float:
        spread = self.spreads.get(block.name)
        if spread is None and not is_sharded(block.weight):  # a query, which one rank may make
            (spread,) = sizes.spreads([block], Team())
        return sizes.own_size(block, spread)


def _no_readings(stack: Stack) -> Tensor:
    block = stack.blocks[0]
    return torch.zeros(len(Readings._fields), stack.shape.groups, **block.like)


def _hand_out(stack: Stack, update: Tensor, like: Tensors, updates: dict[Tensor, Tensor]) -> None:
    """Enters each member's part of a stack's update, by parameter."""
    weights = [block.weight for block in stack.blocks]
    if update.numel() == sum(map(torch.numel, weights)):
        updates.update(zip(weights, stack.unread(update, [weights]), strict=True))
        return
    for weight in weights:  # each is shared with other blocks
        if weight not in updates:
            updates[weight] = torch.zeros_like(like[weight])
    stack.write(update, stack.gather(updates), updates)
