"""Influence scores (Koh and Liang 2017), through EKFAC (Grosse et al. 2023)."""

import os
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ekfac.curvature import tables
from ekfac.curvature.forward import Loss
from ekfac.curvature.index.header import origin_of
from ekfac.curvature.index.index import Index, stored_in
from ekfac.curvature.index.rescoring import Rescoring
from ekfac.curvature.index.search import Search
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.inverse import Inverse
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.order import Order
from ekfac.curvature.pairing import PassOptions, loss_sweep, paired
from ekfac.curvature.queries import Queries
from ekfac.curvature.scorer import Scorer
from ekfac.curvature.vectors import PerLayer
from ekfac.distributed.group import RankGroup
from ekfac.options import integer, known, spelled_out

_QUERY_ELEMENTS = 2**26  # in a chunk of queries' gradients, by default


@spelled_out(PassOptions)
def self_influence(
    net: nn.Module,
    curvature: Curvature,
    data: Iterable[Any],
    loss_fn: Loss | None = None,
    *,
    eps: PerLayer | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    progress: bool = True,
    **options: Unpack[PassOptions],
) -> Tensor:
    """∇loss(n)ᵀ (F + eps I)⁻¹ ∇loss(n) for each example n of `data`, in its order.

    It is high where no other example supports the label. The arguments are those of `influence`.

    Examples:
        >>> import torch, ekfac
        >>> net = torch.nn.Linear(4, 3)
        >>> data = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> curvature = ekfac.fit(net, data, likelihood="categorical", progress=False)
        >>> self_influence(net, curvature, data, progress=False).shape
        torch.Size([80])
    """
    with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
        sweep = loss_sweep(watch, curvature, loss_fn, loss_reduction, progress=progress)
        inverse = Inverse(parts, eps, curvature.examples)
        return Scorer(sweep, Order("data", data, watch.ranks), inverse).own()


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
    rescore: Any = None,
    query_chunk: int | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    progress: bool = True,
    **options: Unpack[PassOptions],
) -> Any:
    """∇measure(q)ᵀ (F + eps I)⁻¹ ∇loss(n), for each query q and training example n.

    A positive score means that more weight on n lowers the measure of q. The net runs in `eval()`,
    and is left as it was found.

    Args:
        net: The model.
        curvature: Its curvature. Only the parameters that this covers count.
        queries: A loader, with batches as for `fit`. Every rank gives the same.
        train: A loader that does not shuffle. With several ranks each gives its share, and all get
            the whole result: in the data set's order if a sampler shares it out, and otherwise
            rank after rank. Or an `Index`, whose scores are estimates.
        loss_fn: As for `fit`. None is the curvature's likelihood, on the batch's targets.
        measure: The same form, for the queries. By default it is the loss.
        by: Adds a last axis, over which the scores add up to the plain ones: the curvature's
            `layers`, or the training example's positions.
        pool: `"mean"` gives the mean of the queries' rows, at the cost of one query.
        normalize: Divide each score by the roots of both its examples' self-influence.
        eps: The damping, or one for each layer. None is an index's own, and otherwise follows each
            layer's eigenvalues.
        top_k: Keep only this many of each query's highest scores, in memory that does not grow
            with `train`.
        rescore: The data set of an index, or a `DataLoader` of it. The `top_k` that the index finds
            are scored again from there, exactly.
        query_chunk: How many queries are served by one sweep over `train`. By default, as many as
            have 2²⁶ numbers in their gradients.
        loss_reduction: How a `loss_fn` or `measure` of shape () joins the examples. None
            finds it out.
        progress: Draw progress bars on standard error.
        **options: `batch_first`, `examples`, `class_axis` and `process_group`, as in `BaseKFAC`.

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
    _check_choices(by, pool, normalize)
    _check_source(train, by, normalize, top_k, rescore)
    top_k = None if top_k is None else integer("top_k", top_k)
    size = None if query_chunk is None else integer("query_chunk", query_chunk)
    if rescore is not None and isinstance(queries, Iterator):
        queries = list(queries)  # they are swept twice
    with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
        size = size or max(_QUERY_ELEMENTS // curvature.shape[0], 1)
        sweep_of = partial(loss_sweep, watch, curvature, reduction=loss_reduction)
        losses = sweep_of(loss_fn, progress=progress and rescore is None)
        measures = sweep_of(loss_fn) if measure is None else sweep_of(measure, name="measure")
        alone = Order("queries", queries, RankGroup(False, watch.index.device))
        asked = partial(Queries, measures, alone, pool=pool is not None, normalize=normalize)
        source: Any
        if not isinstance(train, Index):
            inverse = Inverse(parts, eps, curvature.examples)
            source = Scorer(losses, Order("train", train, watch.ranks), inverse, by, normalize)
            groups: Any = map(source.against, asked(inverse).chunks(size))
        else:
            stored = stored_in(train)
            stored.header.require_origin(origin_of(watch.net, curvature), stored.folder)
            inverse = Inverse(parts, stored.header.eps)
            sketch = Sketch(stored.header.layers, inverse)
            inverse = inverse if eps is None else Inverse(parts, eps)
            if rescore is not None:
                rescoring = Rescoring(rescore, stored, losses, sketch)
            by_layer = by == "layer" and rescore is None
            source = Search(stored, sketch, watch.ranks, by_layer, normalize, progress)
            groups = source.groups(asked(inverse).chunks(size))
        if top_k is None:
            return _shown(tables.joined([source.table(group) for group in groups], 1), by)
        values, indices = tables.stacked([source.highest(group, top_k) for group in groups])
        if rescore is not None:
            values, indices = rescoring.exact(asked(inverse), size, indices, by, progress)
        return torch.return_types.topk((_shown(values, by), indices))


def _shown(table: Tensor, by: str | None) -> Tensor:
    return table.movedim(0, -1) if by else table[0]


def _check_choices(by: Any, pool: Any, normalize: Any) -> None:
    if by not in (None, "layer", "token"):
        raise ValueError(f"by must be 'layer', 'token' or None, not {by!r}")
    if pool not in (None, "mean"):
        raise ValueError(f"pool must be 'mean' or None, not {pool!r}")
    if not isinstance(normalize, bool):
        raise TypeError(f"normalize must be True or False, not {normalize!r}")


def _check_source(train: Any, by: str | None, normalize: bool, top_k: Any, rescore: Any) -> None:
    if isinstance(train, str | os.PathLike):
        raise TypeError("train is a path: pass ekfac.Index(path), or a loader")
    if rescore is not None and not isinstance(train, Index):
        raise ValueError("rescore= is for an Index: a loader's scores are exact, so leave it out")
    if rescore is not None and top_k is None:
        raise ValueError("rescore= needs top_k=. For every exact score, pass the loader as train")
    if isinstance(train, Index) and rescore is None and (normalize or by == "token"):
        raise ValueError(
            f"an index cannot give {'normalize=True' if normalize else f'by={by!r}'}: pass top_k= "
            "with the data set as rescore=, or the loader in place of the index"
        )
