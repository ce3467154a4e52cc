"""The curvature of a whole data set."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from typing import Any, Literal, Unpack

from torch import Tensor, nn

from ekfac.capture.likelihood import seed_for
from ekfac.curvature.snapshot import Curvature, refuse_sua_with_bias, snapshot
from ekfac.curvature.sweep import Sweep, undisturbed
from ekfac.engine import refresh
from ekfac.engine.diagnostics import warn_of_failures
from ekfac.engine.estimator import Estimator
from ekfac.engine.method import Method
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out
from ekfac.states.ekfac import EKFACState


@spelled_out(ModelOptions)
def fit(
    net: nn.Module,
    loader: Iterable[Any],
    loss_fn: Callable[[Any, Any], Tensor] | None,
    *,
    method: Literal["ekfac", "kfac"] = "ekfac",
    likelihood: Likelihood | None = None,
    progress: bool = True,
    sua: bool = False,
    **options: Unpack[ModelOptions],
) -> Curvature:
    """Estimates the per-example Fisher matrix over a data set, in bounded memory.

    The net runs in `eval()`. Its modes, buffers and `.grad` are left as they were found. With
    several ranks, each gives its own share of the data and all get the same result.

    Args:
        net: The model.
        loader: Yields pairs, for `loss_fn(net(x), y)`, or mappings, for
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
    settings = Settings(sua=sua, **known(options, ModelOptions))
    estimator = Estimator(net, settings, Method(f"fit(method={method!r})", EKFACState))
    with closing(estimator), undisturbed(estimator.net):
        estimator.require_layers()
        refuse_sua_with_bias(estimator.blocks)
        progress = estimator.join().rank == 0 and progress
        sweep = Sweep(estimator, loader, loss_fn, likelihood, seed_for(likelihood), progress)
        _fit_bases(sweep)
        if method == "ekfac":
            _fit_eigenvalues(sweep)
    return snapshot(estimator)


def _fit_bases(sweep: Sweep) -> None:
    team, states = sweep.estimator.join(), sweep.estimator.states
    factors, counts = sweep.means("factors", lambda block, batch: states[block].measure(batch))
    if not counts:
        raise ValueError("loader is empty, or has no finite batch that reaches a layer")
    for block in counts:
        states[block].life.take_positions(counts[block].positions)
    refresh.fold(team, states, factors)
    warn_of_failures(refresh.decompose(team, {block: states[block] for block in counts}))


def _fit_eigenvalues(sweep: Sweep) -> None:
    team, states = sweep.estimator.join(), sweep.estimator.states
    tables, counts = sweep.means(
        "eigenvalues", lambda block, batch: states[block].remeasure(batch, refreshed=True)
    )
    if not counts:
        raise ValueError(
            "loader was empty on its second sweep, as a one-shot iterator is: "
            "pass a list or a DataLoader, or use method='kfac'"
        )
    refresh.replace(team, states, tables)
