"""The library's warning classes, and helpers for writing messages."""

import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

# A warning is attributed to the first caller that is outside these packages.
_LIBRARIES = ("ekfac", "torch", "contextlib", "accelerate", "lightning", "peft", "transformers")
_MAX_NAMES = 4


class EkfacWarning(UserWarning):
    """Reports something that the library cannot put right by itself."""


class NumericalWarning(EkfacWarning, RuntimeWarning):
    """Reports numbers that were not finite, or a decomposition that failed."""


def warn(message: str, category: type[EkfacWarning] = EkfacWarning) -> None:
    """Issues a warning. From Python 3.12 on, it points at the user's own line."""
    if sys.version_info >= (3, 12):
        files = (getattr(sys.modules.get(name), "__file__", None) for name in _LIBRARIES)
        stems = (str(Path(file).with_suffix("")) for file in files if file)
        prefixes = tuple(stem.removesuffix("__init__") for stem in stems)
        warnings.warn(message, category, stacklevel=2, skip_file_prefixes=prefixes)
    else:
        warnings.warn(message, category, stacklevel=2)


def listed(noun: str, names: Iterable[str]) -> str:
    """Returns a phrase such as "layers 'a', 'b'". A long list ends in a count of the rest."""
    quoted = list(map(repr, names))
    rest = f" and {len(quoted) - _MAX_NAMES} more" * (len(quoted) > _MAX_NAMES)
    return f"{noun}{'s' * (len(quoted) > 1)} {', '.join(quoted[:_MAX_NAMES])}{rest}"
