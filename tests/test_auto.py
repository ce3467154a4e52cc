"""AutoKFAC's steps, against its reference version and against AdamW."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from auto_nets import MODELS
from auto_nets import loss_of as fit_loss
from reference_autokfac import ReferenceAutoKFAC
from support import (
    assert_same_state,
    backward,
    break_linalg,
    close,
    convnet,
    data,
    gradients,
    hooks_on,
    loss_of,
    mlp,
    run,
    weights,
)
from torch import nn
from zoo import MAPS, Recurrent, inputs_for

from ekfac.optim import AutoKFAC


def fitting(net, x):
    fit_loss(net(x), x).backward()


def with_a_wide_layer():
    return nn.Sequential(nn.GroupNorm(1, 2), convnet(), nn.Linear(3, 70), nn.Linear(70, 3))


@pytest.mark.parametrize("lr", [2e-4, 0.02, 0.5])
@pytest.mark.parametrize("model", ["dense", "convolutional", "recurrent", "noiseless"])
def test_equals_the_reference(model, lr):
    """The rates are below the default, high enough for the floor, and too high for it."""
    net, draw = MODELS[model]()
    twin = copy.deepcopy(net)
    optimizer, reference = AutoKFAC(net.parameters(), lr), ReferenceAutoKFAC(twin.parameters(), lr)
    # Training amplifies rounding errors, so both take the same gradients.
    for _ in range(40):
        run(net, optimizer, [draw()], fitting)
        for ours, theirs in zip(net.parameters(), twin.parameters(), strict=True):
            theirs.grad = ours.grad.contiguous()
        reference.step()
        optimizer.param_groups[0]["lr"] = reference.lr = 0.98 * reference.lr
        close(weights(net), weights(twin), 1e-7)
    close(optimizer.stats()["calm"], float(reference.calm), 1e-6)


@pytest.mark.parametrize("model", ["dense", "convolutional", "recurrent"])
def test_the_net_changes_no_step_and_gets_no_hook(model):
    net, draw = MODELS[model]()
    twin, batches = copy.deepcopy(net), [draw() for _ in range(12)]
    optimizers = AutoKFAC(net), AutoKFAC(twin.parameters())
    close(*map(partial(run, batches=batches, loop=fitting), (net, twin), optimizers), 0)
    assert not hooks_on(net) + hooks_on(twin)


@pytest.mark.parametrize("given", [lambda net: net, nn.Module.parameters])
def test_steps_depend_on_the_gradients_alone(given):
    """So nothing of the passes gets past differential privacy's noise, or into a checkpoint."""
    net, ends = mlp(), []
    drawn = [[torch.randn_like(p) for p in net.parameters()] for _ in range(12)]
    for scale in (1, 100):
        optimizer = AutoKFAC(given(own := copy.deepcopy(net)))
        for released in drawn:
            backward(own, scale * torch.randn(8, 5))
            for parameter, gradient in zip(own.parameters(), released, strict=True):
                parameter.grad = gradient.clone()
            optimizer.step()
            close([p.grad for p in own.parameters()], released, 0)
        ends.append([weights(own), optimizer.state_dict()])
    assert_same_state(*ends)


@pytest.mark.parametrize("scale", [2.0**-10, 2.0**20])
def test_the_scale_of_the_loss_drops_out(scale):
    net, draw = MODELS["dense"]()
    twin, batches = copy.deepcopy(net), [draw() for _ in range(12)]
    scaled = run(
        net, AutoKFAC(net, eps=0), batches, lambda n, x: (scale * fit_loss(n(x), x)).backward()
    )
    close(scaled, run(twin, AutoKFAC(twin, eps=0), batches, fitting), 1e-12)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (partial(nn.Linear, 6, 6), (6,)),
        (partial(nn.Linear, 130, 130), (130,)),
        (partial(nn.Conv2d, 3, 3, 3, padding=1), (3, 4, 4)),
        (partial(nn.Conv1d, 4, 4, 3, padding=1, groups=2), (4, 5)),
    ],
)
def test_layers_that_are_alike_step_as_they_would_alone(make, sizes, monkeypatch):
    net, batches = nn.Sequential(make(), nn.Tanh(), make(), nn.Tanh(), make()), data(40, *sizes)
    twin = copy.deepcopy(net)
    together = run(net, AutoKFAC(net), batches)
    monkeypatch.setattr("ekfac.optim.autokfac.buckets._CPU_ELEMENTS", 1)
    monkeypatch.setattr("ekfac.optim.autokfac.buckets._ACCELERATOR_ELEMENTS", 1)
    close(together, run(twin, AutoKFAC(twin), batches), 1e-7)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MAPS)
def test_fits_every_type_of_layer(name):
    make, shape = MAPS[name]
    layer, teacher = make(), make()
    x, optimizer = inputs_for(layer, shape, 64), AutoKFAC(layer, include=layer, step_multiplier=30)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.96)
    before = F.mse_loss(layer(x), teacher(x))
    for _ in range(130):
        run(layer, optimizer, [x], lambda net, x: F.mse_loss(net(x), teacher(x)).backward())
        schedule.step()
    assert F.mse_loss(layer(x), teacher(x)) < 0.01 * before


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"momentum": 0.9},
        {"betas": (0.95, 0.9), "eps": 0.01},
        {"betas": (0.0, 0.5), "amsgrad": True},
        {"betas": (0.9, 0.999), "maximize": True},
    ],
)
@pytest.mark.parametrize("where", ["call", "group"])
def test_other_parameters_take_adams_step(options, where):
    """At this rate the floor sets their step, so it is AdamW's exactly."""
    net = nn.Sequential(nn.Embedding(6, 5), nn.LayerNorm((2, 5)), nn.PReLU(), Recurrent(5, 4))
    net.phase = nn.Parameter(torch.randn(3, 2, dtype=torch.complex128))
    for layer in net[:2]:  # The own rate of larger weights would be above the floor.
        nn.init.normal_(layer.weight, std=0.3)
    twin, batches = copy.deepcopy(net), torch.randint(6, (6, 8, 2))
    in_call, in_group = (options, {}) if where == "call" else ({}, options)
    groups = [{"params": net.parameters()} | in_group]
    optimizer = AutoKFAC(net, 0.1, params=groups, skip=Recurrent, **in_call)
    theirs = {"betas": (options.get("momentum", 0.8), 0.99)} | options
    theirs.pop("momentum", None)

    def loop(net, x):
        (loss_of(net(x)) + net.phase.sin().abs().sum()).backward()

    adamw = torch.optim.AdamW(twin.parameters(), 0.1, **theirs)
    close(run(net, optimizer, batches, loop), run(twin, adamw, batches, loop))
    assert len(optimizer.summary().skipped) == len(list(net.parameters()))


def test_every_parameter_moves_downhill():
    net = nn.Sequential(
        nn.Embedding(6, 4, sparse=True), nn.TransformerEncoderLayer(4, 2, 4), nn.LazyLinear(3)
    )
    optimizer, x = AutoKFAC(net), torch.randint(6, (8, 3))
    net(x)
    before = copy.deepcopy(net)
    run(net, optimizer, [x])
    for new, old in zip(net.parameters(), before.parameters(), strict=True):
        assert ((new - old) * new.grad.to_dense()).sum() < 0


def test_every_step_moves_every_weight_however_noisy_the_batches():
    optimizer = AutoKFAC(net := mlp(), weight_decay=0)
    for x in torch.randn(200, 2, 5):
        before = weights(net)
        run(net, optimizer, [x], lambda net, x: net(x).backward(torch.randn(2, 3)))
        assert (weights(net) != before).all()


@pytest.mark.parametrize("start", [0, 7])
@pytest.mark.parametrize("options", [{}, {"steps_per_epoch": 4}])
@pytest.mark.parametrize("shape", [(6, 5), (70, 5), (5, 2, 3, 3), (130, 140)])
def test_an_entry_whose_gradient_is_held_at_zero_only_decays(shape, options, start):
    weight, kept = nn.Parameter(torch.randn(shape)), torch.rand(shape) < 0.5
    optimizer = AutoKFAC([weight], 0.01, weight_decay=0.5, **options)
    for step in range(15):
        before = weight.detach().clone()
        weight.grad = torch.randn(shape) * (kept | (step < start))
        optimizer.step()
        if step >= start:
            assert torch.equal((weight - 0.995 * before).abs() > 1e-12, kept)


def test_groups_and_closures():
    net, (x,) = mlp(), data(16, 5, steps=1)
    twin = copy.deepcopy(net)
    optimizer = AutoKFAC(net, params=net[0].parameters())
    assert "no parameter group" in optimizer.summary().skipped["2.weight"]
    optimizer.add_param_group({"params": net[2].parameters()})

    def closure():
        backward(net, x)
        return 7

    assert optimizer.step(closure) == 7
    close(weights(net[4]), weights(twin[4]), 0)
    run(twin, AutoKFAC(twin), [x])
    close(gradients(net), gradients(twin), 0)
    close(weights(net[:3]), weights(twin[:3]))


def test_a_grad_scaler_needs_no_help(float32):
    net, batches = mlp(), data(16, 5, steps=5)
    twin = copy.deepcopy(net)
    scaler, optimizer = torch.amp.GradScaler("cpu", growth_interval=2), AutoKFAC(net)
    for x in [batches[0], batches[0] * math.inf, *batches[1:]]:
        optimizer.zero_grad()
        scaler.scale(loss_of(net(x))).backward()
        scaler.step(optimizer)
        scaler.update()
    close(weights(net), run(twin, AutoKFAC(twin), batches), 1e-6)


@pytest.mark.parametrize("given", [lambda net: net, nn.Module.parameters])
@pytest.mark.parametrize("when", [0, 2, 3])
def test_a_nan_batch_costs_one_batch(when, given):
    net, batches = convnet(), data(8, 2, 4, 4, steps=7)
    twin, spoilt = copy.deepcopy(net), [*batches[:when], batches[0] * math.nan, *batches[when:]]
    close(run(net, AutoKFAC(given(net)), spoilt), run(twin, AutoKFAC(given(twin)), batches), 0)


@pytest.mark.filterwarnings("ignore:the decomposition failed")
@pytest.mark.parametrize("scale", [0, 1e-30, 1e-20, 1e15])
@pytest.mark.parametrize("broken", [False, True])
def test_extreme_gradients_and_failed_decompositions_stay_finite(
    scale, broken, monkeypatch, float32
):
    net = with_a_wide_layer()
    optimizer, start = AutoKFAC(net), weights(net)
    if broken:
        break_linalg(monkeypatch, "nan")
    for factor in (scale, 1, scale):
        run(net, optimizer, data(8, 2, 4, 4), lambda n, x, f=factor: (f * loss_of(n(x))).backward())
    assert 0 < (weights(net) - start).abs().max() < 1
    optimizer.load_state_dict(optimizer.state_dict())  # which refuses anything not finite


def test_a_failed_refresh_keeps_the_old_basis(monkeypatch):
    net, batches = nn.Sequential(nn.Linear(70, 3)), data(16, 70, steps=2)
    optimizer = AutoKFAC(net)

    def bases():
        return [optimizer.state_dict()["state"][0][f"{side}_vectors"] for side in ("left", "right")]

    run(net, optimizer, batches[:1])
    before = bases()
    break_linalg(monkeypatch, "nan")
    with pytest.warns(RuntimeWarning, match=r"parameter '0\.weight'"):
        assert run(net, optimizer, batches[1:]).isfinite().all()
    close(bases(), before, 0)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eps", -1),
        ("lr", -1),
        ("momentum", 1),
        ("weight_decay", math.nan),
        ("betas", 0),
        ("betas", (0.9, 1)),
        ("amsgrad", "yes"),
        ("differentiable", True),
        ("step_multiplier", -1),
        ("steps_per_epoch", 0),
        ("average", "yes"),
        ("update_freq", 0),
        ("skip", "head"),
        ("likelihood", "gaussian"),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        AutoKFAC(mlp(), **{name: value})


@pytest.mark.parametrize(
    "option", [{"skip": "0"}, {"only": []}, {"include": "0"}, {"average": True}]
)
def test_options_that_need_the_net_say_how_to_give_it(option):
    with pytest.raises(ValueError, match=r"AutoKFAC\(net, params="):
        AutoKFAC(mlp().parameters(), **option)


@pytest.mark.parametrize("arguments", [{}, {"net": [torch.zeros(2)], "params": [torch.zeros(2)]}])
def test_it_needs_one_source_of_parameters(arguments):
    with pytest.raises(TypeError, match="give the net"):
        AutoKFAC(**arguments)


@pytest.mark.parametrize("width", [100, 400])
def test_products_in_bfloat16_give_nearly_the_same_step(width, float32):
    """The factors are singular, and one input direction is far larger than the rest."""
    net = nn.Linear(width, 150, bias=False)
    twin, start, batches = copy.deepcopy(net), weights(net), [x + 3 for x in data(64, width)]
    ours = run(net, AutoKFAC(net, 3e-5, matmul_dtype=torch.bfloat16), batches) - start
    exact = run(twin, AutoKFAC(twin, 3e-5, matmul_dtype=torch.float32), batches) - start
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("how", ["autocast", "model"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_keeps_float32_state(how, dtype, float32):
    net, (x,) = convnet(), data(64, 2, 4, 4, steps=1)
    twin, start = copy.deepcopy(net), weights(net)
    net.to(dtype if how == "model" else torch.float32)
    optimizers = [AutoKFAC(each, step_multiplier=100) for each in (net, twin)]
    backward(twin, x)
    optimizers[1].step()
    with torch.autocast("cpu", dtype, enabled=how == "autocast"):
        backward(net, x.to(net[0].weight.dtype))
        optimizers[0].step()
    assert F.cosine_similarity(weights(net).float() - start, weights(twin) - start, 0) > 0.95
    assert {state["momentum"].dtype for state in optimizers[0].state.values()} == {torch.float32}
