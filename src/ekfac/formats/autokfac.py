"""AutoKFAC's format 1, and its pickles of earlier releases.

Format 1's bases were of other factors, with the bias in them, so they are measured again at the
next step. The momentum, the count of steps and the options carry over. Every rate was a number.
"""

from collections.abc import Mapping
from typing import Any

from ekfac.saved import Droppable, anything, each, read_versioned

_NO_STATISTICS = {"shape": None, "positions": None, "ready": False, "sound": False, "overdue": True}


def is_first(shared: Mapping[str, Any]) -> bool:
    return bool(shared.get("version") == 1)


def migrated(saved: Mapping[str, Any], layers: list[str]) -> dict[str, Any]:
    """A `state_dict()` of format 1 in format 2. The means start from the weights."""
    groups = [{**group, "own_pace": False} for group in saved["param_groups"]]
    shared = read_versioned(groups[0]["ekfac"], "AutoState", {"layers": Droppable(each(anything))})
    if unknown := sorted(shared["layers"].keys() - layers):
        raise ValueError(
            f"the layers do not match: {unknown[0]!r} is only in the state. Use the model, skip= "
            "and include= that the state was saved with"
        )
    fresh = {"version": 2, "layers": dict.fromkeys(layers, _NO_STATISTICS)}
    groups[0]["ekfac"] = shared | _additions() | fresh
    return {**saved, "param_groups": groups}


def upgraded_pickle(packed: dict[str, Any], groups: list[dict[str, Any]]) -> dict[str, Any]:
    """Also brings the optimiser's defaults and groups up to date, in place."""
    store = dict(packed["estimator"])
    if store["net"] is not None and "holds_bare_parameters" in vars(store["net"]):
        store["net"] = None  # it was a module that stood in for one
    if is_first(store["state"]):
        for group in groups:
            group["own_pace"] = False
        store["state"] = store["state"] | {"layers": {}}
        store["options"] = store["options"] | {"sua": False}
        # That release did not keep the parameters' names, or train those that were added.
        packed = packed | _additions() | {"names": None, "whole": False}
    return packed | {"estimator": store}


def _additions() -> dict[str, Any]:
    pace = {"excess": 0.0, "calm": 1.0, "agreement": 0.0}
    return {"pace": pace, "evaluating": False, "spreads": {}, "rows": {}, "buffers": {}}
