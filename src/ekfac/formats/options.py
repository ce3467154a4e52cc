"""Options as pickles hold them."""

from collections.abc import Mapping
from typing import Any

from ekfac.options import Settings

_RETIRED = ("every_matrix", "max_lopsided_dim")  # which users never set
_BEFORE_THEY_WERE_OPTIONS: dict[str, Any] = {"ignore_padding": False}


def settings_of(saved: Mapping[str, Any]) -> Settings:
    options = {name: value for name, value in saved.items() if name not in _RETIRED}
    return Settings(**_BEFORE_THEY_WERE_OPTIONS | options)
