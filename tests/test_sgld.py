"""SGLD's drift and noise, and its samples from a known posterior."""

import copy
import math

import pytest
import torch
from support import (
    assert_same_state,
    close,
    convnet,
    data,
    every_numeric_method,
    gradients,
    mlp,
    run,
    seeded,
    through_a_file,
    train,
    weights,
)
from torch import nn

from benchmarks.programs.gaussian_posterior import Problem, effective_share, sample
from ekfac import EKFAC, KFAC
from ekfac.optim import SGLD, sgld


@every_numeric_method
def test_without_noise_it_is_preconditioned_descent(method):
    net = nn.Sequential(nn.LayerNorm(5), mlp())
    twin, batches = copy.deepcopy(net), data(16, 5)
    sampler = SGLD(net.parameters(), 1e-3, 10, preconditioner=method(net), temperature=0)
    preconditioner, optimizer = method(twin), torch.optim.SGD(twin.parameters(), 1e-3)
    optimizer.register_step_pre_hook(lambda *_: preconditioner.step())
    close(run(net, sampler, batches), run(twin, optimizer, batches))


@pytest.mark.parametrize("kind", [None, KFAC, EKFAC])
@pytest.mark.parametrize("sua", [False, True])
def test_the_noise_has_the_covariance_of_the_drift_matrix(kind, sua, monkeypatch):
    """Both are linear maps, so feeding them unit vectors gives their matrices exactly."""
    net = nn.Sequential(nn.Conv1d(2, 2, 3), nn.LayerNorm(2), nn.Linear(2, 2))
    preconditioner = kind and kind(net, 0.01, sua=sua)
    if kind:
        train(net, preconditioner, data(16, 2, 4))
    options = {"temperature": 0.5, "prior_precision": 3.0, "burn_in": 0}
    sampler = SGLD(net.parameters(), 0.1, 20, preconditioner=preconditioner, **options)
    size, white = len(weights(net)), []

    def draw(sizes, like, generator):
        return torch.tensor([white.pop(0) for _ in range(math.prod(sizes))]).view(sizes)

    def move(position, gradient, noise):
        nn.utils.vector_to_parameters(position.clone(), net.parameters())
        for parameter, part in zip(
            net.parameters(), gradient.split([p.numel() for p in net.parameters()]), strict=True
        ):
            parameter.grad = part.view_as(parameter)
        white[:] = noise.tolist()
        sampler.step()
        return weights(net) - position

    monkeypatch.setattr(sgld, "normal", draw)
    zero, silence = torch.zeros(size), torch.zeros(2 * size)
    inverse = torch.stack([move(zero, unit, silence) for unit in torch.eye(size)]) / -0.1
    root = torch.stack([move(zero, zero, unit) for unit in torch.eye(2 * size)])
    close(inverse, inverse.T)
    close(root.T @ root, 2 * 0.1 * 0.5 * inverse / 20)
    position = torch.randn(size)
    close(move(position, zero, silence), -0.1 * inverse @ position * 3 / 20)
    assert torch.allclose(inverse, torch.eye(size)) == (kind is None)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_samples_an_ill_conditioned_gaussian(kind):
    problem = Problem()
    assert torch.linalg.cond(problem.precision) >= 1000
    chain = problem.whiten(sample(problem, kind, 0.1, 5000))
    assert chain.mean(0).abs().max() < 0.2
    assert (chain.T.cov() - torch.eye(chain.shape[1])).abs().max() < 0.25
    # Plain SGLD is stable only below 2 / the largest eigenvalue, which caps the slowest direction.
    assert effective_share(chain) > 10 / torch.linalg.cond(problem.precision)


@pytest.mark.parametrize("kind", [None, KFAC, EKFAC])
@pytest.mark.parametrize("stop", [0, 1, 4])
def test_resumes_bit_for_bit(kind, stop, float32):
    def build(net, seed):
        preconditioner = kind and kind(net, sua=True, update_freq=2)
        generator = seeded(seed)
        return SGLD(
            net.parameters(),
            1e-3,
            100,
            preconditioner=preconditioner,
            burn_in=3,
            generator=generator,
        )

    net, batches = convnet(), data(8, 2, 4, 4, steps=7)
    sampler = build(net, 1)
    run(net, sampler, batches[:stop])
    twin = copy.deepcopy(net)
    resumed = build(twin, 2)
    resumed.load_state_dict(through_a_file(sampler.state_dict()))
    close(run(twin, resumed, batches[stop:]), run(net, sampler, batches[stop:]), 0)


class Chains:
    """300 chains of one linear regression on 8 examples, as the groups of a convolution."""

    def __init__(self):
        self.x = torch.linspace(-1.5, 1.5, 8).view(8, 1, 1)
        self.y, self.variance = self.x + 0.3 * torch.randn(8, 1, 1), 1 / (self.x.square().sum() + 1)
        self.net = nn.Conv1d(300, 300, 1, groups=300, bias=False)

    def sampler(self, kind=KFAC, **options):
        options |= {"preconditioner": kind(self.net), "prior_precision": 1.0}
        return SGLD(self.net.parameters(), 0.01, 8, **options)

    def draws(self, sampler, steps):
        found = []
        for _ in range(steps):
            sampler.zero_grad()
            ((self.net(self.x.expand(8, 300, 1)) - self.y).square().sum(1).mean() / 2).backward()
            sampler.step()
            found.append(weights(self.net))
        return torch.stack(found)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_the_default_samples_the_posterior(kind):
    chains = Chains()
    draws = chains.draws(sampler := chains.sampler(kind), 900)
    assert sampler.frozen
    assert draws[500:].var() / chains.variance == pytest.approx(1, abs=0.1)


def test_the_default_does_not_freeze_a_chain_that_is_on_its_way():
    net, x = nn.Linear(1, 1, bias=False), torch.ones(4, 1)
    net.weight.data.fill_(1)
    sampler = SGLD(net.parameters(), 1e-9, 100, preconditioner=KFAC(net, 1e-6))
    for step in range(800):
        sampler.zero_grad()
        net(x * 0.99 ** min(step, 200)).mean().backward()
        sampler.step()
        assert sampler.frozen == (step == 799)


@pytest.mark.parametrize("stop", [70, 100, 130, 210])
def test_the_automatic_burn_in_resumes(stop, float32):
    chains = Chains()
    chains.draws(sampler := chains.sampler(), stop)
    loaded = copy.deepcopy(chains)
    (resumed := loaded.sampler()).load_state_dict(through_a_file(sampler.state_dict()))
    copied, twin = copy.deepcopy((chains, sampler))
    expected = chains.draws(sampler, 220 - stop)
    assert sampler.frozen
    close(loaded.draws(resumed, 220 - stop), expected, 0)
    close(copied.draws(twin, 220 - stop), expected, 0)


def test_a_state_that_was_adapting_goes_on_adapting():
    """It is of version 1, with the keys that earlier releases wrote."""
    chains = Chains()
    chains.draws(sampler := chains.sampler(burn_in=None), 5)
    twin = copy.deepcopy(chains)
    state, resumed = sampler.state_dict(), twin.sampler()
    old, new = (each["param_groups"][0]["ekfac"] for each in (state, resumed.state_dict()))
    assert (old["version"], new["version"], old.keys()) == (1, 2, new.keys())
    resumed.load_state_dict(state)
    close(twin.draws(resumed, 220), chains.draws(sampler, 220), 0)
    assert not resumed.frozen


def test_burn_in_freezes_the_preconditioner():
    net = mlp()
    preconditioner = EKFAC(net, ra=True)
    sampler = SGLD(net.parameters(), 1e-3, 100, preconditioner=preconditioner, burn_in=2)
    run(net, sampler, data(8, 5, steps=2))
    frozen = preconditioner.state_dict()
    assert frozen["steps"] == 2
    run(net, sampler, data(8, 5))
    assert_same_state(preconditioner.state_dict(), frozen)


@pytest.mark.parametrize("kind", [None, KFAC])
def test_a_bad_batch_changes_nothing(kind):
    net = mlp()
    sampler = SGLD(net.parameters(), 1e-3, 100, preconditioner=kind and kind(net))
    position, state = run(net, sampler, data(8, 5)), sampler.state_dict()
    close(run(net, sampler, [torch.full((8, 5), math.nan)]), position, 0)
    assert gradients(net).isnan().all()
    assert_same_state(sampler.state_dict(), state)


@pytest.mark.parametrize(
    ("preconditioner", "options", "message"),
    [
        ({"constraint_norm": True}, {}, "noise no longer matches"),
        ({"max_fisher_norm": 1}, {}, "noise no longer matches"),
        ({"loss_reduction": "sum"}, {}, "mean loss"),
        ({}, {"burn_in": 0}, "no statistics"),
        ({}, {"burn_in": -1}, "burn_in"),
        ({}, {"num_data": 0}, "num_data"),
        ({}, {"lr": -1}, "lr"),
        ({}, {"temperature": math.nan}, "temperature"),
    ],
)
def test_bad_input(preconditioner, options, message):
    net = mlp()
    options = {"lr": 0.1, "num_data": 10, "preconditioner": KFAC(net, **preconditioner)} | options
    with pytest.raises(ValueError, match=message):
        SGLD(net.parameters(), **options)
