"""The curvature of a whole data set."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ekfac.block import Block
from ekfac.capture.ledger import Pass
from ekfac.curvature import Curvature, refuse_sua_with_bias, snapshot
from ekfac.diagnostics import warn_of_failures
from ekfac.estimator import Estimator
from ekfac.likelihood import checked_loss, generator_for, new_seed, sampled_loss
from ekfac.linalg import Decomposer
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out
from ekfac.progress import with_progress
from ekfac.refresh import decompose
from ekfac.states.ekfac import EKFACState
from ekfac.statistics.batch import Batch, Scaling, all_finite
from ekfac.statistics.grams import merge_lookups
from ekfac.summary import summarise

Measured = dict[str, Tensor]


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
    estimator = Estimator(net, Settings(sua=sua, **known(options, ModelOptions)), EKFACState)
    with closing(estimator.recorder), _undisturbed(estimator.net):
        estimator.require_layers()
        refuse_sua_with_bias(estimator.blocks)
        team, states = estimator.join(), estimator.states
        team.agree({"method": method})
        seed = new_seed() if isinstance(likelihood, str) else 0
        sweep = _Sweep(estimator, loader, loss_fn, likelihood, seed, progress and team.rank == 0)

        examples, means = sweep.run("factors", lambda block, batch: states[block].measure(batch))
        if not examples:
            raise ValueError("loader is empty, or has no finite batch that reaches a layer")
        for block, measured in means.items():
            states[block].fold(merge_lookups(measured))
        warn_of_failures(decompose(team, {block: states[block] for block in means}))

        if method == "ekfac":
            again, tables = sweep.run(
                "eigenvalues", lambda block, batch: {"table": states[block]._measure_table(batch)}
            )
            if not again:
                raise ValueError(
                    "loader was empty on its second sweep, as a one-shot iterator is: "
                    "pass a list or a DataLoader, or use method='kfac'"
                )
            for block in means.keys() & tables.keys():
                states[block].tensors.update(tables[block])
    spectra = {block: states[block]._fisher(Decomposer()) for block in means}
    return snapshot(estimator.net, spectra, summarise(estimator).skipped)


@dataclass
class _Sweep:
    estimator: Estimator
    loader: Iterable[Any]
    loss_fn: Any
    likelihood: Likelihood | None
    seed: int  # both sweeps draw the same targets
    progress: bool

    def run(
        self, label: str, measure: Callable[[Block, Batch], Measured]
    ) -> tuple[float, dict[Block, Measured]]:
        """The number of examples, and the mean of each block's statistics, over all ranks."""
        estimator = self.estimator
        generator = generator_for(self.seed, estimator.device)
        sums: dict[Block, Measured] = {}
        counts = {block: [0, 0] for block in estimator.blocks}
        examples = 0
        for item in with_progress(self.loader, label) if self.progress else self.loader:
            size, batches = self._record(item, generator)
            examples += size
            with estimator.full_precision():
                for block in list(batches):
                    batch = batches.pop(block)
                    for side, count in enumerate(batch._pieces.counts()):
                        counts[block][side] += count
                    measured = measure(block, batch)
                    for name, total in sums.get(block, {}).items():
                        measured[name] += total
                    sums[block] = measured
        return self._pool(examples, counts, sums, measure)

    def _record(self, item: Any, generator: torch.Generator) -> tuple[int, dict[Block, Batch]]:
        estimator = self.estimator
        item = _to_device(item, estimator.device)
        estimator.recorder.collect()
        with torch.enable_grad():
            if isinstance(item, Mapping):
                output, target = estimator.net(**item), item
            elif isinstance(item, tuple | list) and len(item) == 2:
                output, target = estimator.net(item[0]), item[1]
            else:
                raise TypeError(f"loader must yield pairs or mappings, not {type(item).__name__}")
            if self.likelihood is None:
                loss = checked_loss(self.loss_fn(output, target), "loss_fn")
            else:
                loss = sampled_loss(self.likelihood, output, generator)
        calls = estimator.recorder.differentiate(loss, retain_graph=False)
        if not calls:
            return 0, {}
        entry = Pass.counted(calls)
        for call in calls:
            entry.add(call)
        estimator.follow_model()
        shared: dict[Any, Tensor] = {}
        batches = {block: Batch(block, [entry], shared) for block in entry.calls}
        if not all_finite(batches.values(), entry.examples):
            warnings.warn("fit() left out a batch that was not finite", RuntimeWarning, 2)
            return 0, {}
        for batch in batches.values():
            batch._scaling = Scaling(gain=entry.examples if self.likelihood is None else 1)
        return entry.examples, batches

    def _pool(
        self,
        examples: float,
        counts: dict[Block, list[int]],
        sums: dict[Block, Measured],
        measure: Callable[[Block, Batch], Measured],
    ) -> tuple[float, dict[Block, Measured]]:
        team = self.estimator.join()
        (examples,) = team.add_numbers([examples])
        means = {}
        for block, (rows, input_rows) in self.estimator.pool_counts([], counts)[1].items():
            # A rank that never called the layer adds zeros.
            means[block] = sums.get(block) or measure(block, Batch(block, [], {}))
            self.estimator.states[block]._positions = rows / examples
            for name, total in means[block].items():
                total /= {"input": input_rows, "table": examples}.get(name, rows)
        team.add(tensor for measured in means.values() for tensor in measured.values())
        return examples, means


@contextmanager
def _undisturbed(net: nn.Module) -> Iterator[None]:
    """Runs the net in eval(), and then puts back its modes and any buffer that moved anyway."""
    modes = {module: module.training for module in net.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    net.eval()
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training
        for module, name, buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
            setattr(module, name, buffer)


def _to_device(item: Any, device: torch.device) -> Any:
    if isinstance(item, Tensor):
        return item.to(device)
    if isinstance(item, Mapping):
        return {key: _to_device(value, device) for key, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(_to_device(value, device) for value in item)
    return item
