"""Each matrix's running Kronecker factors, which are kept as their eigenvalues and eigenvectors."""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.guards import oom_hint
from ekfac.distributed.shards import full_tensor, is_sharded
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.linalg.batching import bins, joined
from ekfac.linalg.decomposer import Decomposer, together_or_alone
from ekfac.linalg.eigen import Eigen, kept_directions, running_eigen
from ekfac.linalg.products import chunk_elements, gram
from ekfac.optim.autokfac import trust
from ekfac.optim.autokfac.matrices import MatrixIndex
from ekfac.optim.autokfac.repeats import tags_in
from ekfac.optim.autokfac.strides import Stride
from ekfac.options import Settings
from ekfac.statistics.batch import Batch
from ekfac.statistics.calls import Pass, Sums
from ekfac.statistics.grams import merge_lookups
from ekfac.statistics.rows import Rows
from ekfac.store.layer_data import LayerData, Layout
from ekfac.store.layer_store import LayerStore, Results

Side = tuple[Block, str]  # "input" or "output"


def refresh_schedule(step: int, update_freq: int, stride: int = 1) -> bool:
    """Refreshes are close together while the curvature changes fast, and then grow apart.

    The gap is counted in strides, and doubles each time that the step count has quadrupled. It is
    never more than `update_freq` steps.
    """
    before, gap = (min(2 * stride << at.bit_length() // 2, update_freq) for at in (step - 1, step))
    # A new gap starts with a refresh, since its first multiple may be over a gap away.
    return step <= 2 or gap != before or step % gap == 0


class Factors(LayerData):
    """One matrix's, with what else was measured of it at its last refresh.

    Attributes:
        rows: How many are behind the latest factors. 0 if those came from the gradient.
        pull: The guard's, as a multiple of the weights.
    """

    def forget(self) -> None:
        super().forget()
        self.rows: float | None = None
        self.weight_rms: float | None = None
        self.pull = 0.0

    def eigen(self, side: str) -> Eigen:
        return Eigen(self.tensors[f"{side}_values"], self.tensors.get(f"{side}_basis"))


class Learnt(NamedTuple):
    """What a step's passes have shown, apart from the factors."""

    gradients_agree: bool
    head: trust.Head | None
    tags: list[int]


class RunningFactors(LayerStore[Factors]):
    """Its `steps` includes those that the device has masked, until `Run.settle` finds them."""

    kind, version = "AutoState", 3
    index: MatrixIndex

    def __init__(self, index: MatrixIndex, settings: Settings, seed: int | None = None) -> None:
        self.stride = Stride()
        super().__init__(index, settings, seed)

    def new_data(self, block: Block) -> Factors:
        return Factors()

    def layout(self, block: Block, shape: Shape) -> Layout:
        layout = Layout()
        factors = {"input": shape.input_factor, "output": shape.output_factor}
        for side, (groups, width, *dense) in factors.items():
            kept = kept_directions(width) if dense else width
            layout[f"{side}_values"] = (groups, kept)
            if dense:
                layout[f"{side}_basis"] = (groups, width, kept)
        return layout

    def may_shard(self, block: Block) -> bool:
        """Under FSDP2 the optimiser's queries are collective in any case."""
        chosen = self.settings.shard_state
        return is_sharded(block.weight) if chosen is None else chosen

    def carry_on(self, old: "RunningFactors") -> None:
        """Takes over the count of steps, and the factors of the layers that both have."""
        self.steps, self.refreshes, self.stride = old.steps, old.refreshes, old.stride
        self.collector.skips = old.collector.skips
        shared = {(b.weight, b.shape): d for b, d in old.data.items() if not old.is_private(b)}
        self.data = {b: shared.get((b.weight, b.shape), new) for b, new in self.data.items()}
        self.arm()

    @property
    def is_refresh(self) -> bool:
        """Whether the coming step is a refresh for every block."""
        return refresh_schedule(self.steps, self.settings.update_freq, self.stride.length)

    def due(self) -> list[Block]:
        all_are = self.is_refresh
        return [block for block, data in self.data.items() if all_are or data.needs_refresh]

    def arm(self) -> None:
        # A frozen layer is armed too, since it may be thawed before the pass.
        wanted = [b for b in self.due() if b.skip_reason in (None, b.weight_fault)]
        self.collector.arm(wanted, early=True, tagging=True)

    def end_pass(self, ended: Pass) -> None:
        with oom_hint(ended.calls), record_function("ekfac.statistics"):
            self.collector.accumulator.offer(ended)
            self.collector.accumulator.add_up(ended.calls, _sums_of)

    def learn(self, gradients: Mapping[Tensor, Tensor]) -> Learnt | None:
        """Refreshes the blocks that are due. None if there is no gradient, or a bad batch."""
        collector, due = self.collector, self.due()
        if (findings := collector.findings) is not None:
            for block in findings.direct - findings.differentiated:
                block.give_up("the net also uses its weight directly")
        taken = collector.take([block for block in due if not block.skip_reason], gradients)
        if taken is None:
            return None
        self.assign_owners(taken)
        served = [block for block in due if block in taken.batches or block in taken.with_gradient]
        learnt = Learnt(
            taken.gradients_agree, self._head(), tags_in(collector.log.passes, self.ranks)
        )
        counts = {block: batch.counts for block, batch in taken.batches.items()}
        measured = self._measure(served, taken.batches, gradients)
        del taken
        collector.log.clear()  # the activations go before the decompositions take memory
        for block in served:
            data, known = self.data[block], counts.get(block)
            data.rows, data.positions = (known.rows, known.positions) if known else (0, 1.0)
        sent = {block: self.layout(block, block.shape) for block in served if block.shape}
        self.decompose(sent, partial(self._decompose, measured))
        self.end_refresh(due, set(served))
        return learnt

    def _head(self) -> trust.Head | None:
        """The layer that was called last."""
        log = self.collector.log
        block = log.passes[-1].last if log.passes else None
        if block is None or not all(call.intact for call in log.calls(block)):
            return None
        sums = trust.measure_head(Rows(block, log.passes, sampled=False))
        for name in sums.keys() & log.sums.get(block, {}).keys():
            sums[name] += log.sums[block][name]
        return trust.Head(block, sums)

    def _measure(
        self, blocks: list[Block], batches: dict[Block, Batch], gradients: Mapping[Tensor, Tensor]
    ) -> Results:
        def factors(block: Block) -> Sums:
            if block not in batches:
                return _factors_of_gradient(block, gradients.get(block.weight))
            self.collector.log.release(block)  # so that each layer's factors take its rows' room
            return batches.pop(block).factors()

        return self.pooled(blocks, factors)

    def _decompose(self, measured: Results, blocks: list[Block]) -> tuple[Results, set[Block]]:
        """Factors of one size go together."""
        factors = {(b, side): f for b in blocks for side, f in merge_lookups(measured[b]).items()}
        measured.clear()

        def decompose(sides: list[Side], decomposer: Decomposer) -> list[Eigen]:
            old = [self.data[block].eigen(side) for block, side in sides if self.data[block].ready]
            new = [factors[side] for side in sides]
            found = running_eigen(joined(new), Eigen.joined(old) if old else None, decomposer)
            return found.split(list(map(len, new)))

        results, failing = Results((block, {}) for block in blocks), set[Block]()
        for sides, parts, failed in together_or_alone(self._alike(factors), decompose):
            for (block, side), part in zip(sides, parts, strict=True):
                del factors[block, side]
                results[block][f"{side}_values"] = part.values
                if part.basis is not None:
                    results[block][f"{side}_basis"] = part.basis
                if failed:
                    failing.add(block)
        return results, failing

    def _alike(self, factors: dict[Side, Tensor]) -> list[list[Side]]:
        def kind(side: Side) -> object:
            factor = factors[side]
            return factor.shape[1:], factor.device, factor.dtype, self.data[side[0]].ready

        return bins(
            factors, kind, lambda side: factors[side].numel() / chunk_elements(side[0].device)
        )


def _sums_of(batch: Batch, entry: Pass) -> Sums:
    block = batch.rows.block
    head = trust.measure_head(Rows(block, [entry], sampled=False)) if block is entry.last else {}
    return batch.factors() | head


def _factors_of_gradient(block: Block, gradient: Tensor | None) -> Sums:
    """Wᵀ W and W Wᵀ, as in Shampoo (Gupta et al. 2018). A rank that has no gradient adds zeros."""
    shape = block.shape
    assert shape is not None
    gradient = torch.zeros_like(block.weight) if gradient is None else gradient
    matrix = shape.read(full_tensor(gradient), None, block.like["dtype"])
    return {
        "input": gram(matrix, shape.diagonal_input),
        "output": gram(matrix.mT, shape.diagonal_output),
    }
