"""The earlier formats of `Curvature` and of `Laplace`."""

from typing import Any

from ekfac.options import number
from ekfac.saved import is_of_version, read

# Format 1 left out the notes that had these values, and did not have the last two.
_NOTES = {"batch_first": True} | dict.fromkeys(
    ("examples", "likelihood", "class_axis", "masked", "shifted")
)


def todays_curvature(saved: Any) -> Any:
    """Format 2 had no `ignore_index`."""
    if is_of_version(saved, 1):
        saved = {**_NOTES, **saved, "version": 2}
    return {**saved, "ignore_index": -100, "version": 3} if is_of_version(saved, 2) else saved


def todays_laplace(saved: Any) -> Any:
    """Format 1 does not know its weights, and takes those that it is first used with."""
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
