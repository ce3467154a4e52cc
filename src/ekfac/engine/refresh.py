"""Folding statistics into states and decomposing them, with the work divided among ranks."""

from functools import partial

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.batch import Batch
from ekfac.capture.grams import merge_lookups
from ekfac.distributed import Team
from ekfac.engine.ownership import Ownership
from ekfac.engine.stacks import Stack, States, alike
from ekfac.layers.block import Block
from ekfac.linalg.decomposer import Decomposer

Measured = dict[Block, dict[str, Tensor]]  # this rank's part of each block's statistics


def learn(
    ownership: Ownership, states: States, batches: dict[Block, Batch], due: set[Block]
) -> list[str]:
    """Brings the states up to date with their batches, refreshing those that are due.

    Returns the names of the layers whose decomposition failed.
    """
    team = ownership.team
    for block, batch in batches.items():
        states[block].life.take_positions(batch.counts.positions)
    # Several ranks take all layers at once, for few collectives. One goes by stacks, for memory.
    together = team.size > 1 and batches
    rounds = [list(batches)] if together else alike(states, batches, partial(_stage, states))
    failed = []
    for blocks in rounds:
        if measuring := [b for b in blocks if b in due or states[b].measures_between_refreshes()]:
            with record_function("ekfac.statistics"):
                with team.together():
                    measured = {block: states[block].measure(batches[block]) for block in measuring}
                fold(ownership, states, measured)
        refreshed = {block: states[block] for block in blocks if block in due}
        failed += decompose(ownership, refreshed, remeasuring=True)
        if measuring := [block for block in blocks if states[block].remeasured()]:
            with record_function("ekfac.statistics"):
                with team.together():
                    measured = {b: states[b].remeasure(batches[b], b in due) for b in measuring}
                replace(team, states, measured)
    return failed


def _stage(states: States, block: Block) -> tuple[float, bool]:
    return states[block].mean_positions, states[block].life.ready


def fold(ownership: Ownership, states: States, measured: Measured) -> None:
    """Adds up what `measure` gave on each rank, and has the states take it in."""
    ownership.team.add(tensor for tensors in measured.values() for tensor in tensors.values())
    for block in list(measured):
        tensors = measured.pop(block)
        if ownership.keeps(block):
            states[block].fold(merge_lookups(tensors))


def replace(team: Team, states: States, measured: Measured) -> None:
    """The same for what `remeasure` gave."""
    team.add(tensor for tensors in measured.values() for tensor in tensors.values())
    for block, tensors in measured.items():
        states[block].life.take_tensors(tensors)


def decompose(ownership: Ownership, states: States, remeasuring: bool = False) -> list[str]:
    """Each state is decomposed by its owner, so all that keep it hold the very same basis.

    With `remeasuring`, tensors that are about to be measured again are not sent. Returns the
    names of the layers whose decomposition failed.
    """
    if not states:
        return []
    team, owners = ownership.team, {block: ownership.owner(block) for block in states}
    results: dict[Block, dict[str, Tensor]] = {}
    failing: set[Block] = set()
    mine = [block for block in states if owners[block] == team.rank]
    failures = torch.zeros(len(states), dtype=torch.float32, device="cpu")
    with record_function("ekfac.decompose"), team.together([failures]):
        for blocks in alike(states, mine, partial(_stage, states)):
            results |= _decompose_together(states, blocks, failing)
        failures += torch.tensor([block in failing for block in states], device="cpu")

    shares: list[list[Tensor]] = [[] for _ in range(team.size)]
    for block, state in states.items():
        unsent = state.remeasured() if remeasuring else ()
        unsent = state.decomposed if ownership.is_private(block) else unsent
        sent = {
            n: s for n, s in state.layout().items() if n in state.decomposed and n not in unsent
        }
        if block not in results:
            results[block] = {
                name: torch.empty(sizes, **block.like) for name, sizes in sent.items()
            }
        shares[owners[block]] += [results[block][name] for name in sent]
    team.share(shares)

    flags = failures.tolist()
    for (block, state), failed in zip(states.items(), flags, strict=True):
        state.life.take_decomposition(results[block], bool(failed))
    return [block.name for block, failed in zip(states, flags, strict=True) if failed]


def _decompose_together(states: States, blocks: list[Block], failing: set[Block]) -> Measured:
    """One batched decomposition, with one check. If that fails, each layer is tried alone."""
    stack, decomposer = Stack(states, blocks), Decomposer()
    found = stack.decomposable().decompose(decomposer)
    if decomposer.failed and len(blocks) > 1:
        return {block: _decompose_together(states, [block], failing)[block] for block in blocks}
    failing.update(blocks if decomposer.failed else ())
    parts = {name: stack.split(tensor) for name, tensor in found.items()}
    return {block: {name: parts[name][i] for name in parts} for i, block in enumerate(blocks)}
