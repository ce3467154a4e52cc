"""FSDP2's ranks gather weights during every pass, so none can make one alone.

Yet their shares differ in length, and a sweep makes trials as its batches call for them. So each
rank announces its next pass, and those that have no such pass to make stand in for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum, auto
from typing import Protocol

import torch
from torch import nn

from ekfac.curvature.items import Item
from ekfac.distributed.group import ANOTHER_RANK, RankGroup
from ekfac.distributed.shards import device_of, is_sharded


class Wish(IntEnum):
    """What a rank would do next. The lowest goes first."""

    RAISE = auto()
    PART = auto()  # a net may refuse a part of a batch, and then it has to on all ranks
    WHOLE = auto()
    FROM_OUTPUTS = auto()  # the two backward passes may reach different layers
    FROM_LOSS = auto()
    FINISH = auto()


class StandIn(Protocol):
    """A forward pass of another rank's batch."""

    def backward_in_vain(self, wish: Wish) -> None: ...


class Lockstep:
    """Unless the net is sharded over several ranks, it holds up no pass."""

    def __init__(self, net: nn.Module, ranks: RankGroup) -> None:
        self._net, self._ranks = net, ranks
        self.is_needed = ranks.size > 1 and any(map(is_sharded, net.parameters()))
        self._run: Callable[[Item], StandIn] | None = None
        self._stand_in: StandIn | None = None
        self._is_broken = False  # whether the ranks can no longer count on meeting

    @contextmanager
    def together(self, run: Callable[[Item], StandIn]) -> Iterator[None]:
        """Around passes that differ from rank to rank. An error on one is raised on all."""
        if not self.is_needed:
            with self._ranks.at_own_pace():
                yield
            return
        self._run = run
        try:
            yield
            self.wait(Wish.FINISH, None)
        except Exception:
            if not self._is_broken:
                self._ranks.gather((Wish.RAISE, False))
            raise
        finally:
            self._run = self._stand_in = None

    @contextmanager
    def forward(self, item: Item) -> Iterator[None]:
        """Around a call of the net, which has waited its turn."""
        try:
            yield
        except Exception:
            self._is_broken |= self.is_needed and not item.is_part
            with suppress(AttributeError, RuntimeError):  # only FSDP2's root has it, in a new torch
                self._net.reset_iter_state()  # type: ignore[operator]
            raise

    def wait(self, wish: Wish, item: Item | None) -> None:
        """Returns when all ranks are about to make such a pass."""
        while self._run is not None:
            if self._is_broken:
                raise RuntimeError(ANOTHER_RANK)
            votes = self._ranks.gather((wish, self._stand_in is not None))
            chosen = min(other for other, _ in votes)
            leader = [other for other, _ in votes].index(chosen)
            have_graphs = [has_graph for other, has_graph in votes if other != chosen]
            if chosen == Wish.RAISE:
                self._is_broken = True
            elif not have_graphs:
                break
            elif chosen <= Wish.WHOLE or not all(have_graphs):
                batch = self._shared(item, leader)
                if wish == chosen <= Wish.WHOLE:
                    break
                self._stand_in = None
                # If a batch that is new to the net fails, the rank whose it is will say so.
                errors = [Exception] if chosen <= Wish.WHOLE else []
                with self._unannounced() as run, suppress(*errors):
                    self._stand_in = run(batch)
            elif wish == chosen:
                break
            elif self._stand_in is not None:
                with self._unannounced():
                    self._stand_in.backward_in_vain(chosen)
        self._stand_in = None

    def _shared(self, item: Item | None, leader: int) -> Item:
        mine = item.to(torch.device("cpu")) if item and leader == self._ranks.rank else None
        theirs = self._ranks.gather(mine)[leader]
        assert theirs is not None
        return theirs.to(device_of(next(self._net.parameters())))

    @contextmanager
    def _unannounced(self) -> Iterator[Callable[[Item], StandIn]]:
        run, self._run = self._run, None
        assert run is not None
        try:
            yield run
        finally:
            self._run = run
