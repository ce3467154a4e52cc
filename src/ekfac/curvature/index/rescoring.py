"""Exact scores for the candidates that an index has found."""

from collections.abc import Iterator, Mapping, Sized
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from ekfac.capture.examples import tensors_in
from ekfac.curvature import tables
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.index.stored import Stored
from ekfac.curvature.order import Order
from ekfac.curvature.progress import with_progress
from ekfac.curvature.queries import Queries
from ekfac.curvature.request import Request
from ekfac.curvature.scorer import Scorer
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.tables import Chosen

_CHECKED = 8  # examples, which are compared with their records
# The records only find candidates, so the comparison need only show other data or another loss.
_TOLERANCE = 0.25
_MOST_QUERIES = 8


class Rescoring:
    """`data` is a data set, or a DataLoader for its data set and its `collate_fn`."""

    def __init__(self, data: Any, stored: Stored, sweep: Sweep, sketch: Sketch) -> None:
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

    def answer(self, queries: Queries, candidates: Tensor, request: Request) -> Chosen:
        """`candidates` is (query, example), and is sorted anew."""
        # Each query of a chunk is scored against the others' candidates too.
        size = 1 if request.by == "token" else min(queries.most, _MOST_QUERIES)
        ranks = self._sweep.watch.ranks
        chunks, found = candidates.split(size), []
        shown = with_progress(chunks, "rescore") if request.progress and ranks.rank == 0 else chunks
        for chunk, solved in zip(shown, queries.chunks(size), strict=True):
            places, columns = chunk.unique(return_inverse=True)
            mine = places.tensor_split(ranks.size)[ranks.rank]
            data = Order("rescore", self._batches(mine), ranks)
            scorer = Scorer(self._sweep, data, queries.inverse, request)
            table = scorer.table(scorer.against(solved, len(mine)))
            chosen = Chosen(table.take_along_dim(columns[None], 2), chunk)
            found.append(tables.highest([chosen], chunk.shape[1]))
        return tables.stacked(found)

    def _batches(self, places: Tensor) -> Iterator[Any]:
        """Without a collator to pad them, only examples of the same shapes can share a batch."""
        for some in places.split(self._stored.header.batch_size) if len(places) else ():
            examples = [self._data[place] for place in some.tolist()]
            if self._collate is not None:
                yield self._collate(examples)
                continue
            for _, alike in groupby(examples, lambda one: [t.shape for t in tensors_in(one)]):
                yield default_collate(list(alike))
