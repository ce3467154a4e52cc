"""`Sweep`, which runs a net over a loader for `fit`, the scores and `Laplace`.

The second half of the file sets up a sweep for a `Curvature` that has already been fitted.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from glob import escape
from typing import Any, TypedDict

from torch import nn

from ekfac.capture.batch_size import tensors_in
from ekfac.capture.meaning import Meaning
from ekfac.capture.sampled_fisher import probabilities_fault
from ekfac.curvature.data.batches import LoaderBatch, is_empty, signature_of, unpacked
from ekfac.curvature.data.order import with_progress
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import LayerCurvature
from ekfac.curvature.passes.forward import Forward, Loss, Objective
from ekfac.curvature.passes.loss_checks import Reduction, Trial, compare_with_own_loss
from ekfac.curvature.passes.watch import Watch, watching
from ekfac.distributed.shards import reshard
from ekfac.layers.block import Block
from ekfac.layers.discovery import unwrap
from ekfac.messages import listed
from ekfac.options import Settings

_FEW = 8  # The rows of this many examples are traced in the first batch.
_MAX_PADDING = 2  # Unpacking documents may multiply a batch's tokens by this much.


class Sweep:
    """The passes of a net over a loader, for one objective. It checks what the batches mean."""

    def __init__(
        self, watch: Watch, objective: Objective, meaning: Meaning, progress: bool = False
    ) -> None:
        self.watch, self.objective, self.meaning = watch, objective, meaning
        self._progress = progress and watch.ranks.rank == 0
        self._reduction = Reduction(watch)
        self._reads_output = objective.uses_named_likelihood or objective.is_default_loss
        self._compares = self._reads_output  # Whether to compare with the net's own loss.
        self._is_checked = self._are_rows_probed = False
        self._is_folded = False  # Whether some call's first axis has held more than the examples.
        self._shared: set[Block] = set()  # The blocks whose rows belong to no single example.

    @property
    def is_plain(self) -> bool:
        """Whether the net has passed its checks, with calls whose first axis is the examples."""
        return self._are_rows_probed and not self._is_folded

    def skip_checks(self) -> None:
        """Skips the checks that an earlier sweep of this net has passed."""
        self._is_checked = self._are_rows_probed = True
        self.watch.findings = None

    def together(self) -> AbstractContextManager[None]:
        """Returns a context for passes over this rank's shard. An error is raised on all ranks."""
        run = partial(Forward, self.watch, objective=self.objective, meaning=self.meaning)
        return self.watch.lockstep.together(run)

    def items(self, loader: Iterable[Any], label: str) -> Iterator[LoaderBatch]:
        """Yields the loader's batches, unpacked and on the device.

        `label` names the progress bar.
        """
        net, may_unpack = self.watch.net, self.meaning.examples is None
        takes_mask = "attention_mask" in signature_of(net).parameters
        growth = _MAX_PADDING if takes_mask else 1
        for batch in with_progress(loader, label) if self._progress else loader:
            if not is_empty(batch):
                batches = unpacked(batch, growth, self.meaning.ignore_index) if may_unpack else None
                yield from (LoaderBatch.of(each, net) for each in batches or [batch])

    def forwards(self, loader: Iterable[Any], label: str) -> Iterator[Forward]:
        """Yields the pass of each batch that has examples, with its rows traced to them."""
        forwards = (self.forward(item, by_example=True) for item in self.items(loader, label))
        return (forward for forward in forwards if forward.examples)

    def forward(self, item: LoaderBatch, by_example: bool, keeps_graph: bool = False) -> Forward:
        """Runs the net on a batch, and makes the checks that are still due.

        Args:
            by_example: Whether each row has to be traced to its example.
            keeps_graph: Whether the calls' inputs and gradients are to be differentiable.
        """
        side_pass = self.watch.recorder.side_pass
        side_pass.keeps_graph = keeps_graph
        forward = Forward(self.watch, item, self.objective, self.meaning)
        side_pass.keeps_graph = False  # The checks need no graph.
        if not forward.examples:
            return forward
        if not self._is_checked:
            self._check(forward)
        if self._compares:
            self._compares = not compare_with_own_loss(forward)
        if forward.loss is not None:
            forward.gain = self._reduction.gain(forward)
        if forward.examples > 1 and not self._are_rows_probed:
            self._probe_rows(forward)
        calls = (call for call in forward.calls if call.block not in self._shared)
        self._is_folded |= any(call.length != forward.examples for call in calls)
        if by_example and self._is_folded:
            self._note_shared(forward.find_row_examples())
        side_pass.keeps_graph = keeps_graph
        return forward

    def _check(self, forward: Forward) -> None:
        """Raises if the first batch shows a missed gradient, or probabilities instead of logits."""
        self._is_checked, findings, self.watch.findings = True, self.watch.findings, None
        if findings is not None:
            for found in replace(findings, broadcast=set()).faults():
                fix = "" if found.blocks is findings.differentiated else f"{found.fix}, or "
                raise ValueError(f"{found.describe()}: {fix}name the layers in skip=")
            self._note_shared(findings.broadcast)
        if self._reads_output:
            prediction = forward.prediction()
            if fault := probabilities_fault(prediction, forward.last_layer(prediction.values)):
                raise ValueError(fault)

    def _probe_rows(self, whole: Forward) -> None:
        """Traces the rows once, since a first axis may have the batch's length only by chance."""
        self._are_rows_probed, output = True, next(tensors_in(whole.output), None)
        if (
            whole.loss is None
            and len(whole.calls) == 1
            and output is not None
            and (head := whole.head(output))
            and head.sizes == output.shape
        ):
            return  # The only layer's rows are the output's.
        with Trial(self.watch, whole) as trial:
            may_cut = whole.examples > _FEW and not whole.examples_on_dim1
            probed = (trial.through_net(range(_FEW)) if may_cut else None) or whole
            self._note_shared(probed.find_row_examples())
        self._is_folded |= any(call.row_examples is not None for call in probed.calls)

    def _note_shared(self, blocks: set[Block]) -> None:
        """Records blocks whose rows several examples share, and raises if that is wrong here."""
        self._shared |= blocks
        # Drawn targets are independent, so their cross terms in a shared row average to zero.
        if blocks and not self.objective.is_random:
            raise ValueError(
                f"the rows of {listed('layer', sorted(block.name for block in blocks))} cannot be "
                "told apart by example: a call is broadcast over the batch, or examples are mixed "
                "after it, as by a loss that couples them. Give each example its own rows, return "
                "one loss for each example, pass examples= or batch_first=, or name the layers in "
                "skip="
            )


# Matching a fitted curvature to its net


class PassOptions(TypedDict, total=False):
    """The options of the scores. The layers were already chosen when the curvature was fitted."""

    batch_first: bool
    examples: int | Callable[..., int] | None
    class_axis: int | None
    ignore_index: int
    process_group: Any


@contextmanager
def paired(
    net: nn.Module, curvature: Curvature, options: Mapping[str, Any]
) -> Iterator[tuple[Watch, dict[Block, LayerCurvature]]]:
    """Hooks just the layers that a curvature covers, or raises if it is another net's.

    It yields the watch, and each block's curvature on that block's device.
    """
    if not isinstance(curvature, Curvature):
        raise TypeError(f"curvature must be what ekfac.fit returns, not {type(curvature).__name__}")
    reshard(unwrap(net).modules())
    parameters, parts = dict(unwrap(net).named_parameters()), curvature._parts
    shapes = {name: tuple(parameter.shape) for name, parameter in parameters.items()}
    _require_fit([name for name, sizes in curvature.shapes.items() if shapes.get(name) != sizes])
    if frozen := [name for name in curvature.shapes if not parameters[name].requires_grad]:
        raise ValueError(
            f"the curvature covers {listed('parameter', frozen)}: call requires_grad_()"
        )
    only, sua = list(map(escape, curvature.shapes)), any(p.shape.sua for p in parts.values())
    settings = Settings(only=only, sua=sua, **{**options_of(curvature), **options})
    with watching(net, settings, "scores") as watch:
        names = {parameter: name for name, parameter in parameters.items()}
        by_place = {(part.weight, part.shape.weight_start): part for part in parts.values()}
        found = {}
        for block in watch.index.blocks:
            part = by_place.pop((names[block.weight], block.description.weight_start), None)
            if part is None or block.shape is None or part.shape.matrix != block.shape.matrix:
                _require_fit([names[block.weight]])
            else:
                found[block] = on_device_of(part, block)
        _require_fit([part.weight for part in by_place.values()])
        place = {key: n for n, key in enumerate((p.weight, p.shape) for p in parts.values())}
        yield watch, dict(sorted(found.items(), key=lambda f: place[f[1].weight, f[1].shape]))


def options_of(curvature: Curvature) -> dict[str, Any]:
    """Returns the options that say how the fit read its batches."""
    notes = curvature._notes
    return {name: notes[name] for name in ("batch_first", "class_axis", "ignore_index")}


def meaning_of(curvature: Curvature, watch: Watch, reduction: str | None = None) -> Meaning:
    """Returns what the fit settled, for a new loader whose labels may be laid out otherwise."""
    notes = curvature._notes
    known = {"masked": notes["masked"], "was_shifted": notes["shifted"], "reduction": reduction}
    return Meaning.declared(watch.settings, **known)


def loss_sweep(
    watch: Watch,
    curvature: Curvature,
    function: Loss | None,
    reduction: str | None,
    name: str = "loss_fn",
    progress: bool = False,
) -> Sweep:
    """Returns a sweep for a loss function, or with None for the curvature's likelihood."""
    Settings(loss_reduction=reduction or "mean")
    if not (function is None or callable(function)):
        raise TypeError(f"{name} must be callable or None, not {function!r}")
    objective = Objective(function, curvature.likelihood, 0, name)  # type: ignore[arg-type]
    return Sweep(watch, objective, meaning_of(curvature, watch, reduction), progress)


def on_device_of(part: LayerCurvature, block: Block) -> LayerCurvature:
    """Returns a layer's curvature on the block's device and in its working dtype."""
    spectrum = part.spectrum.map(lambda t: t.to(**block.like))
    return LayerCurvature(part.weight, part.bias, part.shape, spectrum)


def _require_fit(misfits: list[str]) -> None:
    if misfits:
        raise ValueError(
            "the curvature belongs to another model: the net has no "
            f"{listed('parameter', misfits)} of the same shape and kind of layer. Fit it on this "
            "net"
        )
