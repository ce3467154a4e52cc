"""Ordinary programs end about as well with AutoKFAC as with AdamW, with only the class changed."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import close, data, mlp, run, weights
from torch import nn
from torch.optim import AdamW

from benchmarks.workloads.other_models import perceptron
from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.usefixtures("float32")


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def on_a_linear_rule(make, steps=200):
    """Returns the held-out loss of a classifier. `make` gives the optimiser of a net."""
    net, rule = perceptron([12, 24, 5], nn.ReLU), torch.randn(12, 5)
    optimizer = make(net)
    for x in [*torch.randn(steps, 48, 12), torch.randn(2000, 12)]:
        descend(optimizer, loss := F.cross_entropy(net(x), (x @ rule).argmax(1)))
    return loss.item()


def with_a_fast_scalar(kind):
    scalar = {"params": [nn.Parameter(torch.zeros(()))], "lr": 0.1}
    return on_a_linear_rule(lambda net: kind([{"params": net.parameters()}, scalar]))


def with_a_fast_head(kind):
    def make(net):
        return kind([{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": 0.03}])

    return on_a_linear_rule(make)


def with_strong_decay(kind):
    return on_a_linear_rule(lambda net: kind(net.parameters(), 0.02, weight_decay=0.5))


def for_five_steps(kind):
    return on_a_linear_rule(lambda net: kind(net.parameters(), 0.02), steps=5)


def at_the_rate_of_sgd(kind):
    """AdamW cannot take such a rate, so it runs at its default."""
    return on_a_linear_rule(lambda net: kind(net.parameters(), 1e-3 if kind is AdamW else 1.0))


def with_large_targets_at_a_high_rate(kind):
    """The weights must grow far, against a decay that the high rate makes strong."""
    net, rule = perceptron([8, 32, 32, 1], nn.ReLU), 100 * torch.randn(8, 1)
    optimizer = kind(net.parameters(), 0.25)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)
    for x in [*torch.randn(300, 64, 8), torch.randn(2000, 8)]:
        descend(optimizer, loss := F.mse_loss(net(x), (x @ rule).abs() + 300))
        schedule.step()
    return loss.item()


def memorising(kind):
    net, x, y = perceptron([24, 64, 64, 1], nn.GELU), torch.randn(384, 24), torch.rand(384, 1)
    optimizer = kind(net.parameters(), 0.01, weight_decay=0)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 400)
    for rows in torch.randint(384, (400, 96)):
        descend(optimizer, F.mse_loss(net(x[rows]), y[rows]))
        schedule.step()
    return F.mse_loss(net(x), y).item()


@pytest.mark.parametrize(
    "program",
    [
        with_a_fast_scalar,
        with_a_fast_head,
        with_strong_decay,
        for_five_steps,
        at_the_rate_of_sgd,
        with_large_targets_at_a_high_rate,
        memorising,
    ],
)
def test_it_ends_about_as_well_as_adamw(program):
    ours, theirs = (torch.manual_seed(0) and program(kind) for kind in (AutoKFAC, AdamW))
    assert ours < 1.3 * theirs


def test_steps_per_epoch_holds_back_overfitting():
    def held_out_loss(**options):
        torch.manual_seed(0)
        net, x = perceptron([32, 128, 8], nn.ReLU), torch.randn(2256, 32)
        optimizer, y = AutoKFAC(net, **options), x[:, :8] + torch.randn(2256, 8)
        for rows in torch.randint(256, (300, 32)):
            descend(optimizer, F.mse_loss(net(x[rows]), y[rows]))
        assert (optimizer.stats()["pull"] > 0) == bool(options)
        optimizer.eval()
        return F.mse_loss(net(x[256:]), y[256:])

    assert held_out_loss(steps_per_epoch=8) < 0.8 * held_out_loss()


@pytest.mark.parametrize("given", [lambda net: net, nn.Module.parameters])
def test_a_copy_of_a_module_that_holds_its_optimiser_trains_as_the_original(given):
    net, batches = mlp().append(nn.BatchNorm1d(3)), data(16, 5, steps=20)
    net.optimizer = AutoKFAC(given(net))
    run(net, net.optimizer, batches[:10])
    twin = copy.deepcopy(net)
    for each in (net, twin):
        run(each, each.optimizer, batches[10:])
        if each.optimizer.keeps_average:
            each.optimizer.eval()
    close(twin.state_dict(), net.state_dict(), 0)


def test_modules_around_the_net_are_none_of_its_business():
    net, batches = mlp(), data(16, 5, steps=8)
    around, optimizer = nn.Sequential(net), AutoKFAC(net.parameters())
    run(net, optimizer, batches[:4])
    around.append(nn.Linear(3, 3))
    resumed = AutoKFAC((twin := copy.deepcopy(net)).parameters())
    resumed.load_state_dict(optimizer.state_dict())
    close(run(twin, resumed, batches[4:]), run(net, optimizer, batches[4:]), 0)


@pytest.mark.parametrize(
    "make", [lambda net: AutoKFAC(net.parameters()), partial(AutoKFAC, average=False)]
)
def test_without_an_average_eval_changes_nothing_and_warns_once(make):
    optimizer = make(net := mlp())
    before = run(net, optimizer, data(16, 5, steps=12))
    with pytest.warns(UserWarning, match=r"AutoKFAC\(net\)"):
        optimizer.eval()
    optimizer.train()
    optimizer.eval()
    close(weights(net), before, 0)
    assert not any("average" in entry for entry in optimizer.state.values())
    torch.optim.lr_scheduler.ExponentialLR(scheduled := make(net), 0.9)
    scheduled.eval()
