"""The running estimate of a net's curvature, on which every front class is built."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.profiler import record_function

from ekfac.capture.batch import GradientBatch
from ekfac.capture.calls import Pass, Sums
from ekfac.capture.condenser import Condenser
from ekfac.capture.ledger import Ledger
from ekfac.capture.recorder import Recorder
from ekfac.capture.sampler import Sampler
from ekfac.capture.side_pass import REENTRANT
from ekfac.distributed import Team, device_of, is_sharded, refuse_deepspeed, refuse_fsdp1, reshard
from ekfac.engine import intake
from ekfac.engine.audit import Audit
from ekfac.engine.diagnostics import Diagnostics, Skips, warn_of_failures
from ekfac.engine.folding import Folder
from ekfac.engine.guards import naming_the_widest, uninterrupted
from ekfac.engine.method import Method
from ekfac.engine.ownership import Ownership
from ekfac.engine.pooling import describe, gradient_sign, pool
from ekfac.engine.refresh import learn
from ekfac.engine.roster import Roster
from ekfac.engine.schedule import Schedule
from ekfac.engine.stacks import Plan
from ekfac.layers import registry
from ekfac.layers.block import Block
from ekfac.layers.discovery import left_alone, unwrap
from ekfac.layers.shape import Shape
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.options import Settings
from ekfac.states.base import BaseState


@dataclass(frozen=True)
class Step:
    """A step whose gradients are there and are finite."""

    gradients: dict[Tensor, Tensor]  # by parameter
    in_use: list[Block]  # the blocks that nothing objects to
    ready: list[Block]  # those of them that have a gradient, and can solve
    weight: float  # for `observe_gradient`; 0 if the step does not learn
    refreshes: bool  # whether the schedule has a refresh for every block
    rows: dict[Block, float]  # of each block that was measured; 0 if it was from its gradient
    head: tuple[Block, Sums] | None  # what the method measured of the layer that was called last


class Estimator:
    """Ties a net's blocks to their states, its hooks, its schedule and its ranks.

    Only a step fits the states to the model as it then is. Queries go through `view`.

    Args:
        layer_types: Users' types of layer. By default, those that are registered.
        seed: Of the sampled targets. By default it follows `torch.manual_seed`.
    """

    def __init__(
        self,
        net: nn.Module,
        settings: Settings,
        method: Method,
        layer_types: registry.Registry | None = None,
        seed: int | None = None,
    ) -> None:
        self.net = unwrap(net)
        refuse_fsdp1(self.net)
        reshard(self.net)
        self.settings, self.method = settings, method
        layer_types = registry.REGISTRY if layer_types is None else layer_types
        self.roster = Roster(self.net, settings, method, layer_types)
        self.blocks, self.states = self.roster.blocks, self.roster.states
        self.sampler = Sampler(settings, seed)
        self.device = torch.device("cpu")
        self.refreshes, self.skips = 0, Skips()  # since it was made
        self._ownership: Ownership | None = None
        self._diagnostics = Diagnostics()
        self.plan = Plan(self.states)
        # The hooks keep the ledger alive, and must not do so for us.
        self._ledger = Ledger(_weakly(self._end_pass), settings)
        self._folder = Folder(self._ledger, method)
        whole_calls = method.shows_calls or settings.stats_examples is not None
        self._condenser = None if whole_calls else Condenser()
        # The hooks go on last, so that an earlier error leaves none behind.
        sampler = None if settings.likelihood is None else self.sampler
        self.recorder = Recorder(
            self.net, settings, self._ledger, sampler, self._condenser, _weakly(self.follow_net)
        )
        self.schedule = Schedule(
            self.states, self.recorder, method.rhythm, not method.ignores_scale
        )
        self._take_blocks()

    def _take_blocks(self) -> None:
        self.recorder.attach(self.blocks)
        self._audit: Audit | None = Audit()
        self.recorder.net_watch.findings = self._audit.findings
        self._fit_states()
        self.change()

    def follow_net(self) -> None:
        """Finds the blocks again, if modules or parameters have come or gone."""
        before = list(self.blocks)
        if self.roster.follow():
            self._ledger.forget(set(before).difference(self.blocks))
            self.plan = Plan(self.states)
            self._take_blocks()

    def catch_up(self) -> None:
        """The same, outside a forward pass."""
        reshard(self.net)
        self.follow_net()

    @property
    def closed(self) -> bool:
        return self.recorder.closed

    def close(self) -> None:
        self.recorder.close()

    def __del__(self) -> None:
        if "recorder" in vars(self):
            self.close()

    def require_layers(self) -> None:
        if not self.blocks:
            self.close()
            raise ValueError(
                "net has no supported layer. It needs a Linear, convolution or attention layer "
                "that skip= and only= leave, or a layer that include= names"
            )

    def change(self, **options: Any) -> None:
        self.settings = replace(self.settings, **options)
        for block, state in self.states.items():
            state.life.configure(
                self.settings, partial(intake.latest, self._ledger, block, self.settings)
            )
        self.schedule.configure(self.settings)

    def disable(self, reason_for: Callable[[Block], str | None]) -> None:
        """Leaves alone the blocks for which there is a reason, and takes the others back."""
        self.catch_up()
        with self.schedule.changing():
            for block in self.blocks:
                block.disabled = reason_for(block)

    def restart(self, steps: int = 0, saved: dict[Block, Any] | None = None) -> None:
        """Starts again, from nothing or from what the states' life cycles saved."""
        saved = saved or {}
        self._ledger.clear()
        for state in self.states.values():
            state.life.forget()
        for block, entry in saved.items():
            self.states[block].life.load(entry)
        self._fit_states()
        self.schedule.restart(steps, [block for block in saved if not saved[block]["overdue"]])

    def view(self) -> dict[Block, BaseState]:
        """The states as the next step would find them. Any that it would change is a copy."""
        self.catch_up()
        states = dict(self.states)
        for block, state in self.states.items():
            if (form := _new_form(block, state)) is not None:
                states[block] = copy.copy(state)
                states[block].life.follow(*form)
        return states

    def whole_view(self) -> dict[Block, BaseState]:
        """The same with all their tensors. If the state is sharded, every rank must ask."""
        return self.view() if self._ownership is None else self._ownership.completed(self.view())

    def _fit_states(self) -> list[Block]:
        """Fits the states to the model as it now is, and returns the blocks in use."""
        in_use = []
        for block, state in self.states.items():
            if (form := _new_form(block, state)) is not None:
                state.life.follow(*form)
            if not (block.objection or is_lazy(block.weight)):
                in_use.append(block)
        self.device = in_use[-1].device if in_use else self.device
        return in_use

    def join(self) -> Team:
        return self.ownership().team

    def ownership(self) -> Ownership:
        """Finds the other ranks at the first step, since trainers make the group late."""
        if self._ownership is None:
            refuse_fsdp1(self.net)
            refuse_deepspeed(self.net)
            team = Team(self.settings.process_group, device_of(next(self.net.parameters())))
            team.agree(
                describe(self.settings, self.blocks)
                | {"class": self.method.kind, "steps taken": self.schedule.steps}
            )
            self.sampler.resume(team.gather(self.sampler.seed)[0])
            shards_state = self.settings.shard_state
            if shards_state is None:  # the optimiser's queries are collective under FSDP2 anyway
                shards_state = self.settings.every_matrix and any(
                    is_sharded(b.weight) for b in self.blocks
                )
            self._ownership = Ownership(team, self.states, shards_state)
        return self._ownership

    @contextmanager
    def step(
        self,
        update_stats: bool = True,
        force: bool = False,
        parameters: Iterable[Tensor] | None = None,
    ) -> Iterator[Step | None]:
        """Takes in the recorded passes. Yields None if there is no gradient, or a bad batch.

        The gradients are those of `parameters`, which by default are the net's.
        """
        self.catch_up()
        parameters = self.net.parameters() if parameters is None else parameters
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        if self.settings.every_matrix:
            gradients = {p: g.to_dense() if g.is_sparse else g for p, g in gradients.items()}
        guarded = naming_the_widest(self.blocks)
        with uninterrupted(), guarded, full_precision(self.device), self.schedule.changing():
            try:
                step = self._learn(gradients, update_stats, force)
                self._ledger.clear()  # the activations go before the solves take memory
                yield step
            finally:
                self._ledger.clear()
                for state in self.states.values():
                    state.life.end_step()

    def _end_pass(self, ended: Pass) -> None:
        if self._condenser is not None:
            self._condenser.end_pass()
        if not self.method.ignores_scale and ended.last is not None:
            self._diagnostics.note_gradient(ended.last)
            if self._audit is not None:
                self._audit.end_pass(ended, is_first=len(self._ledger.passes) == 1)

        def state_for(block: Block) -> tuple[BaseState, bool] | None:
            state, due = (
                self.states[block],
                self.schedule.refreshes or self.schedule.is_overdue(block),
            )
            if (form := _new_form(block, state)) is not None:
                state.life.follow(*form)
            return None if block.objection else (state, due)

        with naming_the_widest(self.blocks), record_function("ekfac.statistics"):
            self._folder.fold(ended, state_for)

    def _learn(self, gradients: dict[Tensor, Tensor], learns: bool, force: bool) -> Step | None:
        in_use, ownership = self._fit_states(), self.ownership()
        team = ownership.team
        with record_function("ekfac.check"):
            recording, own_rows, finite = intake.take_in(
                self._folder, in_use if learns else [], gradients.values(), self._diagnostics
            )
        if self._audit is not None and self.settings.every_matrix:
            findings = self._audit.findings
            for block in findings.direct - findings.differentiated:
                block.refuse("the net also uses its weight directly")  # so its gradient serves
        tabled = {block for block in self._ledger.sums if self.states[block].remeasured()}
        lacking = bool(self.settings.likelihood) and intake.lacks_samples(self._ledger, recording)
        flags = [not finite, lacking, force, bool(gradients), bool(tabled)]
        fallbacks = self.blocks if self.settings.every_matrix else []
        flags += [block.weight in gradients and not block.objection for block in fallbacks]
        sign = gradient_sign(in_use, gradients) if team.size > 1 else 0
        pooled = pool(
            team, self.blocks, recording.examples, recording.measured, own_rows, flags, sign
        )
        examples, counts, (bad, unsampled, forced, present, too_late, *moving), _ = pooled
        if unsampled:
            raise RuntimeError(
                "likelihood= draws its targets when the net itself is called, and a layer ran "
                f"outside that call: use net(x), not net.forward(x) or a part of it. {REENTRANT}"
            )
        if bad:
            self.skips.add(self.net.named_parameters(), self.settings.scaler is not None)
            self.sampler.suspicion(0, 0)  # the evidence is spoilt
        if bad or not present:
            return None
        self.skips.in_a_row = 0
        ownership.assign([block for block in in_use if not block.objection], pooled.agree)
        self._report(bool(recording.rows), recording.examples)

        gain = 1.0
        if counts and not self.settings.likelihood:
            gain = intake.gain_of(self.settings, examples / team.size)
        batches = {block: recording.batch(block, counts[block], gain) for block in counts}
        due, refreshes = self.schedule.due(forced), self.schedule.refreshes
        unseen = [b for b in compress(fallbacks, moving) if b in due and b not in batches]
        batches |= {block: GradientBatch.of(block, gradients.get(block.weight)) for block in unseen}
        # Passes that were folded into a table, in the old basis, cannot give a new one.
        served = {b for b in due if b in batches and (not too_late or self.schedule.is_overdue(b))}
        self.refreshes += bool(served)
        head = self._folder.head(recording)
        failed = learn(ownership, self.states, batches, served)
        if learns:
            self.schedule.advance(missed=due - served)
            self.sampler.advance()
        elif forced:
            self.schedule.postpone(missed=due)

        warn_of_failures(failed)
        if self.closed and learns:
            self._diagnostics.closed()
        in_use = [block for block in in_use if not (block.refusal and block.objection)]
        weight = examples if learns else 0
        if weight and self.settings.loss_reduction == "sum":
            weight = team.size**2 / examples
        ready = self.ready_among(self.states, in_use, gradients)
        rows = {block: counts[block].rows if block in counts else 0 for block in batches}
        return Step(gradients, in_use, ready, weight, refreshes, rows, head)

    def _report(self, has_statistics: bool, examples: int) -> None:
        """Gives the warnings that are due, before anything is changed."""
        diagnostics, settings, scaled = (
            self._diagnostics,
            self.settings,
            not self.method.ignores_scale,
        )
        diagnostics.check_loss_scale(settings, self.states.values())
        lost, self.roster.lost = self.roster.lost, []
        if lost and not settings.every_matrix:
            diagnostics.lost(lost)
        if self._ledger.guessed and scaled:
            diagnostics.guessed_examples()
        if self._audit is None or not has_statistics:
            return
        audit, self._audit, self.recorder.net_watch.findings = self._audit, None, None
        messages = [self.sampler.suspicion(examples, intake.gain_of(settings, examples) * scaled)]
        if not settings.every_matrix:
            messages += audit.messages(own_fisher=settings.likelihood is not None)
            skipped = left_alone(self.net, self.blocks, self.roster.reasons)
            diagnostics.check_coverage(self.net, self.blocks, skipped)
        for message in filter(None, messages):
            diagnostics.warn_once(message)

    def ready_among(
        self, states: dict[Block, BaseState], blocks: list[Block], gradients: dict[Tensor, Tensor]
    ) -> list[Block]:
        """The blocks that have a gradient and can solve. Those that cannot get a warning."""
        blocks = [block for block in blocks if block.weight in gradients]
        for block in blocks:
            if not states[block].life.ready:
                self._diagnostics.no_statistics(block, gradients[block.weight])
        return [block for block in blocks if states[block].life.ready]


def _weakly(method: Callable[..., None]) -> Callable[..., None]:
    reference = weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if (alive := reference()) is not None:
            alive(*arguments)

    return call


def _new_form(block: Block, state: BaseState) -> tuple[Shape, torch.device, torch.dtype] | None:
    """The layer's shape, device and precision, if the state has yet to follow them."""
    if (shape := block.shape) is None:
        return None
    form = shape, block.device, working_dtype(block.weight.dtype)
    # A layer that is left alone keeps its state as it is, since it may come back.
    stays = state.life.fits(*form) or (block.objection and state.life.shape is not None)
    return None if stays else form
