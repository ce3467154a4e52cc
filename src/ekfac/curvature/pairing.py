"""A curvature together with the net that it is of."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from glob import escape
from typing import Any, TypedDict

from torch import nn

from ekfac.capture.meaning import Meaning
from ekfac.curvature.forward import Loss, Objective
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import Part
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.watch import Watch, watching
from ekfac.distributed.shards import reshard
from ekfac.layers.block import Block
from ekfac.layers.discovery import unwrap
from ekfac.messages import listed
from ekfac.options import Settings


class PassOptions(TypedDict, total=False):
    """What a curvature leaves open. Its layers were chosen when it was fitted."""

    batch_first: bool
    examples: int | Callable[..., int] | None
    class_axis: int | None
    ignore_index: int
    process_group: Any


@contextmanager
def paired(
    net: nn.Module, curvature: Curvature, options: Mapping[str, Any]
) -> Iterator[tuple[Watch, dict[Block, Part]]]:
    """Hooks on just the layers that are covered, and each one's part, on the layer's device."""
    if not isinstance(curvature, Curvature):
        raise TypeError(f"curvature must be what ekfac.fit returns, not {type(curvature).__name__}")
    reshard(unwrap(net).modules())
    parameters, parts = dict(unwrap(net).named_parameters()), curvature._parts
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    _require_fit([name for name, sizes in curvature.shapes.items() if shapes.get(name) != sizes])
    if frozen := [name for name in curvature.shapes if not parameters[name].requires_grad]:
        raise ValueError(
            f"the curvature covers {listed('parameter', frozen)}: call requires_grad_()"
        )
    only, sua = list(map(escape, curvature.shapes)), any(p.shape.sua for p in parts.values())
    settings = Settings(only=only, sua=sua, **{**options_of(curvature), **options})
    with watching(net, settings, "scores") as watch:
        names = {parameter: name for name, parameter in parameters.items()}
        by_place = {(part.weight, part.shape.weight_start): part for part in parts.values()}
        found = {}
        for block in watch.index.blocks:
            part = by_place.pop((names[block.weight], block.description.weight_start), None)
            if part is None or block.shape is None or part.shape.matrix != block.shape.matrix:
                _require_fit([names[block.weight]])
            else:
                found[block] = beside(part, block)
        _require_fit([part.weight for part in by_place.values()])
        place = {key: n for n, key in enumerate((p.weight, p.shape) for p in parts.values())}
        yield watch, dict(sorted(found.items(), key=lambda f: place[f[1].weight, f[1].shape]))


def options_of(curvature: Curvature) -> dict[str, Any]:
    """Returns the options that say how the fit read its batches."""
    notes = curvature._notes
    return {name: notes[name] for name in ("batch_first", "class_axis", "ignore_index")}


def meaning_of(curvature: Curvature, watch: Watch, reduction: str | None = None) -> Meaning:
    """What the fit settled, for another loader. Its labels may be laid out otherwise."""
    notes = curvature._notes
    known = {"masked": notes["masked"], "was_shifted": notes["shifted"], "reduction": reduction}
    return Meaning.declared(watch.settings, **known)


def loss_sweep(
    watch: Watch,
    curvature: Curvature,
    function: Loss | None,
    reduction: str | None,
    name: str = "loss_fn",
    progress: bool = False,
) -> Sweep:
    """For the gradients of a function, or with None of the curvature's likelihood."""
    Settings(loss_reduction=reduction or "mean")
    if not (function is None or callable(function)):
        raise TypeError(f"{name} must be callable or None, not {function!r}")
    objective = Objective(function, curvature.likelihood, 0, name)  # type: ignore[arg-type]
    return Sweep(watch, objective, meaning_of(curvature, watch, reduction), progress)


def beside(part: Part, block: Block) -> Part:
    spectrum = part.spectrum.map(lambda t: t.to(**block.like))
    return Part(part.weight, part.bias, part.shape, spectrum)


def _require_fit(misfits: list[str]) -> None:
    if misfits:
        raise ValueError(
            f"the curvature is of another model: the net has no {listed('parameter', misfits)} of "
            "the same shape and kind of layer. Fit it on this net"
        )
