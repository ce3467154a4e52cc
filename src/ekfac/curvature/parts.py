"""The pieces of a `Curvature`: each layer's block, and the vectors and dampings that it takes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekfac.distributed.shards import full_tensor, split_like
from ekfac.layers.shape import Shape
from ekfac.linalg.kronecker import Spectrum
from ekfac.options import number
from ekfac.saved import basis, both, optional, read, squares, tensor, text


class LayerFactors(NamedTuple):
    """One layer's block of F, oriented as its weight is.

    For a matrix V with the shape of `eigenvalues`, the block maps V to

        left @ (eigenvalues * (left.T @ V @ right)) @ right.T

    V is `weight.flatten(1)`, with any bias as one more column. A weight that is stored inputs
    first, as in an embedding or Hugging Face's `Conv1D`, has the bias as one more row.
    docs/curvature-matrix.md describes groups and the rarer layers.

    Attributes:
        left: The eigenvectors for V's rows, as columns. It is None for the identity.
        right: The same for V's columns.
        eigenvalues: One for each pair of those.
    """

    left: Tensor | None
    right: Tensor | None
    eigenvalues: Tensor


@dataclass(frozen=True)
class LayerCurvature:
    """One layer's block of F, and the names of the parameters that it covers."""

    weight: str
    bias: str | None
    shape: Shape
    spectrum: Spectrum

    def factors(self) -> LayerFactors:
        """Returns copies, with a group axis only if there are several groups."""
        spectrum = self.spectrum.map(lambda tensor: tensor.squeeze(-3).clone())
        if self.shape.transposed:
            return LayerFactors(spectrum.input_basis, spectrum.output_basis, spectrum.values.mT)
        return LayerFactors(spectrum.output_basis, spectrum.input_basis, spectrum.values)

    def save(self) -> dict[str, Any]:
        """Returns plain data, which shares the tensors."""
        names = {"weight": self.weight, "bias": self.bias, "shape": self.shape.save()}
        return names | vars(self.spectrum)

    @classmethod
    def load(cls, name: str, entry: Any) -> "LayerCurvature":
        """Validates what `save` returned, and makes a copy of it."""
        where = f"the state of layer {name!r}"
        entry = read(entry, {"weight": text, "bias": optional(text), "shape": Shape.load}, where)
        shape = entry["shape"]
        if shape.bias != (entry["bias"] is not None):
            raise ValueError(f"{where} has the 'bias' {entry['bias']!r}, but its 'shape' differs")
        sizes = {"input_basis": shape.input_factor, "output_basis": shape.output_factor}
        sizes = {key: s for key, s in (sizes | {"values": shape.matrix}).items() if len(s) > 2}
        schema = {k: both(tensor(s), squares if k == "values" else basis) for k, s in sizes.items()}
        entry = read(entry, schema, where)
        tensors: Any = dict.fromkeys(("input_basis", "output_basis")) | {
            k: entry[k].clone() for k in sizes
        }
        return cls(entry["weight"], entry["bias"], shape, Spectrum(**tensors))


def by_parameter(parts: dict[str, LayerCurvature]) -> dict[str, LayerCurvature]:
    """Returns the layer that covers each parameter, by the parameter's name."""
    return {name: part for part in parts.values() for name in (part.weight, part.bias) if name}


# Users' vectors and dampings

Shapes = Mapping[str, tuple[int, ...]]
PerLayer = float | Tensor | Mapping[str, float | Tensor]


class Vectors:
    """Converts a dict, a flat tensor or a NumPy array into tensors by name, and results back.

    Attributes:
        tensors: The full tensors by parameter name, with any batch axes in front.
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
        # SciPy passes a column.
        if not isinstance(given, Tensor) and flat.shape == (sum(sizes), 1):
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
        """Returns a result in the form that the user gave."""
        given = self._given
        if isinstance(given, Mapping):
            return {name: split_like(tensors[name], given[name]) for name in self.tensors}
        flat = torch.cat([tensors[name].flatten(len(self.batch)) for name in self.tensors], -1)
        return flat if isinstance(given, Tensor) else flat.numpy(force=True).reshape(given.shape)


def _check_named(v: Mapping[str, Any], shapes: Shapes) -> torch.Size:
    """Raises unless a dict has all the parameters, and returns its batch shape."""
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


def per_layer(
    name: str, given: PerLayer, parts: Mapping[str, LayerCurvature]
) -> dict[str, float | Tensor]:
    """Returns a positive number for each layer. A dict may use layers' or weights' names."""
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
