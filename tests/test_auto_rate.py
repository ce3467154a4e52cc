"""`lr` has one meaning however it is given, and AdamW's other arguments have AdamW's."""

import copy
import inspect
import math
from functools import partial

import pytest
import torch
from support import (
    assert_same_state,
    backward,
    close,
    data,
    gradients,
    loss_of,
    mlp,
    run,
    schedule,
    through_a_file,
    weights,
)
from torch import nn
from torch.optim import AdamW, lr_scheduler, swa_utils

from ekfac.capture.hooks import TRACEABLE
from ekfac.optim import AutoKFAC


@pytest.fixture(autouse=True)
def strict_limit(monkeypatch):
    """So that even a tiny net's steps are held back."""
    monkeypatch.setattr("ekfac.optim.autokfac.trust._MOST_MOVEMENT", 0.004)


def factors(net, optimizer, biases):
    """Takes a step. For each bias, its share of AutoKFAC's own, with the measured limit."""
    before = [bias.detach().clone() for bias in biases]
    run(net, optimizer, data(16, 5, steps=1))
    stats, found = optimizer.stats(), []
    for bias, old in zip(biases, before, strict=True):
        entry, (first, second) = optimizer.state[bias], optimizer.param_groups[0]["betas"]
        mean = entry["momentum"] / (1 - first ** entry["step"].item())
        root = (entry["square"] / (1 - second ** entry["step"].item())).sqrt() + 1e-8
        own = 0.042 * schedule(stats["steps"]) * stats["calm"] * mean / root
        found.append(((old - bias) @ own / own.square().sum()).item())
    return found, stats["limit"]


def rule(limit, lr, peak):
    return min(limit * lr / peak, lr / 1e-3)


BETAS = (0.9, 0.999)
GIVEN = {
    "call": lambda net, lr: AutoKFAC(net.parameters(), lr, BETAS),
    "keyword": lambda net, lr: AutoKFAC(params=net.parameters(), lr=lr, betas=BETAS),
    "group": lambda net, lr: AutoKFAC([{"params": net.parameters(), "lr": lr}], betas=BETAS),
    "tensor": lambda net, lr: AutoKFAC(net, torch.tensor(lr), BETAS),
}


@pytest.mark.parametrize("how", GIVEN)
@pytest.mark.parametrize("lr", [2e-5, 9e-4, 1e-3, 0.03, 20.0])
def test_a_rate_scales_the_step_by_the_rule(lr, how):
    optimizer = GIVEN[how](net := mlp(), lr)
    for _ in range(5):
        found, limit = factors(net, optimizer, [net[0].bias])
        close(found, [rule(limit, lr, lr)])
    assert 0.05 < limit < 0.85


@pytest.mark.parametrize("kind", [float, torch.tensor])
def test_the_peak_rises_for_the_groups_that_were_made_together(kind):
    net = mlp()
    made = [{"params": net[0].parameters()}, {"params": net[2].parameters(), "lr": kind(4e-3)}]
    optimizer = AutoKFAC(made, kind(0.0), BETAS)
    optimizer.add_param_group({"params": net[4].parameters(), "lr": 0.1})
    rates = [(1e-3, 1e-3, 0.1), (8e-3, 1e-5, 0.05), (1e-3, 2e-3, 0.2), (0.0, 0.016, 0.1)]
    peaks = [(4e-3, 4e-3, 0.1), (8e-3, 8e-3, 0.1), (8e-3, 8e-3, 0.2), (0.016, 0.016, 0.2)]
    for each, peak in zip(rates, peaks, strict=True):
        for group, lr in zip(optimizer.param_groups, each, strict=True):
            group["lr"] = kind(lr)
        found, limit = factors(net, optimizer, [layer.bias for layer in net[::2]])
        close(found, list(map(partial(rule, limit), each, peak)))
        saved = through_a_file(optimizer.state_dict())
        assert [float(group["peak"]) for group in saved["param_groups"]] == list(peak)
        optimizer = AutoKFAC([{"params": layer.parameters()} for layer in net[::2]])
        optimizer.load_state_dict(saved)


def test_a_rate_of_zero_from_the_start_moves_nothing():
    net = mlp()
    close(weights(net), run(net, AutoKFAC(net, 0.0), data(8, 5)), 0)


SCHEDULERS = {
    "warm-up": (partial(lr_scheduler.LinearLR, start_factor=0.01, total_iters=5), 4e-3),
    "cosine": (partial(lr_scheduler.CosineAnnealingLR, T_max=8, eta_min=1e-4), 4e-3),
    "restarts": (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=3), 4e-3),
    "one cycle": (partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9), 0.1),
    "cyclic": (partial(lr_scheduler.CyclicLR, base_lr=1e-4, max_lr=0.02, step_size_up=3), 4e-3),
    "swa": (partial(swa_utils.SWALR, swa_lr=0.05, anneal_epochs=3), 4e-3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_writes_what_it_would_for_adamw(name):
    (make, peak), net = SCHEDULERS[name], mlp()
    ours, theirs = AutoKFAC(net, 4e-3, BETAS), AdamW([torch.zeros(1)], 4e-3)
    schedulers = make(ours), make(theirs)
    for _ in range(8):
        group = theirs.param_groups[0]
        assert ours.param_groups[0]["betas"] == group["betas"]
        peak = max(peak, group["lr"])
        found, limit = factors(net, ours, [net[0].bias])
        close(found, [rule(limit, group["lr"], peak)])
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()


@pytest.mark.parametrize("unit", [1.0, 2.0])
def test_a_rate_that_only_multiplies_a_schedule_is_no_peak(unit):
    """As in the schedule of Vaswani et al. 2017."""
    optimizer, peak = AutoKFAC(net := mlp(), unit, BETAS), 0
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda t: min((t + 1) / 8, (t + 1) ** -0.5) / 400)
    for _ in range(8):
        peak = max(peak, lr := optimizer.param_groups[0]["lr"])
        found, limit = factors(net, optimizer, [net[0].bias])
        close(found, [rule(limit, lr, peak)])
        scheduler.step()


def test_a_scheduler_may_write_the_first_of_the_default_betas():
    lr_scheduler.OneCycleLR(optimizer := AutoKFAC(mlp()), 0.01, 10)
    assert optimizer.param_groups[0]["betas"] == (0.95, 0.99)


def first_change(make, original, loop=backward, steps=1):
    net = copy.deepcopy(original)
    return run(net, make(net), data(16, 5, steps=steps), loop) - weights(original)


def test_the_multiplier_gives_larger_steps():
    net = mlp()
    close(first_change(partial(AutoKFAC, step_multiplier=3), net), 3 * first_change(AutoKFAC, net))


@pytest.mark.parametrize(("first", "momentum"), [(0.0, 0.0), (0.5, 0.5), (0.95, 0.8)])
def test_a_first_beta_only_lowers_the_matrices_momentum(first, momentum):
    net = nn.Linear(5, 3, bias=False)
    close(
        first_change(partial(AutoKFAC, betas=(first, 0.9)), net, steps=6),
        first_change(partial(AutoKFAC, momentum=momentum), net, steps=6),
        0,
    )


def test_maximize_descends_the_negative_loss():
    net, options = mlp(), {"weight_decay": 5.0}
    close(
        first_change(partial(AutoKFAC, maximize=True, **options), net, steps=12),
        first_change(
            partial(AutoKFAC, **options), net, lambda n, x: (-loss_of(n(x))).backward(), 12
        ),
    )


@pytest.mark.parametrize("lr", [3e-4, 0.5])
def test_weights_shrink_as_under_adamw(lr):
    def loop(net, x):
        (0 * loss_of(net[:3](x))).backward()  # and the last layer has no gradient

    net = mlp()
    ours, theirs = (
        first_change(lambda n, kind=kind: kind(n.parameters(), lr, weight_decay=0.2), net, loop, 20)
        for kind in (AutoKFAC, AdamW)
    )
    assert theirs.any()
    close(ours, theirs, 1e-14)


def test_adamws_arguments_are_taken_in_adamws_order():
    ours, theirs = (inspect.signature(kind).parameters for kind in (AutoKFAC, AdamW))
    assert list(ours)[1:6] == list(theirs)[1:6]
    given = {name: each.default for name, each in theirs.items()} | {"fused": True}
    net = mlp()
    optimizer = AutoKFAC(**given | {"params": net.parameters()})
    assert (weights(net) != run(net, optimizer, data(8, 5))).all()
    assert AutoKFAC(net, None).defaults == AutoKFAC(net, 1e-3).defaults


def test_an_eps_of_zero_leaves_a_parameter_whose_gradient_is_zero():
    table = nn.Embedding(4, 2)
    unused = table.weight[3].clone()
    run(table, AutoKFAC(table, eps=0), torch.randint(3, (4, 8)))
    close(table.weight[3], unused, 0)


@pytest.mark.parametrize("maximize", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_checkpoint_of_adamw_resumes(amsgrad, maximize):
    """A bias goes on in the very direction that AdamW takes, and the schedule keeps its place."""
    net, batches = mlp(), data(16, 5, steps=7)
    net[2].requires_grad_(False)
    adam = AdamW(net.parameters(), 4e-3, (0.7, 0.9), 1e-4, 0.0, amsgrad, maximize=maximize)
    lr_scheduler.ConstantLR(adam, 0.05, 100)
    run(net, adam, batches[:-1])
    twin, before = copy.deepcopy(net), copy.deepcopy(net)
    optimizer = AutoKFAC(twin.parameters(), 0.1)
    run(twin, optimizer, batches[:3])
    twin.load_state_dict(net.state_dict())
    optimizer.load_state_dict(through_a_file(adam.state_dict()))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.eval()
    close(weights(twin), weights(net), 0)
    optimizer.train()
    run(net, adam, batches[-1:])
    run(twin, optimizer, batches[-1:])
    rate = 0.042 * schedule(1) * rule(optimizer.stats()["limit"], 2e-4, 4e-3)
    close((twin[0].bias - before[0].bias) / rate, (net[0].bias - before[0].bias) / 2e-4)
    expected = adam.state[net[0].weight]["exp_avg"] * (-1 if maximize else 1)
    close(optimizer.state[twin[0].weight]["momentum"], expected)
    close(gradients(twin), gradients(net))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda net: torch.optim.SGD(net.parameters(), momentum=0.9), "another kind"),
        (lambda net: torch.optim.Adamax(net.parameters()), "exp_avg_sq"),
        (lambda net: AdamW(net[:3].parameters()), "sizes"),
        (lambda net: AdamW(list(net.parameters())[::-1]), r"0\.weight"),
    ],
)
def test_other_checkpoints_are_refused(make, message):
    net = mlp()
    other, optimizer = make(net), AutoKFAC(net)
    for each in (other, optimizer):
        run(net, each, data(8, 5))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(other.state_dict())
    assert_same_state(optimizer.state_dict(), before)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_loses_no_small_update(dtype, compiled, float32):
    """Both are given the same gradients, so they may differ by one rounding alone."""
    net = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4)).to(dtype)
    twin, start = copy.deepcopy(net).float(), weights(net)
    optimizers = [AutoKFAC(each, 1e-5, weight_decay=5.0) for each in (net, twin)]
    if compiled and dtype == torch.bfloat16 and TRACEABLE:
        torch.compiler.reset()
        optimizers[0].step = torch.compile(optimizers[0].step)
    drawn = [torch.randn_like(p) for p in net.parameters()]
    for _ in range(150):
        for each, optimizer in zip((net, twin), optimizers, strict=True):
            for parameter, gradient in zip(each.parameters(), drawn, strict=True):
                parameter.grad = gradient.to(parameter.dtype)
            optimizer.step()
    assert (net[1].weight != 1).all()
    error = (weights(net) - weights(twin)).abs() / weights(twin).abs()
    assert error.max() <= torch.finfo(dtype).eps
    assert math.isclose(*((weights(n) - start).float().norm() for n in (net, twin)), rel_tol=0.05)
