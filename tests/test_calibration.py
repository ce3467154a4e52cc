"""What `tune()` makes of a posterior's predictions, against the plain net's on unseen data."""

import copy
import math
from functools import cache

import pytest
import torch
import torch.nn.functional as F
from scoring import Laplace, batched
from support import assert_same_state, close, mlp, through_a_file
from torch import nn

import ekfac
from ekfac.curvature.laplace.fitting import Totals
from ekfac.curvature.laplace.tuning import safe_floor

UNITS = (100.0, 1.0, 0.01)
LOSSES = {"categorical": F.cross_entropy, "bernoulli": F.binary_cross_entropy_with_logits}


def drawn(likelihood, count):
    x = torch.randn(count, 5)
    signal = torch.stack([x[:, 0] * x[:, 1], x[:, 2].sin() * 2, x[:, 3] - x[:, 4]], 1)
    if likelihood == "gaussian":
        return x, signal + 0.4 * torch.randn_like(signal)
    if likelihood == "bernoulli":
        return x, (2 * signal).sigmoid().bernoulli()
    return x, torch.distributions.Categorical(logits=2 * signal).sample()


@cache
def problem(likelihood, overfits):
    """A trained net, and its data: to train on, to hold out and to test on."""
    torch.manual_seed(0)
    train, *others = (drawn(likelihood, n) for n in (80 if overfits else 1500, 500, 2000))
    net = nn.Sequential(nn.Linear(5, 48), nn.Tanh(), nn.Linear(48, 3))
    optimizer = torch.optim.Adam(net.parameters(), 0.02)
    for _ in range(900 if overfits else 80):
        optimizer.zero_grad()
        LOSSES.get(likelihood, F.mse_loss)(net(train[0]), train[1]).backward()
        optimizer.step()
    net.zero_grad()
    return net, train, *others


def loss_of(predicted, y):
    if isinstance(predicted, tuple):
        return F.gaussian_nll_loss(predicted[0], y, predicted[1].expand_as(y), eps=1e-30).item()
    loss = F.binary_cross_entropy if y.is_floating_point() else lambda p, y: F.nll_loss(p.log(), y)
    return loss(predicted, y).item()


@torch.no_grad()
def plain_loss(net, likelihood, test, scaled_on, is_scaled=True):
    (x, y), seen = test, net(scaled_on[0])
    if likelihood == "gaussian":
        return loss_of((net(x), (seen - scaled_on[1]).square().mean(0)), y)
    choices, loss = torch.logspace(-1, 2, 200) if is_scaled else [1], LOSSES[likelihood]
    return loss(net(x) / min(choices, key=lambda t: loss(seen / t, scaled_on[1])), y).item()


@pytest.mark.parametrize("overfits", [False, True])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_it_is_no_worse_than_the_plain_net_or_than_temperature_scaling(likelihood, overfits):
    net, train, held_out, (x, y) = problem(likelihood, overfits)
    laplace = Laplace(net, batched(100, *train), likelihood).tune()
    predicted, plain = laplace.predict(x), plain_loss(net, likelihood, (x, y), train, False)
    assert loss_of(predicted, y) < plain + (-0.1 if overfits else 0.01)
    if likelihood == "gaussian":
        assert ((y - predicted[0]).square() < 1.96**2 * predicted[1]).double().mean() > 0.88
        close(predicted[1], laplace.moments(x)[1] + laplace.noise**2)
    elif likelihood == "bernoulli":
        assert torch.equal(predicted > 0.5, net(x) > 0)
    else:
        assert torch.equal(predicted.argmax(1), net(x).argmax(1))
    predicted = laplace.tune(iter(batched(100, *held_out))).predict(x)
    assert loss_of(predicted, y) < plain_loss(net, likelihood, (x, y), held_out) + 0.02


def test_it_is_less_sure_far_from_the_data():
    net, train, _, (x, _) = problem("categorical", True)
    laplace = Laplace(net, [train], "categorical").tune()

    def temperatures(x):
        logits = laplace.predict(x).log()
        return (net(x).std(1) / logits.std(1)).median()

    assert temperatures(10 * x) > 1.2 * temperatures(train[0])


@pytest.mark.parametrize("classes", [2, 10, 300])
@pytest.mark.parametrize("margin", [0.1, 3.0, 8.0, 15.0])
@pytest.mark.parametrize("scatter", [0.0, 1.0, 4.0])
def test_the_floor_raises_no_training_loss_by_more_than_its_budget(classes, margin, scatter):
    y = torch.randint(classes, (400,))
    logits = margin * F.one_hot(y, classes) + scatter * torch.randn(400, classes)
    loss = F.cross_entropy(logits, y)
    floor = safe_floor(Totals(torch.tensor([[1.0], [loss], [0], [0]]), classes))
    rise = F.cross_entropy(logits / floor, y) - loss
    assert floor >= 1
    assert rise < 0.005 + 1e-9
    if floor > 1 and not scatter:  # the worst case
        close(rise.item(), 0.005)


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_tuning_again_or_after_saving_changes_nothing(likelihood):
    net, train, _, (x, _) = problem(likelihood, True)
    laplace = Laplace(net, [train], likelihood).tune()
    expected = laplace.predict(x)
    loaded = ekfac.Laplace.from_state_dict(net, through_a_file(laplace.state_dict()))
    close(loaded.predict(x), expected, 0)
    for each in (laplace, loaded):
        close(each.tune().predict(x), expected, 1e-4)


def test_a_posterior_that_was_saved_untuned_is_calibrated_without_its_data():
    net, train, _, (x, y) = problem("categorical", True)
    loaded = ekfac.Laplace.from_state_dict(net, Laplace(net, [train], "categorical").state_dict())
    assert loss_of(loaded.tune().predict(x), y) < F.cross_entropy(net(x), y) - 0.1


def in_units(count):
    net, units, x = nn.Linear(4, 3), torch.tensor(UNITS), torch.randn(count, 4)
    for parameter in net.parameters():
        parameter.detach().t().mul_(units)
    return net, x, net(x).detach() + 0.2 * units * torch.randn(count, 3)


@pytest.mark.parametrize("is_deep", [False, True])
def test_each_output_gets_its_own_noise(is_deep):
    head, x, y = in_units(2000)
    net = nn.Sequential(nn.Linear(4, 4), head) if is_deep else head
    if is_deep:
        net[0].load_state_dict({"weight": torch.eye(4), "bias": torch.zeros(4)})
    laplace = Laplace(net, batched(500, x, y), "gaussian").tune()
    close(laplace.noise / torch.tensor(UNITS), torch.full((3,), 0.2), 0.01)
    given = {"noise": laplace.noise, "prior_precision": laplace.prior_precision}
    twin = Laplace(net, [(x, y)], "gaussian", **given)
    close(
        (twin.predict(x[:9]), twin.log_evidence()), (laplace.predict(x[:9]), laplace.log_evidence())
    )


def test_the_variance_and_the_evidence_are_exact_with_a_noise_for_each_output():
    net, x, y = in_units(30)
    noises, features = 0.2 * torch.tensor(UNITS), F.pad(x, (0, 1), value=1)
    covariances = (features.T @ features / noises[:, None, None] ** 2 + 3 * torch.eye(5)).inverse()
    mean = (covariances @ (features.T @ y / noises**2).T[..., None])[..., 0]
    net.load_state_dict({"weight": mean[:, :4], "bias": mean[:, 4]})
    laplace = Laplace(net, [(x, y)], "gaussian", prior_precision=3)
    laplace.noise = noises.tolist()
    close(laplace.moments(x)[1], (features @ covariances * features).sum(2).T)
    kernels = features @ features.T / 3 + noises[:, None, None] ** 2 * torch.eye(30)
    marginal = torch.distributions.MultivariateNormal(torch.zeros(30), kernels)
    close(laplace.log_evidence(), marginal.log_prob(y.T).sum(), 1e-6)


@pytest.mark.parametrize("outputs", [64, 65, 300])
def test_each_of_many_outputs_gets_its_own_noise(outputs):
    net, noises = nn.Linear(8, outputs), torch.logspace(-1, 1, outputs)
    x = torch.randn(3000, 8)
    y = net(x).detach() + noises * torch.randn(3000, outputs)
    laplace = Laplace(net, [(x[:1000], y[:1000])], "gaussian").tune()
    assert (laplace.noise / noises - 1).abs().max() < 0.1
    mean, variance = laplace.predict(x[1000:])
    assert ((y[1000:] - mean).abs() < 1.96 * variance.sqrt()).double().mean(0).min() > 0.92


def test_many_outputs_of_which_some_are_predicted_exactly(float32):
    net, x = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 100)), torch.randn(600, 5)
    net[2].weight.data[:10] = net[2].bias.data[:10] = 0
    y = net(x).detach() + 0.3 * torch.randn(600, 100) * (torch.arange(100) >= 10)
    mean, variance = Laplace(net, [(x[:300], y[:300])], "gaussian").tune().predict(x[300:])
    assert ((y[300:] - mean).abs() <= 1.96 * variance.sqrt()).double().mean(0).min() > 0.88
    assert variance[:, 10:].sqrt().median() == pytest.approx(0.3, rel=0.2)


def test_a_confident_net_of_many_classes_has_its_fisher_matrix():
    net, x = nn.Linear(77, 77), torch.eye(77).repeat(8, 1)
    net.weight.data = 13 * torch.eye(77)
    found, exact = (
        Laplace(net, [(x, x.argmax(1))], "categorical", samples=samples).curvature.trace()
        for samples in (None, "exact")
    )
    assert found / exact == pytest.approx(1, abs=0.2)


def test_a_loaded_posterior_keeps_the_ratios_of_its_noises():
    net, x, y = in_units(300)
    state = Laplace(net, [(x, y)], "gaussian", noise=[4, 2, 1]).state_dict()
    loaded = ekfac.Laplace.from_state_dict(net, state).tune([(x, y)])
    close(loaded.noise / loaded.noise[2], torch.tensor([4.0, 2, 1]))
    with pytest.raises(ValueError, match="multiple of the present noise"):
        loaded.noise = [1, 1, 2]


@pytest.mark.parametrize("likelihood", ["categorical", "gaussian"])
def test_bad_input_leaves_the_posterior_as_it_was(likelihood):
    net, (x, y), *_ = problem(likelihood, True)
    laplace = Laplace(net, [(x, y)], likelihood)
    before = copy.deepcopy(laplace.state_dict())
    for use, message in [
        (lambda: laplace.tune([]), "held_out is empty"),
        (lambda: laplace.tune([(x[:0], y[:0])]), "held_out is empty"),
        (lambda: laplace.tune([(x * math.nan, y)]), "no finite target"),
        (lambda: laplace.tune([(x[:, :4], y)]), "held_out must have batches like"),
        (lambda: laplace.tune([(x, torch.stack([y, y], 1))]), "held_out must have batches like"),
        (lambda: laplace.tune([(x, y)], calibrate=False), "held_out is for calibration"),
        (lambda: setattr(laplace, "noise", [1, 2]), "length 2|leave it out"),
        (lambda: setattr(laplace, "prior_precision", 0), "prior_precision"),
        (lambda: laplace.covariance(torch.randn(6000, 5)), "use moments"),
        (lambda: laplace.update([]), "loader is empty"),
    ]:
        with pytest.raises(ValueError, match=message):
            use()
    assert_same_state(laplace.state_dict(), before)
    with pytest.raises(ValueError, match="noise has length 2"):
        Laplace(mlp(), [drawn("gaussian", 8)], "gaussian", noise=[1, 2])


@pytest.mark.parametrize("axis", [1, -1])
def test_positions_are_calibrated_one_by_one(axis):
    net = nn.Conv1d(5, 3, 1) if axis == 1 else mlp()
    x, y = torch.randn(12, 70, 5).movedim(-1, axis), torch.randint(3, (12, 70))
    y[:, 60:] = -100
    laplace = Laplace(net, [(x, y)], "categorical", samples=1)
    for held_out in (None, [(x, y)]):
        predicted = laplace.tune(held_out).predict(x[:2])
        close(predicted.sum(axis), torch.ones(2, 70))
        assert torch.equal(predicted.argmax(axis), net(x[:2]).argmax(axis))


def test_a_flawless_regression_keeps_some_variance(float32):
    net, x = mlp(), torch.randn(24, 5)
    laplace = Laplace(net, data := [(x, net(x).detach())], "gaussian")
    for held_out in (None, data):
        variance = laplace.tune(held_out).predict(x)[1]
        assert 0 < variance.min() <= variance.max() < 1e-10
