"""Validating saved state against a schema, before any of it is loaded.

A schema is either a dict from required keys to their own schemas, or a function `(where, value)`
that returns the value to use or raises. `where` describes the value's place in the state, so every
fault becomes a ValueError that says where it is. Most functions here are such schemas, or build
one:

    read(saved, {"steps": count, "layers": each({"table": tensor()})})
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed.shards import local
from ekfac.options import integer, number

Schema = Mapping[str, Any] | Callable[[str, Any], Any]

_ROUNDING = 0.1  # This is far above half precision's rounding, so that no valid state is refused.

count = partial(integer, least=0)
positive = partial(number, above=0)


@dataclass(frozen=True)
class Droppable:
    """The schema of a container that may be missing, and is then read as empty.

    The full checkpoints of `torch.distributed` leave out empty containers.
    """

    schema: Schema
    empty: Callable[[], Any] = dict

    def __call__(self, where: str, saved: Any) -> Any:
        return read(saved, self.schema, where)


def read(saved: Any, schema: Schema, where: str = "the state") -> Any:
    """Validates `saved`, and returns a copy of its containers. Extra keys are kept."""
    if callable(schema):
        try:
            return schema(where, saved)
        except TypeError as error:
            raise ValueError(f"{error}: the state is damaged") from error
    if not isinstance(saved, Mapping):
        raise ValueError(f"{where} should be a dict, but is a {type(saved).__name__}")
    saved = {k: s.empty() for k, s in schema.items() if isinstance(s, Droppable)} | dict(saved)
    if missing := [key for key in schema if key not in saved]:
        raise ValueError(
            f"{where} lacks {', '.join(map(repr, missing))}: it is truncated, or of another kind"
        )
    return saved | {key: read(saved[key], s, f"{where}[{key!r}]") for key, s in schema.items()}


def read_versioned(saved: Any, kind: str, schema: Schema, version: int = 1) -> Any:
    """Checks a whole state's kind and format version, and then validates it with `read`."""
    if read(saved, {"version": count, "kind": text})["kind"] != kind:
        raise ValueError(f"the state is of kind {saved['kind']}, but is being loaded into {kind}")
    if saved["version"] != version:
        raise ValueError(
            f"the state has format version {saved['version']}, and this release reads version "
            f"{version}: upgrade ekfac"
        )
    return read(saved, schema)


def copied_to_cpu(item: Any) -> Any:
    """Copies nested dicts and lists with their tensors, which then take no memory on a device.

    A DTensor keeps its mesh and its placements.
    """
    if isinstance(item, Tensor):
        return item.detach().to(item.device if item.is_meta else "cpu", copy=True)
    if isinstance(item, dict):
        return {key: copied_to_cpu(part) for key, part in item.items()}
    return list(map(copied_to_cpu, item)) if isinstance(item, list) else item


def anything(where: str, saved: Any) -> Any:
    """Accepts any value."""
    return saved


def flag(where: str, saved: Any) -> bool:
    """Accepts a bool."""
    if not isinstance(saved, bool):
        raise ValueError(f"{where} should be True or False, but is {saved!r}")
    return saved


def text(where: str, saved: Any) -> str:
    """Accepts a string."""
    if not isinstance(saved, str):
        raise ValueError(f"{where} should be a string, but is a {type(saved).__name__}")
    return saved


def one_of(*choices: str) -> Schema:
    """Returns a schema that accepts only the given strings."""

    def check(where: str, saved: Any) -> str:
        if text(where, saved) not in choices:
            raise ValueError(f"{where} should be one of {choices}, but is {saved!r}")
        return saved

    return check


def is_of_version(saved: Any, *versions: int) -> bool:
    """Returns whether `saved` is a state with one of these format versions. It never raises."""
    version = saved.get("version") if isinstance(saved, Mapping) else None
    return type(version) is int and version in versions


def finite(where: str, saved: Any) -> float:
    """Accepts a finite number of either sign."""
    number(where, abs(saved) if isinstance(saved, Real) else saved)
    return float(saved)


def optional(schema: Schema) -> Schema:
    """Returns a schema that accepts None too."""
    return lambda where, saved: None if saved is None else read(saved, schema, where)


def each(schema: Schema) -> Schema:
    """Returns the schema of a dict with any keys, whose values all follow `schema`."""
    return lambda where, saved: read(saved, dict.fromkeys(read(saved, {}, where), schema), where)


def listed(schema: Schema) -> Schema:
    """Returns the schema of a list. A tuple is accepted too, since checkpoints convert them."""

    def check(where: str, saved: Any) -> list[Any]:
        if not isinstance(saved, list | tuple):
            raise ValueError(f"{where} should be a list, but is a {type(saved).__name__}")
        return [read(item, schema, f"{where}[{index}]") for index, item in enumerate(saved)]

    return check


def tensor(sizes: tuple[int, ...] | None = None, may_be_complex: bool = False) -> Schema:
    """Returns the schema of a finite floating-point tensor. With `sizes` None, any shape fits."""

    def check(where: str, saved: Any) -> Tensor:
        if not (isinstance(saved, Tensor) and (saved.is_floating_point() or saved.is_complex())):
            raise ValueError(f"{where} should be a floating-point tensor")
        if saved.is_complex() and not may_be_complex:
            raise ValueError(f"{where} should be real")
        if sizes is not None and tuple(saved.shape) != tuple(sizes):
            raise ValueError(
                f"{where} has shape {tuple(saved.shape)}, but {tuple(sizes)} is needed"
            )
        if not saved.is_meta and not torch.isfinite(local(saved)).all():
            raise ValueError(f"{where} is not finite: use an earlier checkpoint")
        return saved

    return check


def squares(where: str, saved: Tensor) -> Tensor:
    """Accepts eigenvalues or mean squares, which rounding may have left just below zero."""
    values = local(saved).real
    if values.numel() and not values.is_meta and values.min() < -_ROUNDING * values.max().abs():
        raise ValueError(f"{where} is negative: use an earlier checkpoint")
    return saved


def factor(where: str, saved: Tensor) -> Tensor:
    """Accepts a Kronecker factor, (group, n, n) or (group, n), whose diagonal is not negative."""
    squares(where, saved.diagonal(0, -2, -1) if saved.ndim == 3 else saved)
    return saved


def basis(where: str, saved: Tensor) -> Tensor:
    """Accepts a tensor whose entries could be those of unit vectors."""
    if saved.numel() and not saved.is_meta and saved.abs().max() > 1 + _ROUNDING:
        raise ValueError(f"{where} does not hold unit vectors: use an earlier checkpoint")
    return saved


def both(first: Schema, second: Schema) -> Schema:
    """Returns a schema that applies `first` and then `second`."""
    return lambda where, saved: read(read(saved, first, where), second, where)
