"""A snapshot of the Fisher matrix, to compute with."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed import split_like, whole
from ekfac.engine.diagnostics import warn_of_failures
from ekfac.engine.estimator import Estimator
from ekfac.engine.saved import read_shape, require, require_header, require_tensor
from ekfac.engine.summary import summarise
from ekfac.layers.block import Block
from ekfac.layers.shape import Shape
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.noise import normal
from ekfac.linalg.precision import full_precision
from ekfac.options import number
from ekfac.states.fisher import FisherState


@dataclass(frozen=True)
class _Part:
    """One layer's block of F, and the names of the parameters that it covers."""

    weight: str
    bias: str | None
    shape: Shape
    spectrum: Spectrum


class Curvature:
    """The per-example Fisher matrix F, block-diagonal over layers. It holds no hooks.

    Get one from `ekfac.fit` or `preconditioner.curvature()`. A vector is a dict from parameter
    names to tensors. It must hold every name in `shapes`; other names are ignored, so
    `dict(net.named_parameters())` will do. Results hold just the names in `shapes`.

    Attributes:
        shapes: The name and shape of each parameter that F covers.
        skipped: For each trainable parameter that it does not cover, the reason.
    """

    def __init__(
        self, parts: dict[str, _Part], shapes: dict[str, tuple[int, ...]], skipped: dict[str, str]
    ) -> None:
        self._parts = parts
        self.shapes = shapes
        self.skipped = skipped

    def matvec(self, v: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """F v."""
        return self._apply(lambda values: values, v)

    def solve(self, v: Mapping[str, Tensor], eps: float) -> dict[str, Tensor]:
        """(F + eps I)⁻¹ v."""
        eps = number("eps", eps, above=0)
        return self._apply(lambda values: (values + eps).reciprocal_(), v)

    def sample(self, eps: float, generator: torch.Generator | None = None) -> dict[str, Tensor]:
        """One draw from Normal(0, (F + eps I)⁻¹)."""
        eps = number("eps", eps, above=0)
        noise = {
            name: normal(self.shapes[name], part.spectrum.values, generator)
            for name, part in _owners(self._parts).items()
        }
        return self._apply(lambda values: (values + eps).rsqrt_(), noise)

    def logdet(self, eps: float) -> Tensor:
        """log det(F + eps I), over the covered parameters."""
        eps = number("eps", eps, above=0)
        return self._total(lambda values: (values + eps).log_())

    def trace(self) -> Tensor:
        """The trace of F."""
        return self._total(lambda values: values)

    def state_dict(self) -> dict[str, Any]:
        """Plain, versioned data, which `torch.load` reads with `weights_only=True`."""
        layers = {
            name: {"weight": part.weight, "bias": part.bias, "shape": part.shape.save()}
            | _copies(part.spectrum)
            for name, part in self._parts.items()
        }
        header = {"version": 1, "kind": "Curvature"}
        return header | {"layers": layers, "shapes": {**self.shapes}, "skipped": {**self.skipped}}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Curvature":
        """Rebuilds a snapshot from `state_dict()`, on the device of its tensors. No net needed."""
        require_header(state, "Curvature", ("layers", "shapes", "skipped"))
        parts = {name: _read_part(name, entry) for name, entry in state["layers"].items()}
        shapes = {name: tuple(sizes) for name, sizes in state["shapes"].items()}
        require(shapes, _owners(parts), "the state's shapes")
        covered = sum(part.spectrum.values.numel() for part in parts.values())
        if not parts or covered != sum(torch.Size(sizes).numel() for sizes in shapes.values()):
            missing = sorted(set(shapes) - set(_owners(parts))) or sorted(shapes)
            raise ValueError(f"the state is truncated: its layers do not cover {missing}")
        return cls(parts, shapes, dict(state["skipped"]))

    def __reduce__(self) -> tuple[Any, ...]:
        added = {k: v for k, v in vars(self).items() if k not in ("_parts", "shapes", "skipped")}
        return type(self).from_state_dict, (self.state_dict(),), added

    def __repr__(self) -> str:
        return f"Curvature(covers {', '.join(self.shapes)})"

    def _total(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        sums = [function(part.spectrum.values).sum() for part in self._parts.values()]
        return torch.stack([total.to(sums[0].device) for total in sums]).sum()

    @torch.no_grad()
    def _apply(
        self, function: Callable[[Tensor], Tensor], v: Mapping[str, Tensor]
    ) -> dict[str, Tensor]:
        self._check(v)
        given = {name: whole(v[name]) for name in self.shapes}
        result = {name: torch.empty_like(tensor) for name, tensor in given.items()}
        for part in self._parts.values():
            values, bias = part.spectrum.values, part.bias or ""
            with torch.autocast(values.device.type, enabled=False):
                matrix = part.shape.read(given[part.weight], given.get(bias), values.dtype)
                matrix = part.spectrum.apply(function, matrix.to(values.device))
            part.shape.write(matrix, result[part.weight], result.get(bias))
        return {name: split_like(tensor, v[name]) for name, tensor in result.items()}

    def _check(self, v: Mapping[str, Tensor]) -> None:
        if not isinstance(v, Mapping):
            raise TypeError(f"v must map parameter names to tensors, not be a {type(v).__name__}")
        faults = []
        for name, sizes in self.shapes.items():
            tensor = v.get(name)
            if not isinstance(tensor, Tensor):
                faults.append(f"{name!r} is missing")
            elif tensor.shape != sizes:
                faults.append(f"{name!r} has shape {tuple(tensor.shape)} instead of {sizes}")
            elif not tensor.is_floating_point():
                faults.append(f"{name!r} is not floating-point")
        if faults:
            raise ValueError(f"v does not match the curvature's shapes: {'; '.join(faults)}")


def _owners(parts: dict[str, _Part]) -> dict[str, _Part]:
    """The part that covers each parameter."""
    return {name: part for part in parts.values() for name in (part.weight, part.bias) if name}


def refuse_sua_with_bias(blocks: list[Block]) -> None:
    for block in blocks:
        if block.description.sua and block.bias is not None and not block.objection:
            raise ValueError(
                f"sua=True gives no symmetric matrix on layer {block.name!r}, a convolution with "
                "a bias: use sua=False, or name the layer in skip="
            )


def _spectra(estimator: Estimator) -> dict[Block, Spectrum]:
    spectra = {}
    for block, state in estimator.view().items():
        if block.objection or block.shape is None or not state.life.ready:
            continue
        if not isinstance(state, FisherState):
            raise TypeError(f"{type(state).__name__} has no Fisher matrix: use KFAC or EKFAC")
        decomposer = Decomposer()
        spectra[block] = state.fisher_spectrum(decomposer)
        warn_of_failures([block.name] * decomposer.failed)
    return spectra


def snapshot(estimator: Estimator) -> Curvature:
    """A copy of the estimate, for the layers that have statistics."""
    refuse_sua_with_bias(estimator.blocks)
    net, skipped = estimator.net, summarise(estimator).skipped
    with full_precision(estimator.device):
        spectra = _spectra(estimator)
    names = {id(parameter): name for name, parameter in net.named_parameters()}
    parts = {}
    for block, spectrum in spectra.items():
        shape = block.shape
        assert shape is not None
        copies = _copies(spectrum) | {"values": spectrum.values.expand(shape.matrix).clone()}
        weight, bias = names[id(block.weight)], names.get(id(block.bias))
        parts[block.name] = _Part(weight, bias, shape, Spectrum(**copies))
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
    return Curvature(parts, shapes, left)


def _copies(spectrum: Spectrum) -> dict[str, Any]:
    """A spectrum's tensors, under their names in the file format."""
    tensors = {
        "input_basis": spectrum.input_basis,
        "output_basis": spectrum.output_basis,
        "values": spectrum.values,
    }
    return {key: None if tensor is None else tensor.clone() for key, tensor in tensors.items()}


def _read_part(name: str, entry: Any) -> _Part:
    where = f"layer {name!r}"
    require(entry, ("weight", "bias", "shape", "input_basis", "output_basis", "values"), where)
    shape = read_shape(entry["shape"], where)
    tensors: dict[str, Any] = {"input_basis": None, "output_basis": None}
    sizes = {"input_basis": shape.input_factor, "output_basis": shape.output_factor}
    for key, needed in (sizes | {"values": shape.matrix}).items():
        if len(needed) > 2:
            require_tensor(entry[key], needed, f"{key!r} of {where}")
            tensors[key] = entry[key].clone()
    return _Part(entry["weight"], entry["bias"], shape, Spectrum(**tensors))
