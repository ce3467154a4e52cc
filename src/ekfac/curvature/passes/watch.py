"""Hooking a trained net for as long as it is examined, and keeping FSDP2's ranks in step."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from enum import IntEnum, auto
from functools import cached_property
from typing import Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ekfac.capture.checks import oom_hint
from ekfac.capture.collector import FactorCollector
from ekfac.capture.isolation import UNCOMPILED, eval_mode, reserved, same_buffers
from ekfac.curvature.data.batches import LoaderBatch
from ekfac.distributed.group import ANOTHER_RANK, RankGroup
from ekfac.distributed.shards import device_of, is_sharded
from ekfac.layers.discovery import unwrap
from ekfac.layers.index import LayerIndex
from ekfac.linalg.precision import without_autocast
from ekfac.messages import listed
from ekfac.options import Settings
from ekfac.runtime import outside_inference_mode


class NextPass(IntEnum):
    """What a rank wants to do next. If the ranks differ, the lowest value goes first."""

    RAISE = auto()
    PART = auto()  # A forward pass on part of a batch. If the net refuses it, it must on all ranks.
    WHOLE = auto()
    FROM_OUTPUTS = auto()  # The two kinds of backward pass may reach different layers.
    FROM_LOSS = auto()
    FINISH = auto()


class StandIn(Protocol):
    """A forward pass that this rank made on another rank's batch."""

    def dummy_backward(self, wanted: NextPass) -> None: ...


class Lockstep:
    """Makes all of FSDP2's ranks run the same sequence of passes.

    FSDP2 gathers weights during every pass, so no rank can make one alone. Yet the ranks' shards of
    the data differ in length, and a sweep adds trial passes as its batches call for them. So each
    rank announces its next pass, and those that do not need such a pass run a dummy one on a
    borrowed batch. Without FSDP2 it does nothing.
    """

    def __init__(self, net: nn.Module, ranks: RankGroup) -> None:
        self._net, self._ranks = net, ranks
        self.is_needed = ranks.size > 1 and any(map(is_sharded, net.parameters()))
        self._run: Callable[[LoaderBatch], StandIn] | None = None
        self._stand_in: StandIn | None = None
        self._is_broken = False  # Whether the ranks have lost step with each other.

    @contextmanager
    def together(self, run: Callable[[LoaderBatch], StandIn]) -> Iterator[None]:
        """Wraps passes that differ from rank to rank. An error on one rank is raised on all.

        Args:
            run: It makes a dummy forward pass on a batch.
        """
        if not self.is_needed:
            with self._ranks.at_own_pace():
                yield
            return
        self._run = run
        try:
            yield
            self.wait(NextPass.FINISH, None)
        except Exception:
            if not self._is_broken:
                self._ranks.gather((NextPass.RAISE, False))
            raise
        finally:
            self._run = self._stand_in = None

    @contextmanager
    def forward(self, item: LoaderBatch) -> Iterator[None]:
        """Wraps a call of the net, and resets FSDP2 if that raises."""
        try:
            yield
        except Exception:
            self._is_broken |= self.is_needed and not item.is_part
            # Only FSDP2's root has this, in a new torch.
            with suppress(AttributeError, RuntimeError):
                self._net.reset_iter_state()  # type: ignore[operator]
            raise

    def wait(self, wanted: NextPass, item: LoaderBatch | None) -> None:
        """Runs dummy passes until all ranks are about to make the `wanted` one."""
        while self._run is not None:
            if self._is_broken:
                raise RuntimeError(ANOTHER_RANK)
            votes = self._ranks.gather((wanted, self._stand_in is not None))
            chosen = min(other for other, _ in votes)
            leader = [other for other, _ in votes].index(chosen)
            have_graphs = [has_graph for other, has_graph in votes if other != chosen]
            if chosen == NextPass.RAISE:
                self._is_broken = True
            # All ranks want the same pass.
            elif not have_graphs:
                break
            # Some rank needs a dummy forward pass first, so the leader lends its batch.
            elif chosen <= NextPass.WHOLE or not all(have_graphs):
                batch = self._shared(item, leader)
                if wanted == chosen <= NextPass.WHOLE:
                    break
                self._stand_in = None
                # If a borrowed batch fails, the rank that owns it reports the error.
                errors = [Exception] if chosen <= NextPass.WHOLE else []
                with self._unannounced() as run, suppress(*errors):
                    self._stand_in = run(batch)
            elif wanted == chosen:
                break
            elif self._stand_in is not None:
                with self._unannounced():
                    self._stand_in.dummy_backward(chosen)
        self._stand_in = None

    def _shared(self, item: LoaderBatch | None, leader: int) -> LoaderBatch:
        """Returns the batch of the rank `leader`, on this rank's device."""
        mine = item.to(torch.device("cpu")) if item and leader == self._ranks.rank else None
        theirs = self._ranks.gather(mine)[leader]
        assert theirs is not None
        return theirs.to(device_of(next(self._net.parameters())))

    @contextmanager
    def _unannounced(self) -> Iterator[Callable[[LoaderBatch], StandIn]]:
        """Suspends `wait` during a dummy pass."""
        run, self._run = self._run, None
        assert run is not None
        try:
            yield run
        finally:
            self._run = run


class Watch(FactorCollector):
    """A collector that records every layer's calls. Their gradients come from side passes.

    Args:
        purpose: The name of the user's call, which all ranks must agree on.
    """

    def __init__(self, net: nn.Module, settings: Settings, purpose: str) -> None:
        index = LayerIndex(net, settings)
        index.require_blocks()
        if all(block.skip_reason for block in index.blocks):
            raise ValueError(
                "every supported layer of the net is frozen: call requires_grad_() on those that "
                "the curvature is to cover"
            )
        super().__init__(index, settings, on_change=self._arm_all)
        self.net, self._purpose = index.net, purpose
        self.recorder.is_examining = True
        self._arm_all()

    def _arm_all(self) -> None:
        self.arm(self.index.blocks, counting=True)

    @property
    def ranks(self) -> RankGroup:
        return self.join({"class": self._purpose})

    @cached_property
    def lockstep(self) -> Lockstep:
        return Lockstep(self.net, self.ranks)


@contextmanager
def watching(net: nn.Module, settings: Settings, purpose: str) -> Iterator[Watch]:
    """Yields a `Watch` on the net in `eval()`, and afterwards leaves the net as it was found.

    The caller's autocast, inference mode and compilation are off inside.
    """
    net = unwrap(net)
    if names := [name for name, p in net.named_parameters() if not is_lazy(p) and p.is_inference()]:
        raise ValueError(
            f"autograd cannot reach {listed('parameter', names)}, made under inference_mode: build "
            "and move the net outside it"
        )
    with (
        reserved(net) as modules,
        outside_inference_mode(),
        without_autocast(),
        closing(Watch(net, settings, purpose)) as watch,
        same_buffers(modules),
        eval_mode(modules),
        UNCOMPILED,
        oom_hint(watch.index.blocks),
    ):
        yield watch
