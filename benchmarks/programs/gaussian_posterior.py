"""SGLD's effective sample size per step on an ill-conditioned Gaussian posterior.

The model is Bayesian linear regression with unit noise, so the posterior is known exactly.
Each sampler runs at several rates on the full-batch gradient. A rate counts only if the
variance of its samples is within 25% of the true one in every direction.
"""

import torch
from torch import nn

from benchmarks.tools import timing
from ekfac import EKFAC, KFAC
from ekfac.optim import SGLD

EXAMPLES, FEATURES, PRIOR_PRECISION = 400, 4, 1.0
BURN_IN = 100


class Problem:
    def __init__(self):
        generator = torch.Generator().manual_seed(0)

        def normal(*sizes):
            return torch.randn(sizes, generator=generator, dtype=torch.float64)

        mixing = torch.linalg.qr(normal(FEATURES, FEATURES)).Q
        self.x = normal(EXAMPLES, FEATURES) * torch.logspace(0.7, -0.9, FEATURES) @ mixing
        self.y = self.x @ normal(FEATURES, 1) + normal(EXAMPLES, 1)
        self.precision = self.x.T @ self.x + PRIOR_PRECISION * torch.eye(FEATURES)
        self.mean = torch.linalg.solve(self.precision, self.x.T @ self.y).T

    def whiten(self, chain):
        """The chain along the posterior's axes, where it should be standard normal."""
        values, vectors = torch.linalg.eigh(self.precision)
        return (chain - self.mean) @ vectors * values.sqrt()


def sample(problem, kind, lr, steps):
    net = nn.Linear(FEATURES, 1, bias=False, dtype=torch.float64)
    net.weight.data.copy_(problem.mean)
    sampler = SGLD(
        net.parameters(),
        lr,
        EXAMPLES,
        preconditioner=kind and kind(net, 1e-4, likelihood="gaussian"),
        prior_precision=PRIOR_PRECISION,
        burn_in=BURN_IN,
    )
    chain = []
    for _ in range(BURN_IN + steps):
        sampler.zero_grad()
        (0.5 * (net(problem.x) - problem.y).square().mean()).backward()
        sampler.step()
        chain.append(net.weight.detach().clone())
    return torch.cat(chain[BURN_IN:])


def effective_share(chain):
    """Effective samples per step along the worst axis. On a Gaussian each axis is AR(1)."""
    correlation = (chain[1:] * chain[:-1]).sum(0) / chain.square().sum(0)
    return float(((1 - correlation) / (1 + correlation)).min())


def main():
    arguments = timing.parser(__doc__).parse_args()
    timing.prepare(arguments.threads)
    torch.manual_seed(0)
    problem, rows = Problem(), []
    largest = float(torch.linalg.eigvalsh(problem.precision)[-1]) / EXAMPLES
    for kind, steps, unit in [(None, 30_000, 1 / largest), (KFAC, 8_000, 1), (EKFAC, 8_000, 1)]:
        # The last is close to plain SGLD's limit of stability, where it mixes fastest.
        for share in (0.1, 0.3, 1.9):
            chain = problem.whiten(sample(problem, kind, share * unit, steps))
            errors = chain.mean(0).abs().max(), (chain.var(0) - 1).abs().max()
            name = kind.__name__ if kind else "none"
            figures = (share * unit, *errors, effective_share(chain))
            rows.append([name, *(f"{x:.3g}" for x in figures), "yes" if errors[1] < 0.25 else "no"])
    print(f"Condition number {torch.linalg.cond(problem.precision):.0f}\n")
    header = [
        "Preconditioner",
        "Rate",
        "Mean error (σ)",
        "Variance error",
        "ESS per step",
        "Counts",
    ]
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
