"""The forms in which users give a `Curvature` its vectors and its damping."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ekfac.curvature.parts import Part
from ekfac.distributed.shards import full_tensor, split_like
from ekfac.options import number

Shapes = Mapping[str, tuple[int, ...]]
PerLayer = float | Tensor | Mapping[str, float | Tensor]


class Vectors:
    """Takes a dict, a flat tensor or a NumPy array, and gives results back in the same form.

    Attributes:
        tensors: Whole, by parameter name, with any batch axes in front.
        batch: The sizes of those axes.
    """

    def __init__(self, given: Any, shapes: Shapes, like: Tensor) -> None:
        self._given = given
        if isinstance(given, Mapping):
            self.batch = _check_named(given, shapes)
            self.tensors = {name: full_tensor(given[name]) for name in shapes}
            return
        if not hasattr(given, "shape"):
            raise TypeError(
                f"v must map parameter names to tensors or be flat, not a {type(given).__name__}"
            )
        sizes = list(map(math.prod, shapes.values()))
        flat = given if isinstance(given, Tensor) else torch.tensor(given.copy()).to(like)
        if not isinstance(given, Tensor) and flat.shape == (sum(sizes), 1):  # SciPy's column
            flat = flat[:, 0]
        if flat.shape[-1:] != (sum(sizes),) or not flat.is_floating_point():
            raise ValueError(
                f"a flat v must be floating-point and end in an axis of {sum(sizes)}, the number "
                f"of covered parameters, but it is {flat.dtype} of shape {tuple(flat.shape)}"
            )
        self.batch = flat.shape[:-1]
        parts = zip(shapes, flat.split(sizes, -1), strict=True)
        self.tensors = {name: part.reshape(*self.batch, *shapes[name]) for name, part in parts}

    def like_given(self, tensors: Mapping[str, Tensor]) -> Any:
        given = self._given
        if isinstance(given, Mapping):
            return {name: split_like(tensors[name], given[name]) for name in self.tensors}
        flat = torch.cat([tensors[name].flatten(len(self.batch)) for name in self.tensors], -1)
        return flat if isinstance(given, Tensor) else flat.numpy(force=True).reshape(given.shape)


def _check_named(v: Mapping[str, Any], shapes: Shapes) -> torch.Size:
    faults, batch = [], None
    for name, sizes in shapes.items():
        if not isinstance(tensor := v.get(name), Tensor):
            faults.append(f"{name!r} is missing")
            continue
        batch = tensor.shape[: -len(sizes)] if batch is None else batch
        if tensor.shape != (*batch, *sizes):
            faults.append(f"{name!r} has shape {tuple(tensor.shape)} instead of {(*batch, *sizes)}")
        elif not tensor.is_floating_point():
            faults.append(f"{name!r} is not floating-point")
    if faults or batch is None:
        raise ValueError(f"v does not match the curvature's shapes: {'; '.join(faults)}")
    return batch


def per_layer(name: str, given: PerLayer, parts: Mapping[str, Part]) -> dict[str, float | Tensor]:
    """A positive number for each layer. A mapping has the layers' names, or their weights'."""
    if not isinstance(given, Mapping):
        return dict.fromkeys(parts, _positive(name, given))
    found = {layer: given.get(layer, given.get(part.weight)) for layer, part in parts.items()}
    if missing := [layer for layer, value in found.items() if value is None]:
        raise ValueError(f"{name} has no value for {missing}: give one for each of `layers`")
    return {layer: _positive(f"{name} of layer {layer!r}", item) for layer, item in found.items()}


def _positive(name: str, value: Any) -> float | Tensor:
    if not isinstance(value, Tensor):
        return number(name, value, above=0)
    if value.numel() != 1:
        raise ValueError(f"{name} must be one number, or a dict with one for each layer")
    if not (torch.func.debug_unwrap(value) > 0).all():
        raise ValueError(f"{name} must be positive, not {value}")
    return value.reshape(())
