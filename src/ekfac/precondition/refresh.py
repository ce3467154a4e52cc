"""Updating the states from a step's batches, and decomposing those that are due for a refresh.

Each state goes through `measure`, `fold`, `decompose` and `remeasure`, in that order. With several
ranks, the measurements are summed over all of them. Each block has one owner, which decomposes it
and broadcasts the result, so that the work is divided and all ranks hold the very same basis.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import compress

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.ranks import assign_owners
from ekfac.distributed.group import RankGroup
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Decomposer, decompose_in_batches
from ekfac.precondition.solve import LayerStack, States, alike
from ekfac.precondition.states.base import BaseState, TensorShapes
from ekfac.statistics.batch import Batch, merge_lookups
from ekfac.statistics.calls import Sums

BlockTensors = dict[Block, dict[str, Tensor]]


class Owners:
    """Which rank decomposes each block. With a single rank, `by_block` stays empty."""

    def __init__(self, states: States) -> None:
        self.states, self.ranks, self.by_block = states, RankGroup(), dict[Block, int]()

    def rank_of(self, block: Block) -> int:
        """Returns the block's owner."""
        return self.by_block.get(block, 0)

    def is_sharded(self, block: Block) -> bool:
        """Returns whether only its owner keeps the block's tensors, as `shard_state` asks.

        A state that measures in its own basis cannot be sharded, since every rank needs that basis.
        """
        if block not in self.by_block:
            return False
        state = self.states[block]
        return bool(state.settings.shard_state) and state.stackable and not state.remeasured()

    def is_kept_here(self, block: Block) -> bool:
        """Returns whether this rank keeps the block's tensors."""
        return not self.is_sharded(block) or self.rank_of(block) == self.ranks.rank

    def assign(self, ranks: RankGroup, blocks: list[Block], gradients_agree: bool) -> None:
        """Gives an owner to each block that has none, and frees what other ranks are to keep."""
        self.ranks, self.by_block = ranks, assign_owners(self.by_block, blocks, ranks.size)
        if not gradients_agree and any(map(self.is_sharded, self.by_block)):
            raise RuntimeError(
                "the ranks' gradients differ, so no layer's owner can solve for all: average them "
                "before step(), as DDP does, or pass shard_state=False"
            )
        for block in self.by_block:
            if not self.is_kept_here(block) and self.states[block].tensors:
                self.states[block].layer_data.replace({})

    def broadcast(self, held: BlockTensors, sent: dict[Block, TensorShapes]) -> BlockTensors:
        """Sends the named tensors from their owners, and returns `held` with those that came."""
        if not (sent and self.by_block):
            return held
        for block, shapes in sent.items():
            if block not in held:
                held[block] = {n: torch.empty(sizes, **block.like) for n, sizes in shapes.items()}
        self.ranks.broadcast([(self.rank_of(b), held[b][name]) for b in sent for name in sent[b]])
        return held


def update_states(owners: Owners, batches: dict[Block, Batch], due: set[Block]) -> list[Block]:
    """Updates each state from its batch, and returns the blocks whose decomposition failed."""
    states, ranks, failed = owners.states, owners.ranks, list[Block]()
    for block, batch in batches.items():
        states[block].layer_data.positions = batch.counts.positions
    # Several ranks take all layers at once, which needs the fewest collectives. A single rank takes
    # one stack at a time, which needs the least memory.
    at_once = ranks.size > 1 and batches
    for blocks in [list(batches)] if at_once else _stacks(states, batches):
        measuring = [b for b in blocks if b in due or states[b].measures_between_refreshes()]
        measured = _summed(ranks, measuring, lambda b: states[b].measure(batches[b]))
        for block in filter(owners.is_kept_here, measuring):
            states[block].fold(merge_lookups(measured.pop(block)))
        if refreshing := [block for block in blocks if block in due]:
            failed += _refresh(owners, refreshing)
        measuring = [block for block in blocks if states[block].remeasured()]
        measured = _summed(ranks, measuring, lambda b: states[b].remeasure(batches[b], b in due))
        for block, tensors in measured.items():
            states[block].tensors.update(tensors)
    return failed


def _stacks(states: States, blocks: Iterable[Block]) -> list[list[Block]]:
    return alike(states, blocks, lambda b: (states[b].mean_positions, states[b].layer_data.ready))


def _summed(
    ranks: RankGroup, blocks: list[Block], measure: Callable[[Block], Sums]
) -> BlockTensors:
    """Returns what `measure` gives for each block, summed over the ranks."""
    if not blocks:
        return {}
    with record_function("ekfac.statistics"):
        with ranks.together():
            measured = {block: measure(block) for block in blocks}
        ranks.all_reduce(tensor for tensors in measured.values() for tensor in tensors.values())
    return measured


def _refresh(owners: Owners, blocks: list[Block]) -> list[Block]:
    """Has each block's owner decompose it, and returns the blocks for which that failed."""
    states, ranks = owners.states, owners.ranks
    flags = torch.zeros(len(blocks), dtype=torch.float32, device="cpu")
    results = BlockTensors()
    with record_function("ekfac.decompose"), ranks.together([flags]):
        stacks = _stacks(states, [block for block in blocks if owners.rank_of(block) == ranks.rank])
        for members, found, has_failed in decompose_in_batches(stacks, partial(_decompose, states)):
            results |= found
            if has_failed:
                flags[list(map(blocks.index, members))] = 1
    sent = {b: _sent_shapes(states[b]) for b in blocks if not owners.is_sharded(b)}
    results, failed = owners.broadcast(results, sent), list(compress(blocks, flags.tolist()))
    for block in blocks:
        states[block].layer_data.take_decomposition(results.get(block, {}), block in failed)
    return failed


def _sent_shapes(state: BaseState) -> TensorShapes:
    """Returns the decomposed tensors, apart from those that `remeasure` is about to replace."""
    names = set(state.decomposed).difference(state.remeasured())
    return {name: sizes for name, sizes in state.layout().items() if name in names}


def _decompose(states: States, members: list[Block], decomposer: Decomposer) -> BlockTensors:
    """Decomposes some like blocks in one batched call, and splits the result among them."""
    stack = LayerStack(states, members)
    found = stack.decomposable().decompose(decomposer)
    parts = {name: stack.split(tensor) for name, tensor in found.items()}
    return {b: {name: parts[name][i] for name in parts} for i, b in enumerate(members)}
