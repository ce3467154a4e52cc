"""Warnings that point at the user's line, and errors that say what to do."""

import inspect
import warnings
from collections.abc import Iterable

# The packages that stand between the user's line and ours.
_PASSED = ("ekfac", "torch", "contextlib", "accelerate", "lightning", "peft", "transformers")
_MOST_NAMES = 4


class EkfacWarning(UserWarning):
    """Something that the library cannot put right."""


class NumericalWarning(EkfacWarning, RuntimeWarning):
    """Numbers that were not finite, or a decomposition that failed."""


def warn(message: str, category: type[EkfacWarning] = EkfacWarning) -> None:
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] in _PASSED:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, level)


def listed(noun: str, names: Iterable[str]) -> str:
    """Such as "layers 'a', 'b'", with a count in place of the rest of a long list."""
    quoted = list(map(repr, names))
    rest = f" and {len(quoted) - _MOST_NAMES} more" * (len(quoted) > _MOST_NAMES)
    return f"{noun}{'s' * (len(quoted) > 1)} {', '.join(quoted[:_MOST_NAMES])}{rest}"
