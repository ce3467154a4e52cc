"""Noticing what the user has written into the net, by its values.

A step checks the parameters that it moves, on the device. All else is compared here, when the mean
is about to be used or the plan to be replaced.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ekfac.fingerprint import fingerprints
from ekfac.linalg.precision import read_together
from ekfac.optim.autokfac.running_statistics import Statistic
from ekfac.saved import count, each, listed, optional, read


class Mark(NamedTuple):
    """What is remembered of a tensor. With no fingerprint, any values will do."""

    fingerprint: int | None = None
    batches: int | None = None


Marks = dict[str, Mark]


class Sight(NamedTuple):
    """The tensors that the mean belongs with, by name.

    Attributes:
        parameters: All of the net's. Those that are free to change are None.
        buffers: Those that have no mean.
        stepped: Those that the plan moves, under the names that they had when it was made.
        last_statistics: The plan's copies, as the last step left them.
    """

    parameters: Mapping[str, Tensor | None]
    buffers: Mapping[str, Tensor]
    statistics: Mapping[str, Statistic]
    stepped: Mapping[str, Tensor]
    last_statistics: Mapping[str, Statistic]


@dataclass
class Seen:
    """The net as the optimiser last left it, except for what the plan has changed since."""

    marks: Marks = field(default_factory=dict)

    def remember(self, sight: Sight) -> None:
        stepped = dict.fromkeys(sight.stepped, Mark())  # whose sums the plan has
        self.marks = _marks(_unstepped(sight), sight.statistics) | stepped

    def edited(self, sight: Sight, after_a_pass: bool) -> set[str]:
        """The names of the tensors that have come, gone or been written to."""
        if not self.marks:
            return set()
        now = _marks(_unstepped(sight), sight.statistics)
        replaced = {n: t for n, t in sight.stepped.items() if sight.parameters.get(n) is not t}
        last = _marks(replaced, sight.last_statistics)
        then = self.marks | last
        names = {*sight.parameters, *sight.buffers, *sight.statistics}
        found = (names ^ then.keys()) | self._edited_between_steps(sight, last)
        for name in now.keys() & then.keys():
            is_uncounted = name in sight.statistics and now[name].batches is None
            if _is_edit(then[name], now[name]) and not (is_uncounted and after_a_pass):
                found.add(name)
        return found

    def _edited_between_steps(self, sight: Sight, last: Marks) -> set[str]:
        """Of frozen statistics. Others are soon measured again, whatever was written."""
        frozen = (name for name, each in sight.last_statistics.items() if each.is_frozen)
        return {name for name in frozen if _is_edit(self.marks.get(name, Mark()), last[name])}

    def save(self, sight: Sight) -> str:
        """In JSON, since torch's checkpoints want the keys that a fresh optimiser's state has."""
        last = _marks(sight.stepped, sight.last_statistics)
        for name in self._edited_between_steps(sight, last):
            del last[name]
        return json.dumps(self.marks | last, sort_keys=True)

    @classmethod
    def read(cls, where: str, saved: Any) -> "Seen":
        try:
            rows = read(json.loads(saved), each(listed(optional(count))), where)
            return cls({name: Mark(*numbers) for name, numbers in rows.items()})
        except (json.JSONDecodeError, TypeError) as error:
            raise ValueError(f"{where} is damaged: use an earlier checkpoint") from error


def _unstepped(sight: Sight) -> dict[str, Tensor | None]:
    named = {**sight.parameters, **sight.buffers}.items()
    return {name: t for name, t in named if t is None or sight.stepped.get(name) is not t}


def _is_edit(then: Mark, now: Mark) -> bool:
    """A pass changes running statistics too, but counts its batch."""
    if None in (then.fingerprint, now.fingerprint) or then.fingerprint == now.fingerprint:
        return False
    return then.batches is None or now.batches is None or now.batches <= then.batches


def _marks(parameters: Mapping[str, Tensor | None], statistics: Mapping[str, Statistic]) -> Marks:
    tensors = {name: tensor for name, tensor in parameters.items() if tensor is not None}
    found = fingerprints(tensors | {name: values for name, (values, _, _) in statistics.items()})
    counters = {
        name: counter
        for name, (_, counter, _) in statistics.items()
        if counter is not None and found[name] is not None
    }
    batches = dict(zip(counters, map(int, read_together(list(counters.values()))), strict=True))
    return {name: Mark(found.get(name), batches.get(name)) for name in (*parameters, *statistics)}
