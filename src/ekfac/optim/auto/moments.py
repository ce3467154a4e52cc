"""Each parameter's momentum, and Adam's step for those that are no matrix."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ekfac.distributed import local
from ekfac.linalg.precision import widened, working_dtype
from ekfac.optim.auto import average
from ekfac.optim.auto.average import Entry

NAMES = ("step", "momentum", "square", "average", "remainder")  # that an entry may have

_ADAM_MEMORY = 0.99
_ADAM_EPS = 1e-8


def fitted(entry: Entry, parameter: Tensor, adam: bool) -> Entry:
    """A parameter's state for its next step: in float32 or better, and on its device."""
    like = parameter.device, working_dtype(parameter.dtype)
    if "momentum" not in entry:
        entry = {"momentum": torch.zeros_like(parameter, dtype=like[1]), "step": 0}
    momentum = entry["momentum"]
    fits = (momentum.device, momentum.dtype) == like and ("square" in entry) == adam
    if fits and "average" in entry and isinstance(entry["step"], int):
        return entry
    momentum = momentum.to(*like)
    entry = average.fitted(entry, parameter) | {"momentum": momentum, "step": int(entry["step"])}
    if not adam:
        entry.pop("square", None)
    elif "square" in entry:
        entry["square"] = entry["square"].to(*like)
    else:  # a parameter that comes to Adam late goes on from the size of its momentum
        entry["square"] = momentum * momentum.conj()
    return entry


def advance(entries: Sequence[Entry], gradients: Sequence[Tensor], momentum: float) -> None:
    """Takes the gradients into the momenta, and into the squares of those that have them."""
    gradients = widened([local(gradient) for gradient in gradients])
    torch._foreach_lerp_([local(entry["momentum"]) for entry in entries], gradients, 1 - momentum)
    for entry in entries:
        entry["step"] += 1
    if pairs := [pair for pair in zip(entries, gradients, strict=True) if "square" in pair[0]]:
        squares, values = [local(entry["square"]) for entry, _ in pairs], [g for _, g in pairs]
        conjugates = [g.conj() if g.is_complex() else g for g in values]
        torch._foreach_mul_(squares, _ADAM_MEMORY)
        torch._foreach_addcmul_(squares, values, conjugates, 1 - _ADAM_MEMORY)


def adam(entries: Sequence[Entry], momentum: float) -> tuple[Sequence[Tensor], list[float]]:
    """Adam's updates once the entries have advanced, each with a factor that it still needs."""
    roots = [math.sqrt(1 - _ADAM_MEMORY ** entry["step"]) for entry in entries]
    spreads = torch._foreach_sqrt([local(entry["square"]) for entry in entries])
    torch._foreach_add_(spreads, [_ADAM_EPS * root for root in roots])
    updates = torch._foreach_div([local(entry["momentum"]) for entry in entries], spreads)
    pairs = zip(roots, entries, strict=True)
    return updates, [root / (1 - momentum ** entry["step"]) for root, entry in pairs]
