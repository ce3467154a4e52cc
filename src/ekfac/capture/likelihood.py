"""Losses on targets that are drawn from the model's own prediction."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ekfac.linalg.precision import working_dtype
from ekfac.options import Likelihood

_EXPECTED = {
    "categorical": "logits of shape (N, ..., classes), with two or more classes",
    "bernoulli": "logits of shape (N, ...)",
    "gaussian": "means of shape (N, ...)",
}


def new_seed() -> int:
    """A seed that follows torch.manual_seed."""
    return int(torch.randint(2**31, (), device="cpu"))


def seed_for(likelihood: Likelihood | None) -> int:
    """A new seed if targets will be drawn. Otherwise the global stream is left alone."""
    return new_seed() if isinstance(likelihood, str) else 0


def generator_for(seed: int, device: torch.device, passes: int = 0) -> torch.Generator:
    """A stream for one rank. It is apart from the global one, so dropout stays as it was."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return torch.Generator(device).manual_seed(hash((seed, rank, passes)) % 2**63)


class Sampler:
    """Makes the sampled loss of each forward pass of a training run."""

    def __init__(self, likelihood: Likelihood | None, seed: int | None = None) -> None:
        self._likelihood = likelihood
        self.seed = seed_for(likelihood) if seed is None else seed

    def advance(self) -> None:
        """Moves on to the next step's stream."""
        self.seed += 1

    def resume(self, seed: int) -> None:
        self.seed = seed

    def __call__(self, output: Any, device: torch.device, passes: int) -> Tensor:
        assert self._likelihood is not None
        return sampled_loss(self._likelihood, output, generator_for(self.seed, device, passes))


def sampled_loss(likelihood: Likelihood, output: Any, generator: torch.Generator) -> Tensor:
    """A loss with the gradient of the summed negative log-likelihood of sampled targets."""
    if callable(likelihood):
        return checked_loss(likelihood(output), "likelihood")
    prediction = prediction_of(likelihood, output)
    with torch.no_grad():
        mean = prediction.to(working_dtype(prediction.dtype))
        shape = (*mean.shape[:-1], 1) if likelihood == "categorical" else mean.shape
        # One uniform number for each target, so the draws do not depend on the batching.
        uniform = torch.rand(shape, generator=generator, dtype=mean.dtype, device=generator.device)
        uniform = uniform.to(mean.device)
        if likelihood == "categorical":
            residual = mean.softmax(-1)
            bounds = residual.cumsum(-1)
            target = torch.searchsorted(bounds, uniform * bounds[..., -1:], right=True)
            target.clamp_(max=mean.shape[-1] - 1)
            residual.scatter_add_(-1, target, -torch.ones_like(uniform))
        elif likelihood == "bernoulli":
            residual = mean.sigmoid()
            residual -= (uniform < residual).to(mean.dtype)
        else:
            # The normal distribution's quantile, since MPS has no ndtri.
            residual = (2 * uniform.clamp_(min=torch.finfo(mean.dtype).eps) - 1).erfinv_() * 2**0.5
    return (prediction * residual).sum()


def checked_loss(loss: Any, source: str) -> Tensor:
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.requires_grad):
        raise ValueError(
            f"{source} must return a loss of shape () that depends on trainable parameters, "
            f"but it returned {_describe(loss)}"
        )
    return loss


def prediction_of(likelihood: str, output: Any) -> Tensor:
    prediction = getattr(output, "logits", output)
    if not (
        isinstance(prediction, Tensor)
        and prediction.is_floating_point()
        and prediction.requires_grad
        and prediction.ndim > 0
        and (likelihood != "categorical" or (prediction.ndim > 1 and prediction.shape[-1] > 1))
    ):
        raise ValueError(
            f"likelihood={likelihood!r} expects differentiable {_EXPECTED[likelihood]}, as a "
            f"tensor or as `.logits`, but the net returned {_describe(prediction)}. "
            "For any other output, pass a callable as likelihood"
        )
    return prediction


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return f"a {type(value).__name__}"
