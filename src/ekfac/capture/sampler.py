"""Drawing targets from the model's own prediction, during training."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ekfac.capture import checks
from ekfac.capture.likelihood import Prediction, checked_loss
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
        self._likelihood, self._class_axis = settings.likelihood, settings.class_axis
        self._checking, self._of_output, self._sums = True, list[str | None](), list[Tensor]()
        self.resume(seed_for(settings.likelihood) if seed is None else seed)

    def advance(self, steps: int = 1) -> None:
        """Each step has a stream of its own."""
        self.resume(self.seed + steps)

    def resume(self, seed: int) -> None:
        self.seed = seed
        self._stream: tuple[int, torch.Generator] | None = None

    @contextmanager
    def draw(
        self, arguments: Mapping[str, Any], output: Any, device: torch.device, passes: int
    ) -> Iterator[Seed]:
        """The start of the extra backward pass, which is to be run inside."""
        assert self._likelihood is not None
        if callable(self._likelihood):
            loss = checked_loss(self._likelihood(output), "likelihood")
            yield loss, torch.ones_like(loss)
            return
        if self._stream is None or self._stream[0] != passes:  # the calls of a pass share one
            self._stream = passes, generator_for(self.seed, device, passes)
        prediction = Prediction.of(self._likelihood, output, arguments, self._class_axis)
        (slope,) = prediction.sampled(self._stream[1])
        yield prediction.values, slope
        if self._checking and not self._of_output:
            self._of_output = [checks.of_output(prediction, self._class_axis is not None)]
        if self._checking:
            # Without its graph, which would otherwise hold itself through the hook.
            bare = Prediction(self._likelihood, prediction.values.detach(), prediction.live)
            prediction.values.register_hook(partial(self._compare, bare, slope.square().sum()))

    def _compare(self, prediction: Prediction, drawn: Tensor, gradient: Tensor) -> None:
        self._sums = [sum(self._sums, checks.compare(prediction, drawn, gradient))]

    def warning(self, examples: float, gain: float) -> str | None:
        """What seemed wrong so far, as for `checks.of_loss`. After this it stops looking."""
        found, sums = next(iter(self._of_output), None), self._sums
        self._checking, self._of_output, self._sums = self._checking and not self._of_output, [], []
        if found or not sums:
            return found
        return checks.of_loss(sums[0], examples, gain)
