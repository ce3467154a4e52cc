"""The guard against overfitting, and the count of an epoch that it goes by."""

import copy
import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same_state, close, noisy_loop, noisy_net, run, through_a_file, weights
from torch import nn
from training import batches as shuffled

from ekfac.capture.tags import tags_of
from ekfac.optim import AutoKFAC
from ekfac.optim.autokfac.factors import refresh_schedule
from ekfac.optim.autokfac.repeats import Repeats

BATCH = 32
ORDERS = {
    "shuffled": lambda count: shuffled(count, BATCH, 0),
    "drawn": lambda count: (torch.randint(count, (BATCH,)) for _ in itertools.count()),
    "fixed": lambda count: itertools.cycle(torch.arange(count).split(BATCH)),
}


def epoch_of(batches, steps=1500):
    repeats = Repeats()
    for step, batch in zip(range(steps), batches, strict=False):
        if refresh_schedule(step, 100):
            repeats.note(sorted(tags_of(batch).tolist()), step)
    return repeats.epoch


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("steps", [8, 25, 100])
def test_an_epoch_is_counted(order, steps):
    examples = torch.randn(steps * BATCH, 3)
    found = epoch_of(examples[rows] for rows in ORDERS[order](len(examples)))
    assert 0.75 * steps < found < (2.5 if order == "fixed" else 1.3) * steps


def test_fresh_examples_and_common_inputs_make_no_epoch():
    assert epoch_of(torch.randn(1500, BATCH, 3)) == math.inf
    contexts = (5000 ** torch.rand(1500, BATCH, 1) ** 2).long()  # a few are far the commonest
    assert epoch_of(contexts) == math.inf


def test_tags_tell_examples_apart_whatever_their_place_and_padding():
    tokens = torch.cartesian_prod(*[torch.arange(1, 20)] * 3)
    tags = tags_of(tokens)
    assert len(tags.unique()) == len(tokens)
    assert tags_of({"ids": F.pad(tokens.flip(0), (0, 4)), "scale": 2}).equal(tags.flip(0))


def few(count=256, noise=1.0):
    x = torch.randn(count, 32)
    return torch.cat([x, x[:, :8] + noise * torch.randn(count, 8)], 1)


def epochs(examples, steps):
    return [examples[rows] for rows in itertools.islice(ORDERS["shuffled"](len(examples)), steps)]


def wide_net():
    return nn.Sequential(nn.Linear(32, 256), nn.ReLU(), nn.Linear(256, 8))


def held_out_loss(examples, held_out):
    torch.manual_seed(0)
    run(net := wide_net(), optimizer := AutoKFAC(net), epochs(examples, 300), noisy_loop)
    optimizer.eval()
    return F.mse_loss(net(held_out[:, :32]), held_out[:, 32:])


@pytest.mark.parametrize(("noise", "most"), [(1.0, 0.85), (0.0, 1.0)])
def test_it_helps_with_noise_and_does_no_harm_without(noise, most, monkeypatch, float32):
    sets = few(noise=noise), few(2000, noise)
    guarded = held_out_loss(*sets)
    monkeypatch.setattr("ekfac.optim.autokfac.guard._STANDARD_ERRORS", 0)
    assert guarded <= most * held_out_loss(*sets)


def guarded(**options):
    net, batches = wide_net(), epochs(few(), 90)
    run(net, optimizer := AutoKFAC(net, **options), batches[:60], noisy_loop)
    assert optimizer.stats()["pull"] > 0
    return net, optimizer, batches[60:]


@pytest.mark.parametrize("case", ["fresh", "one batch", "small net"])
def test_where_it_has_no_business_the_run_is_unchanged(case, monkeypatch):
    net = noisy_net() if case == "small net" else wide_net()
    batches = [few(32)] * 80 if case == "one batch" else epochs(few(2560), 80)
    batches, twin = epochs(few(), 80) if case == "small net" else batches, copy.deepcopy(net)
    found = run(net, AutoKFAC(net), batches, noisy_loop)
    monkeypatch.setattr("ekfac.optim.autokfac.guard._STANDARD_ERRORS", 0)
    close(found, run(twin, AutoKFAC(twin), batches, noisy_loop), 0)


def test_it_spares_a_matrix_whose_gradient_is_zero():
    net, optimizer, batches = guarded()
    before = net[0].weight.detach().clone()

    def silenced(net, batch):
        noisy_loop(net, batch)
        net[0].weight.grad.zero_()

    run(net, optimizer, batches, silenced)
    close(net[0].weight, before, 0)


def test_a_larger_weight_decay_takes_its_place():
    assert all(guarded()[1].state_dict()["param_groups"][0]["ekfac"]["pulls"].values())
    decayed = guarded(weight_decay=20)[1]
    assert not any(decayed.state_dict()["param_groups"][0]["ekfac"]["pulls"].values())


def test_resumes_bit_for_bit():
    net, optimizer, batches = guarded()
    resumed = AutoKFAC(twin := copy.deepcopy(net))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    close(run(twin, resumed, batches, noisy_loop), run(net, optimizer, batches, noisy_loop), 0)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("way", ["accumulated", "uphill", "compiled"])
def test_other_loops_are_guarded_alike(way):
    net, batches = wide_net(), epochs(few(), 40)
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net, maximize=way == "uphill")
    call = torch.compile(net, backend="aot_eager") if way == "compiled" else net

    def loop(net, batch):
        parts = batch.chunk(2 if way == "accumulated" else 1)
        for part in parts:
            loss = F.mse_loss(call(part[:, :32]), part[:, 32:]) / len(parts)
            (-loss if way == "uphill" else loss).backward()

    run(net, optimizer, batches, loop)
    assert optimizer.stats()["pull"] > 0
    close(weights(net), run(twin, AutoKFAC(twin), batches, noisy_loop), 1e-6)


def test_packed_projections_are_pulled_alike_uphill():
    def loop(sign):
        def backward(net, batch):
            tokens = batch[:, :32].view(-1, 2, 16)
            (sign * F.mse_loss(net(tokens)[:, 0, :8], batch[:, 32:])).backward()

        return backward

    net, batches = nn.TransformerEncoderLayer(16, 2, 256, 0, batch_first=True), epochs(few(), 40)
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net, maximize=True)
    run(net, optimizer, batches, loop(-1))
    assert optimizer.stats()["pull"] > 0
    close(weights(net), run(twin, AutoKFAC(twin), batches, loop(1)), 1e-6)


@pytest.mark.parametrize("damaged", [3, "{", "{}", '{"sizes": -1}'])
def test_a_damaged_guard_is_refused(damaged):
    optimizer = AutoKFAC(wide_net())
    state = optimizer.state_dict()
    state["param_groups"][0]["ekfac"]["guard"] = damaged
    with pytest.raises(ValueError, match="guard"):
        optimizer.load_state_dict(state)
