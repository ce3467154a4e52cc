"""The curvature of a whole data set."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from ekfac.capture.checks import warn_of_failures
from ekfac.capture.meaning import Meaning
from ekfac.capture.sampler import generator_for, seed_for
from ekfac.curvature.by_example import ByExample, has_one_row_each
from ekfac.curvature.estimate import Estimate, FactorSize
from ekfac.curvature.forward import Loss, Objective
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.means import means
from ekfac.curvature.pairing import meaning_of
from ekfac.curvature.screening import Observer, Screening
from ekfac.curvature.snapshot import refuse_sua_with_bias, snapshot
from ekfac.curvature.sweep import Sweep
from ekfac.curvature.watch import Watch, watching
from ekfac.distributed.group import RankGroup
from ekfac.layers.block import Block
from ekfac.layers.owners import assign
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.kronecker import Spectrum, diagonal_of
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
from ekfac.statistics.batch import Batch, Counts
from ekfac.statistics.calls import Sums
from ekfac.statistics.grams import merge_lookups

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
    """The fit of the loader's data and of the `earlier`. Each sweep has its observer."""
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
        # Only the CPU's stream gives the same numbers however they are cut into batches.
        stream = partial(generator_for, seed, torch.device("cpu"))
        has_tables = any(block.description.elementwise for block in watch.index.blocks)
        first = screened("factors", has_tables, observers[0])
        spectra, sizes = _of_factors(first, draws := stream(), earlier)
        tables = {b: spectrum for b, spectrum in spectra.items() if b.description.elementwise}
        if method == "ekfac":
            # Targets are drawn alike in both sweeps. New signs keep the table from overfitting.
            draws = stream() if isinstance(objective.samples, int) else draws
            tables = _with_tables(screened("eigenvalues", True, observers[1]), draws, spectra)
        examples = int(watch.ranks.add_numbers([first.examples])[0])
        if earlier is not None:
            tables = _with_earlier(watch, earlier, spectra, tables, examples)
            sizes, examples = {**earlier.sizes, **sizes}, examples + earlier.examples
    curvature = snapshot(watch.index, spectra | tables, objective.likelihood, meaning, examples)
    return Estimate(curvature, sizes)


def _of_factors(
    screening: Screening, generator: torch.Generator, earlier: Estimate | None
) -> tuple[dict[Block, Spectrum], dict[str, FactorSize]]:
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
    """The tables of all the data. A layer that the new data has not reached has one of zeros."""
    unreached = ((b, earlier.spectrum(b)) for b in watch.index.blocks if b not in spectra)
    tables = tables | {b: replace(old, values=old.values * 0) for b, old in unreached if old}
    with full_precision():
        return {block: earlier.with_table(block, new, examples) for block, new in tables.items()}


def _factors(block: Block, batch: Batch, memo: Sums) -> Sums:
    return {"table": batch.squared_gradients()} if batch.rows.shape.elementwise else batch.factors()


def _decomposed(
    ranks: RankGroup, factors: dict[Block, Sums], counts: dict[Block, Counts]
) -> dict[Block, Spectrum]:
    """Each block is decomposed by one rank, so that all have the very same basis."""
    owners, spectra, failed = assign({}, counts, ranks.size), {}, []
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
            else:  # the factors have the shapes of what will come
                bases = (side if side.ndim == 3 else None for side in sides)
                spectrum = Spectrum(next(bases), next(bases), sides[0].new_empty(shape.matrix[-3:]))
            spectra[block] = spectrum
            failed += [block] * decomposer.failed
            owned += [(owners[block], t) for t in vars(spectrum).values() if t is not None]
    ranks.broadcast(owned)
    warn_of_failures(failed)
    return spectra
