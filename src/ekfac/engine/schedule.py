"""When statistics are taken, and when they are decomposed."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager

from ekfac.capture.recorder import Recorder
from ekfac.layers.block import Block
from ekfac.options import Settings
from ekfac.states.base import BaseState

# Takes a step, counted from 0, and `update_freq`, and says whether the step is a refresh.
Rhythm = Callable[[int, int], bool]


def evenly(step: int, update_freq: int) -> bool:
    return step % update_freq == 0


class Schedule:
    """Owns the step count, what is overdue and whether to track, and keeps the hooks in line."""

    def __init__(
        self, states: Mapping[Block, BaseState], recorder: Recorder, rhythm: Rhythm, counts: bool
    ) -> None:
        self._states, self._recorder, self._rhythm = states, recorder, rhythm
        self._counts = counts  # whether the method needs the number of examples
        self._settings = Settings()
        self._steps = 0
        self._overdue = set(states)  # those that missed a refresh, or never had one
        self._tracking = True
        self._paused_by: weakref.ref[object] | None = None

    @property
    def steps(self) -> int:
        return self._steps

    @property
    def tracking(self) -> bool:
        return self._tracking

    def is_overdue(self, block: Block) -> bool:
        return block in self._overdue or not self._states[block].life.ready

    @property
    def refreshes(self) -> bool:
        """Whether the coming step is a refresh for every block."""
        return self._rhythm(self._steps, self._settings.update_freq)

    def due(self, forced: bool = False) -> set[Block]:
        """The blocks that the coming step refreshes, if it has their statistics."""
        if forced or self.refreshes:
            return set(self._states)
        return set(filter(self.is_overdue, self._states))

    @contextmanager
    def changing(self) -> Iterator[None]:
        """Plans the coming step afterwards, whatever happened to the blocks and states inside."""
        try:
            yield
        finally:
            self._plan()

    def advance(self, missed: set[Block]) -> None:
        """Counts a step that learned. The estimator calls it, and `postpone`, in `changing`."""
        self._steps += 1
        self._overdue, self._paused_by = missed, None

    def postpone(self, missed: set[Block]) -> None:
        self._overdue = missed

    def restart(self, steps: int = 0, fresh: Collection[Block] = ()) -> None:
        self._steps, self._overdue = steps, set(self._states).difference(fresh)
        self.pause(None)

    def configure(self, settings: Settings) -> None:
        self._settings = settings
        self._plan()

    def track(self, tracking: bool) -> None:
        self._tracking = tracking
        self._plan()

    def pause(self, owner: object | None) -> None:
        """Spares the recording while `owner` steps without learning. None ends the pause.

        It also ends when the owner is dropped, or when anyone takes a step that learns.
        """
        self._paused_by = None if owner is None else weakref.ref(owner, lambda _: self.pause(None))
        self._plan()

    def _plan(self) -> None:
        """Tells the hooks what the coming step needs."""
        if not self._tracking or self._paused_by is not None:
            self._recorder.plan((), counting=False)
            return
        due, stats_step = self.due(), self._steps % self._settings.stats_freq == 0
        recording = {
            block
            for block, state in self._states.items()
            if block.watched
            and not block.disabled
            and (block in due or state.wants_statistics(stats_step))
        }
        # Any layer may be the first one called, which tells the others the batch's size.
        counting = any(block.objection is None for block in recording) or any(
            state.wants_gradients() for state in self._states.values()
        )
        self._recorder.plan(recording, counting and self._counts)
