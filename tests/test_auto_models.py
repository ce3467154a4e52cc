"""AutoKFAC on the awkward models whose tests for the preconditioners need an oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    AutoStep,
    assert_twins,
    backward,
    break_linalg,
    close,
    convnet,
    data,
    full_step,
    loss_of,
    mlp,
    schedule,
    size_of,
    train,
    unlimited,
    weights,
)
from torch import nn

from ekfac.optim import AutoKFAC


def test_a_side_over_max_factor_dim_has_no_basis():
    net = nn.Linear(5, 3)
    twin, batches = copy.deepcopy(net), data(16, 5)
    narrow = AutoStep(net, max_factor_dim=4)
    assert narrow.summary().layers["Linear"].input_factor == (1, 5)
    assert not torch.allclose(train(net, narrow, batches), train(twin, AutoStep(twin), batches))


def test_separate_biases_of_a_tied_weight_take_adams_step():
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    net[2].weight = net[0].weight
    optimizer, before = unlimited(net), net[0].bias.detach().clone()
    backward(net, torch.randn(8, 4))
    optimizer.step()
    close(net[0].bias, before - 0.0042 * net[0].bias.grad.sign(), 1e-6)
    assert set(optimizer.summary().skipped) == {"0.bias", "2.bias"}


def test_a_head_and_its_embedding_take_one_step():
    net = nn.Sequential(nn.Embedding(6, 3), nn.LayerNorm(3), nn.Linear(3, 6, bias=False))
    net[2].weight = net[0].weight
    optimizer, before = unlimited(net), weights(net[0])
    backward(net, torch.randint(6, (10, 4)))
    optimizer.step()
    close(size_of(weights(net[0]) - before), full_step(before, 3))
    assert list(optimizer.summary().layers) == ["2"]


@pytest.mark.parametrize("why", ["frozen", "unused"])
def test_a_layer_that_starts_late_steps_as_a_new_one(why):
    net = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)])
    twin, (x, *earlier) = copy.deepcopy(net[1]), data(16, 5)
    optimizer, start = unlimited(net), weights(twin)
    net[1].requires_grad_(why != "frozen")
    for batch in earlier:  # the fourth step is no refresh
        optimizer.zero_grad()
        loss_of(net[0](batch) + (net[1](batch) if why == "frozen" else 0)).backward()
        optimizer.step()
    close(weights(net[1]), weights(twin), 0)
    net[1].requires_grad_(True)
    for layer, stepper in ((net[1], optimizer), (twin, unlimited(twin))):
        stepper.zero_grad()
        backward(layer, x)
        stepper.step()
    close((weights(net[1]) - start) / schedule(4), (weights(twin) - start) / schedule(1))


def test_an_expert_steps_as_it_would_alone():
    net = nn.ModuleList([nn.Linear(5, 4), nn.Linear(5, 3)])
    expert, batches = copy.deepcopy(net[1]), data(8, 3, 5)
    together, alone = unlimited(net), unlimited(expert)
    for x in batches:
        routed = x.flatten(0, 1)[:7]
        for optimizer in (together, alone):
            optimizer.zero_grad()
        (loss_of(net[0](x)) + loss_of(net[1](routed)) + loss_of(expert(routed))).backward()
        together.step()
        alone.step()
    close(weights(net[1]), weights(expert))


def test_a_gradient_penalty_counts_as_part_of_the_loss():
    def penalised(net, x, parts):
        for part in x.chunk(parts):
            probe = part.clone().requires_grad_()
            loss = net(probe).sin().sum()
            (slope,) = torch.autograd.grad(loss, probe, create_graph=True)
            ((loss + slope.square().sum()) / len(x)).backward()

    net, batches = mlp(), data(16, 5)
    assert_twins(
        AutoStep, net, batches, lambda n, x: penalised(n, x, 2), lambda n, x: penalised(n, x, 1)
    )


@pytest.mark.parametrize("how", ["autocast", "model"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_keeps_float32_state(how, dtype, float32, device):
    net, (x,) = convnet(), data(64, 2, 4, 4, steps=1)
    twin, start = copy.deepcopy(net), weights(net)
    net.to(dtype if how == "model" else torch.float32)
    optimizers = [AutoKFAC(each, step_multiplier=100) for each in (net, twin)]
    backward(twin, x)
    optimizers[1].step()
    with torch.autocast(device.type, dtype, enabled=how == "autocast"):
        backward(net, x.to(net[0].weight.dtype))
        optimizers[0].step()
    assert F.cosine_similarity(weights(net).float() - start, weights(twin) - start, 0) > 0.95
    assert {state["momentum"].dtype for state in optimizers[0].state.values()} == {torch.float32}


def test_a_failed_refresh_keeps_the_old_basis(monkeypatch):
    net, batches = nn.Sequential(nn.Linear(5, 3)), data(16, 5, steps=2)
    stepper = AutoStep(net)

    def bases():
        tensors = stepper.state_dict()["param_groups"][0]["ekfac"]["layers"]["0"]["tensors"]
        return tensors["input_basis"], tensors["output_basis"]

    train(net, stepper, batches[:1])
    before = bases()
    break_linalg(monkeypatch, "nan")
    with pytest.warns(RuntimeWarning, match="layer '0'"):
        assert train(net, stepper, batches[1:]).isfinite().all()
    close(bases(), before, 0)
