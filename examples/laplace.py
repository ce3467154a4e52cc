"""Error bars on a regression, from a Laplace approximation. Needs matplotlib."""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import nn

import ekfac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="laplace.png")
arguments = parser.parse_args()
NOISE, PRIOR_PRECISION, STEPS = 0.1, 1.0, 400

torch.manual_seed(0)
x = torch.cat([torch.rand(60, 1) * 2 - 3, torch.rand(60, 1) * 2 + 1])
y = (1.5 * x).sin() + NOISE * torch.randn_like(x)
net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 1))

optimizer = ekfac.optim.AutoKFAC(net, 0.09)
schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
for _ in range(STEPS):
    optimizer.zero_grad()
    prior = PRIOR_PRECISION * sum(p.square().sum() for p in net.parameters())
    ((((net(x) - y) / NOISE).square().sum() + prior) / (2 * len(x))).backward()
    optimizer.step()
    schedule.step()

# F is for one example and unit noise, so the posterior precision is scale * F + prior.
# Sweeping the data 20 times averages over the sampled targets.
curvature = ekfac.fit(net, [(x, y)] * 20, None, likelihood="gaussian")
scale = len(x) / NOISE**2


def deviation(point):
    """The standard deviation of the linearised net's output."""
    slope = dict(
        zip(curvature.shapes, torch.autograd.grad(net(point), net.parameters()), strict=True)
    )
    solved = curvature.solve(slope, PRIOR_PRECISION / scale)
    return (sum((slope[name] * solved[name]).sum() for name in slope) / scale).sqrt()


grid = torch.linspace(-5, 5, 101)
mean = net(grid[:, None]).detach().flatten()
spread = torch.stack([deviation(point) for point in grid[:, None]])
print(f"deviation {spread[30]:.3f} among the data, {spread[0]:.3f} far from it")

plt.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.3, label="± 2 deviations")
plt.plot(grid, mean, label="mean")
plt.plot(x, y, "k.", label="data")
plt.legend()
plt.savefig(arguments.out, dpi=80)
