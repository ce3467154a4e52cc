"""The three ways in which a layer's projected gradient is stored, and scored against queries."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.curvature.by_example import bilinear, whole_pieces
from ekfac.curvature.index.projection import Projection, Side, hashed, selected
from ekfac.linalg.decomposer import here_or_on_cpu
from ekfac.linalg.noise import probes
from ekfac.linalg.products import chunk_elements, matmul
from ekfac.statistics.rows import Rows

BLOCK_BYTES = 8

_BLOCK = 8 * BLOCK_BYTES
_LEVELS = 127
_MOST_PRODUCTS = 2**26  # for a query, past which it is cut to a low rank
_RANK, _LEAST_HELD = 4, 0.99  # a query that this rank does not hold so much of is applied whole


class Coded(NamedTuple):
    """A batch's examples."""

    codes: Tensor  # (example, byte)
    magnitudes: Tensor  # by which their decoded values are to be multiplied
    squares: Tensor  # about their self-influence in the coordinates that are kept


class Signs:
    """A bit for each of the coordinates that add most to a score.

    They are first mixed in random blocks, so that one magnitude suits them all, even where a
    gradient is sparse or of low rank.
    """

    per_byte = 8  # coordinates
    _agreement = math.sqrt(2 / math.pi)  # the mean product of a normal coordinate with its code

    def __init__(self, projection: Projection, size: int, chosen: str, added: str) -> None:
        """`chosen` and `added` are the masks that `choose` gave for `size` bytes."""
        self._projection, like, slots = projection, projection.like, self.per_byte * size
        first, second = (_places(mask).to(like.device) for mask in (chosen, added))
        # A small layer may have too few to fill its last block.
        self._count, self._chosen = len(first), F.pad(first, (0, slots - len(first)))
        self._added = second.split(slots) if len(second) else ()
        numbers = torch.arange(256, device=like.device)
        self._values = self._decoded(numbers).to(like)  # (byte, coordinate)
        parities = _bits(numbers[:_BLOCK, None] & numbers[:_BLOCK]).sum(-1) % 2
        self._hadamard = (1 - 2 * parities).to(like) / _BLOCK**0.5

    @classmethod
    def choose(cls, projection: Projection, sides: list[Side], size: int) -> tuple[str, str]:
        """Returns two masks in hexadecimal, of the coordinates to keep in so many bytes.

        The first has the best. The second has the other spare ones, which are added to the best.
        That costs no bytes, and next to no noise unless an example has something unseen.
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
            # This magnitude makes the scores unbiased. The one that fits best would shrink them.
            parts.append(
                (codes, squares / agreement.clamp_(min=torch.finfo(kept.dtype).tiny), squares)
            )
        return Coded(*map(torch.cat, zip(*parts, strict=True)))

    def decode(self, codes: Tensor) -> Tensor:
        return self._values[codes.long()].flatten(1)

    def of_queries(self, solved: Tensor) -> Tensor:
        return self._mixed(self._kept(self._projection.of_queries(solved)))

    def self_influences(self, inverses: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function of the codes, which times a magnitude² gives the self-influence.

        A magnitude tells the norm of the kept coordinates. The rest is taken to be in proportion.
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
        codes = _packed(mixed.relu().bool())  # in half the time of `> 0`, on a CPU
        return codes, mixed.abs_().sum(1)

    def _decoded(self, codes: Tensor) -> Tensor:
        return _bits(codes) * 2 - 1

    def inner(self, queries: Tensor, codes: Tensor) -> Tensor:
        """(query, example). On a CPU a byte's share is looked up, for a fraction of the work.

        An accelerator is quick at products, and MPS may have no `embedding_bag`.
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


class Peaks(Signs):
    """Four bits for each eight coordinates: which of them is the largest, and its sign.

    For a layer with far more coordinates than bits, this keeps a quarter more of the signal for
    each bit than a sign does. The square of the mean of the largest of eight normal sizes is 3.2,
    where four signs keep 4 × 2/π = 2.5.
    """

    per_byte = 16
    _agreement = 1.783 / 8

    def of_queries(self, solved: Tensor) -> Tensor:
        return super().of_queries(solved).mT.flatten(1)

    def _mixed(self, kept: Tensor) -> Tensor:
        """Returns (example, member, group). Each group of eight lies within one block."""
        return (self._hadamard @ kept.unflatten(1, (_BLOCK, -1))).view(len(kept), 8, -1)

    def _rounded(self, mixed: Tensor) -> tuple[Tensor, Tensor]:
        # Each number carries its place in its last three bits, since argmax is slow on a CPU.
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


BIT_CODES = {"signs": Signs, "peaks": Peaks}


class Factors:
    """For a layer with one row for each example, whose gradient is an outer product.

    Its signs would tell no more than those of its two vectors. So these are kept, in a byte each.
    """

    def __init__(self, projection: Projection, examples: int) -> None:
        """`examples` is how many each query will be scored against."""
        self._projection = projection
        self._is_costly = examples * math.prod(projection.sizes) > _MOST_PRODUCTS

    def encode(self, rows: Rows) -> Coded:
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
        """Is as for `Signs`, but exact in the coordinates that are kept."""
        worths, means, whole = self._projection.self_influences(inverses)
        worths = worths * (whole / (worths * means).sum()).nan_to_num(1, 1, 1)

        def of_codes(codes: Tensor) -> Tensor:
            squares = self.decode(codes.to(worths.device)).to(worths).square_()
            outputs, inputs = squares.split(self._projection.sizes[1:], 1)
            return bilinear(worths, outputs, inputs)[0]

        return of_codes

    def inner(self, queries: Tensor, codes: Tensor) -> Tensor:
        """(query, example). A query's matrix is as a rule near to a few outer products too."""
        sides = codes.split(self._projection.sizes[1:], 1)
        outputs, inputs = (self.decode(side).to(queries) for side in sides)
        if not self._is_costly:
            return bilinear(queries, outputs, inputs)
        left, right = _low_rank(queries)
        by_term = matmul(left.flatten(0, 1), outputs.T).mul_(matmul(right.flatten(0, 1), inputs.T))
        found = by_term.unflatten(0, left.shape[:2]).sum(1)
        held, whole = (torch.linalg.matrix_norm(matrices) for matrices in (right, queries))
        if len(missed := (held < _LEAST_HELD * whole).nonzero().flatten()):
            found[missed] = bilinear(queries[missed], outputs, inputs)
        return found


def _low_rank(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal rows `left`, and `right`, such that leftᵀ right is near to each matrix."""
    right = probes(_RANK, matrices.shape[-1], matrices.dtype, matrices.device)
    for _ in range(2):
        left = here_or_on_cpu(lambda x: torch.linalg.qr(x).Q, (right @ matrices.mT).mT).mT
        right = left @ matrices
    return left, right


def _hexadecimal(mask: Tensor) -> str:
    return bytes(_packed(F.pad(mask, (0, -len(mask) % 8))).tolist()).hex()


def _places(mask: str) -> Tensor:
    """Returns the coordinates that a hexadecimal mask has, in a fixed random order."""
    codes = torch.tensor(list(bytes.fromhex(mask)), dtype=torch.long, device="cpu")
    places = _bits(codes).flatten().nonzero().flatten()
    return places[hashed("order", len(places)).argsort(stable=True)] if len(places) else places


def _bits(codes: Tensor) -> Tensor:
    """Along a new last axis, the lowest first."""
    return codes[..., None] >> torch.arange(8, device=codes.device) & 1


def _packed(flags: Tensor) -> Tensor:
    """The last axis in bytes, as `_bits` reads them."""
    # Eight flags are the bytes of one integer, and this product gathers them in its highest.
    return (flags.view(torch.int64) * 0x0102040810204080 >> 56).to(torch.uint8)
