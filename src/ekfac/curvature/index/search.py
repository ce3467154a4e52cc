"""Influence scores from an index, and exact scores for the candidates that it finds."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from itertools import groupby, starmap
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ekfac.capture.batch_size import tensors_in
from ekfac.curvature.data.order import Order, with_progress
from ekfac.curvature.index.files import IndexFiles, Records
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.influence import tables
from ekfac.curvature.influence.queries import Inverse, Queries, Request, SolvedQueries, normalisers
from ekfac.curvature.influence.scorer import Scorer
from ekfac.curvature.influence.tables import TopScores
from ekfac.curvature.passes.sweep import Sweep
from ekfac.distributed.group import RankGroup

# One reading of the index serves up to about this many queries, or elements of them.
_MAX_QUERIES, _MAX_ELEMENTS = 128, 2**26
_MAX_RECORDS, _MAX_SCORES = 2**14, 2**24  # A window has at most this many records and scores.

Projected = list[Tensor]  # Some projected queries, with one tensor for each layer.


class Search:
    """Scores an index's records against queries. Each rank reads a part of it.

    With `normalize`, the examples' self-influences are rough, and serve only to find candidates.
    """

    def __init__(
        self, stored: IndexFiles, sketch: Sketch, ranks: RankGroup, request: Request
    ) -> None:
        self._stored, self._sketch, self._ranks, self._request = stored, sketch, ranks, request

    def answer(self, queries: Queries) -> Tensor | TopScores:
        """Returns the whole table of scores, or the `top_k` of each query."""
        groups, top_k = map(self._against, self._groups(queries.chunks())), self._request.top_k
        if top_k is None:
            return tables.joined(list(map(self._table, groups)), 1)
        return tables.stacked([self._highest(group, top_k) for group in groups])

    def own(self, inverse: Inverse) -> Tensor:
        """Estimates each example's influence on itself."""
        estimate, none = self._sketch.self_influences(inverse), inverse.like.new_zeros(1, 1, 0)
        return self._table(self._pieces(lambda some: estimate(some)[None, None], none))[0, 0]

    def _groups(self, chunks: Iterable[SolvedQueries]) -> Iterator[Projected]:
        """Projects the chunks and merges them, since projected queries are small."""
        waiting, count, elements = list[Projected](), 0, 0
        for chunk in chunks:
            waiting.append(self._sketch.of_queries(chunk))
            count, elements = count + chunk.size, elements + sum(map(torch.numel, waiting[-1]))
            if count >= _MAX_QUERIES or elements >= _MAX_ELEMENTS:
                yield from _regrouped(waiting, count)
                waiting, count, elements = [], 0, 0
        yield from _regrouped(waiting, count)

    def _table(self, pieces: Iterator[TopScores]) -> Tensor:
        with self._ranks.at_own_pace():
            values, places = zip(*pieces, strict=True)
        columns = torch.cat([each[0] for each in places])
        return tables.placed(
            torch.cat(values, 2), columns, self._stored.header.examples, self._ranks
        )

    def _highest(self, pieces: Iterator[TopScores], count: int) -> TopScores:
        with self._ranks.at_own_pace():
            mine = tables.highest(pieces, count)
        return mine.among_ranks(self._ranks, count)

    def _against(self, queries: Projected) -> Iterator[TopScores]:
        terms = len(queries) if self._request.by == "layer" else 1

        def scores(records: Records) -> Tensor:
            table = self._sketch.table(queries, records, terms)
            if self._request.normalize:
                table *= normalisers(records.magnitudes[:, -1].to(table).square())
            return table

        return self._pieces(scores, queries[-1].new_zeros(terms, len(queries[0]), 0))

    def _pieces(self, scores: Callable[[Records], Tensor], none: Tensor) -> Iterator[TopScores]:
        """Yields the empty table `none`, and then the scores of each of this rank's windows."""
        stored, ranks = self._stored, self._ranks
        start, stop = (stored.count * (ranks.rank + k) // ranks.size for k in (0, 1))
        most = min(_MAX_SCORES // none.shape[:2].numel(), _MAX_RECORDS)
        windows: Iterable[tuple[int, range]] = stored.windows(range(start, stop), most)
        if self._request.progress and ranks.rank == 0:
            windows = with_progress(windows, "scores")
        yield TopScores(none, none[0].long())
        with tables.flagging("the index", none) as flag:
            for records in starmap(stored.read, windows):
                table = flag(scores(records))
                yield TopScores(table, records.places.T.to(table.device).expand_as(table[0]))


def _regrouped(chunks: list[Projected], count: int) -> Iterator[Projected]:
    layers = (each[0] if len(each) == 1 else torch.cat(each) for each in zip(*chunks, strict=True))
    groups = max(count // _MAX_QUERIES, 1)
    return map(list, zip(*(layer.tensor_split(groups) for layer in layers), strict=True))


_CHECKED = 8  # This many examples are compared with their records.
# The records only find candidates, so the comparison need only show other data or another loss.
_TOLERANCE = 0.25
_RESCORED_QUERIES = 8


class Rescoring:
    """Scores the candidates again, from their real gradients.

    Args:
        data: A data set, or a DataLoader whose data set and `collate_fn` are used.
    """

    def __init__(self, data: Any, stored: IndexFiles, sweep: Sweep, sketch: Sketch) -> None:
        self._stored, self._sweep = stored, sweep
        is_loader = isinstance(data, DataLoader)
        self._data: Any = data.dataset if is_loader else data
        self._collate = data.collate_fn if is_loader else None
        is_indexed = isinstance(self._data, Sized) and hasattr(self._data, "__getitem__")
        if not is_indexed or isinstance(self._data, IterableDataset | Mapping | str):
            raise TypeError(
                "rescore must be the training data set, which gives an example by its number, or "
                f"a DataLoader of that, not {type(self._data).__name__}"
            )
        if len(self._data) < stored.header.examples:
            raise ValueError(
                f"rescore has {len(self._data)} items, and the index {stored.header.examples} "
                "examples: pass the whole data set, and not its batches"
            )
        self._check(sketch)

    def _check(self, sketch: Sketch) -> None:
        """Raises unless a few of the data's examples have the gradients that the index holds."""
        stored = self._stored.sample(_CHECKED)
        forwards = self._sweep.forwards(self._batches(stored.places[:, 0]), "rescore")
        coded = [sketch.encode(forward.own_rows(), forward.examples) for forward in forwards]
        magnitudes, codes = map(torch.cat, zip(*coded, strict=True))
        if not sketch.agree(stored, magnitudes, codes, _TOLERANCE):
            raise ValueError(
                "the examples of rescore do not have the gradients that the index holds: pass the "
                "data set that it was built from, in that order and without random changes, and "
                "the same loss_fn"
            )

    def answer(self, queries: Queries, candidates: Tensor, request: Request) -> TopScores:
        """Returns the exact scores of `candidates`, (query, example), with the highest first."""
        # Each query of a chunk is scored against the others' candidates too.
        size = 1 if request.by == "token" else min(queries.most, _RESCORED_QUERIES)
        ranks = self._sweep.watch.ranks
        chunks, found = candidates.split(size), []
        shown = with_progress(chunks, "rescore") if request.progress and ranks.rank == 0 else chunks
        for chunk, solved in zip(shown, queries.chunks(size), strict=True):
            places, columns = chunk.unique(return_inverse=True)
            mine = places.tensor_split(ranks.size)[ranks.rank]
            data = Order("rescore", self._batches(mine), ranks)
            scorer = Scorer(self._sweep, data, queries.inverse, request)
            table = scorer.table(scorer.against(solved, len(mine)))
            chosen = TopScores(table.take_along_dim(columns[None], 2), chunk)
            found.append(tables.highest([chosen], chunk.shape[1]))
        return tables.stacked(found)

    def _batches(self, places: Tensor) -> Iterator[Any]:
        """Yields these examples in batches. Without a collator, only like shapes share a batch."""
        for some in places.split(self._stored.header.batch_size) if len(places) else ():
            examples = [self._data[place] for place in some.tolist()]
            if self._collate is not None:
                yield self._collate(examples)
                continue
            for _, alike in groupby(examples, lambda one: [t.shape for t in tensors_in(one)]):
                yield default_collate(list(alike))
