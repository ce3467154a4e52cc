"""AutoKFAC's running mean of the weights: eval() and train()."""

import copy
import math

import pytest
import torch
from support import assert_same_state, backward, close, data, run, through_a_file, weights
from torch import nn

from ekfac.optim import AutoKFAC

DTYPES = [torch.float64, torch.bfloat16, torch.float16]


def make(dtype=torch.float64):
    """With batch norm, a tied weight, a frozen layer and a mask."""
    net = nn.Sequential(nn.Linear(5, 5), nn.BatchNorm1d(5), nn.Linear(5, 5), nn.Linear(5, 3))
    net[2].weight = net[0].weight
    net[3].requires_grad_(False).register_buffer("mask", torch.tensor([0, -math.inf]))
    return net.to(dtype), [x.to(dtype) for x in data(16, 5, steps=20)]


def snapshot(net):
    return copy.deepcopy(net.state_dict())


@pytest.mark.parametrize("dtype", DTYPES)
def test_eval_gives_the_running_mean(dtype):
    net, batches = make(dtype)
    optimizer, means = AutoKFAC(net), {}
    for step, x in enumerate(batches, start=1):
        run(net, optimizer, [x])
        for name, tensor in snapshot(net).items():
            if name.endswith(("mask", "tracked")):
                means[name] = tensor
            else:
                means[name] = (
                    means.get(name, tensor).double().lerp(tensor.double(), min(1, 8 / step))
                )
    live = snapshot(net)
    for _ in range(2):
        optimizer.eval()
        expected = {name: mean.to(live[name].dtype) for name, mean in means.items()}
        close(snapshot(net), expected, max(torch.finfo(dtype).eps, 1e-12))
        assert not torch.equal(net[1].running_var, live["1.running_var"])
    for _ in range(2):
        optimizer.train()
        assert_same_state(snapshot(net), live)


@pytest.mark.parametrize("dtype", DTYPES)
def test_evaluating_changes_no_later_step(dtype):
    net, batches = make(dtype)
    twin = copy.deepcopy(net)
    optimizer, plain = AutoKFAC(net), AutoKFAC(twin)
    for x in batches:
        optimizer.eval()
        optimizer.train()
        run(net, optimizer, [x])
    close(weights(net), run(twin, plain, batches), 0)
    assert_same_state(optimizer.state_dict(), plain.state_dict())


def test_a_step_goes_back_to_training_first():
    net, batches = make()
    twin = copy.deepcopy(net)
    optimizer = AutoKFAC(net)
    run(net, optimizer, batches[:-1])
    optimizer.eval()
    optimizer.zero_grad()
    optimizer.step(lambda: backward(net, batches[-1]))
    close(weights(net), run(twin, AutoKFAC(twin), batches), 0)


@pytest.mark.parametrize("dtype", DTYPES[:2])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("how", ["net first", "optimiser first", "copy"])
def test_a_checkpoint_from_either_mode_resumes_exactly(dtype, mode, how):
    net, batches = make(dtype)
    optimizer = AutoKFAC(net)
    run(net, optimizer, batches[:13])
    getattr(optimizer, mode)()
    if how == "copy":
        other, resumed = copy.deepcopy((net, optimizer))
    else:
        other, _ = make(dtype)
        resumed = AutoKFAC(other)
        saved = optimizer.state_dict()
        loads = [(other, net.state_dict()), (resumed, saved)]
        for target, state in loads[:: 1 if how == "net first" else -1]:
            target.load_state_dict(through_a_file(state))
    for pair in ((net, optimizer), (other, resumed)):
        pair[1].train()
        run(*pair, batches[13:])
        pair[1].eval()
    assert_same_state(snapshot(other), snapshot(net))
    assert_same_state(resumed.state_dict(), optimizer.state_dict())
