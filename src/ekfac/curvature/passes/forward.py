"""One batch's forward pass, and the backward passes that are taken through it."""

import copy
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.linalg import vector_norm
from torch.overrides import TorchFunctionMode

from ekfac._torch import reshape_base
from ekfac.capture.batch_size import ExampleAxes, count_examples, tensors_in
from ekfac.capture.likelihood import Prediction, checked_loss, values_of
from ekfac.capture.meaning import Head, Meaning, are_classes, is_causal
from ekfac.capture.side_pass import Destination, Seed
from ekfac.curvature.data.batches import LoaderBatch, moved
from ekfac.curvature.passes.by_example import assign_rows_to_one, trace_rows
from ekfac.curvature.passes.watch import NextPass, Watch
from ekfac.layers.block import Block
from ekfac.linalg.noise import fixed_noise
from ekfac.linalg.precision import working_dtype
from ekfac.options import Likelihood
from ekfac.statistics.batch import Recording
from ekfac.statistics.calls import Call, Pass
from ekfac.statistics.rows import Rows, examples_first

_OF_LABELS = (F.cross_entropy, F.nll_loss)
_JOINS = {Tensor.mean: "mean", torch.mean: "mean", Tensor.sum: "sum", torch.sum: "sum"}
_ELEMENTWISE = (F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)


class TorchLoss(TorchFunctionMode):
    """Notices the last call of one of torch's own losses, whose reduction is documented.

    As a function mode, it sees that call through a module, a function or a lambda alike.
    """

    def __init__(self) -> None:
        super().__init__()
        self._call: tuple[Any, ...] = (None,)

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in _OF_LABELS or function in _ELEMENTWISE or function in _JOINS:
            self._call = result, function, args, kwargs
        return result

    def describe(self, loss: Tensor | None, examples: int) -> tuple[Tensor | int, str | None]:
        """Returns the divisor of `loss` if it is a mean, and its reduction if it is plain.

        A *plain* loss is torch's mean or sum over a tensor with the examples on its first axis. It
        reduces every batch in the same way, so it needs to be checked only once.
        """
        if loss is None or self._call[0] is not loss:
            return examples, None
        _, function, args, options = self._call
        kind = _JOINS.get(function) or options["reduction"]
        plain = kind if args and args[0].shape[:1] == (examples,) and kind != "none" else None
        if function in _JOINS or kind != "mean":
            return examples, plain
        target, weight = args[1], options.get("weight")
        if function in _ELEMENTWISE or target.is_floating_point():
            return examples, plain if weight is None else None
        if target.numel() != examples:
            return examples, None
        # With one label for each example, the mean is over the weights of those that count.
        counts = target != options["ignore_index"]
        weights = counts if weight is None else weight[target.long() * counts] * counts
        return weights.sum(dtype=working_dtype(loss.dtype)), plain


Loss = Callable[[Any, Any], Tensor]
Gradients = tuple[Tensor | None, ...]

# Up to this many outputs for each example, "exact if few" means "exact".
_FEW_OUTPUTS = 64


@dataclass(frozen=True)
class Objective:
    """What a sweep differentiates.

    Attributes:
        samples: How the likelihood gives output gradients: a number of drawn targets, `"signs"`,
            `"exact"` or `"exact if few"`. With 0 a loss is used instead: `loss_fn`, or else the
            likelihood of the batch's labels.
        name: The name of the user's argument for `loss_fn`, for error messages.
        deviations: A Gaussian's noise along the output's last axis. None means 1.
    """

    loss_fn: Loss | None
    likelihood: Likelihood | None
    samples: int | str = 0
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
        """Whether the loss is the likelihood of the batch's labels."""
        return self.loss_fn is None and not self.samples


class Forward:
    """Runs the net on a batch, and keeps its output and its layers' calls for backward passes.

    Args:
        examples: Their number, for a part of a batch. By default they are counted.

    Attributes:
        divisor: What a scalar loss was divided by, if it is a mean.
        plain_reduction: "mean" or "sum" if `TorchLoss` knows the reduction, and otherwise None.
        gain: The factor from `loss` to the sum of the examples' own losses. A `Sweep` sets it.
    """

    @torch.enable_grad()
    def __init__(
        self,
        watch: Watch,
        item: LoaderBatch,
        objective: Objective,
        meaning: Meaning,
        examples: int | None = None,
    ) -> None:
        self.item, self.objective, self.meaning = item, objective, meaning
        self.side_pass, self._is_detached = watch.recorder.side_pass, False
        self.gain: Tensor | float = 1.0
        self._lockstep, self._device = watch.lockstep, watch.index.device
        self._lockstep.wait(NextPass.PART if item.is_part else NextPass.WHOLE, item)
        self.side_pass.gather()
        try:
            with self._lockstep.forward(item):
                self.output = watch.net(*item.args, **item.kwargs)
            torch_loss = self._call_loss_fn()
        finally:
            self.destinations = self.side_pass.take()
        self.calls = [destination.call for destination in self.destinations]
        self._axes = ExampleAxes.of(self.calls, meaning)
        self._take_loss(torch_loss, examples or self._count(self._given_loss))

    def with_output(self, item: LoaderBatch, output: Any, examples: int) -> "Forward":
        """Returns the pass that another output would have given. The net is not run."""
        other = copy.copy(self)
        vars(other).pop("loss", None)
        vars(other).update(item=item, output=output, destinations=[], _is_detached=True)
        other.meaning = replace(self.meaning)  # Only real batches may settle it.
        other._take_loss(other._call_loss_fn(), examples)  # noqa: SLF001
        return other

    def _call_loss_fn(self) -> TorchLoss:
        loss_fn, torch_loss = self.objective.loss_fn, TorchLoss()
        self._given_loss: Tensor | None = None
        if loss_fn is not None and self.objective.calls_loss_fn:
            first = next(tensors_in(self.output), None)
            target = moved(self.item.target, self._device if first is None else first.device)
            with torch_loss:
                self._given_loss = loss_fn(self.output, target)
            if not self._is_detached:
                checked_loss(self._given_loss, self.objective.name, per_example=True)
        return torch_loss

    def _take_loss(self, torch_loss: TorchLoss, examples: int) -> None:
        self.examples = examples
        self.divisor, self.plain_reduction = torch_loss.describe(self._given_loss, examples)

    def _count(self, loss: Tensor | None) -> int:
        """Returns the number of examples, or raises if nothing shows it."""
        examples, is_guess = 0, False
        if self.calls:
            counted = partial(count_examples, self.calls, self.meaning)
            labels, first = self.item.labels, next(tensors_in(self.item.labels), None)
            # A list with an entry for each example holds tensors of any size, such as its boxes.
            is_list = isinstance(labels, list | tuple) and len(labels) == counted().examples
            sizes = () if first is None or first.is_nested or is_list else tuple(first.shape)
            examples, is_guess = counted(sizes, pools=loss is not None)
        # Layers that only ever see one example may be in a loop over examples, or over positions.
        if self.meaning.examples is None and all(call.axis is None for call in self.calls):
            repeats = max(Counter(call.block for call in self.calls).values(), default=0)
            if repeats > 1 and any(t.shape[:1] == (repeats,) for t in tensors_in(self.output)):
                is_guess = True
        if loss is not None and loss.numel() != 1:
            if self.meaning.examples is not None and len(loss) != examples:
                raise ValueError(
                    f"{self.objective.name} returned {len(loss)} losses for {examples} examples: "
                    "sum each example's own"
                )
            return len(loss)
        if is_guess:
            raise ValueError(
                "the layers' inputs differ in their first size or have no axis of examples, and "
                "nothing shows the number of examples: pass examples=, or a loss_fn that returns "
                "one loss for each example"
            )
        return examples

    @cached_property
    def loss(self) -> Tensor | None:
        """The result of `loss_fn`, or each example's default loss. None if targets are drawn."""
        if self.objective.is_default_loss and self.examples:
            with torch.enable_grad():
                losses = self.prediction(needs_labels=True).losses()
                return (
                    losses.movedim(self.example_axis(losses), 0).reshape(self.examples, -1).sum(1)
                )
        return self._given_loss

    @property
    def examples_on_dim1(self) -> bool:
        """Whether the batch is sequence-first."""
        return not self.meaning.batch_first or bool(
            self._axes.sizes_on_dim1 and not self._axes.sizes_on_dim0
        )

    @property
    def is_folded(self) -> bool:
        """Whether an example has several rows of the output."""
        return any(tensor.shape[axis] != self.examples for tensor, axis in self.ends()[:1])

    @property
    def has_each_loss(self) -> bool:
        """Whether the loss has one entry for each example."""
        return self.loss is not None and self.loss.shape == (self.examples,)

    @property
    def likelihood(self) -> str:
        """The name of the likelihood that the output is read with."""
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
        """Returns the output's logits or means."""
        return values_of(self.likelihood, self.output, is_single=self.examples == 1)

    @torch.enable_grad()
    def prediction(self, needs_labels: bool = False, meaning: Meaning | None = None) -> Prediction:
        """Returns the output lined up with its mask and labels.

        Args:
            needs_labels: Whether a causal language model without labels is to predict its own
                input.
            meaning: Another reading to try, in place of the sweep's.
        """
        given, values = self.item.by_name, self.values()
        tokens: Any = given.get("input_ids")
        mask = given.get("attention_mask")
        lacks_labels = given["labels"] is None and given.get("shift_labels") is None
        is_text = is_causal(self.output) and are_classes(tokens, values.shape[:2])
        if needs_labels and lacks_labels and is_text:
            given["shift_labels"] = self.meaning.shift(
                tokens, mask if getattr(mask, "ndim", 0) == 2 else None
            )
        how = self.likelihood, values, self.output, given, self.last_layer(values)
        return (meaning or self.meaning).read(*how).with_valid_labels()

    def last_layer(self, values: Tensor) -> Head | None:
        """Returns the last recorded call, as it is seen from the output's values."""
        if not self.destinations:
            return None
        last = self.destinations[-1]
        return Head(last, values, lambda seed: self.gradients(values, [last.edge], seed)[0])

    def head(self, output: Tensor) -> Destination | None:
        """Returns the call of a linear layer that makes `output` itself and runs once, or None."""
        node = getattr(reshape_base(output), "grad_fn", None)
        for place in self.destinations:
            call, edge = place.call, place.edge
            makes_it = (
                edge is not None and edge.node is node and place.sizes.numel() == output.numel()
            )
            if makes_it and call.layer.description.rows_are_input:
                return place if sum(c.block is call.block for c in self.calls) == 1 else None
        return None

    def axis_of(self, tensor: Tensor) -> int | None:
        """Returns the axis that may hold the examples, each with the same number of entries."""
        if not (tensor.ndim and self.examples) or tensor.is_nested:
            return None
        axis = self._axes.axis(tensor.shape)
        length = tensor.shape[axis]
        is_multiple = length and not length % self.examples and not self.examples_on_dim1
        return axis if length == self.examples or is_multiple else None

    def ends(self) -> list[tuple[Tensor, int]]:
        """Returns the differentiable outputs that have an axis of examples, each with that axis."""
        found = ((t, self.axis_of(t)) for t in tensors_in(self.output) if t.requires_grad)
        return [(tensor, axis) for tensor, axis in found if axis is not None]

    def example_index(self, tensor: Tensor) -> Tensor | None:
        """Returns the example of each entry of an output, in a shape that broadcasts, or None."""
        if (axis := self.axis_of(tensor)) is None:
            return None
        length = tensor.shape[axis]
        example_index = torch.arange(length, device=tensor.device) * self.examples // length
        return example_index.view(-1, *[1] * (tensor.ndim - axis - 1))

    def output_gradients(self) -> list[Tensor]:
        """Returns the loss's gradient at each output that it reads, as (example, entry).

        If the net returns nothing but its loss, the last layer's output serves.
        """
        ends, found = self.ends(), list[Tensor]()
        if ends:
            grads = self.gradients(self.loss, [tensor for tensor, _ in ends])
            pairs = zip(grads, ends, strict=True)
            found = [grad.movedim(axis, 0) for grad, (_, axis) in pairs if grad is not None]
        for call, edge, arrange, _ in [] if found else self.destinations[-1:]:
            grad = self.gradients(self.loss, [edge])[0]
            if grad is not None and not call.length % self.examples:
                found = [examples_first(call, arrange(grad))]
        return [grad.reshape(self.examples, -1) for grad in found]

    def gradient_norms(self) -> list[float]:
        """Returns the norm of each example's `output_gradients`."""
        rows = self.output_gradients()
        norms = [vector_norm(row, dim=1, dtype=working_dtype(row.dtype)) for row in rows]
        return reduce(lambda a, b: a.hypot(b.to(a)), norms).tolist() if norms else []

    def seeds(self, generator: torch.Generator) -> Iterator[Seed]:
        """Yields the start of each backward pass that the objective needs."""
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
                are_few = prediction.values.numel() <= _FEW_OUTPUTS * self.examples
                samples = "exact" if are_few else "signs"
            grads: Iterable[Tensor]
            if isinstance(samples, int):
                grads = prediction.sampled(generator, samples)
            elif samples == "signs":
                grads = [prediction.signed(generator)]
            else:
                grads = self.exact(prediction)
            if self.objective.deviations is not None:
                deviations = prediction.means().new_tensor(self.objective.deviations)
                grads = (grad / deviations for grad in grads)
            yield from ((prediction.values, grad) for grad in grads)

    def exact(self, prediction: Prediction) -> Iterator[Tensor]:
        """Yields `Prediction.exact` for any layout.

        Each pass serves one output of every example.
        """
        values, live = prediction.values, prediction.live
        axis = self.example_axis(values)

        def grouped(tensor: Tensor) -> Tensor:
            return tensor.movedim(axis, 0).unflatten(0, (self.examples, -1))

        by_example = Prediction(
            prediction.likelihood, grouped(values), live if live is None else grouped(live)
        )
        return (grad.flatten(0, 1).movedim(0, axis) for grad in by_example.exact())

    def example_axis(self, output: Tensor) -> int:
        """Returns the example axis of an output, or raises if it has none."""
        if (axis := self.axis_of(output)) is None and self.examples > 1:
            raise ValueError(
                f"an output of shape {tuple(output.shape)} cannot be divided among "
                f"{self.examples} examples: pass examples= or batch_first="
            )
        return axis or 0

    def find_row_examples(self) -> set[Block]:
        """Sets the calls' `row_examples`, and returns the blocks for which that is not possible."""
        calls = [call for call in self.calls if call.x is not None and call.x.numel()]
        if self.examples == 1:
            assign_rows_to_one(calls)
            return set()
        tensors = [self.loss] if self.has_each_loss else tensors_in(self.output)
        starts = [
            (t, fixed_noise(t.numel()).view(t.shape).to(t), example_index)
            for t in tensors
            if t is not None
            and t.requires_grad
            and (example_index := self.example_index(t)) is not None
        ]
        if not starts:
            return {call.block for call in calls if call.length != self.examples}
        wanted = NextPass.FROM_LOSS if self.has_each_loss else NextPass.FROM_OUTPUTS
        return trace_rows(calls, starts, self.examples, partial(self._backward, wanted))

    def _backward(
        self, wanted: NextPass, seeds: Sequence[Seed], retain_graph: bool = True
    ) -> list[Call]:
        self._lockstep.wait(wanted, self.item)
        return self.side_pass.differentiate(self.destinations, seeds, retain_graph)

    def dummy_backward(self, wanted: NextPass) -> None:
        """Runs a backward pass only so that FSDP2 gathers weights along with another rank."""
        if wanted == NextPass.FROM_LOSS:
            seeds = list(islice(self.seeds(torch.Generator(self._device)), 1))
        else:
            seeds = [(t, torch.ones_like(t)) for t in tensors_in(self.output) if t.requires_grad]
        self._backward(wanted, seeds)

    def gradients(self, start: Any, ends: list[Any], seed: Tensor | None = None) -> Gradients:
        """Returns the gradient of `start` at some tensors or edges, and keeps the graph."""
        seed = torch.ones_like(start) if seed is None else seed
        if self._is_detached:
            return torch.autograd.grad(start, ends, seed, retain_graph=True, allow_unused=True)
        # FSDP2 gathers weights on the way, so this pass has to go as deep as the other ranks'.
        others = [place.edge for place in self.destinations if self._lockstep.is_needed]
        is_loss = start is self._given_loss or not start.ndim
        self._lockstep.wait(NextPass.FROM_LOSS if is_loss else NextPass.FROM_OUTPUTS, self.item)
        return self.side_pass.gradients(start, [*ends, *others], seed)[: len(ends)]

    def own_rows(self) -> dict[Block, Rows]:
        """Runs the backward pass of each example's own loss, and returns each block's rows."""
        recordings = self.recordings(self.seeds(torch.default_generator))
        return {block: rows for recording in recordings for block, rows in recording.rows.items()}

    def recordings(self, seeds: Iterable[Seed]) -> Iterator[Recording]:
        """Runs a backward pass from each seed, and yields its calls. The last frees the graph."""
        seeds = iter(seeds)
        seed = next(seeds, None)
        while seed is not None:
            following = next(seeds, None)
            calls = self._backward(NextPass.FROM_LOSS, [seed], following is not None)
            if (seed := following) is None:
                self.output = self.loss = self._given_loss = None
                self.destinations, self.calls = [], []
            passes = [Pass.of(calls, self.examples)] if calls else []
            yield Recording(passes, (block for entry in passes for block in entry.calls))
