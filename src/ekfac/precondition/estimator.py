"""A preconditioner's running estimate of the curvature, and the schedule that updates it.

The `Estimator` is the engine behind `KFAC`, `EKFAC` and `SGLD`. It gives each block a state, and
between steps it tells the collector which layers to record. `Estimator.step` then takes the
recorded passes, has `refresh.py` update the states, and yields the gradients to be solved.

The net may change at any time: a layer can be replaced, frozen, cast or moved. Only a step or a
load adapts the states to such a change. Queries go through `view`, which adapts copies.
"""

import copy
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from ekfac.capture.checks import oom_hint, warn_of_failures
from ekfac.capture.collector import Collected, FactorCollector
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import local
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.layers.registry import Registry
from ekfac.layers.shape import Shape
from ekfac.linalg.eigenbasis import is_due
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.options import Settings
from ekfac.precondition.checks import NO_STATISTICS, Checks
from ekfac.precondition.refresh import Owners, update_states
from ekfac.precondition.solve import StackCache, States, TensorsById, observe, precondition
from ekfac.precondition.states.automatic import LONGEST_GAP, AutomaticEKFACState, AutomaticKFACState
from ekfac.precondition.states.base import BaseState, LatestCall, StateData, TensorShapes, with_data
from ekfac.precondition.states.ekfac import EKFACState
from ekfac.precondition.states.kfac import KFACState
from ekfac.runtime import defer_sigint
from ekfac.statistics.batch import Batch
from ekfac.statistics.calls import Pass, Sums

# Saved states carry these names, which therefore must not follow a renaming of the classes.
_KINDS = {BaseState: "BaseState", KFACState: "KFACState", EKFACState: "EKFACState"}
_AUTOMATIC: dict[type[BaseState], type[BaseState]] = {
    KFACState: AutomaticKFACState,
    EKFACState: AutomaticEKFACState,
}


class Step(NamedTuple):
    """The gradients of a step, which are known to be finite.

    Attributes:
        gradients: Each `.grad`, by the `id` of its parameter.
        ready: The weight's gradient for each block that has one, and has a decomposition.
        weight: The argument of `observe_gradient`. It is 0 if this step is not learnt from.
    """

    gradients: dict[int, Tensor]
    ready: dict[Block, Tensor]
    weight: float


class Estimator:
    """Keeps a state for each block of a net, and decides when it is measured and refreshed.

    Args:
        layer_types, seed: Those of a pickle that is being restored.

    Attributes:
        states: The state of each block, and of each that the last change of the net removed.
        data: The `StateData` of each block that the net has now.
        by_key: The states, under the keys of `state_storage`. It is changed in place.
        kind: The name of the method in a saved state.
        steps, refreshes: How many steps were learnt from, and how many of them refreshed.
    """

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
        self.index = index = LayerIndex(net, settings, layer_types)
        if layer_types is None:  # A pickle must load even if its net has lost all its layers.
            index.require_blocks()
        self.net, self.state_type, self.tracking = index.net, state_type, True
        self.kind = _KINDS.get(state_type, state_type.__name__)
        self.kind += '(eps="auto")' if settings.is_automatic else "(ra=True)" * settings.ra
        self._method = _AUTOMATIC[state_type] if settings.is_automatic else state_type
        self.steps = self.refreshes = 0
        self.states: dict[Block, BaseState] = {}
        self.by_key: dict[Any, BaseState] = {}
        self._owners, self._checks, self._gradients_agree = Owners(self.states), Checks(index), True
        self._fitted_revision: int | None = None
        self._paused_by: weakref.ref[object] | None = None
        self.collector = FactorCollector(index, settings, seed, self.sync_blocks, self._end_pass)
        self.sync_blocks()

    @property
    def settings(self) -> Settings:
        """The present options."""
        return self.collector.settings

    @cached_property
    def ranks(self) -> RankGroup:
        """The ranks that share the batch. The first access has them compare their set-ups."""
        return self.collector.join({"class": self.kind, "steps taken": self.steps})

    # Following the net and the options

    def sync_blocks(self) -> None:
        """Gives each new block a state, and moves every state to its layer's device and dtype."""
        index, states, owners = self.index, self.states, self._owners
        for block in states.keys() - {*index.blocks, *index.retired}:
            del states[block]
        for block in (block for block in index.blocks if block not in states):
            is_norm = block.description.elementwise
            states[block] = (self._method.for_norm_layers() if is_norm else self._method)()
        self.data = {block: states[block].layer_data for block in index.blocks}
        owners.by_block = {b: rank for b, rank in owners.by_block.items() if b in self.data}
        self.by_key.clear()
        self.by_key |= {x.key: states[b] for b in self.data for x in b.layers + b.lookups}
        self._stacks = StackCache(states)
        self._fit(self.data)
        self.configure(self.settings)

    def configure(self, settings: Settings) -> None:
        """Gives the collector and the states new options."""
        self.collector.settings = settings
        for block, data in self.data.items():
            data.settings, data.steps = settings, partial(_steps, weakref.ref(self))
            if not settings.is_automatic:  # That mode frees a call's tensors during the pass.
                data.latest = partial(_latest_call, weakref.ref(self.collector), block)
        self._arm()

    def change(self, **options: Any) -> None:
        """Checks some new option values, and applies them."""
        self.configure(self.settings.changed(**options))

    def restart(self, steps: int = 0, saved: Mapping[str, Any] = {}) -> None:
        """Starts again from nothing, or from the layers' `saved` data, which goes by name."""
        self.collector.log.clear()
        self.steps, self._paused_by = steps, None
        for block, data in self.data.items():
            data.forget()
            if block.name in saved:
                data.load(saved[block.name])
        self._fit(self.data)
        self._arm()

    def _fit(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if (form := _changed_form(block, self.data[block])) is not None:
                self.data[block].fit_to(*form)

    # Queries

    def layout(self, block: Block, shape: Shape) -> TensorShapes:
        """Returns the shapes of the tensors that the block's state would have for `shape`."""
        blank = StateData()
        blank.shape, blank.settings = shape, self.settings
        return with_data(self.states[block], blank).layout()

    def view(self) -> dict[Block, StateData]:
        """Returns the data as the next step would find it. Any that has to change is a copy."""
        self.collector.follow()
        found = dict(self.data)
        for block, data in self.data.items():
            if (form := _changed_form(block, data)) is not None:
                found[block] = copy.copy(data)
                found[block].fit_to(*form)
        return found

    def gathered_states(self) -> States:
        """Returns up-to-date states with all their tensors. If sharded, every rank must call it."""
        found, owners = self.view(), self._owners
        sharded = [b for b, data in found.items() if data.ready and owners.is_sharded(b)]
        shapes = {b: self.layout(b, shape) for b in sharded if (shape := found[b].shape)}
        held = {block: found[block].tensors for block in shapes if owners.is_kept_here(block)}
        for block, tensors in owners.broadcast(held, shapes).items():
            found[block] = copy.copy(found[block])
            found[block].replace(tensors)
        return {block: with_data(self.states[block], data) for block, data in found.items()}

    # The schedule

    def track(self, tracking: bool) -> None:
        """Turns the recording of passes on or off."""
        self.tracking = tracking
        self._arm()

    def pause(self, sampler: object | None) -> None:
        """Stops recording while `sampler` steps with a frozen preconditioner. None resumes it.

        The pause also ends when the sampler is garbage collected, or when any step learns.
        """
        self._paused_by = (
            None if sampler is None else weakref.ref(sampler, lambda _: self.pause(None))
        )
        self._arm()

    def _due(self, forced: bool = False) -> set[Block]:
        """Returns the blocks that the coming step refreshes, provided that it records them."""
        gap = self.settings.update_freq
        on_schedule = is_due(self.steps, LONGEST_GAP) if gap is None else self.steps % gap == 0
        return {b for b, data in self.data.items() if forced or on_schedule or data.needs_refresh}

    def _arm(self) -> None:
        """Tells the collector what the coming step needs."""
        if not self.tracking or self._paused_by is not None:
            self.collector.arm(())
            return
        due, stats_step = self._due(), self.steps % self.settings.stats_freq == 0
        recording = [
            b for b in self.data if b in due or self.states[b].wants_statistics(stats_step)
        ]
        if self.settings.is_automatic:  # It needs only the factors, and no number of examples.
            self.collector.arm(recording, early=True)
            return
        counting = any(not block.skip_reason for block in recording) or any(
            self.states[block].wants_gradients() for block in self.data
        )
        self.collector.arm(recording, counting)

    def _end_pass(self, ended: Pass) -> None:
        """Reduces finished passes to their sums, so that accumulating them takes no more memory."""
        self._checks.end_pass(self.collector, ended)
        if self.settings.is_automatic:
            self.collector.accumulator.offer(ended)
        if self.collector.log.backlog:
            self._fit(ended.calls)
            due, states = self._due(), {b: self.states[b] for b in ended.calls}
            # Second moments cannot be summed ahead of a refresh, since they need the new basis.
            blocks = [
                b for b, s in states.items() if s.stackable and not (b in due and s.remeasured())
            ]
            with oom_hint(blocks), record_function("ekfac.statistics"):
                self.collector.accumulator.add_up(blocks, self._measure_early)
        if not self.settings.is_automatic:
            # The newest pass stays whole, because users may read `state.x` and `state.gy`.
            self.collector.accumulator.offer(ended)

    def _measure_early(self, batch: Batch) -> Sums:
        state = self.states[batch.rows.block]
        return state.remeasure(batch, True) if state.remeasured() else state.measure(batch)

    # A step

    @contextmanager
    def step(
        self, learns: bool = True, force: bool = False, parameters: Sequence[Tensor] | None = None
    ) -> Iterator[Step | None]:
        """Updates the states from the recorded passes, and yields the gradients to work on.

        It yields None if there is no gradient, or if anything is not finite. Whatever happens
        inside, the passes are freed afterwards and the hooks are set for the next step.

        Args:
            learns, force: `update_stats` and `force` of `BaseKFAC.step`.
            parameters: Those whose gradients count. By default they are the net's.
        """
        collector = self.collector
        collector.follow()
        parameters = self.index.parameters if parameters is None else parameters
        keyed = zip(map(id, parameters), parameters, strict=True)
        gradients = {key: p.grad for key, p in keyed if p.grad is not None}

        def flags() -> list[bool]:
            return [force, any(self.states[block].remeasured() for block in collector.log.sums)]

        with defer_sigint(), oom_hint(self.index.blocks), full_precision():
            try:
                if self._fitted_revision != self.index.revision:
                    self._fit(self.data)
                    self._fitted_revision = self.index.revision
                _ = self.ranks  # This has to be the first collective.
                check = partial(self._checks.faults, collector, self.states.values())
                blocks = self.index.in_use() if learns else []
                taken = collector.take(blocks, gradients, flags, check)
                step = taken and self._learn(taken, gradients, learns)
                del taken
                collector.log.clear()  # This frees the activations before the solves need memory.
                yield step
            finally:
                for data in self.data.values():
                    data.scratch.clear()
                collector.log.clear()
                self._arm()

    def _learn(self, taken: Collected, gradients: dict[int, Tensor], learns: bool) -> Step:
        """Updates the states, counts the step, and issues any warnings."""
        collector, ranks = self.collector, self.ranks
        if ranks.size > 1:
            self._owners.assign(ranks, self.index.in_use(), taken.gradients_agree)
        self._gradients_agree, (forced, used_old_basis) = taken.gradients_agree, taken.flags
        is_recording = learns and self.tracking and not collector.closed
        has_curvature = taken.batches or any(data.ready for data in self.data.values())
        if is_recording and taken.with_gradient and not has_curvature:
            present = map(local, self.index.select(gradients).values())
            if ranks.sum_numbers([any(gradient.any() for gradient in present)])[0]:
                raise ValueError(
                    "no layer has statistics, so nothing would be preconditioned. " + NO_STATISTICS
                )
        self._checks.warn(collector, taken.is_first)
        due = self._due(forced)
        # Passes that were already summed in the old basis cannot give a new one.
        refreshed = {
            b
            for b in due & taken.batches.keys()
            if not used_old_basis or self.data[b].needs_refresh
        }
        failed = update_states(self._owners, taken.batches, refreshed)
        if learns or forced:
            self.refreshes += bool(refreshed)
            for block in due:  # One that was not recorded is refreshed when it is next used.
                self.data[block].needs_refresh = block not in refreshed
        if learns:
            self.steps, self._paused_by = self.steps + 1, None
            collector.sampler.advance()
            warn_of_failures(failed)  # Warnings come last, since a filter may make them errors.
            if collector.closed:
                collector.warn_once(
                    "step() after close() or on a copy: the curvature no longer changes"
                )
        weight = taken.examples if learns else 0
        if self.settings.is_automatic:  # It normalises the gradients, and counts no examples.
            weight = is_recording
        elif weight and self.settings.loss_reduction == "sum":
            weight = ranks.size**2 / weight
        return Step(gradients, self.ready_among(self.states, gradients), weight)

    def ready_among(self, states: States, gradients: TensorsById) -> dict[Block, Tensor]:
        """Returns the weight's gradient for each block that can solve. The others get a warning."""
        ready = {}
        for block, gradient in self.index.select(gradients).items():
            if states[block].layer_data.ready:
                ready[block] = gradient
            else:
                self._checks.no_statistics(self.collector, block, gradient)
        return ready

    def solve(self, step: Step, rewrites: bool = True) -> None:
        """Shows the gradients to the states that learn from them, and preconditions them in place.

        Args:
            rewrites: With False, the gradients are only observed.
        """
        solvers = self._solving_ranks(step.ready)
        stacks = self._stacks.stacks(solvers, step.gradients, self.index.revision)
        if rewrites:
            precondition(self.ranks, stacks, step.gradients, self.settings, step.weight)
        else:
            observe(self.ranks, stacks, step.gradients, step.weight)
        # Only the solving rank has observed a gradient, so it sends the result to the others.
        owned: list[tuple[int, Tensor]] = []
        for block in step.ready if self.ranks.size > 1 and step.weight else ():
            state, rank = self.states[block], solvers[block]
            if rank is not None and state.wants_gradients() and not self._owners.is_sharded(block):
                owned += [(rank, state.tensors[name]) for name in state.observed]
        self.ranks.broadcast(owned)

    def _solving_ranks(self, blocks: Iterable[Block]) -> dict[Block, int | None]:
        """Returns the rank that solves for each block, or None if every rank must.

        Every rank must if their gradients differ, or if a state learns from gradients without
        declaring in `observed` which of its tensors that changes.
        """
        ranks = dict[Block, int | None].fromkeys(blocks)
        for block in ranks if self.ranks.size > 1 and self._gradients_agree else ():
            state = self.states[block]
            if state.stackable and (state.observed or not state.wants_gradients()):
                ranks[block] = self._owners.rank_of(block)
        return ranks


def _changed_form(block: Block, data: StateData) -> tuple[Shape, torch.device, torch.dtype] | None:
    """Returns the layer's shape, device and dtype, if the data does not have them yet."""
    if (shape := block.shape) is None:
        return None
    form = shape, block.device, working_dtype(block.weight.dtype)
    # A skipped layer keeps its data as it is, since it may be used again.
    stays = data.fits(*form) or (block.skip_reason and data.shape is not None)
    return None if stays else form


# A state may outlive its preconditioner, and must not keep the hooks alive. So these two functions
# get weak references.


def _steps(reference: weakref.ref[Estimator]) -> int:
    estimator = reference()
    return 0 if estimator is None else estimator.steps


def _latest_call(reference: weakref.ref[FactorCollector], block: Block) -> LatestCall | None:
    if (collector := reference()) is None:
        return None
    log, shape = collector.log, block.shape
    call = log.latest(block)
    if call is None or call.x is None or call.gradient is None or shape is None:
        return None
    rows = call.gradient.numel() // (shape.groups * shape.outputs)
    examples = next(entry.measured for entry in log.passes if entry.token is call.pass_token)
    return LatestCall(call.x, call.gradient, collector.gain(log.examples), rows / max(examples, 1))
