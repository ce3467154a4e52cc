"""The size of AutoKFAC's steps at the default rate, and what it reports of them."""

import copy
import math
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
    loss_of,
    mlp,
    run,
    size_of,
    weights,
    without_its_net,
)
from torch import nn

from ekfac import BaseKFAC
from ekfac.optim import AutoKFAC


def test_it_warms_up_and_decays():
    net = nn.Linear(64, 3, bias=False)
    nn.init.constant_(net.weight, 0.2)
    optimizer = AutoKFAC(net)
    assert optimizer.param_groups[0]["lr"] == 1e-3
    for step, x in enumerate(data(16, 64, steps=40), start=1):
        before, announced = weights(net), optimizer.summary().parameters["weight"].rate
        run(net, optimizer, [0.1 * x], lambda net, x: net(x).backward(torch.randn(16, 3)))
        expected = 0.07 / 8 * min(step / 10, 1) / math.sqrt(1 + (step - 1) / 300)
        close(size_of(weights(net) - before), expected)
        close(announced, expected)


@pytest.mark.parametrize(
    ("fill", "usual"), [(0, 1 / 16), (0.04, 0.04 * 3**0.5), (0.2, 1 / 8), (2, 2 * 3**0.5 / 4)]
)
def test_unusual_weights_change_the_size_of_the_step(fill, usual):
    net = nn.Linear(64, 3, bias=False)
    nn.init.constant_(net.weight, fill)
    run(net, AutoKFAC(net), [0.01 * torch.randn(16, 64)])
    close(size_of(weights(net) - fill), 0.1 * 0.07 * usual)


def deep_net():
    layers = [part for _ in range(16) for part in (nn.Linear(48, 48, bias=False), nn.ReLU())]
    for layer in layers[::2]:
        nn.init.kaiming_normal_(layer.weight)
    return nn.Sequential(*layers, nn.Linear(48, 5, bias=False))


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("clip", [math.inf, 0.01])
def test_the_limit_is_the_mean_movement_of_the_predictions(scale, clip):
    """The truth is from forward-mode autograd, along the step that was taken."""
    net, x, y = deep_net(), torch.randn(8, 48), torch.randint(5, (8,))
    start, optimizer = copy.deepcopy(net), AutoKFAC(net)
    (scale * F.cross_entropy(net(x), y)).backward()
    nn.utils.clip_grad_norm_(net.parameters(), clip)
    optimizer.step()
    before = dict(start.named_parameters())
    change = {name: p - before[name] for name, p in net.named_parameters()}
    logits, movement = torch.func.jvp(
        lambda p: torch.func.functional_call(start, p, x), (before,), (change,)
    )
    slope = logits.softmax(1) - F.one_hot(y, 5)
    assert optimizer.stats()["limit"] < 1
    close(-(slope * movement).sum().item() / slope.abs().sum().item(), 0.1 * 0.5)  # in warm-up


def limit_with(errors, earlier=()):
    """The limit that a net which does not move settles at, if these are its outputs' gradients."""
    net, x = nn.Linear(64, 1, bias=False), torch.full((len(errors), 64), 100.0)
    nn.init.constant_(net.weight, 1 / 8)
    nn.init.constant_(net.weight[:, :28], -1 / 8)  # the outputs are small beside a step's effect
    optimizer = AutoKFAC(net, 0.0, update_freq=1)
    for each in [*earlier, *[errors] * 40]:
        optimizer.zero_grad()
        net(x).backward(each[:, None])
        optimizer.step()
    return optimizer.stats()["limit"]


@pytest.mark.parametrize(("large", "zeros"), [(2, 0), (2, 30), (6, 0), (99, 0)])
def test_the_limit_allows_more_for_errors_with_a_heavy_tail(large, zeros):
    """Outputs that have no error, as a Q-net's other actions, are no part of the tail."""
    errors = torch.tensor([large] + [1.0] * 9)
    tail = errors.var(correction=0) / errors.mean() ** 2 / (math.pi / 2 - 1)
    gain = limit_with(F.pad(errors, (0, zeros))) / limit_with(torch.ones(10))
    close(gain, tail.clamp(1, 4).item(), 1e-3)


@pytest.mark.parametrize(("first", "share"), [(1.5, 1.0), (5, 0.4), (1000, 0.25)])
def test_the_limit_falls_with_the_errors_but_not_for_ever(first, share):
    errors = torch.ones(10)
    close(limit_with(errors, [first * errors]) / limit_with(errors, [errors]), share, 1e-2)


@pytest.mark.parametrize("bare", [False, True])
def test_a_deep_net_with_no_norm_trains(bare, float32):
    net, teacher = deep_net(), torch.randn(48, 5)
    optimizer = without_its_net(net) if bare else AutoKFAC(net)

    def loss(net, x):
        return F.cross_entropy(net(x), (x @ teacher).argmax(1))

    run(net, optimizer, data(64, 48, steps=150), lambda net, x: loss(net, x).backward())
    assert optimizer.stats()["limit"] < 0.9
    assert loss(net, torch.randn(1000, 48)) < 0.6 * math.log(5)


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

    optimizer, batches = AutoKFAC(layers), 2 * torch.rand(401, 256, 2) - 1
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


def test_steps_are_proportional_to_a_schedulers_rate():
    net, batches = deep_net(), data(8, 48, steps=1)
    twin, start = copy.deepcopy(net), weights(net)
    optimizer = AutoKFAC(net)
    torch.optim.lr_scheduler.ConstantLR(optimizer, 0.25)
    close(run(net, optimizer, batches) - start, 0.25 * (run(twin, AutoKFAC(twin), batches) - start))


def test_summary_gives_each_parameters_rule_and_rate():
    net = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Linear(4, 3).requires_grad_(False))
    nn.init.constant_(net[0].weight, 0.125 / 3**0.5)
    summary = AutoKFAC(net, 5e-4).summary()
    assert {name: (p.rule, round(p.rate, 12)) for name, p in summary.parameters.items()} == {
        "0.weight": ("curvature from activations", 0.0004375),
        **dict.fromkeys(["0.bias", "1.weight", "1.bias"], ("Adam", 0.0021)),
        **dict.fromkeys(["2.weight", "2.bias"], ("not trained", 0)),
    }
    assert "0.weight   0.00044  curvature from activations" in str(summary)
    assert summary.skipped["0.bias"] == "a bias takes Adam's step"


def test_autokfacs_stats():
    net, batches = mlp(), data(16, 5)
    optimizer = AutoKFAC(net)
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
    close(stats["ratio/2"], size_of(change) / size_of(net[2].weight))
    close(stats["cosine/2"], F.cosine_similarity(change.flatten(), gradient.flatten(), 0).item())


@every_method
def test_a_preconditioners_stats(method):
    net = nn.Sequential(nn.LayerNorm(5), mlp())
    preconditioner, layer = method(net, max_fisher_norm=0.1), net[1][2]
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


@pytest.mark.parametrize(("rms", "rate"), [(0.02, 0.042), (0.5, 0.07), (1, 0.14), (5, 0.14)])
def test_a_lookup_table_keeps_up_with_its_size(rms, rate):
    net = nn.Embedding(3, 4)
    nn.init.constant_(net.weight, rms)
    optimizer = AutoKFAC(net)
    close(optimizer.summary().parameters["weight"].rate, rate / 10)
    run(net, optimizer, [torch.arange(3)], lambda net, x: net(x).sum().backward())
    close(net.weight, torch.full((3, 4), rms - rate / 10), 1e-7)
