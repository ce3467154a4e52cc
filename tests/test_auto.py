"""AutoKFAC: its formula, and its duties as an optimiser."""

import copy
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from loops import LOOPS
from oracle import as_matrices, moment, rows_of
from support import (
    assert_same_state,
    backward,
    break_linalg,
    close,
    convnet,
    data,
    full_step,
    gradients,
    hooks_on,
    loss_of,
    mlp,
    run,
    schedule,
    size_of,
    through_a_file,
    unlimited,
    weights,
)
from torch import nn
from zoo import MAPS, Recurrent, inputs_for

from ekfac.linalg.noise import fixed_noise, probes
from ekfac.optim import AutoKFAC


def with_a_wide_layer():
    return nn.Sequential(nn.GroupNorm(1, 2), convnet(), nn.Linear(3, 310), nn.Linear(310, 3))


def power(factor, exponent, damping):
    values, vectors = torch.linalg.eigh(factor)
    return vectors * (values + damping) ** exponent @ vectors.T


def expected_update(momentum, G, A, damping=1e-4, output_power=1 / 8):
    """The formula by singular values, at a root mean square of 1."""
    before, after = power(G, -output_power, damping), power(A, -0.25, damping)
    left, values, right = torch.linalg.svd(before @ momentum @ after, full_matrices=False)
    values = values / values.norm(4)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    update = before @ (left * values @ right) @ after
    return update / update.square().mean().sqrt()


def normalised(factor):
    return factor / factor.diag().mean()


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("source", ["activations", "gradients"])
@pytest.mark.parametrize("name", [name for name in MAPS if "embedding" not in name])
def test_follows_its_formula(name, source, monkeypatch):
    make, shape = MAPS[name]
    layer = make()
    if getattr(layer, "bias", None) is not None:
        layer.bias.requires_grad_(False)
    plain, optimizer = copy.deepcopy(layer), unlimited(layer, momentum=0.7)
    monkeypatch.setattr("ekfac.optim.autokfac.step_size._CALMING_RATE", 0)  # a lone weight jumps
    momenta, factors, damping = {}, {}, 1e-4 if source == "activations" else 1e-2
    for step in range(4):  # the last is no refresh
        x = inputs_for(layer, shape)
        g, expected = (
            torch.randn(plain(x).shape),
            as_matrices(layer, layer.weight, None).detach().clone(),
        )
        if step < 3:
            measured = expected.clone()
        size = full_step(measured, measured.shape[-1], step + 1)
        for group, rows in enumerate(rows_of(plain, x, g)):
            W = rows.examples.mean(0)
            new = (
                (moment(rows.g), moment(rows.a)) if source == "activations" else (W @ W.T, W.T @ W)
            )
            new = list(map(normalised, new))
            if step < 3:
                pairs = zip(new, factors.get(group, new), strict=True)
                factors[group] = [0.4 * factor + 0.6 * old for factor, old in pairs]
            momenta[group] = 0.7 * momenta.get(group, 0) + 0.3 * W
            ahead = 0.3 * W + 0.7 * momenta[group]
            rest = min(1, 4 * W.norm() / ahead.norm())
            expected[group] -= size * rest * expected_update(ahead, *factors[group], damping)
        call = layer if source == "activations" else layer.forward  # which no hook sees
        run(layer, optimizer, [x], lambda net, x, g=g, call=call: call(x).backward(g / len(x)))
        close(as_matrices(layer, layer.weight, None), expected)


def test_a_calmer_run_takes_a_fuller_root(monkeypatch):
    layer, x, g = nn.Linear(5, 4, False), torch.randn(20, 5), torch.randn(20, 4)
    state = (optimizer := unlimited(layer)).state_dict()
    state["param_groups"][0]["ekfac"]["pace"]["calm"] = 0.2
    optimizer.load_state_dict(state)
    monkeypatch.setattr("ekfac.optim.autokfac.step_size._CALMING_RATE", 0)
    update = expected_update(g.T @ x, normalised(moment(g)), normalised(moment(x)), 2e-5, 0.225)
    expected = layer.weight.detach() - 0.2 * full_step(layer.weight, 5) * update
    run(layer, optimizer, [x], lambda net, x: net(x).backward(g))
    close(layer.weight, expected)


def with_leading_directions(factor, guess, iterations):
    """The 32 leading vectors, and the dense factor whose other eigenvalues are all alike."""
    span = torch.linalg.qr(torch.linalg.matrix_power(factor, iterations) @ guess).Q
    inside = span @ span.T
    kept, width = inside @ factor @ inside, len(factor)
    return span, kept + (width - kept.trace()) / (width - 32) * (torch.eye(width) - inside)


def test_wide_sides_keep_their_leading_directions():
    layer = nn.Linear(310, 320, bias=False)
    optimizer, sides = unlimited(layer, momentum=0), [None, None]
    for step in range(1, 4):
        x, g = torch.randn(1250, 310), torch.randn(1250, 320)
        for side, rows in enumerate((g, x)):
            factor = normalised(moment(rows[:, None]))
            ties = torch.linspace(0, 1e-4, len(factor)).diag()
            if sides[side] is None:
                guess = fixed_noise(1, len(factor), 32)[0].to(factor)
                sides[side] = with_leading_directions(factor + ties, guess, 4)
            else:
                guess, old = sides[side]
                sides[side] = with_leading_directions(0.4 * factor + 0.6 * old + ties, guess, 2)
        update = expected_update(g.T @ x, sides[0][1], sides[1][1])
        expected = layer.weight.detach() - full_step(layer.weight, 310, step) * update
        run(layer, optimizer, [x], lambda net, x, g=g: net(x).backward(g))
        close(layer.weight, expected)


@pytest.mark.parametrize(("inputs", "outputs"), [(130, 140), (140, 130)])
def test_few_rows_lower_only_the_largest_singular_values(inputs, outputs):
    """With fewer rows than probes the estimate is exact, up to its ridge."""
    layer, x, g = nn.Linear(inputs, outputs, False), torch.randn(6, inputs), torch.randn(6, outputs)
    G, A = (power(normalised(moment(rows)), -p, 1e-4) for rows, p in [(g, 0.25), (x, 0.5)])
    whitened = G @ g.T @ x @ A
    left, values, right = torch.linalg.svd(whitened, full_matrices=False)
    drawn = probes(16, outputs, x.dtype, x.device)[0]
    knee = (drawn @ whitened @ whitened.T).norm() / 4 / 72
    update = left * values * (1 + 11 * knee / (values**2 + knee)) @ right
    expected = layer.weight.detach() - full_step(layer.weight, inputs) * update / size_of(update)
    run(layer, unlimited(layer), [x], lambda net, x: net(x).backward(g))
    close(layer.weight, expected, 5e-6)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (partial(nn.Linear, 6, 6), (6,)),
        (partial(nn.Linear, 310, 310), (310,)),
        (partial(nn.Conv2d, 3, 3, 3, padding=1), (3, 4, 4)),
        (partial(nn.Conv1d, 4, 4, 3, padding=1, groups=2), (4, 5)),
        (partial(nn.Conv1d, 310, 310, 1, bias=False), (310, 3)),
        (partial(nn.TransformerEncoderLayer, 4, 2, 4, 0.0, batch_first=True), (3, 4)),
    ],
)
def test_layers_that_are_alike_step_as_they_would_alone(make, sizes, monkeypatch):
    net, batches = nn.Sequential(make(), nn.Tanh(), make(), nn.Tanh(), make()), data(40, *sizes)
    twin = copy.deepcopy(net)
    together = run(net, AutoKFAC(net), batches)
    monkeypatch.setattr("ekfac.optim.autokfac.plan._CPU_ELEMENTS", 0)
    monkeypatch.setattr("ekfac.optim.autokfac.plan._ACCELERATOR_ELEMENTS", 0)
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


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("loop", LOOPS)
def test_loops_with_singular_factors(loop):
    # The hidden layers are wider than the batch, so the factors are singular.
    layers = nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 310), nn.Tanh(), nn.Linear(310, 3)
    net = nn.Sequential(*layers)
    twin, batches = copy.deepcopy(net), data(16, 5, steps=6)
    close(run(net, AutoKFAC(net), batches, LOOPS[loop]), run(twin, AutoKFAC(twin), batches))


@pytest.mark.parametrize(("fan_in", "size"), [(100, 7e-4), (1024, 7e-3 / 32), (6400, 7e-3 / 80)])
def test_wide_layers_take_smaller_steps_and_lopsided_ones_no_basis(fan_in, size, float32):
    layer = nn.Linear(fan_in, 3, bias=False)
    nn.init.normal_(layer.weight, std=fan_in**-0.5)
    optimizer, start = unlimited(layer, matmul_dtype=torch.float32), weights(layer)
    close(size_of(run(layer, optimizer, data(8, fan_in, steps=1)) - start) / size, 1.0, 1e-4)
    assert len(optimizer.summary().layers["Linear"].input_factor) == (2 if fan_in > 4608 else 3)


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
    net = nn.Sequential(nn.Embedding(6, 5), nn.LayerNorm((2, 5)), nn.PReLU(), Recurrent(5, 4))
    nn.init.normal_(net[0].weight, std=0.02)  # a large table takes larger steps
    twin, batches = copy.deepcopy(net), torch.randint(6, (12, 8, 2))
    in_call, in_group = (options, {}) if where == "call" else ({}, options)
    groups = [{"params": net.parameters()} | in_group]
    optimizer = AutoKFAC(net, params=groups, weight_decay=4.0, skip=Recurrent, **in_call)
    theirs = {"betas": (options.get("momentum", 0.8), 0.99)} | options
    theirs.pop("momentum", None)
    adam = torch.optim.AdamW(twin.parameters(), **theirs)
    for step, x in enumerate(batches, start=1):
        rate = 0.042 * schedule(step)
        adam.param_groups[0].update(lr=rate, weight_decay=4e-3 / rate)
        close(run(net, optimizer, [x]), run(twin, adam, [x]))
    assert len(optimizer.summary().skipped) == len(list(net.parameters()))


def test_updates_every_parameter():
    net = nn.Sequential(
        nn.Embedding(6, 4, sparse=True), nn.TransformerEncoderLayer(4, 2, 4), nn.LazyLinear(3)
    )
    optimizer, x = AutoKFAC(net), torch.randint(6, (8, 3))
    net(x)
    before = copy.deepcopy(net)
    run(net, optimizer, [x])
    assert all((p != q).any() for p, q in zip(net.parameters(), before.parameters(), strict=True))


def test_groups_schedulers_closures_and_weight_decay():
    net, (x,) = mlp(), data(16, 5, steps=1)
    twin, start = copy.deepcopy(net), copy.deepcopy(net)
    groups = [
        {"params": [net[0].weight], "weight_decay": 2000.0},
        {"params": [net[0].bias], "lr": 3e-5},
    ]
    optimizer = unlimited(net, params=groups)
    assert "no parameter group" in optimizer.summary().skipped["2.weight"]
    optimizer.add_param_group({"params": net[2].parameters()})
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)

    def closure():
        backward(net, x)
        return 7

    assert optimizer.step(closure) == 7
    run(twin, unlimited(twin), [x])
    close(gradients(net), gradients(twin), 0)
    for name, share, decay in [
        ("0.weight", 0.5, 0.01),
        ("0.bias", 1.5, 0),
        ("2.bias", 0.5, 0),
        ("4.bias", 0, 0),
    ]:
        mine, plain, first = (model.get_parameter(name) for model in (net, twin, start))
        close(mine, first * (1 - decay) + share * (plain - first))


def test_a_grad_scaler_needs_no_help(float32, device):
    net, batches = mlp(), data(16, 5, steps=5)
    twin = copy.deepcopy(net)
    scaler, optimizer = torch.amp.GradScaler(device.type, growth_interval=2), AutoKFAC(net)
    for x in [batches[0], batches[0] * math.inf, *batches[1:]]:
        optimizer.zero_grad()
        scaler.scale(loss_of(net(x))).backward()
        scaler.step(optimizer)
        scaler.update()
    close(weights(net), run(twin, AutoKFAC(twin), batches), 1e-6)


@pytest.mark.parametrize("stop", [0, 1, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_bit_for_bit(stop, dtype):
    net = with_a_wide_layer().to(dtype)
    batches = [x.to(dtype) for x in data(16, 2, 4, 4, steps=10)]
    optimizer = AutoKFAC(net, likelihood="categorical", matmul_dtype=dtype)
    run(net, optimizer, batches[:stop])
    twin, saved = copy.deepcopy(net), optimizer.state_dict()
    expected = run(net, optimizer, batches[stop:])
    resumed = AutoKFAC(twin, 0.5, likelihood="categorical", matmul_dtype=dtype)
    resumed.load_state_dict(through_a_file(saved))
    close(run(twin, resumed, batches[stop:]), expected, 0)
    assert {state["momentum"].dtype for state in resumed.state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["state"][2]["momentum"].fill_(math.nan), r"2\.weight"),
        (lambda state: state["state"][2].pop("momentum"), r"2\.weight"),
        (lambda state: state["state"].pop(2), r"2\.weight"),
        (lambda state: state["param_groups"][0].pop("ekfac"), "another kind"),
        (lambda state: state["param_groups"][0]["ekfac"].update(version=4), "version 4"),
        (lambda state: state["param_groups"][0]["ekfac"].update(age=-2), "age"),
        (lambda state: state["param_groups"][0]["ekfac"].update(seen='{"a": [1, 2, 3]}'), "seen"),
        (lambda state: state["param_groups"][0].update(peak=-1), "peak"),
        (lambda state: state["param_groups"][0].pop("cohort"), "cohort"),
        (lambda state: state["param_groups"][0]["ekfac"]["pace"].update(calm=0), "calm"),
        (lambda state: state["state"][2].pop("average"), r"2\.weight"),
        (lambda state: state["param_groups"][0]["params"].pop(), "sizes"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    net = mlp()
    optimizer = AutoKFAC(net)
    state = optimizer.state_dict()
    damage(state)
    run(net, optimizer, data(8, 5))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), before)


def test_a_state_without_the_nets_averaged_buffers_is_refused():
    optimizer = AutoKFAC(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    state = optimizer.state_dict()
    del state["param_groups"][0]["ekfac"]["buffers"]
    with pytest.raises(ValueError, match="buffers"):
        optimizer.load_state_dict(state)


@pytest.mark.parametrize("when", [0, 2, 3])
def test_a_nan_batch_costs_one_batch(when):
    net, batches = convnet(), data(8, 2, 4, 4)
    twin, spoilt = copy.deepcopy(net), [*batches[:when], batches[0] * math.nan, *batches[when:]]
    close(run(net, AutoKFAC(net), spoilt), run(twin, AutoKFAC(twin), batches), 0)


@pytest.mark.filterwarnings("ignore:the decomposition of layer")
@pytest.mark.parametrize("scale", [0, 1e-30, 1e15])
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


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("eps", -1),
        ("lr", -1),
        ("momentum", 1),
        ("weight_decay", math.nan),
        ("likelihood", "x"),
        ("betas", 0),
        ("betas", (0.9, 1)),
        ("amsgrad", "yes"),
        ("differentiable", True),
        ("step_multiplier", -1),
    ],
)
def test_a_bad_option_is_named(name, value):
    net = mlp()
    with pytest.raises((TypeError, ValueError), match=name):
        AutoKFAC(net, **{name: value})
    assert not hooks_on(net)


@pytest.mark.parametrize("width", [200, 400])
def test_products_in_bfloat16_give_nearly_the_same_step(width, float32):
    """The factors are singular, and one input direction is far larger than the rest."""
    net = nn.Linear(width, 150, bias=False)
    twin, start, batches = copy.deepcopy(net), weights(net), [x + 3 for x in data(64, width)]
    ours = run(net, AutoKFAC(net, 3e-5, matmul_dtype=torch.bfloat16), batches) - start
    exact = run(twin, AutoKFAC(twin, 3e-5, matmul_dtype=torch.float32), batches) - start
    assert 0 < (ours - exact).norm() < 0.1 * exact.norm()


def test_a_convolutions_state_is_two_copies_and_its_patches_basis():
    optimizer = AutoKFAC(nn.Conv2d(2, 3, 3, bias=False))
    assert sum(t.numel() for t in optimizer.state_dict()["state"][0].values()) == 2 * 54 + 1
    assert optimizer.summary().bytes == 8 * (18 * 19 + 3 * 4)


@pytest.mark.parametrize("make", [mlp, partial(nn.TransformerEncoderLayer, 16, 2, 32)])
def test_the_state_of_dense_layers_is_no_larger_than_soaps(make):
    """SOAP keeps two moments for each parameter, and two square matrices for each axis."""
    net = make()
    soap = sum(
        2 * p.numel() + (p.ndim > 1) * 2 * sum(n * n for n in p.shape) for p in net.parameters()
    )
    optimizer = AutoKFAC(net)
    tensors = [t for entry in optimizer.state_dict()["state"].values() for t in entry.values()]
    assert sum(t.numel() for t in tensors) + optimizer.summary().bytes / 8 <= soap
