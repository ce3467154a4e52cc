"""Queries change nothing, and give the same wherever they are made."""

import copy
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from tempfile import TemporaryDirectory

import pytest
import torch
import torch.nn.functional as F
from scoring import Laplace, batched, build, classes, fit, influence, self_influence
from support import Wired, assert_same_state, backward, close, gradients, mlp, weights
from torch import nn

import ekfac


def everything(net, x, y):
    data = batched(12, x.clone(), y.clone())
    laplace = Laplace(net, data, "categorical").tune(per_layer=True)
    laplace = ekfac.Laplace.from_state_dict(net, laplace.state_dict())
    with TemporaryDirectory() as folder:
        index = build(folder, net, laplace.curvature, data)
        stored = influence(net, laplace.curvature, data[:1], index)
    return [
        stored,
        *laplace.moments(x.clone()),
        laplace.log_evidence(),
        fit(net, data, F.cross_entropy).trace(),
        influence(net, laplace.curvature, data[:1], data),
        self_influence(net, laplace.curvature, data, F.cross_entropy),
    ]


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu")], ids=str
)
def test_every_mode(mode, float32):
    net, (x, y) = mlp(), classes()
    with mode():
        found = everything(net, x, y)
    close(found, everything(net, x, y), 0)


def test_a_curvature_from_inference_mode_serves_in_training():
    net, x = mlp(), torch.randn(8, 5)
    with torch.inference_mode():
        curvature = Laplace(net, [(x, x[:, :3])], "gaussian", noise=0.5).curvature
    curvature.quadratic(v := dict(net.named_parameters())).backward()
    close(net[0].weight.grad, 2 * curvature.matvec(v)["0.weight"])


def test_several_threads():
    net, inputs = mlp().append(nn.Dropout()), torch.randn(40, 4, 5)
    laplace, interval = Laplace(net, [classes()], "categorical"), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            found = list(pool.map(laplace.predict, inputs))
    finally:
        sys.setswitchinterval(interval)
    close(found, list(map(laplace.predict, inputs)))
    assert all(module.training for module in net.modules())


@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
@pytest.mark.filterwarnings("ignore:Sparse CSR")
def test_a_sparse_buffer(sparse):
    net, data = Wired(lambda net, x: net.body((net.edges @ x.T).T), body=mlp()), classes()
    net.register_buffer("edges", torch.rand(5, 5).round())
    expected, net.edges = everything(net, *data), sparse(net.edges)
    close(everything(net, *data), expected)


class Folding(nn.Linear):
    """Moves a gain into its weight for `eval()`, and out again."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data *= 1 / 3 if mode else 3
        return super().train(mode)

    def forward(self, x):
        return super().forward(x * (3 if self.training else 1))


class Merging(nn.Module):
    """An adapter of loralib's kind."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.base, self.merged = nn.Linear(inputs, outputs).requires_grad_(False), False
        self.adapter = nn.Linear(inputs, outputs, bias=False)

    def train(self, mode=True):
        if self.merged == mode:
            self.base.weight.data += self.adapter.weight.data * (-1 if mode else 1)
            self.merged = not mode
        return super().train(mode)

    def forward(self, x):
        return self.base(x) + (0 if self.merged else self.adapter(x))


@pytest.mark.parametrize("kind", [Folding, Merging])
def test_a_module_that_does_work_in_train(kind):
    net, (x, y) = nn.Sequential(kind(5, 5), mlp()), classes()
    twin = copy.deepcopy(net)
    everything(net, x, y)
    for each in (net, twin):
        backward(each, x)
    close((weights(net), gradients(net)), (weights(twin), gradients(twin)), 0)


EDITS = {
    "a step": lambda net: net[0].weight.detach().add_(1e-3),
    "through data": lambda net: net[4].bias.data.mul_(2),
    "a layer that is not covered": lambda net: net[5].weight.data.neg_(),
    "running statistics": lambda net: net(torch.randn(8, 5)),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_a_posterior_notices_that_the_weights_have_moved(edit):
    net, (x, y) = mlp().append(nn.BatchNorm1d(3)), classes()
    laplace, before = Laplace(net, [(x, y)], "categorical"), copy.deepcopy(net.state_dict())
    expected, state = laplace.predict(x), laplace.state_dict()
    edit(net)
    reloaded = partial(ekfac.Laplace.from_state_dict, net, state)
    for use in (lambda: laplace.predict(x), laplace.sample, laplace.tune, reloaded):
        with pytest.raises(ValueError, match="changed since the posterior was fitted"):
            use()
    assert_same_state(laplace.state_dict(), state)
    net.load_state_dict(before)
    close(laplace.predict(x), expected, 0)


@pytest.mark.parametrize("kind", [ekfac.KFAC, ekfac.optim.AutoKFAC])
def test_a_query_between_backward_and_step(kind):
    def step(net, query):
        stepper = kind(net)
        backward(net, x)
        query(net, x, y)
        stepper.step()
        return gradients(net), weights(net)

    net, (x, y) = mlp(), classes()
    close(step(copy.deepcopy(net), everything), step(net, lambda *_: None), 0)
