"""A layer's block of the Fisher matrix, and how it is saved."""

from dataclasses import dataclass
from typing import Any

from ekfac.layers.shape import Shape
from ekfac.linalg.kronecker import Spectrum
from ekfac.saved import basis, both, optional, read, squares, tensor, text


@dataclass(frozen=True)
class Part:
    """One layer's block of F, and the names of the parameters that it covers."""

    weight: str
    bias: str | None
    shape: Shape
    spectrum: Spectrum

    def save(self) -> dict[str, Any]:
        """Returns plain data, which shares the tensors."""
        names = {"weight": self.weight, "bias": self.bias, "shape": self.shape.save()}
        return names | vars(self.spectrum)

    @classmethod
    def load(cls, name: str, entry: Any) -> "Part":
        where = f"the state of layer {name!r}"
        entry = read(entry, {"weight": text, "bias": optional(text), "shape": Shape.load}, where)
        shape = entry["shape"]
        if shape.bias != (entry["bias"] is not None):
            raise ValueError(f"{where} has the 'bias' {entry['bias']!r}, which its 'shape' belies")
        sizes = {"input_basis": shape.input_factor, "output_basis": shape.output_factor}
        sizes = {key: s for key, s in (sizes | {"values": shape.matrix}).items() if len(s) > 2}
        schema = {k: both(tensor(s), squares if k == "values" else basis) for k, s in sizes.items()}
        entry = read(entry, schema, where)
        tensors: Any = dict.fromkeys(("input_basis", "output_basis")) | {
            k: entry[k].clone() for k in sizes
        }
        return cls(entry["weight"], entry["bias"], shape, Spectrum(**tensors))


def by_parameter(parts: dict[str, Part]) -> dict[str, Part]:
    """The part that covers each parameter."""
    return {name: part for part in parts.values() for name in (part.weight, part.bias) if name}
