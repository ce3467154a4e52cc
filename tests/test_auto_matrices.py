"""Every matrix gets curvature, and one whose gradient is zero comes to rest."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import backward, close, data, loss_of, mlp, run, through_a_file, weights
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
        run(twin, AutoKFAC(twin.parameters()), batches, loop),
    )
    for key, parameter in net.named_parameters():
        is_matrix = parameter.ndim == 2 and parameter.shape[1] > 1
        rule = "curvature from gradients" if is_matrix else "Adam"
        assert optimizer.summary().parameters[key].rule == rule
    assert optimizer.stats()["curvature_share"] > 0.7


def test_fused_experts_are_one_matrix_each():
    net, batches = Experts(), data(16, 5)
    apart = nn.ParameterList(expert.detach().clone() for expert in net.weight)

    def loop(experts, x):
        loss_of(torch.stack([x @ expert.T for expert in experts], 1)).backward()

    close(run(net, AutoKFAC(net, 0.01), batches), run(apart, AutoKFAC(apart, 0.01), batches, loop))


def test_a_parametrised_kernel_is_one_matrix():
    net = parametrizations.weight_norm(nn.Conv1d(2, 3, 9))
    (layer,) = AutoKFAC(net).summary().layers.values()
    assert (layer.input_factor, layer.output_factor) == ((1, 18, 18), (1, 3, 3))


@pytest.mark.parametrize("form", ["named", "groups", "added", "resumed", "copied"])
def test_parameters_come_in_every_form_that_torch_takes(form):
    net, batches = mlp(), data(16, 5, steps=6)
    twin = copy.deepcopy(net)
    expected = run(twin, AutoKFAC(twin.parameters()), batches)
    if form == "named":
        optimizer = AutoKFAC(net.named_parameters())
        assert list(optimizer.summary().layers) == ["0.weight", "2.weight", "4.weight"]
    elif form == "groups":
        optimizer = AutoKFAC([{"params": module.parameters()} for module in net[::2]])
    else:
        optimizer = AutoKFAC(net[:2].parameters())
        optimizer.add_param_group({"params": net[2:].parameters()})
    run(net, optimizer, batches[:4])
    if form == "resumed":
        state = through_a_file(optimizer.state_dict())
        optimizer = AutoKFAC([{"params": part.parameters()} for part in (net[:2], net[2:])])
        optimizer.load_state_dict(state)
    if form == "copied":
        net, optimizer = copy.deepcopy((net, optimizer))
    close(run(net, optimizer, batches[4:]), expected)


def test_a_group_added_later_keeps_the_others_state():
    net, batches = mlp(), data(16, 5, steps=6)
    twin, extra = copy.deepcopy(net), nn.Linear(2, 2)
    optimizer = AutoKFAC(net.parameters())
    run(net, optimizer, batches[:3])
    optimizer.add_param_group({"params": extra.parameters()})
    close(run(net, optimizer, batches[3:]), run(twin, AutoKFAC(twin.parameters()), batches), 0)
    assert len(optimizer.summary().layers) == 4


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


@pytest.mark.parametrize("option", [{"likelihood": "gaussian"}, {"skip": "0"}, {"params": []}])
def test_options_that_need_the_net_say_so(option):
    with pytest.raises(TypeError, match="need the net"):
        AutoKFAC(mlp().parameters(), **option)


@pytest.mark.parametrize("lr", [None, 0.007])
@pytest.mark.parametrize("case", ["layer", "expert"])
def test_a_matrix_whose_gradient_is_zero_stays_where_it_is(case, lr):
    net = Experts() if case == "expert" else nn.ModuleList(nn.Linear(5, 4, False) for _ in range(3))
    optimizer, mask = AutoKFAC(net, lr), torch.ones(3, 1)

    def loop(net, x):
        outputs = net(x) if case == "expert" else torch.stack([layer(x) for layer in net], 1)
        loss_of(mask * outputs).backward()

    before = run(net, optimizer, data(16, 5, steps=20), loop)
    mask[1] = 0
    run(net, optimizer, data(16, 5, steps=50), loop)
    assert (weights(net) != before).view(3, -1).any(1).tolist() == [True, False, True]
