"""The sampled Fisher matrix during training, and the checks that `likelihood=` suits the net.

With `likelihood=`, each recorded forward pass is followed by a backward pass on targets that are
drawn from the model. On the first step, the output and the training loss's gradient are also tested
for three mistakes: probabilities in place of logits, classes on another axis, and a loss that
averages over an example's targets.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ekfac._torch import after_backward
from ekfac.capture.batch_size import tensors_in
from ekfac.capture.likelihood import Prediction, along, checked_loss, values_of
from ekfac.capture.meaning import CLASS_AXIS, Head, Meaning
from ekfac.capture.pass_log import Backward, PassLog
from ekfac.capture.side_pass import Seed
from ekfac.linalg.precision import read_together
from ekfac.messages import warn
from ekfac.options import Likelihood, Settings


def new_seed(generator: torch.Generator | None = None) -> int:
    """Returns a seed that is drawn from the generator, or else from torch's global one."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**31, (), generator=generator, device=device))


def seed_for(likelihood: Likelihood | None, generator: torch.Generator | None = None) -> int:
    """Returns a new seed if targets will be drawn. Otherwise it consumes no random number."""
    return new_seed(generator) if isinstance(likelihood, str) else 0


def generator_for(seed: int, device: torch.device, passes: int = 0) -> torch.Generator:
    """Returns a generator for this rank and pass. It is separate, so dropout is not affected."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    device = torch.device("cpu") if device.type == "meta" else device
    return torch.Generator(device).manual_seed(hash((seed, rank, passes)) % 2**63)


class Sampler:
    """Draws the targets for each forward pass, and checks the first step for mistakes."""

    def __init__(self, settings: Settings, seed: int | None = None) -> None:
        self._likelihood, self.meaning = settings.likelihood, Meaning.declared(settings)
        self._checking, self._output_faults = True, list[str | None]()
        self._comparison: Comparison | None = None
        self.resume(seed_for(settings.likelihood) if seed is None else seed)

    def advance(self) -> None:
        """Moves on to the next step's seed."""
        self.resume(self.seed + 1)

    def resume(self, seed: int) -> None:
        """Sets the seed."""
        self.seed = seed
        self._stream: tuple[int, torch.Generator] | None = None

    @contextmanager
    def draw(
        self,
        arguments: Mapping[str, Any],
        output: Any,
        head_of: Callable[[Tensor], Head | None],
        device: torch.device,
        log: PassLog,
    ) -> Iterator[Seed]:
        """Yields the start of the extra backward pass, which the caller runs inside the block."""
        assert self._likelihood is not None
        if callable(self._likelihood):
            loss = checked_loss(self._likelihood(output), "likelihood")
            yield loss, torch.ones_like(loss)
            return
        passes = len(log.passes)
        if self._stream is None or self._stream[0] != passes:  # Calls of one pass share a stream.
            self._stream = passes, generator_for(self.seed, device, passes)
        first = next(tensors_in(arguments), None)
        is_single = first is not None and not first.is_nested and first.shape[:1] == (1,)
        values = values_of(self._likelihood, output, is_single)
        head = head_of(values)
        prediction = self.meaning.read(self._likelihood, values, output, arguments, head, True)
        (grad,) = prediction.sampled(self._stream[1])
        yield prediction.values, grad
        if self._checking:
            self._output_faults = self._output_faults or [probabilities_fault(prediction, head)]
            # The hook gets a detached copy, or the graph would keep itself alive.
            bare = Prediction(self._likelihood, prediction.values.detach(), prediction.live)
            # The hook is on the net's own tensor, whose classes may not be last.
            axis = self.meaning.class_axis if self._likelihood == "categorical" else None
            values.register_hook(partial(self._receive, log, bare, -1 if axis is None else axis))

    def _receive(
        self, log: PassLog, prediction: Prediction, class_axis: int, gradient: Tensor
    ) -> None:
        """Keeps the gradient at the net's output until its backward pass has ended."""
        if self._checking and gradient.numel():
            after_backward(partial(self._compare, log.open(), prediction, class_axis, gradient))

    def _compare(
        self, backward: Backward, prediction: Prediction, class_axis: int, gradient: Tensor
    ) -> None:
        # A pass that leaves `.grad` alone, such as one for a saliency map, is of another loss.
        if backward.reached:
            new = Comparison.of(prediction, gradient.movedim(class_axis, -1))
            self._comparison = new if self._comparison is None else new.joined(self._comparison)

    def forget_evidence(self) -> None:
        """Drops what the checks have seen, since a batch that was not finite shows nothing."""
        self._output_faults, self._comparison = [], None

    def fault(self, examples: float, gain: float) -> str | None:
        """Returns an error message for this step, or None. After one clean step, checks end."""
        found, comparison = next(iter(self._output_faults), None), self._comparison
        if found is None and comparison is not None and not comparison.sums.is_meta:
            found = comparison.fault(examples, gain, self._likelihood == "gaussian")
        self._checking = self._checking and (found is not None or not self._output_faults)
        self.forget_evidence()
        return found


# Checks on the first step

_MIN_TARGETS = 4  # With fewer targets for each example, a mean is close enough to a sum.
_MIN_VALUES = 64  # Fewer logits may look like probabilities by chance.
_MIN_PROBABILITY = 1e-4  # A gradient is not divided by a smaller probability.


def probabilities_fault(prediction: Prediction, head: Head | None) -> str | None:
    """Returns an error message if the output looks like probabilities. It makes a host sync."""
    likelihood, values = prediction.likelihood, prediction.values
    if likelihood == "gaussian" or values.is_meta or not values.numel():
        return None
    rounding, wide = 16 * torch.finfo(values.dtype).eps, values.detach().float()
    low, high, off = read_together([*wide.aminmax(), (wide.sum(-1) - 1).abs().max()])
    if not 0 <= low <= high <= 1:
        return None
    looks_so = off < 1e-2 if likelihood == "categorical" else high - low > 0.5
    looks_so = looks_so and values.numel() >= _MIN_VALUES
    if likelihood == "categorical":
        looks_so = looks_so or off < max(rounding, 1e-5)
    elif head and head.feature is not None:
        grad = head.gradient(torch.ones_like(values))
        assert grad is not None
        # A sigmoid's derivative is p (1 - p), and that of the head's own output is 1.
        found, of_sigmoid = read_together([grad.float().sum(), (wide * (1 - wide)).sum()])
        is_near = partial(math.isclose, found, rel_tol=max(rounding, 1e-3))
        looks_so = is_near(of_sigmoid) or (looks_so and not is_near(values.numel()))
    if looks_so:
        return (
            f"likelihood={likelihood!r} expects logits, but the net's output looks like "
            "probabilities: move the last softmax or sigmoid out of the net, into the loss"
        )
    return None


class Comparison(NamedTuple):
    """What the training loss's gradient at the net's output shows about that loss.

    Attributes:
        sums: The number of targets, the gradient's squared norm, and the squared norms of its sums
            along the last and the second axis.
        weight: The weight that one target has in the loss.
    """

    sums: Tensor
    weight: Tensor

    @classmethod
    def of(cls, prediction: Prediction, gradient: Tensor) -> "Comparison":
        """Measures the gradient of one backward pass, on the device."""
        means, live = prediction.means(), prediction.live
        gradient = gradient.detach().to(means)
        targets = gradient.new_full((), math.prod(prediction.targets))
        targets = targets if live is None else targets * live.to(targets).mean()
        has_choice = prediction.likelihood == "categorical" and gradient.ndim > 2
        drifts = [gradient.sum(-1), gradient.sum(1)] if has_choice else [targets * 0] * 2
        squares = [tensor.square().sum() for tensor in (gradient, *drifts)]
        if prediction.likelihood == "gaussian":
            # A loss of w r² / 2 has the gradient w r, and the likelihood says that r is about 1.
            weight = (squares[0] / targets).sqrt()
        else:  # The gradient is w (p - y), and some y is 0 or 1.
            gap = means.where(gradient > 0, 1 - means)
            ratios = (gradient.abs() / gap).where(gap > _MIN_PROBABILITY, 0)
            weight = (ratios if live is None else ratios * along(live, ratios)).max()
        return cls(torch.stack([targets, *squares]), weight)

    def joined(self, other: "Comparison") -> "Comparison":
        """Combines the evidence of two backward passes."""
        return Comparison(self.sums + other.sums, self.weight.maximum(other.weight))

    def fault(self, examples: float, gain: float, is_gaussian: bool) -> str | None:
        """Returns an error message if the loss does not match the likelihood.

        Args:
            gain: The factor from the gradient to that of an example's own loss. It is 0 if the
                loss's scale does not matter.
        """
        targets, squares, last_drift, second_drift, weight = read_together(self)
        # A softmax's gradients sum to zero over the classes.
        if second_drift < 1e-4 * squares < 1e-2 * last_drift:
            return f"the loss finds the classes on another axis than likelihood=: {CLASS_AXIS}"
        each = targets / max(examples, 1)
        # In a sum over an example's targets each has a weight of 1, and in a mean 1 / each.
        if not (each >= _MIN_TARGETS and 0.25 / each < weight * gain < 2.5 * each**-0.8):
            return None
        message = (
            f"the loss is a mean over an example's {each:.0f} outputs or positions, but "
            "likelihood= gives the Fisher matrix of their sum, so the steps would be far too "
            f"short at any eps: sum the loss over them, or multiply it by {each:.0f}"
        )
        if not is_gaussian:
            return message
        # A summed loss with small residuals has the very same gradient, and must not be refused.
        warn(f"unless the residuals are as small as {weight * gain:.1g}, {message}")
        return None
