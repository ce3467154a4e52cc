"""A state of Adam or AdamW, as the groups and entries of AutoKFAC."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ekfac.saved import anything, listed, read, tensor

_KERNELS = ("foreach", "fused", "decoupled_weight_decay")
_SQUARES = {"exp_avg_sq": "square", "max_exp_avg_sq": "max_square"}
_NOT_ADAMWS = ("momentum", "step_multiplier", "steps_per_epoch", "cohort")


def is_adamws(saved: Mapping[str, Any]) -> bool:
    """Tells a state of Adam or AdamW from one of ours, even if that has lost its shared part."""
    groups = read(saved, {"state": {}, "param_groups": listed({})})["param_groups"]
    return bool(groups) and "betas" in groups[0] and not groups[0].keys() & {"peak", "ekfac"}


def converted(
    saved: Mapping[str, Any], present: Sequence[Mapping[str, Any]]
) -> tuple[list[dict[str, Any]], dict[Any, Any]]:
    """Returns the groups and the entries. Options that AdamW lacks are the `present` groups'."""
    saved = read(saved, {"param_groups": listed({"params": listed(anything)})})
    groups, entries = [], {}
    for place, theirs in enumerate(saved["param_groups"]):
        ours = present[min(place, len(present) - 1)]
        group = {key: ours[key] for key in _NOT_ADAMWS}
        group |= {"amsgrad": False, "maximize": False, "capturable": False}
        group |= {"peak": 0.0, "last_lr": 0.0, "announced": 0.0, "floor_share": 1.0}
        groups.append(group | {key: item for key, item in theirs.items() if key not in _KERNELS})
        for index in theirs["params"]:
            if entry := saved["state"].get(index):
                entries[index] = _entry(entry, groups[-1]["maximize"], f"AdamW's state {index}")
    return groups, entries


def _entry(saved: Any, maximize: bool, where: str) -> dict[str, Any]:
    moment = tensor(may_be_complex=True)
    saved = read(saved, {"step": anything, "exp_avg": moment, "exp_avg_sq": moment}, where)
    return {
        "step": torch.as_tensor(saved["step"], dtype=torch.float32),
        "momentum": -saved["exp_avg"] if maximize else saved["exp_avg"],
        **{ours: saved[theirs] for theirs, ours in _SQUARES.items() if theirs in saved},
    }
