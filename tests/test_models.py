"""Each awkward model against its plain twin, or against the oracle."""

import copy
import sys

import pytest
import torch
import torch.nn.functional as F
from oracle import gradient_of, moment
from support import (
    EPS,
    AutoStep,
    assert_twins,
    backward,
    close,
    data,
    every_class,
    gradients,
    in_each_precision,
    loss_of,
    mlp,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint
from zoo import Recurrent, Renamed, Rewritten, Standardised, StandardisedConv, WithActivation

from ekfac import EKFAC, KFAC


@every_class
@pytest.mark.parametrize("subclass", [Renamed, Rewritten])
@in_each_precision
def test_plain_subclasses(method, subclass):
    net, twin = mlp(), mlp()
    net[2] = subclass(4, 4)
    twin.load_state_dict(net.state_dict())
    assert_twins(method, net, data(16, 3, 5), backward, twin=twin)


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:most of the weights")
@pytest.mark.parametrize(
    "make",
    [
        lambda: Standardised(4, 4),
        lambda: WithActivation(4, 4),
        lambda: StandardisedConv(3, 3, 1),
        lambda: Recurrent(4, 4),
        lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
        lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.utils.weight_norm(nn.Linear(4, 4)),
        lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
        lambda: nn.LayerNorm(4),
    ],
)
def test_what_is_not_supported_is_skipped_and_listed(make):
    nets = []
    for _ in range(2):
        torch.manual_seed(0)
        nets.append(mlp())
        nets[-1][2] = make()
    preconditioner, without_it = KFAC(nets[0], EPS), KFAC(nets[1], EPS, skip="2")
    for net in nets:
        backward(net, *data(16, 3, 5, steps=1))
    raw = gradients(nets[0][2])
    preconditioner.step()
    without_it.step()
    close(gradients(nets[0][2]), raw, 0)
    close(gradients(nets[0]), gradients(nets[1]), 0)
    assert set(preconditioner.summary().skipped) == {
        f"2.{n}" for n, _ in nets[0][2].named_parameters()
    }


def test_a_sparse_embedding_is_skipped_and_listed():
    net = nn.Sequential(nn.Embedding(6, 5, sparse=True), mlp())
    preconditioner = KFAC(net, include=nn.Embedding)
    backward(net, torch.randint(6, (8, 3)))
    before = net[0].weight.grad.to_dense()
    preconditioner.step()
    close(net[0].weight.grad.to_dense(), before, 0)
    assert "sparse" in preconditioner.summary().skipped["0.weight"]


@every_class
@pytest.mark.parametrize("how", ["called-twice", "tied", "checkpointed"])
@in_each_precision
def test_more_calls_add_positions(method, how):
    net = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)])
    net[1].weight, net[1].bias = net[0].weight, net[0].bias
    second = net[1] if how == "tied" else net[0]

    def run(net, x):
        if how == "checkpointed":
            halves = x.clone().requires_grad_().split(2, 1)
            outputs = [checkpoint(net[0], half, use_reentrant=True) for half in halves]
        else:
            outputs = [net[0](x[:, :1]), second(x[:, 1:])]
        loss_of(torch.cat(outputs, 1)).backward()

    assert_twins(method, net, data(16, 4, 5), run, twin=copy.deepcopy(net[0]))


def test_a_tied_weight_with_separate_biases_leaves_the_biases():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    preconditioner = KFAC(net)
    backward(net, torch.randn(8, 4))
    before = net[0].bias.grad.clone()
    preconditioner.step()
    close(net[0].bias.grad, before, 0)
    assert set(preconditioner.summary().skipped) == {"0.bias", "2.bias"}
    assert preconditioner.state_storage[net[0]] is preconditioner.state_storage[net[2]]


@pytest.mark.parametrize("include", [(), nn.Embedding])
def test_an_embedding_tied_to_the_head(include):
    net = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6, bias=False))
    net[2].weight = net[0].weight
    kfac, ekfac = KFAC(net, include=include), EKFAC(net, include=include)
    tokens = torch.randint(6, (10, 4))
    looked_up = net[0](tokens)
    logits = net[1:](looked_up)
    loss = loss_of(logits)
    lookup_g, g = (
        10 * t for t in torch.autograd.grad(loss, [looked_up, logits], retain_graph=True)
    )
    loss.backward()
    kfac.step(update_params=False)
    ekfac.step(update_params=False)

    a, one_hot = looked_up.detach().tanh(), F.one_hot(tokens).double()
    own = (one_hot * lookup_g.square().sum(-1, keepdim=True)).mean((0, 1))
    close(kfac.state_storage[net[2]].xxt, moment(a))
    close(kfac.state_storage[net[2]].ggt, moment(g) + own.diag() / moment(a).trace())
    state = ekfac.state_storage[net[2]]
    head = (state.kfe_gy.T @ g.mT @ a @ state.kfe_x).square().mean(0)
    rows = ((one_hot @ state.kfe_gy).square().mT @ (lookup_g @ state.kfe_x).square()).mean(0)
    close(state.m2, head + rows)
    assert list(kfac.summary().layers) == ["2"]


@every_class
@in_each_precision
def test_a_frozen_bias_is_no_bias(method):
    net, twin = nn.Linear(5, 3), nn.Linear(5, 3, bias=False)
    net.bias.requires_grad_(False).zero_()
    twin.weight.data.copy_(net.weight)
    assert_twins(method, net, data(16, 5), backward, twin=twin)


def test_freezing_and_thawing():
    net = mlp()
    net[0].weight.requires_grad_(False)
    preconditioner, (x,) = KFAC(net, EPS, update_freq=100), data(16, 5, steps=1)
    assert "frozen" in preconditioner.summary().skipped["0.bias"]
    train(net, preconditioner, [x])
    net[0].weight.requires_grad_(True)
    twin = copy.deepcopy(net)
    close(train(net, preconditioner, [x])[:24], train(twin, KFAC(twin, EPS), [x])[:24])

    net[2].bias.requires_grad_(False)
    with pytest.warns(UserWarning, match="layer '2' has a gradient but no statistics"):
        train(net, preconditioner, [x])
    train(net, preconditioner, [x])
    assert preconditioner.state_storage[net[2]].xxt.shape == (4, 4)


def test_a_layer_that_missed_its_refresh_has_it_when_next_used():
    net = nn.ModuleList([nn.Linear(5, 5), nn.Linear(5, 3), nn.Linear(5, 3), nn.Linear(2, 2)])
    preconditioner = KFAC(net, EPS, update_freq=100)
    seen = []
    for head, x in zip([1, 1, 2, 2], data(16, 5), strict=True):
        net.zero_grad()
        hidden = net[0](x)
        loss_of(net[head](hidden)).backward()
        preconditioner.step()
        seen.append(moment(F.pad(hidden.detach(), (0, 1), value=1)))
    close(preconditioner.state_storage[net[1]].xxt, seen[0])
    close(preconditioner.state_storage[net[2]].xxt, seen[2])
    assert net[3].weight.grad is None


def test_a_weight_used_without_its_module_warns_once(recwarn):
    net = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 3))
    preconditioner = KFAC(net)
    for x in data(8, 5):
        net.zero_grad()
        loss_of(net[1](F.linear(x, net[0].weight))).backward()
        before = gradients(net[0])
        preconditioner.step()
        close(gradients(net[0]), before, 0)
    assert ["layer '0'" in str(warning.message) for warning in recwarn] == [True]
    # Python 3.11 cannot skip a library's frames when it attributes a warning.
    assert recwarn[0].filename == __file__ or sys.version_info < (3, 12)


def test_a_run_in_which_nothing_is_preconditioned_is_refused():
    net = nn.Linear(5, 3)
    preconditioner = KFAC(net)
    loss_of(F.linear(torch.randn(8, 5), net.weight)).backward()
    with pytest.raises(ValueError, match="no layer has statistics"):
        preconditioner.step()


@every_class
def test_lazy_modules(method):
    net = nn.Sequential(nn.LazyConv1d(3, 2), nn.LazyBatchNorm1d(), nn.Flatten(), nn.LazyLinear(3))
    preconditioner, batches = method(net), data(32, 2, 4)
    assert preconditioner.summary().bytes == 0
    net(batches[0])
    twin = copy.deepcopy(net)
    close(train(net, preconditioner, batches), train(twin, method(twin), batches))
    assert preconditioner.summary().bytes > 0


def flattened(net, x):
    loss_of(net[1:](net[0](x).flatten(0, 1)).view(len(x), -1)).backward()


@pytest.mark.parametrize("kind", [KFAC, AutoStep])
@in_each_precision
def test_flattened_tokens_change_nothing(kind):
    assert_twins(lambda net: kind(net, EPS), mlp(), data(8, 3, 5), flattened)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
@pytest.mark.parametrize("share", [0, 7, 20])
def test_an_expert_takes_its_rows_as_positions(kind, share):
    net = nn.ModuleList([nn.Linear(5, 4), nn.Linear(4, 3)])
    preconditioner = kind(net, EPS)
    hidden = net[0](torch.randn(8, 3, 5))
    routed, g = hidden.flatten(0, 1)[:share], torch.randn(share, 3)
    (loss_of(hidden) + (net[1](routed) * g).sum() / 8).backward()
    raw = gradient_of(net[1])[0]
    preconditioner.step()
    expected, a, T = raw, F.pad(routed.detach(), (0, 1), value=1), share / 8
    if share and kind is KFAC:
        left, right = (moment(t) + (EPS / T) ** 0.5 * torch.eye(t.shape[1]) for t in (g, a))
        expected = left.inverse() @ raw @ right.inverse() / T
    elif share:
        Qg, Qa = (torch.linalg.eigh(moment(t))[1] for t in (g, a))
        table = (g @ Qg).square().T @ (a @ Qa).square() / 8
        expected = Qg @ (Qg.T @ raw @ Qa / (table + EPS)) @ Qa.T
    close(gradient_of(net[1])[0], expected)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
def test_position_embeddings_that_all_examples_share_keep_their_gradient(shape):
    net = nn.ModuleList([nn.Embedding(4, 5), nn.Linear(5, 3)])
    preconditioner = EKFAC(net, EPS, include=nn.Embedding)
    loss_of(net[1](net[0](torch.arange(4).view(shape)) + torch.randn(9, 4, 5))).backward()
    raw = gradients(net[0])
    with pytest.warns(UserWarning, match="all examples share one call of layer '0'"):
        preconditioner.step()
    close(gradients(net[0]), raw, 0)


@pytest.mark.parametrize("form", ["module", "type", "glob", "parent"])
def test_skip(form):
    net = nn.Sequential(nn.Linear(5, 5), nn.Sequential(Renamed(5, 3)))
    pattern = {"module": net[1][0], "type": Renamed, "glob": "1.*", "parent": ["1"]}[form]
    preconditioner = KFAC(net, skip=pattern)
    backward(net, torch.randn(8, 5))
    before = gradients(net[1])
    preconditioner.step()
    close(gradients(net[1]), before, 0)
    assert preconditioner.summary().skipped == dict.fromkeys(
        ["1.0.weight", "1.0.bias"], "skip= names it"
    )
