"""What is preconditioned, what it costs, and what is left alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ekfac.engine.estimator import Estimator
from ekfac.layers.discovery import left_alone
from ekfac.linalg.precision import working_dtype


@dataclass(frozen=True)
class LayerSummary:
    """One preconditioned layer. A lazy layer that has not run has empty sizes and 0 bytes."""

    input_factor: tuple[int, ...]
    output_factor: tuple[int, ...]
    bytes: int


@dataclass(frozen=True)
class ParameterSummary:
    """How AutoKFAC moves one parameter."""

    rule: str
    rate: float


@dataclass(frozen=True, repr=False)
class Summary:
    """A printable account of a preconditioner.

    Attributes:
        layers: For each layer's name, the sizes of its `input_factor` and `output_factor`, as
            (group, n, n) or as (group, n) if diagonal, and the `bytes` that its state takes.
        skipped: For each trainable parameter that is not preconditioned, the reason.
        parameters: From `AutoKFAC` only: each parameter's `rule`, and its `rate` on the next step.
            That is the root mean square of a matrix's step, or the learning rate of Adam's.
    """

    layers: dict[str, LayerSummary]
    skipped: dict[str, str]
    parameters: dict[str, ParameterSummary] | None = None

    @property
    def bytes(self) -> int:
        """The size of the whole state."""
        return sum(layer.bytes for layer in self.layers.values())

    def __repr__(self) -> str:
        rows = [("layer", "input factor", "output factor", "bytes")]
        for name, layer in self.layers.items():
            sides = _side(layer.input_factor), _side(layer.output_factor)
            rows.append((name, *sides, f"{layer.bytes:,}"))
        rows.append(("total", "", "", f"{self.bytes:,}"))
        lines = _aligned(rows)
        if self.parameters:
            steps = [(name, f"{p.rate:.2g}", p.rule) for name, p in self.parameters.items()]
            lines += ["", *_aligned([("parameter", "rate", "rule"), *steps])]
        if self.skipped:
            lines += ["", "Not preconditioned:"]
            lines += [f"  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def summarise(estimator: Estimator) -> Summary:
    layers = {}
    for block, state in estimator.view().items():
        if block.objection:
            continue
        if (shape := block.shape) is None:
            layers[block.name] = LayerSummary((), (), 0)
        else:
            size = sum(map(math.prod, state.layout().values()))
            size *= working_dtype(block.weight.dtype).itemsize
            layers[block.name] = LayerSummary(shape.input_factor, shape.output_factor, size)
    return Summary(layers, left_alone(estimator.net, estimator.blocks, estimator.roster.reasons))


def _side(sizes: tuple[int, ...]) -> str:
    if not sizes:
        return "lazy"
    text = f"{sizes[1]} x {sizes[1]}" if len(sizes) == 3 else f"{sizes[1]} diagonal"
    return text if sizes[0] == 1 else f"{sizes[0]} of {text}"
