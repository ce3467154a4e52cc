"""How many steps make an epoch, from the examples that come again at refreshes.

It is capture and recapture: if an epoch has n steps, a batch meets 1/n of those remembered.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from ekfac.distributed.group import RankGroup
from ekfac.linalg.precision import read_together
from ekfac.statistics.calls import Pass

_TAGS_A_STEP, _MOST_TAGS = 64, 1024
_MEMORY = 0.7  # the weight of the old counts at a refresh
# Drawn with replacement, 1 / (2 n) of a batch are twins. Three times that means common inputs, such
# as short contexts, whose targets may well be new.
_MOST_TWINS = 1.5


def tags_in(passes: Sequence[Pass], ranks: RankGroup) -> list[int]:
    """A step's smallest, which are the same however its batch is split. Every rank must ask."""
    calls = {call.net_call: None for each in passes for of in each.calls.values() for call in of}
    found = read_together([call.tags for call in calls if call.tags is not None])
    mine = sorted(map(int, found))[:_TAGS_A_STEP]
    return sorted(tag for each in ranks.gather(mine) for tag in each)[:_TAGS_A_STEP]


@dataclass
class Repeats:
    """What is remembered of the examples.

    Attributes:
        first_seen: The step of each tag, oldest first.
        remembered, met: Running means of how many there were, and how many a batch had.
        twins: A running mean of the share of a batch that repeats the same batch.
        period: The steps after which whole batches come again, if they do. Refreshes may fall in
            step with such data, and so meet it far too often.
    """

    first_seen: dict[int, int] = field(default_factory=dict)
    remembered: float = 0.0
    met: float = 0.0
    twins: float = 0.0
    period: int = 0

    def note(self, tags: list[int], step: int) -> None:
        distinct = dict.fromkeys(tags, step)
        earlier = [self.first_seen[tag] for tag in distinct if tag in self.first_seen]
        if len(earlier) == len(distinct) > 1 and len(set(earlier)) == 1:
            self.period = math.gcd(self.period, step - earlier[0])
        self.remembered += (1 - _MEMORY) * (len(self.first_seen) - self.remembered)
        self.met += (1 - _MEMORY) * (len(earlier) - self.met)
        self.twins += (1 - _MEMORY) * (1 - len(distinct) / len(tags) - self.twins if tags else 0)
        new = {tag: step for tag in distinct if tag not in self.first_seen}
        self.first_seen = dict(list((self.first_seen | new).items())[-_MOST_TAGS:])

    @property
    def epoch(self) -> float:
        """In steps. It is infinite if the examples are fresh, for all that is known."""
        steps = max(self.remembered / self.met if self.met else math.inf, self.period)
        return math.inf if self.twins > _MOST_TWINS / steps else steps
