"""Compressing one layer's gradient for an index, and scoring the result against queries.

There are two stages. The `Projector` keeps the directions of the eigenbasis that matter most, as a
small box of coordinates with shape (group, output, input). A code then quantises those: `SignCode`
and `PeakCode` to a bit or less each, and `OuterProductCode` by storing the two vectors of a
rank-one gradient.

The inner product of an example's coordinates with a query's estimates their score. If no two
directions share a coordinate, it is exactly the part of the score that the kept directions give.
"""

import hashlib
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.curvature.influence.queries import Inverse
from ekfac.curvature.passes.by_example import bilinear, whole_pieces
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import with_cpu_fallback
from ekfac.linalg.noise import probes
from ekfac.linalg.products import chunk_elements, matmul
from ekfac.statistics.example_gradients import ExampleGradients
from ekfac.statistics.rows import Rows

_BALANCING_ROUNDS = 3
# Each variance is raised by this fraction of the damping, since an example may differ from those
# that were fitted.
_MIN_VARIANCE = 0.01


class Side(TypedDict):
    """The directions that one side of a layer keeps, and how many coordinates they make.

    Attributes:
        directions: The leading ones, in order. If there are fewer `coordinates`, neighbours are
            added up with random signs.
        unseen: Those along which the fit saw almost no gradient. They share `spare` coordinates.
            The inverse is largest there, so a rare example's score may lie mostly in them.
    """

    directions: list[int]
    coordinates: int
    unseen: list[int]
    spare: int


class Projector:
    """Maps examples' gradients and solved queries to the coordinates that an index keeps.

    Each side of an example's gradient gets its own weighted selection of directions. So the rows
    can be projected before they are multiplied, and the full gradient is never built. The queries
    are divided by the same weights, which therefore cancel in a score.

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
        signs = (
            1 - stable_random(f"side {axis}", len(w)) % 2 * 2 for axis, w in enumerate(weights)
        )
        # The first sign is positive, so that a side with one direction needs no work.
        self._weights = [w * (s * s[0]).to(w) for w, s in zip(weights, signs, strict=True)]

    def shares(self) -> Tensor:
        """Returns the standard deviation of each coordinate's contribution to a score."""
        examples, queries = self._variances()
        examples = self._folded(examples, [w.square() for w in self._weights])
        queries = self._folded(queries, [w.pow(-2) for w in self._weights])
        return examples.sqrt_() * queries.sqrt_()

    def self_influences(self, inverses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns what is needed to estimate self-influence under these inverse eigenvalues.

        Returns:
            Three tensors. The first is the weight of each squared coordinate in the self-influence,
            which is exact if the coordinate has one direction. The second is the mean of each
            squared coordinate, by the fit. The third is the mean self-influence over all
            directions, kept or not.
        """
        variances, kept = self._variances()[0], self._kept(inverses.flatten(0, -3))
        ones, squares = ([weights.pow(n) for weights in self._weights] for n in (0, 2))
        contributions = self._folded(variances * kept, ones) / self._folded(variances, squares)
        means = self._folded(self._kept(self.like.flatten(0, -3)), squares)
        return contributions, means, (self.like * inverses).sum()

    def _variances(self) -> tuple[Tensor, Tensor]:
        """Returns the variances of an example and of a solved query along the kept directions."""
        values, inverses = (self._kept(t.flatten(0, -3)) for t in (self.like, self._inverses))
        values = values + _MIN_VARIANCE / inverses
        return values, values * inverses * inverses

    def of_queries(self, solved: Tensor) -> Tensor:
        """Returns (query, *coordinates) for one of `SolvedQueries.matrices`."""
        found = solved.new_empty(len(solved), *self.sizes)
        weights = [each.reciprocal() for each in self._weights]
        # A chunk of this size stays in the cache.
        step = max(chunk_elements(solved.device) // self.like.numel(), 1)
        for some, into in zip(solved.flatten(1, -3).split(step), found.split(step), strict=True):
            into.copy_(self._folded(self._kept(some), weights))
        return found

    def of_rows(self, rows: Rows) -> ExampleGradients:
        """Returns the gradients with two sides projected. `of_groups` projects the third."""
        return ExampleGradients(rows, *self._bases)

    def of_groups(self, gradients: Tensor) -> Tensor:
        """Turns (..., group, example, output, input) into (example, *coordinates)."""
        kept = gradients.flatten(0, -4).transpose(0, 1)
        if kept.shape[1] > 1:
            kept = self._fold(kept[:, self._directions[0]] * self._weights[0][:, None, None], 0)
        return kept

    @cached_property
    def _bases(self) -> tuple[Tensor, Tensor]:
        """The matrices that rotate and project the input rows and the output rows."""
        spectrum, found = self._spectrum, []
        for axis, basis in (2, spectrum.input_basis), (1, spectrum.output_basis):
            matrix = spectrum.values.new_zeros(spectrum.values.shape[axis - 3], self.sizes[axis])
            matrix[self._directions[axis], self._places[axis]] = self._weights[axis]
            groups = spectrum.values.shape[-3]
            found.append(matrix.expand(groups, -1, -1) if basis is None else basis @ matrix)
        return found[0], found[1]

    def _kept(self, matrices: Tensor) -> Tensor:
        """Selects the kept directions on the last three axes."""
        for axis, directions in enumerate(self._directions):
            if matrices.shape[axis - 3] > 1:
                matrices = selected(matrices, axis - 3, directions)
        return matrices

    def _folded(self, kept: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Weights the kept directions, and adds up those that share a coordinate."""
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
    """Selects entries along an axis.

    On a CPU's last axis, `gather` is faster than `index_select`.
    """
    if axis != -1:
        return tensor.index_select(axis, places)
    return tensor.gather(-1, places.expand(*tensor.shape[:-1], -1))


def _balanced(examples: Tensor, queries: Tensor) -> list[Tensor]:
    """Returns weights for each side's directions that make the two sets of variances alike.

    Examples are multiplied by the weights and queries are divided by them. That leaves the exact
    score as it is, and minimises the noise that sharing and quantising add.
    """
    weights = [examples.new_ones(size) for size in examples.shape]
    for axis in [a for a in range(3) if a or len(examples) > 1] * _BALANCING_ROUNDS:
        others = [other for other in range(3) if other != axis]
        ratio = queries.sum(others, True).sqrt() / examples.sum(others, True).sqrt()
        examples, queries = examples * ratio, queries / ratio
        weights[axis] *= ratio.flatten().sqrt()
    return weights


def stable_random(label: str, count: int) -> Tensor:
    """Returns random int32s from a hash of the label, so no release of torch can change them."""
    digest = hashlib.shake_128(label.encode()).digest(4 * count)
    return torch.frombuffer(bytearray(digest), dtype=torch.int32)


# The codes

BLOCK_BYTES = 8

_BLOCK = 8 * BLOCK_BYTES
_LEVELS = 127
# If scoring one query takes more multiplications than this, a low-rank matrix stands in for it.
_MAX_PRODUCTS = 2**26
# That matrix has the rank `_RANK`, and is used only if it keeps `_MIN_HELD` of the query's norm.
_RANK, _MIN_HELD = 4, 0.99


class Coded(NamedTuple):
    """The encoded gradients of a batch's examples, for one layer."""

    codes: Tensor  # Their shape is (example, byte).
    magnitudes: Tensor  # The decoded values are multiplied by these.
    squares: Tensor  # These approximate the self-influence within the kept coordinates.


class SignCode:
    """Stores one sign bit for each of the coordinates that add most to a score.

    The coordinates are first mixed by a Hadamard transform in random blocks of 64. That gives them
    similar sizes, so that one magnitude suits them all, even if a gradient is sparse or of low
    rank.
    """

    per_byte = 8  # A byte holds this many coordinates.
    _agreement = math.sqrt(2 / math.pi)  # This is the mean product of a normal value with its code.

    def __init__(self, projection: Projector, size: int, chosen: str, added: str) -> None:
        """Takes the masks `chosen` and `added` that `choose` returned for `size` bytes."""
        self._projection, like, slots = projection, projection.like, self.per_byte * size
        first, second = (_places(mask).to(like.device) for mask in (chosen, added))
        # A small layer may have too few coordinates to fill its last block.
        self._count, self._chosen = len(first), F.pad(first, (0, slots - len(first)))
        self._added = second.split(slots) if len(second) else ()
        numbers = torch.arange(256, device=like.device)
        # The decoded values of each possible byte, (256, coordinate).
        self._values = self._decoded(numbers).to(like)
        parities = _bits(numbers[:_BLOCK, None] & numbers[:_BLOCK]).sum(-1) % 2
        self._hadamard = (1 - 2 * parities).to(like) / _BLOCK**0.5

    @classmethod
    def choose(cls, projection: Projector, sides: list[Side], size: int) -> tuple[str, str]:
        """Returns two hexadecimal masks of the coordinates to keep in `size` bytes.

        The first has the most valuable ones. The second has the remaining spare coordinates, which
        are added onto those. That costs no bytes, and adds almost no noise unless an example has a
        gradient in an unseen direction.
        """
        shares = projection.shares()
        is_spare = torch.ones_like(shares, dtype=torch.bool)
        is_spare[tuple(slice(side["coordinates"]) for side in sides)] = False
        best = shares.flatten().topk(min(cls.per_byte * size, shares.numel()), sorted=False).indices
        chosen = torch.zeros_like(is_spare).flatten().index_fill_(0, best, True)
        return _hexadecimal(chosen), _hexadecimal(is_spare.flatten() & ~chosen)

    def encode(self, rows: Rows) -> Coded:
        parts = []
        for _, gradients in self._projection.of_rows(rows).chunks(whole_pieces(rows)):
            kept = self._kept(self._projection.of_groups(gradients))
            squares = torch.linalg.vector_norm(kept, dim=1).square()
            codes, agreement = self._rounded(self._mixed(kept))
            # This magnitude makes the scores unbiased. A least-squares fit would shrink them.
            parts.append(
                (codes, squares / agreement.clamp_(min=torch.finfo(kept.dtype).tiny), squares)
            )
        return Coded(*map(torch.cat, zip(*parts, strict=True)))

    def decode(self, codes: Tensor) -> Tensor:
        return self._values[codes.long()].flatten(1)

    def of_queries(self, solved: Tensor) -> Tensor:
        return self._mixed(self._kept(self._projection.of_queries(solved)))

    def self_influences(self, inverses: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that gives each code's self-influence at a magnitude of 1.

        A magnitude shows only the norm of the kept coordinates. The others are assumed to be in
        proportion.
        """
        _, means, whole = self._projection.self_influences(inverses)
        ratio = (whole / self._kept(means[None]).sum()).nan_to_num(0, 0, 0)
        return lambda codes: (ratio * self._agreement**2 * len(self._chosen)).expand(len(codes))

    def _kept(self, coordinates: Tensor) -> Tensor:
        kept = selected(coordinates.flatten(1), -1, self._chosen)
        kept[:, self._count :] = 0
        for places in self._added:
            kept[:, : len(places)] += selected(coordinates.flatten(1), -1, places)
        return kept

    def _mixed(self, kept: Tensor) -> Tensor:
        return matmul(kept.view(-1, _BLOCK), self._hadamard).reshape_as(kept)

    def _rounded(self, mixed: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the codes, and the inner product of each example with its decoded code."""
        codes = _packed(mixed.relu().bool())  # On a CPU this is twice as fast as `> 0`.
        return codes, mixed.abs_().sum(1)

    def _decoded(self, codes: Tensor) -> Tensor:
        return _bits(codes) * 2 - 1

    def inner(self, queries: Tensor, codes: Tensor) -> Tensor:
        """Returns the inner products of projected queries with the codes, (query, example).

        On a CPU it looks up each byte's contribution in a table, which is far less work. An
        accelerator decodes and multiplies, since it is fast at products and MPS may have no
        `embedding_bag`.
        """
        if not queries.is_cpu:
            step = max(chunk_elements(queries.device) // queries.shape[1], 1)
            return torch.cat([queries @ self.decode(some).T for some in codes.split(step)], 1)
        by_byte = queries.T.contiguous().unflatten(0, (-1, self.per_byte))
        found = queries.new_zeros(len(codes), len(queries))
        step = max(chunk_elements(queries.device) // max(256 * len(queries), len(codes)), 1)
        starts = 256 * torch.arange(step, dtype=torch.int32, device=queries.device)
        for some, weights in zip(codes.split(step, 1), by_byte.split(step), strict=True):
            table = torch.bmm(self._values.expand(len(weights), -1, -1), weights).flatten(0, 1)
            found += F.embedding_bag(some.int().add_(starts[: len(weights)]), table, mode="sum")
        return found.T


class PeakCode(SignCode):
    """Stores four bits for every eight coordinates: which one is largest, and its sign.

    This suits a layer with far more coordinates than bits, since it keeps a quarter more signal for
    each bit. The largest of eight normal magnitudes has a squared mean of 3.2, whereas four signs
    keep 4 × 2/π = 2.5.
    """

    per_byte = 16
    _agreement = 1.783 / 8

    def of_queries(self, solved: Tensor) -> Tensor:
        return super().of_queries(solved).mT.flatten(1)

    def _mixed(self, kept: Tensor) -> Tensor:
        """Returns (example, member, group). Each group of eight lies within one block."""
        return (self._hadamard @ kept.unflatten(1, (_BLOCK, -1))).view(len(kept), 8, -1)

    def _rounded(self, mixed: Tensor) -> tuple[Tensor, Tensor]:
        # Each value's position is stored in its lowest three bits, so that `amax` also finds the
        # position. `argmax` is slow on a CPU.
        members = torch.arange(8, dtype=torch.int32, device=mixed.device)[:, None]
        marked = mixed.float().view(torch.int32).bitwise_and_(-8).bitwise_or_(members)
        highest, lowest = marked.view(torch.float32).amax(1), marked.view(torch.float32).amin(1)
        peaks = highest.where(highest > -lowest, lowest)
        bits = peaks.view(torch.int32)
        halves = (bits & 7 | bits >> 28 & 8).to(torch.uint8)
        return halves[:, ::2] | halves[:, 1::2] << 4, peaks.abs().sum(1, dtype=mixed.dtype)

    def _decoded(self, codes: Tensor) -> Tensor:
        halves = torch.stack([codes & 15, codes >> 4], -1)
        return (F.one_hot(halves & 7, 8) * (1 - (halves >> 3) * 2)[..., None]).flatten(-2)


BIT_CODES = {"signs": SignCode, "peaks": PeakCode}


class OuterProductCode:
    """Stores the two vectors of a rank-one gradient, in one byte for each coordinate.

    It is for a layer with one row for each example. The signs of that outer product would say no
    more than the signs of the two vectors.
    """

    def __init__(self, projection: Projector, examples: int) -> None:
        """Takes the number of `examples` that each query will be scored against."""
        self._projection = projection
        self._is_costly = examples * math.prod(projection.sizes) > _MAX_PRODUCTS

    def encode(self, rows: Rows) -> Coded:
        """Rounds each vector to 255 levels, whose spacing goes into the magnitude."""
        piece, *others = whole_pieces(rows)
        if others or piece.positions * piece.entries > 1:
            raise ValueError(
                f"layer {rows.block.name!r} had one row for each example in the first batch, and "
                "now has more: delete the index, and start train with a batch like this one"
            )
        x, gy = rows.cut(piece, slice(0, rows.examples))
        ((inputs, outputs),) = self._projection.of_rows(rows).row_pairs(piece.layer, x, gy)
        vectors = outputs[0, :, 0], inputs[0, :, 0]
        steps = [vector.abs().amax(1) / _LEVELS for vector in vectors]
        levels = torch.cat([v / step[:, None] for v, step in zip(vectors, steps, strict=True)], 1)
        codes = levels.nan_to_num_(0, 0, 0).round_().to(torch.int8).view(torch.uint8)
        first, second = (vector.square().sum(1) for vector in vectors)
        return Coded(codes, steps[0] * steps[1], first * second)

    def decode(self, codes: Tensor) -> Tensor:
        return codes.view(torch.int8).float()

    def of_queries(self, solved: Tensor) -> Tensor:
        return self._projection.of_queries(solved)[:, 0]

    def self_influences(self, inverses: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function that gives each code's self-influence at a magnitude of 1.

        It is exact within the kept coordinates.
        """
        contributions, means, whole = self._projection.self_influences(inverses)
        contributions = contributions * (whole / (contributions * means).sum()).nan_to_num(1, 1, 1)

        def of_codes(codes: Tensor) -> Tensor:
            squares = self.decode(codes.to(contributions.device)).to(contributions).square_()
            outputs, inputs = squares.split(self._projection.sizes[1:], 1)
            return bilinear(contributions, outputs, inputs)[0]

        return of_codes

    def inner(self, queries: Tensor, codes: Tensor) -> Tensor:
        """Returns the inner products of projected queries with the codes, (query, example)."""
        sides = codes.split(self._projection.sizes[1:], 1)
        outputs, inputs = (self.decode(side).to(queries) for side in sides)
        if not self._is_costly:
            return bilinear(queries, outputs, inputs)
        left, right = _low_rank(queries)
        by_term = matmul(left.flatten(0, 1), outputs.T).mul_(matmul(right.flatten(0, 1), inputs.T))
        found = by_term.unflatten(0, left.shape[:2]).sum(1)
        held, whole = (torch.linalg.matrix_norm(matrices) for matrices in (right, queries))
        if len(missed := (held < _MIN_HELD * whole).nonzero().flatten()):
            found[missed] = bilinear(queries[missed], outputs, inputs)
        return found


def _low_rank(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Returns orthonormal rows `left`, and `right`, such that leftᵀ right is near each matrix."""
    right = probes(_RANK, matrices.shape[-1], matrices.dtype, matrices.device)
    for _ in range(2):
        left = with_cpu_fallback(lambda x: torch.linalg.qr(x).Q, (right @ matrices.mT).mT).mT
        right = left @ matrices
    return left, right


def _hexadecimal(mask: Tensor) -> str:
    return bytes(_packed(F.pad(mask, (0, -len(mask) % 8))).tolist()).hex()


def _places(mask: str) -> Tensor:
    """Returns the coordinates that a hexadecimal mask has, in a fixed random order."""
    codes = torch.tensor(list(bytes.fromhex(mask)), dtype=torch.long, device="cpu")
    places = _bits(codes).flatten().nonzero().flatten()
    return (
        places[stable_random("order", len(places)).argsort(stable=True)] if len(places) else places
    )


def _bits(codes: Tensor) -> Tensor:
    """Returns the bits of each byte along a new last axis, with the lowest first."""
    return codes[..., None] >> torch.arange(8, device=codes.device) & 1


def _packed(flags: Tensor) -> Tensor:
    """Packs the booleans on the last axis into bytes, in the order that `_bits` reads."""
    # Eight booleans are read as one int64. The multiplication moves their bits into its highest
    # byte.
    return (flags.view(torch.int64) * 0x0102040810204080 >> 56).to(torch.uint8)
