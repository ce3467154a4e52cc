"""A layer's block of the Fisher matrix, and how it is saved."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ekfac.engine.saved import read_shape, require, require_tensor
from ekfac.layers.shape import Shape
from ekfac.linalg.kronecker import Spectrum


@dataclass(frozen=True)
class Part:
    """One layer's block of F, and the names of the parameters that it covers."""

    weight: str
    bias: str | None
    shape: Shape
    spectrum: Spectrum

    def save(self) -> dict[str, Any]:
        names = {"weight": self.weight, "bias": self.bias, "shape": self.shape.save()}
        copy = self.spectrum.map(Tensor.clone)
        bases = {"input_basis": copy.input_basis, "output_basis": copy.output_basis}
        return names | bases | {"values": copy.values}

    @classmethod
    def load(cls, name: str, entry: Any) -> "Part":
        where = f"layer {name!r}"
        require(entry, ("weight", "bias", "shape", "input_basis", "output_basis", "values"), where)
        shape = read_shape(entry["shape"], where)
        tensors: dict[str, Any] = {"input_basis": None, "output_basis": None}
        sizes = {"input_basis": shape.input_factor, "output_basis": shape.output_factor}
        for key, needed in (sizes | {"values": shape.matrix}).items():
            if len(needed) > 2:
                require_tensor(entry[key], needed, f"{key!r} of {where}")
                tensors[key] = entry[key].clone()
        return cls(entry["weight"], entry["bias"], shape, Spectrum(**tensors))


def owners(parts: dict[str, Part]) -> dict[str, Part]:
    """The part that covers each parameter."""
    return {name: part for part in parts.values() for name in (part.weight, part.bias) if name}
