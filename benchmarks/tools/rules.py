"""The rules of AutoKFAC, and for each the patches that take it out."""

import math
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

from ekfac.linalg import eigenbasis
from ekfac.linalg.eigenbasis import Basis
from ekfac.optim.autokfac import averaging, buckets, refresh, step_size, update


class Rule(NamedTuple):
    patches: list  # Each is an object, the name of an attribute, and the value that it gets.
    has_cost: bool = False  # Whether the rule changes the time that a step takes.
    contestant: str = "AutoKFAC"  # Some rules act only on a script's own rate and decay.


def unchanged(x, *_):
    return x


def without_floor(*arguments, rates=step_size.rates):
    own, floor = rates(*arguments)
    return own, floor * 0


def never(*_):
    pass


STANDARD_BASIS = [
    (Basis, "rotate", lambda self, x, back=False: x),
    (Basis, "observe", never),
    (refresh, "_refresh_bases", lambda *_: True),
]
RULES = {
    "curvature": Rule([*STANDARD_BASIS, (update, "_DAMPING", 1e9)], True),
    "eigenbases": Rule(STANDARD_BASIS, True),
    "leading-eigenvectors": Rule([(eigenbasis, "_WIDEST_WHOLE", 1024)], True),
    "rare-refreshes": Rule([(eigenbasis, "is_due", lambda steps, _: steps % 4 == 0)], True),
    "newton-schulz": Rule([(buckets, "_WIDEST_NEWTON_SCHULZ", 0)], True),
    "orthogonalisation": Rule([(update, "_orthogonalised", unchanged)], True),
    "nystrom": Rule([(buckets, "_WIDEST_NEWTON_SCHULZ", math.inf)], True),
    "bfloat16": Rule([(buckets, "fastest_dtype", lambda matrices: matrices.dtype)], True),
    "row-power": Rule([(step_size, "_NOISY_ROW_POWER", 0)]),
    "measured-power": Rule(
        [(step_size, "_NOISY_ROW_POWER", -0.5), (step_size, "_QUIET_TURNING", 1e6)]
    ),
    "average": Rule([(averaging, "_RECENCY", 1e30)]),
    "warm-up": Rule([(step_size, "_WARM_UP", 1)]),
    "decay": Rule([(step_size, "_HORIZON", 1e9)]),
    "trust-region": Rule([(step_size, "_MIN_LIMIT", 1)]),
    "wide-head": Rule([(step_size, "_WIDE_HEAD", 0)]),
    "small-weights": Rule([(step_size, "_MIN_OF_USUAL", 1)]),
    "large-weights": Rule([(step_size, "_MIN_OF_OWN", 0), (step_size, "_LARGE_VECTOR", math.inf)]),
    "least-fan-in": Rule([(step_size, "_MIN_FAN_IN", 1)]),
    "table-rate": Rule([(step_size, "_HIGHEST_RATE", step_size._VECTOR_RATE)]),
    "vocabulary": Rule([(step_size, "is_vocabulary", never)]),
    "calm": Rule([(step_size, "_MIN_CALM", 1)]),
    "calm-memory": Rule([(step_size, "_LONGEST_MEMORY", 1)]),
    "turning": Rule([(step_size, "_MIN_MOMENTUM", 1)]),
    "low-beta": Rule([(step_size, "_CAUTION", 0)], contestant="swap"),
    "floor": Rule([(step_size, "rates", without_floor)], contestant="swap"),
    "decay-support": Rule([(step_size, "_MAX_SUPPORT", 1)], contestant="swap"),
}


@contextmanager
def without(name):
    """Takes the named rule out of AutoKFAC. A name that is not a rule's changes nothing."""
    with ExitStack() as stack:
        for patch in RULES.get(name, Rule([])).patches:
            stack.enter_context(mock.patch.object(*patch))
        stack.callback(eigenbasis.first_vectors.cache_clear)  # It depends on the patches.
        eigenbasis.first_vectors.cache_clear()
        yield
