"""What the optimiser holds for a group and for a parameter, and which rule a parameter steps by.

A group holds AdamW's options, three more, and the history of its rate.

The keys and shapes of a parameter's entry in `optimizer.state` depend only on the parameter and on
the options, never on a gradient. That lets torch's checkpoint helpers create the state with a step
of zero gradients, and then load into it.

| Key | Shape | Meaning |
|---|---|---|
| `momentum` | the parameter's | The running mean of the gradient |
| `square` | the parameter's | Second moments. A matrix keeps them in its eigenbasis |
| `max_square` | the parameter's | With `amsgrad`, the largest second moments so far |
| `master` | the parameter's | The weights in float32, if the net has them in half precision |
| `average` | the parameter's | The weight average, which `averaging.py` adds |
| `left_vectors`, `left_factor` | (matrices × rows, columns kept) | See `Basis`. Also `right_` |
| the fields of `Scalars` | () | |
| `rule` | (), on the CPU | `UNDECIDED`, `MATRIX` or `ADAM` |

Every item is a tensor, as in AdamW's state, because trainers move an entry item by item.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekfac.distributed.shards import full_tensor
from ekfac.linalg.eigenbasis import basis_columns, first_vectors
from ekfac.linalg.precision import working_dtype
from ekfac.optim.common import Entry, Group
from ekfac.options import Settings, number

# What None stands for. Groups hold numbers, because schedulers and loggers take `betas` apart.
DEFAULTS: dict[str, Any] = {"lr": 1e-3, "betas": (0.8, 0.99), "eps": 1e-8}

# What a group remembers of its rate. `step_size.track_peaks` explains the keys. `floor_share`
# scales the floor, and is below 1 only in a run that goes on from an earlier format.
NO_HISTORY = {"peak": 0.0, "last_lr": 0.0, "announced": 0.0, "cohort": 0, "floor_share": 1.0}

# A matrix is undecided, and takes Adam's step, until a refresh has seen a gradient of it.
UNDECIDED, MATRIX, ADAM = range(3)

SIDES = ("left", "right")
_WIDEST_KERNEL = 15
_MIN_VOCABULARY, _VOCABULARY_RATIO, _MIN_EMBEDDING = 8192, 20, 128
_TALL = 32  # A matrix is tall if it has this many rows for each column, and over 32 × 32 rows.


class Scalars(NamedTuple):
    """The numbers that are kept for a parameter. In a step, each is a vector over the parameters.

    Attributes:
        step: The number of steps in which it had a gradient, for bias corrections.
        clock: The whole optimiser's count of steps, for the warm-up, the decay and the refreshes.
        energy: The running mean of its gradient's squared norm, corrected for bias.
        momentum_norm: The norm of its momentum.
        weight_norm: The norm of its weights at the last refresh.
        size: Its full step, from `step_size.full_size`.
        excess: The ratio of a full step to the trust region. It is 0 until it has been measured.
        calm: A factor on the step, which falls below 1 while the steps overshoot.
        turning: The running mean of 1 - the cosine between the matrices' gradients and their
            momenta. It is 1 for pure noise, and 2 if each step jumps across a valley.
    """

    step: Tensor
    clock: Tensor
    energy: Tensor
    momentum_norm: Tensor
    weight_norm: Tensor
    size: Tensor
    excess: Tensor
    calm: Tensor
    turning: Tensor


# `turning` starts at the value of a run with little noise, so that the first steps have their full
# momentum.
FIRST_SCALARS = dict.fromkeys(Scalars._fields, 0.0) | {"calm": 1.0, "turning": 1.4}


def matrix_shape(parameter: Tensor) -> tuple[int, int, int] | None:
    """Returns the (matrices, rows, columns) that a parameter is read as, or None if it is not.

    A kernel is one matrix, with all its axes but the first as columns. Fused experts, with shape
    (experts, outputs, inputs), are one matrix each. Gains and tokens with shapes such as (1, 1, n)
    are vectors.
    """
    shape, size = parameter.shape, parameter.numel()
    long_axes = sum(length > 1 for length in shape)
    if parameter.is_complex() or not size or long_axes < (1 if len(shape) == 2 else 2):
        return None
    if len(shape) == 3 and shape[2] > _WIDEST_KERNEL and shape[0] <= min(shape[1:]):
        return shape[0], shape[1], shape[2]
    return 1, shape[0], size // shape[0]


def is_vocabulary(parameter: Tensor) -> bool:
    """Tells whether a parameter has the shape of a language model's embedding or head.

    Such a matrix takes Adam's step, because it would cost as much as all the others together.
    """
    rows, columns = parameter.shape if parameter.ndim == 2 else (0, 0)
    is_tall = rows > max(_MIN_VOCABULARY, _VOCABULARY_RATIO * columns)
    return is_tall and columns >= _MIN_EMBEDDING


def rule_by_gradient(gradient: Tensor) -> int:
    """Decides between a lookup table and a matrix, for a parameter whose module is not known.

    A batch touches few rows of a table, and all of its columns. Dead units of a ReLU net leave
    zero rows too, but not so many, and they leave zero columns in the next layer. A large batch
    touches more rows, so a matrix that is far taller than a hidden layer needs fewer zero ones.
    This synchronises with the host.
    """
    if is_vocabulary(gradient):
        return ADAM
    if gradient.is_meta:
        return MATRIX
    gradient = full_tensor(gradient).to_dense().flatten(1)
    rows, columns = (torch.linalg.vector_norm(gradient, torch.inf, axis) for axis in (1, 0))
    if not 0 < rows.max() < torch.inf:
        return UNDECIDED
    most_touched = len(rows) * (2 if len(rows) > _TALL * max(len(columns), _TALL) else 1) // 3
    return ADAM if rows.count_nonzero() <= most_touched and columns.all() else MATRIX


def rule_of(entry: Entry) -> int:
    """Returns the rule of an entry, which may be empty."""
    return int(entry.get("rule", UNDECIDED))


def stored_rule(rule: int) -> Tensor:
    """Returns a rule as an entry holds it: on the CPU, where reading it is no host sync."""
    return torch.tensor(rule, dtype=torch.float32, device="cpu")


def set_rule(entry: Entry, rule: int) -> None:
    """Changes a parameter's rule. The two rules keep their second moments in different bases."""
    if (rule == MATRIX) != (rule_of(entry) == MATRIX):
        entry["square"] = entry["momentum"].square() * (rule != MATRIX)
    entry["rule"] = stored_rule(rule)


def basis_shapes(parameter: Tensor, max_factor_dim: int) -> dict[str, tuple[int, int]]:
    """Returns the shapes of a parameter's `vectors` and `factor`, for each side that has them."""
    count, *widths = matrix_shape(parameter) or (0, 0, 0)
    return {
        f"{side}_{name}": (count * width, columns)
        for side, width in zip(SIDES, widths, strict=True)
        if 1 < width <= max_factor_dim
        for name, columns in zip(("vectors", "factor"), basis_columns(width), strict=True)
    }


def completed(entry: Entry, parameter: Tensor, group: Group, settings: Settings) -> Entry:
    """Returns an entry with exactly the keys that a step needs. Missing ones get first values.

    The entry of a parameter that has been resized starts again.
    """
    dtype, sizes = working_dtype(parameter.dtype), matrix_shape(parameter)
    old = entry if entry.get("momentum", parameter).shape == parameter.shape else {}
    new: Entry = {"rule": stored_rule(rule_of(old) if sizes else ADAM)}
    for name, value in FIRST_SCALARS.items():
        new[name] = old[name] if name in old else torch.tensor(value, device="cpu")
    # A master copy counts only where it rounds to the weight, so it too may start as zeros.
    optional = ["max_square"] * group["amsgrad"] + ["master"] * (dtype != parameter.dtype)
    for name in ("momentum", "square", *optional):
        new[name] = old[name] if name in old else torch.zeros_like(parameter, dtype=dtype)
    for name, shape in basis_shapes(parameter, settings.max_factor_dim).items():
        if name not in old and sizes and name.endswith("vectors"):
            new[name] = first_vectors(shape[0] // sizes[0], dtype).repeat(sizes[0], 1)
        else:
            new[name] = old[name] if name in old else torch.zeros(shape, dtype=dtype, device="cpu")
    return new | ({"average": old["average"]} if "average" in old else {})


def with_defaults(options: Mapping[str, Any]) -> Group:
    """Returns a validated copy of the options, with the defaults in place of None."""
    return validated({**options, **{k: v for k, v in DEFAULTS.items() if options[k] is None}})


def validated(options: Group) -> Group:
    """Raises an error that names the first option that is not valid, or else returns a copy."""
    for name in ("lr", "eps", "weight_decay", "step_multiplier"):
        number(name, options[name])
    number("momentum", options["momentum"], below=1)
    for name in options.keys() & {"initial_lr", "max_lr"}:
        number(name, options[name])
    if options["steps_per_epoch"] is not None:
        number("steps_per_epoch", options["steps_per_epoch"], above=0)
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
