"""Drawing targets from the model's own prediction, during training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ekfac.capture import misuse
from ekfac.capture.examples import tensors_in
from ekfac.capture.head import Head
from ekfac.capture.likelihood import Prediction, checked_loss, values_of
from ekfac.capture.meaning import Meaning
from ekfac.capture.misuse import Comparison
from ekfac.capture.side_pass import Seed
from ekfac.options import Likelihood, Settings


def new_seed(generator: torch.Generator | None = None) -> int:
    """A seed that follows the generator, or else torch.manual_seed."""
    device = "cpu" if generator is None else generator.device
    return int(torch.randint(2**31, (), generator=generator, device=device))


def seed_for(likelihood: Likelihood | None, generator: torch.Generator | None = None) -> int:
    """A new seed if targets will be drawn. Otherwise the global stream is left alone."""
    return new_seed(generator) if isinstance(likelihood, str) else 0


def generator_for(seed: int, device: torch.device, passes: int = 0) -> torch.Generator:
    """A stream for one rank. It is apart from the global one, so dropout stays as it was."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    device = torch.device("cpu") if device.type == "meta" else device
    return torch.Generator(device).manual_seed(hash((seed, rank, passes)) % 2**63)


class Sampler:
    """Makes the sampled loss of each forward pass. On the first step it looks for misuse."""

    def __init__(self, settings: Settings, seed: int | None = None) -> None:
        self._likelihood, self.meaning = settings.likelihood, Meaning.declared(settings)
        self._checking, self._of_output = True, list[str | None]()
        self._comparison: Comparison | None = None
        self.resume(seed_for(settings.likelihood) if seed is None else seed)

    def advance(self, steps: int = 1) -> None:
        """Each step has a stream of its own."""
        self.resume(self.seed + steps)

    def resume(self, seed: int) -> None:
        self.seed = seed
        self._stream: tuple[int, torch.Generator] | None = None

    @contextmanager
    def draw(
        self,
        arguments: Mapping[str, Any],
        output: Any,
        head_of: Callable[[Tensor], Head | None],
        device: torch.device,
        passes: int,
    ) -> Iterator[Seed]:
        """The start of the extra backward pass, which is to be run inside."""
        assert self._likelihood is not None
        if callable(self._likelihood):
            loss = checked_loss(self._likelihood(output), "likelihood")
            yield loss, torch.ones_like(loss)
            return
        if self._stream is None or self._stream[0] != passes:  # the calls of a pass share one
            self._stream = passes, generator_for(self.seed, device, passes)
        first = next(tensors_in(arguments), None)
        is_lone = first is not None and not first.is_nested and first.shape[:1] == (1,)
        values = values_of(self._likelihood, output, is_lone)
        head = head_of(values)
        prediction = self.meaning.read(self._likelihood, values, output, arguments, head, True)
        (slope,) = prediction.sampled(self._stream[1])
        yield prediction.values, slope
        if self._checking:
            self._of_output = self._of_output or [misuse.of_output(prediction, head)]
            # Without its graph, which would otherwise hold itself through the hook.
            bare = Prediction(self._likelihood, prediction.values.detach(), prediction.live)
            # The loss is of the net's own tensor, which may have the classes elsewhere.
            axis = self.meaning.class_axis if self._likelihood == "categorical" else None
            values.register_hook(partial(self._compare, bare, -1 if axis is None else axis))

    def _compare(self, prediction: Prediction, class_axis: int, gradient: Tensor) -> None:
        if self._checking and gradient.numel() and not torch.is_grad_enabled():
            new = Comparison.of(prediction, gradient.movedim(class_axis, -1))
            self._comparison = new if self._comparison is None else new.joined(self._comparison)

    def forget_evidence(self) -> None:
        self._of_output, self._comparison = [], None

    def fault(self, examples: float, gain: float) -> str | None:
        """What was wrong so far, as for `Comparison.fault`. If nothing, it stops looking."""
        found, comparison = next(iter(self._of_output), None), self._comparison
        if found is None and comparison is not None and not comparison.sums.is_meta:
            found = comparison.fault(examples, gain, self._likelihood == "gaussian")
        self._checking = self._checking and (found is not None or not self._of_output)
        self.forget_evidence()
        return found
