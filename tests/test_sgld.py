"""SGLD's drift and noise, and its samples from a known posterior."""

import copy
import math

import pytest
import torch
from gaussian_posterior import Problem, effective_share, sample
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
