"""The Laplace approximation, against Bayesian linear regression, where it is exact."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_state, close, mlp, seeded, through_a_file
from torch import nn
from torch.distributions import MultivariateNormal

from ekfac import Laplace


@pytest.fixture
def regression():
    """A linear layer at its posterior's mean, for a noise of 0.5 and a prior precision of 3."""
    net, x = nn.Linear(4, 2), torch.randn(30, 4) * torch.logspace(-1, 1, 4)
    y, features = x[:, :2] + 0.3 * torch.randn(30, 2), F.pad(x, (0, 1), value=1)
    covariance = (features.T @ features / 0.25 + 3 * torch.eye(5)).inverse()
    mean = (covariance @ features.T @ y / 0.25).T
    net.load_state_dict({"weight": mean[:, :4], "bias": mean[:, 4]})
    loader = list(zip(x.split(8), y.split(8), strict=True))
    laplace = Laplace(net, loader, "gaussian", noise=0.5, prior_precision=3, progress=False)
    return laplace, net, features, y, covariance


def test_the_variance_and_the_evidence_are_exact(regression):
    laplace, net, features, y, covariance = regression
    variance = (features @ covariance * features).sum(1, keepdim=True).expand(-1, 2)
    close(laplace.moments(features[:, :4]), (net(features[:, :4]), variance))
    close(laplace.predict(features[:, :4])[1], variance + 0.25)
    marginal = MultivariateNormal(torch.zeros(30), features @ features.T / 3 + 0.25 * torch.eye(30))
    close(laplace.log_evidence(), marginal.log_prob(y.T).sum().cpu())


def test_samples_have_the_posteriors_moments(regression):
    laplace, net, *_, covariance = regression
    drawn = laplace.sample(3000, seeded(0))
    rows = torch.cat([drawn["weight"], drawn["bias"][..., None]], -1)[:, 0]
    white = (rows - torch.cat([net.weight[0], net.bias[:1]])) @ torch.linalg.cholesky(
        covariance.inverse()
    )
    close(white.T @ white / 3000, torch.eye(5), 0.08)
    assert laplace.sample()["weight"].shape == (2, 4)


@pytest.mark.parametrize("per_layer", [False, True])
@pytest.mark.parametrize("likelihood", ["gaussian", "categorical", "bernoulli"])
def test_tuning_ends_where_the_evidence_is_flat(likelihood, per_layer):
    net, x = mlp(), torch.randn(40, 5)
    y = {"categorical": x[:, :3].argmax(1), "bernoulli": x[:, :3] > 0}.get(likelihood, x[:, :3])
    laplace = Laplace(net, [(x, y)], likelihood, prior_precision=100, progress=False)
    before = laplace.log_evidence()
    assert laplace.tune(per_layer=per_layer, calibrate=False).log_evidence() > before
    prior, noise = laplace.prior_precision, torch.as_tensor(laplace.noise)
    point = torch.tensor([1, *(prior.values() if per_layer else [prior])], requires_grad=True)
    prior = dict(zip(prior, point[1:], strict=True)) if per_layer else point[1]
    laplace.log_evidence(prior, point[0] * noise if likelihood == "gaussian" else None).backward()
    close(point.grad * point.detach(), torch.zeros(len(point)), 1e-3)


@pytest.mark.parametrize("only", [None, "4"])
def test_class_probabilities_and_saving(only):
    net, x, y = mlp().append(nn.LayerNorm(3)), torch.randn(40, 5), torch.randint(3, (40,))
    laplace = Laplace(net, [(x, y)], "categorical", only=only, progress=False)
    laplace.tune(per_layer=True, calibrate=False)
    assert ("5.weight" in laplace.skipped, "0.weight" in laplace.skipped) == (True, bool(only))
    mean, variance = laplace.moments(x)
    close(laplace.predict(x), (mean / (1 + math.pi * variance / 8).sqrt()).softmax(1))
    loaded = Laplace.from_state_dict(net, through_a_file(laplace.state_dict()))
    for other in (loaded, pickle.loads(pickle.dumps(laplace))):
        assert_same_state(
            (other.predict(x), other.log_evidence()), (laplace.predict(x), laplace.log_evidence())
        )
    with pytest.raises(ValueError, match="another model"):
        Laplace.from_state_dict(nn.Linear(5, 3), laplace.state_dict())


def test_a_last_layer_of_many_classes_needs_no_pass_for_each(monkeypatch):
    net, x = mlp().append(nn.Linear(3, 300)), torch.randn(20, 5)
    laplace = Laplace(
        net, [(x, torch.randint(300, (20,)))], "categorical", only="5", progress=False
    )
    passes, grad = [], torch.autograd.grad
    monkeypatch.setattr(torch.autograd, "grad", lambda *a, **k: passes.append(1) or grad(*a, **k))
    assert laplace.moments(x)[1].shape == (20, 300)
    assert len(passes) < 5


@pytest.mark.parametrize(
    ("likelihood", "targets", "options", "message"),
    [
        ("poisson", (8,), {}, "likelihood must be"),
        ("gaussian", (8,), {}, r"targets of shape \(8, 3\)"),
        ("gaussian", (8, 3), {"noise": 0}, "noise"),
        ("bernoulli", (8, 3), {"noise": 2}, "leave it out"),
        ("gaussian", (8, 3), {"prior_precision": {"0": 1}}, "no value for"),
    ],
)
def test_bad_input(likelihood, targets, options, message):
    with pytest.raises(ValueError, match=message):
        Laplace(
            mlp(), [(torch.randn(8, 5), torch.rand(targets))], likelihood, progress=False, **options
        )
