"""Measuring accumulated passes as they end, so that memory does not grow with their number."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ekfac.capture.batch import Counts, Recording
from ekfac.capture.calls import Pass, Sums
from ekfac.capture.chunks import Rows
from ekfac.capture.condenser import LEAST_ELEMENTS
from ekfac.capture.ledger import Ledger
from ekfac.engine.method import Method
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.states.base import BaseState

_STATISTICS, _HEAD = "statistics", "head"


@dataclass(frozen=True)
class Folder:
    """Moves calls from the ledger's passes to its sums, and hands out both together."""

    ledger: Ledger
    method: Method

    def fold(
        self, ended: Pass, state_for: Callable[[Block], tuple[BaseState, bool] | None]
    ) -> None:
        """`state_for` gives a block's state and whether it is due, or None to leave the block."""
        recordings: dict[Pass, Recording] = {}
        for block in ended.calls:
            passes = self._foldable(block, ended)
            if not passes or (found := state_for(block)) is None:
                continue
            state, due = found
            if not state.stackable or (due and state.remeasured()):  # it needs the new basis
                continue
            for entry in passes:
                # One recording for a pass, so that layers with one input share its Gram matrix.
                recording = recordings.setdefault(entry, Recording([entry], ()))
                with full_precision(block.device):
                    self._fold(block, entry, state, recording)

    def _foldable(self, block: Block, ended: Pass) -> list[Pass]:
        """The passes whose calls are complete, if they take more room than their sums would."""
        passes, held = [], 0
        for entry in self.ledger.passes:
            calls = entry.calls.get(block, ())
            if (entry is ended and self.method.shows_calls) or not calls:
                continue
            if all(call.final and call.x is not None and call.intact for call in calls):
                passes.append(entry)
                held += sum(t.numel() for c in calls for t in (c.x, c.gy) if t is not None)
        shape = block.shape
        if shape is None or held < LEAST_ELEMENTS:
            return []
        room = math.prod(shape.input_factor) + math.prod(shape.output_factor)
        return passes if held >= room or block in self.ledger.sums else []

    def _fold(self, block: Block, entry: Pass, state: BaseState, recording: Recording) -> None:
        calls = entry.calls[block]
        if state.settings.likelihood is not None and any(call.sampled is None for call in calls):
            return  # the step will say what is wrong
        batch = replace(recording.batch(block, Counts(), 1), rows=Rows(block, [entry]))
        sums = state.remeasure(batch, True) if state.remeasured() else state.measure(batch)
        if (padding := batch.rows.padding()) is not None:
            sums["padding"] = padding
        self.ledger.add_sums(block, entry, _STATISTICS, sums)
        if self.method.measure_head is not None and block is entry.last:
            head = self.method.measure_head(Rows(block, [entry], sampled=False))
            self.ledger.add_sums(block, entry, _HEAD, head)
        for index, call in enumerate(calls):
            call.folded = (0, 0) if index else batch.rows.held_counts()
            call.let_go()

    def earlier(self) -> dict[Block, Sums]:
        return {block: sums[_STATISTICS] for block, sums in self.ledger.sums.items()}

    def head(self, recording: Recording) -> tuple[Block, Sums] | None:
        """The layer that was called last, and what the method measures of it."""
        passes, measure = self.ledger.passes, self.method.measure_head
        block = passes[-1].last if passes else None
        if measure is None or block is None or block not in recording.rows:
            return None
        held = measure(Rows(block, passes, sampled=False))
        for name, total in self.ledger.sums.get(block, {}).get(_HEAD, {}).items():
            held[name] += total
        return block, held
