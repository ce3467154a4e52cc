"""Checks for saved data of any kind. Each raises a ValueError that says where the fault is."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ekfac.layers.shape import SAVED_KEYS, Shape


def require(saved: Any, keys: Any, where: str) -> None:
    if not isinstance(saved, Mapping):
        raise ValueError(f"{where} should be a dict, but is a {type(saved).__name__}")
    if missing := [key for key in keys if key not in saved]:
        raise ValueError(
            f"{where} lacks {', '.join(map(repr, missing))}: it is truncated, or of another kind"
        )


def require_header(saved: Any, kind: str, keys: Any, version: int = 1) -> None:
    require(saved, ("version",), "the state")
    if saved.get("kind", kind) != kind:
        raise ValueError(f"the state is of kind {saved['kind']}, but is being loaded into {kind}")
    if saved["version"] != version:
        raise ValueError(
            f"the state has format version {saved['version']}, and this release reads version "
            f"{version}: upgrade ekfac"
        )
    require(saved, ("kind",), "the state")
    require(saved, keys, "the state")


def require_tensor(tensor: Any, sizes: Any, where: str, may_be_complex: bool = False) -> None:
    if not (isinstance(tensor, Tensor) and (tensor.is_floating_point() or tensor.is_complex())):
        raise ValueError(f"{where} should be a floating-point tensor")
    if tensor.is_complex() and not may_be_complex:
        raise ValueError(f"{where} should be real")
    if tuple(tensor.shape) != tuple(sizes):
        raise ValueError(f"{where} has shape {tuple(tensor.shape)}, but {tuple(sizes)} is needed")
    if not torch.isfinite(tensor).all():
        raise ValueError(f"{where} is not finite: use an earlier checkpoint")


def read_shape(saved: Any, where: str) -> Shape:
    require(saved, set(SAVED_KEYS) - {"kernel"}, f"the shape of {where}")
    return Shape.load(saved)
