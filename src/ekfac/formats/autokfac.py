"""AutoKFAC's formats 1 and 2, in states and in pickles.

Format 1's bases were of other factors, with the bias in them, so they are measured again at the
next step. The momentum, the count of steps and the options carry over.

In both, a group either went at AutoKFAC's own pace, with a rate that was a share of 0.007, or had
a number that alone set the size of its steps. In format 1 every rate was such a number.
"""

import json
import math
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from ekfac.options import number
from ekfac.saved import (
    Droppable,
    anything,
    count,
    each,
    is_of_version,
    listed,
    read,
    read_versioned,
)

NO_STATISTICS = {"shape": None, "positions": None, "ready": False, "sound": False, "overdue": True}
GIVEN_ADAM_SIZE = 4.0

_OWN_RATE = 0.007
_NEW_OPTIONS = {
    **{"betas": (0.8, 0.99), "eps": 1e-8, "step_multiplier": 1.0},
    **dict.fromkeys(("amsgrad", "maximize", "capturable"), False),
}
_NORM = re.compile(r"(?<!Weight)(?<!Spectral)Norm(?![a-z])|(Layer|Batch|Group|Instance|RMS)Normal")

# The share of `lr` × `weight_decay` that a step took at its own pace, from the state's shared part.
Pace = Callable[[Mapping[str, Any]], float]


def is_old(shared: Mapping[str, Any]) -> bool:
    return is_of_version(shared, 1, 2)


def migrated(saved: Mapping[str, Any], layers: list[str], pace: Pace) -> dict[str, Any]:
    """A `state_dict()` in today's format. Groups with no peak have yet to get their multiplier."""
    groups = read(saved, {"param_groups": listed({"lr": anything, "weight_decay": number})})
    groups, shared = groups["param_groups"], dict(saved["param_groups"][0]["ekfac"])
    if shared["version"] == 1:
        shared = read_versioned(shared, "AutoState", {"layers": Droppable(each(anything))})
        if unknown := sorted(shared["layers"].keys() - layers):
            raise ValueError(
                f"the layers do not match: {unknown[0]!r} is only in the state. Use the model, "
                "skip= and include= that the state was saved with"
            )
        shared |= nothing_measured() | {"layers": dict.fromkeys(layers, NO_STATISTICS)}
    shared = read(shared, {"steps": count, "spreads": Droppable({}), "buffers": Droppable({})})
    _upgrade_groups(groups, shared, pace)
    groups[0]["ekfac"] = (
        shared | _since_format_2(shared["version"], shared["steps"]) | unguarded(shared)
    )
    groups[0]["ekfac"]["buffers"] = _without_remainders(shared["buffers"])
    return {"state": _without_remainders(saved["state"]), "param_groups": groups}


def upgraded_pickle(packed: dict[str, Any], fields: dict[str, Any], pace: Pace) -> dict[str, Any]:
    """Also brings the optimiser's own `fields` up to date, in place."""
    store, groups = dict(packed["estimator"]), fields["param_groups"]
    version, steps = store["state"]["version"], store["state"]["steps"]
    if store["net"] is not None and "holds_bare_parameters" in vars(store["net"]):
        store["net"]._parameters.clear()  # it stood in for a net, and must not be found as one
        store["net"] = None
    if version == 1:
        store["state"] = store["state"] | {"layers": {}}
        store["options"] = store["options"] | {"sua": False}
        # That release did not keep the parameters' names, or train those that were added.
        packed = packed | nothing_measured() | {"names": None, "whole": False}
    _upgrade_groups(groups, packed | {"steps": steps}, pace)
    fields["defaults"].pop("own_pace", None)
    fields["defaults"].update(_NEW_OPTIONS)
    fields["state"].update(_without_remainders(fields["state"]))
    packed = packed | _since_format_2(version, steps) | unguarded(packed)
    return packed | {"estimator": store, "buffers": _without_remainders(packed["buffers"])}


def nothing_measured() -> dict[str, Any]:
    blank = unguarded({"pace": {"excess": 0.0, "calm": 1.0, "agreement": 0.0}})
    return blank | {"evaluating": False, "spreads": {}, "rows": {}, "buffers": {}}


def _since_format_2(version: int, steps: int) -> dict[str, Any]:
    """Format 1 had no mean. That of format 2 is trusted to belong with the net."""
    return {"version": 3, "order": ()} | unseen_mean(age=steps if version == 2 else 0)


def unguarded(shared: Mapping[str, Any]) -> dict[str, Any]:
    """Every batch made an update, and no example was remembered.

    `agreement` was a sum of cosines plus 0.7 each. With none `heard`, today's counts as that did.
    """
    pace = read(shared, {"pace": {}})["pace"]
    new = {"drift": 0.0, "swing": 0.0, "squares": 0.0, "heard": 0.0, "stride": 1, "waiting": 0}
    repeats = {"first_seen": {}, "period": 0, "remembered": 0.0, "met": 0.0, "twins": 0.0}
    guard = json.dumps({"repeats": repeats, "sizes": 0.0, "squares": 0.0, "largest_error": 0.0})
    return {"pace": pace | new, "guard": guard, "pulls": {}, "tables": {}}


def unseen_mean(age: int) -> dict[str, Any]:
    return {"age": age, "seen": "{}", "last_stray": None}


def with_room_for_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """`set_optimizer_state_dict` merges a whole state into ours, and fails on a key we lack."""
    return saved | {"param_groups": [g | {"own_pace": True} for g in saved["param_groups"]]}


def _upgrade_groups(groups: list[dict[str, Any]], shared: Mapping[str, Any], pace: Pace) -> None:
    # A sharded checkpoint gives only the keys that we have today. Weights were measured only at
    # AutoKFAC's own pace.
    was_measured = any(size is not None for size in shared["spreads"].values())
    own = [group for group in groups if group.pop("own_pace", was_measured)]
    rates = [number(key, g[key]) for g in own for key in ("lr", "initial_lr", "max_lr") if key in g]
    peak = max([_OWN_RATE, *rates])
    for group in groups:
        group.update(_NEW_OPTIONS, peak=None, cohort=1)
    for group in own:
        group.update(peak=peak, cohort=0, step_multiplier=peak / _OWN_RATE)
        group["weight_decay"] *= pace(shared)


def _without_remainders(entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """They were what half precision had rounded off the mean. The mean is taken as rounded."""
    return {
        key: {name: item for name, item in read(entry, {}).items() if name != "remainder"}
        for key, entry in entries.items()
    }


def number_as_size(net: nn.Module | None, inputs: int, is_watched: bool) -> float:
    """The root mean square of a matrix's step, as a multiple of the number that was its rate."""
    if net is None or not is_watched:
        return 1.0
    names = (base.__name__ for module in net.modules() for base in type(module).__mro__)
    is_bounded = any(name == "Sigmoid" or _NORM.search(name) for name in names)
    return (1 if is_bounded else 1 / 3) * min(1, math.sqrt(256 / inputs))
