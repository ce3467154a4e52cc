"""The result of a fit, and how new data is added to it without sweeping the old again."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TypedDict

from torch import Tensor

from ekfac.curvature.matrix import Curvature
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Spectrum, diagonal_of, sandwich
from ekfac.statistics.batch import Counts
from ekfac.statistics.calls import Sums
from ekfac.statistics.grams import merge_lookups


class FactorSize(TypedDict):
    """What a spectrum does not show of the two factors that it was made from."""

    rows: float
    traces: list[float]  # of each group's input factor


@dataclass(frozen=True)
class Estimate:
    """A layer whose size is not known is taken to have had inputs like the new ones."""

    curvature: Curvature
    sizes: Mapping[str, FactorSize]

    @property
    def examples(self) -> int:
        return self.curvature.examples or 0

    def spectrum(self, block: Block) -> Spectrum | None:
        if (part := self.curvature._parts.get(block.name)) is None:
            return None
        if part.shape != block.shape:
            raise ValueError(
                f"layer {block.name!r} was fitted with other options, or has changed: fit anew"
            )
        return part.spectrum.map(lambda tensor: tensor.to(**block.like))

    def pooled(self, block: Block, new: Sums, counts: Counts) -> tuple[Sums, Counts]:
        """The factors of all the data, and their counts."""
        examples, old = counts.examples + self.examples, self.spectrum(block)
        if old is None or "input" not in new:
            return new, replace(counts, examples=examples)
        new, size = merge_lookups(new), self.sizes.get(block.name)
        traces, rows = diagonal_of(new["input"]).sum(-1), counts.positions * self.examples
        if size is not None:
            traces, rows = traces.new_tensor(size["traces"]), size["rows"]
        # The sums of an outer product's rows and columns give its two vectors, up to their scales.
        inputs, outputs = old.values.sum(-2), old.values.sum(-1)
        inputs = inputs * (traces / inputs.sum(-1))[:, None]
        outputs = outputs * (self.examples / rows / traces)[:, None]
        factors = {"input": (old.input_basis, inputs), "output": (old.output_basis, outputs)}
        total = rows + counts.rows
        pooled = {side: new[side].lerp(_factor(*f), rows / total) for side, f in factors.items()}
        return pooled, Counts(examples, total, total)

    def with_table(self, block: Block, new: Spectrum, examples: int) -> Spectrum:
        """`new` has the table of that many examples. The earlier one is carried into its basis."""
        share = self.examples / (self.examples + examples)
        values = new.values * (1 - share)
        if (old := self.spectrum(block)) is not None:
            outputs = _overlaps(new.output_basis, old.output_basis)
            values += share * sandwich(
                outputs, old.values, _overlaps(new.input_basis, old.input_basis)
            )
        return replace(new, values=values)


def _factor(basis: Tensor | None, values: Tensor) -> Tensor:
    values = values.nan_to_num(0)  # of a layer whose every gradient was zero
    return values if basis is None else basis * values[:, None] @ basis.mT


def _overlaps(new: Tensor | None, old: Tensor | None) -> Tensor | None:
    return None if new is None or old is None else (new.mT @ old).square()
