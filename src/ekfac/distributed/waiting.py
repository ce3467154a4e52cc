"""Reporting which ranks are late, and waiting for slow ones without a collective's timeout.

A collective cannot tell who is missing, and NCCL aborts one that has waited for ten minutes. The
process group's key-value store has neither limit. A background thread writes to it what this rank
is doing, but only once that has gone on for seconds, so an ordinary step never touches the store.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch.distributed as dist

from ekfac._torch import default_store
from ekfac.messages import warn

_TICK = 2.0  # The background thread wakes at this interval, in seconds.
# A wait is noted in the store after the first of these, and the user is told after the second.
_TICKS_BEFORE_NOTICE, _TICKS_BEFORE_WARNING = 2, 15
_TICKS_OF_SILENCE = 10  # After so many without a heartbeat, the collective takes over the waiting.
_ADVICE = "Every rank must make the same calls. To work on one rank alone, pass process_group=False"


@dataclass(eq=False)
class _Activity:
    """Something that this rank is in the middle of: its own work, or a wait for the others."""

    monitor: "WaitMonitor"
    is_work: bool
    ticks: int = 0


_activities: list[_Activity] = []
_lock = threading.Lock()  # It guards `_activities` and `_watcher`.
_watcher: threading.Thread | None = None


class WaitMonitor:
    """Keeps track of which ranks of a group are at work, and which are waiting.

    Args:
        members: Each rank's number in the default group.
    """

    def __init__(self, members: list[int]) -> None:
        self._members, self._rank = members, dist.get_rank()

    def _add(self, key: str, amount: int = 0) -> int:
        """Adds to a counter and returns it. Unlike `get`, this does not block on a missing key."""
        return default_store().add(f"ekfac/{hash(tuple(self._members))}/{key}", amount)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """Wraps a wait for the other ranks. If it lasts, a warning names those that are late."""
        activity = _Activity(self, is_work=False)
        try:
            with _watched(activity):
                yield
        except RuntimeError as error:  # The wait has timed out, or another rank has ended.
            error.add_note(f"Rank {self._rank} was waiting for the other ranks. {_ADVICE}")
            raise
        finally:
            if activity.ticks >= _TICKS_BEFORE_NOTICE:
                with suppress(RuntimeError):  # The store disappears when its host exits.
                    self._add(f"waiting/{self._rank}", -1)

    @contextmanager
    def at_own_pace(self, meeting: str) -> Iterator[None]:
        """Wraps work that has no collectives, and then waits until all ranks have done theirs.

        It waits for as long as some rank is still at work, whether or not this one has raised. If
        one has died instead, the next collective reports that.

        Args:
            meeting: A name that is the same on every rank, and that the store has not seen.
        """
        try:
            with _watched(_Activity(self, is_work=True)):
                yield
        except Exception:
            self._meet(meeting)
            raise
        self._meet(meeting)

    def _meet(self, meeting: str) -> None:
        """Polls the store until all ranks have arrived, or until their heartbeats stop."""
        with self.waiting(), suppress(RuntimeError):
            finished, heartbeats, heard, pause = self._add(meeting, 1), 0, time.monotonic(), 1e-3
            while finished < len(self._members):
                time.sleep(pause := min(1.5 * pause, _TICK / 10))
                if heartbeats != (heartbeats := self._add("heartbeats")):
                    heard = time.monotonic()
                elif time.monotonic() - heard > _TICKS_OF_SILENCE * _TICK:
                    return
                finished = self._add(meeting)

    def tick(self, activity: _Activity) -> str | None:
        """Publishes an ongoing activity in the store, and returns a warning if one is due."""
        activity.ticks += 1
        if activity.is_work:
            self._add("heartbeats", 1)
        elif activity.ticks == _TICKS_BEFORE_NOTICE:
            self._add(f"waiting/{self._rank}", 1)
        elif activity.ticks == _TICKS_BEFORE_WARNING:
            late = [str(rank) for rank in self._members if not self._add(f"waiting/{rank}")]
            who = f"rank{'s' * (len(late) > 1)} {', '.join(late)}" if late else "a collective"
            return (
                f"rank {self._rank} has waited {activity.ticks * _TICK:.0f} seconds for {who}, and "
                f"goes on waiting. A rank with more data takes longer. {_ADVICE}"
            )
        return None


@contextmanager
def _watched(activity: _Activity) -> Iterator[None]:
    """Shows an activity to the background thread, which it starts if need be."""
    global _watcher
    with _lock:
        _activities.append(activity)
        if _watcher is None or not _watcher.is_alive():
            _watcher = threading.Thread(target=_watch, name="ekfac-waiting", daemon=True)
            _watcher.start()
    try:
        yield
    finally:
        with _lock:
            _activities.remove(activity)


def _watch() -> None:
    """Runs in the background, until it finds nothing to watch."""
    global _watcher
    while True:
        time.sleep(_TICK)
        messages = []
        with _lock, suppress(RuntimeError):
            if not _activities:
                _watcher = None
                return
            messages = [each.monitor.tick(each) for each in _activities]
        for message in filter(None, messages):
            try:
                warn(message)
            except Warning:  # A filter has made it an error, which would only end this thread.
                print(message, file=sys.stderr, flush=True)
