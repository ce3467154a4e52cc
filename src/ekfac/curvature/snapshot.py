"""A `Curvature` from the spectra of a net's blocks."""

from dataclasses import replace

from torch import Tensor

from ekfac.capture.meaning import Meaning
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import Part
from ekfac.layers.block import Block
from ekfac.layers.index import LayerIndex
from ekfac.linalg.kronecker import Spectrum
from ekfac.options import Likelihood


def refuse_sua_with_bias(blocks: list[Block]) -> None:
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
    """It holds copies of the spectra."""
    net, skipped = index.net, index.skipped()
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
        "batch_first": index.settings.batch_first,
        "class_axis": meaning.class_axis,
        "ignore_index": meaning.ignore_index,
        "masked": meaning.masked,
        "shifted": meaning.shifted,
    }
    return Curvature(parts, shapes, left, notes)
