"""The model's own Fisher, against the exact one."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import EPS, backward, close, data, gradients, loss_of, mlp, train
from torch import nn
from torch.utils.checkpoint import checkpoint

from ekfac import EKFAC, KFAC

# The Hessian of the negative log-likelihood with respect to one prediction.
HESSIANS = {
    "categorical": lambda z: z.softmax(0).diag() - z.softmax(0).outer(z.softmax(0)),
    "bernoulli": lambda z: (z.sigmoid() * (1 - z.sigmoid())).diag(),
    "gaussian": lambda z: torch.eye(len(z)),
}


@pytest.mark.parametrize("likelihood", HESSIANS)
def test_matches_the_exact_fisher(likelihood):
    net, points = mlp(lambda: nn.ELU(inplace=True)), 3 * torch.randn(4, 5)
    exact = {0: 0, 4: 0}
    for x in points:
        hessian = HESSIANS[likelihood](net(x).detach())
        jacobian = torch.func.jacrev(lambda h: net[1:](h.clone()))(net[0](x)).detach()
        exact = {0: exact[0] + jacobian.T @ hessian @ jacobian / 4, 4: exact[4] + hessian / 4}
    preconditioner = KFAC(net, likelihood=likelihood)
    train(net, preconditioner, [points.repeat(25_000, 1)])
    for index, expected in exact.items():
        assert (
            preconditioner.state_storage[net[index]].ggt - expected
        ).norm() < 0.02 * expected.norm()


def test_a_callable_that_is_the_summed_loss_gives_the_empirical_fisher():
    net, batches = mlp(), data(16, 3, 5)
    twin = copy.deepcopy(net)
    preconditioner = EKFAC(net, EPS, likelihood=lambda output: len(output) * loss_of(output))

    def run(net, x):
        net(2 * x)  # sampled, but no training backward follows
        for part in x.split([6, 10]):
            (loss_of(net(part)) * len(part) / 16).backward()

    close(train(net, preconditioner, batches, run), train(twin, EKFAC(twin, EPS), batches))


def test_leaves_the_gradient_and_the_random_stream_alone():
    net = nn.Sequential(mlp(), nn.Dropout())
    twin, x = copy.deepcopy(net), torch.randn(8, 5)
    with KFAC(net, likelihood="categorical"):
        for model in (net, twin):
            torch.manual_seed(1)
            backward(model, x)
            backward(model, x)
    close(gradients(net), gradients(twin), 0)


class Wrapped(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.net, self.run = mlp(), run

    def forward(self, x):
        return self.run(self.net, x)


def test_logits_attribute_and_checkpointing():
    def run(net, x):
        return SimpleNamespace(logits=checkpoint(net, x, use_reentrant=False))

    results = []
    for forward in (run, lambda net, x: SimpleNamespace(logits=net(x))):
        torch.manual_seed(0)
        net = Wrapped(forward)
        preconditioner = KFAC(net, likelihood="categorical")
        results.append(
            train(net, preconditioner, data(8, 5), lambda n, x: loss_of(n(x).logits).backward())
        )
    close(*results)


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: checkpoint(net[2:], net[:2](x), use_reentrant=True),
        lambda net, x: net[2:](checkpoint(net[:2], x.requires_grad_(), use_reentrant=True)),
    ],
)
def test_reentrant_checkpointing_names_the_cure(run):
    net = Wrapped(run)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        train(net, KFAC(net, likelihood="gaussian"), data(8, 5))


@pytest.mark.parametrize(
    ("likelihood", "run", "message"),
    [
        ("categorical", lambda net, x: net(x)[:, :1], r"\(N, \.\.\., classes\).*\(8, 1\)"),
        ("categorical", lambda net, x: net(x).sum(), r"\(N, \.\.\., classes\)"),
        ("categorical", lambda net, x: net(x).sum(1), r"\(N, \.\.\., classes\).*\(8,\)"),
        ("bernoulli", lambda net, x: (net(x), x), r"\(N, \.\.\.\).*tuple"),
        ("gaussian", lambda net, x: net(x).sum(), r"\(N, \.\.\.\).*shape \(\)"),
        (lambda output: output, lambda net, x: net(x), r"shape \(\).*\(8, 3\)"),
    ],
)
def test_an_unsuitable_output_is_told_the_shape(likelihood, run, message):
    net = Wrapped(run)
    with KFAC(net, likelihood=likelihood), pytest.raises(ValueError, match=message):
        net(torch.randn(8, 5))
