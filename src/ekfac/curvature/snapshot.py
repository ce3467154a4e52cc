"""A `Curvature` from an estimator's states."""

from dataclasses import replace

from torch import Tensor

from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import Part
from ekfac.engine.diagnostics import warn_of_failures
from ekfac.engine.estimator import Estimator
from ekfac.engine.summary import summarise
from ekfac.layers.block import Block
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.kronecker import Spectrum
from ekfac.linalg.precision import full_precision
from ekfac.options import Likelihood, Settings
from ekfac.states.fisher import FisherState


def refuse_sua_with_bias(blocks: list[Block]) -> None:
    for block in blocks:
        if block.description.sua and block.bias is not None and not block.objection:
            raise ValueError(
                f"sua=True gives no symmetric matrix on layer {block.name!r}, a convolution with "
                "a bias: use sua=False, or name the layer in skip="
            )


def _spectra(estimator: Estimator) -> dict[Block, Spectrum]:
    spectra = {}
    for block, state in estimator.whole_view().items():
        if block.objection or block.shape is None or not state.life.ready:
            continue
        if not isinstance(state, FisherState):
            raise TypeError(f"{type(state).__name__} has no Fisher matrix: use KFAC or EKFAC")
        decomposer = Decomposer()
        spectra[block] = state.fisher_spectrum(decomposer)
        warn_of_failures([block.name] * decomposer.failed)
    return spectra


def snapshot(
    estimator: Estimator, likelihood: Likelihood | None, examples: int | None = None
) -> Curvature:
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
        copy = replace(spectrum, values=spectrum.values.expand(shape.matrix)).map(Tensor.clone)
        weight, bias = names[id(block.weight)], names.get(id(block.bias))
        parts[block.name] = Part(weight, bias, shape, copy)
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
    }
    for name in ("batch_first", "class_axis"):
        if (value := getattr(estimator.settings, name)) != getattr(Settings, name):
            notes[name] = value
    return Curvature(
        parts, shapes, left, {k: note for k, note in notes.items() if note is not None}
    )
