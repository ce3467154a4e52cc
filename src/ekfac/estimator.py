"""The running estimate of a net's curvature, on which every front class is built."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ekfac.block import Block
from ekfac.capture.ledger import Ledger
from ekfac.capture.recorder import REENTRANT, Recorder
from ekfac.diagnostics import Diagnostics, warn_of_failures
from ekfac.discovery import discover, unwrap
from ekfac.distributed import Team, local, refuse_fsdp1
from ekfac.likelihood import Sampler
from ekfac.linalg import headroom, working_dtype
from ekfac.matrices import rewrite
from ekfac.options import Settings
from ekfac.refresh import learn
from ekfac.schedule import Schedule
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch, Scaling, all_finite


@dataclass(frozen=True)
class Step:
    """A step whose gradients are there and are finite."""

    gradients: dict[Tensor, Tensor]  # by parameter
    active: list[Block]  # the blocks that have a gradient
    ready: list[Block]  # those of them that can solve
    table_weight: float  # turns a squared gradient into N times that of the mean loss; or 0


class Estimator:
    def __init__(
        self,
        net: nn.Module,
        settings: Settings,
        state_type: type[BaseState],
        schedule: Schedule | None = None,
    ) -> None:
        self.net = unwrap(net)
        refuse_fsdp1(self.net)
        self.settings, self.state_type = settings, state_type
        self.schedule = schedule or Schedule()
        self.blocks, self.reasons = discover(self.net, settings)
        self.sampler = Sampler(settings.likelihood)
        self.steps = 0
        self.overdue = set(self.blocks)  # those that missed a refresh, or never had one
        self.tracking = True
        self.frozen = False  # by SGLD, after its burn-in
        self.device = torch.device("cpu")
        self.team: Team | None = None
        self.diagnostics = Diagnostics()
        self.states = {
            block: (state_type._for_elementwise() if block.layers[0]._elementwise else state_type)()
            for block in self.blocks
        }
        self._attach()

    def _attach(self) -> None:
        """The hooks go on last, so that an earlier error leaves none behind."""
        sample = None if self.settings.likelihood is None else self.sampler
        self.recorder = Recorder(self.net, self.blocks, sample)
        self.ledger = self.recorder.ledger
        if not self.state_type._ignores_scale:
            self.ledger.on_close = self.diagnostics.note_gradient
        self.change()
        self.follow_model()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recorder": self.recorder.closed, "ledger": None, "team": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy works on its own copy of the net, unless it is a part of that net."""
        vars(self).update(state)
        if state["recorder"] or not vars(self.net):
            self.recorder = Recorder(self.net, [])
            self.recorder.close()
            self.ledger = self.recorder.ledger
        else:
            self._attach()

    def __del__(self) -> None:
        if hasattr(self, "recorder"):
            self.recorder.close()

    def require_layers(self) -> None:
        if not self.blocks:
            self.recorder.close()
            raise ValueError(
                "net has no supported layer. It needs a Linear, convolution or attention layer "
                "that skip= leaves, or a layer that include= names"
            )

    def change(self, **options: Any) -> None:
        self.settings = replace(self.settings, **options)
        for block, state in self.states.items():
            state.settings = self.settings
            state._latest = partial(_latest_call, self.ledger, block, self.settings)
        self.plan()

    def reset(self) -> None:
        for state in self.states.values():
            state._forget()
        self.steps, self.overdue = 0, set(self.blocks)
        self.ledger.clear()
        self.plan()

    def follow_model(self) -> list[Block]:
        """The blocks in use, with their states fitted to the model as it now is."""
        active = []
        for block, state in self.states.items():
            shape = block.shape
            if shape is None or (block.objection and hasattr(state, "shape")):
                continue
            if getattr(state, "shape", None) is not shape:
                if getattr(state, "shape", None) != shape:  # a bias was frozen or thawed
                    state._forget()
                    self.overdue.add(block)
                state.shape = shape
            weight = block.weight
            state._move(weight.device, working_dtype(weight.dtype))
            self.device = weight.device
            if not block.objection:
                active.append(block)
        return active

    def plan(self) -> None:
        """Tells the hooks what the coming step needs."""
        stats_step = self.schedule.measures(self.steps, self.settings)
        due, tracking = self._due(), self.tracking and not self.frozen
        recording = {
            block
            for block, state in self.states.items()
            if tracking
            and not (block.disabled or block.refusal)
            and (block in due or state.wants_statistics(stats_step))
        }
        # Any layer may be the first one called, which tells the others the batch's size.
        counting = any(block.objection is None for block in recording) or (
            tracking and any(state._counts_examples for state in self.states.values())
        )
        self.recorder.plan(recording, counting)

    def _due(self) -> set[Block]:
        refreshes = self.schedule.refreshes(self.steps, self.settings)
        return set(self.blocks) if refreshes else set(self.overdue)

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
        parameters = self.net.parameters() if parameters is None else parameters
        gradients = {p: p.grad for p in parameters if p.grad is not None}
        with self.full_precision():
            try:
                step = self._take_step(gradients, update_stats, force)
            finally:
                self.ledger.clear()
                self.plan()
            yield step

    def full_precision(self) -> ExitStack:
        """Turns off autograd and autocast, which the caller may have on."""
        stack = ExitStack()
        stack.enter_context(torch.no_grad())
        for device_type in {"cpu", self.device.type}:
            if torch.amp.is_autocast_available(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        return stack

    def _take_step(
        self, gradients: dict[Tensor, Tensor], update_stats: bool, force: bool
    ) -> Step | None:
        active = self.follow_model()
        team = self.join()
        self.ledger.forget_cleared()
        shared: dict[Any, Tensor] = {}
        batches = {
            block: Batch(block, self.ledger.passes, shared)
            for block in active
            if update_stats and self._is_usable(block)
        }

        finite = finite_gradients(gradients.values()) and all_finite(
            batches.values(), max(self.ledger.examples, 1)
        )
        (bad, unsampled, forced, present, examples), counts = self.pool_counts(
            [not finite, self._lacks_samples(batches), force, len(gradients), self.ledger.examples],
            {block: batch._pieces.counts() for block, batch in batches.items()},
        )
        if unsampled:
            raise RuntimeError(
                "likelihood= draws its targets when the net itself is called, and a layer ran "
                f"outside that call: use net(x), not net.forward(x) or a part of it. {REENTRANT}"
            )
        if bad or not present:
            return None
        self.diagnostics.check_loss_scale(self.settings)

        gain = _gain(self.settings, examples / team.size)
        measured = {}
        for block, (rows, input_rows) in counts.items() if examples else ():
            batch = measured[block] = batches.get(block) or Batch(block, [], shared)
            batch._scaling = Scaling(gain, examples, rows, input_rows)
        due = set(self.blocks) if forced else self._due()
        failed = learn(team, self.states, measured, due)
        if update_stats:
            self.overdue = due.difference(measured)
            self.steps += 1
            self.sampler.seed += 1
        elif forced:
            self.overdue = due

        warn_of_failures(failed)
        blocks = [block for block in active if block.weight in gradients and not block.refusal]
        if self.recorder.closed and update_stats:
            self.diagnostics.closed()
        weight = examples
        if examples and self.settings.loss_reduction == "sum":
            weight = team.size**2 / examples
        return Step(gradients, blocks, self.ready_among(blocks, gradients), weight)

    def observe(self, step: Step, weight: float) -> None:
        """Shows the gradients to the states that learn from them, and leaves them as they are."""

        def show(block: Block, matrix: Tensor) -> None:
            self.states[block]._advance(matrix, weight)

        if weight and self.settings.ra:
            rewrite(step.ready, step.gradients, show)

    def pool_counts(
        self, numbers: list[float], counts: Mapping[Block, Sequence[int]]
    ) -> tuple[Sequence[float], dict[Block, Sequence[float]]]:
        """Settles all that the ranks must decide alike, in one small collective.

        Returns the sums of `numbers`, and of the row counts of each block that has rows.
        """
        mine = list(numbers)
        for block in self.blocks:
            mine += [*counts.get(block, (0, 0)), block.refusal is not None]
        totals = self.join().add_numbers(mine)
        pooled = {}
        for block, start in zip(self.blocks, range(len(numbers), len(mine), 3), strict=True):
            if totals[start + 2]:
                block.refusal = block.refusal or "it is not a plain linear map on another rank"
            elif totals[start]:
                pooled[block] = totals[start : start + 2]
        return totals[: len(numbers)], pooled

    def join(self) -> Team:
        """Finds the other ranks at the first step, since trainers make the group late."""
        if self.team is None:
            refuse_fsdp1(self.net)
            team = Team(self.settings.process_group, next(self.net.parameters()).device)
            team.agree(
                describe(self.settings, self.blocks)
                | {"class": self.state_type.__name__, "steps taken": self.steps}
            )
            self.sampler.seed = team.gather(self.sampler.seed)[0]
            self.team = team
        return self.team

    def _is_usable(self, block: Block) -> bool:
        """Whether every call of the block that is in `.grad` was recorded and is unharmed."""
        calls = self.ledger.calls(block)
        if any(call.x is not None and not call.intact for call in calls):
            self.diagnostics.overwritten_input(block)
        return bool(calls) and all(call.intact for call in calls)

    def _lacks_samples(self, batches: dict[Block, Batch]) -> bool:
        return self.settings.likelihood is not None and any(
            call.sampled is None for block in batches for call in self.ledger.calls(block)
        )

    def ready_among(self, blocks: list[Block], gradients: dict[Tensor, Tensor]) -> list[Block]:
        """The blocks that can solve. The others get a warning."""
        for block in blocks:
            if not self.states[block]._ready:
                self.diagnostics.no_statistics(block, gradients[block.weight])
        return [block for block in blocks if self.states[block]._ready]


def finite_gradients(gradients: Iterable[Tensor]) -> bool:
    return headroom(g.coalesce().values() if g.is_sparse else local(g) for g in gradients)


def describe(settings: Settings, blocks: list[Block]) -> dict[str, Any]:
    """What all ranks must have in common."""
    description = {
        f"option {field.name}": "a callable" if callable(value) else value
        for field in fields(settings)
        if field.name not in ("skip", "include", "scaler", "process_group")
        for value in [getattr(settings, field.name)]
    }
    return description | {f"layer {block.name!r}": block.shape or "lazy" for block in blocks}


def _gain(settings: Settings, examples_per_rank: float) -> float:
    """What turns a recorded output gradient into that of an example's own loss."""
    if settings.likelihood is not None:
        return 1.0
    scale = 1.0 if settings.scaler is None else settings.scaler.get_scale()
    return (examples_per_rank if settings.loss_reduction == "mean" else 1.0) / scale


def _latest_call(
    ledger: Ledger, block: Block, settings: Settings
) -> tuple[Tensor, Tensor, float, float] | None:
    """The input, output gradient, gain and positions of the block's latest recorded call."""
    ledger.forget_cleared()
    for call in reversed(ledger.calls(block)):
        gy = call.gradient
        if call.x is not None and gy is not None and call.layer in block.layers and block.shape:
            rows = gy.numel() // (block.shape.groups * block.shape.outputs)
            return call.x, gy, _gain(settings, ledger.examples), rows / max(call.length, 1)
    return None
