"""Folding statistics into states and decomposing them, with the work divided among ranks."""

from collections.abc import Mapping
from itertools import groupby

import torch
from torch import Tensor

from ekfac.capture.batch import Batch
from ekfac.capture.grams import merge_lookups
from ekfac.distributed import Team, divide
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.precision import working_dtype
from ekfac.states.base import BaseState

States = Mapping[Block, BaseState]
Measured = dict[Block, dict[str, Tensor]]  # this rank's part of each block's statistics


def learn(team: Team, states: States, batches: dict[Block, Batch], due: set[Block]) -> list[str]:
    """Brings the states up to date with their batches, refreshing those that are due.

    Returns the names of the layers whose decomposition failed.
    """
    failed = []
    for blocks in team.rounds(list(batches)):
        for block in blocks:
            states[block].life.take_positions(batches[block].counts.positions)
        fold(
            team,
            states,
            {
                block: states[block].measure(batches[block])
                for block in blocks
                if block in due or states[block].measures_between_refreshes()
            },
        )
        refreshed = {block: states[block] for block in blocks if block in due}
        failed += decompose(team, refreshed, remeasuring=True)
        replace(
            team,
            states,
            {
                block: states[block].remeasure(batches[block], block in due)
                for block in blocks
                if states[block].remeasured()
            },
        )
    return failed


def fold(team: Team, states: States, measured: Measured) -> None:
    """Adds up what `measure` gave on each rank, and has the states take it in."""
    team.add(tensor for tensors in measured.values() for tensor in tensors.values())
    for block in list(measured):
        states[block].fold(merge_lookups(measured.pop(block)))


def replace(team: Team, states: States, measured: Measured) -> None:
    """The same for what `remeasure` gave."""
    team.add(tensor for tensors in measured.values() for tensor in tensors.values())
    for block, tensors in measured.items():
        states[block].life.take_tensors(tensors)


def decompose(team: Team, states: States, remeasuring: bool = False) -> list[str]:
    """Each state is decomposed by one rank, so all ranks hold the very same basis.

    With `remeasuring`, tensors that are about to be measured again are not sent. Returns the
    names of the layers whose decomposition failed.
    """
    if not states:
        return []
    costs = [cost(state.shape) for state in states.values()]
    owners = dict(zip(states, divide(costs, team.size), strict=True))
    decomposers = {block: Decomposer() for block in states}
    results: dict[Block, dict[str, Tensor]] = {}
    mine = (block for block in states if owners[block] == team.rank)
    for state_type, group in groupby(mine, key=lambda block: type(states[block])):
        alike = list(group)
        found = state_type.decompose_all(
            [states[b] for b in alike], [decomposers[b] for b in alike]
        )
        results.update(zip(alike, found, strict=True))

    shares: list[list[Tensor]] = [[] for _ in range(team.size)]
    for block, state in states.items():
        unsent = state.remeasured() if remeasuring else ()
        sent = {
            n: s for n, s in state.layout().items() if n in state.decomposed and n not in unsent
        }
        if block not in results:
            like = {"dtype": working_dtype(block.weight.dtype), "device": block.weight.device}
            results[block] = {name: torch.empty(sizes, **like) for name, sizes in sent.items()}
        shares[owners[block]] += [results[block][name] for name in sent]
    team.share(shares)

    failures = team.add_numbers([decomposer.failed for decomposer in decomposers.values()])
    for (block, state), failed in zip(states.items(), failures, strict=True):
        state.life.take_decomposition(results[block], bool(failed))
    return [block.name for block, failed in zip(states, failures, strict=True) if failed]


def cost(shape: Shape) -> int:
    """The relative cost of decomposing both factors."""
    sides = (shape.input_factor, shape.output_factor)
    return sum(side[0] * side[1] ** (3 if len(side) == 3 else 1) for side in sides)
