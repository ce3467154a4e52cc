"""Converting the earlier formats of `Curvature`, of `Laplace` and of an index's header."""

from typing import Any

from ekfac.options import number
from ekfac.saved import is_of_version, read

# Format 1 omitted the keys that had these values, and never had the last two.
_NOTES = {"batch_first": True} | dict.fromkeys(
    ("examples", "likelihood", "class_axis", "masked", "shifted")
)


def migrated_curvature(saved: Any) -> Any:
    """Returns a `Curvature`'s state in format 3, which added `ignore_index`."""
    if is_of_version(saved, 1):
        saved = {**_NOTES, **saved, "version": 2}
    return {**saved, "ignore_index": -100, "version": 3} if is_of_version(saved, 2) else saved


def migrated_laplace(saved: Any) -> Any:
    """Returns a `Laplace`'s state in format 2.

    Format 1 had no checksums of the weights, so it adopts those that it is first used with.
    """
    if not is_of_version(saved, 1):
        return saved
    saved = read(saved, {"loss": number, "targets": number})
    # The more classes are assumed, the less a later tune() does to the logits.
    totals = {"targets": [saved["targets"]], "losses": [saved["loss"]], "classes": 1000}
    return saved | {
        **{"version": 2, "ratios": None, "temperature": None, "factors": {}, "fingerprints": {}},
        "totals": totals | {"sums": None, "squares": None},
        "options": {"method": "ekfac", "samples": None, "max_factor_dim": 8192},
    }


def migrated_header(saved: Any) -> Any:
    """Returns an index's header in format 2. The record files need no conversion.

    Format 1 had only two codes, no spare coordinates, and no probe of the loss.
    """
    if not is_of_version(saved, 1):
        return saved
    layers = {name: _migrated_plan(plan) for name, plan in saved["layers"].items()}
    added = {"rounding": 0.0, "probe": None, "is_dense_only": True}
    return saved | added | {"version": 2, "layers": layers}


def _migrated_plan(plan: dict[str, Any]) -> dict[str, Any]:
    sides = [side | {"unseen": [], "spare": 0} for side in plan["sides"]]
    code = "factors" if plan["signs"] is None else "signs"
    return plan | {"code": code, "sides": sides, "signs": plan["signs"] or "", "added": ""}
