"""All of a net's layers, as an index stores them."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ekfac.curvature.index.codes import Factors, Signs
from ekfac.curvature.index.header import Header
from ekfac.curvature.index.projection import Projection
from ekfac.curvature.index.records import Records
from ekfac.curvature.inverse import Inverse
from ekfac.curvature.queries import Solved
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

_MOST_ERROR = 0.5  # as a share of a code's square. Another example's has about 2.


class Sketch:
    """The `inverse` has the damping of the header."""

    def __init__(self, header: Header, inverse: Inverse) -> None:
        plans = header.layers
        self._coders, self._like = dict[Block, Signs | Factors](), inverse.like
        self._bytes = [plans[block.name]["bytes"] for block in inverse.parts]
        with full_precision():
            for block in inverse.parts:
                plan = plans[block.name]
                projection, signs = Projection(plan["sides"], inverse, block), plan["signs"]
                self._coders[block] = (
                    Factors(projection, header.examples)
                    if signs is None
                    else Signs(projection, plan["bytes"], signs)
                )

    def encode(self, rows: Mapping[Block, Rows], examples: int) -> tuple[Tensor, Tensor]:
        """A batch's `Records.magnitudes` and `Records.codes`."""
        magnitudes = self._like.new_zeros(examples, len(self._coders) + 1)
        codes = self._like.new_zeros(examples, sum(self._bytes), dtype=torch.uint8)
        by_layer = zip(self._coders.items(), codes.split(self._bytes, 1), strict=True)
        with full_precision():
            for number, ((block, coder), room) in enumerate(by_layer):
                if block in rows and (rows[block].own or rows[block].lookups):
                    room[:], magnitudes[:, number], squares = coder.encode(rows[block])
                    magnitudes[:, -1] += squares.to(magnitudes)
        magnitudes[:, -1].sqrt_()
        return magnitudes, codes

    def agree(self, stored: Records, magnitudes: Tensor, codes: Tensor) -> bool:
        """Whether most of these are the stored gradients, to within another device's rounding."""
        sides = [(m.to(self._like), c) for m, c in (stored[-2:], (magnitudes, codes))]
        differing = self._like.new_zeros(())
        for number, (block, coder) in enumerate(self._coders.items()):
            old, new = (
                coder.decode(c.split(self._bytes, 1)[number].to(block.device)).to(m)
                * m[:, [number]]
                for m, c in sides
            )
            errors = (old - new).square().sum(1) / old.square().sum(1)
            differing += (errors > _MOST_ERROR).sum()
        return bool(differing <= len(codes) * len(self._coders) / 4)

    def of_queries(self, solved: Solved) -> list[Tensor]:
        with full_precision():
            return [coder.of_queries(solved.matrices[b]) for b, coder in self._coders.items()]

    def table(self, queries: list[Tensor], records: Records, terms: int) -> Tensor:
        """`terms` is 1, or the number of layers."""
        magnitudes = records.magnitudes.to(self._like)
        table = self._like.new_zeros(terms, len(queries[0]), len(magnitudes))
        codes = records.codes.to(queries[0].device).split(self._bytes, 1)
        with full_precision():
            for number, coder in enumerate(self._coders.values()):
                inner = coder.inner(queries[number], codes[number].to(queries[number].device))
                table[number % terms].addcmul_(inner.to(table), magnitudes[:, number])
        return table
