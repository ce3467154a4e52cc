"""`Curvature`, the fitted Fisher matrix that users compute with.

It is saved in format 3, with the keys of `_SCHEMA`. `layers` holds `LayerCurvature.save()` for each
block, and the *notes* record how the fit read its batches, so that the scores read them alike.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from ekfac.capture.likelihood import describe
from ekfac.capture.meaning import Meaning
from ekfac.curvature.parts import (
    LayerCurvature,
    LayerFactors,
    PerLayer,
    Vectors,
    by_parameter,
    per_layer,
)
from ekfac.formats.curvature import migrated_curvature
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.noise import normal
from ekfac.linalg.precision import exact_matmuls
from ekfac.options import LIKELIHOODS, Likelihood, integer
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
        parts: dict[str, LayerCurvature],
        shapes: dict[str, tuple[int, ...]],
        skipped: dict[str, str],
        notes: Mapping[str, Any],
    ) -> None:
        self._parts, self._notes = parts, dict(notes)
        self.shapes = shapes
        self.skipped = skipped

    @property
    def examples(self) -> int | None:
        """The number of examples that it was fitted on, or None if a preconditioner made it."""
        return self._notes["examples"]

    @property
    def likelihood(self) -> str | None:
        """The name of the likelihood that it was fitted with, or None."""
        return self._notes["likelihood"]

    @property
    def layers(self) -> list[str]:
        """The names of its blocks."""
        return list(self._parts)

    @property
    def shape(self) -> tuple[int, int]:
        """The matrix's shape, (P, P), for P covered parameters."""
        size = sum(map(math.prod, self.shapes.values()))
        return size, size

    def matvec(self, v: Vector) -> Vector:
        """Returns F v."""
        return self._apply({name: part.spectrum.values for name, part in self._parts.items()}, v)

    def solve(self, v: Vector, eps: PerLayer) -> Vector:
        """Returns (F + eps I)⁻¹ v."""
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
        with exact_matmuls():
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
        """Returns vᵀ F v, with the shape of the batch axes."""
        return _over_batch(self._quadratic, self._vectors(v))

    def sample(self, eps: PerLayer, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """Returns one draw from Normal(0, (F + eps I)⁻¹)."""
        scales = {name: values.rsqrt() for name, values in damped(self._parts, eps).items()}
        noise = {
            name: normal(self.shapes[name], part.spectrum.values, generator)
            for name, part in by_parameter(self._parts).items()
        }
        return self._apply(scales, noise)

    def logdet(self, eps: PerLayer) -> Tensor:
        """Returns log det(F + eps I), over the covered parameters."""
        pairs = zip(self._values(), per_layer("eps", eps, self._parts).values(), strict=True)
        return _total(
            [(values + _like_values(damping, values)).log().sum() for values, damping in pairs]
        )

    def trace(self) -> Tensor:
        """Returns the trace of F."""
        return _total([values.sum() for values in self._values()])

    def eigenvalues(self) -> Tensor:
        """Returns all P eigenvalues, in ascending order."""
        values = self._values()
        return torch.cat([part.flatten().to(values[0].device) for part in values]).sort().values

    @outside_inference_mode()
    def to(self, *args: Any, **kwargs: Any) -> "Curvature":
        """Returns the same matrix on another device or in another dtype, as `Tensor.to` does."""
        parts = {
            name: replace(part, spectrum=part.spectrum.map(lambda t: t.to(*args, **kwargs)))
            for name, part in self._parts.items()
        }
        return type(self)(parts, dict(self.shapes), dict(self.skipped), self._notes)

    def as_scipy(self, eps: float = 0.0) -> Any:
        """Returns F + eps I as a SciPy `LinearOperator`, for `eigsh`, `cg` and the like."""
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
        state = read_versioned(migrated_curvature(state), "Curvature", _SCHEMA, version=3)
        parts = {name: LayerCurvature.load(name, entry) for name, entry in state["layers"].items()}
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
        with exact_matmuls():
            parts = self._parts.items()
            matrices = {n: p.spectrum.rotate_back(_rotated(p, v) * scales[n]) for n, p in parts}
        return self._as_vector(matrices, v)

    def _as_vector(
        self, matrices: Mapping[str, Tensor], like: Mapping[str, Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Lays out each layer's matrix as its parameters, with the dtypes and devices of `like`."""
        # The inner key is the first row, since attention packs several maps in one parameter.
        found: dict[str, dict[int, Tensor]] = {name: {} for name in self.shapes}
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
        with exact_matmuls():
            parts = self._parts.values()
            return _total([(_rotated(p, v).square() * p.spectrum.values).sum() for p in parts])


def contents_of(curvature: Curvature) -> dict[str, Any]:
    """Returns the saved form without copying its tensors, so a pickle keeps their device."""
    header = {"version": 3, "kind": "Curvature"} | curvature._notes
    layers = {name: part.save() for name, part in curvature._parts.items()}
    return header | {"layers": layers, "shapes": curvature.shapes, "skipped": curvature.skipped}


def damped(parts: Mapping[str, LayerCurvature], eps: PerLayer) -> dict[str, Tensor]:
    """Returns each layer's eigenvalues of F + eps I."""
    return {
        name: parts[name].spectrum.damped(_like_values(damping, parts[name].spectrum.values))
        for name, damping in per_layer("eps", eps, parts).items()
    }


def _like_values(number: float | Tensor, values: Tensor) -> float | Tensor:
    return number.to(values) if isinstance(number, Tensor) else number


def _rotated(part: LayerCurvature, v: Mapping[str, Tensor]) -> Tensor:
    """Returns a layer's part of a vector, as a matrix in its eigenbasis."""
    values = part.spectrum.values
    matrix = part.shape.read(v[part.weight], v.get(part.bias or ""), values.dtype)
    return part.spectrum.rotate(matrix.to(values.device))


def _over_batch(function: Callable[[dict[str, Tensor]], Any], vectors: Vectors) -> Any:
    """Applies a function of one vector to each vector in a batch."""
    for _ in vectors.batch:
        function = torch.vmap(function)
    return function(vectors.tensors)


def _total(sums: list[Tensor]) -> Tensor:
    return torch.stack([total.to(sums[0].device) for total in sums]).sum()


# Making a Curvature from a net's blocks


def refuse_sua_with_bias(blocks: list[Block]) -> None:
    """Raises for a convolution with a bias under SUA, whose block is not symmetric."""
    for block in blocks:
        if block.description.sua and block.bias is not None and not block.skip_reason:
            raise ValueError(
                f"sua=True gives no symmetric matrix on layer {block.name!r}, a convolution with "
                "a bias: use sua=False, or name the layer in skip="
            )


def snapshot(
    index: LayerIndex,
    spectra: dict[Block, Spectrum],
    likelihood: Likelihood | None,
    meaning: Meaning,
    examples: int | None = None,
) -> Curvature:
    """Returns a `Curvature` that holds copies of the blocks' spectra."""
    net, skipped = index.net, index.skipped()
    names = {id(parameter): name for name, parameter in net.named_parameters()}
    parts = {}
    for block, spectrum in spectra.items():
        shape = block.shape
        assert shape is not None
        copy = replace(spectrum, values=spectrum.values.expand(shape.matrix)).map(Tensor.clone)
        weight, bias = names[id(block.weight)], names.get(id(block.bias))
        parts[block.name] = LayerCurvature(weight, bias, shape, copy)
    # A parameter that packs attention's projections is covered only if all three are.
    packed = [part.bias or part.weight for part in parts.values()]
    parts = {
        name: part
        for name, part in parts.items()
        if (part.shape.bias_start if part.bias else part.shape.weight_start) is None
        or packed.count(part.bias or part.weight) == 3
    }
    if not parts:
        raise RuntimeError("no layer has statistics yet: run a backward pass and step() first")
    covered = {name for part in parts.values() for name in (part.weight, part.bias)}
    shapes, left = {}, {}
    for name, parameter in net.named_parameters():
        if name in covered:
            shapes[name] = tuple(parameter.shape)
        elif parameter.requires_grad:
            left[name] = skipped.get(name, "no call of its layer reached the loss")
    notes = {
        "examples": examples,
        "likelihood": likelihood if isinstance(likelihood, str) else None,
        "batch_first": index.settings.batch_first,
        "class_axis": meaning.class_axis,
        "ignore_index": meaning.ignore_index,
        "masked": meaning.masked,
        "shifted": meaning.shifted,
    }
    return Curvature(parts, shapes, left, notes)
