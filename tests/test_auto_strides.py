"""One update for several batches, and less momentum where the target moves."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from counting import Counter
from support import (
    assert_same_state,
    close,
    noisy_batches,
    noisy_loop,
    noisy_net,
    run,
    size_of,
    through_a_file,
    weights,
)
from torch import nn

from ekfac.optim import AutoKFAC

STRIDING = 129  # after this many steps of noise, a stride of 4 begins


def striding(**options):
    net = noisy_net()
    optimizer = AutoKFAC(net, **options)
    run(net, optimizer, noisy_batches(STRIDING), noisy_loop)
    assert optimizer.stats()["stride"] == 4
    return net, optimizer


def moves(net, optimizer, batches, loop=noisy_loop):
    return [not weights(net).equal(run(net, optimizer, [batch], loop)) for batch in batches]


def test_noise_gives_one_update_for_four_batches():
    net, optimizer = striding()
    assert moves(net, optimizer, noisy_batches(8)) == [False, False, False, True] * 2


@pytest.mark.parametrize(("given", "memory"), [(0.8, 0.8 ** (4**-0.7)), (0.0, 0.75)])
def test_every_batch_of_a_stride_is_in_its_update(given, memory):
    """A bias takes Adam's step, so its update has a closed form."""
    net, optimizer = striding(weight_decay=2.0, momentum=given)
    bias = net[0].bias
    start, entry = bias.detach().clone(), copy.deepcopy(optimizer.state[bias])
    momentum, square = entry["momentum"], entry["square"]
    for batch in noisy_batches(4):
        run(net, optimizer, [batch], noisy_loop)
        momentum, square = momentum.lerp(bias.grad, 1 - memory), square.lerp(bias.grad**2, 0.01)
    steps = STRIDING + 4
    adam = momentum / (1 - memory**steps) / ((square / (1 - 0.99**steps)).sqrt() + 1e-8)
    close(bias, start * 0.998**4 - 0.042 * optimizer.stats()["pace"] * 4**0.8 * adam)


def test_stats_give_the_size_of_a_strides_update():
    net, optimizer = striding()
    before = weights(net[0])
    run(net, optimizer, noisy_batches(4), noisy_loop)
    close(optimizer.stats()["size/0"], size_of((weights(net[0]) - before)[:-32]))


@pytest.mark.parametrize("waiting", range(4))
@pytest.mark.parametrize("form", ["state", "pickle"])
def test_resumes_bit_for_bit_inside_a_stride(waiting, form):
    (net, optimizer), batches = striding(), noisy_batches(90)
    run(net, optimizer, batches[:waiting], noisy_loop)
    twin, resumed = copy.deepcopy((net, optimizer))
    if form == "state":
        resumed = AutoKFAC(twin)
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    close(run(twin, resumed, batches, noisy_loop), run(net, optimizer, batches, noisy_loop), 0)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("place", range(4))
def test_a_bad_batch_in_a_stride_changes_no_tensor_and_reads_nothing(place, device):
    net, optimizer = striding()
    run(net, optimizer, noisy_batches(place), noisy_loop)
    before, start = optimizer.state_dict()["state"], weights(net)
    with Counter(device.type) as counter:
        run(net, optimizer, noisy_batches(1) * math.nan, noisy_loop)
    assert not counter.waits
    assert_same_state(optimizer.state_dict()["state"], before)
    close(weights(net), start, 0)
    assert run(net, optimizer, noisy_batches(80), noisy_loop).isfinite().all()
    assert optimizer.stats()["skipped_steps"] == 1


def test_an_edit_inside_a_stride_wins():
    net, optimizer = striding()
    net[0].weight.data.zero_()
    for batch in noisy_batches(4):
        run(net, optimizer, [batch], noisy_loop)
        before = weights(net)
        optimizer.eval()
        close(weights(net), before, 0)
        optimizer.train()


def test_a_scaler_a_clip_and_a_scheduler(float32, device):
    net, batches = noisy_net(), noisy_batches(STRIDING + 8)
    twin, scaler = copy.deepcopy(net), torch.amp.GradScaler(device.type, growth_interval=30)
    for each, scaling in [(net, scaler), (twin, torch.amp.GradScaler(enabled=False))]:
        optimizer = AutoKFAC(each)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, STRIDING + 5, 0.0)
        for step, batch in enumerate(batches):
            optimizer.zero_grad()
            scaling.scale((each(batch[:, :32]) - batch[:, 32:]).square().mean()).backward()
            scaling.unscale_(optimizer)
            nn.utils.clip_grad_norm_(each.parameters(), 0.1)
            scaling.step(optimizer)
            scaling.update()
            schedule.step()
            if step == STRIDING + 4:
                last = weights(each)
        assert optimizer.stats()["stride"] == 4
        close(weights(each), last, 0)
    close(weights(net), weights(twin), 1e-4)


def test_a_compiled_step_strides_alike():
    torch.compiler.reset()
    (net, optimizer), batches = striding(), noisy_batches(12)
    twin, compiled = copy.deepcopy((net, optimizer))
    compiled.step = torch.compile(compiled.step, backend="aot_eager")
    close(run(twin, compiled, batches, noisy_loop), run(net, optimizer, batches, noisy_loop))


@pytest.mark.parametrize(("rows", "options"), [(600, {}), (8, {"capturable": True})])
def test_large_batches_and_graphs_have_no_strides(rows, options):
    net = noisy_net()
    assert all(moves(net, AutoKFAC(net, **options), noisy_batches(STRIDING, rows)))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_layers_that_take_turns_are_never_passed_over(set_to_none):
    net = nn.ModuleList([noisy_net(), noisy_net()])
    optimizer = AutoKFAC(net)
    for step, batch in enumerate(noisy_batches(STRIDING)):
        optimizer.zero_grad(set_to_none)
        noisy_loop(net[step % 2], batch)
        before = net[step % 2][0].weight.detach().clone()
        optimizer.step()
        assert not net[step % 2][0].weight.equal(before)


def test_a_drift_leaves_no_momentum_to_overshoot_a_turn():
    net, x = nn.Linear(4, 1, bias=False), torch.randn(8, 4)
    optimizer = AutoKFAC(net)
    run(net, optimizer, [x] * 30, lambda net, x: net(x).sum().backward())
    before = net(x).sum()
    run(net, optimizer, [x], lambda net, x: (-net(x)).sum().backward())
    assert net(x).sum() > before


@pytest.mark.parametrize("moves_on", [True, False])
def test_only_a_target_that_moves_swings(moves_on):
    """The same fit to a line, which either jumps at every third step or stays."""
    net, x = nn.Linear(4, 1, bias=False), torch.randn(64, 4)
    optimizer, lines = AutoKFAC(net), torch.randn(44 if moves_on else 1, 4, 1)
    targets = (x @ (lines / lines.norm(dim=1, keepdim=True))).expand(44, -1, -1)
    batches = targets.repeat_interleave(3, 0)
    run(net, optimizer, batches, lambda net, y: F.mse_loss(net(x), y).backward())
    swing = optimizer.state_dict()["param_groups"][0]["ekfac"]["pace"]["swing"]
    assert swing > 0.15 if moves_on else swing == 0
