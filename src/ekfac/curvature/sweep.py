"""Running a net over a loader. `fit`, the scores and `Laplace` all go through here."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ekfac.capture import checks
from ekfac.curvature.forward import Forward, Objective
from ekfac.curvature.items import Item
from ekfac.curvature.progress import with_progress
from ekfac.curvature.trial import Trial
from ekfac.curvature.watch import Watch
from ekfac.distributed.shards import is_sharded
from ekfac.layers.block import Block
from ekfac.messages import listed, warn

_EACH_LOSS = "Return one loss for each example, of shape (N,), that depends on that example alone"


class Sweep:
    """Passes of a net over a loader, for one objective. The first batch is checked for misuse.

    Args:
        strict: Whether results are by example. What would only blur a mean is an error then.
    """

    def __init__(
        self, watch: Watch, objective: Objective, progress: bool, strict: bool = False
    ) -> None:
        self.watch, self._objective, self._strict = watch, objective, strict
        self._progress = progress and watch.ranks.rank == 0
        self._run = partial(Forward, watch, objective=objective)
        # FSDP2's ranks must all make the same passes, so none may depend on the data.
        sharded = watch.ranks.size > 1 and any(map(is_sharded, watch.net.parameters()))
        self._may_probe, self._is_checked = not sharded, False
        self._is_folded = False  # whether some call's first axis has been more than the examples
        self._shared: set[Block] = set()  # whose rows belong to no single example

    def forwards(self, loader: Iterable[Any], label: str, by_example: bool) -> Iterator[Forward]:
        """With `by_example`, the calls know which example each of their rows belongs to."""
        for batch in with_progress(loader, label) if self._progress else loader:
            yield self.forward(Item.of(batch, self.watch.net), by_example)

    def forward(self, item: Item, by_example: bool) -> Forward:
        forward = self._run(item)
        if not forward.examples:
            return forward
        if not self._is_checked:
            self._check(forward)
        calls = (call for call in forward.calls if call.block not in self._shared)
        self._is_folded |= any(call.length != forward.examples for call in calls)
        if by_example and self._is_folded and self._may_probe:
            self._note_shared(forward.find_row_examples())
        return forward

    def _complain(self, message: str) -> None:
        if self._strict:
            raise ValueError(message)
        warn(message)

    def _note_shared(self, blocks: set[Block]) -> None:
        names, self._shared = sorted(b.name for b in blocks - self._shared), self._shared | blocks
        # Drawn targets are independent, so the examples' shares of a row do not add up.
        if names and (self._strict or not self._objective.samples):
            self._complain(
                f"the rows of {listed('layer', names)} cannot be told apart by example: a call is "
                "broadcast over the batch, or examples are mixed after it. Give each example its "
                "own rows, pass examples= or batch_first=, or name the layers in skip="
            )

    def _check(self, forward: Forward) -> None:
        self._is_checked, findings, self.watch.findings = True, self.watch.findings, None
        if findings is not None:
            for message in replace(findings, broadcast=set()).messages():
                self._complain(message.replace("train with AutoKFAC, or ", ""))
            self._note_shared(findings.broadcast)
        if isinstance(self._objective.likelihood, str) and self._objective.samples:
            prediction, axis = forward.prediction(), self.watch.settings.class_axis
            labelled = getattr(prediction.labels, "shape", None) == prediction.targets
            if misuse := checks.of_output(prediction, axis is not None or labelled):
                warn(misuse)
        if self._may_probe:
            device = self.watch.index.device
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                self._try(Trial(forward, self._run), forward)

    def _try(self, trial: Trial, whole: Forward) -> None:
        objective, found = self._objective, trial.reduction()
        if found == "coupled":
            raise ValueError(
                f"{objective.name} couples the examples of a batch, or the net does, so they have "
                f"no gradients of their own. {_EACH_LOSS}"
            )
        if found == "weighted":
            self._complain(
                f"{objective.name} weighs each example by the rest of its batch, as a mean over "
                f"tokens or with class weights does. {_EACH_LOSS}"
            )
        elif found not in (None, objective.reduction) and not whole.has_each_loss:
            warn(
                f"{objective.name} is a {found} over the examples, but is taken for a "
                f"{objective.reduction}, so results are off in scale: pass loss_reduction={found!r}"
            )
        probed = trial.few or whole
        self._note_shared(probed.find_row_examples())
        self._is_folded |= any(call.row_examples is not None for call in probed.calls)
