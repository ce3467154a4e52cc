"""Folding statistics into states and decomposing them, with the work divided among ranks."""

from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.batch import Batch
from ekfac.capture.grams import merge_lookups
from ekfac.distributed import Team, divide
from ekfac.engine.stacks import Stack, States, alike
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.precision import working_dtype

Measured = dict[Block, dict[str, Tensor]]  # this rank's part of each block's statistics


def learn(team: Team, states: States, batches: dict[Block, Batch], due: set[Block]) -> list[str]:
    """Brings the states up to date with their batches, refreshing those that are due.

    Returns the names of the layers whose decomposition failed.
    """
    for block, batch in batches.items():
        states[block].life.take_positions(batch.counts.positions)
    # Several ranks take all layers at once, for few collectives. One goes by stacks, for memory.
    together = team.size > 1 and batches
    rounds = [list(batches)] if together else alike(states, batches, partial(_stage, states))
    failed = []
    for blocks in rounds:
        with record_function("ekfac.statistics"):
            measuring = (b for b in blocks if b in due or states[b].measures_between_refreshes())
            fold(
                team, states, {block: states[block].measure(batches[block]) for block in measuring}
            )
        refreshed = {block: states[block] for block in blocks if block in due}
        failed += decompose(team, refreshed, remeasuring=True)
        with record_function("ekfac.statistics"):
            measuring = (block for block in blocks if states[block].remeasured())
            replace(team, states, {b: states[b].remeasure(batches[b], b in due) for b in measuring})
    return failed


def _stage(states: States, block: Block) -> tuple[float, bool]:
    return states[block].mean_positions, states[block].life.ready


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
    results: dict[Block, dict[str, Tensor]] = {}
    failing: set[Block] = set()
    mine = [block for block in states if owners[block] == team.rank]
    with record_function("ekfac.decompose"):
        for blocks in alike(states, mine, partial(_stage, states)):
            results |= _decompose_together(states, blocks, failing)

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

    failures = team.add_numbers([block in failing for block in states])
    for (block, state), failed in zip(states.items(), failures, strict=True):
        state.life.take_decomposition(results[block], bool(failed))
    return [block.name for block, failed in zip(states, failures, strict=True) if failed]


def _decompose_together(states: States, blocks: list[Block], failing: set[Block]) -> Measured:
    """One batched decomposition, with one check. If that fails, each layer is tried alone."""
    stack, decomposer = Stack(states, blocks), Decomposer()
    found = stack.decomposable().decompose(decomposer)
    if decomposer.failed and len(blocks) > 1:
        return {block: _decompose_together(states, [block], failing)[block] for block in blocks}
    failing.update(blocks if decomposer.failed else ())
    parts = {name: stack.split(tensor) for name, tensor in found.items()}
    return {block: {name: parts[name][i] for name in parts} for i, block in enumerate(blocks)}


def cost(shape: Shape) -> int:
    """The relative cost of decomposing both factors."""
    sides = (shape.input_factor, shape.output_factor)
    return sum(side[0] * side[1] ** (3 if len(side) == 3 else 1) for side in sides)
