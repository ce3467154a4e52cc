"""Having the states measure their batches, and decompose what they have measured."""

from functools import partial

from ekfac.layers.block import Block
from ekfac.linalg.decomposer import Decomposer, together_or_alone
from ekfac.precondition.stacks import Stack, States, alike
from ekfac.precondition.states.state_data import StateData
from ekfac.statistics.batch import Batch
from ekfac.statistics.grams import merge_lookups
from ekfac.store.layer_data import Layout
from ekfac.store.layer_store import LayerStore, Results


def learn(
    store: LayerStore[StateData], states: States, batches: dict[Block, Batch], due: set[Block]
) -> None:
    """Brings the states up to date with their batches, refreshing those that are due."""
    for block, batch in batches.items():
        states[block].layer_data.positions = batch.counts.positions
    # Several ranks take all layers at once, for few collectives. One goes by stacks, for memory.
    together = store.ranks.size > 1 and batches
    for blocks in [list(batches)] if together else alike(states, batches, partial(_stage, states)):
        measuring = [b for b in blocks if b in due or states[b].measures_between_refreshes()]
        measured = store.pooled(measuring, lambda b: states[b].measure(batches[b]))
        for block in measuring:
            if store.keeps(block):
                states[block].fold(merge_lookups(measured.pop(block)))
        sent = {block: _sent(states, block) for block in blocks if block in due}
        store.decompose(sent, partial(_decompose, states))
        measuring = [block for block in blocks if states[block].remeasured()]
        measured = store.pooled(measuring, lambda b: states[b].remeasure(batches[b], b in due))
        for block, tensors in measured.items():
            states[block].tensors.update(tensors)


def _stage(states: States, block: Block) -> tuple[float, bool]:
    return states[block].mean_positions, states[block].layer_data.ready


def _sent(states: States, block: Block) -> Layout:
    """What is about to be measured again is not."""
    state = states[block]
    names = set(state.decomposed).difference(state.remeasured())
    return {name: sizes for name, sizes in state.layout().items() if name in names}


def _decompose(states: States, blocks: list[Block]) -> tuple[Results, set[Block]]:
    """One decomposition for each stack."""

    def decompose(members: list[Block], decomposer: Decomposer) -> Results:
        stack = Stack(states, members)
        found = stack.decomposable().decompose(decomposer)
        parts = {name: stack.split(tensor) for name, tensor in found.items()}
        return {b: {name: parts[name][i] for name in parts} for i, b in enumerate(members)}

    results, failing = Results(), set[Block]()
    stacks = alike(states, blocks, partial(_stage, states))
    for members, found, failed in together_or_alone(stacks, decompose):
        results |= found
        failing.update(members if failed else ())
    return results, failing
