"""The options of a parameter group: AdamW's, with `momentum` and `step_multiplier`."""

from collections.abc import Mapping
from typing import Any

from ekfac.optim.autokfac.rate import DEFAULT_LR
from ekfac.optim.autokfac.step_size import Scales
from ekfac.optim.groups import Group
from ekfac.options import number

# What None stands for. Groups hold numbers, since schedulers and loggers take `betas` apart.
OWN_CHOICE: dict[str, Any] = {"lr": DEFAULT_LR, "betas": (0.8, 0.99), "eps": 1e-8}


def completed(options: Mapping[str, Any]) -> Group:
    """A checked copy, with AutoKFAC's own choice in place of None."""
    return checked({**options, **{k: own for k, own in OWN_CHOICE.items() if options[k] is None}})


def checked(options: Group) -> Group:
    for name in ("lr", "eps", "weight_decay", "step_multiplier"):
        number(name, options[name])
    number("momentum", options["momentum"], below=1)
    for name in options.keys() & {"initial_lr", "max_lr"}:
        number(name, options[name])
    if options.get("peak") is not None:
        number("peak", options["peak"])
    betas = options["betas"]
    if not (hasattr(betas, "__len__") and len(betas) == 2):
        raise TypeError(f"betas must be None or a pair of numbers, not {betas!r}")
    for name in ("amsgrad", "maximize", "capturable"):
        if not _is_flag(options[name]):
            raise TypeError(f"{name} must be True or False, not {options[name]!r}")
    if (wanted := options.get("differentiable")) is not None and (not _is_flag(wanted) or wanted):
        raise ValueError(
            "differentiable=True is not supported, since a step works in place: use "
            "torch.optim.AdamW where the step itself is differentiated"
        )
    return options | {"betas": tuple(number("betas", beta, below=1) for beta in betas)}


def _is_flag(value: Any) -> bool:
    return not getattr(value, "ndim", 0) and value in (True, False)


def matrix_momentum(group: Group, scales: Scales) -> float:
    """A first beta may lower it, as GANs want. AdamW's usual 0.9 would only cost steps."""
    is_own = tuple(group["betas"]) == OWN_CHOICE["betas"]
    return scales.momentum(min(group["momentum"], 1 if is_own else float(group["betas"][0])))


def adam_betas(group: Group, scales: Scales) -> tuple[float, float]:
    first, second = betas = tuple(map(float, group["betas"]))
    return (matrix_momentum(group, scales) if betas == OWN_CHOICE["betas"] else first), second
