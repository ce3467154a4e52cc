"""Finds the lowest point of a function in few trials, with a net and its error bars.

Each round trains a net on the trials so far, and tries the point whose lower confidence bound is
lowest. That point is found by gradient descent through `Laplace.moments`. Needs matplotlib.
"""

import argparse

import matplotlib.pyplot as plt
import torch
from torch import nn

import ekfac

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--out", default="bayesian_optimisation.png")
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
NOISE, ROUNDS, LIMIT = 0.02, 10, 3.0
BOLDNESS = 4  # in deviations. A net is smoother than this function, and with 2 it settles too soon


def cost(x):
    return (3 * x).sin() * (-((x - 1) ** 2) / 6).exp() + 0.05 * x**2 - 0.2 * x


def trial(x):
    return cost(x) + NOISE * torch.randn_like(x)


def posterior(x, y):
    net = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    for _ in range(400):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x), y).backward()
        optimizer.step()
    # A handful of trials cannot show their noise, so it is given.
    return ekfac.Laplace(net, [(x, y)], "gaussian", noise=NOISE, progress=False).tune(noise=False)


def lower_bound(laplace, x):
    mean, variance = laplace.moments(x)
    return mean - BOLDNESS * variance.sqrt()


def most_promising(laplace):
    starts = torch.linspace(-LIMIT, LIMIT, 12)[:, None].requires_grad_()
    optimizer = torch.optim.Adam([starts], 0.03)
    for _ in range(15):
        optimizer.zero_grad()
        lower_bound(laplace, starts).sum().backward()
        optimizer.step()
        starts.detach().clamp_(-LIMIT, LIMIT)
    return starts.detach()[lower_bound(laplace, starts.detach()).argmin(0)]


torch.manual_seed(arguments.seed)
y = trial(x := torch.tensor([[-2.5], [-1.0], [0.5], [2.8]]))
grid = torch.linspace(-LIMIT, LIMIT, 301)[:, None]
figure, panels = plt.subplots(1, 3, figsize=(10.5, 3), sharey=True)
shown = dict(zip((0, 3, ROUNDS - 1), panels, strict=True))
for number in range(ROUNDS):
    chosen = most_promising(laplace := posterior(x, y))
    if panel := shown.get(number):
        mean, variance = (moment.flatten() for moment in laplace.moments(grid))
        band = mean - 2 * variance.sqrt(), mean + 2 * variance.sqrt()
        panel.fill_between(grid.flatten(), *band, alpha=0.3, label="± 2 deviations")
        panel.plot(grid, mean, label="net")
        panel.plot(grid, cost(grid), "k:", label="function")
        panel.plot(x, y, "ko", label="trials")
        panel.axvline(chosen.item(), color="tab:red", label="next trial")
        panel.set(title=f"after {len(x)} trials", ylim=(-2.5, 2.5))
    x, y = torch.cat([x, chosen]), torch.cat([y, trial(chosen)])
print(f"the best of {len(x)} trials is {cost(x).min() - cost(grid).min():.3f} above the minimum")
panels[-1].legend(ncols=2, fontsize="x-small", loc="upper center")
figure.savefig(arguments.out, dpi=80, bbox_inches="tight")
