"""The options of the public classes: their types, their defaults and their validation.

The `TypedDict`s say which keywords each entry point takes. All of them end up in one `Settings`.
"""

import inspect
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, Literal, TypedDict

import torch
from torch import Tensor, nn

from ekfac.runtime import Function

Pattern = nn.Module | type[nn.Module] | str
Patterns = Pattern | Iterable[Pattern]
LIKELIHOODS = ("categorical", "bernoulli", "gaussian")
Likelihood = Literal["categorical", "bernoulli", "gaussian"] | Callable[[Any], Tensor]


class ModelOptions(TypedDict, total=False):
    """The options that every entry point shares."""

    batch_first: bool
    skip: Patterns
    include: Patterns
    only: Patterns | None
    examples: int | Callable[..., int] | None
    class_axis: int | None
    max_factor_dim: int
    process_group: "torch.distributed.ProcessGroup | Literal[False] | None"


class Options(ModelOptions, total=False):
    """The keyword options of the preconditioners."""

    stats_freq: int
    ignore_padding: bool
    stats_examples: int | None
    max_fisher_norm: float | None
    likelihood: Likelihood | None
    loss_reduction: Literal["mean", "sum"]
    matmul_dtype: torch.dtype | None
    scaler: torch.amp.GradScaler | None
    shard_state: bool | None


class OptimizerOptions(TypedDict, total=False):
    """The shared options that `AutoKFAC` takes."""

    max_factor_dim: int
    matmul_dtype: torch.dtype | None
    skip: Patterns
    only: Patterns | None
    include: Patterns
    shard_state: bool | None
    process_group: "torch.distributed.ProcessGroup | Literal[False] | None"


@dataclass(frozen=True)
class Settings:
    """A validated, immutable set of options. `BaseKFAC` documents them."""

    eps: Any = 0.1  # It is a number, or "auto".
    sua: bool = False
    update_freq: int | None = None
    alpha: float = 1.0
    constraint_norm: bool = False
    pi: bool = False
    ra: bool = False
    stats_freq: int = 1
    max_fisher_norm: float | None = None
    likelihood: Likelihood | None = None
    loss_reduction: str = "mean"
    batch_first: bool = True
    skip: Any = ()
    include: Any = ()
    max_factor_dim: int = 8192
    matmul_dtype: torch.dtype | None = None
    scaler: Any = None
    process_group: Any = None
    stats_examples: int | None = None
    only: Any = None
    examples: Any = None
    class_axis: int | None = None
    ignore_padding: bool = True
    ignore_index: int = -100
    shard_state: bool | None = None

    def __post_init__(self) -> None:
        """Validates every option, and converts it to its plain type."""
        if isinstance(self.update_freq, bool):
            raise TypeError(
                "update_freq must be an integer, not a bool. The fourth argument of "
                "EKFAC-pytorch is a keyword here: write pi=... for KFAC, or ra=... for EKFAC"
            )
        cleaned: dict[str, Any] = {
            "alpha": number("alpha", self.alpha, at_most=1, above=None if self.ra else 0),
            "skip": _patterns("skip", self.skip),
            "include": _patterns("include", self.include),
        }
        if self.is_automatic:
            self._check_automatic()
        elif isinstance(self.eps, str):
            raise TypeError(f'eps must be a number or "auto", not {self.eps!r}')
        else:
            cleaned |= {"eps": number("eps", self.eps, above=0), "update_freq": 1}
        if self.update_freq is not None:
            cleaned["update_freq"] = integer("update_freq", self.update_freq)
        for name in ("stats_freq", "max_factor_dim"):
            cleaned[name] = integer(name, getattr(self, name))
        for name in ("sua", "constraint_norm", "pi", "ra", "batch_first", "ignore_padding"):
            if getattr(self, name) not in (True, False):
                raise TypeError(f"{name} must be True or False, not {getattr(self, name)!r}")
            cleaned[name] = bool(getattr(self, name))
        if self.stats_examples is not None:
            cleaned["stats_examples"] = integer("stats_examples", self.stats_examples)
        if self.only is not None:
            cleaned["only"] = _patterns("only", self.only)
        if not (self.examples is None or callable(self.examples)):
            cleaned["examples"] = integer("examples", self.examples)
        if self.class_axis is not None:
            cleaned["class_axis"] = integer("class_axis", self.class_axis, least=-math.inf)
        cleaned["ignore_index"] = integer("ignore_index", self.ignore_index, least=-math.inf)
        if self.max_fisher_norm is not None:
            cleaned["max_fisher_norm"] = number("max_fisher_norm", self.max_fisher_norm, above=0)
            if self.constraint_norm:
                raise ValueError(
                    "constraint_norm normalises the step and max_fisher_norm clips it: "
                    "give only one of them"
                )
        self._check_choices()
        for name, value in cleaned.items():
            object.__setattr__(self, name, value)

    @property
    def is_automatic(self) -> bool:
        """Whether `eps` is "auto"."""
        return isinstance(self.eps, str) and self.eps == "auto"

    def changed(self, **options: Any) -> "Settings":
        """Returns a checked copy with other options, for a preconditioner that already exists."""
        if "eps" in options and (str(options["eps"]) == "auto") != self.is_automatic:
            raise ValueError(
                f"eps cannot change from {self.eps!r} to {options['eps']!r}, since the automatic "
                "mode keeps another kind of state: make a new preconditioner"
            )
        return replace(self, **options)

    def _check_automatic(self) -> None:
        """Refuses the options that the automatic mode would have to ignore."""
        for names, reason in (
            (("alpha", "stats_freq"), "chooses its own running averages"),
            (("constraint_norm", "max_fisher_norm"), "keeps the norm of the raw gradient"),
            (("sua", "matmul_dtype"), "makes only thin products with a wide factor"),
        ):
            for name in names:
                if getattr(self, name) != getattr(Settings, name):
                    raise ValueError(
                        f'eps="auto" {reason}, so it takes no {name}: '
                        f"leave {name} out, or give eps a number"
                    )

    def _check_choices(self) -> None:
        """Validates the options that take one of a few values or types."""
        dtype, group = self.matmul_dtype, self.process_group
        for name, valid, expected in (
            ("loss_reduction", self.loss_reduction in ("mean", "sum"), "'mean' or 'sum'"),
            (
                "likelihood",
                callable(self.likelihood) or self.likelihood in (None, *LIKELIHOODS),
                f"None, a callable or one of {LIKELIHOODS}",
            ),
            (
                "matmul_dtype",
                dtype in (None, torch.bfloat16, torch.float16, torch.float32, torch.float64),
                "None or a floating-point torch.dtype",
            ),
            ("shard_state", self.shard_state in (None, True, False), "None, True or False"),
            (
                "scaler",
                self.scaler is None or hasattr(self.scaler, "get_scale"),
                "None or a GradScaler",
            ),
            (
                "process_group",
                group is None or group is False or hasattr(group, "rank"),
                "None, False or a process group that holds this rank",
            ),
        ):
            if not valid:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")


def number(
    name: str,
    value: Any,
    *,
    above: float | None = None,
    below: float = math.inf,
    at_most: float = math.inf,
) -> float:
    """Returns the value as a float, or raises unless it is finite, non-negative and in bounds."""
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    value = float(value)
    if not (0 <= value < below and value <= at_most and (above is None or value > above)):
        low = "[0" if above is None else f"({above}"
        high = f"{at_most}]" if at_most < below else f"{below})"
        raise ValueError(f"{name} must be finite and lie in {low}, {high}, not {value}")
    return float(value)


def integer(name: str, value: Any, least: float = 1) -> int:
    """Returns the value as an int, or raises unless it is an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def require_generator(generator: Any) -> None:
    """Raises unless the `generator` argument is None or a `torch.Generator`."""
    if not (generator is None or isinstance(generator, torch.Generator)):
        raise TypeError(f"generator must be a torch.Generator, not {generator!r}")


def _patterns(name: str, given: Any) -> tuple[Pattern, ...]:
    """Returns one pattern or several as a tuple, and checks their types."""
    single = isinstance(given, nn.Module | type | str) or not isinstance(given, Iterable)
    patterns = (given,) if single else tuple(given)
    for pattern in patterns:
        if not isinstance(pattern, nn.Module | type | str):
            raise TypeError(
                f"{name} takes modules, module types and name globs, not {type(pattern).__name__}"
            )
    return patterns


def known(options: Any, declared: type) -> dict[str, Any]:
    """Returns the options as a dict, or raises if one is not a key of the TypedDict `declared`."""
    if unknown := sorted(set(options) - set(declared.__annotations__)):
        raise TypeError(
            f"unknown option {', '.join(unknown)}. "
            f"The options are {', '.join(declared.__annotations__)}"
        )
    return dict(options)


def spelled_out(declared: type) -> Callable[[Function], Function]:
    """Returns a decorator that lists each key of `**options` in the function's signature.

    That lets `help()` and `inspect` show the options with their types and defaults.
    """

    def decorate(function: Function) -> Function:
        signature = inspect.signature(function)
        *named, _ = signature.parameters.values()
        keyword = inspect.Parameter.KEYWORD_ONLY
        options = [
            inspect.Parameter(name, keyword, default=getattr(Settings, name), annotation=annotation)
            for name, annotation in declared.__annotations__.items()
        ]
        function.__signature__ = signature.replace(parameters=named + options)  # type: ignore[attr-defined]
        return function

    return decorate
