"""Influence scores from an index. Each rank reads a part of it."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from ekfac.curvature import tables
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.index.stored import Stored
from ekfac.curvature.inverse import normalisers
from ekfac.curvature.progress import with_progress
from ekfac.curvature.queries import Solved
from ekfac.curvature.scorer import warn_of_nan
from ekfac.curvature.tables import Chosen
from ekfac.distributed.group import RankGroup

_MOST_QUERIES, _MOST_ELEMENTS = 128, 2**26  # past which one reading serves no more queries
_MOST_RECORDS, _MOST_SCORES = 2**14, 2**24  # in a window

Projected = list[Tensor]  # some queries, for each layer


class Search:
    """With `normalize`, the examples' self-influences are rough. They serve to find candidates."""

    def __init__(
        self,
        stored: Stored,
        sketch: Sketch,
        ranks: RankGroup,
        by_layer: bool,
        normalize: bool,
        progress: bool,
    ) -> None:
        self._stored, self._sketch, self._ranks = stored, sketch, ranks
        self._by_layer, self._normalize = by_layer, normalize
        self._progress = progress and ranks.rank == 0

    def groups(self, chunks: Iterable[Solved]) -> Iterator[Projected]:
        """Projected queries are small, so one reading serves many chunks."""
        waiting, count, elements = list[Projected](), 0, 0
        for chunk in chunks:
            waiting.append(self._sketch.of_queries(chunk))
            count, elements = count + chunk.size, elements + sum(map(torch.numel, waiting[-1]))
            if count >= _MOST_QUERIES or elements >= _MOST_ELEMENTS:
                yield from _regrouped(waiting)
                waiting, count, elements = [], 0, 0
        yield from _regrouped(waiting)

    def table(self, queries: Projected) -> Tensor:
        with self._ranks.together():
            values, places = zip(*self._pieces(queries), strict=True)
        columns = torch.cat([each[0] for each in places])
        return tables.placed(
            torch.cat(values, 2), columns, self._stored.header.examples, self._ranks
        )

    def highest(self, queries: Projected, count: int) -> Chosen:
        with self._ranks.together():
            mine = tables.highest(self._pieces(queries), count)
        return mine.among_ranks(self._ranks, count)

    def _pieces(self, queries: Projected) -> Iterator[Chosen]:
        """An empty one, and then each window's."""
        stored, ranks, terms = self._stored, self._ranks, len(queries) if self._by_layer else 1
        start, stop = (stored.count * (ranks.rank + k) // ranks.size for k in (0, 1))
        most = min(_MOST_SCORES // (terms * len(queries[0])), _MOST_RECORDS)
        windows = stored.windows(range(start, stop), most)
        none = queries[-1].new_zeros(terms, len(queries[0]), 0)
        yield Chosen(none, none[0].long())
        largest = none.new_zeros(())
        for window in with_progress(windows, "scores") if self._progress else windows:
            records = stored.read(*window)
            table = self._sketch.table(queries, records, self._by_layer)
            if self._normalize:
                table *= normalisers(records.magnitudes[:, -1].to(table).square())
            largest = largest.maximum(table.nan_to_num_(math.nan, math.nan, math.nan).amax())
            yield Chosen(table, records.places.T.to(table.device).expand(table.shape[1:]))
        if largest.isnan():
            warn_of_nan("the index")


def _regrouped(chunks: list[Projected]) -> Iterator[Projected]:
    layers = (each[0] if len(each) == 1 else torch.cat(each) for each in zip(*chunks, strict=True))
    return map(list, zip(*(layer.split(2 * _MOST_QUERIES) for layer in layers), strict=True))
