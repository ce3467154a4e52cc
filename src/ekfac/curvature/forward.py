"""One batch's forward pass, and the backward passes that are taken through it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.examples import Reader, count, tensors_in
from ekfac.capture.likelihood import Prediction, checked_loss, values_of
from ekfac.capture.meaning import Meaning, are_classes, is_causal, shift
from ekfac.capture.side_pass import Destination, Seed
from ekfac.curvature import row_examples
from ekfac.curvature.items import Item, moved
from ekfac.curvature.lockstep import Wish
from ekfac.curvature.watch import Watch
from ekfac.layers.block import Block
from ekfac.linalg.noise import fixed_noise
from ekfac.options import Likelihood
from ekfac.statistics.batch import Recording
from ekfac.statistics.calls import Call, Pass
from ekfac.statistics.rows import Rows

Loss = Callable[[Any, Any], Tensor]

_FEW_OUTPUTS = 64


@dataclass(frozen=True)
class Objective:
    """What is differentiated.

    Attributes:
        samples: How many targets the likelihood draws, `"signs"`, `"exact"` or `"exact if few"`.
            With 0 the loss serves: `loss_fn`, or else the likelihood's on the batch's labels.
        reduction: How the user says that `loss_fn` joins the examples.
        name: What the user calls `loss_fn`.
        deviations: Of a Gaussian likelihood, along the output's last axis. None is all ones.
    """

    loss_fn: Loss | None
    likelihood: Likelihood | None
    samples: int | str = 0
    reduction: str | None = None
    name: str = "loss_fn"
    deviations: tuple[float, ...] | None = None

    @property
    def calls_loss_fn(self) -> bool:
        return self.loss_fn is not None and not self.samples

    @property
    def uses_named_likelihood(self) -> bool:
        return isinstance(self.likelihood, str) and not self.calls_loss_fn

    @property
    def is_random(self) -> bool:
        return self.samples == "signs" or (isinstance(self.samples, int) and self.samples > 0)

    @property
    def is_default_loss(self) -> bool:
        return self.loss_fn is None and not self.samples


class Forward:
    """The net's output for a batch, with the layers' calls.

    Attributes:
        gain: What turns `loss` into the sum of the examples' own. A `Sweep` sets it.
    """

    @torch.enable_grad()
    def __init__(self, watch: Watch, item: Item, objective: Objective, meaning: Meaning) -> None:
        self.item, self.objective, self.meaning = item, objective, meaning
        self._settings, self.side_pass = watch.settings, watch.recorder.side_pass
        self.gain: Tensor | float = 1.0
        self._given_loss: Tensor | None = None
        self._lockstep, self._device = watch.lockstep, watch.index.device
        self._lockstep.wait(Wish.PART if item.is_part else Wish.WHOLE, item)
        self.side_pass.gather()
        try:
            with self._lockstep.forward(item):
                self.output = watch.net(*item.args, **item.kwargs)
            if objective.loss_fn is not None and objective.calls_loss_fn:
                first = next(tensors_in(self.output), None)
                target = moved(item.target, self._device if first is None else first.device)
                loss = objective.loss_fn(self.output, target)
                self._given_loss = checked_loss(loss, objective.name, per_example=True)
        finally:
            self.destinations = self.side_pass.take()
        self.calls = [destination.call for destination in self.destinations]
        self._reader = Reader.of(self.calls, self._settings)
        self.examples = self._count(self._given_loss)

    def _count(self, loss: Tensor | None) -> int:
        labels = next(tensors_in(self.item.labels), None)
        sizes = () if labels is None or labels.is_nested else tuple(labels.shape)
        examples, is_guess = count(self.calls, self._settings, sizes) if self.calls else (0, False)
        if loss is not None and loss.numel() != 1:
            if self._settings.examples is not None and len(loss) != examples:
                raise ValueError(
                    f"{self.objective.name} returned {len(loss)} losses for {examples} examples: "
                    "sum each example's own"
                )
            return len(loss)
        if is_guess:
            raise ValueError(
                "the layers' inputs differ in their first size, and nothing shows which is the "
                "number of examples: pass examples="
            )
        return examples

    @cached_property
    def loss(self) -> Tensor | None:
        """As `loss_fn` gave it, or one for each example. None if targets are drawn."""
        if self.objective.is_default_loss and self.examples:
            with torch.enable_grad():
                losses = self.prediction(needs_labels=True).losses()
                return (
                    losses.movedim(self.example_axis(losses), 0).reshape(self.examples, -1).sum(1)
                )
        return self._given_loss

    @property
    def is_sideways(self) -> bool:
        return not self._settings.batch_first or bool(
            self._reader.sideways and not self._reader.upright
        )

    @property
    def has_each_loss(self) -> bool:
        return self.loss is not None and self.loss.shape == (self.examples,)

    @property
    def likelihood(self) -> str:
        """The name of the one that reads the output."""
        if isinstance(self.objective.likelihood, str):
            return self.objective.likelihood
        given = self.item.by_name
        tokens = given.get("input_ids") if is_causal(self.output) else None
        labels = next(tensors_in([given["labels"], given.get("shift_labels"), tokens]), None)
        if labels is None or labels.is_floating_point() or not isinstance(self.item.target, dict):
            raise TypeError(
                f"{self.objective.name} must be callable, unless a likelihood is named or the "
                "batches are mappings whose `labels` are classes"
            )
        return "categorical"

    @torch.enable_grad()
    def values(self) -> Tensor:
        """The output's logits or means."""
        return values_of(self.likelihood, self.output, is_lone=self.examples == 1)

    @torch.enable_grad()
    def prediction(self, needs_labels: bool = False, meaning: Meaning | None = None) -> Prediction:
        given, values = self.item.by_name, self.values()
        tokens: Any = given.get("input_ids")
        mask = given.get("attention_mask")
        lacks_labels = given["labels"] is None and given.get("shift_labels") is None
        is_text = is_causal(self.output) and are_classes(tokens, values.shape[:2])
        if needs_labels and lacks_labels and is_text:
            given["shift_labels"] = shift(tokens, mask if getattr(mask, "ndim", 0) == 2 else None)
        return (meaning or self.meaning).read(self.likelihood, values, self.output, given)

    def head(self, output: Tensor) -> Destination | None:
        """The call of a linear layer that makes the output itself, if its weight has no other."""
        nodes = [node := output.grad_fn]
        if node is not None and node.name().startswith(("ViewBackward", "UnsafeViewBackward")):
            nodes.append(node.next_functions[0][0])
        for place in self.destinations:
            call, edge = place.call, place.edge
            makes_it = edge is not None and edge.node in nodes and place.sizes == output.shape
            if makes_it and call.layer.description.rows_are_input:
                return place if sum(c.block is call.block for c in self.calls) == 1 else None
        return None

    def whose(self, tensor: Tensor) -> Tensor | None:
        """The example of each entry of an output, ready to be broadcast. None if it is unknown."""
        axis = self._reader.axis(tensor.shape) if tensor.ndim else None
        if axis is None or tensor.is_nested or not self.examples:
            return None
        length, folds = tensor.shape[axis], not self.is_sideways
        if length != self.examples and (length % self.examples or not folds):
            return None
        whose = torch.arange(length, device=tensor.device) * self.examples // length
        return whose.view(-1, *[1] * (tensor.ndim - axis - 1))

    def seeds(self, generator: torch.Generator) -> Iterator[Seed]:
        """Starts for backward passes that give each example the gradient of its own loss."""
        likelihood, samples = self.objective.likelihood, self.objective.samples
        if not self.calls:
            return
        if self.loss is not None:
            yield self.loss, torch.ones_like(self.loss) * self.gain
        elif callable(likelihood):
            for _ in range(int(samples)):
                with torch.enable_grad():
                    loss = checked_loss(likelihood(self.output), "likelihood")
                yield loss, torch.full_like(loss, int(samples) ** -0.5)
        else:
            prediction = self.prediction()
            if samples == "exact if few":
                samples = (
                    "exact" if prediction.values.numel() <= _FEW_OUTPUTS * self.examples else 1
                )
            slopes: Iterable[Tensor]
            if isinstance(samples, int):
                slopes = prediction.sampled(generator, samples)
            elif samples == "signs":
                slopes = [prediction.signed(generator)]
            else:
                slopes = self.exact(prediction)
            if self.objective.deviations is not None:
                deviations = prediction.means().new_tensor(self.objective.deviations)
                slopes = (slope / deviations for slope in slopes)
            yield from ((prediction.values, slope) for slope in slopes)

    def exact(self, prediction: Prediction) -> Iterator[Tensor]:
        """`Prediction.exact`, wherever the examples are. A pass serves one output of each."""
        values, live = prediction.values, prediction.live
        axis = self.example_axis(values)

        def grouped(tensor: Tensor) -> Tensor:
            return tensor.movedim(axis, 0).unflatten(0, (self.examples, -1))

        upright = Prediction(
            prediction.likelihood, grouped(values), live if live is None else grouped(live)
        )
        return (slope.flatten(0, 1).movedim(0, axis) for slope in upright.exact())

    def example_axis(self, output: Tensor) -> int:
        if (whose := self.whose(output)) is None and self.examples > 1:
            raise ValueError(
                f"an output of shape {tuple(output.shape)} cannot be shared out among "
                f"{self.examples} examples: pass examples= or batch_first="
            )
        return 0 if whose is None else output.ndim - whose.ndim

    def find_row_examples(self) -> set[Block]:
        """Sets the calls' `row_examples`, and returns the blocks for which that is not possible."""
        calls = [call for call in self.calls if call.x is not None and call.x.numel()]
        if self.examples == 1:
            row_examples.give_to_one(calls)
            return set()
        tensors = [self.loss] if self.has_each_loss else tensors_in(self.output)
        starts = [
            (t, fixed_noise(t.numel()).view(t.shape).to(t), whose)
            for t in tensors
            if t is not None and t.requires_grad and (whose := self.whose(t)) is not None
        ]
        if not starts:
            return {call.block for call in calls if call.length != self.examples}
        wish = Wish.FROM_LOSS if self.has_each_loss else Wish.FROM_OUTPUTS
        return row_examples.find(calls, starts, self.examples, partial(self._backward, wish))

    def _backward(self, wish: Wish, seeds: Sequence[Seed], retain_graph: bool = True) -> list[Call]:
        self._lockstep.wait(wish, self.item)
        return self.side_pass.differentiate(self.destinations, seeds, retain_graph)

    def backward_in_vain(self, wish: Wish) -> None:
        """One that gathers FSDP2's weights as another rank's does."""
        if wish == Wish.FROM_LOSS:
            seeds = list(islice(self.seeds(torch.Generator(self._device)), 1))
        else:
            seeds = [(t, torch.ones_like(t)) for t in tensors_in(self.output) if t.requires_grad]
        self._backward(wish, seeds)

    def slope(self, loss: Tensor, values: Tensor) -> Tensor | None:
        """The gradient of a loss at the output's values."""
        # FSDP2 gathers weights on the way, so this pass has to go as far as all others.
        ends = [place.edge for place in self.destinations if self._lockstep.is_needed]
        self._lockstep.wait(Wish.FROM_LOSS, self.item)
        return self.side_pass.gradients(loss, [values, *ends], torch.ones_like(loss))[0]

    def own_rows(self) -> dict[Block, Rows]:
        """With the gradient of each example's own loss."""
        recordings = self.recordings(self.seeds(torch.default_generator))
        return {block: rows for recording in recordings for block, rows in recording.rows.items()}

    def recordings(self, seeds: Iterable[Seed]) -> Iterator[Recording]:
        """The calls, with the gradients from each seed in turn. The graph goes with the last."""
        seeds = iter(seeds)
        seed = next(seeds, None)
        while seed is not None:
            following = next(seeds, None)
            calls = self._backward(Wish.FROM_LOSS, [seed], following is not None)
            if (seed := following) is None:
                self.output = self.loss = self._given_loss = None
                self.destinations, self.calls = [], []
            passes = [Pass.of(calls, self.examples)] if calls else []
            yield Recording(passes, (block for entry in passes for block in entry.calls))
