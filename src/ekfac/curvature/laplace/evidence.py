"""The evidence of a Laplace approximation, and the prior and noise that maximise it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ekfac.linalg.precision import read_together

_MOST_LOGARITHM = 80.0  # weights that are all zero would ask for an infinite precision
_MOST_STEPS, _LONGEST_STEP, _SHORTEST_STEP = 100, 8.0, 1e-6

Derivatives = tuple[float, Tensor, Tensor]


@dataclass(frozen=True)
class Evidence:
    """All that the evidence depends on, apart from the prior and the noise.

    Attributes:
        eigenvalues: By layer, of the whole data set's Fisher matrix at a common noise of 1.
        squares: By layer, the sum of the squared weights.
        losses: The negative log-likelihood, by output. A Gaussian's is half the squared error.
        targets: How many numbers each is over, if the likelihood is Gaussian, and otherwise 0.
        ratios: Of each output's noise to the common one.
    """

    eigenvalues: Mapping[str, Tensor]
    squares: Mapping[str, float]
    losses: Tensor
    targets: Tensor
    ratios: Tensor

    def __call__(self, precisions: Mapping[str, float | Tensor], noise: float | Tensor) -> Tensor:
        """Its logarithm, as a float64 on the CPU. `noise` is the common one, or each output's."""
        noises = _wide(noise).reshape(-1)
        noises = noises * self.ratios if len(noises) == 1 else noises
        noise = (noises / self.ratios).log().mean().exp()
        constants = self.targets * (noises.log() + math.log(2 * math.pi) / 2)
        total = -(self.losses / noises**2 + constants).sum()
        for name, values in self.eigenvalues.items():
            precision = _wide(precisions[name])
            ratios = values * (1 / (precision * noise**2)).to(values.dtype).to(values.device)
            total = total - (precision * self.squares[name] + _wide(ratios.log1p().sum())) / 2
        return total

    def determined(self, precisions: Mapping[str, float | Tensor], noise: float) -> float:
        """How many of the weights' directions the data has settled, and not the prior."""
        pairs = ((v, float(precisions[name]) * noise**2) for name, v in self.eigenvalues.items())
        return sum(read_together([(values / (values + ridge)).sum() for values, ridge in pairs]))

    def maximise(
        self, precisions: Mapping[str, float], noise: float, per_layer: bool, tunes_noise: bool
    ) -> tuple[dict[str, float], float]:
        """Newton's method on the logarithms of τ and noise², in which the evidence is concave."""
        start = torch.stack(list(map(_wide, precisions.values()))).log()
        point = torch.cat(
            [start if per_layer else start.mean().expand(len(start)), 2 * _wide(noise).log()[None]]
        )
        # Each column is a way in which the point may move.
        moves = torch.eye(len(point), dtype=torch.float64, device="cpu")
        priors = moves[:, :-1] if per_layer else moves[:, :-1].sum(1, keepdim=True)
        moves = torch.cat([priors, moves[:, -1:]], 1) if tunes_noise else priors
        values = [_wide(each) for each in self.eigenvalues.values()]
        point = _climb(partial(self._derivatives, values), point, moves)
        layers = dict(zip(precisions, point[:-1].exp().tolist(), strict=True))
        return layers, math.exp(point[-1] / 2) if tunes_noise else noise

    def _derivatives(self, eigenvalues: list[Tensor], point: Tensor) -> Derivatives:
        """The evidence up to a constant, its gradient, and its negated Hessian."""
        sums = []
        for values, ridge in zip(eigenvalues, (point[:-1] + point[-1]).tolist(), strict=True):
            ratios = values * math.exp(-ridge)
            shares = ratios / (1 + ratios)
            sums += [ratios.log1p_().sum(), shares.sum(), shares.sub_(shares.square()).sum()]
        logarithms, counts, bends = torch.stack(sums).view(-1, 3).T / 2
        prior = point[:-1].exp() * point.new_tensor(list(self.squares.values())) / 2
        error, targets = (
            (self.losses / self.ratios**2).sum() / point[-1].exp(),
            self.targets.sum() / 2,
        )
        value = -(error + targets * point[-1] + (prior + logarithms).sum())
        slope = torch.cat([counts - prior, (counts.sum() + error - targets)[None]])
        bend = torch.diag(torch.cat([bends + prior, (bends.sum() + error)[None]]))
        bend[-1, :-1] = bend[:-1, -1] = bends
        return float(value), slope, bend


def _climb(derivatives: Callable[[Tensor], Derivatives], point: Tensor, moves: Tensor) -> Tensor:
    height, slope, bend = derivatives(point)
    for _ in range(_MOST_STEPS):
        gradient = moves.T @ slope
        damping = torch.diag(gradient.abs() / _LONGEST_STEP + 1e-30)  # for where it is flat
        step = moves @ torch.linalg.solve(moves.T @ bend @ moves + damping, gradient)
        while True:
            trial = (point + step).clamp(-_MOST_LOGARITHM, _MOST_LOGARITHM)
            if not (trial - point).abs().max() > _SHORTEST_STEP:
                return point
            if (found := derivatives(trial))[0] > height:
                break
            step /= 4
        point, (height, slope, bend) = trial, found
    return point


def _wide(number: float | Tensor) -> Tensor:
    if isinstance(number, Tensor):
        return number.cpu().double()
    return torch.tensor(number, dtype=torch.float64, device="cpu")
