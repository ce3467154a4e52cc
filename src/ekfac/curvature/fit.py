"""`fit`, which estimates the Fisher matrix of a whole data set.

The first sweep over the data averages each block's Kronecker factors, whose eigenvectors become the
basis. For EKFAC, a second sweep measures the mean squared gradient along each direction of that
basis (George et al. 2018). `Estimate` lets `Laplace.update` add data to an earlier result.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, TypedDict, Unpack

import torch
from torch import Tensor, nn

from ekfac.capture.checks import warn_of_failures
from ekfac.capture.meaning import Meaning
from ekfac.capture.ranks import assign_owners
from ekfac.capture.sampled_fisher import generator_for, seed_for
from ekfac.curvature.matrix import Curvature, refuse_sua_with_bias, snapshot
from ekfac.curvature.means import Observer, Screening, means
from ekfac.curvature.passes.by_example import ByExample, has_one_row_each
from ekfac.curvature.passes.forward import Loss, Objective
from ekfac.curvature.passes.sweep import Sweep, meaning_of, on_device_of
from ekfac.curvature.passes.watch import Watch, watching
from ekfac.distributed.group import RankGroup
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Decomposer, Spectrum, diagonal_of, sandwich
from ekfac.linalg.precision import full_precision
from ekfac.options import (
    LIKELIHOODS,
    Likelihood,
    ModelOptions,
    Settings,
    integer,
    known,
    require_generator,
    spelled_out,
)
from ekfac.runtime import outside_inference_mode
from ekfac.statistics.batch import Batch, Counts, merge_lookups
from ekfac.statistics.calls import Sums


class FactorSize(TypedDict):
    """The scale of a block's two factors, which their product's eigenvalues do not determine."""

    rows: float
    traces: list[float]  # The trace of each group's input factor.


@dataclass(frozen=True)
class Estimate:
    """The result of a fit, with what is needed to add new data without sweeping the old again.

    Attributes:
        sizes: Each layer's `FactorSize`. Without one, its old inputs are taken to be like the new
            ones.
    """

    curvature: Curvature
    sizes: Mapping[str, FactorSize]

    @property
    def examples(self) -> int:
        return self.curvature.examples or 0

    def spectrum(self, block: Block) -> Spectrum | None:
        """Returns the block's spectrum on the block's device, or None if it was not fitted."""
        if (part := self.curvature._parts.get(block.name)) is None:
            return None
        if part.shape != block.shape:
            raise ValueError(
                f"layer {block.name!r} was fitted with other options, or has changed: fit anew"
            )
        return on_device_of(part, block).spectrum

    def pooled(self, block: Block, new: Sums, counts: Counts) -> tuple[Sums, Counts]:
        """Returns the factors and the counts of the old and the new data together."""
        examples, old = counts.examples + self.examples, self.spectrum(block)
        if old is None or "input" not in new:
            return new, replace(counts, examples=examples)
        new, size = merge_lookups(new), self.sizes.get(block.name)
        traces, rows = diagonal_of(new["input"]).sum(-1), counts.positions * self.examples
        if size is not None:
            traces, rows = traces.new_tensor(size["traces"]), size["rows"]
        # The old factors are rebuilt from the eigenvalues. If those are an outer product, their row
        # and column sums give its two vectors, up to scale.
        inputs, outputs = old.values.sum(-2), old.values.sum(-1)
        inputs = inputs * (traces / inputs.sum(-1))[:, None]
        outputs = outputs * (self.examples / rows / traces)[:, None]
        factors = {"input": (old.input_basis, inputs), "output": (old.output_basis, outputs)}
        total = rows + counts.rows
        pooled = {side: new[side].lerp(_factor(*f), rows / total) for side, f in factors.items()}
        return pooled, Counts(examples, total, total)

    def with_table(self, block: Block, new: Spectrum, examples: int) -> Spectrum:
        """Merges the old eigenvalues into `new`, which was measured on this many examples.

        They are carried over to the new basis as variances of uncorrelated coordinates would be.
        """
        fraction = self.examples / (self.examples + examples)
        values = new.values * (1 - fraction)
        if (old := self.spectrum(block)) is not None:
            outputs = _overlaps(new.output_basis, old.output_basis)
            values += fraction * sandwich(
                outputs, old.values, _overlaps(new.input_basis, old.input_basis)
            )
        return replace(new, values=values)


def _factor(basis: Tensor | None, values: Tensor) -> Tensor:
    """Returns the factor that has this basis and these eigenvalues."""
    values = values.nan_to_num(0)  # They are NaN if all of a layer's gradients were zero.
    return values if basis is None else basis * values[:, None] @ basis.mT


def _overlaps(new: Tensor | None, old: Tensor | None) -> Tensor | None:
    """Returns the squared cosines between the vectors of two bases."""
    return None if new is None or old is None else (new.mT @ old).square()


Samples = int | Literal["exact"]


@spelled_out(ModelOptions)
def fit(
    net: nn.Module,
    loader: Iterable[Any],
    loss_fn: Loss | None = None,
    *,
    method: Literal["ekfac", "kfac"] = "ekfac",
    likelihood: Likelihood | None = None,
    samples: Samples | None = None,
    loss_reduction: Literal["mean", "sum"] | None = None,
    generator: torch.Generator | None = None,
    progress: bool = True,
    sua: bool = False,
    ignore_padding: bool = True,
    ignore_index: int = -100,
    **options: Unpack[ModelOptions],
) -> Curvature:
    """Estimates the per-example Fisher matrix over a data set, in bounded memory.

    The net runs in `eval()`. Its modes, buffers and `.grad` are left as they were found. With
    several ranks, each gives its own share of the data and all get the same result.

    Args:
        net: The model.
        loader: Yields tuples, for `loss_fn(net(*inputs), target)`, or mappings, for
            `loss_fn(net(**batch), batch)`. Tensors are moved to the net's device.
        loss_fn: A batch's loss: a mean or sum over its examples, or one for each, of shape (N,).
            With `likelihood` it is not called. For a Hugging Face batch, None is the loss on
            `labels`, summed over each example's tokens.
        method: `"kfac"` sweeps the data once. `"ekfac"` sweeps it again, for exact eigenvalues.
        likelihood: Use the model's own Fisher, as in `BaseKFAC`.
        samples: How many targets the likelihood draws for each example, at one backward pass each.
            `"exact"` gives the Gauss-Newton matrix, at one pass for each of an example's outputs.
            None estimates that in one pass, which sums those with random signs.
        loss_reduction: How a `loss_fn` of shape () joins the examples. None finds it out.
        generator: The source of the signs or targets. By default they follow `torch.manual_seed`.
        progress: Draw a progress bar on standard error.
        sua: As in `BaseKFAC`, but only for convolutions without a bias.
        ignore_padding: Leave out a linear layer's positions whose gradient is exactly zero.
        ignore_index: The label of a position that has no target, unless `loss_fn` is called. Any
            other label that is out of range is an error. The scores take it from the curvature.
        **options: `batch_first`, `skip`, `include`, `only`, `examples`, `class_axis`,
            `max_factor_dim` and `process_group`, as in `BaseKFAC`.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 3)
        >>> batches = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> fit(net, batches, torch.nn.functional.cross_entropy, progress=False).shapes
        {'weight': (3, 4), 'bias': (3,)}
    """
    Settings(likelihood=likelihood, loss_reduction=loss_reduction or "mean")
    if not (loss_fn is None or callable(loss_fn) or likelihood):
        raise TypeError(f"loss_fn must be callable or None, not {loss_fn!r}")
    check_samples(1 if samples is None else samples, likelihood)
    given = known(options, ModelOptions)
    settings = Settings(sua=sua, ignore_padding=ignore_padding, ignore_index=ignore_index, **given)
    draws = samples or ("signs" if isinstance(likelihood, str) else 1)
    objective = Objective(loss_fn, likelihood, draws if likelihood else 0)
    how = settings, objective, method, generator, progress
    return estimate(net, loader, *how, reduction=loss_reduction).curvature


def check_samples(samples: Samples, likelihood: Likelihood | None) -> None:
    """Raises unless `samples` is valid for this likelihood."""
    if samples != "exact":
        integer("samples, unless it is 'exact',", samples)
    if samples != 1 and (likelihood is None or (samples == "exact" and callable(likelihood))):
        raise ValueError(f"samples={samples!r} needs likelihood= to be one of {LIKELIHOODS}")


@outside_inference_mode()
def estimate(
    net: nn.Module,
    loader: Iterable[Any],
    settings: Settings,
    objective: Objective,
    method: str,
    generator: torch.Generator | None,
    progress: bool,
    observers: tuple[Observer, Observer] = (Observer(), Observer()),
    earlier: Estimate | None = None,
    reduction: str | None = None,
) -> Estimate:
    """Fits the loader's data, together with any `earlier` estimate. `fit` and `Laplace` call it.

    Args:
        observers: One for each of the two sweeps.
        reduction: The declared `loss_reduction`, if there is one.
    """
    if method not in ("ekfac", "kfac"):
        raise ValueError(f"method must be 'ekfac' or 'kfac', not {method!r}")
    if method == "ekfac" and isinstance(loader, Iterator):
        raise ValueError(
            "loader is a one-shot iterator, and method='ekfac' sweeps the data twice: "
            "pass a list or a DataLoader, or use method='kfac'"
        )
    require_generator(generator)
    seed = seed_for(objective.likelihood if objective.samples != "exact" else None, generator)
    with watching(net, settings, f"fit(method={method!r})") as watch:
        refuse_sua_with_bias(watch.index.blocks)
        meaning = Meaning.declared(settings, reduction=reduction)
        meaning = meaning_of(earlier.curvature, watch) if earlier else meaning
        sweep = Sweep(watch, objective, meaning, progress)
        screened = partial(Screening, sweep, loader)
        # The draws are made on the CPU, whose generator gives the same numbers for any batch size.
        stream = partial(generator_for, seed, torch.device("cpu"))
        has_tables = any(block.description.elementwise for block in watch.index.blocks)
        first = screened("factors", has_tables, observers[0])
        spectra, sizes = _of_factors(first, draws := stream(), earlier)
        tables = {b: spectrum for b, spectrum in spectra.items() if b.description.elementwise}
        if method == "ekfac":
            # Both sweeps draw the same targets. Random signs are drawn anew, so that the
            # eigenvalues do not overfit the basis.
            draws = stream() if isinstance(objective.samples, int) else draws
            tables = _with_tables(screened("eigenvalues", True, observers[1]), draws, spectra)
        examples = int(watch.ranks.sum_numbers([first.examples])[0])
        if earlier is not None:
            tables = _with_earlier(watch, earlier, spectra, tables, examples)
            sizes, examples = {**earlier.sizes, **sizes}, examples + earlier.examples
    curvature = snapshot(watch.index, spectra | tables, objective.likelihood, meaning, examples)
    return Estimate(curvature, sizes)


def _of_factors(
    screening: Screening, generator: torch.Generator, earlier: Estimate | None
) -> tuple[dict[Block, Spectrum], dict[str, FactorSize]]:
    """Runs the first sweep, and returns each block's K-FAC spectrum and the factors' sizes."""
    factors, counts = means(screening, generator, _factors)
    if not counts:
        raise ValueError("loader is empty, or has no finite batch that reaches a layer")
    with full_precision():
        for block in counts:
            if earlier is not None:
                factors[block], counts[block] = earlier.pooled(block, factors[block], counts[block])
    sizes = {
        block.name: FactorSize(
            rows=counts[block].rows, traces=diagonal_of(sums["input"]).sum(-1).tolist()
        )
        for block, sums in factors.items()
        if "input" in sums
    }
    return _decomposed(screening.sweep.watch.ranks, factors, counts), sizes


def _with_tables(
    screening: Screening, generator: torch.Generator, spectra: dict[Block, Spectrum]
) -> dict[Block, Spectrum]:
    """Runs the second sweep, and returns the spectra with EKFAC's eigenvalues."""

    def table(block: Block, batch: Batch, memo: Sums) -> Sums:
        if has_one_row_each(batch.rows):
            return {"table": ByExample(batch.rows, spectra[block]).summed_squares(memo)}
        bases = spectra[block].input_basis, spectra[block].output_basis
        return {"table": batch.squared_gradients(*bases)}

    tables, counts = means(screening, generator, table)
    if not counts:
        raise ValueError(
            "loader was empty on its second sweep, as a one-shot iterator is: "
            "pass a list or a DataLoader, or use method='kfac'"
        )
    return {block: replace(spectra[block], values=sums["table"]) for block, sums in tables.items()}


def _with_earlier(
    watch: Watch,
    earlier: Estimate,
    spectra: dict[Block, Spectrum],
    tables: dict[Block, Spectrum],
    examples: int,
) -> dict[Block, Spectrum]:
    """Merges in the earlier eigenvalues. A layer that the new data never reached adds zeros."""
    unreached = ((b, earlier.spectrum(b)) for b in watch.index.blocks if b not in spectra)
    tables = tables | {b: replace(old, values=old.values * 0) for b, old in unreached if old}
    with full_precision():
        return {block: earlier.with_table(block, new, examples) for block, new in tables.items()}


def _factors(block: Block, batch: Batch, memo: Sums) -> Sums:
    return {"table": batch.squared_gradients()} if batch.rows.shape.elementwise else batch.factors()


def _decomposed(
    ranks: RankGroup, factors: dict[Block, Sums], counts: dict[Block, Counts]
) -> dict[Block, Spectrum]:
    """Returns each block's spectrum. One rank decomposes it, so all get the very same basis."""
    owners, spectra, failed = assign_owners({}, counts, ranks.size), {}, []
    owned: list[tuple[int, Tensor]] = []
    with ranks.at_own_pace():
        for block, shape in ((block, block.shape) for block in counts):
            sums, decomposer = merge_lookups(factors.pop(block)), Decomposer()
            if shape is None or shape.elementwise:
                spectra[block] = Spectrum(None, None, sums["table"])
                continue
            sides = sums["input"], sums["output"]
            if owners[block] == ranks.rank:
                with full_precision():
                    spectrum = Spectrum.of_product(*sides, counts[block].positions, decomposer)
            else:  # The factors' memory receives the owner's result.
                bases = (side if side.ndim == 3 else None for side in sides)
                spectrum = Spectrum(next(bases), next(bases), sides[0].new_empty(shape.matrix[-3:]))
            spectra[block] = spectrum
            failed += [block] * decomposer.failed
            owned += [(owners[block], t) for t in vars(spectrum).values() if t is not None]
    ranks.broadcast(owned)
    warn_of_failures(failed)
    return spectra
