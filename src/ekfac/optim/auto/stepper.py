"""One step of AutoKFAC: from the gradients to the moved weights."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.distributed import is_sharded, local
from ekfac.engine.estimator import Estimator, Step
from ekfac.engine.rewrite import by_shape, read, rewrite
from ekfac.layers.block import Block
from ekfac.optim.auto import limit, moments, sizes
from ekfac.optim.auto.direction import Readings
from ekfac.optim.auto.pace import Pace
from ekfac.optim.auto.state import AutoState
from ekfac.optim.groups import members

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
        self._from_gradient: dict[str, bool] = {}

    def step(self, optimizer: Optimizer, step: Step) -> None:
        group_of = {p: group for group, p in members(optimizer) if p in step.gradients}
        matrices = {block.weight for block in step.ready}
        updates = {}
        for parameter, group in group_of.items():
            is_matrix = parameter in matrices
            entry = moments.fitted(optimizer.state[parameter], parameter, adam=not is_matrix)
            optimizer.state[parameter] = entry
            entry["step"] += 1
            gradient = step.gradients[parameter].to(entry["momentum"].dtype)
            momentum = self._pace_of(group).momentum(group["momentum"])
            if is_matrix:  # the direction needs the momentum as it was, and then takes its place
                updates[parameter] = entry["momentum"].clone()
            entry["momentum"].lerp_(gradient, 1 - momentum)
            if not is_matrix:
                updates[parameter] = moments.adam(entry, gradient, momentum)

        self.readings = []
        self._from_gradient |= {block.name: how for block, how in step.from_gradient.items()}
        stacks = by_shape(step.ready, partial(self._smoothing, group_of))
        rewrite(stacks, updates, partial(self._directions, step, group_of))
        self._measure(step, [block for block in step.ready if group_of[block.weight]["own_pace"]])

        rates = self.rates_for(group_of, step.ready, self.estimator.schedule.steps)
        for parameter, group in group_of.items():
            weights, update = local(parameter), local(updates.pop(parameter))
            rate, size = rates[parameter]
            if group["weight_decay"]:
                # One rounding: on its own, the decay would vanish in half precision.
                update.add_(weights, alpha=group["weight_decay"] / size)
            weights.sub_(update, alpha=rate * size)
        self.rates = {parameter: rate * size for parameter, (rate, size) in rates.items()}

    def _pace_of(self, group: Group) -> Pace:
        return self.pace if group["own_pace"] else _UNMEASURED

    def _smoothing(self, group_of: dict[Tensor, Group], block: Block) -> tuple[float, float]:
        """The block's momentum and damping."""
        group = group_of[block.weight]
        pace = self._pace_of(group)
        return pace.momentum(group["momentum"]), pace.damping(self.goes_by_gradient(block))

    def goes_by_gradient(self, block: Block) -> bool:
        """Whether its latest factors came from its gradient, or else its first ones will."""
        return self._from_gradient.get(block.name, not block.description.watched)

    def _directions(
        self, step: Step, group_of: dict[Tensor, Group], blocks: list[Block], momenta: list[Tensor]
    ) -> Sequence[Tensor]:
        states = [cast(AutoState, self.estimator.states[block]) for block in blocks]
        gradients = read(blocks, step.gradients)
        smoothing = self._smoothing(group_of, blocks[0])
        updates, readings = AutoState.directions(states, gradients, momenta, *smoothing)
        self.readings.append((blocks, readings))
        return updates

    def _measure(self, step: Step, paced: list[Block]) -> None:
        """Tells the pace of the blocks that follow it."""
        if not paced:
            return
        (blocks, readings), chosen = self.by_block(), set(paced)
        self.pace.note(readings.agreement.mean())
        if step.refreshes or any(block.name not in self.spreads for block in paced):
            self.spreads |= zip((block.name for block in paced), sizes.spreads(paced), strict=True)
            falls = {
                block: DEFAULT_RATE * sizes.own_size(block, self.spreads[block.name]) * slope
                for block, slope in zip(blocks, readings.slope.tolist(), strict=True)
                if block in chosen
            }
            team, steps = self.estimator.join(), self.estimator.schedule.steps
            self.pace.refresh(limit.excess(team, step, falls, steps))

    def by_block(self) -> tuple[list[Block], Readings]:
        """The last step's blocks, and the readings with one entry for each."""
        parts = []
        for blocks, readings in self.readings:
            gradient, size, slope, agreement = (t.view(len(blocks), -1) for t in readings)
            size = size.norm(dim=1) / math.sqrt(size.shape[1])
            parts.append(torch.stack([gradient.norm(dim=1), size, slope.sum(1), agreement.mean(1)]))
        joined = torch.cat([part.to(parts[0].device) for part in parts], 1)
        return [block for blocks, _ in self.readings for block in blocks], Readings(*joined)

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
            "from_gradient": {block.name: self.goes_by_gradient(block) for block in blocks},
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        self.pace = Pace(**{name: saved["pace"][name] for name in Pace().save()})
        self.spreads = {
            name: value for name, value in saved["spreads"].items() if value is not None
        }
        self._from_gradient, self.readings = dict(saved["from_gradient"]), []

    def _own_size(self, block: Block) -> float:
        spread = self.spreads.get(block.name)
        if spread is None and not is_sharded(block.weight):  # a query, which one rank may make
            (spread,) = sizes.spreads([block])
        return sizes.own_size(block, spread)
