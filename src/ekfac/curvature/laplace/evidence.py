"""The evidence, or marginal likelihood, and the prior and noise that maximise it (MacKay 1992).

With τ a layer's prior precision, θ its weights, and λ the eigenvalues of its block of the whole
data set's Fisher matrix:

    log evidence = log likelihood − ½ Σ over layers [τ ‖θ‖² + Σ log(1 + λ / τ)]

For a Gaussian likelihood, λ is in proportion to 1 / noise².
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ekfac.linalg.precision import read_together

_MAX_LOGARITHM = 80.0  # Weights that are all zero would ask for an infinite precision.
_MAX_STEPS, _LONGEST_STEP, _SHORTEST_STEP = 100, 8.0, 1e-6

Derivatives = tuple[float, Tensor, Tensor]


@dataclass(frozen=True)
class Evidence:
    """All that the evidence depends on, apart from the prior and the noise.

    Attributes:
        eigenvalues: Each layer's λ, at a common noise of 1.
        squares: Each layer's ‖θ‖².
        losses: Each output's negative log-likelihood. A Gaussian's is half the squared error.
        targets: Each output's number of targets if the likelihood is Gaussian, and otherwise 0.
        ratios: Each output's noise, divided by the common one.
    """

    eigenvalues: Mapping[str, Tensor]
    squares: Mapping[str, float]
    losses: Tensor
    targets: Tensor
    ratios: Tensor

    def __call__(self, precisions: Mapping[str, float | Tensor], noise: float | Tensor) -> Tensor:
        """Returns the log evidence in float64 on the CPU, for a common noise or each output's."""
        noises = _float64(noise).reshape(-1)
        noises = noises * self.ratios if len(noises) == 1 else noises
        noise = (noises / self.ratios).log().mean().exp()
        constants = self.targets * (noises.log() + math.log(2 * math.pi) / 2)
        total = -(self.losses / noises**2 + constants).sum()
        for name, values in self.eigenvalues.items():
            precision = _float64(precisions[name])
            ratios = values * (1 / (precision * noise**2)).to(values.dtype).to(values.device)
            total = total - (precision * self.squares[name] + _float64(ratios.log1p().sum())) / 2
        return total

    def determined(self, precisions: Mapping[str, float | Tensor], noise: float) -> float:
        """Returns the effective number of parameters, Σ λ / (λ + τ), which the data determines."""
        pairs = ((v, float(precisions[name]) * noise**2) for name, v in self.eigenvalues.items())
        return sum(read_together([(values / (values + ridge)).sum() for values, ridge in pairs]))

    def maximise(
        self, precisions: Mapping[str, float], noise: float, per_layer: bool, tunes_noise: bool
    ) -> tuple[dict[str, float], float]:
        """Returns the precisions and the noise with the highest evidence, starting from these.

        It runs Newton's method on the logarithms of τ and noise², in which the evidence is concave.
        """
        start = torch.stack(list(map(_float64, precisions.values()))).log()
        point = torch.cat(
            [
                start if per_layer else start.mean().expand(len(start)),
                2 * _float64(noise).log()[None],
            ]
        )
        # Each column is a direction in which the point may move.
        moves = torch.eye(len(point), dtype=torch.float64, device="cpu")
        priors = moves[:, :-1] if per_layer else moves[:, :-1].sum(1, keepdim=True)
        moves = torch.cat([priors, moves[:, -1:]], 1) if tunes_noise else priors
        values = [_float64(each) for each in self.eigenvalues.values()]
        point = _newton_ascent(partial(self._derivatives, values), point, moves)
        layers = dict(zip(precisions, point[:-1].exp().tolist(), strict=True))
        return layers, math.exp(point[-1] / 2) if tunes_noise else noise

    def _derivatives(self, eigenvalues: list[Tensor], point: Tensor) -> Derivatives:
        """Returns the log evidence up to a constant, its gradient, and its negated Hessian."""
        sums = []
        for values, ridge in zip(eigenvalues, (point[:-1] + point[-1]).tolist(), strict=True):
            ratios = values * math.exp(-ridge)
            fractions = ratios / (1 + ratios)
            sums += [
                ratios.log1p_().sum(),
                fractions.sum(),
                fractions.sub_(fractions.square()).sum(),
            ]
        logarithms, counts, curvatures = torch.stack(sums).view(-1, 3).T / 2
        prior = point[:-1].exp() * point.new_tensor(list(self.squares.values())) / 2
        error, targets = (
            (self.losses / self.ratios**2).sum() / point[-1].exp(),
            self.targets.sum() / 2,
        )
        value = -(error + targets * point[-1] + (prior + logarithms).sum())
        grad = torch.cat([counts - prior, (counts.sum() + error - targets)[None]])
        hessian = torch.diag(torch.cat([curvatures + prior, (curvatures.sum() + error)[None]]))
        hessian[-1, :-1] = hessian[:-1, -1] = curvatures
        return float(value), grad, hessian


def _newton_ascent(
    derivatives: Callable[[Tensor], Derivatives], point: Tensor, moves: Tensor
) -> Tensor:
    """Maximises a concave function along the columns of `moves`, with a backtracking search."""
    value, grad, hessian = derivatives(point)
    for _ in range(_MAX_STEPS):
        gradient = moves.T @ grad
        # This limits the step where the function is flat.
        damping = torch.diag(gradient.abs() / _LONGEST_STEP + 1e-30)
        step = moves @ torch.linalg.solve(moves.T @ hessian @ moves + damping, gradient)
        while True:
            trial = (point + step).clamp(-_MAX_LOGARITHM, _MAX_LOGARITHM)
            if not (trial - point).abs().max() > _SHORTEST_STEP:
                return point
            if (found := derivatives(trial))[0] > value:
                break
            step /= 4
        point, (value, grad, hessian) = trial, found
    return point


def _float64(number: float | Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.cpu().double()
    return torch.tensor(number, dtype=torch.float64, device="cpu")
