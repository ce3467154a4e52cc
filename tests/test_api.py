"""The constructor's checks, the members of a preconditioner, and the released names."""

import copy
import inspect
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import moment
from support import (
    EPS,
    assert_same_state,
    backward,
    close,
    convnet,
    data,
    every_method,
    gradients,
    hooks_on,
    loss_of,
    mlp,
    train,
)
from torch import nn

import ekfac
from ekfac import EKFAC, KFAC, BaseKFAC


def test_the_public_names():
    assert set(ekfac.__all__) == {
        *("BaseKFAC", "KFAC", "EKFAC", "BaseState", "KFACState", "EKFACState"),
        *(
            "Curvature",
            "Index",
            "fit",
            "influence",
            "self_influence",
            "Laplace",
            "Layer",
            "register_layer",
            "optim",
        ),
    }
    assert set(ekfac.optim.__all__) == {"AutoKFAC", "SGLD"}


def test_the_version_is_the_one_to_cite():
    citation = Path(__file__).parents[1] / "CITATION.cff"
    assert f"\nversion: {ekfac.__version__}\n" in citation.read_text()


@pytest.mark.parametrize("kind", [BaseKFAC, KFAC, EKFAC])
def test_the_signature_shows_every_option(kind):
    parameters = inspect.signature(kind).parameters
    assert list(parameters)[:6] == ["net", "eps", "sua", "update_freq", "alpha", "constraint_norm"]
    assert parameters["max_factor_dim"].default == 8192
    assert parameters["stats_freq"].kind is inspect.Parameter.KEYWORD_ONLY


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("eps", value) for value in (0, -1, math.inf, math.nan, "0.1", None)],
        *[("update_freq", value) for value in (0, 1.5, True)],
        *[("alpha", value) for value in (0, -0.1, 1.1, math.nan)],
        *[("skip", value) for value in ("nothing.*", nn.Conv2d, nn.Linear(1, 1), 3)],
        *[("include", value) for value in (["nothing"], nn.Tanh)],
        ("stats_freq", 0),
        ("sua", "yes"),
        ("max_fisher_norm", 0),
        ("max_factor_dim", 0),
        ("likelihood", "poisson"),
        ("loss_reduction", "none"),
        ("matmul_dtype", torch.int8),
        ("scaler", 2.0),
        ("process_group", True),
        ("damping", 0.1),
    ],
)
def test_a_bad_option_is_named_and_leaves_no_hook(kind, name, value):
    net = mlp()
    with pytest.raises((TypeError, ValueError), match=name):
        kind(net, **{name: value})
    assert not hooks_on(net)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda net: KFAC(net, 0.1, False, True), TypeError, "pi="),
        (lambda net: EKFAC(net, 0.1, False, True, 50), TypeError, "ra="),
        (lambda net: EKFAC(net, alpha=0.75), ValueError, "ra=True"),
        (lambda net: EKFAC(net, ra=True, alpha=2), ValueError, "alpha"),
        (lambda net: KFAC(net, ra=True), TypeError, "unknown option ra"),
        (lambda net: KFAC(net, constraint_norm=True, max_fisher_norm=1), ValueError, "only one"),
        (lambda net: KFAC(net[1], likelihood="gaussian"), ValueError, "no supported layer"),
        (lambda net: KFAC(net, skip=nn.Linear), ValueError, "no supported layer"),
        (lambda net: KFAC(net.parameters()), TypeError, "net must be"),
        (lambda net: BaseKFAC(net, state_type=dict), TypeError, "state_type"),
        (lambda net: ekfac.register_layer(nn.GRU, ekfac.Layer), TypeError, "input_rows"),
        (lambda net: ekfac.register_layer(net, ekfac.Layer), TypeError, "module_type"),
    ],
)
def test_misuse_says_the_cure(build, error, message):
    net = mlp()
    with pytest.raises(error, match=message):
        build(net)
    assert not hooks_on(net)


def test_data_parallel_is_refused_on_several_devices():
    wrapped = nn.DataParallel(mlp())
    assert list(KFAC(wrapped).summary().layers) == ["0", "2", "4"]
    wrapped.device_ids = [0, 1]
    with pytest.raises(ValueError, match="DistributedDataParallel"):
        KFAC(wrapped)


@every_method
def test_step_before_backward_does_nothing(method):
    preconditioner = method(mlp())
    before = preconditioner.state_dict()
    preconditioner.step()
    assert_same_state(preconditioner.state_dict(), before)


def test_the_base_class_records_and_leaves_the_gradient():
    net, x = convnet(), torch.randn(6, 2, 4, 4)
    preconditioner = BaseKFAC(net, constraint_norm=True)
    hidden = net[0](x)
    hidden.retain_grad()
    loss_of(net[1:](hidden)).backward()
    state, before = preconditioner.state_storage[net[0]], gradients(net)
    close(state.x, x, 0)
    close(state.gy, 6 * hidden.grad)
    assert state.num_locations == 16
    preconditioner.step()
    close(gradients(net), before, 0)
    assert (state.x, state.gy, state.num_locations) == (None, None, 16)


def test_the_shapes_of_the_states():
    net = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Conv2d(4, 6, 2, groups=2))
    preconditioners = KFAC(net), EKFAC(net), EKFAC(net, sua=True)
    backward(net, torch.randn(8, 2, 5, 5))
    for preconditioner in preconditioners:
        preconditioner.step(update_params=False)
    (plain, grouped), (eigen, _), (sua, _) = (p.state_storage.values() for p in preconditioners)
    assert (plain.xxt.shape, plain.iggt.shape) == ((19, 19), (4, 4))
    assert (grouped.ixxt.shape, grouped.ggt.shape) == ((2, 9, 9), (2, 3, 3))
    assert (eigen.kfe_x.shape, eigen.kfe_gy.shape, eigen.m2.shape) == ((19, 19), (4, 4), (4, 19))
    assert sua.m2.shape == (4, 3, 3, 3)


@every_method
def test_the_two_halves_of_a_step(method):
    net, (x, other) = mlp(), data(16, 5, steps=2)
    twin = copy.deepcopy(net)
    preconditioner = method(net)
    backward(net, x)
    raw = gradients(net)
    preconditioner.step(update_params=False)
    close(gradients(net), raw, 0)
    before = preconditioner.state_dict()
    copies = preconditioner.calc_grad([p.grad for p in net.parameters()])
    close(gradients(net), raw, 0)
    preconditioner.step(update_stats=False)
    close(gradients(net), train(twin, method(twin), [x]))
    close(gradients(net), torch.cat([t.flatten() for t in copies]))
    backward(net, other)
    preconditioner.step(update_stats=False)
    assert_same_state(preconditioner.state_dict(), before)


def test_calc_grad_checks_its_input():
    net = mlp()
    preconditioner = KFAC(net)
    train(net, preconditioner, data(8, 5))
    assert preconditioner.calc_grad([None] * 6) == [None] * 6
    with pytest.raises(ValueError, match="has 1 entries"):
        preconditioner.calc_grad([None])
    with pytest.raises(ValueError, match=r"0\.weight"):
        preconditioner.calc_grad([torch.zeros(1)] * 6)


def input_factor(x):
    return moment(F.pad(x, (0, 1), value=1))


@pytest.mark.parametrize(("alpha", "refreshed_on"), [(1, 2), (0.999, 1)])
def test_force_refreshes_now_if_recorded_and_else_next(alpha, refreshed_on):
    net = nn.Linear(5, 3)
    preconditioner = KFAC(net, update_freq=100, alpha=alpha)
    inverses = [torch.zeros(6, 6)]
    for step, x in enumerate(data(8, 5)):
        net.zero_grad()
        backward(net, x)
        preconditioner.step(force=step == 1)
        inverses.append(preconditioner.state_storage[net].ixxt)
        assert torch.equal(*inverses[-2:]) == (step not in (0, refreshed_on))


def test_track():
    net, (x, other) = nn.Linear(5, 3), data(8, 5, steps=2)
    preconditioner = KFAC(net)
    assert preconditioner.track
    preconditioner.track.disable()
    with preconditioner.track():
        backward(net, x)
    assert not preconditioner.track
    preconditioner.step()
    train(net, preconditioner, [other])
    close(preconditioner.state_storage[net].xxt, input_factor(x))
    preconditioner.track.enable()
    train(net, preconditioner, [other])
    close(preconditioner.state_storage[net].xxt, input_factor(other))


@every_method
def test_reset(method):
    net = mlp()
    preconditioner = method(net)
    train(net, preconditioner, data(16, 5, steps=1, seed=5))
    preconditioner.reset()
    twin, batches = copy.deepcopy(net), data(16, 5)
    close(train(net, preconditioner, batches), train(twin, method(twin), batches), 0)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_options_may_be_assigned(kind):
    net = mlp()
    preconditioner = kind(net, update_freq=50)
    train(net, preconditioner, data(16, 5, steps=1))
    preconditioner.eps, preconditioner.update_freq, preconditioner.max_fisher_norm = EPS, 1, 0.1
    with pytest.raises(ValueError, match="eps"):
        preconditioner.eps = -1
    with pytest.raises(AttributeError, match="sua"):
        preconditioner.sua = True
    twin, batches = copy.deepcopy(net), data(16, 5)
    expected = train(twin, kind(twin, EPS, max_fisher_norm=0.1), batches)
    close(train(net, preconditioner, batches), expected)


@pytest.mark.parametrize("limit", [0.01, 1000])
def test_max_fisher_norm_only_clips(limit):
    net = mlp()
    free, clipped = KFAC(net, EPS), KFAC(net, EPS, max_fisher_norm=limit)
    backward(net, torch.randn(16, 5))
    free.step(update_params=False)
    raw = gradients(net)
    result = torch.cat([t.flatten() for t in free.calc_grad(p.grad for p in net.parameters())])
    clipped.step()
    close(gradients(net), result * min(1, limit / (raw @ result).sqrt()))


def test_gradients_are_written_in_place():
    net, x = convnet().to(memory_format=torch.channels_last), torch.randn(8, 2, 4, 4)
    preconditioner = EKFAC(net, constraint_norm=True)
    backward(net, x)
    before = [(p.grad.data_ptr(), p.grad.stride()) for p in net.parameters()]
    twin, raw = copy.deepcopy(net), gradients(net)
    preconditioner.step()
    assert not torch.allclose(gradients(net), raw)
    reference = EKFAC(twin, constraint_norm=True)
    twin.zero_grad()
    backward(twin, x)
    reference.step()
    close(gradients(net), gradients(twin), 0)
    assert before == [(p.grad.data_ptr(), p.grad.stride()) for p in net.parameters()]


@every_method
def test_summary_gives_the_bytes_in_advance(method):
    net = nn.Sequential(nn.BatchNorm2d(2), convnet())
    preconditioner = method(net, max_factor_dim=10)
    summary = preconditioner.summary()
    train(net, preconditioner, data(8, 2, 4, 4))
    for name, layer in preconditioner.state_dict()["layers"].items():
        assert summary.layers[name].bytes == sum(t.nbytes for t in layer["tensors"].values())
    assert str(summary).startswith("Weights: 110 (96.5%) are preconditioned, 4 (3.5%) keep their")
    assert "19 diagonal" in str(summary)
    assert "0.weight: BatchNorm2d is preconditioned only if include= names it" in str(summary)


def mobilenet():
    layers = [nn.Conv2d(1, 8, 3, padding=1)]
    for _ in range(2):
        layers += [nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8)]
        layers += [nn.ReLU6(inplace=True), nn.Conv2d(8, 8, 1), nn.ReLU6(inplace=True)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(8 * 16, 4))


@pytest.mark.parametrize(
    ("build", "rate"),
    [
        (lambda net: EKFAC(net, 0.1, update_freq=100), 0.05),
        (lambda net: EKFAC(net, 0.0005, sua=True, ra=True, update_freq=50, alpha=0.75), 0.005),
        (lambda net: KFAC(net, 0.1, update_freq=10), 0.05),
    ],
)
def test_settings_that_break_other_libraries_train(build, rate, float32):
    net, patterns = mobilenet(), torch.randn(4, 1, 4, 4)
    preconditioner, optimizer = build(net), torch.optim.SGD(net.parameters(), rate)
    for _ in range(110):
        labels = torch.randint(4, (32,))
        optimizer.zero_grad()
        loss = F.cross_entropy(net(patterns[labels] + 0.3 * torch.randn(32, 1, 4, 4)), labels)
        loss.backward()
        preconditioner.step()
        optimizer.step()
    assert loss < 0.1
