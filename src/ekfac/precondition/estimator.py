"""The running estimate of a net's curvature, by any method that a state describes."""

import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.profiler import record_function

from ekfac.capture.collector import FactorCollector, Taken
from ekfac.capture.guards import oom_hint
from ekfac.distributed.shards import local
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.layers.registry import Registry
from ekfac.layers.shape import Shape
from ekfac.linalg.eigenbasis import is_due
from ekfac.options import Settings
from ekfac.precondition.checks import NO_STATISTICS, Checks
from ekfac.precondition.refresh import learn
from ekfac.precondition.solve import observe, precondition
from ekfac.precondition.stacks import StackCache, States, Tensors
from ekfac.precondition.states.automatic import LONGEST_GAP, AutomaticEKFACState, AutomaticKFACState
from ekfac.precondition.states.base import BaseState, with_data
from ekfac.precondition.states.ekfac import EKFACState
from ekfac.precondition.states.kfac import KFACState
from ekfac.precondition.states.state_data import Latest, StateData
from ekfac.runtime import defer_sigint
from ekfac.statistics.batch import Batch
from ekfac.statistics.calls import Pass, Sums
from ekfac.store.layer_data import Layout
from ekfac.store.layer_store import LayerStore

# Written out, so that saved state does not depend on what the classes are called.
_KINDS = {BaseState: "BaseState", KFACState: "KFACState", EKFACState: "EKFACState"}
_AUTOMATIC: dict[type[BaseState], type[BaseState]] = {
    KFACState: AutomaticKFACState,
    EKFACState: AutomaticEKFACState,
}


class Step(NamedTuple):
    """A step whose gradients are there and are finite."""

    gradients: dict[int, Tensor]  # by the `id` of their parameter
    ready: dict[Block, Tensor]  # the weight's gradient, for the blocks that have one and can solve
    weight: float  # for `observe_gradient`; 0 if the step does not learn


class Estimator(LayerStore[StateData]):
    """Gives each block a state, and decides when it is measured and when refreshed.

    Attributes:
        by_key: The states, as users find them. It is changed in place.
    """

    index: LayerIndex

    def __init__(
        self,
        net: nn.Module,
        settings: Settings,
        state_type: type[BaseState],
        layer_types: Registry | None = None,
        seed: int | None = None,
    ) -> None:
        if settings.is_automatic and state_type not in _AUTOMATIC:
            raise ValueError(
                f'eps="auto" is a mode of KFAC and EKFAC, which {state_type.__name__} does not '
                "have: give eps a number"
            )
        index = LayerIndex(net, settings, layer_types)
        if layer_types is None:  # which a pickle gives, and nothing in that is refused
            index.require_blocks()
        self.net, self.state_type, self.tracking = index.net, state_type, True
        self.kind = _KINDS.get(state_type, state_type.__name__)
        self.kind += '(eps="auto")' if settings.is_automatic else "(ra=True)" * settings.ra
        self._method = _AUTOMATIC[state_type] if settings.is_automatic else state_type
        self.states: dict[Block, BaseState] = {}  # of retired blocks too
        self.by_key: dict[Any, BaseState] = {}
        self._checks, self._gradients_agree = Checks(index), True
        self._paused_by: weakref.ref[object] | None = None
        super().__init__(index, settings, seed)

    def new_data(self, block: Block) -> StateData:
        kind = self._method.for_norm_layers() if block.description.elementwise else self._method
        self.states[block] = kind()
        return self.states[block].layer_data

    def take_blocks(self) -> None:
        super().take_blocks()
        self.states = {b: self.states[b] for b in (*self.index.blocks, *self.index.retired)}
        self.by_key.clear()
        self.by_key |= {x.key: self.states[b] for b in self.data for x in b.layers + b.lookups}
        self._stacks = StackCache(self.states)

    def configure(self, settings: Settings) -> None:
        for block, data in self.data.items():
            data.settings, data.steps = settings, partial(_steps, weakref.ref(self))
            if not settings.is_automatic:  # That mode lets go of the tensors during the pass.
                data.latest = partial(_latest, weakref.ref(self.collector), block)
        super().configure(settings)

    def change(self, **options: Any) -> None:
        self.configure(self.settings.changed(**options))

    def layout(self, block: Block, shape: Shape) -> Layout:
        trial = StateData()
        trial.shape, trial.settings = shape, self.settings
        return with_data(self.states[block], trial).layout()

    def gathered_states(self) -> States:
        """For queries. If owners alone keep the tensors, every rank must ask."""
        return {b: with_data(self.states[b], data) for b, data in self.gathered_view().items()}

    # Ranks

    def may_shard(self, block: Block) -> bool:
        """Every rank needs the basis that it measures in."""
        state = self.states[block]
        return bool(self.settings.shard_state) and state.stackable and not state.remeasured()

    def _solving_ranks(self, blocks: Iterable[Block]) -> dict[Block, int | None]:
        """Returns the rank that solves for each block, or None if every rank must.

        All must for a state that does not tell how its gradients change it.
        """
        ranks = dict[Block, int | None].fromkeys(blocks)
        for block in ranks if self.ranks.size > 1 and self._gradients_agree else ():
            state = self.states[block]
            if state.stackable and (state.observed or not state.wants_gradients()):
                ranks[block] = self.owner(block)
        return ranks

    def solve(self, step: Step, rewrites: bool = True) -> None:
        """Shows the gradients to the states that learn from them, and `rewrites` them."""
        solvers = self._solving_ranks(step.ready)
        stacks = self._stacks.stacks(solvers, step.gradients, self.index.revision)
        if rewrites:
            precondition(self.ranks, stacks, step.gradients, self.settings, step.weight)
        else:
            observe(self.ranks, stacks, step.gradients, step.weight)
        # What the solvers have learnt goes to the others who keep it.
        owned: list[tuple[int, Tensor]] = []
        for block in step.ready if self.ranks.size > 1 and step.weight else ():
            state, rank = self.states[block], solvers[block]
            if rank is not None and state.wants_gradients() and not self.is_private(block):
                owned += [(rank, state.tensors[name]) for name in state.observed]
        self.ranks.broadcast(owned)

    # The schedule

    def due(self, forced: bool = False) -> set[Block]:
        """The blocks that the coming step refreshes, if it has their statistics."""
        gap = self.settings.update_freq
        all_are = forced or (
            is_due(self.steps, LONGEST_GAP) if gap is None else self.steps % gap == 0
        )
        return {block for block, data in self.data.items() if all_are or data.needs_refresh}

    def arm(self) -> None:
        if not self.tracking or self._paused_by is not None:
            self.collector.arm(())
            return
        due, stats_step = self.due(), self.steps % self.settings.stats_freq == 0
        recording = [
            b for b in self.data if b in due or self.states[b].wants_statistics(stats_step)
        ]
        if self.settings.is_automatic:  # It needs only factors, and no number of examples.
            self.collector.arm(recording, early=True)
            return
        counting = any(not block.skip_reason for block in recording) or any(
            self.states[block].wants_gradients() for block in self.data
        )
        self.collector.arm(recording, counting)

    def track(self, tracking: bool) -> None:
        self.tracking = tracking
        self.arm()

    def pause(self, sampler: object | None) -> None:
        """Spares the recording while `sampler` steps without learning. None ends the pause.

        It also ends when the sampler is dropped, or when anyone takes a step that learns.
        """
        self._paused_by = (
            None if sampler is None else weakref.ref(sampler, lambda _: self.pause(None))
        )
        self.arm()

    def restart(self, steps: int = 0, saved: Mapping[str, Any] = {}) -> None:
        self._paused_by = None
        super().restart(steps, saved)

    # A step

    def end_pass(self, ended: Pass) -> None:
        self._checks.end_pass(self.collector, ended)
        if self.settings.is_automatic:
            self.collector.accumulator.offer(ended)
        if self.collector.log.backlog:
            self.fit(ended.calls)
            due, states = self.due(), {b: self.states[b] for b in ended.calls}
            # A table that is due has to wait for the new basis.
            blocks = [
                b for b, s in states.items() if s.stackable and not (b in due and s.remeasured())
            ]
            with oom_hint(blocks), record_function("ekfac.statistics"):
                self.collector.accumulator.add_up(blocks, self._sums_of)
        if not self.settings.is_automatic:
            # This pass waits for the next, since users may ask for `state.x` and `state.gy`.
            self.collector.accumulator.offer(ended)

    def _sums_of(self, batch: Batch, _: Pass) -> Sums:
        state = self.states[batch.rows.block]
        return state.remeasure(batch, True) if state.remeasured() else state.measure(batch)

    @contextmanager
    def step(
        self, learns: bool = True, force: bool = False, parameters: Sequence[Tensor] | None = None
    ) -> Iterator[Step | None]:
        """Takes in the recorded passes. Yields None if there is no gradient, or a bad batch.

        The gradients are those of `parameters`, which by default are the net's.
        """
        collector = self.collector
        collector.follow()
        parameters = self.index.parameters if parameters is None else parameters
        keyed = zip(map(id, parameters), parameters, strict=True)
        gradients = {key: p.grad for key, p in keyed if p.grad is not None}

        def flags() -> list[bool]:
            return [force, any(self.states[block].remeasured() for block in collector.log.sums)]

        with defer_sigint(), self.stepping():
            try:
                check = partial(self._checks.faults, collector, self.states.values())
                taken = collector.take(
                    self.index.in_use() if learns else [], gradients, flags, check
                )
                step = taken and self._learn(taken, gradients, learns)
                del taken
                collector.log.clear()  # the activations go before the solves take memory
                yield step
            finally:
                for data in self.data.values():
                    data.scratch.clear()

    def _learn(self, taken: Taken, gradients: dict[int, Tensor], learns: bool) -> Step:
        self.assign_owners(taken)
        self._gradients_agree, (forced, has_tables) = taken.gradients_agree, taken.flags
        is_recording = learns and self.tracking and not self.collector.closed
        has_curvature = taken.batches or any(data.ready for data in self.data.values())
        if is_recording and taken.with_gradient and not has_curvature:
            present = map(local, self.index.select(gradients).values())
            if self.ranks.add_numbers([any(gradient.any() for gradient in present)])[0]:
                raise ValueError(
                    "no layer has statistics, so nothing would be preconditioned. " + NO_STATISTICS
                )
        self._checks.warn(self.collector, taken.is_first)
        due = self.due(forced)
        # Passes that were summed into a table, in the old basis, cannot give a new one.
        served = {
            b for b in due & taken.batches.keys() if not has_tables or self.data[b].needs_refresh
        }
        learn(self, self.states, taken.batches, served)
        if learns or forced:
            self.end_refresh(due, served)
        if learns:
            self.count()
            self._paused_by = None
            self.warn()
        weight = taken.examples if learns else 0
        if self.settings.is_automatic:  # Its gradients are normalised, and no example is counted.
            weight = is_recording
        elif weight and self.settings.loss_reduction == "sum":
            weight = self.ranks.size**2 / weight
        return Step(gradients, self.ready_among(self.states, gradients), weight)

    def ready_among(self, states: States, gradients: Tensors) -> dict[Block, Tensor]:
        """Returns the weight's gradient for each block that can solve. The others get a warning."""
        ready = {}
        for block, gradient in self.index.select(gradients).items():
            if states[block].layer_data.ready:
                ready[block] = gradient
            else:
                self._checks.no_statistics(self.collector, block, gradient)
        return ready


def _steps(reference: weakref.ref[Estimator]) -> int:
    estimator = reference()
    return 0 if estimator is None else estimator.steps


def _latest(reference: weakref.ref[FactorCollector], block: Block) -> Latest | None:
    """A state that outlives its preconditioner must not keep the hooks on."""
    if (collector := reference()) is None:
        return None
    log, shape = collector.log, block.shape
    call = log.latest(block)
    if call is None or call.x is None or call.gradient is None or shape is None:
        return None
    rows = call.gradient.numel() // (shape.groups * shape.outputs)
    examples = next(entry.measured for entry in log.passes if entry.token is call.pass_token)
    return Latest(call.x, call.gradient, collector.gain(log.examples), rows / max(examples, 1))
