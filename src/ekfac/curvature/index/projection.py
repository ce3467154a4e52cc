"""A layer's gradients in the few coordinates that an index keeps.

The inner product of an example's with a query's estimates their score. Where no directions share
a coordinate, it is exactly the part of the score that the kept ones give.
"""

import hashlib
from collections.abc import Sequence
from functools import cached_property
from typing import TypedDict

import torch
from torch import Tensor

from ekfac.curvature.inverse import Inverse
from ekfac.layers.block import Block
from ekfac.linalg.products import chunk_elements
from ekfac.statistics.example_gradients import ExampleGradients
from ekfac.statistics.rows import Rows

_BALANCING_ROUNDS = 3
_LEAST_VARIANCE = 0.01  # of the damping, since an example may differ from those that were fitted


class Side(TypedDict):
    """The directions that one side keeps, and how many coordinates they make.

    Attributes:
        directions: The leading ones, in order. Neighbours share a coordinate if there are too few.
        unseen: Those along which the fit saw next to no gradient. They share `spare` coordinates.
    """

    directions: list[int]
    coordinates: int
    unseen: list[int]
    spare: int


class Projection:
    """It whitens each side on its own, so that an example's rows can be projected first.

    A query's side makes up the difference from EKFAC's eigenvalues.

    Attributes:
        sizes: How many coordinates each side has.
        like: A tensor with the layer's dtype and device.
    """

    def __init__(self, sides: list[Side], inverse: Inverse, block: Block) -> None:
        self._spectrum = inverse.parts[block].spectrum
        self.like = like = self._spectrum.values
        self.sizes = [side["coordinates"] + side["spare"] for side in sides]
        kept = (side["directions"] + side["unseen"] for side in sides)
        self._directions = [torch.tensor(each, device=like.device) for each in kept]
        self._places = [_coordinates_of(side).to(like.device) for side in sides]
        self._unshared = [
            s["coordinates"] * (len(s["directions"]) == s["coordinates"]) for s in sides
        ]
        self._inverses = inverse.values[block]
        weights = _balanced(*self._variances())
        signs = (1 - hashed(f"side {axis}", len(w)) % 2 * 2 for axis, w in enumerate(weights))
        # The first is positive, so that a side with one direction needs no work.
        self._weights = [w * (s * s[0]).to(w) for w, s in zip(weights, signs, strict=True)]

    def shares(self) -> Tensor:
        """The deviation of what each coordinate adds to a score."""
        examples, queries = self._variances()
        examples = self._folded(examples, [w.square() for w in self._weights])
        queries = self._folded(queries, [w.pow(-2) for w in self._weights])
        return examples.sqrt_() * queries.sqrt_()

    def self_influences(self, inverses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Relates the coordinates to the self-influence under some damped inverse eigenvalues.

        Returns:
            What the square of each coordinate adds to it. That is exact for a coordinate with one
            direction, and else a mean. Then the mean of those squares, by the fit, and the mean
            self-influence in all directions, kept or not.
        """
        variances, kept = self._variances()[0], self._kept(inverses.flatten(0, -3))
        ones, squares = ([weights.pow(n) for weights in self._weights] for n in (0, 2))
        worths = self._folded(variances * kept, ones) / self._folded(variances, squares)
        means = self._folded(self._kept(self.like.flatten(0, -3)), squares)
        return worths, means, (self.like * inverses).sum()

    def _variances(self) -> tuple[Tensor, Tensor]:
        """Along the directions that are kept, of an example's gradient and a solved query's."""
        values, inverses = (self._kept(t.flatten(0, -3)) for t in (self.like, self._inverses))
        values = values + _LEAST_VARIANCE / inverses
        return values, values * inverses * inverses

    def of_queries(self, solved: Tensor) -> Tensor:
        """(query, *coordinates), from `Solved.matrices`."""
        found = solved.new_empty(len(solved), *self.sizes)
        weights = [each.reciprocal() for each in self._weights]
        step = max(chunk_elements(solved.device) // self.like.numel(), 1)  # to stay in the cache
        for some, into in zip(solved.flatten(1, -3).split(step), found.split(step), strict=True):
            into.copy_(self._folded(self._kept(some), weights))
        return found

    def of_rows(self, rows: Rows) -> ExampleGradients:
        """With the outputs and inputs projected. `of_groups` does the rest."""
        return ExampleGradients(rows, *self._bases)

    def of_groups(self, gradients: Tensor) -> Tensor:
        """(example, *coordinates), from (..., group, example, output, input)."""
        kept = gradients.flatten(0, -4).transpose(0, 1)
        if kept.shape[1] > 1:
            kept = self._fold(kept[:, self._directions[0]] * self._weights[0][:, None, None], 0)
        return kept

    @cached_property
    def _bases(self) -> tuple[Tensor, Tensor]:
        spectrum, found = self._spectrum, []
        for axis, basis in (2, spectrum.input_basis), (1, spectrum.output_basis):
            matrix = spectrum.values.new_zeros(spectrum.values.shape[axis - 3], self.sizes[axis])
            matrix[self._directions[axis], self._places[axis]] = self._weights[axis]
            groups = spectrum.values.shape[-3]
            found.append(matrix.expand(groups, -1, -1) if basis is None else basis @ matrix)
        return found[0], found[1]

    def _kept(self, matrices: Tensor) -> Tensor:
        for axis, directions in enumerate(self._directions):
            if matrices.shape[axis - 3] > 1:
                matrices = selected(matrices, axis - 3, directions)
        return matrices

    def _folded(self, kept: Tensor, weights: Sequence[Tensor]) -> Tensor:
        groups, outputs, inputs = weights
        kept = kept * (groups[:, None, None] * outputs[:, None] * inputs)
        for axis in range(3):
            kept = self._fold(kept, axis)
        return kept

    def _fold(self, kept: Tensor, axis: int) -> Tensor:
        dim, sizes = axis - 3, list(kept.shape)
        if sizes[dim] == self.sizes[axis]:
            return kept
        # Directions that have a coordinate to themselves are copied, which is far quicker.
        alone, shared = kept.tensor_split([start := self._unshared[axis]], dim)
        sizes[dim] = self.sizes[axis] - start
        sums = kept.new_zeros(sizes).index_add_(dim, self._places[axis][start:] - start, shared)
        return torch.cat([alone, sums], dim) if start else sums


def _coordinates_of(side: Side) -> Tensor:
    """Returns the coordinate that each of the side's directions is added to."""
    leading, unseen = (
        torch.arange(len(d), device="cpu") for d in (side["directions"], side["unseen"])
    )
    first_spare = side["coordinates"]
    spare = first_spare + unseen % max(side["spare"], 1)
    return torch.cat([leading * first_spare // len(leading), spare])


def selected(tensor: Tensor, axis: int, places: Tensor) -> Tensor:
    """`index_select`, which on the last axis is several times slower on a CPU."""
    if axis != -1:
        return tensor.index_select(axis, places)
    return tensor.gather(-1, places.expand(*tensor.shape[:-1], -1))


def _balanced(examples: Tensor, queries: Tensor) -> list[Tensor]:
    """Weights for each side's directions, which make the two sets of variances alike.

    Examples are multiplied by them and queries divided. That leaves the least noise in a score.
    """
    weights = [examples.new_ones(size) for size in examples.shape]
    for axis in [a for a in range(3) if a or len(examples) > 1] * _BALANCING_ROUNDS:
        others = [other for other in range(3) if other != axis]
        ratio = queries.sum(others, True).sqrt() / examples.sum(others, True).sqrt()
        examples, queries = examples * ratio, queries / ratio
        weights[axis] *= ratio.flatten().sqrt()
    return weights


def hashed(label: str, count: int) -> Tensor:
    """Random integers, which no release of torch can change."""
    digest = hashlib.shake_128(label.encode()).digest(4 * count)
    return torch.frombuffer(bytearray(digest), dtype=torch.int32)
