"""Encoding and scoring all of a net's layers together, as the records of an index hold them."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from ekfac.curvature.index.codes import BIT_CODES, OuterProductCode, Projector, SignCode
from ekfac.curvature.index.files import Header, Records
from ekfac.curvature.influence.queries import Inverse, SolvedQueries
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

# A gradient's error is relative to its own size, or to this fraction of the mean size if that is
# larger.
_NEGLIGIBLE = 0.1
_OUTLIER = 10  # A single example may be off by this many times the tolerance.


class Sketch:
    """The code of each layer, as the header plans it. `inverse` must have the header's damping."""

    def __init__(self, header: Header, inverse: Inverse) -> None:
        plans = header.layers
        self._coders, self._like = dict[Block, SignCode | OuterProductCode](), inverse.like
        self._bytes = [plans[block.name]["bytes"] for block in inverse.parts]
        with full_precision():
            for block in inverse.parts:
                plan = plans[block.name]
                projection, masks = (
                    Projector(plan["sides"], inverse, block),
                    (plan["signs"], plan["added"]),
                )
                self._coders[block] = (
                    OuterProductCode(projection, header.examples)
                    if plan["code"] == "factors"
                    else BIT_CODES[plan["code"]](projection, plan["bytes"], *masks)
                )

    def encode(self, rows: Mapping[Block, Rows], examples: int) -> tuple[Tensor, Tensor]:
        """Returns a batch's `Records.magnitudes` and `Records.codes`."""
        magnitudes = self._like.new_zeros(examples, len(self._coders) + 1)
        codes = self._like.new_zeros(examples, sum(self._bytes), dtype=torch.uint8)
        by_layer = zip(self._coders.items(), codes.split(self._bytes, 1), strict=True)
        with full_precision():
            for number, ((block, coder), target) in enumerate(by_layer):
                if block in rows and (rows[block].own or rows[block].lookups):
                    target[:], magnitudes[:, number], squares = coder.encode(rows[block])
                    magnitudes[:, -1] += squares.to(magnitudes)
        magnitudes[:, -1].sqrt_()
        return magnitudes, codes

    def agree(self, stored: Records, magnitudes: Tensor, codes: Tensor, tolerance: float) -> bool:
        """Returns whether these are the stored gradients, to within a mean relative error.

        The error is an L1 norm. A small change of the gradient flips only a few bits, and the L1
        norm of those flips grows in proportion to the change, which the L2 norm does not.
        """
        if len(codes) != len(stored.codes):
            return False
        # The file's magnitudes are rounded.
        sides = [(m.bfloat16().to(self._like), c) for m, c in (stored[-2:], (magnitudes, codes))]
        errors = self._like.new_zeros(len(codes))
        for number, (block, coder) in enumerate(self._coders.items()):
            old, new = (
                (
                    coder.decode(c.split(self._bytes, 1)[number].to(block.device)).to(m)
                    * m[:, [number]]
                ).nan_to_num_(0, 0, 0)
                for m, c in sides
            )
            sizes = old.abs().sum(1).maximum(new.abs().sum(1))
            # A confident example's gradient is tiny, and may be mostly rounding.
            shares = (old - new).abs().sum(1) / sizes.clamp(min=sizes.mean() * _NEGLIGIBLE)
            errors += shares.nan_to_num_(0) * self._bytes[number] / sum(self._bytes)
        most = _OUTLIER * tolerance + 1 / sum(self._bytes)  # This allows for a few flipped bits.
        return bool((errors.mean() <= tolerance) & (errors.max() <= most))

    def self_influences(self, inverse: Inverse) -> Callable[[Records], Tensor]:
        """Returns a function that estimates each record's self-influence under this inverse."""
        with full_precision():
            layers = [c.self_influences(inverse.values[b]) for b, c in self._coders.items()]

        def of_records(records: Records) -> Tensor:
            squares, codes = records.magnitudes.to(self._like).square(), records.codes
            by_layer = zip(layers, codes.split(self._bytes, 1), strict=True)
            with full_precision():
                terms = [layer(some).to(squares) for layer, some in by_layer]
            return (torch.stack(terms, 1) * squares[:, :-1]).sum(1)

        return of_records

    def of_queries(self, solved: SolvedQueries) -> list[Tensor]:
        """Returns each layer's projection of the queries."""
        with full_precision():
            return [coder.of_queries(solved.matrices[b]) for b, coder in self._coders.items()]

    def table(self, queries: list[Tensor], records: Records, terms: int) -> Tensor:
        """Returns the scores, (term, query, record). `terms` is 1, or the number of layers."""
        magnitudes = records.magnitudes.to(self._like)
        table = self._like.new_zeros(terms, len(queries[0]), len(magnitudes))
        codes = records.codes.to(queries[0].device).split(self._bytes, 1)
        with full_precision():
            for number, coder in enumerate(self._coders.values()):
                inner = coder.inner(queries[number], codes[number].to(queries[number].device))
                table[number % terms].addcmul_(inner.to(table), magnitudes[:, number])
        return table
