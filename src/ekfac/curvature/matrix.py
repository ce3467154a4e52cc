"""The Fisher matrix, to compute with."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ekfac.capture.likelihood import describe
from ekfac.curvature.parts import LayerFactors, Part, by_parameter
from ekfac.curvature.vectors import PerLayer, Vectors, per_layer
from ekfac.formats.curvature import todays_curvature
from ekfac.linalg.noise import normal
from ekfac.linalg.precision import true_products
from ekfac.options import LIKELIHOODS, integer
from ekfac.runtime import outside_inference_mode
from ekfac.saved import (
    anything,
    copied_to_cpu,
    count,
    each,
    flag,
    listed,
    one_of,
    optional,
    read,
    read_versioned,
    text,
)

Vector = TypeVar("Vector")


_NOTES = {
    "examples": optional(integer),
    "likelihood": optional(one_of(*LIKELIHOODS)),
    "batch_first": flag,
    "class_axis": optional(partial(integer, least=-64)),
    "ignore_index": partial(integer, least=-math.inf),
    "masked": optional(flag),
    "shifted": optional(flag),
}
_SCHEMA = {"layers": each(anything), "shapes": each(listed(count)), "skipped": each(text)} | _NOTES


class Curvature:
    """The per-example Fisher matrix F, block-diagonal over layers. It holds no hooks.

    Get one from `ekfac.fit` or `preconditioner.curvature()`.

    A vector is a dict from parameter names to tensors, or a flat tensor or NumPy array in the
    order of `shapes`. A dict must hold every name in `shapes`; others are ignored, so
    `dict(net.named_parameters())` will do. Either form may have leading batch axes, and results
    come back in the same form. `eps` is a number, a tensor, or a dict by the names in `layers`.
    Results are differentiable in both.

    Attributes:
        shapes: The name and shape of each parameter that F covers.
        skipped: For each trainable parameter that it does not cover, the reason.
    """

    def __init__(
        self,
        parts: dict[str, Part],
        shapes: dict[str, tuple[int, ...]],
        skipped: dict[str, str],
        notes: Mapping[str, Any],
    ) -> None:
        self._parts, self._notes = parts, dict(notes)
        self.shapes = shapes
        self.skipped = skipped

    @property
    def examples(self) -> int | None:
        """How many it was fitted on. None for a preconditioner's."""
        return self._notes["examples"]

    @property
    def likelihood(self) -> str | None:
        """The one that it was fitted with, if that has a name."""
        return self._notes["likelihood"]

    @property
    def layers(self) -> list[str]:
        """The names of its blocks."""
        return list(self._parts)

    @property
    def shape(self) -> tuple[int, int]:
        """(P, P), for P covered parameters."""
        size = sum(map(math.prod, self.shapes.values()))
        return size, size

    def matvec(self, v: Vector) -> Vector:
        """F v."""
        return self._apply({name: part.spectrum.values for name, part in self._parts.items()}, v)

    def solve(self, v: Vector, eps: PerLayer) -> Vector:
        """(F + eps I)⁻¹ v."""
        return self._apply(
            {name: t.reciprocal() for name, t in damped(self._parts, eps).items()}, v
        )

    def apply(self, function: Callable[[Tensor], Tensor], v: Vector) -> Vector:
        """Returns f(F) v, for a function f that is applied to each eigenvalue.

        Args:
            function: Takes a tensor of one layer's eigenvalues, and returns one of the same shape.
            v: A vector.
        """
        return self._apply(self._scales(function), v)

    def diagonal(self, function: Callable[[Tensor], Tensor] | None = None) -> dict[str, Tensor]:
        """Returns F's diagonal as a vector. With a `function` as for `apply`, it is f(F)'s."""
        scales = self._scales(torch.clone if function is None else function)
        with true_products():
            matrices = {
                n: p.spectrum.map(torch.square).rotate_back(scales[n])
                for n, p in self._parts.items()
            }
        return self._as_vector(matrices)

    def factors(self, layer: str) -> LayerFactors:
        """Returns copies of the two bases and the eigenvalues of one block of F.

        Args:
            layer: One of `layers`, or the name of its weight.
        """
        weights = [name for name, part in self._parts.items() if part.weight == layer]
        if layer not in self._parts and len(weights) != 1:
            raise ValueError(f"layer must be one of {self.layers}, not {layer!r}")
        return self._parts[layer if layer in self._parts else weights[0]].factors()

    def quadratic(self, v: Any) -> Tensor:
        """vᵀ F v, with the shape of the batch axes."""
        return _over_batch(self._quadratic, self._vectors(v))

    def sample(self, eps: PerLayer, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """One draw from Normal(0, (F + eps I)⁻¹)."""
        scales = {name: values.rsqrt() for name, values in damped(self._parts, eps).items()}
        noise = {
            name: normal(self.shapes[name], part.spectrum.values, generator)
            for name, part in by_parameter(self._parts).items()
        }
        return self._apply(scales, noise)

    def logdet(self, eps: PerLayer) -> Tensor:
        """log det(F + eps I), over the covered parameters."""
        pairs = zip(self._values(), per_layer("eps", eps, self._parts).values(), strict=True)
        return _total(
            [(values + _beside(damping, values)).log().sum() for values, damping in pairs]
        )

    def trace(self) -> Tensor:
        """The trace of F."""
        return _total([values.sum() for values in self._values()])

    def eigenvalues(self) -> Tensor:
        """All P of them, in ascending order."""
        values = self._values()
        return torch.cat([part.flatten().to(values[0].device) for part in values]).sort().values

    @outside_inference_mode()
    def to(self, *args: Any, **kwargs: Any) -> "Curvature":
        """The same matrix on another device or in another precision, as for `Tensor.to`."""
        parts = {
            name: replace(part, spectrum=part.spectrum.map(lambda t: t.to(*args, **kwargs)))
            for name, part in self._parts.items()
        }
        return type(self)(parts, dict(self.shapes), dict(self.skipped), self._notes)

    def as_scipy(self, eps: float = 0.0) -> Any:
        """F + eps I as a `scipy.sparse.linalg.LinearOperator`, for `eigsh`, `cg` and their like."""
        from scipy.sparse.linalg import LinearOperator

        def product(v: Any) -> Any:
            return self.matvec(v) + eps * v

        dtype = self._values()[0].new_zeros(()).numpy(force=True).dtype
        return LinearOperator(self.shape, product, product, dtype=dtype)

    @outside_inference_mode()
    def state_dict(self) -> dict[str, Any]:
        """Returns a copy as plain data on the CPU, which loads with `weights_only=True`."""
        return copied_to_cpu(contents_of(self))

    @classmethod
    @outside_inference_mode()
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Curvature":
        """Rebuilds a snapshot from `state_dict()`, on the device of its tensors. No net needed."""
        state = read_versioned(todays_curvature(state), "Curvature", _SCHEMA, version=3)
        parts = {name: Part.load(name, entry) for name, entry in state["layers"].items()}
        shapes = {name: tuple(sizes) for name, sizes in state["shapes"].items()}
        read(shapes, dict.fromkeys(by_parameter(parts), anything), "the state's 'shapes'")
        covered = sum(part.spectrum.values.numel() for part in parts.values())
        if not parts or covered != sum(map(math.prod, shapes.values())):
            missing = sorted(set(shapes) - set(by_parameter(parts))) or sorted(shapes)
            raise ValueError(f"the state is truncated: its layers do not cover {missing}")
        return cls(parts, shapes, dict(state["skipped"]), {name: state[name] for name in _NOTES})

    def __reduce__(self) -> tuple[Any, ...]:
        ours = ("_parts", "_notes", "shapes", "skipped")
        added = {name: item for name, item in vars(self).items() if name not in ours}
        return type(self).from_state_dict, (contents_of(self),), added

    def __repr__(self) -> str:
        return f"Curvature(covers {', '.join(self.shapes)})"

    def _values(self) -> list[Tensor]:
        return [part.spectrum.values for part in self._parts.values()]

    def _vectors(self, v: Any) -> Vectors:
        return Vectors(v, self.shapes, self._values()[0])

    def _apply(self, scales: Mapping[str, Tensor], v: Any) -> Any:
        """Multiplies by the matrix that has F's eigenvectors, and `scales` for eigenvalues."""
        vectors = self._vectors(v)
        return vectors.like_given(_over_batch(partial(self._apply_to_one, scales), vectors))

    def _apply_to_one(
        self, scales: Mapping[str, Tensor], v: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        with true_products():
            parts = self._parts.items()
            matrices = {n: p.spectrum.rotate_back(_rotated(p, v) * scales[n]) for n, p in parts}
        return self._as_vector(matrices, v)

    def _as_vector(
        self, matrices: Mapping[str, Tensor], like: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Lays out each layer's matrix as its parameters, with the dtypes and devices of `like`."""
        found: dict[str, dict[int, Tensor]] = {name: {} for name in self.shapes}  # by first row
        for layer, part in self._parts.items():
            places = (part.weight, part.shape.weight_start), (part.bias, part.shape.bias_start)
            for rows, (name, start) in zip(part.shape.unread(matrices[layer]), places, strict=True):
                if rows is not None and name is not None:
                    rows = rows.reshape(-1, *self.shapes[name][1:])
                    found[name][start or 0] = rows if like is None else rows.to(like[name])
        return {name: torch.cat([rows[k] for k in sorted(rows)]) for name, rows in found.items()}

    def _scales(self, function: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """Applies the user's function to copies of the eigenvalues, since it may work in place."""
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        scales = {}
        for name, part in self._parts.items():
            values = part.spectrum.values
            result = function(values.clone())
            if not (isinstance(result, Tensor) and result.shape == values.shape):
                raise ValueError(
                    f"function must return a tensor with one number for each eigenvalue, but for "
                    f"the {tuple(values.shape)} of layer {name!r} it returned {describe(result)}"
                )
            scales[name] = result.to(values)
        return scales

    def _quadratic(self, v: dict[str, Tensor]) -> Tensor:
        with true_products():
            parts = self._parts.values()
            return _total([(_rotated(p, v).square() * p.spectrum.values).sum() for p in parts])


def contents_of(curvature: Curvature) -> dict[str, Any]:
    """Returns the saved form, with the very tensors. So a pickle keeps them on their device."""
    header = {"version": 3, "kind": "Curvature"} | curvature._notes
    layers = {name: part.save() for name, part in curvature._parts.items()}
    return header | {"layers": layers, "shapes": curvature.shapes, "skipped": curvature.skipped}


def damped(parts: Mapping[str, Part], eps: PerLayer) -> dict[str, Tensor]:
    """Each layer's eigenvalues of F + eps I."""
    return {
        name: parts[name].spectrum.damped(_beside(damping, parts[name].spectrum.values))
        for name, damping in per_layer("eps", eps, parts).items()
    }


def _beside(number: float | Tensor, values: Tensor) -> float | Tensor:
    return number.to(values) if isinstance(number, Tensor) else number


def _rotated(part: Part, v: Mapping[str, Tensor]) -> Tensor:
    values = part.spectrum.values
    matrix = part.shape.read(v[part.weight], v.get(part.bias or ""), values.dtype)
    return part.spectrum.rotate(matrix.to(values.device))


def _over_batch(function: Callable[[dict[str, Tensor]], Any], vectors: Vectors) -> Any:
    for _ in vectors.batch:
        function = torch.vmap(function)
    return function(vectors.tensors)


def _total(sums: list[Tensor]) -> Tensor:
    return torch.stack([total.to(sums[0].device) for total in sums]).sum()
