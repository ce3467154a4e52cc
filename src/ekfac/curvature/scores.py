"""Influence scores (Koh and Liang 2017), through EKFAC (Grosse et al. 2023)."""

from collections.abc import Iterable
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ekfac.curvature.forward import Loss, Objective
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.order import Order
from ekfac.curvature.pairing import PassOptions, meaning_of, paired
from ekfac.curvature.scorer import Scorer
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.vectors import PerLayer
from ekfac.distributed.group import RankGroup
from ekfac.options import Settings, integer, known, spelled_out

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
        loss = _objective(curvature, loss_fn, loss_reduction, "loss_fn")
        sweep = Sweep(watch, loss, meaning_of(curvature, watch), progress)
        return Scorer(sweep, Order("data", data, watch.ranks), parts, eps).own()


@spelled_out(PassOptions)
def influence(
    net: nn.Module,
    curvature: Curvature,
    queries: Iterable[Any],
    train: Iterable[Any],
    loss_fn: Loss | None = None,
    *,
    measure: Loss | None = None,
    eps: PerLayer | None = None,
    top_k: int | None = None,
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
            rank after rank.
        loss_fn: As for `fit`. None is the curvature's likelihood, on the batch's targets.
        measure: The same form, for the queries. By default it is the loss.
        eps: The damping, or one for each layer. None is a tenth of each layer's mean eigenvalue.
        top_k: Keep only this many of each query's highest scores, in memory that does not grow
            with `train`.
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
    top_k = None if top_k is None else integer("top_k", top_k)
    size = None if query_chunk is None else integer("query_chunk", query_chunk)
    with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
        loss = asked = _objective(curvature, loss_fn, loss_reduction, "loss_fn")
        if measure is not None:
            asked = _objective(curvature, measure, loss_reduction, "measure")
        asking = Order("queries", queries, RankGroup(False, watch.index.device))
        sweep = Sweep(watch, loss, meaning_of(curvature, watch), progress)
        scorer = Scorer(sweep, Order("train", train, watch.ranks), parts, eps)
        size = size or max(_QUERY_ELEMENTS // curvature.shape[0], 1)
        chunks = scorer.solved(Sweep(watch, asked, meaning_of(curvature, watch)), asking, size)
        found = [scorer.against(chunk, top_k) for chunk in chunks]
    if not found:
        raise ValueError("queries is empty")
    joined = [
        pieces[0] if len(found) == 1 else torch.cat(pieces) for pieces in zip(*found, strict=True)
    ]
    return joined[0] if top_k is None else torch.return_types.topk((joined[0], joined[1]))


def _objective(
    curvature: Curvature, function: Loss | None, reduction: str | None, name: str
) -> Objective:
    Settings(loss_reduction=reduction or "mean")
    if not (function is None or callable(function)):
        raise TypeError(f"{name} must be callable or None, not {function!r}")
    return Objective(function, curvature.likelihood, 0, reduction, name)  # type: ignore[arg-type]
