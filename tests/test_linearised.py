"""Joint covariances, derivatives in the input, and updates, against dense Jacobians and refits."""

import pytest
import torch
from scoring import Laplace, batched, classes, slopes
from support import Wired, close, hooks_on, mlp, through_a_file
from torch import nn
from zoo import MAPS, NORMS, inputs_for

import ekfac

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

LAYERS = MAPS | {f"norm-{name}": entry for name, entry in NORMS.items()}


def posterior(net, x, **options):
    y = torch.randn(net.eval()(x).shape)
    return Laplace(net, [(x, y)], "gaussian", noise=0.5, samples=1, **options)


def dense_covariance(laplace, net, x):
    output, curvature = net(x), laplace.curvature
    jacobian, size = slopes(net, curvature, output.flatten()), curvature.examples
    return (curvature.solve(jacobian, 1 / size) @ jacobian.T / size).view(output.shape * 2)


def assert_differentiable(function, x):
    """Along one random direction, by central differences."""
    x, direction = x.clone().requires_grad_(), torch.randn_like(x)
    found = function(x)
    weights = torch.randn_like(found)
    (slope,) = torch.autograd.grad(found, x, weights)
    with torch.no_grad():
        change = function(x + 1e-6 * direction) - function(x - 1e-6 * direction)
    close((slope * direction).sum(), (weights * change).sum() / 2e-6, 1e-5)


@pytest.mark.parametrize("name", LAYERS)
def test_every_layer(name):
    if name == "norm-instance2d" and torch.__version__ < "2.13":
        pytest.skip("torch 2.7 rounds this layer's running statistics anew in every call")
    make, shape = LAYERS[name]
    layer = make()
    x = inputs_for(layer, shape)
    net = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(x)[0].numel(), 2))
    laplace = posterior(net, x, include=layer)
    close(laplace.covariance(x[:3]), dense_covariance(laplace, net, x[:3]))
    if x.is_floating_point():
        assert_differentiable(lambda x: torch.stack(laplace.moments(x)), x[:3])
        assert_differentiable(laplace.covariance, x[:3])


def test_attention_and_outputs_with_positions(monkeypatch):
    monkeypatch.setattr("ekfac.curvature.laplace.linearised._JACOBIAN_ELEMENTS", 100)
    net, x = nn.TransformerEncoderLayer(4, 2, 6, batch_first=True), torch.randn(9, 3, 4)
    laplace = posterior(net, x)
    covariance = laplace.covariance(x[:3])
    close(covariance, dense_covariance(laplace, net, x[:3]))
    close(covariance.reshape(36, 36).diagonal(), laplace.moments(x[:3])[1].flatten())
    assert_differentiable(lambda x: laplace.moments(x)[1], x[:2])
    assert_differentiable(laplace.covariance, x[:2])


def test_rows_that_are_folded_into_the_batch():
    def run(net, x):
        return net.head(net.body(x.transpose(0, 1).flatten(0, 1)).unflatten(0, (3, -1)).prod(0))

    net, x = Wired(run, body=nn.Linear(4, 5), head=mlp()), torch.randn(9, 3, 4)
    laplace = posterior(net, x)
    close(laplace.covariance(x[:4]), dense_covariance(laplace, net, x[:4]))
    assert_differentiable(lambda x: laplace.moments(x)[1], x[:4])


@pytest.mark.parametrize("only", [None, "4"])
def test_probabilities_are_differentiable_in_the_input_alone(only):
    net, (x, y) = mlp(), classes()
    laplace = Laplace(net, [(x, y)], "categorical", only=only)
    assert not laplace.predict(x).requires_grad
    assert_differentiable(laplace.predict, x)
    assert_differentiable(laplace.tune().predict, 5 * x)
    laplace.predict(2 * x.requires_grad_())[:, 0].sum().backward()
    assert x.grad.any()
    assert not hooks_on(net)
    assert all(parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize("only", [None, "4"])
def test_the_temperature_follows_the_manuals_formula(only):
    net, (x, y) = mlp(), classes()
    laplace = Laplace(net, [(x, y)], "categorical", only=only).tune()
    state = laplace.state_dict() | {"temperature": {"floor": 1.2, "slope": 40.0}}
    logits, joint = net(x), laplace.covariance(x)[range(24), :, range(24)]
    direction = nn.functional.normalize(logits - logits.mean(1, keepdim=True))
    spreads = torch.einsum("nc,ncd,nd->n", direction, joint, direction)
    expected = (logits / (40 * spreads.sqrt()).clamp(min=1.2)[:, None]).softmax(1)
    close(ekfac.Laplace.from_state_dict(net, state).predict(x), expected)


def test_a_reward_that_was_fitted_on_pairs_has_moments_for_one_answer():
    net = Wired(lambda net, x: net.score(x).flatten(1), score=mlp().append(nn.Linear(3, 1)))
    laplace = Laplace(net, [(torch.randn(30, 2, 5), torch.randint(2, (30,)))], "categorical")
    x = torch.randn(4, 5)
    close(laplace.moments(x)[1].flatten(), dense_covariance(laplace, net, x).view(4, 4).diagonal())
    with pytest.raises(ValueError, match="two or more classes"):
        laplace.predict(x)


def in_parts_and_whole(net, x, y, likelihood, reloads=False, **options):
    first, *others = batched([20, 7, len(x) - 27], x, y)
    laplace = Laplace(net, [first], likelihood, **options)
    for batch in others:
        if reloads:
            laplace = ekfac.Laplace.from_state_dict(net, through_a_file(laplace.state_dict()))
        laplace.update([batch])
    return laplace, Laplace(net, [(x, y)], likelihood, **options)


@pytest.mark.parametrize("reloads", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_an_update_of_kfac_equals_a_fit_on_all_the_data(name, reloads):
    make, shape = LAYERS[name]
    layer = make().eval()
    x = torch.cat([inputs_for(layer, shape) for _ in range(3)])
    net = nn.Sequential(layer, nn.Tanh(), nn.Flatten(), nn.Linear(layer(x)[0].numel(), 3))
    options = {"method": "kfac", "include": layer, "max_factor_dim": 12}
    y = torch.randint(3, (len(x),))
    updated, whole = in_parts_and_whole(net, x, y, "categorical", reloads, **options)
    close(updated.moments(x[:3]), whole.moments(x[:3]))
    close(updated.log_evidence(), whole.log_evidence())


def test_an_update_of_ekfac_is_exact_for_a_gaussian_head_and_otherwise_near():
    net, x, y = mlp(), torch.randn(200, 5), torch.randn(200, 3)
    updated, whole = in_parts_and_whole(net, x, y, "gaussian", only="4", noise=[1, 2, 3])
    close(updated.tune().predict(x), whole.tune().predict(x), 1e-5)
    updated, whole = in_parts_and_whole(net, x, y, "gaussian")
    close(updated.curvature.trace(), whole.curvature.trace())
    close(updated.moments(x)[1] / whole.moments(x)[1], torch.ones(200, 3), 0.05)


@pytest.mark.parametrize("method", ["kfac", "ekfac"])
def test_an_update_with_data_that_reaches_other_layers(method):
    def run(net, x):
        return (net.left if x[0, 0] > 0 else net.right)(x)

    net, x = Wired(run, left=nn.Linear(5, 3), right=nn.Linear(5, 3)), torch.rand(20, 5)
    data = [(x, x[:, :3]), (-x[:10], x[:10, :3])]
    updated = Laplace(net, data[:1], "gaussian", method=method).update(data[1:])
    whole = Laplace(net, data, "gaussian", method=method)
    close(updated.curvature.eigenvalues(), whole.curvature.eigenvalues())
