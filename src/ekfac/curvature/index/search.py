"""Influence scores from an index. Each rank reads a part of it."""

from collections.abc import Callable, Iterable, Iterator
from itertools import starmap

import torch
from torch import Tensor

from ekfac.curvature import tables
from ekfac.curvature.index.records import Records
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.index.stored import Stored
from ekfac.curvature.inverse import Inverse, normalisers
from ekfac.curvature.progress import with_progress
from ekfac.curvature.queries import Queries, Solved
from ekfac.curvature.request import Request
from ekfac.curvature.tables import Chosen
from ekfac.distributed.group import RankGroup

_MOST_QUERIES, _MOST_ELEMENTS = 128, 2**26  # past which one reading serves no more queries
_MOST_RECORDS, _MOST_SCORES = 2**14, 2**24  # in a window

Projected = list[Tensor]  # some queries, for each layer


class Search:
    """With `normalize`, the examples' self-influences are rough. They serve to find candidates."""

    def __init__(self, stored: Stored, sketch: Sketch, ranks: RankGroup, request: Request) -> None:
        self._stored, self._sketch, self._ranks, self._request = stored, sketch, ranks, request

    def answer(self, queries: Queries) -> Tensor | Chosen:
        groups, top_k = map(self._against, self._groups(queries.chunks())), self._request.top_k
        if top_k is None:
            return tables.joined(list(map(self._table, groups)), 1)
        return tables.stacked([self._highest(group, top_k) for group in groups])

    def own(self, inverse: Inverse) -> Tensor:
        """Estimates each example's influence on itself."""
        estimate, none = self._sketch.self_influences(inverse), inverse.like.new_zeros(1, 1, 0)
        return self._table(self._pieces(lambda some: estimate(some)[None, None], none))[0, 0]

    def _groups(self, chunks: Iterable[Solved]) -> Iterator[Projected]:
        """Projected queries are small, so one reading serves many chunks."""
        waiting, count, elements = list[Projected](), 0, 0
        for chunk in chunks:
            waiting.append(self._sketch.of_queries(chunk))
            count, elements = count + chunk.size, elements + sum(map(torch.numel, waiting[-1]))
            if count >= _MOST_QUERIES or elements >= _MOST_ELEMENTS:
                yield from _regrouped(waiting, count)
                waiting, count, elements = [], 0, 0
        yield from _regrouped(waiting, count)

    def _table(self, pieces: Iterator[Chosen]) -> Tensor:
        with self._ranks.at_own_pace():
            values, places = zip(*pieces, strict=True)
        columns = torch.cat([each[0] for each in places])
        return tables.placed(
            torch.cat(values, 2), columns, self._stored.header.examples, self._ranks
        )

    def _highest(self, pieces: Iterator[Chosen], count: int) -> Chosen:
        with self._ranks.at_own_pace():
            mine = tables.highest(pieces, count)
        return mine.among_ranks(self._ranks, count)

    def _against(self, queries: Projected) -> Iterator[Chosen]:
        terms = len(queries) if self._request.by == "layer" else 1

        def scores(records: Records) -> Tensor:
            table = self._sketch.table(queries, records, terms)
            if self._request.normalize:
                table *= normalisers(records.magnitudes[:, -1].to(table).square())
            return table

        return self._pieces(scores, queries[-1].new_zeros(terms, len(queries[0]), 0))

    def _pieces(self, scores: Callable[[Records], Tensor], none: Tensor) -> Iterator[Chosen]:
        """Yields the table `none`, which has no examples, and then each window's."""
        stored, ranks = self._stored, self._ranks
        start, stop = (stored.count * (ranks.rank + k) // ranks.size for k in (0, 1))
        most = min(_MOST_SCORES // none.shape[:2].numel(), _MOST_RECORDS)
        windows: Iterable[tuple[int, range]] = stored.windows(range(start, stop), most)
        if self._request.progress and ranks.rank == 0:
            windows = with_progress(windows, "scores")
        yield Chosen(none, none[0].long())
        with tables.flagging("the index", none) as flag:
            for records in starmap(stored.read, windows):
                table = flag(scores(records))
                yield Chosen(table, records.places.T.to(table.device).expand_as(table[0]))


def _regrouped(chunks: list[Projected], count: int) -> Iterator[Projected]:
    layers = (each[0] if len(each) == 1 else torch.cat(each) for each in zip(*chunks, strict=True))
    groups = max(count // _MOST_QUERIES, 1)
    return map(list, zip(*(layer.tensor_split(groups) for layer in layers), strict=True))
