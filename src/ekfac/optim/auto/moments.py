"""Each parameter's momentum, and Adam's step for those that are no matrix."""

import torch
from torch import Tensor

from ekfac.linalg.precision import working_dtype
from ekfac.optim.auto import average
from ekfac.optim.saving import new_counter

_ADAM_MEMORY = 0.99
_ADAM_EPS = 1e-8


def fitted(entry: average.Entry, parameter: Tensor, adam: bool) -> average.Entry:
    """A parameter's state for its next step: in float32 or better, and on its device."""
    like = parameter.device, working_dtype(parameter.dtype)
    if "momentum" not in entry:
        entry = {"momentum": torch.zeros_like(parameter, dtype=like[1]), "step": new_counter()}
    momentum = entry["momentum"].to(*like)
    entry = average.fitted(entry, parameter) | {"momentum": momentum}
    if not adam:
        entry.pop("square", None)
    elif "square" in entry:
        entry["square"] = entry["square"].to(*like)
    else:  # a parameter that comes to Adam late goes on from the size of its momentum
        entry["square"] = momentum * momentum.conj()
    return entry


def adam(entry: average.Entry, gradient: Tensor, momentum: float) -> Tensor:
    """Adam's update at a rate of 1, once the entry's momentum and count have taken the step."""
    steps = int(entry["step"])
    square = entry["square"].lerp_(gradient * gradient.conj(), 1 - _ADAM_MEMORY)
    spread = (square / (1 - _ADAM_MEMORY**steps)).sqrt_().add_(_ADAM_EPS)
    return torch.div(entry["momentum"], spread).div_(1 - momentum**steps)
