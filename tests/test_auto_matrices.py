"""Every matrix gets curvature, and one whose gradient is zero comes to rest."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    backward,
    close,
    data,
    loss_of,
    mlp,
    run,
    unlimited,
    weights,
    without_its_net,
)
from torch import nn
from torch.nn.utils import parametrizations
from zoo import Recurrent, Standardised, WithActivation

from ekfac.optim import AutoKFAC


class OwnLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 5))

    def forward(self, x):
        return F.linear(x, self.weight)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(3, 4, 5))

    def forward(self, x):
        return torch.einsum("ni,eoi->neo", x, self.weight)


def by_hand(net, x):
    found = torch.autograd.grad(loss_of(net(x)), list(net.parameters()))
    for parameter, gradient in zip(net.parameters(), found, strict=True):
        parameter.grad = gradient


UNSEEN = {
    "recurrent": (lambda: Recurrent(5, 4), backward),
    "weight-norm": (lambda: parametrizations.weight_norm(nn.Linear(5, 3)), backward),
    "subclass": (lambda: Standardised(5, 3), backward),
    "activation": (lambda: WithActivation(5, 3), backward),
    "own-linear": (OwnLinear, backward),
    "by-hand": (mlp, by_hand),
}


@pytest.mark.parametrize("name", UNSEEN)
def test_a_matrix_that_no_hook_sees_steps_as_a_bare_one(name):
    make, loop = UNSEEN[name]
    net, batches = make(), data(16, 5, steps=6)
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net)
    run(net, optimizer, batches[:3], loop)
    state, optimizer = optimizer.state_dict(), AutoKFAC(net)  # the next step is no refresh
    optimizer.load_state_dict(state)
    close(
        run(net, optimizer, batches[3:], loop),
        run(twin, without_its_net(twin), batches, loop),
    )
    for key, parameter in net.named_parameters():
        is_matrix = parameter.ndim == 2 and parameter.shape[1] > 1
        rule = "curvature from gradients" if is_matrix else "Adam"
        assert optimizer.summary().parameters[key].rule == rule
    assert optimizer.stats()["curvature_share"] > 0.7


def test_fused_experts_are_one_matrix_each():
    net, batches = Experts(), data(16, 5)
    net.weight.data /= 8  # so that all have the usual size, and take steps of one size
    apart = nn.ParameterList(expert.detach().clone() for expert in net.weight)

    def loop(experts, x):
        loss_of(torch.stack([x @ expert.T for expert in experts], 1)).backward()

    close(run(net, unlimited(net), batches), run(apart, unlimited(apart), batches, loop))


def test_a_parametrised_kernel_is_one_matrix():
    net = parametrizations.weight_norm(nn.Conv1d(2, 3, 9))
    (layer,) = AutoKFAC(net).summary().layers.values()
    assert (layer.input_factor, layer.output_factor) == ((1, 18, 18), (1, 3, 3))


def test_a_plain_module_as_the_net_is_not_changed():
    net = nn.Module()
    net.layer = nn.Linear(5, 3)
    optimizer = AutoKFAC(net)
    run(net, optimizer, data(8, 5), lambda net, x: backward(net.layer, x))
    assert list(net.state_dict()) == ["layer.weight", "layer.bias"]
    assert optimizer.summary().parameters["layer.weight"].rule == "curvature from activations"


def test_plain_tensors_and_sparse_gradients():
    table = torch.randn(6, 4, requires_grad=True)
    optimizer, before = AutoKFAC([table]), table.detach().clone()
    F.embedding(torch.tensor([1, 3]), table, sparse=True).square().sum().backward()
    optimizer.step()
    assert (table - before).abs().sum(1).gt(1e-9).tolist() == [
        False,
        True,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.parametrize("case", ["layer", "expert"])
def test_a_matrix_whose_gradient_is_zero_stays_where_it_is(case):
    net = Experts() if case == "expert" else nn.ModuleList(nn.Linear(5, 4, False) for _ in range(3))
    optimizer, mask = AutoKFAC(net), torch.ones(3, 1)

    def loop(net, x):
        outputs = net(x) if case == "expert" else torch.stack([layer(x) for layer in net], 1)
        loss_of(mask * outputs).backward()

    before = run(net, optimizer, data(16, 5, steps=20), loop)
    mask[1] = 0
    run(net, optimizer, data(16, 5, steps=50), loop)
    assert (weights(net) != before).view(3, -1).any(1).tolist() == [True, False, True]
