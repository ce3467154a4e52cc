"""What `lr` means. It is AdamW's number, and scales AutoKFAC's own step by

    min(limit × lr / peak, lr / 1e-3)

So a schedule keeps its shape, groups keep their ratios, a small rate gives small steps, and a large
one gives no larger steps than the default does.

A rate may be a tensor on the device. Whatever follows from it is one too, and nothing is read.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

from torch import Tensor

from ekfac.optim.autokfac.step_size import FULL_RATE, Scales
from ekfac.optim.groups import Group

DEFAULT_LR = 1e-3
_LEAST_PEAK = 1e-30  # so that rates which have all been 0 give no step
# The Transformer's schedule is written as a rate near 1 times a small function of the step. Such a
# rate is a unit, and no peak: it shows in a first step that is this far below it.
_LEAST_UNIT, _FAR_BELOW = 0.5, 0.01


def peaks(groups: Sequence[Group], is_first_step: bool = False) -> list[Any]:
    """For each group, the largest rate that its cohort has had or been promised."""
    found = _largest(groups, _rates_so_far)
    if is_first_step:
        now = _largest(groups, lambda group: [group["lr"]])
        found |= {c: lr for c, lr in now.items() if lr < _FAR_BELOW and found[c] >= _LEAST_UNIT}
    return [None if group["peak"] is None else found[group["cohort"]] for group in groups]


def raise_peaks(groups: Sequence[Group], is_first_step: bool = False) -> None:
    for group, peak in zip(groups, peaks(groups, is_first_step), strict=True):
        group["peak"] = peak


def _rates_so_far(group: Group) -> list[Any]:
    base, announced = group.get("initial_lr", 0), group.get("max_lr", 0)  # by schedulers
    peak = 0 if group["peak"] is None else group["peak"]
    return [peak, group["lr"], announced, base * (base < _LEAST_UNIT)]


def _largest(groups: Sequence[Group], rates: Callable[[Group], list[Any]]) -> dict[int, Any]:
    """By cohort."""
    found: dict[int, Any] = {}
    for group in groups:
        cohort = group["cohort"]
        found[cohort] = reduce(_larger, rates(group), found.get(cohort, _LEAST_PEAK))
    return found


def rate(group: Group, peak: Any, scales: Scales, step: int) -> Any:
    """That of a parameter of size 1, before the warm-up and the decay."""
    full, lr = FULL_RATE * group["step_multiplier"], group["lr"]
    if peak is None:  # it was saved in format 1 or 2 with a rate that alone set its steps
        return full * lr / DEFAULT_LR / scales.schedule(step)
    return full * scales.oscillation_scale * lr / _larger(peak / scales.trust_scale, DEFAULT_LR)


def _larger(first: Any, second: Any) -> Any:
    if isinstance(first, Tensor):
        return first.clamp(min=second.to(first.device) if isinstance(second, Tensor) else second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)
