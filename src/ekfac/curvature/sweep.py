"""Running a net over a loader. `fit`, the scores and `Laplace` all go through here."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from typing import Any

from ekfac.capture import misuse
from ekfac.capture.examples import tensors_in
from ekfac.capture.meaning import Meaning
from ekfac.curvature import own_loss
from ekfac.curvature.forward import Forward, Objective
from ekfac.curvature.items import Item, is_empty, signature_of
from ekfac.curvature.packing import unpacked
from ekfac.curvature.progress import with_progress
from ekfac.curvature.reduction import Reduction
from ekfac.curvature.trial import Trial
from ekfac.curvature.watch import Watch
from ekfac.layers.block import Block
from ekfac.messages import listed

_FEW = 8  # examples, whose rows are traced in the first batch
_MOST_PADDING = 2  # as a factor on the tokens of documents that were packed


class Sweep:
    """Passes of a net over a loader, for one objective. It settles what the batches mean."""

    def __init__(
        self, watch: Watch, objective: Objective, meaning: Meaning, progress: bool = False
    ) -> None:
        self.watch, self.objective, self.meaning = watch, objective, meaning
        self._progress = progress and watch.ranks.rank == 0
        self._reduction = Reduction(watch)
        self._reads_output = objective.uses_named_likelihood or objective.is_default_loss
        self._compares = self._reads_output  # with the loss that the net returns
        self._is_checked = self._are_rows_probed = False
        self._is_folded = False  # whether some call's first axis has been more than the examples
        self._shared: set[Block] = set()  # whose rows belong to no single example

    @property
    def is_plain(self) -> bool:
        """Whether the net has passed its checks, with calls whose first axis is the examples."""
        return self._are_rows_probed and not self._is_folded

    def take_for_plain(self) -> None:
        """Spares the checks that an earlier sweep of this net has made."""
        self._is_checked = self._are_rows_probed = True
        self.watch.findings = None

    def together(self) -> AbstractContextManager[None]:
        """Around the passes over a loader of which each rank has a share."""
        run = partial(Forward, self.watch, objective=self.objective, meaning=self.meaning)
        return self.watch.lockstep.together(run)

    def items(self, loader: Iterable[Any], label: str) -> Iterator[Item]:
        net, may_unpack = self.watch.net, self.meaning.examples is None
        takes_mask = "attention_mask" in signature_of(net).parameters
        growth = _MOST_PADDING if takes_mask else 1
        for batch in with_progress(loader, label) if self._progress else loader:
            if not is_empty(batch):
                batches = unpacked(batch, growth, self.meaning.ignore_index) if may_unpack else None
                yield from (Item.of(each, net) for each in batches or [batch])

    def forwards(self, loader: Iterable[Any], label: str) -> Iterator[Forward]:
        """Those that have examples, with calls that know whose each of their rows is."""
        forwards = (self.forward(item, by_example=True) for item in self.items(loader, label))
        return (forward for forward in forwards if forward.examples)

    def forward(self, item: Item, by_example: bool, keeps_graph: bool = False) -> Forward:
        """With `keeps_graph`, the calls' inputs and gradients are differentiable."""
        side_pass = self.watch.recorder.side_pass
        side_pass.keeps_graph = keeps_graph
        forward = Forward(self.watch, item, self.objective, self.meaning)
        side_pass.keeps_graph = False  # the probes need none
        if not forward.examples:
            return forward
        if not self._is_checked:
            self._check(forward)
        if self._compares:
            self._compares = not own_loss.compare(forward)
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
        self._is_checked, findings, self.watch.findings = True, self.watch.findings, None
        if findings is not None:
            for found in replace(findings, broadcast=set()).faults():
                fix = "" if found.blocks is findings.differentiated else f"{found.fix}, or "
                raise ValueError(f"{found.describe()}: {fix}name the layers in skip=")
            self._note_shared(findings.broadcast)
        if self._reads_output:
            prediction = forward.prediction()
            if fault := misuse.of_output(prediction, forward.last_layer(prediction.values)):
                raise ValueError(fault)

    def _probe_rows(self, whole: Forward) -> None:
        """A first axis may be as long as the batch, and yet hold something else."""
        self._are_rows_probed, output = True, next(tensors_in(whole.output), None)
        if (
            whole.loss is None
            and len(whole.calls) == 1
            and output is not None
            and (head := whole.head(output))
            and head.sizes == output.shape
        ):
            return  # its rows are the output's
        with Trial(self.watch, whole) as trial:
            may_cut = whole.examples > _FEW and not whole.is_sideways
            probed = (trial.through_net(range(_FEW)) if may_cut else None) or whole
            self._note_shared(probed.find_row_examples())
        self._is_folded |= any(call.row_examples is not None for call in probed.calls)

    def _note_shared(self, blocks: set[Block]) -> None:
        self._shared |= blocks
        # Drawn targets are independent, so the examples' shares of a row do not add up.
        if blocks and not self.objective.is_random:
            raise ValueError(
                f"the rows of {listed('layer', sorted(block.name for block in blocks))} cannot be "
                "told apart by example: a call is broadcast over the batch, or examples are mixed "
                "after it, as by a loss that couples them. Give each example its own rows, return "
                "one loss for each example, pass examples= or batch_first=, or name the layers in "
                "skip="
            )
