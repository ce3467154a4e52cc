"""The two ways in which a layer's projected gradient is stored, and scored against queries."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.curvature.by_example import bilinear, whole_pieces
from ekfac.curvature.index.projection import Projection, hashed, selected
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

    def __init__(self, projection: Projection, size: int, chosen: str) -> None:
        self._projection, like = projection, projection.like
        mask = torch.tensor(list(bytes.fromhex(chosen)), device=like.device)
        places = _bits(mask).flatten().nonzero().flatten()
        places = places[hashed("order", len(places)).argsort(stable=True).to(like.device)]
        # A small layer may have too few to fill its last block.
        self._count, self._chosen = len(places), F.pad(places, (0, 8 * size - len(places)))
        numbers = torch.arange(256, device=like.device)
        self._values = _bits(numbers).to(like) * 2 - 1  # of each byte
        parities = _bits(numbers[:_BLOCK, None] & numbers[:_BLOCK]).sum(-1) % 2
        self._hadamard = (1 - 2 * parities).to(like) / _BLOCK**0.5

    @staticmethod
    def choose(projection: Projection, size: int) -> str:
        """The coordinates for so many bytes, as a mask in hexadecimal."""
        shares = projection.shares().flatten()
        best = shares.topk(min(8 * size, len(shares)), sorted=False).indices
        mask = torch.zeros_like(shares, dtype=torch.bool).index_fill_(0, best, True)
        return bytes(_packed(F.pad(mask, (0, -len(mask) % 8))).tolist()).hex()

    def encode(self, rows: Rows) -> Coded:
        parts = []
        for _, gradients in self._projection.of_rows(rows).chunks(whole_pieces(rows)):
            mixed = self._mixed(self._projection.of_groups(gradients))
            codes = _packed(mixed.relu().bool())  # in half the time of `> 0`, on a CPU
            squares = torch.linalg.vector_norm(mixed, dim=1).square()
            # With the mean size for a magnitude, every score would be a third too small.
            total = mixed.abs_().sum(1).clamp_(min=torch.finfo(mixed.dtype).tiny)
            parts.append((codes, squares / total, squares))
        return Coded(*map(torch.cat, zip(*parts, strict=True)))

    def decode(self, codes: Tensor) -> Tensor:
        return self._values[codes.long()].flatten(1)

    def of_queries(self, solved: Tensor) -> Tensor:
        return self._mixed(self._projection.of_queries(solved))

    def _mixed(self, coordinates: Tensor) -> Tensor:
        kept = selected(coordinates.flatten(1), -1, self._chosen)
        kept[:, self._count :] = 0
        return matmul(kept.view(-1, _BLOCK), self._hadamard).reshape_as(kept)

    def inner(self, queries: Tensor, codes: Tensor) -> Tensor:
        """(query, example). On a CPU a byte's share is looked up, for an eighth of the work.

        An accelerator is quick at products, and MPS may have no `embedding_bag`.
        """
        if not queries.is_cpu:
            step = max(chunk_elements(queries.device) // queries.shape[1], 1)
            return torch.cat([queries @ self.decode(some).T for some in codes.split(step)], 1)
        by_byte = queries.T.contiguous().unflatten(0, (-1, 8))
        found = queries.new_zeros(len(codes), len(queries))
        step = max(chunk_elements(queries.device) // max(256 * len(queries), len(codes)), 1)
        starts = 256 * torch.arange(step, dtype=torch.int32, device=queries.device)
        for some, weights in zip(codes.split(step, 1), by_byte.split(step), strict=True):
            table = torch.bmm(self._values.expand(len(weights), -1, -1), weights).flatten(0, 1)
            found += F.embedding_bag(some.int().add_(starts[: len(weights)]), table, mode="sum")
        return found.T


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


def _bits(codes: Tensor) -> Tensor:
    """Along a new last axis, the lowest first."""
    return codes[..., None] >> torch.arange(8, device=codes.device) & 1


def _packed(flags: Tensor) -> Tensor:
    """The last axis in bytes, as `_bits` reads them."""
    # Eight flags are the bytes of one integer, and this product gathers them in its highest.
    return (flags.view(torch.int64) * 0x0102040810204080 >> 56).to(torch.uint8)
