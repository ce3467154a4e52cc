"""The result of `summary()`, and the pieces that the preconditioners and `AutoKFAC` share."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class LayerSummary:
    """The sizes of one preconditioned layer. A lazy layer that has not run has empty sizes."""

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
    """A printable account of a preconditioner or of `AutoKFAC`.

    Attributes:
        layers: For each layer's name, the sizes of its `input_factor` and `output_factor`, as
            (group, n, n) or as (group, n) if diagonal, and the `bytes` that its state takes.
        skipped: For each trainable parameter that is not preconditioned, the reason.
        parameters: From `AutoKFAC` only: each parameter's `rule`, and its `rate` on the next step.
            That is the root mean square of a matrix's step, or the learning rate of Adam's.
        overview: The sentences that are printed first: what each group's `lr` became and why, how
            many weights take each kind of step, and the size of the state beside AdamW's.
    """

    layers: dict[str, LayerSummary]
    skipped: dict[str, str]
    parameters: dict[str, ParameterSummary] | None = None
    overview: tuple[str, ...] = ()

    @property
    def bytes(self) -> int:
        """The number of bytes that the curvature of all layers takes."""
        return sum(layer.bytes for layer in self.layers.values())

    def __repr__(self) -> str:
        rows = [("layer", "input factor", "output factor", "bytes")]
        for name, layer in self.layers.items():
            sides = _side(layer.input_factor), _side(layer.output_factor)
            rows.append((name, *sides, f"{layer.bytes:,}"))
        rows.append(("total", "", "", f"{self.bytes:,}"))
        lines = [*self.overview, ""] * bool(self.overview) + _aligned(rows)
        if self.parameters:
            steps = [(name, f"{p.rate:.2g}", p.rule) for name, p in self.parameters.items()]
            lines += ["", *_aligned([("parameter", "rate", "rule"), *steps])]
        if self.skipped:
            lines += ["", "Not preconditioned:"]
            lines += [f"  {name}: {reason}" for name, reason in self.skipped.items()]
        return "\n".join(lines)


def weight_counts_line(counts: Mapping[str, int]) -> str:
    """Returns a line of the overview, from the number of weights that each phrase applies to."""
    total = max(sum(counts.values()), 1)
    parts = (f"{count:,} ({count / total:.1%}) {kind}" for kind, count in counts.items() if count)
    return f"Weights: {', '.join(parts) or 'none yet'}."


def state_size_line(size: int, trained: Iterable[Tensor], holds: str) -> str:
    """Returns the overview's line on memory. AdamW keeps two moments in each parameter's dtype."""
    adamw = 2 * sum(p.numel() * p.itemsize for p in trained)
    ratio = f", {size / adamw:.2f} times AdamW's {adamw:,}" if adamw else ""
    return f"State: {size:,} bytes{ratio}. {holds}"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Formats the rows of a table, with the first column to the left and the rest to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
        for name, *cells in rows
    ]


def _side(sizes: tuple[int, ...]) -> str:
    """Describes a factor's shape in words, such as "64 x 64"."""
    if not sizes:
        return "lazy"
    text = f"{sizes[1]} x {sizes[1]}" if len(sizes) == 3 else f"{sizes[1]} diagonal"
    return text if sizes[0] == 1 else f"{sizes[0]} of {text}"


def layer_figures(
    name: str, size: float, weight_rms: float, cosine: float | None = None
) -> dict[str, float]:
    """Returns one layer's entries in `stats()`. `size` is the root mean square of its step."""
    figures = {
        "size": size,
        "ratio": size / weight_rms if weight_rms else math.inf,
        "cosine": cosine,
    }
    return {f"{key}/{name}": float(value) for key, value in figures.items() if value is not None}
