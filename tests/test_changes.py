"""Nets that change after their preconditioner or optimiser was made."""

import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EPS,
    assert_same_state,
    backward,
    close,
    data,
    every_class,
    exact_trace,
    hooks_on,
    loss_of,
    mlp,
    run,
    through_a_file,
    trace_of,
    train,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC


def square():
    return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(4, 4, bias=False), nn.Tanh())))


def swap(net):
    net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True)


CHANGES = {
    "head": lambda net: net.add_module("4", nn.Linear(4, 4)),
    "longer": lambda net: net.append(nn.Linear(4, 4)),
    "wrapped": lambda net: net.add_module("0", nn.Sequential(net[0])),
    "tied": lambda net: setattr(net[2], "weight", next(net[0].parameters())),
    "swapped": swap,
}
LOSSES = {
    "pruned": lambda net: prune.l1_unstructured(net[2], "weight", 0.3),
    "normed": lambda net: parametrizations.weight_norm(net[2]),
}


@settings(max_examples=30)
@given(st.lists(st.sampled_from(list(CHANGES)), min_size=1, max_size=4))
def test_drawn_changes_are_followed(names):
    torch.manual_seed(0)
    net, x = square(), torch.randn(12, 4)
    preconditioner = EKFAC(net, EPS)
    for name in names:
        CHANGES[name](net)
        net.zero_grad()
        backward(net, x)
        trace, covered = trace_of(preconditioner), dict(net.named_parameters())
        close(trace, exact_trace(net, covered, x, lambda out, _: loss_of(out)))
    preconditioner.close()
    assert not hooks_on(net)


@every_class
@pytest.mark.filterwarnings("ignore:the net has changed")
@pytest.mark.parametrize("name", CHANGES | LOSSES)
def test_a_changed_net_steps_and_saves_as_a_new_one(method, name):
    net, batches = square(), data(16, 4)
    stepper = method(net)
    (CHANGES | LOSSES)[name](net)
    with torch.no_grad():
        net(batches[0])  # a pruned weight with a graph cannot be copied
    twin = copy.deepcopy(net)
    fresh = method(twin)
    close(train(net, stepper, batches), train(twin, fresh, batches))
    fresh.load_state_dict(through_a_file(stepper.state_dict()))
    assert_same_state(fresh.state_dict(), stepper.state_dict())


@pytest.mark.parametrize("name", LOSSES)
def test_a_layer_that_is_lost_is_named_once(name):
    net = square()
    preconditioner = KFAC(net)
    train(net, preconditioner, data(8, 4))
    LOSSES[name](net)
    with pytest.warns(UserWarning, match="layer '2' can no longer") as caught:
        train(net, preconditioner, data(8, 4))
    assert len(caught) == 1


def test_autokfac_keeps_its_state_through_a_swap():
    net, batches = mlp(), data(16, 5)
    twin = copy.deepcopy(net)
    optimizer = AutoKFAC(net)
    run(net, optimizer, batches[:2])
    swap(net)
    close(run(net, optimizer, batches[2:]), run(twin, AutoKFAC(twin), batches))


@pytest.mark.parametrize("whole", [True, False])
def test_autokfac_says_what_becomes_of_new_parameters(whole):
    net = mlp()
    optimizer = AutoKFAC(net, params=None if whole else net.parameters())
    before = net.append(nn.Linear(3, 2))[5].weight.clone()
    with pytest.warns(
        UserWarning, match=f"{'now trains' if whole else 'does not train'}.*5.weight"
    ):
        run(net, optimizer, data(16, 5))
    assert torch.equal(net[5].weight, before) != whole
    optimizer.add_param_group({"params": net.append(nn.Linear(2, 2))[6].parameters()})
    run(net, optimizer, data(16, 5))


@pytest.mark.parametrize("kind", [KFAC, AutoKFAC])
def test_adapters_that_are_added_later(kind):
    import peft

    net = mlp()
    stepper = kind(net)
    adapted = peft.get_peft_model(net, peft.LoraConfig(r=2, target_modules=["2"]))
    with warnings.catch_warnings(action="ignore"):
        train(adapted, stepper, data(16, 5))
    assert list(stepper.summary().layers) == ["2.lora_A.default", "2.lora_B.default"]
    assert stepper.stats()["curvature_share"] == 1


@every_class
@pytest.mark.parametrize("only", ["2", ["2.weight", "2.bias"], "2.*"])
def test_only(method, only):
    net, batches = mlp(), data(16, 5)
    twin = copy.deepcopy(net)
    stepper = method(net, only=only)
    close(train(net, stepper, batches), train(twin, method(twin, skip=["0", "4"]), batches))
    assert stepper.summary().skipped["0.weight"] == "only= does not name it"


def test_only_a_weight_an_embedding_or_nothing():
    net = nn.Sequential(nn.Embedding(6, 5), mlp())
    summary = KFAC(net, only=[nn.Embedding, "1.0.weight"]).summary()
    assert {name: layer.input_factor[1] for name, layer in summary.layers.items()} == {
        "0": 6,
        "1.0": 5,
    }
    assert summary.skipped["1.0.bias"] == "only= does not name it"
    with pytest.raises(ValueError, match="only='head' matches no"):
        KFAC(net, only="head")
