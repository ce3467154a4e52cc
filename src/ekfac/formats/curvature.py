"""Format 1 of `Curvature` and of `Laplace`."""

from typing import Any

from ekfac.saved import is_of_version

# Format 1 left out the notes that had these values, and did not have the last two.
_NOTES = {"batch_first": True} | dict.fromkeys(
    ("examples", "likelihood", "class_axis", "masked", "shifted")
)


def todays_curvature(saved: Any) -> Any:
    return {**_NOTES, **saved, "version": 2} if is_of_version(saved, 1) else saved


def todays_laplace(saved: Any) -> Any:
    """Format 1 does not know its weights, and takes those that it is first used with."""
    return {"fingerprints": {}, **saved, "version": 2} if is_of_version(saved, 1) else saved
