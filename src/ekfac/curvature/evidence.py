"""The evidence of a Laplace approximation, and the prior and noise that maximise it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

_MOST_LOGARITHM = 40.0  # weights that are all zero would ask for an infinite precision


@dataclass(frozen=True)
class Evidence:
    """All that the evidence depends on, apart from the prior and the noise.

    Attributes:
        eigenvalues: By layer, of the whole data set's Fisher matrix at unit noise.
        squares: By layer, the sum of the squared weights.
        loss: The summed negative log-likelihood. A Gaussian's is half the squared error.
        targets: How many numbers that is over, if the likelihood is Gaussian, and otherwise 0.
    """

    eigenvalues: Mapping[str, Tensor]
    squares: Mapping[str, float]
    loss: float
    targets: float

    def __call__(self, precisions: Mapping[str, float | Tensor], noise: float | Tensor) -> Tensor:
        """Its logarithm, as a float64 on the CPU."""
        noise = _wide(noise)
        total = -self.loss / noise**2 - self.targets * (noise.log() + math.log(2 * math.pi) / 2)
        for name, values in self.eigenvalues.items():
            precision = _wide(precisions[name])
            ratios = values * (1 / (precision * noise**2)).to(values.dtype).to(values.device)
            total = total - (precision * self.squares[name] + _wide(ratios.log1p().sum())) / 2
        return total

    def maximise(
        self, precisions: Mapping[str, float], noise: float, per_layer: bool, tunes_noise: bool
    ) -> tuple[dict[str, float], float]:
        """L-BFGS on the logarithms, in which the evidence is concave."""
        logarithms = torch.stack(list(map(_wide, precisions.values()))).log()
        logarithms = logarithms if per_layer else logarithms.mean()[None]
        point = torch.cat([logarithms, _wide(noise).log()[None]]).requires_grad_()
        wide = replace(self, eigenvalues={n: _wide(v) for n, v in self.eigenvalues.items()})

        def unpacked() -> tuple[dict[str, Tensor], Tensor]:
            values = point.clamp(-_MOST_LOGARITHM, _MOST_LOGARITHM).exp()
            layers = dict(zip(precisions, values[:-1].expand(len(precisions)), strict=True))
            return layers, values[-1] if tunes_noise else _wide(noise)

        @torch.enable_grad()
        def closure() -> Tensor:
            loss = -wide(*unpacked())
            (point.grad,) = torch.autograd.grad(loss, point)
            return loss.detach()

        torch.optim.LBFGS([point], max_iter=200, line_search_fn="strong_wolfe").step(closure)
        layers, best = unpacked()
        return {name: value.item() for name, value in layers.items()}, best.item()


def _wide(number: float | Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.cpu().double()
    return torch.tensor(number, dtype=torch.float64, device="cpu")
