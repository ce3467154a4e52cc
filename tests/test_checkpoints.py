"""Saving, resuming and refusing the preconditioners' state."""

import copy
import math

import pytest
import torch
from support import (
    assert_same_state,
    close,
    convnet,
    data,
    every_method,
    if_numeric,
    mlp,
    through_a_file,
    train,
)
from torch import nn

from ekfac import EKFAC, KFAC


@every_method
@pytest.mark.parametrize("stop", range(5))
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_bit_for_bit(method, stop, dtype):
    def build(net):
        options = if_numeric(method, stats_freq=2)
        return method(net, include=nn.GroupNorm, likelihood="categorical", **options)

    net = nn.Sequential(nn.GroupNorm(1, 2), convnet()).to(dtype)
    batches = [x.to(dtype) for x in data(16, 2, 4, 4, steps=8)]
    preconditioner = build(net)
    if stop:
        train(net, preconditioner, batches[:stop])
    preconditioner.eps = "auto" if preconditioner.eps == "auto" else 0.02
    saved, twin = preconditioner.state_dict(), copy.deepcopy(net)
    expected = train(net, preconditioner, batches[stop:])
    resumed = build(twin)
    resumed.load_state_dict(through_a_file(saved))
    close(train(twin, resumed, batches[stop:]), expected, 0)
    assert_same_state(resumed.state_dict(), preconditioner.state_dict())


def test_loads_into_lazy_and_frozen_layers():
    net, batches = nn.Sequential(nn.Linear(5, 3), nn.Linear(3, 2)), data(8, 5)
    preconditioner = KFAC(net, update_freq=10)
    train(net, preconditioner, batches[:1])
    twin = nn.Sequential(nn.LazyLinear(3), nn.Linear(3, 2).requires_grad_(False))
    resumed = KFAC(twin)
    resumed.load_state_dict(preconditioner.state_dict())
    twin.load_state_dict(net.state_dict())
    twin.requires_grad_(True)
    close(train(twin, resumed, batches), train(net, preconditioner, batches), 0)


def last_tensors(state):
    return state["layers"]["4"]["tensors"]


DAMAGE = {
    "newer": (lambda state: state.update(version=2), "version 2"),
    "empty": (lambda state: state.clear(), "version"),
    "no-counter": (lambda state: state.pop("steps"), "steps"),
    "bad-counter": (lambda state: state.update(steps="3"), "steps"),
    "bad-option": (lambda state: state["options"].update(eps=-1), "eps"),
    "no-layer": (lambda state: state["layers"].pop("4"), "'4'"),
    "more-layers": (lambda state: state["layers"].update(extra={}), "'extra'"),
    "no-field": (lambda state: state["layers"]["4"].pop("positions"), "'4'"),
    "no-tensor": (lambda state: last_tensors(state).pop("output"), "'4'"),
    "short-tensor": (lambda state: last_tensors(state).update(output=torch.ones(2)), "'4'"),
    "not-finite": (lambda state: last_tensors(state)["input"].fill_(math.nan), "'4'"),
}


def trained(net, kind=KFAC, steps=1, **options):
    preconditioner = kind(net, **options)
    train(net, preconditioner, data(8, 5, steps=steps))
    return preconditioner


def assert_refused(state, message, preconditioner=None):
    preconditioner = preconditioner or trained(mlp(), steps=2)
    before = preconditioner.state_dict()
    with pytest.raises(ValueError, match=message):
        preconditioner.load_state_dict(state)
    assert_same_state(preconditioner.state_dict(), before)


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_state_is_refused(name):
    damage, message = DAMAGE[name]
    state = trained(mlp()).state_dict()
    damage(state)
    assert_refused(state, message)


@pytest.mark.parametrize("last", [lambda: nn.Linear(4, 2), lambda: nn.Linear(4, 3, bias=False)])
def test_the_state_of_another_model_is_refused(last):
    assert_refused(trained(nn.Sequential(*mlp()[:4], last())).state_dict(), "layer '4'")


def test_the_state_of_another_method_is_refused():
    state = trained(mlp(), EKFAC).state_dict()
    assert_refused(state, "EKFACState")
    assert_refused(state, "ra=True", trained(mlp(), EKFAC, ra=True))
