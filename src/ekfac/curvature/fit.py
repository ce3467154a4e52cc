"""The curvature of a whole data set."""

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, Literal, Unpack

from torch import nn

from ekfac.capture.sampler import generator_for, seed_for
from ekfac.curvature.forward import Loss, Objective
from ekfac.curvature.means import means
from ekfac.curvature.snapshot import Curvature, refuse_sua_with_bias, snapshot
from ekfac.curvature.sweep import Sweep, watching
from ekfac.engine import refresh
from ekfac.engine.diagnostics import warn_of_failures
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out


@spelled_out(ModelOptions)
def fit(
    net: nn.Module,
    loader: Iterable[Any],
    loss_fn: Loss | None,
    *,
    method: Literal["ekfac", "kfac"] = "ekfac",
    likelihood: Likelihood | None = None,
    progress: bool = True,
    sua: bool = False,
    ignore_padding: bool = True,
    **options: Unpack[ModelOptions],
) -> Curvature:
    """Estimates the per-example Fisher matrix over a data set, in bounded memory.

    The net runs in `eval()`. Its modes, buffers and `.grad` are left as they were found. With
    several ranks, each gives its own share of the data and all get the same result.

    Args:
        net: The model.
        loader: Yields tuples, for `loss_fn(net(*inputs), target)`, or mappings, for
            `loss_fn(net(**batch), batch)`. Tensors are moved to the net's device.
        loss_fn: A batch's loss: the mean over its examples, of the sum over their positions.
            With `likelihood` it is not called, and may be None.
        method: `"kfac"` sweeps the data once. `"ekfac"` sweeps it again, for exact eigenvalues.
        likelihood: Use the model's own Fisher, as in `BaseKFAC`.
        progress: Draw a progress bar on standard error.
        sua: As in `BaseKFAC`, but only for convolutions without a bias.
        **options: `batch_first`, `skip`, `include`, `max_factor_dim` and `process_group`, as in
            `BaseKFAC`.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 3)
        >>> batches = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> fit(net, batches, torch.nn.functional.cross_entropy, progress=False).shapes
        {'weight': (3, 4), 'bias': (3,)}
    """
    if method not in ("ekfac", "kfac"):
        raise ValueError(f"method must be 'ekfac' or 'kfac', not {method!r}")
    if method == "ekfac" and isinstance(loader, Iterator):
        raise ValueError(
            "loader is a one-shot iterator, and method='ekfac' sweeps the data twice: "
            "pass a list or a DataLoader, or use method='kfac'"
        )
    if likelihood is None and not callable(loss_fn):
        raise TypeError("loss_fn must be callable, unless likelihood is given")
    Settings(likelihood=likelihood)
    settings = Settings(sua=sua, ignore_padding=ignore_padding, **known(options, ModelOptions))
    objective = Objective(loss_fn, likelihood, int(likelihood is not None))
    with watching(net, settings, f"fit(method={method!r})") as estimator:
        refuse_sua_with_bias(estimator.blocks)
        estimate(Sweep(estimator, objective, progress), loader, method, seed_for(likelihood))
    return snapshot(estimator)


def estimate(sweep: Sweep, loader: Iterable[Any], method: str, seed: int) -> int:
    """Fills the estimator's states, and returns the number of examples."""
    estimator = sweep.estimator
    team, states = estimator.join(), estimator.states
    stream = partial(generator_for, seed, estimator.device)  # both sweeps draw the same targets
    has_tables = any(block.description.elementwise for block in states)
    forwards = sweep.forwards(loader, "factors", by_example=has_tables)
    factors, counts = means(
        estimator, forwards, stream(), lambda b, batch: states[b].measure(batch)
    )
    if not counts:
        raise ValueError("loader is empty, or has no finite batch that reaches a layer")
    for block in counts:
        states[block].life.take_positions(counts[block].positions)
    refresh.fold(team, states, factors)
    warn_of_failures(refresh.decompose(team, {block: states[block] for block in counts}))
    if method == "ekfac":
        forwards = sweep.forwards(loader, "eigenvalues", by_example=True)
        tables, counts = means(
            estimator, forwards, stream(), lambda b, batch: states[b].remeasure(batch, True)
        )
        if not counts:
            raise ValueError(
                "loader was empty on its second sweep, as a one-shot iterator is: "
                "pass a list or a DataLoader, or use method='kfac'"
            )
        refresh.replace(team, states, tables)
    return int(next(iter(counts.values())).examples)
