"""What `lr` means. It is AdamW's number, and scales AutoKFAC's own step by

    min(limit × lr / peak, lr / 1e-3)

So a schedule keeps its shape, groups keep their ratios, a small rate gives small steps, and a large
one gives no larger steps than the default does.

A rate may be a tensor on the device. Whatever follows from it is one too, and nothing is read.
"""

from collections.abc import Sequence
from functools import reduce
from typing import Any

from torch import Tensor

from ekfac.optim.autokfac.step_size import FULL_RATE, Scales
from ekfac.optim.groups import Group

DEFAULT_LR = 1e-3
_RATES = ("peak", "lr", "initial_lr", "max_lr")  # schedulers announce the last two
_LEAST_PEAK = 1e-30  # so that rates which have all been 0 give no step


def peaks(groups: Sequence[Group]) -> list[Any]:
    """For each group, the largest rate that its cohort has had or been promised."""
    found: dict[int, Any] = {}
    for group in groups:
        rates = [group[key] for key in _RATES if group.get(key) is not None]
        found[group["cohort"]] = reduce(_larger, rates, found.get(group["cohort"], _LEAST_PEAK))
    return [None if group["peak"] is None else found[group["cohort"]] for group in groups]


def raise_peaks(groups: Sequence[Group]) -> None:
    for group, peak in zip(groups, peaks(groups), strict=True):
        group["peak"] = peak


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
