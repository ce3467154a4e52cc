"""Format 1 of an index's header. Its records are read as they are."""

from typing import Any

from ekfac.saved import is_of_version


def todays_header(saved: Any) -> Any:
    """Format 1 had two codes and no spare coordinates, and knew nothing of its loss."""
    if not is_of_version(saved, 1):
        return saved
    layers = {name: _todays_plan(plan) for name, plan in saved["layers"].items()}
    added = {"rounding": 0.0, "probe": None, "is_dense_only": True}
    return saved | added | {"version": 2, "layers": layers}


def _todays_plan(plan: dict[str, Any]) -> dict[str, Any]:
    sides = [side | {"unseen": [], "spare": 0} for side in plan["sides"]]
    code = "factors" if plan["signs"] is None else "signs"
    return plan | {"code": code, "sides": sides, "signs": plan["signs"] or "", "added": ""}
