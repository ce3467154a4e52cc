"""Each block's data over a training run."""

import copy
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.profiler import record_function

from ekfac.capture.checks import warn_of_failures
from ekfac.capture.collector import FactorCollector, Taken
from ekfac.capture.guards import oom_hint
from ekfac.distributed.group import RankGroup
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.layers.owners import assign
from ekfac.layers.shape import Shape
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.options import Settings
from ekfac.statistics.calls import Pass, Sums
from ekfac.store.layer_data import LayerData, Layout
from ekfac.summary import LayerSummary, Summary, state_beside_adamws, weights_by_kind

Data = TypeVar("Data", bound=LayerData)
Results = dict[Block, dict[str, Tensor]]


class LayerStore(Generic[Data]):
    """Keeps the data in line with the net, and on the ranks that need it.

    Only a step or a load fits the data to the model as it then is. Queries go through `view`.

    Attributes:
        kind, version: Of its saved form.
        refreshes: Since it was made.
    """

    kind: str
    version = 1

    def __init__(self, index: LayerIndex, settings: Settings, seed: int | None = None) -> None:
        self.index, self.steps, self.refreshes = index, 0, 0
        self.data: dict[Block, Data] = {}
        self._retired: dict[Block, Data] = {}
        self._owners: dict[Block, int] = {}  # empty for a lone rank
        self._fitted_revision: int | None = None  # of the index, when the data last followed it
        self._failed: list[Block] = []  # in this step's decompositions
        self.collector = FactorCollector(index, settings, seed, self.take_blocks, self.end_pass)
        self.take_blocks()

    # What a method says of itself

    def new_data(self, block: Block) -> Data:
        raise NotImplementedError

    def layout(self, block: Block, shape: Shape) -> Layout:
        raise NotImplementedError

    def may_shard(self, block: Block) -> bool:
        """Whether its owner alone is to keep a block's tensors."""
        raise NotImplementedError

    def arm(self) -> None:
        """Tells the collector what the coming step needs."""
        raise NotImplementedError

    def end_pass(self, ended: Pass) -> None:
        """May have the collector's accumulator measure the passes so far."""

    # Following the net

    @property
    def settings(self) -> Settings:
        return self.collector.settings

    def configure(self, settings: Settings) -> None:
        self.collector.settings = settings
        self.arm()

    def take_blocks(self) -> None:
        known, index = self._retired | self.data, self.index
        self.data = {b: known[b] if b in known else self.new_data(b) for b in index.blocks}
        self._retired = {block: known[block] for block in index.retired if block in known}
        self._owners = {block: rank for block, rank in self._owners.items() if block in self.data}
        self.fit(self.data)
        self.configure(self.settings)

    def fit(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if (form := _new_form(block, self.data[block])) is not None:
                self.data[block].fit_to(*form)

    def restart(self, steps: int = 0, saved: Mapping[str, Any] = {}) -> None:
        """Starts again, from nothing or from the layers' saved data, by name."""
        self.collector.log.clear()
        self.steps = steps
        for block, data in self.data.items():
            data.forget()
            if block.name in saved:
                data.load(saved[block.name])
        self.fit(self.data)
        self.arm()

    def view(self) -> dict[Block, Data]:
        """The data as the next step would find it. Any that it would change is a copy."""
        self.collector.follow()
        found = dict(self.data)
        for block, data in self.data.items():
            if (form := _new_form(block, data)) is not None:
                found[block] = copy.copy(data)
                found[block].fit_to(*form)
        return found

    def gathered_view(self) -> dict[Block, Data]:
        """The same with all the tensors. If owners alone keep them, every rank must ask."""
        found = self.view()
        private = [b for b, data in found.items() if data.ready and self.is_private(b)]
        names = {b: self.layout(b, shape) for b in private if (shape := found[b].shape)}
        held = {block: found[block].tensors for block in names if self.keeps(block)}
        for block, tensors in self._from_owners(held, names).items():
            found[block] = copy.copy(found[block])
            found[block].replace(tensors)
        return found

    # Ranks

    @cached_property
    def ranks(self) -> RankGroup:
        """The first to ask has all the ranks compare their set-ups."""
        return self.collector.join({"class": self.kind, "steps taken": self.steps})

    def owner(self, block: Block) -> int:
        return self._owners.get(block, 0)

    def is_private(self, block: Block) -> bool:
        return block in self._owners and self.may_shard(block)

    def keeps(self, block: Block) -> bool:
        return not self.is_private(block) or self.owner(block) == self.ranks.rank

    def _from_owners(self, held: Results, sent: dict[Block, Layout]) -> Results:
        """`held`, which is of this rank's blocks, with what is `sent` of the others'."""
        if not (sent and self._owners):
            return held
        for block, layout in sent.items():
            if block not in held:
                held[block] = {n: torch.empty(sizes, **block.like) for n, sizes in layout.items()}
        self.ranks.broadcast([(self.owner(b), held[b][name]) for b in sent for name in sent[b]])
        return held

    # A step with statistics

    @contextmanager
    def stepping(self) -> Iterator[None]:
        """Whatever happens inside, the passes are let go and the coming step is armed."""
        with oom_hint(self.index.blocks), full_precision():
            try:
                if self._fitted_revision != self.index.revision:
                    self.fit(self.data)
                    self._fitted_revision = self.index.revision
                _ = self.ranks
                yield
            finally:
                self.collector.log.clear()
                self.arm()

    def assign_owners(self, taken: Taken) -> None:
        """Gives each block that is in use to one rank, for good."""
        if self.ranks.size == 1:
            return
        self._owners = assign(self._owners, self.index.in_use(), self.ranks.size)
        if not taken.gradients_agree and any(map(self.is_private, self._owners)):
            raise RuntimeError(
                "the ranks' gradients differ, so no layer's owner can solve for all: average them "
                "before step(), as DDP does, or pass shard_state=False"
            )
        for block in self._owners:
            if not self.keeps(block) and self.data[block].tensors:
                self.data[block].replace({})

    def pooled(self, blocks: list[Block], measure: Callable[[Block], Sums]) -> Results:
        """What `measure` gives for each block, added up over the ranks."""
        if not blocks:
            return {}
        with record_function("ekfac.statistics"):
            with self.ranks.together():
                measured = {block: measure(block) for block in blocks}
            self.ranks.add(tensor for tensors in measured.values() for tensor in tensors.values())
        return measured

    def decompose(
        self,
        sent: dict[Block, Layout],
        work: Callable[[list[Block]], tuple[Results, Collection[Block]]],
    ) -> None:
        """Has each block's owner do the `work`, which gives the results and those that failed.

        What is `sent` goes to the others who keep the block, so all hold the very same basis.
        """
        if not sent:
            return
        ranks, failures = self.ranks, torch.zeros(len(sent), dtype=torch.float32, device="cpu")
        with record_function("ekfac.decompose"), ranks.together([failures]):
            results, failing = work([block for block in sent if self.owner(block) == ranks.rank])
            failures += torch.tensor([block in failing for block in sent], device="cpu")
        results = self._from_owners(results, {b: sent[b] for b in sent if not self.is_private(b)})
        failed = dict(zip(sent, failures.tolist(), strict=True))
        for block in sent:
            self.data[block].take_decomposition(results.get(block, {}), bool(failed[block]))
        self._failed += [block for block in sent if failed[block]]

    def count(self, steps: int = 1) -> None:
        self.steps += steps
        self.collector.sampler.advance(steps)

    def end_refresh(self, due: Collection[Block], served: Collection[Block]) -> None:
        """Those that were not served have their refresh when they are next used."""
        self.refreshes += bool(served)
        for block in due:
            self.data[block].needs_refresh = block not in served

    def warn(self) -> None:
        """Comes last in a step, since a warning may be raised as an error."""
        failed, self._failed = self._failed, []
        warn_of_failures(failed)
        if self.collector.closed:
            self.collector.warn_once(
                "step() after close() or on a copy: the curvature no longer changes"
            )

    def figures(self) -> dict[str, float]:
        """The part of `stats()` that is of the run as a whole."""
        ready = [b for b, data in self.view().items() if data.ready and not b.skip_reason]
        covered = {id(parameter) for block in ready for parameter in (block.weight, block.bias)}
        parameters = (p for _, p in self.index.named_parameters())
        sizes = {id(p): p.numel() for p in parameters if p.requires_grad and not is_lazy(p)}
        return {
            "steps": float(self.steps),
            "skipped_steps": float(self.collector.skips.total),
            "refreshes": float(self.refreshes),
            "curvature_share": sum(sizes.get(p, 0) for p in covered) / max(sum(sizes.values()), 1),
        }

    def summary(self) -> Summary:
        self.collector.follow()
        layers = {}
        for block in (block for block in self.index.blocks if not block.skip_reason):
            if (shape := block.shape) is None:
                layers[block.name] = LayerSummary((), (), 0)
                continue
            size = sum(map(math.prod, self.layout(block, shape).values()))
            size *= working_dtype(block.weight.dtype).itemsize
            layers[block.name] = LayerSummary(shape.input_factor, shape.output_factor, size)
        found = Summary(layers, self.index.skipped())
        named = self.index.named_parameters()
        trained = {name: p for name, p in named if p.requires_grad and not is_lazy(p)}
        plain = sum(p.numel() for name, p in trained.items() if name in found.skipped)
        covered = sum(p.numel() for p in trained.values()) - plain
        overview = (
            weights_by_kind({"are preconditioned": covered, "keep their plain gradient": plain}),
            state_beside_adamws(found.bytes, trained.values(), "Your optimiser's comes on top."),
        )
        return replace(found, overview=overview)


def _new_form(block: Block, data: LayerData) -> tuple[Shape, torch.device, torch.dtype] | None:
    """The layer's shape, device and precision, if the data has yet to follow them."""
    if (shape := block.shape) is None:
        return None
    form = shape, block.device, working_dtype(block.weight.dtype)
    # A layer that is left alone keeps its data as it is, since it may come back.
    stays = data.fits(*form) or (block.skip_reason and data.shape is not None)
    return None if stays else form
