"""`FactorCollector`, which turns a net's passes into statistics for training and for `fit`."""

import weakref
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.profiler import record_function

from ekfac.capture.accumulator import GramAccumulator
from ekfac.capture.checks import Findings
from ekfac.capture.pass_log import PassLog
from ekfac.capture.ranks import gradient_signature, pool, shared_description
from ekfac.capture.recorder import Recorder
from ekfac.capture.sampled_fisher import Sampler
from ekfac.capture.side_pass import REENTRANT
from ekfac.distributed.group import ANOTHER_RANK, RankGroup
from ekfac.distributed.shards import device_of, refuse_deepspeed, refuse_fsdp1
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.linalg.precision import is_below_overflow, read_together
from ekfac.messages import warn
from ekfac.options import Settings
from ekfac.skips import Skips, gradient_overflow_ratio
from ekfac.statistics.batch import Batch, Recording
from ekfac.statistics.calls import Pass


class Collected(NamedTuple):
    """The passes that are in `.grad`. All fields but `is_first` are the same on every rank."""

    batches: dict[Block, Batch]  # It has the blocks that have rows on some rank.
    examples: float
    with_gradient: set[Block]
    gradients_agree: bool  # It is True if the ranks have averaged their gradients.
    flags: list[bool]  # These are the caller's flags. Each is set if it was on any rank.
    is_first: bool  # It is True on the first step with statistics since the blocks changed.


class FactorCollector:
    """Owns the hooks and the log of passes. Call `arm` before a step's passes and `take` after.

    Args:
        seed: The seed of the sampled targets. By default it follows `torch.manual_seed`.
        on_change: A bound method, which is called after the blocks have changed.
        on_pass: A bound method, which is given each pass when a backward pass through it ends.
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
        self._counting, self._warned = False, set[str]()
        self._ranks: RankGroup | None = None
        # The net's hooks keep the log alive. The references back are weak, so that dropping the
        # preconditioner still removes the hooks.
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
        """What the first step's checks have found so far. Setting it to None ends them."""
        return self.recorder.model_hooks.findings

    @findings.setter
    def findings(self, findings: Findings | None) -> None:
        self.recorder.model_hooks.findings = findings

    def follow(self, in_forward: bool = False) -> None:
        """Finds the blocks again and moves the hooks, if modules or parameters have changed."""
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
        """Records the coming passes for these blocks, and for no others.

        Args:
            counting: Whether the number of examples and the loss's scale are needed. All layers
                then report their calls, since any of them may be the one that shows the batch size.
            early: Whether only the Kronecker factors are needed. See `GramAccumulator`.
        """
        self._counting = counting
        self.accumulator.early = early and self.settings.stats_examples is None
        self.recorder.arm({block for block in blocks if block.watched}, counting)

    def join(self, description: Mapping[str, Any] = {}) -> RankGroup:
        """Returns the ranks. The first call checks that all have the same set-up and `description`.

        This is not done in the constructor, because trainers create the process group late.
        """
        if self._ranks is None:
            refuse_fsdp1(self.index.net.parameters())
            refuse_deepspeed(self.index.net)
            parameter = next(self.index.net.parameters())
            ranks = RankGroup(self.settings.process_group, device_of(parameter))
            ranks.require_equal(
                shared_description(self.settings, self.index.blocks) | dict(description)
            )
            self.sampler.resume(ranks.gather(self.sampler.seed)[0])
            self._ranks = ranks
        return self._ranks

    def take(
        self,
        blocks: list[Block],
        gradients: Mapping[int, Tensor],
        flags: Callable[[], list[bool]] = list,
        check: Callable[[Findings | None], list[str]] = lambda _: [],
    ) -> Collected | None:
        """Returns the blocks' batches, or None if there is no gradient or anything is not finite.

        It normally makes one host sync and one collective.

        Args:
            gradients: Each `.grad`, by the `id` of its parameter.
            flags: Returns booleans that are to be combined over the ranks. It runs after the sync.
            check: Returns error messages. If any rank has one, all of them raise.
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
            signature=gradient_signature(moving.values()) if ranks.size > 1 else 0,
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
            named = (
                (name, parameter.grad) for name, parameter in self.index.net.named_parameters()
            )
            self.sampler.forget_evidence()
            self.skips.skipped(named, self.settings.scaler is not None)
        if bad or not present:
            return None
        self.skips.taken()
        if findings is not None:
            self.findings = None
        gain = self.gain(pooled.examples / ranks.size) if pooled.counts else 1
        batches = {b: recording.batch(b, counts, gain) for b, counts in pooled.counts.items()}
        return Collected(
            batches, pooled.examples, pooled.marked, pooled.agree, asked, bool(findings)
        )

    def _settle(
        self, blocks: list[Block], gradients: Collection[Tensor]
    ) -> tuple[Recording, dict[Block, tuple[float, ...]], bool]:
        """Returns this rank's passes, each block's row counts, and whether all is finite."""
        log = self.log

        def recorded() -> Recording:
            return Recording(log.passes, log.measurable(blocks), log.sums)

        log.forget_removed()
        recording, calls, own = recorded(), log.size, gradient_overflow_ratio(gradients)
        values = log.settle([*own, *recording.device_scalars()])
        finite, answers = is_below_overflow(values[: len(own)]), values[len(own) :]
        if log.size != calls:  # Some passes have turned out to be cleared, so count again.
            recording = recorded()
            answers = read_together(recording.device_scalars())
        rows, has_sums = recording.read_counts(answers)
        return recording, rows, finite and has_sums

    def gain(self, examples: float) -> float:
        """Returns the factor from a recorded output gradient to that of an example's own loss."""
        return 1 if self.settings.likelihood else self.loss_gain(examples)

    def loss_gain(self, examples: float) -> float:
        """Returns the factor that undoes the loss's mean over `examples`, and any loss scale."""
        scale = 1.0 if self.settings.scaler is None else self.settings.scaler.get_scale()
        return (examples if self.settings.loss_reduction == "mean" else 1.0) / scale

    def warn_once(self, message: str | None) -> None:
        if message and message not in self._warned:
            self._warned.add(message)
            warn(message)

    @property
    def closed(self) -> bool:
        return self.recorder.closed

    def close(self) -> None:
        """Removes all hooks."""
        self.recorder.close()

    def __del__(self) -> None:
        if "recorder" in vars(self):
            self.close()


def _weakly(method: Callable[..., None] | None) -> Callable[..., None]:
    """Returns a function that calls a bound method for as long as its object is alive."""
    reference = None if method is None else weakref.WeakMethod(method)

    def call(*arguments: Any) -> None:
        if reference is not None and (alive := reference()) is not None:
            alive(*arguments)

    return call
