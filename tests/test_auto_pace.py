"""The size of AutoKFAC's steps at the default rate, and what it reports of them."""

import copy
import math
import re
import statistics

import pytest
import torch
import torch.nn.functional as F
from support import (
    backward,
    close,
    data,
    every_method,
    gradients,
    if_numeric,
    loss_of,
    mlp,
    run,
    size_of,
    weights,
)
from torch import nn

from ekfac import BaseKFAC
from ekfac.optim import AutoKFAC
from ekfac.optim.autokfac import step_size


def test_summary_gives_each_parameters_rule_and_its_next_rate():
    net = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 3).requires_grad_(False))
    optimizer = AutoKFAC(net, 5e-4, weight_decay=0)
    for step, x in enumerate(data(16, 5, steps=7)):
        summary, before = optimizer.summary(), copy.deepcopy(net[0])
        run(net, optimizer, [x])
        if step in (0, 3, 5, 6):  # The others are refreshes, which measure the weights again.
            close(summary.parameters["0.weight"].rate, size_of(net[0].weight - before.weight))
        if step == 0:
            close(summary.parameters["0.bias"].rate, size_of(net[0].bias - before.bias))
    assert {name: each.rule for name, each in summary.parameters.items()} == {
        "0.weight": "curvature from gradients",
        **dict.fromkeys(["0.bias", "1.weight", "1.bias"], "Adam"),
        **dict.fromkeys(["2.weight", "2.bias"], "not trained"),
    }
    assert list(summary.skipped) == ["0.bias", "1.weight", "1.bias"]
    assert str(summary).startswith("\n".join(summary.overview))
    assert summary.overview[2] == (
        "Weights: 20 (42.6%) take a preconditioned step, 12 (25.5%) take Adam's step, "
        "15 (31.9%) are not trained."
    )


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["warm-up and decay"]),
        (
            {"lr": 2e-4, "step_multiplier": 3},
            ["warm-up and decay", "lr / 0.001", "step_multiplier"],
        ),
        ({"lr": 5e-4, "initial_lr": 2e-3}, ["warm-up and decay", "lr / peak"]),
        ({"lr": 0.1}, []),
    ],
)
def test_summary_starts_with_what_the_rate_became_and_why(options, names):
    """The step that it foretells is taken, and the reasons that it gives multiply out to that."""
    weight = nn.Parameter(torch.randn(8, 64) / 8)
    optimizer = AutoKFAC([{"params": [weight], **options}], weight_decay=0)
    for _ in range(4):  # The last is no refresh.
        said, why, *_ = optimizer.summary().overview
        before, weight.grad = weight.detach().clone(), torch.randn_like(weight)
        optimizer.step()
    assert f"by {size_of(weight - before):.2g} (root mean square)" in said
    factors = re.findall(r" x (\S+) \((.*?)\)", why)
    assert [name for _, name in factors] == names
    if names:
        full = step_size.full_size(weight, before.norm().item(), is_matrix=True)
        product = full * math.prod(float(value) for value, _ in factors)
        assert product == pytest.approx(size_of(weight - before), rel=0.05)
    else:
        assert "AdamW's step at this lr" in why


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"average": False, "amsgrad": True}])
def test_summary_gives_the_states_bytes_beside_adamws(options, dtype):
    net = nn.Sequential(nn.Linear(5, 80), nn.Linear(80, 3)).to(dtype)
    optimizers = AutoKFAC(net, **options), torch.optim.AdamW(net.parameters())
    line, sizes = optimizers[0].summary().overview[-1], []
    for optimizer in optimizers:
        run(net, optimizer, [torch.randn(8, 5).to(dtype)])
        tensors = (tensor for entry in optimizer.state.values() for tensor in entry.values())
        sizes.append(sum(tensor.nbytes for tensor in tensors if tensor.ndim))
    ours, theirs = sizes
    assert line.startswith(f"State: {ours:,} bytes, {ours / theirs:.2f} times AdamW's {theirs:,}.")


def test_steps_shrink_with_the_fan_in_and_keep_up_with_large_weights():
    def rate(fan_in, scale=1):
        weight = nn.Parameter(torch.full((3, fan_in), scale * fan_in**-0.5))
        return AutoKFAC([weight], 1.0).summary().parameters["0"].rate

    close(rate(400), rate(100) / 2)
    close(rate(100, 40), 2 * rate(100, 20))
    assert 0 < rate(100, 0) < rate(100) < rate(100, 20)


def deep_net():
    layers = [part for _ in range(16) for part in (nn.Linear(48, 48, bias=False), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers, nn.Linear(48, 5, bias=False))


@pytest.mark.parametrize("bare", [False, True])
def test_a_deep_net_with_no_norm_trains(bare, float32):
    net, teacher = deep_net(), torch.randn(48, 5)
    optimizer = AutoKFAC(net.parameters() if bare else net)

    def loss(net, x):
        return F.cross_entropy(net(x), (x @ teacher).argmax(1))

    twin, held_out = copy.deepcopy(net), torch.randn(1000, 48)
    for pair in ((net, optimizer), (twin, torch.optim.AdamW(twin.parameters(), 2e-3))):
        run(*pair, data(64, 48, steps=150), lambda net, x: loss(net, x).backward())
    assert optimizer.stats()["limit"] < 0.9
    assert loss(net, held_out) < min(loss(twin, held_out), 0.7 * math.log(5))


def test_small_targets_are_not_overrun(float32):
    """The layers' outputs are scaled far up, so a step of the usual size scrambles them."""
    layers = nn.ModuleList(map(nn.Linear, (2, 48, 48, 48), (48, 48, 48, 1)))
    for layer, bound in zip(layers, (0.5, 0.012, 0.012, 0.012), strict=True):
        nn.init.uniform_(layer.weight, -bound, bound)

    def loss(layers, x):
        hidden = x
        for layer in layers[:-1]:
            hidden = (30 * layer(hidden)).sin()
        return F.mse_loss(layers[-1](hidden), (6 * x).sin().prod(1, keepdim=True))

    # This rate has no floor, so the trust region alone sets the steps.
    optimizer, batches = AutoKFAC(layers, 1.0, weight_decay=0), 2 * torch.rand(401, 256, 2) - 1
    run(layers, optimizer, batches[1:], lambda layers, x: loss(layers, x).backward())
    optimizer.eval()
    assert loss(layers, batches[0]) < 0.005


def test_large_targets_are_not_held_back(float32):
    net, x = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)), torch.randn(256, 4)
    y, optimizer = 2000 + 300 * x[:, :1], AutoKFAC(net)
    run(net, optimizer, [x] * 500, lambda net, x: F.mse_loss(net(x), y).backward())
    assert F.mse_loss(net(x), y) < 0.1 * y.var()


def test_without_noise_it_calms_down_and_converges():
    """The run is chaotic, so that rounding alone can decide how one start ends."""
    losses, ends = [], []
    for _ in range(5):
        net, x = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(64, 1)
        optimizer, calm = AutoKFAC(net), []
        for _ in range(12):
            run(net, optimizer, [x] * 50, lambda net, x: F.mse_loss(net(x), x.sin()).backward())
            calm.append(optimizer.stats()["calm"])
        assert min(calm) < 0.8
        ends.append(calm[-1])
        optimizer.eval()
        losses.append(F.mse_loss(net(x), x.sin()).item())
    assert statistics.median(ends) < 0.8
    assert statistics.median(losses) < 1e-4


def last_steps(optimizer, parameter, gradients):
    """Takes a step for each gradient, and returns the last twenty as unit vectors."""
    steps = []
    for gradient in gradients:
        parameter.detach().zero_()
        parameter.grad = gradient
        optimizer.step()
        steps.append(F.normalize(parameter.detach().flatten(), dim=0))
    return torch.stack(steps[-20:])


def staleness(steps):
    """The mean cosine of a step with the one before it. For noise, only momentum causes that."""
    return (steps[1:] * steps[:-1]).sum(1).mean()


def alternating(steps):
    return (-1) ** torch.arange(steps)[:, None, None] * torch.randn(30, 20)


def test_steps_use_little_momentum_unless_the_gradients_oscillate():
    """The oscillation ends 22 steps before the run does, so the last gradients are the same."""
    noise, stale = torch.randn(250, 30, 20), []
    for swing in (0, 1):
        gradients, weight = noise.clone(), nn.Parameter(torch.zeros(30, 20))
        gradients[:-22] += swing * alternating(228)
        stale.append(staleness(last_steps(AutoKFAC([weight]), weight, gradients)))
    assert 0 < stale[0] < stale[1] / 2


def test_a_matrix_that_joins_late_comes_to_step_as_the_others_did():
    first, late = (nn.Parameter(torch.zeros(30, 20)) for _ in range(2))
    optimizer, noise = AutoKFAC([first, late]), torch.randn(250, 30, 20)
    early, later = (staleness(last_steps(optimizer, weight, noise)) for weight in (first, late))
    assert abs(later - early) < 0.03
    last_steps(optimizer, late, 1 + noise)
    optimizer.load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(("first", "fraction"), [(0.95, 1), (0.8, 1), (0.6, 0.5625), (0.4, 0.25)])
def test_a_low_first_beta_shortens_a_matrix_step(first, fraction):
    """A GAN's script asks for one. The steps are far above their floor."""
    gradients, sizes = torch.randn(8, 30, 20), []
    for betas in (None, (first, 0.999)):
        weight = nn.Parameter(torch.eye(30, 20))
        optimizer = AutoKFAC([weight], betas=betas, weight_decay=0)
        for weight.grad in gradients:
            before = weight.detach().clone()
            optimizer.step()
        sizes.append((weight - before).norm())
    close(sizes[1], fraction * sizes[0])


@pytest.mark.parametrize(("value", "rate"), [(0, 0.03), (2, 0.03), (6, 0.09), (1000, 0.15)])
def test_a_large_vectors_rate_keeps_up_with_it(value, rate):
    vector = nn.Parameter(torch.full([5], float(value)))
    vector.grad = torch.ones(5)
    AutoKFAC([vector], weight_decay=0, eps=0).step()
    close(value - vector.detach(), torch.full([5], rate / 6))  # The warm-up takes six steps.


def test_a_vocabulary_takes_smaller_steps_than_a_small_table():
    net = nn.ModuleList(nn.Embedding(rows, 128) for rows in (100, 9000))
    before = [nn.init.constant_(table.weight, 1).clone() for table in net]
    sum(table.weight.sum() for table in net).backward()
    AutoKFAC(net, weight_decay=0, eps=0).step()
    small, large = ((old - table.weight).mean() for old, table in zip(before, net, strict=True))
    close(small, 5 * large)


def test_steps_are_proportional_to_a_schedulers_rate():
    net, batches = deep_net(), data(8, 48, steps=1)
    twin, start = copy.deepcopy(net), weights(net)
    optimizer = AutoKFAC(net)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.25)
    close(run(net, optimizer, batches) - start, 0.25 * (run(twin, AutoKFAC(twin), batches) - start))


def test_autokfacs_stats():
    net, batches = mlp(), data(16, 5)
    optimizer = AutoKFAC(net, weight_decay=0)
    assert optimizer.stats()["curvature_share"] == 0
    run(net, optimizer, [*batches[:3], batches[0] * math.nan])
    before = net[2].weight.detach().clone()
    run(net, optimizer, batches[3:])
    change, gradient = before - net[2].weight.detach(), net[2].weight.grad
    optimizer.zero_grad()
    stats = optimizer.stats()
    assert {type(value) for value in stats.values()} == {float}
    assert [stats[key] for key in ("steps", "skipped_steps", "refreshes")] == [4, 1, 3]
    close(stats["curvature_share"], 48 / 59)
    close(stats["size/2"], size_of(change))
    close(stats["ratio/2"], size_of(change) / size_of(net[2].weight), 1e-3)
    close(stats["cosine/2"], F.cosine_similarity(change.flatten(), gradient.flatten(), 0).item())


@every_method
def test_a_preconditioners_stats(method):
    net = nn.Sequential(nn.LayerNorm(5), mlp())
    options, layer = if_numeric(method, max_fisher_norm=0.1), net[1][2]
    preconditioner = method(net, **options | {"update_freq": 2})
    for x in [torch.full((4, 5), math.nan), *data(16, 5, steps=2)]:
        net.zero_grad()
        backward(net, x)
        assert "size/1.2" not in preconditioner.stats()
        raw = gradients(layer)
        preconditioner.step()
    stats, result = preconditioner.stats(), gradients(layer)
    assert [stats[key] for key in ("steps", "skipped_steps", "refreshes")] == [2, 1, 1]
    close(stats["curvature_share"], 59 / 69)
    close(stats["size/1.2"], size_of(result))
    close(stats["ratio/1.2"], size_of(result) / size_of(weights(layer)))
    close(stats["cosine/1.2"], F.cosine_similarity(raw, result, 0).item())


def test_a_method_with_no_matrix_has_no_cosine():
    net = nn.Linear(5, 3)
    preconditioner = BaseKFAC(net)
    loss_of(net(torch.randn(8, 5))).backward()
    preconditioner.step()
    assert [key for key in preconditioner.stats() if "/" in key] == ["size/Linear", "ratio/Linear"]
