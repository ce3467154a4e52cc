"""Each awkward loop against its plain twin."""

import copy
import gc
import pickle
import subprocess
import sys
import weakref
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from loops import LOOPS, penalty_after_zero_grad, with_penalty
from oracle import AutomaticOracle, Oracle, gradient_of, rows_of
from support import (
    EPS,
    METHODS,
    assert_twins,
    backward,
    close,
    convnet,
    data,
    descend,
    every_class,
    every_method,
    gradients,
    hooks_on,
    if_numeric,
    in_each_precision,
    loss_of,
    mlp,
    train,
)
from torch import nn

from ekfac import EKFAC, KFAC

NETS = {"dense": (mlp, (5,)), "sequence": (mlp, (3, 5)), "conv": (convnet, (2, 4, 4))}


@every_class
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("model", ["sequence", "conv"])
@pytest.mark.parametrize("loop", LOOPS)
@in_each_precision
def test_loop_equals_its_plain_twin(loop, model, method):
    make, shape = NETS[model]
    assert_twins(method, make(), data(16, *shape), LOOPS[loop])


@every_class
@in_each_precision
def test_a_penalty_does_not_hide_zero_grad(method):
    assert_twins(method, mlp(), data(16, 5), penalty_after_zero_grad, with_penalty)


@every_class
@pytest.mark.parametrize("model", NETS)
@in_each_precision
def test_in_place_activations(model, method):
    make, shape = NETS[model]
    net, twin = make(partial(nn.ELU, inplace=True)), make(nn.ELU)
    twin.load_state_dict(net.state_dict())
    assert_twins(method, net, data(16, *shape), backward, twin=twin)


def test_summed_loss():
    net = mlp()
    twin, (x,) = copy.deepcopy(net), data(16, 5, steps=1)
    for ra in (False, True):
        summed = EKFAC(net, EPS, ra=ra, loss_reduction="sum")
        net.zero_grad()
        twin.zero_grad()
        mean = EKFAC(twin, EPS, ra=ra)
        (16 * loss_of(net(x))).backward()
        backward(twin, x)
        summed.step()
        mean.step()
        close(gradients(net), 16 * gradients(twin))


@every_method
@in_each_precision
def test_sequence_first_input(method):
    def run(net, x):
        loss_of(net(x.transpose(0, 1)).transpose(0, 1)).backward()

    assert_twins(method, mlp(), data(8, 3, 5), run, batch_first=False)


def test_gradient_penalty():
    net, (x,) = mlp(), data(16, 5, steps=1)
    plain = copy.deepcopy(net)

    def penalised(model):
        probe = x.clone().requires_grad_()
        hidden = model[0](probe)
        loss = loss_of(model[1:](hidden))
        (slope,) = torch.autograd.grad(loss, probe, create_graph=True)
        return loss + slope.square().sum(), hidden

    loss, hidden = penalised(plain)
    (g,) = torch.autograd.grad(loss, hidden)
    preconditioner = KFAC(net, EPS)
    penalised(net)[0].backward()
    expected = Oracle("KFAC", EPS).step(*rows_of(plain[0], x, 16 * g), gradient_of(net[0])[0])
    preconditioner.step()
    close(gradient_of(net[0])[0], expected)


EVENTS = ["backward", "backward", "twice", "zero", "none", "no_grad", "unused", "input", "step"]


@settings(max_examples=80)
@given(st.lists(st.sampled_from(EVENTS), max_size=12), st.sampled_from(list(METHODS)))
def test_drawn_sequences_of_events(events, name):
    torch.manual_seed(len(events))
    layer = nn.Linear(3, 2)
    plain, method = copy.deepcopy(layer), METHODS[name]
    preconditioner, kind = method(layer), method.func.__name__
    oracle = AutomaticOracle(kind) if name.endswith("auto") else Oracle(kind, **method.keywords)
    in_grad = []
    for event in [*events, "backward", "step"]:
        x = torch.randn(int(torch.randint(3, 7, ())), 2, 3, requires_grad=True)
        g = torch.randn(len(x), 2, 2)
        if event in ("backward", "twice"):
            output = layer(x)
            for share in [0.25, 0.75] if event == "twice" else [1]:
                output.backward(share * g, retain_graph=True)
            in_grad.append((x.detach(), g))
        elif event in ("zero", "none"):
            layer.zero_grad(set_to_none=event == "none")
            in_grad = []
        elif event == "input":
            torch.autograd.grad(layer(x), x, g)
        elif event != "step":
            with torch.set_grad_enabled(event == "unused"):
                layer(x)
        elif in_grad:
            x, g = map(torch.cat, zip(*in_grad, strict=True))
            expected = oracle.step(*rows_of(plain, x, len(x) * g))
            preconditioner.step()
            close(gradient_of(layer)[0], expected, 1e-7)
            layer.zero_grad()
            in_grad = []


def relative_error(actual, expected):
    return (actual.double() - expected.double()).norm() / expected.double().norm()


@every_method
@pytest.mark.parametrize("how", ["autocast", "model", "products"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision(method, how, dtype, float32):
    net, batches = convnet(), data(64, 2, 4, 4)
    twin = copy.deepcopy(net)
    # Only a number for eps takes `matmul_dtype`.
    options = {"eps": 0.1} if how == "products" else if_numeric(method, eps=0.1)
    preconditioner = method(net, matmul_dtype=dtype if how == "products" else None, **options)
    if how == "model":
        net.to(dtype)

    # step() is inside the autocast region too, as it is in careless loops.
    with torch.autocast("cpu", dtype, enabled=how == "autocast", cache_enabled=False):
        actual = train(net, preconditioner, [x.to(net[0].weight.dtype) for x in batches])
    error = relative_error(actual, train(twin, method(twin, **options), batches))
    assert 0 < error < 15 * torch.finfo(dtype).eps
    assert actual.dtype == net[0].weight.dtype
    for layer in preconditioner.state_dict()["layers"].values():
        assert {tensor.dtype for tensor in layer["tensors"].values()} == {torch.float32}


@every_method
def test_grad_scaler(method, float32):
    net, batches = mlp(), data(16, 5, steps=5)
    twin = copy.deepcopy(net)
    scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    optimizer, preconditioner = torch.optim.SGD(net.parameters(), 0), method(net, scaler=scaler)
    history = []
    for x in [*batches[:2], batches[0] * torch.inf, *batches[2:]]:
        optimizer.zero_grad()
        scaler.scale(loss_of(net(x))).backward()
        scaler.unscale_(optimizer)
        preconditioner.step()
        scaler.step(optimizer)
        scaler.update()
        if x.isfinite().all():
            history.append(gradients(net))
            descend(net)
    assert relative_error(torch.cat(history), train(twin, method(twin), batches)) < 1e-4


@every_class
def test_net_to_after_construction_and_after_steps(method):
    net = mlp().float()
    twin = copy.deepcopy(net).double()
    preconditioner, batches = method(net), data(16, 5)
    reference = method(twin)
    close(train(net.double(), preconditioner, batches[:1]), train(twin, reference, batches[:1]))
    actual = train(net.float(), preconditioner, [x.float() for x in batches[1:]])
    assert relative_error(actual, train(twin, reference, batches[1:])) < 1e-3


@every_class
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
@in_each_precision
def test_copies_feed_nothing_back(method, duplicate):
    def run(net, x):
        other = duplicate(net)
        backward(other, 3 * x)
        backward(net, x)
        close(other(x), net(x), 0)

    assert_twins(method, mlp(), data(16, 5), run)


def test_a_pickled_model_loads_without_the_package():
    net = mlp()
    size = len(pickle.dumps(net))
    with KFAC(net) as preconditioner:
        train(net, preconditioner, data(16, 5))
        net.zero_grad()
        saved = pickle.dumps(net)
    assert b"ekfac" not in saved
    assert len(saved) < size + 500
    assert list(net.state_dict()) == list(mlp().state_dict())


def test_a_model_that_holds_its_preconditioner_can_be_copied():
    net = mlp()
    net.preconditioner = KFAC(net)
    train(net, net.preconditioner, data(16, 5))
    for other in (copy.deepcopy(net), pickle.loads(pickle.dumps(net))):
        backward(other, torch.randn(4, 5))
        assert net.preconditioner.state_storage[net[0]].x is None
        with pytest.warns(UserWarning, match="on a copy"):
            other.preconditioner.step()


@every_class
@in_each_precision
def test_two_preconditioners_on_one_net(method):
    net = convnet()
    twin, other = copy.deepcopy(net), EKFAC(net, 1.0)

    def run(net, x):
        backward(net, x)
        other.step(update_params=False)

    assert_twins(method, net, data(16, 2, 4, 4), run, twin=twin)


@every_class
def test_a_gan(method):
    generator, critic = nn.Linear(6, 5), mlp()
    results = []
    for frozen in (False, True):
        nets = copy.deepcopy(generator), copy.deepcopy(critic)
        preconditioners, history = [method(net) for net in nets], []
        for noise in data(16, 6):
            nets[1].requires_grad_(True).zero_grad()
            loss_of(nets[1](nets[0](noise).detach())).backward()
            preconditioners[1].step()
            history.append(gradients(nets[1]))
            nets[1].requires_grad_(not frozen)
            nets[0].zero_grad()
            (-loss_of(nets[1](nets[0](2 * noise)))).backward()
            preconditioners[0].step()
            history.append(gradients(nets[0]))
        results.append(torch.cat(history))
    close(*results)


def live_tensors():
    gc.collect()
    return [item for item in gc.get_objects() if type(item) is torch.Tensor]


@pytest.mark.parametrize("action", ["step", "forward", "backward"])
def test_memory_is_flat(action):
    net, x = nn.Linear(5, 3), torch.randn(8, 5)
    preconditioner = EKFAC(net, update_freq=5, likelihood="gaussian")
    counts, _earlier = [], live_tensors()  # held, or other tests' would die in between
    for iterations in (10, 1000):
        for _ in range(iterations):
            net.zero_grad()
            loss = loss_of(net(x))
            if action != "forward":
                loss.backward()
            if action == "step":
                preconditioner.step()
        counts.append(len(live_tensors()))
    assert counts[0] == counts[1]


def test_activations_are_let_go_even_if_the_loss_is_kept():
    net = mlp()
    preconditioner = KFAC(net)
    loss = loss_of(net(torch.randn(8, 5)))
    loss.backward()
    kept = weakref.ref(preconditioner.state_storage[net[2]].x)
    preconditioner.step()
    assert kept() is None


@pytest.mark.parametrize("name", ["kfac", "ekfac-ra"])
def test_a_step_without_statistics_holds_no_activations(name):
    net = mlp()
    preconditioner = METHODS[name](net)
    train(net, preconditioner, data(16, 5, steps=1))
    backward(net, torch.randn(8, 5))
    assert all(s.x is None and s.gy is None for s in preconditioner.state_storage.values())


def test_an_input_that_was_overwritten_is_reported():
    net = mlp()
    preconditioner = KFAC(net)
    hidden = net[:2](torch.randn(8, 5))
    loss_of(net[2:](hidden)).backward()
    hidden.detach().zero_()
    with pytest.raises(ValueError, match="layer '2' was modified in place"):
        preconditioner.step()


@pytest.mark.parametrize("how", ["close", "with", "del"])
def test_hooks_are_removed(how):
    net = nn.TransformerEncoderLayer(5, 1, 4)
    preconditioner = EKFAC(net, likelihood="gaussian")
    train(net, preconditioner, data(4, 3, 5, steps=1))
    assert hooks_on(net)
    if how == "close":
        preconditioner.close()
    elif how == "with":
        with preconditioner:
            pass
    else:
        del preconditioner
    assert not hooks_on(net)


def test_only_torch_is_imported():
    program = "import sys, ekfac; assert not {'transformers', 'lightning'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("given", [False, True])
def test_a_misused_grad_scaler_is_noticed(given, float32):
    net, scaler = mlp(), torch.amp.GradScaler("cpu")
    preconditioner = EKFAC(net, ra=True, scaler=scaler if given else None)
    scaler.scale(loss_of(net(torch.randn(8, 5)))).backward()
    if not given:
        scaler.unscale_(torch.optim.SGD(net.parameters()))
    with pytest.raises(ValueError, match="unscale_" if given else "scaler="):
        preconditioner.step()


@every_class
def test_a_net_and_its_preconditioner_copied_together_work_apart(method):
    net, batches = mlp(), data(16, 5)
    preconditioner = method(net)
    train(net, preconditioner, batches[:1])
    copies = copy.deepcopy((net, preconditioner))
    close(train(*copies, batches), train(net, preconditioner, batches), 0)
