"""Influence scores (Koh and Liang 2017), computed with EKFAC (Grosse et al. 2023).

These two functions check their arguments, and then hand the work to `influence/` for a loader, or
to `index/` for an `Index`.
"""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ekfac.curvature.data.order import Order
from ekfac.curvature.index.files import IndexFiles
from ekfac.curvature.index.index import Index
from ekfac.curvature.index.search import Rescoring, Search
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.influence.queries import Inverse, Queries, Request
from ekfac.curvature.influence.scorer import Scorer
from ekfac.curvature.influence.tables import TopScores
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import PerLayer
from ekfac.curvature.passes.forward import Loss
from ekfac.curvature.passes.sweep import PassOptions, Sweep, loss_sweep, paired
from ekfac.distributed.group import RankGroup
from ekfac.options import known, spelled_out


@spelled_out(PassOptions)
def self_influence(
    net: nn.Module,
    curvature: Curvature,
    data: Iterable[Any] | Index,
    loss_fn: Loss | None = None,
    *,
    eps: PerLayer | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    progress: bool = True,
    **options: Unpack[PassOptions],
) -> Tensor:
    """Returns ∇loss(n)ᵀ (F + eps I)⁻¹ ∇loss(n) for each example n of `data`, in order.

    It is high where no other example supports the label. The arguments are those of `influence`.
    From an `Index` the values are estimates, for the loss that it was built with, and the net is
    not run.

    Examples:
        >>> import torch, ekfac
        >>> net = torch.nn.Linear(4, 3)
        >>> data = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> curvature = ekfac.fit(net, data, likelihood="categorical", progress=False)
        >>> self_influence(net, curvature, data, progress=False).shape
        torch.Size([80])
    """
    _check_source(data, None, request := Request(progress=progress))
    with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
        sweep = loss_sweep(watch, curvature, loss_fn, loss_reduction, progress=progress)
        if isinstance(data, Index):
            (stored := data._stored).require_origin(watch, curvature)
            inverse = Inverse(parts, stored.header.eps if eps is None else eps)
            return Search(stored, _sketch_of(stored, inverse), watch.ranks, request).own(inverse)
        inverse = Inverse(parts, eps, curvature.examples)
        return Scorer(sweep, Order("data", data, watch.ranks), inverse, request).own()


@spelled_out(PassOptions)
def influence(
    net: nn.Module,
    curvature: Curvature,
    queries: Iterable[Any],
    train: Iterable[Any] | Index,
    loss_fn: Loss | None = None,
    *,
    measure: Loss | None = None,
    by: Literal["layer", "token"] | None = None,
    pool: Literal["mean"] | None = None,
    normalize: bool = False,
    eps: PerLayer | None = None,
    top_k: int | None = None,
    largest: bool = True,
    rescore: Any = None,
    query_chunk: int | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    progress: bool = True,
    **options: Unpack[PassOptions],
) -> Any:
    """Returns ∇measure(q)ᵀ (F + eps I)⁻¹ ∇loss(n), for each query q and training example n.

    A positive score means that more weight on n lowers the measure of q. The net runs in `eval()`,
    and is left as it was found.

    Args:
        net: The model.
        curvature: Its curvature. Only the parameters that this covers count.
        queries: A loader, with batches as for `fit`. Every rank gives the same.
        train: A loader that does not shuffle. With several ranks each gives its shard, and all get
            the whole result: in the data set's order if a sampler shares it out, and otherwise
            rank after rank. Or an `Index`, whose scores are estimates.
        loss_fn: As for `fit`. None means the curvature's likelihood of the batch's targets.
        measure: A function like `loss_fn`, for the queries. By default it is the loss.
        by: Splits each score into terms along a new last axis: one for each of the curvature's
            `layers`, or one for each position of the training example.
        pool: `"mean"` gives the mean of the queries' rows, at the cost of one query.
        normalize: Divide each score by the roots of both its examples' self-influence.
        eps: The damping, or one for each layer. By default an index uses the damping that it was
            built with, and a loader one that follows each layer's eigenvalues.
        top_k: Keep only this many of each query's highest scores, in memory that does not grow
            with `train`.
        largest: With False, `top_k` keeps the most negative scores, the lowest first. Those are of
            the examples that harm a query most, as mislabelled ones do.
        rescore: The data set of an index, or a `DataLoader` of it. The `top_k` examples that the
            index finds are loaded from it, and scored again exactly.
        query_chunk: How many queries are served by one sweep over `train`. By default, as many as
            have 2²⁶ numbers in their gradients.
        loss_reduction: How a `loss_fn` or `measure` of shape () joins the examples. None
            finds it out.
        progress: Draw progress bars on standard error.
        **options: `batch_first`, `examples`, `class_axis` and `process_group`, as in `BaseKFAC`,
            and `ignore_index`, as in `fit`. What the curvature was fitted with is the default.

    Returns:
        A (query, train) tensor. With `top_k`, the `values` and `indices` of the highest scores,
        as `torch.topk` gives them.

    Examples:
        >>> import torch, ekfac
        >>> net = torch.nn.Linear(4, 3)
        >>> train = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> curvature = ekfac.fit(net, train, likelihood="categorical", progress=False)
        >>> influence(net, curvature, train[:1], train, progress=False).shape
        torch.Size([16, 80])
    """
    request = Request(by, pool, normalize, top_k, query_chunk, progress, largest)
    _check_source(train, rescore, request)
    if rescore is not None and isinstance(queries, Iterator):
        queries = list(queries)  # They are swept twice.
    with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
        sweep_of = partial(loss_sweep, watch, curvature, reduction=loss_reduction)
        losses = sweep_of(loss_fn, progress=progress and rescore is None)
        measures = sweep_of(loss_fn) if measure is None else sweep_of(measure, name="measure")
        if isinstance(train, Index):
            stored = train._stored
            stored.require_origin(watch, curvature)
            eps = stored.header.eps if eps is None else eps
        inverse = Inverse(parts, eps, curvature.examples)
        alone = RankGroup(False, watch.index.device)
        asked = Queries(measures, Order("queries", queries, alone), inverse, request)
        if isinstance(train, Index):
            found = _from_index(stored, asked, losses, rescore, request)
        else:
            found = Scorer(losses, Order("train", train, watch.ranks), inverse, request).answer(
                asked
            )
    table = found if isinstance(found, Tensor) else found.values
    table = table if largest else -table  # This undoes the negation of the queries.
    scores = table.movedim(0, -1) if by else table[0]
    return scores if isinstance(found, Tensor) else torch.return_types.topk((scores, found.indices))


def _sketch_of(stored: IndexFiles, inverse: Inverse) -> Sketch:
    """Returns the index's sketch, with the damping that its records were encoded with."""
    eps = stored.header.eps
    return Sketch(stored.header, inverse if inverse.eps == eps else Inverse(inverse.parts, eps))


def _from_index(
    stored: IndexFiles, queries: Queries, losses: Sweep, rescore: Any, request: Request
) -> Tensor | TopScores:
    """Searches an index, and rescores the candidates if that was asked for."""
    sketch, ranks = _sketch_of(stored, queries.inverse), losses.watch.ranks
    if rescore is None:
        return Search(stored, sketch, ranks, request).answer(queries)
    rescoring = Rescoring(rescore, stored, losses, sketch)
    candidates = Search(stored, sketch, ranks, replace(request, by=None)).answer(queries)
    assert isinstance(candidates, TopScores)
    return rescoring.answer(queries, candidates.indices, request)


def _check_source(train: Any, rescore: Any, request: Request) -> None:
    """Raises if the options do not suit the kind of training data."""
    if isinstance(train, str | os.PathLike):
        raise TypeError("the training data is a path: pass ekfac.Index(path), or a loader")
    if rescore is not None and not isinstance(train, Index):
        raise ValueError("rescore= is for an Index: a loader's scores are exact, so leave it out")
    if rescore is not None and request.top_k is None:
        raise ValueError("rescore= needs top_k=. For every exact score, pass the loader as train")
    if (
        isinstance(train, Index)
        and rescore is None
        and (request.normalize or request.by == "token")
    ):
        wanted = "normalize=True" if request.normalize else "by='token'"
        raise ValueError(
            f"an index cannot give {wanted}: pass top_k= with the data set as rescore=, or the "
            "loader in place of the index"
        )
