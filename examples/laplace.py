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

optimizer = ekfac.optim.AutoKFAC(net)
for _ in range(STEPS):
    optimizer.zero_grad()
    prior = PRIOR_PRECISION * sum(p.square().sum() for p in net.parameters())
    ((((net(x) - y) / NOISE).square().sum() + prior) / (2 * len(x))).backward()
    optimizer.step()
optimizer.eval()

laplace = ekfac.Laplace(net, [(x, y)], "gaussian").tune()
grid = torch.linspace(-5, 5, 101)
mean, variance = laplace.moments(grid[:, None])
mean, spread = mean.flatten(), variance.flatten().sqrt()
print(f"tuning puts the noise at {laplace.noise:.3f}, and it is {NOISE}")
print(f"deviation {spread[30]:.3f} among the data, {spread[0]:.3f} far from it")

plt.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.3, label="± 2 deviations")
plt.plot(grid, mean, label="mean")
plt.plot(x, y, "k.", label="data")
plt.legend()
plt.savefig(arguments.out, dpi=80)
