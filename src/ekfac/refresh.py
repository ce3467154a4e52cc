"""Folding statistics into states and decomposing them, with the work divided among ranks."""

import torch
from torch import Tensor

from ekfac.block import Block
from ekfac.distributed import Team, divide
from ekfac.linalg import Decomposer, working_dtype
from ekfac.shape import Shape
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch
from ekfac.statistics.grams import merge_lookups


def learn(
    team: Team, states: dict[Block, BaseState], batches: dict[Block, Batch], due: set[Block]
) -> list[str]:
    """Brings the states up to date with their batches, refreshing those that are due.

    Returns the names of the layers whose decomposition failed.
    """
    failed = []
    for blocks in team.rounds(list(batches)):
        measured = {
            block: states[block].measure(batches[block])
            for block in blocks
            if states[block]._wants_factors(block in due)
        }
        team.add(tensor for tensors in measured.values() for tensor in tensors.values())
        for block in blocks:
            scaling = batches[block]._scaling
            states[block]._positions = scaling.rows / scaling.examples
            if block in measured:
                states[block].fold(merge_lookups(measured.pop(block)))
        refreshed = {block: states[block] for block in blocks if block in due}
        failed += decompose(team, refreshed, tables_follow=True)
        tables = {
            # A refresh is when memory peaks, so nothing more is kept then.
            block: states[block]._measure_table(batches[block], prepare=block not in due)
            for block in blocks
            if states[block]._wants_table()
        }
        team.add(tables.values())
        for block, table in tables.items():
            states[block].tensors["table"] = table
    return failed


def decompose(team: Team, states: dict[Block, BaseState], tables_follow: bool = False) -> list[str]:
    """Each state is decomposed by one rank, so all ranks hold the very same basis.

    With `tables_follow`, a table that is about to be measured is not sent.
    """
    if not states:
        return []
    owners = divide([cost(state.shape) for state in states.values()], team.size)
    results: list[dict[str, Tensor]] = []
    failures = []
    shares: list[list[Tensor]] = [[] for _ in range(team.size)]
    for (block, state), owner in zip(states.items(), owners, strict=True):
        decomposer = Decomposer()
        names = [name for name in state.layout() if name in state.decomposed]
        if tables_follow and state._wants_table():
            names.remove("table")
        if owner == team.rank:
            result = state.decompose(decomposer)
        else:
            like = {"dtype": working_dtype(block.weight.dtype), "device": block.weight.device}
            result = {name: torch.empty(state.layout()[name], **like) for name in names}
        results.append(result)
        failures.append(float(decomposer.failed))
        shares[owner] += [result[name] for name in names]
    team.share(shares)

    failed = []
    outcomes = zip(states.items(), results, team.add_numbers(failures), strict=True)
    for (block, state), result, failure in outcomes:
        if failure:
            failed.append(block.name)
        if not (failure and state._sound):
            state.tensors.update(result)
            state._sound = not failure
        state._ready = True
        state._end_refresh()
    return failed


def cost(shape: Shape) -> int:
    """The relative cost of decomposing both factors."""
    sides = (shape.input_factor, shape.output_factor)
    return sum(side[0] * side[1] ** (3 if len(side) == 3 else 1) for side in sides)
