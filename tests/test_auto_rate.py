"""`lr` has one meaning however it is given, and AdamW's other arguments have AdamW's."""

import copy
import inspect
import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_state,
    backward,
    close,
    data,
    gradients,
    loss_of,
    mlp,
    run,
    size_of,
    through_a_file,
    weights,
)
from torch import nn
from torch.optim import AdamW, lr_scheduler, swa_utils

from ekfac.capture.hooks import TRACEABLE
from ekfac.optim import AutoKFAC


def sizes(optimizer, steps=1):
    """Steps on noise. Returns the root mean square of each group's last step."""
    groups = [group["params"][0] for group in optimizer.param_groups]
    for _ in range(steps):
        before = [parameter.detach().clone() for parameter in groups]
        for parameter in groups:
            parameter.grad = torch.randn_like(parameter)
        optimizer.step()
    return [size_of(parameter - old) for parameter, old in zip(groups, before, strict=True)]


def in_groups(*groups, kind=AutoKFAC):
    """An optimiser for one matrix in each group, from (rate, rows). It starts the noise again."""
    torch.manual_seed(0)
    made = [{"params": [nn.Parameter(torch.zeros(rows, 32))], "lr": lr} for lr, rows in groups]
    return kind(made, weight_decay=0)


def set_rates(optimizer, *rates):
    for group, lr in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = lr
    return optimizer


def about(got, expected, tolerance=0.02):
    assert got == pytest.approx(expected, rel=tolerance)


@pytest.mark.parametrize("how", ["call", "keyword", "group", "tensor", "assigned"])
@pytest.mark.parametrize("lr", [2e-5, 0.03, 20.0])
def test_a_rate_means_the_same_however_it_is_given(lr, how):
    make = {
        "call": lambda net: AutoKFAC(net.parameters(), lr),
        "keyword": lambda net: AutoKFAC(params=net.parameters(), lr=lr),
        "group": lambda net: AutoKFAC([{"params": net.parameters(), "lr": lr}]),
        "tensor": lambda net: AutoKFAC(net, torch.tensor(lr)),
        "assigned": lambda net: set_rates(AutoKFAC(net, 50 * lr), lr),
    }
    net = mlp()
    close(*(first_change(each, net, steps=12) for each in (make[how], partial(AutoKFAC, lr=lr))))


def test_a_low_rate_asks_for_smaller_steps_and_another_optimisers_for_no_larger_ones():
    low, usual, foreign = (sizes(in_groups((lr, 32)), 20)[0] for lr in (1e-4, 1e-3, 5.0))
    about(low, usual / 10)
    about(foreign, usual)


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("rows", [1, 64])
def test_groups_keep_their_ratios(rows, kind):
    """A slow group does even if it is small."""
    fast, slow = sizes(in_groups((kind(2e-3), 64), (kind(5e-4), rows)), 20)
    about(slow, fast / 4)


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize("silent", [False, True])
def test_a_small_fast_group_does_not_slow_the_others(silent, kind):
    """Nor does it once it has converged, though its matrix is the last."""
    optimizer = in_groups((kind(1e-3), 64), (kind(0.1), 2))
    if silent:
        last = optimizer.param_groups[1]["params"][0]
        optimizer.register_step_pre_hook(lambda *_: last.grad.mul_(1e-6) is None or None)
    about(sizes(optimizer, 20)[0], sizes(in_groups((1e-3, 64)), 20)[0])


def test_a_group_that_is_added_later_has_its_own_peak():
    optimizer = in_groups((1e-3, 32))
    optimizer.add_param_group({"params": [nn.Parameter(torch.zeros(32, 32))], "lr": 1.0})
    about(*sizes(optimizer, 20))


@pytest.mark.parametrize("kind", [float, torch.tensor])
@pytest.mark.parametrize(("before", "fraction"), [(4e-3, 0.25), (1.0, 1), (0.0, 1)])
def test_the_peak_stays_unless_the_rate_falls_a_hundredfold(before, fraction, kind):
    optimizer = in_groups((kind(before), 32))
    sizes(optimizer, 18)
    sizes(set_rates(optimizer, kind(0.0)))  # which is a pause, and no fall
    resumed = in_groups((7.0, 32))
    resumed.load_state_dict(through_a_file(set_rates(optimizer, kind(1e-3)).state_dict()))
    about(sizes(resumed)[0], fraction * sizes(in_groups((1e-3, 32)), 20)[0], 0.05)


def test_a_range_test_with_a_scheduler_leaves_no_peak():
    optimizer = in_groups((0.3, 32))
    scheduler = lr_scheduler.LinearLR(optimizer, 1e-4, 1, 10)
    for _ in range(11):
        sizes(optimizer)
        scheduler.step()
    about(sizes(set_rates(optimizer, 1e-3), 9)[0], sizes(in_groups((1e-3, 32)), 20)[0], 0.05)


def test_a_rate_of_zero_from_the_start_moves_nothing():
    net = mlp()
    close(weights(net), run(net, AutoKFAC(net, 0.0), data(8, 5)), 0)


SCHEDULERS = {
    "warm-up": (partial(lr_scheduler.LinearLR, start_factor=0.01, total_iters=50), 4e-3),
    "cosine": (partial(lr_scheduler.CosineAnnealingLR, T_max=25, eta_min=1e-4), 4e-3),
    "restarts": (partial(lr_scheduler.CosineAnnealingWarmRestarts, T_0=7), 4e-3),
    "one cycle": (partial(lr_scheduler.OneCycleLR, max_lr=5e-3, total_steps=99), 5e-3),
    "swa": (partial(swa_utils.SWALR, swa_lr=1e-3, anneal_epochs=3), 4e-3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_schedule_keeps_its_shape(name):
    (make, peak), ours = SCHEDULERS[name], in_groups((4e-3, 32))
    schedulers = make(ours), make(theirs := AdamW([torch.zeros(1)], 4e-3))
    for _ in range(20):
        (size,), lr = sizes(ours), theirs.param_groups[0]["lr"]
        theirs.step()
        for scheduler in schedulers:
            scheduler.step()
    about(size, lr / peak * sizes(in_groups((1e-3, 32)), 20)[0], 0.05)


@pytest.mark.parametrize("unit", [1.0, 2.0])
def test_a_rate_that_only_multiplies_a_schedule_is_no_peak(unit):
    """As in the schedule of Vaswani et al. 2017."""
    optimizer = in_groups((unit, 32))
    lr_scheduler.LambdaLR(optimizer, lambda _: 1e-3)
    about(sizes(optimizer, 20)[0], sizes(in_groups((1e-3, 32)), 20)[0], 0.05)


def test_a_scheduler_may_write_the_first_of_the_default_betas():
    twin = copy.deepcopy(net := mlp())
    optimizer, by_hand = AutoKFAC(net), AutoKFAC(twin)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    for x in data(16, 5):
        group = optimizer.param_groups[0]
        by_hand.param_groups[0].update({key: group[key] for key in ("lr", "max_lr", "betas")})
        close(run(net, optimizer, [x]), run(twin, by_hand, [x]), 0)
        scheduler.step()


@pytest.mark.parametrize("signal", [0, 1, 100])
@pytest.mark.parametrize("lr", [1e-5, 1e-3, 0.1])
@pytest.mark.parametrize("shape", [(), (30,), (40, 30), (150, 140)])
def test_no_step_is_smaller_than_adamws(shape, lr, signal):
    """They are given the same gradients, which go from pure noise to nearly constant."""
    ours, theirs, mean = *(nn.Parameter(torch.zeros(shape)) for _ in range(2)), torch.randn(shape)
    options = {"lr": lr, "betas": (0.9, 0.999), "weight_decay": 0}
    optimizers = AutoKFAC([ours], step_multiplier=2, **options), AdamW([theirs], **options)
    for _ in range(30):
        ours.grad = theirs.grad = signal * mean + torch.randn(shape)
        for parameter, optimizer in zip((ours, theirs), optimizers, strict=True):
            parameter.detach().zero_()
            optimizer.step()
        assert size_of(ours) >= 2 * size_of(theirs) * (1 - 1e-9)


def test_the_floor_falls_with_the_gradients_as_adamws_step_does():
    """A floor far above AdamW's step would keep a fit from settling."""
    ours, theirs = (nn.Parameter(torch.zeros(150, 140)) for _ in range(2))
    optimizers = AutoKFAC([ours], 0.1, weight_decay=0), AdamW([theirs], 0.1, weight_decay=0)
    for step in range(300):
        ours.grad = theirs.grad = 0.997**step * torch.randn(150, 140)
        for parameter, optimizer in zip((ours, theirs), optimizers, strict=True):
            parameter.detach().zero_()
            optimizer.step()
    assert size_of(theirs) <= size_of(ours) < 1.5 * size_of(theirs)


def first_change(make, original, loop=backward, steps=1):
    net = copy.deepcopy(original)
    return run(net, make(net), data(16, 5, steps=steps), loop) - weights(original)


def test_the_multiplier_gives_larger_steps():
    net, plain = mlp(), partial(AutoKFAC, weight_decay=0)
    close(first_change(partial(plain, step_multiplier=3), net), 3 * first_change(plain, net))


@pytest.mark.parametrize(("first", "momentum"), [(0.0, 0.0), (0.5, 0.5), (0.95, 0.8)])
def test_a_first_beta_lowers_the_matrices_momentum(first, momentum, monkeypatch):
    monkeypatch.setattr("ekfac.optim.autokfac.step_size._CAUTION", 0)
    net = nn.Linear(5, 3, bias=False)
    close(
        first_change(partial(AutoKFAC, betas=(first, 0.9)), net, steps=6),
        first_change(partial(AutoKFAC, momentum=momentum, betas=(0.9, 0.9)), net, steps=6),
        0,
    )


def test_maximize_descends_the_negative_loss():
    net, options = mlp(), {"weight_decay": 5.0, "steps_per_epoch": 4}
    close(
        first_change(partial(AutoKFAC, maximize=True, **options), net, steps=12),
        first_change(
            partial(AutoKFAC, **options), net, lambda n, x: (-loss_of(n(x))).backward(), 12
        ),
    )


@pytest.mark.parametrize("lr", [1e-4, 5e-3])
def test_an_ordinary_weight_decay_only_subtracts_from_the_step(lr):
    net, batches = mlp(), data(16, 5, steps=1)
    twin, before = copy.deepcopy(net), weights(net)
    decayed = run(net, AutoKFAC(net.parameters(), lr, weight_decay=0.1), batches)
    plain = run(twin, AutoKFAC(twin.parameters(), lr, weight_decay=0), batches)
    close(plain - decayed, 0.1 * lr * before, 1e-9)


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
    twin = copy.deepcopy(net := mlp())
    optimizer = AutoKFAC(**given | {"params": net.parameters()})
    by_position = AutoKFAC(twin.parameters(), *(given[name] for name in list(theirs)[1:6]))
    close(run(net, optimizer, data(8, 5)), run(twin, by_position, data(8, 5)), 0)
    assert optimizer.defaults["weight_decay"] == AutoKFAC(net).defaults["weight_decay"]
    assert AutoKFAC(net, None).defaults == AutoKFAC(net, 1e-3).defaults


def test_an_eps_of_zero_leaves_a_parameter_whose_gradient_is_zero():
    table = nn.Embedding(4, 2)
    unused = table.weight[3].clone()
    run(table, AutoKFAC(table, eps=0, weight_decay=0), torch.randint(3, (4, 8)))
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
    optimizer = AutoKFAC(twin, 0.1)
    run(twin, optimizer, batches[:3])
    twin.load_state_dict(net.state_dict())
    optimizer.load_state_dict(through_a_file(adam.state_dict()))
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    optimizer.eval()
    close(weights(twin), weights(net), 0)
    optimizer.train()
    run(net, adam, batches[-1:])
    run(twin, optimizer, batches[-1:])
    close(*(F.normalize(each[0].bias - before[0].bias, dim=0) for each in (twin, net)))
    assert optimizer.param_groups[0]["peak"] == 4e-3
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
