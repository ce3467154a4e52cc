"""The one way from a net's passes to its layers' statistics, for the preconditioners and `fit`."""

import weakref
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.accumulator import GramAccumulator
from ekfac.capture.checks import Findings
from ekfac.capture.pass_log import PassLog
from ekfac.capture.pooling import describe, gradient_sign, pool
from ekfac.capture.recorder import Recorder
from ekfac.capture.sampler import Sampler
from ekfac.capture.side_pass import REENTRANT
from ekfac.distributed.group import ANOTHER_RANK, RankGroup
from ekfac.distributed.shards import device_of
from ekfac.distributed.unsupported import refuse_deepspeed, refuse_fsdp1
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.linalg.precision import has_room, read_together
from ekfac.messages import warn
from ekfac.options import Settings
from ekfac.skips import Skips, gradient_overflow_ratio
from ekfac.statistics.batch import Batch, Recording
from ekfac.statistics.calls import Pass


class Taken(NamedTuple):
    """The passes that are in `.grad`. All but `is_first` is the same on every rank."""

    batches: dict[Block, Batch]  # of the blocks that have rows
    examples: float
    with_gradient: set[Block]
    gradients_agree: bool  # whether the ranks have averaged them
    flags: list[bool]  # each is set if it was on any rank
    is_first: bool  # whether it is the first step with statistics since the blocks changed


class FactorCollector:
    """Owns the hooks and the log of passes. `arm` it before a step's passes, and `take` after.

    Args:
        seed: Of the sampled targets. By default it follows `torch.manual_seed`.
        on_change: A method that is called once the blocks have changed.
        on_pass: A method that is told each pass, as a backward pass through it ends.
    """

    def __init__(
        self,
        index: LayerIndex,
        settings: Settings,
        seed: int | None = None,
        on_change: Callable[[], None] | None = None,
        on_pass: Callable[[Pass], None] | None = None,
    ) -> None:
        self.index, self.settings, self.skips = index, settings, Skips()
        self.sampler = Sampler(settings, seed)
        self._counting, self._said = False, set[str]()
        self._ranks: RankGroup | None = None
        # The hooks keep the log alive, and must not do so for us or our user.
        self._on_change = _weakly(on_change)
        self.log = PassLog(_weakly(on_pass), settings)
        self.accumulator = GramAccumulator(self.log)
        sampler = None if settings.likelihood is None else self.sampler
        on_start = partial(_weakly(self.follow), True)
        self.recorder = Recorder(index.net, settings, self.log, sampler, self.accumulator, on_start)
        self._attach()

    def _attach(self) -> None:
        self.recorder.attach(self.index.blocks)
        self.findings = Findings()

    @property
    def findings(self) -> Findings | None:
        """What the hooks have found so far. They stop looking once it is None."""
        return self.recorder.model_hooks.findings

    @findings.setter
    def findings(self, findings: Findings | None) -> None:
        self.recorder.model_hooks.findings = findings

    def follow(self, in_forward: bool = False) -> None:
        """Finds the blocks again, if modules or parameters have come or gone."""
        if self.index.follow(in_forward):
            self.log.forget(self.index.retired)
            self._attach()
            self._on_change()

    def arm(
        self,
        blocks: Collection[Block],
        counting: bool = False,
        early: bool = False,
    ) -> None:
        """Has the coming passes of these blocks recorded, and of no others.

        Args:
            counting: Whether the number of examples and the loss's scale matter. All the layers
                report their calls then, since any may be the one that shows the batch's size.
            early: Whether only the factors are wanted, as in `GramAccumulator`.
        """
        self._counting = counting
        self.accumulator.early = early and self.settings.stats_examples is None
        self.recorder.arm({block for block in blocks if block.watched}, counting)

    def join(self, description: Mapping[str, Any] = {}) -> RankGroup:
        """Finds the other ranks when first asked, since trainers make the group late.

        All must give the same `description` then.
        """
        if self._ranks is None:
            refuse_fsdp1(self.index.net.parameters())
            refuse_deepspeed(self.index.net)
            _, parameter = next(iter(self.index.named_parameters()))
            ranks = RankGroup(self.settings.process_group, device_of(parameter))
            ranks.agree(describe(self.settings, self.index.blocks) | dict(description))
            self.sampler.resume(ranks.gather(self.sampler.seed)[0])
            self._ranks = ranks
        return self._ranks

    def take(
        self,
        blocks: list[Block],
        gradients: Mapping[int, Tensor],
        flags: Callable[[], list[bool]] = list,
        check: Callable[[Findings | None], list[str]] = lambda _: [],
    ) -> Taken | None:
        """The blocks' batches. None if there is no gradient, or if anything is not finite.

        As a rule it waits for the device once. `flags` is asked after that, and so is `check`,
        whose faults are raised on every rank. `gradients` is keyed by the `id` of the parameter.
        """
        ranks, log = self.join(), self.log
        with record_function("ekfac.check"):
            recording, rows, finite = self._settle(blocks, gradients.values())
        findings, faults = self.findings if recording.rows else None, []
        if finite and gradients:
            faults = check(findings)
            scale = self.loss_gain(recording.examples) * self._counting if findings else 0
            if findings and (fault := self.sampler.fault(recording.examples, scale)):
                faults.append(fault)
        calls = (call for block in recording.rows for call in log.calls(block))
        undrawn = any(call.sampled is None and not call.summed for call in calls)
        moving = self.index.select(gradients)
        pooled = pool(
            *(ranks, self.index.blocks, recording.examples, recording.measured, rows),
            flags=[
                not finite,
                undrawn and bool(self.settings.likelihood),
                bool(gradients),
                bool(faults),
                *flags(),
            ],
            marked=moving,
            sign=gradient_sign(moving.values()) if ranks.size > 1 else 0,
        )
        bad, undrawn, present, has_faults, *asked = pooled.flags
        if undrawn:
            raise RuntimeError(
                "likelihood= draws its targets when the net itself is called, and a layer ran "
                f"outside that call: use net(x), not net.forward(x) or a part of it. {REENTRANT}"
            )
        if has_faults:
            raise ValueError(". Also, ".join(faults) or ANOTHER_RANK)
        if bad:
            named = ((name, parameter.grad) for name, parameter in self.index.named_parameters())
            self.sampler.forget_evidence()
            self.skips.skipped(named, self.settings.scaler is not None)
        if bad or not present:
            return None
        self.skips.taken()
        if findings is not None:
            self.findings = None
        gain = self.gain(pooled.examples / ranks.size) if pooled.counts else 1
        batches = {b: recording.batch(b, counts, gain) for b, counts in pooled.counts.items()}
        return Taken(batches, pooled.examples, pooled.marked, pooled.agree, asked, bool(findings))

    def _settle(
        self, blocks: list[Block], gradients: Collection[Tensor]
    ) -> tuple[Recording, dict[Block, tuple[float, ...]], bool]:
        """This rank's passes, each block's numbers of rows, and whether all is finite."""
        log = self.log

        def recorded() -> Recording:
            return Recording(log.passes, log.measurable(blocks), log.sums)

        log.forget_removed()
        recording, calls, own = recorded(), log.size, gradient_overflow_ratio(gradients)
        values = log.settle([*own, *recording.questions()])
        finite, answers = has_room(values[: len(own)]), values[len(own) :]
        if log.size != calls:  # the answers were for passes that are gone, too
            recording = recorded()
            answers = read_together(recording.questions())
        rows, has_sums = recording.answered(answers)
        return recording, rows, finite and has_sums

    def gain(self, examples: float) -> float:
        """What turns a recorded output gradient into that of an example's own loss."""
        return 1 if self.settings.likelihood else self.loss_gain(examples)

    def loss_gain(self, examples: float) -> float:
        """The same for the training loss, which is over this many examples on each rank."""
        scale = 1.0 if self.settings.scaler is None else self.settings.scaler.get_scale()
        return (examples if self.settings.loss_reduction == "mean" else 1.0) / scale

    def warn_once(self, message: str | None) -> None:
        if message and message not in self._said:
            self._said.add(message)
            warn(message)

    @property
    def closed(self) -> bool:
        return self.recorder.closed

    def close(self) -> None:
        self.recorder.close()

    def __del__(self) -> None:
        if "recorder" in vars(self):
            self.close()


def _weakly(method: Callable[..., None] | None) -> Callable[..., None]:
    reference = None if method is None else weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if reference is not None and (alive := reference()) is not None:
            alive(*arguments)

    return call
