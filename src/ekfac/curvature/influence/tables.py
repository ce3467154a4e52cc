"""Tables of scores, which have the shape (term, query, example).

A score is the sum of its terms. With `by=` those are its layers or tokens, and otherwise there is
one.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.messages import NumericalWarning, warn


def widened(table: Tensor, terms: int) -> Tensor:
    """Pads a table with terms of zero, since batches differ in their number of tokens."""
    if len(table) == terms:
        return table
    # In torch 2.7, `pad` refuses a table without any example.
    return torch.cat([table, table.new_zeros(terms - len(table), *table.shape[1:])])


def joined(tables: Sequence[Tensor], axis: int) -> Tensor:
    """Concatenates tables along the queries or the examples."""
    terms = max(map(len, tables))
    return tables[0] if len(tables) == 1 else torch.cat([widened(t, terms) for t in tables], axis)


@contextmanager
def flagging(source: str, like: Tensor) -> Iterator[Callable[[Tensor], Tensor]]:
    """Yields a function that turns scores that are not finite into NaN, and warns at the end."""
    largest = like.new_zeros(())

    def flag(table: Tensor) -> Tensor:
        largest.clamp_(min=table.nan_to_num_(math.nan, math.nan, math.nan).amax())
        return table

    yield flag
    if largest.isnan():
        warn(
            f"some examples of {source} are not finite. Their scores are NaN, which top_k ranks "
            "last",
            NumericalWarning,
        )


def placed(table: Tensor, places: Tensor, examples: int, ranks: RankGroup) -> Tensor:
    """Gathers all ranks' scores into their columns. An example that a sampler dropped gets NaN."""
    if ranks.size == 1 and torch.equal(places, torch.arange(examples, device=places.device)):
        return table
    shares = ranks.gather((table.cpu(), places.cpu()))
    terms = max(len(part) for part, _ in shares)
    whole = shares[0][0].new_full((terms, table.shape[1], examples), math.nan)
    for part, spots in shares:
        whole[..., spots[spots >= 0]] = widened(part, terms)[..., spots >= 0]
    return whole.to(table.device)


class TopScores(NamedTuple):
    """Some of each query's scores, with their examples. An index of -1 marks a repeat."""

    values: Tensor
    indices: Tensor  # Its shape is (query, example), and that of `values` is a table's.

    def to(self, device: torch.device | str) -> "TopScores":
        return TopScores(self.values.to(device), self.indices.to(device))

    def among_ranks(self, ranks: RankGroup, count: int) -> "TopScores":
        """Returns the `count` highest scores of all ranks, without repeats."""
        values, indices = highest(ranks.gather(self.to("cpu")), count)
        real = int((indices[0] >= 0).sum())
        return TopScores(values[..., :real], indices[:, :real]).to(self.values.device)


def highest(pieces: Iterable[TopScores], count: int) -> TopScores:
    """Returns each query's `count` highest scores in one or more pieces, in constant memory."""
    values, indices = None, torch.empty(0)
    for piece in pieces:
        indices = piece.indices if values is None else torch.cat([indices, piece.indices], 1)
        values = piece.values if values is None else joined([values, piece.values], 2)
        # `torch.topk` would rank NaN first. Here it comes last, before only the repeats.
        ranked = values.sum(0).nan_to_num_(torch.finfo(values.dtype).min)
        best = ranked.masked_fill_(indices < 0, -math.inf).topk(min(count, ranked.shape[1])).indices
        values, indices = values.take_along_dim(best[None], 2), indices.gather(1, best)
    assert values is not None
    return TopScores(values, indices)


def stacked(chunks: Sequence[TopScores]) -> TopScores:
    """Joins the results of several chunks of queries."""
    return TopScores(joined([c.values for c in chunks], 1), torch.cat([c.indices for c in chunks]))


def numbered(tables: Iterable[Tensor]) -> Iterator[TopScores]:
    """Yields consecutive tables, each with the running indices of its examples."""
    start = 0
    for table in tables:
        numbers = torch.arange(start, start := start + table.shape[2], device=table.device)
        yield TopScores(table, numbers.expand(table.shape[1:]))
