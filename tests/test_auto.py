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
    gradients,
    hooks_on,
    loss_of,
    mlp,
    through_a_file,
    weights,
)
from torch import nn
from zoo import MAPS, Recurrent, Standardised, inputs_for

from ekfac.linalg.noise import fixed_noise
from ekfac.optim import AutoKFAC


def run(net, optimizer, batches, loop=backward):
    for x in batches:
        optimizer.zero_grad()
        loop(net, x)
        optimizer.step()
    return weights(net)


def with_a_wide_layer():
    return nn.Sequential(nn.GroupNorm(1, 2), convnet(), nn.Linear(3, 260), nn.Linear(260, 3))


def matrix_of(layer):
    return as_matrices(layer, layer.weight, layer.bias).detach()[0]


def whitened(rotated, table):
    scale = (table / table.mean() + 1e-4) ** -0.25
    left, values, right = torch.linalg.svd(scale * rotated, full_matrices=False)
    values = values / values.norm(4)
    for _ in range(2):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    return scale * (left * values @ right)


def test_follows_its_formula():
    layer = nn.Linear(4, 3)
    optimizer = AutoKFAC(layer, 0.03, momentum=0.7)
    momentum, table, factors = 0, 0, None
    for step, (x, g) in enumerate(zip(data(9, 4), data(9, 3, seed=2), strict=True), start=1):
        (rows,) = rows_of(nn.Linear(4, 3), x, g)
        if step < 4:
            new = [moment(rows.g), moment(rows.a)]
            new = [f / f.diag().mean() + torch.linspace(0, 1e-4, len(f)).diag() for f in new]
            factors = [0.4 * f + 0.6 * old for f, old in zip(new, factors or new, strict=True)]
        Qg, Qa = (torch.linalg.eigh(factor)[1] for factor in factors)
        gradient = rows.examples.mean(0)
        momentum = 0.7 * momentum + 0.3 * gradient
        rotated = Qg.T @ (0.3 * gradient + 0.7 * momentum) @ Qa
        table += (rotated**2 - table) / step
        update = Qg @ whitened(rotated, table) @ Qa.T
        expected = matrix_of(layer) - 0.01 * update / update.square().mean().sqrt()
        run(layer, optimizer, [x], lambda net, x, g=g: net(x).backward(g / 9))
        close(matrix_of(layer), expected)


def frame(factor, guess, iterations):
    """Dense: the projector off the 32 leading directions, and then those directions."""
    span = torch.linalg.qr(torch.linalg.matrix_power(factor, iterations) @ guess).Q
    values, turn = torch.linalg.eigh(span.T @ factor @ span)
    vectors = span @ turn
    return values, vectors, torch.cat([torch.eye(len(factor)) - vectors @ vectors.T, vectors], 1)


def test_wide_sides_keep_their_leading_directions():
    layer = nn.Linear(260, 270, bias=False)
    optimizer, table = AutoKFAC(layer, 0.03, momentum=0), 0
    olds = [None, None]
    for step in (1, 2, 3):
        x, g = torch.randn(90, 260), torch.randn(90, 270)
        frames = []
        for side, rows in enumerate((g, x)):
            factor = moment(rows[:, None])
            factor = factor / factor.diag().mean() + torch.linspace(0, 1e-4, len(factor)).diag()
            if step == 1:
                *olds[side], dense = frame(factor, fixed_noise(1, len(factor), 32)[0], 4)
            else:
                values, vectors = olds[side]
                factor = 0.4 * factor + 0.6 * (vectors * values) @ vectors.T
                *olds[side], dense = frame(factor, vectors, 2)
            frames.append(dense)
        rotated = frames[0].T @ g.T @ x @ frames[1]
        table += (rotated**2 - table) / step
        update = frames[0] @ whitened(rotated, table) @ frames[1].T
        size = 0.01 * math.sqrt(256 / 260)
        expected = matrix_of(layer) - size * update / update.square().mean().sqrt()
        run(layer, optimizer, [x], lambda net, x, g=g: net(x).backward(g))
        close(matrix_of(layer), expected)


@pytest.mark.parametrize(
    ("make", "sizes"),
    [
        (partial(nn.Linear, 6, 6), (6,)),
        (partial(nn.Linear, 260, 260), (260,)),
        (partial(nn.Conv2d, 3, 3, 3, padding=1), (3, 4, 4)),
        (partial(nn.Conv1d, 4, 4, 3, padding=1, groups=2), (4, 5)),
        (partial(nn.Conv1d, 260, 260, 1, bias=False), (260, 3)),
        (partial(nn.TransformerEncoderLayer, 4, 2, 4, 0.0, batch_first=True), (3, 4)),
    ],
)
def test_layers_that_are_alike_step_as_they_would_alone(make, sizes, monkeypatch):
    net, batches = nn.Sequential(make(), nn.Tanh(), make(), nn.Tanh(), make()), data(40, *sizes)
    twin = copy.deepcopy(net)
    together = run(net, AutoKFAC(net), batches)
    monkeypatch.setattr("ekfac.engine.rewrite._STACK_ELEMENTS", 0)
    close(together, run(twin, AutoKFAC(twin), batches), 1e-7)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", MAPS)
def test_fits_every_type_of_layer(name):
    make, shape = MAPS[name]
    layer, teacher = make(), make()
    x, optimizer = inputs_for(layer, shape, 64), AutoKFAC(layer, 0.6, include=layer)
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
    layers = nn.Linear(5, 20), nn.Tanh(), nn.Linear(20, 260), nn.Tanh(), nn.Linear(260, 3)
    net = nn.Sequential(*layers)
    twin, batches = copy.deepcopy(net), data(16, 5, steps=6)
    close(run(net, AutoKFAC(net), batches, LOOPS[loop]), run(twin, AutoKFAC(twin), batches))


@pytest.mark.parametrize(("fan_in", "size"), [(100, 0.01), (1024, 0.005), (1600, 0.004)])
def test_wide_layers_take_smaller_steps_and_lopsided_ones_no_basis(fan_in, size, float32):
    layer = nn.Linear(fan_in, 3, bias=False)
    optimizer, start = AutoKFAC(layer, 0.03, matmul_dtype=torch.float32), weights(layer)
    close((run(layer, optimizer, data(8, fan_in, steps=1)) - start).std().item(), size, 1e-4)
    assert len(optimizer.summary().layers["Linear"].input_factor) == (2 if fan_in > 1280 else 3)


@pytest.mark.parametrize(
    ("after", "size"), [(nn.ReLU, 0.01), (nn.Sigmoid, 0.03), (partial(nn.RMSNorm, 3), 0.03)]
)
def test_a_net_with_unbounded_activations_takes_a_third_of_the_rate(after, size):
    net = nn.Sequential(nn.Linear(5, 3), after())
    start = weights(net[0])
    run(net, AutoKFAC(net, 0.03), data(8, 5, steps=1))
    close((weights(net[0]) - start).square().mean().sqrt().item(), size)


def test_other_parameters_take_adams_step():
    net = nn.Sequential(nn.LayerNorm(5), Recurrent(5, 4), Standardised(4, 3))
    twin, batches = copy.deepcopy(net), data(8, 2, 5)
    optimizer = AutoKFAC(net, 0.01, weight_decay=0.4)
    adam = torch.optim.AdamW(twin.parameters(), 0.04, (0.8, 0.99), weight_decay=0.1)
    close(run(net, optimizer, batches), run(twin, adam, batches))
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
        {"params": [net[0].weight], "weight_decay": 2.0},
        {"params": [net[0].bias], "lr": 0.03},
    ]
    optimizer = AutoKFAC(net, 0.01, params=groups)
    assert "no parameter group" in optimizer.summary().skipped["2.weight"]
    optimizer.add_param_group({"params": net[2].parameters()})
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.5)

    def closure():
        backward(net, x)
        return 7

    assert optimizer.step(closure) == 7
    run(twin, AutoKFAC(twin, 0.01), [x])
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
        (lambda state: state["param_groups"][0]["ekfac"].update(version=2), "version 2"),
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
    [("lr", -1), ("momentum", 1), ("weight_decay", math.nan), ("likelihood", "x"), ("betas", 0)],
)
def test_a_bad_option_is_named(name, value):
    net = mlp()
    with pytest.raises((TypeError, ValueError), match=name):
        AutoKFAC(net, **{name: value})
    assert not hooks_on(net)


@pytest.mark.parametrize("make", [mlp, convnet, partial(nn.TransformerEncoderLayer, 16, 2, 32)])
def test_the_state_is_no_larger_than_soaps(make):
    """SOAP keeps two moments for each parameter, and two square matrices for each axis."""
    net = make()
    soap = sum(
        2 * p.numel() + (p.ndim > 1) * 2 * sum(n * n for n in p.shape) for p in net.parameters()
    )
    optimizer = AutoKFAC(net)
    tensors = [t for entry in optimizer.state_dict()["state"].values() for t in entry.values()]
    assert sum(t.numel() for t in tensors) + optimizer.summary().bytes / 8 <= soap
