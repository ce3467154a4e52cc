"""KFAC and EKFAC with eps="auto". The other files run this mode too, through `every_method`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from oracle import AutomaticOracle, gradient_of, rows_of
from support import assert_same_state, backward, close, data, gradients, loss_of, mlp, train
from torch import nn
from zoo import MAPS, NORMS, inputs_for

from benchmarks.programs.device_cost import calls_in_a_step
from benchmarks.workloads.large_models import GPT2
from ekfac import EKFAC, KFAC, BaseKFAC, KFACState
from ekfac.linalg.eigenbasis import Basis, basis_columns, first_vectors
from ekfac.optim import SGLD

both = pytest.mark.parametrize("kind", [KFAC, EKFAC])


def assert_follows_the_oracle(kind, layer, shape, steps, ramp=(0, 3), **options):
    plain, is_table = copy.deepcopy(layer), isinstance(layer, nn.Embedding)
    preconditioner = kind(layer, "auto", include=[layer] * is_table, **options)
    oracles = [
        AutomaticOracle(kind.__name__, ramp, one_hot=is_table, **options)
        for _ in range(getattr(layer, "groups", 1))
    ]
    for _ in range(steps):
        layer.zero_grad()
        output = layer(x := inputs_for(layer, shape))
        ((output * (g := torch.randn(output.shape))).sum() / len(x)).backward()
        groups = zip(oracles, rows_of(plain, x, g), strict=True)
        expected = torch.stack([oracle.step(rows) for oracle, rows in groups])
        preconditioner.step()
        close(gradient_of(layer), expected, 1e-7)


@both
@pytest.mark.parametrize("name", MAPS)
def test_every_layer_type_follows_the_dense_formula(kind, name):
    make, shape = MAPS[name]
    assert_follows_the_oracle(kind, make(), shape, steps=5)


@both
@pytest.mark.parametrize("options", [{}, {"update_freq": 7}, {"max_factor_dim": 3}])
def test_a_long_run_follows_the_dense_formula(kind, options, monkeypatch):
    monkeypatch.undo()  # This one has the real ramp.
    assert_follows_the_oracle(kind, nn.Linear(4, 3), (4,), steps=70, ramp=(25, 25), **options)


@both
@pytest.mark.parametrize("name", NORMS)
def test_a_norm_layer_divides_by_its_running_squares(kind, name, monkeypatch):
    monkeypatch.setattr("ekfac.capture.accumulator.MIN_ELEMENTS", 0)
    make, shape = NORMS[name]
    net = nn.Sequential(layer := make(), nn.Flatten(), nn.LazyLinear(2))
    preconditioner, table = kind(net, "auto", include=layer), 1
    for step in range(1, 6):
        net.zero_grad()
        backward(net, inputs_for(layer, shape))
        raw = gradients(layer)
        table = 0.95 * table + 0.05 * (raw.square() / raw.square().mean() + 0.1)
        preconditioner.step()
        expected = raw * table ** (-0.5 * min(step / 3, 1))
        close(gradients(layer), expected * raw.norm() / expected.norm())


@pytest.mark.parametrize("width", [5, 100])
def test_a_basis_sees_a_whole_factor_as_its_dense_matrix_would(width):
    vectors, kept = first_vectors(width, torch.float64), basis_columns(width)[1]
    basis = Basis(vectors.repeat(2, 1, 1), torch.zeros(2, width, kept), is_left=False)
    rows = torch.randn(2, 200, width)
    basis.observe(basis.rotate(rows.clone()))
    assert basis.refresh(torch.ones(2, 1, width))
    q, factor = basis.rotate(torch.eye(width).repeat(2, 1, 1)), rows.mT @ rows
    close(basis.leading_columns(factor), (q.mT @ factor @ q)[..., :kept])
    close(basis.variances(factor), (q.mT @ factor @ q).diagonal(0, 1, 2))


@both
def test_a_wide_side_finds_and_shrinks_its_dominant_direction(kind):
    layer, direction = nn.Linear(600, 80, bias=False), F.normalize(torch.randn(600), dim=0)
    preconditioner = kind(layer, "auto")
    for x in data(32, 600, steps=60):
        layer.zero_grad()
        (layer(x + 200 * x[:, :1] * direction) * torch.randn(32, 80)).mean().backward()
        raw = layer.weight.grad.clone()
        preconditioner.step()
    result = layer.weight.grad
    assert (raw @ direction).norm() > 0.98 * raw.norm()
    assert (result @ direction).norm() < 0.2 * result.norm()
    close(result.norm(), raw.norm())
    assert all(t.numel() < 600 * 600 for t in preconditioner.state_storage[layer].tensors.values())


@both
@pytest.mark.parametrize("examples", [None, 3])
def test_the_result_is_proportional_to_the_loss(kind, examples):
    """The scale changes from step to step, as a GradScaler's does, and nobody is told of it."""
    twin = copy.deepcopy(net := mlp())
    scaled, plain = kind(net, "auto", examples=examples), kind(twin, "auto")
    for x, scale in zip(data(16, 5, steps=5), [65536, 1e-9, 1, 1e9, 16], strict=True):
        net.zero_grad()
        twin.zero_grad()
        (scale * loss_of(net(x))).backward()
        backward(twin, x)
        scaled.step()
        plain.step()
        close(gradients(net) / scale, gradients(twin))


@both
def test_layers_may_see_batches_of_different_sizes(kind):
    net = nn.ModuleList([nn.Linear(5, 3), nn.Linear(5, 3)])
    alone, inputs = copy.deepcopy(net), [torch.randn(7, 5), torch.randn(11, 5)]
    preconditioners = [kind(each, "auto") for each in (net, *alone)]
    for layers in net, alone:
        sum(loss_of(layer(x)) for layer, x in zip(layers, inputs, strict=True)).backward()
    for preconditioner in preconditioners:
        preconditioner.step()
    close(gradients(net), gradients(alone))


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gradient_of_zero_stays_zero_and_spoils_nothing(kind, dtype):
    net = nn.Sequential(nn.Linear(5, 80), nn.Linear(80, 3)).to(dtype)
    nn.init.zeros_(net[1].weight)  # As in an adapter, so the first layer has no gradient yet.
    preconditioner = kind(net, "auto")
    backward(net, torch.randn(8, 5, dtype=dtype))
    preconditioner.step()
    assert not gradients(net[0]).any()
    nn.init.normal_(net[1].weight)
    assert train(net, preconditioner, [x.to(dtype) for x in data(8, 5)]).isfinite().all()
    assert gradients(net[0]).any()


@both
def test_a_dead_unit_gets_no_gradient(kind):
    """Adam would scale the smallest leak up to a full step."""
    net = nn.Sequential(nn.Linear(5, 100), nn.ReLU(), nn.Linear(100, 3))
    nn.init.constant_(net[0].bias[:10], -100)
    train(net, kind(net, "auto"), data(16, 5))
    assert not net[0].weight.grad[:10].any()
    assert not net[2].weight.grad[:, :10].any()


@both
def test_calc_grad_and_a_step_without_statistics_learn_nothing(kind):
    preconditioner = kind(net := mlp(), "auto")
    train(net, preconditioner, data(16, 5))
    before = preconditioner.state_dict()
    net.zero_grad()
    backward(net, torch.randn(16, 5))
    expected = preconditioner.calc_grad(p.grad for p in net.parameters())
    preconditioner.step(update_stats=False)
    close([p.grad for p in net.parameters()], expected)
    assert_same_state(preconditioner.state_dict(), before)


@both
def test_no_activation_is_offered(kind):
    preconditioner = kind(net := mlp(), "auto")
    backward(net, torch.randn(8, 5))
    state = preconditioner.state_storage[net[0]]
    assert state.x is None
    assert state.gy is None


@both
@pytest.mark.parametrize(
    "option",
    [
        {"alpha": 0.5},
        {"stats_freq": 2},
        {"constraint_norm": True},
        {"max_fisher_norm": 1},
        {"sua": True},
        {"matmul_dtype": torch.bfloat16},
    ],
)
def test_an_option_that_would_be_ignored_is_refused(kind, option):
    with pytest.raises(ValueError, match=f"leave {next(iter(option))} out"):
        kind(mlp(), "auto", **option)


@both
def test_what_needs_a_number_says_so(kind):
    automatic, numeric = kind(net := mlp(), "auto"), kind(mlp(), 0.1)
    train(net, automatic, data(8, 5))
    for action, message in [
        (automatic.curvature, r"ekfac\.fit"),
        (lambda: SGLD(net.parameters(), 0.1, 9, preconditioner=automatic), "give eps a number"),
        (lambda: setattr(automatic, "eps", 0.1), "make a new preconditioner"),
        (lambda: setattr(numeric, "eps", "auto"), "make a new preconditioner"),
        (lambda: numeric.load_state_dict(automatic.state_dict()), 'eps="auto"'),
        (lambda: automatic.load_state_dict(numeric.state_dict()), 'eps="auto"'),
        (lambda: BaseKFAC(net, "auto", state_type=type("Own", (KFACState,), {})), "Own does not"),
    ]:
        with pytest.raises(ValueError, match=message):
            action()
    with pytest.raises(TypeError, match='a number or "auto"'):
        kind(net, "Auto")
    assert (automatic.eps, numeric.eps) == ("auto", 0.1)


@pytest.mark.parametrize("contestant", ["KFAC", "EKFAC ra", "KFAC auto", "EKFAC auto"])
def test_an_ordinary_step_makes_few_python_calls(contestant):
    assert calls_in_a_step(partial(GPT2, 8, 12, 50, 4), contestant) < 3000
