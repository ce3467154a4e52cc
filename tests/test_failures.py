"""Bad batches, singular factors and failed decompositions."""

import copy
import math

import pytest
import torch
from oracle import Oracle, gradient_of, rows_of
from support import (
    EPS,
    assert_same_state,
    break_linalg,
    close,
    convnet,
    data,
    every_class,
    every_method,
    gradients,
    loss_of,
    mlp,
    train,
)
from torch import nn

from ekfac import EKFAC, KFAC


@every_class
@pytest.mark.parametrize("when", range(3))
@pytest.mark.parametrize("fault", ["nan", "inf", "huge", "gradient"])
def test_one_bad_batch_costs_one_batch(method, when, fault):
    net, batches = nn.Sequential(nn.LayerNorm(5), mlp()), data(16, 5, steps=5)
    twin = copy.deepcopy(net)
    preconditioner, reference = method(net), method(twin)
    for pair in ((net, preconditioner), (twin, reference)) if when else ():
        train(*pair, batches[:when])
    before = preconditioner.state_dict()
    net.zero_grad()
    scale = {"nan": math.nan, "inf": math.inf, "huge": 1e200, "gradient": 1}[fault]
    (scale * loss_of(net(batches[0]))).backward()
    if fault == "gradient":
        net[0].bias.grad[0] = math.inf
    raw = gradients(net)
    preconditioner.step()
    torch.testing.assert_close(gradients(net), raw, rtol=0, atol=0, equal_nan=True)
    assert_same_state(preconditioner.state_dict(), before)
    close(train(net, preconditioner, batches[when:]), train(twin, reference, batches[when:]), 0)


@every_method
def test_statistics_that_overflow_behind_finite_gradients(method, float32):
    net = nn.Linear(3, 2)
    preconditioner = method(net)
    before = preconditioner.state_dict()
    (1e-25 * net(1e25 * torch.randn(4, 3))).sum().backward()
    assert gradients(net).isfinite().all()
    preconditioner.step()
    assert_same_state(preconditioner.state_dict(), before)


@every_method
@pytest.mark.parametrize("sua", [False, True])
@pytest.mark.parametrize("case", ["constant", "dead", "one-example", "zero-gradient", "large"])
def test_singular_factors_give_finite_results(method, sua, case, float32):
    net = convnet(nn.ReLU)
    x = {
        "constant": torch.ones(8, 2, 4, 4),
        "dead": torch.zeros(8, 2, 4, 4),
        "large": 1000 * torch.ones(8, 2, 4, 4),
    }.get(case, torch.randn(1, 2, 4, 4))

    def run(net, x):
        (loss_of(net(x)) * (case != "zero-gradient")).backward()

    preconditioner = method(net, eps=1e-8, sua=sua, constraint_norm=True)
    assert train(net, preconditioner, [x] * 3, run).isfinite().all()


@every_class
@pytest.mark.parametrize("how", ["raises", "nan"])
def test_a_failure_is_retried_in_float64(method, how, monkeypatch, float32):
    net, batches = mlp(), data(32, 5)
    twin = copy.deepcopy(net)
    expected = train(twin, method(twin, eps=0.1), batches)
    break_linalg(monkeypatch, how, lambda matrix: matrix.dtype == torch.float32)
    close(train(net, method(net, eps=0.1), batches), expected, 1e-3)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
@pytest.mark.parametrize("how", ["raises", "nan"])
def test_the_last_good_decomposition_stays(kind, how, monkeypatch):
    net, batches = nn.Sequential(nn.Linear(5, 3)), data(16, 5, steps=2)
    twin = copy.deepcopy(net)
    expected = train(twin, kind(twin, EPS, update_freq=100), batches)
    preconditioner = kind(net, EPS)
    first = train(net, preconditioner, batches[:1])
    break_linalg(monkeypatch, how)
    with pytest.warns(RuntimeWarning, match="layer '0'"):
        close(torch.cat([first, train(net, preconditioner, batches[1:])]), expected)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_without_one_the_diagonal_serves(kind, monkeypatch):
    layer, x, g = nn.Linear(5, 3), torch.randn(16, 5), torch.randn(16, 3)
    expected = Oracle(kind.__name__, EPS, max_factor_dim=4).step(*rows_of(layer, x, g))
    preconditioner = kind(layer, EPS)
    break_linalg(monkeypatch, "raises", lambda matrix: matrix.shape[-1] > 4)
    layer(x).backward(g / 16)
    with pytest.warns(RuntimeWarning, match="layer 'Linear'"):
        preconditioner.step()
    close(gradient_of(layer)[0], expected)
