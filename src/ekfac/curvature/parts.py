"""A layer's block of the Fisher matrix, and how it is saved."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ekfac.layers.shape import Shape
from ekfac.linalg.kronecker import Spectrum
from ekfac.saved import basis, both, optional, read, squares, tensor, text


class LayerFactors(NamedTuple):
    """One layer's block of F, oriented as its weight is.

    For a matrix V with the shape of `eigenvalues`, the block maps V to

        left @ (eigenvalues * (left.T @ V @ right)) @ right.T

    V is `weight.flatten(1)`, with any bias as one more column. A weight that is stored inputs
    first, as in an embedding or Hugging Face's `Conv1D`, has the bias as one more row.
    docs/curvature.md describes groups and the rarer layers.

    Attributes:
        left: The eigenvectors for V's rows, as columns. It is None for the identity.
        right: The same for V's columns.
        eigenvalues: One for each pair of those.
    """

    left: Tensor | None
    right: Tensor | None
    eigenvalues: Tensor


@dataclass(frozen=True)
class Part:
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
