"""Checks of what AutoKFAC saves beside the estimator's state, and the migration from format 1.

Format 1's bases were of other factors, with the bias in them, so they are measured again at the
next step. The momentum, the count of steps and the options carry over. Every rate was a number.
"""

from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer

from ekfac.engine.checkpoint import NO_STATISTICS
from ekfac.engine.estimator import Estimator
from ekfac.engine.saved import require, require_header
from ekfac.optim import saving
from ekfac.optim.auto.pace import Pace
from ekfac.options import number

VERSION = 2


def check(shared: Any) -> None:
    """Raises unless the pace will load."""
    require(shared, ("pace", "spreads", "rows"), "the state")
    require(shared["pace"], Pace().save(), "the state's pace")
    for key in ("spreads", "rows"):
        require(shared[key], (), f"the state's {key}")
    try:
        number("the state's excess", shared["pace"]["excess"])
        number("the state's calm", shared["pace"]["calm"], above=0, at_most=1)
        number("the state's agreement", abs(shared["pace"]["agreement"]))
        for key in ("spreads", "rows"):
            for name, value in shared[key].items():
                number(f"the {key} of layer {name!r}", 0 if value is None else value)
    except TypeError as error:
        raise ValueError(f"the state is damaged: {error}") from error


def is_first_format(shared: Any) -> bool:
    return isinstance(shared, Mapping) and shared.get("version") == 1


def migrate(saved: Mapping[str, Any], estimator: Estimator) -> dict[str, Any]:
    """A `state_dict()` of format 1 in format 2. The means start from the weights."""
    shared, names = saving.shared_part(saved), [block.name for block in estimator.blocks]
    require_header(shared, estimator.method.kind, ("layers",))
    if unknown := sorted(set(shared["layers"]).difference(names)):
        raise ValueError(
            f"the layers do not match: {unknown[0]!r} is only in the state. Use the model, skip= "
            "and include= that the state was saved with"
        )
    groups = [{**group, "own_pace": False} for group in saved["param_groups"]]
    layers = dict.fromkeys(names, NO_STATISTICS)
    groups[0][saving.SHARED] = {**shared, **_additions(), "version": VERSION, "layers": layers}
    return {**saved, "param_groups": groups}


def migrate_pickle(optimizer: Optimizer, packed: dict[str, Any]) -> dict[str, Any]:
    for group in (optimizer.defaults, *optimizer.param_groups):
        group["own_pace"] = False
    saved = packed["estimator"]["state"]
    saved = saved | {"layers": dict.fromkeys(saved["layers"], NO_STATISTICS)}
    return packed | _additions() | {"estimator": packed["estimator"] | {"state": saved}}


def _additions() -> dict[str, Any]:
    return {
        "pace": Pace().save(),
        "evaluating": False,
        "spreads": {},
        "rows": {},
        "buffers": {},
    }
