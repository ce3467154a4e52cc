"""What the user writes into the net wins over `eval()`, `train()` and `step()`."""

import copy
import math
import statistics

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_same_state, backward, close, data, run, through_a_file, weights
from torch import nn
from torch.nn.utils import prune

from ekfac.fingerprint import fingerprints
from ekfac.optim import AutoKFAC


def make(dtype=torch.float64):
    layers = nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 3)
    layers[3].requires_grad_(False)
    return nn.Sequential(*layers).to(dtype)


def values(net):
    return {k: t.clone() for k, t in net.state_dict().items() if t.is_floating_point()}


def nudge(tensor):
    """By the least that its precision allows."""
    tensor.view(-1).view(torch.int16)[0] += 1


EDITS = {
    "mask": lambda net: net[0].weight.data.mul_(torch.rand(4, 5) < 0.5).add_(1e-2),
    "reset": lambda net: net[4].reset_parameters(),
    "load": lambda net: net.load_state_dict(make().state_dict() | net[3].state_dict(prefix="3.")),
    "new memory": lambda net: setattr(net[4].bias, "data", net[4].bias.data + 1),
    "negate": lambda net: net[0].weight.data.neg_(),
    "permute": lambda net: net[0].weight.data.copy_(net[0].weight.data.flip(0)),
    "nudge": lambda net: nudge(net[1].weight.data),
}


class Expected:
    """What a user expects, with whole copies: the mean is of the updates since the last edit."""

    def __init__(self, net):
        self.net, self.evaluating, self.trained, self.mean, self.age = net, False, None, None, 0

    def edit(self):
        self.trained, self.age = None, 0

    def step(self):
        self.age, now = self.age + 1, {k: t.double() for k, t in values(self.net).items()}
        weight = min(1, 8 / max(self.age, 1))
        self.mean = {k: (self.mean or now)[k].lerp(t, weight) for k, t in now.items()}

    def switch(self, evaluating):
        """Returns what the net must hold afterwards, and whether to the last bit."""
        now, was, self.evaluating = values(self.net), self.evaluating, evaluating
        if evaluating and not was and self.age > 0:
            self.trained = now
            return {k: t.to(now[k].dtype) for k, t in self.mean.items()}, False
        if was and not evaluating:
            now, self.trained = self.trained or now, None
        return now, True


EVENTS = [*["steps"] * 4, *["eval", "train"] * 3, "step", "undone", "resume", "copy", *EDITS]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@settings(max_examples=30)
@given(st.lists(st.sampled_from(EVENTS), min_size=6, max_size=16), st.booleans())
def test_drawn_sequences_do_what_a_user_expects(dtype, events, net_first):
    torch.manual_seed(0)
    net = make(dtype)
    optimizer, expected, unused = AutoKFAC(net), Expected(net), dict(EDITS)

    def switch(evaluating):
        wanted, is_exact = expected.switch(evaluating)
        optimizer.eval() if evaluating else optimizer.train()
        close(values(net), wanted, 0 if is_exact else max(torch.finfo(dtype).eps, 1e-12))

    for event in [*events, "eval", "train"]:
        if event in ("eval", "train"):
            switch(event == "eval")
        elif event in EDITS:
            if edit := unused.pop(event, None):  # some undo themselves if they come twice
                edit(net)
                expected.edit()
        elif event == "undone":
            saved = copy.deepcopy(net.state_dict())
            EDITS["load"](net)
            net.load_state_dict(saved)
        elif event == "copy":
            net, optimizer = copy.deepcopy((net, optimizer))
        elif event == "resume":
            saved = through_a_file([net.state_dict(), optimizer.state_dict()])
            optimizer = AutoKFAC(net := make(dtype))
            for each, state in [*zip((net, optimizer), saved, strict=True)][:: 2 * net_first - 1]:
                each.load_state_dict(state)
        else:
            switch(False)
            unused = dict(EDITS)
            for x in torch.randn(11 if event == "steps" else 1, 8, 5).to(dtype):
                run(net, optimizer, [x])
                expected.step()
        expected.net = net


def trained(steps=20, net=None):
    net = net or make()
    run(net, optimizer := AutoKFAC(net), data(16, 5, steps=steps))
    return net, optimizer


def new_head(net):
    net[4] = nn.Linear(4, 3)


def new_norm(net):
    net[1] = nn.BatchNorm1d(7)


def pruned(net):
    prune.l1_unstructured(net[0], "weight", 0.5)


OTHER_EDITS = {
    "frozen": lambda net: net[3].weight.data.add_(0.1),
    "statistics": lambda net: net[1].running_var.data.mul_(2),
    "reset statistics": lambda net: net[1].reset_running_stats(),
    "new head": new_head,
    "new norm": new_norm,
    "new layer": lambda net: net.append(nn.Linear(3, 3)),
    "resized": lambda net: setattr(net[4].bias, "data", torch.zeros(1)),
    "pruned": pruned,
    "rounded": lambda net: net.bfloat16(),
}


@pytest.mark.filterwarnings("ignore:the net has changed")
@pytest.mark.parametrize("saves", [False, True])
@pytest.mark.parametrize("name", OTHER_EDITS)
def test_eval_leaves_a_net_that_was_changed_in_any_way(name, saves):
    net, optimizer = trained()
    OTHER_EDITS[name](net)
    before = values(net)
    if saves:
        state, optimizer = optimizer.state_dict(), AutoKFAC(net, params=optimizer.param_groups)
        optimizer.load_state_dict(state)
    for switch in (optimizer.eval, optimizer.train):
        switch()
        assert_same_state(values(net), before)


@pytest.mark.filterwarnings("ignore:the net has changed")
@pytest.mark.parametrize("name", OTHER_EDITS)
def test_train_keeps_what_was_written_after_eval(name):
    net, optimizer = trained()
    optimizer.eval()
    before = values(net)
    OTHER_EDITS[name](net)
    written = {k: t for k, t in values(net).items() if k not in before or not t.equal(before[k])}
    optimizer.train()
    assert written
    assert_same_state({key: values(net)[key] for key in written}, written)


@pytest.mark.parametrize("name", ["frozen", "statistics"])
def test_the_mean_comes_back_after_an_edit(name):
    net, optimizer = trained()
    OTHER_EDITS[name](net)
    optimizer.eval()
    optimizer.train()
    mean = weights(net)
    for age, x in enumerate(data(16, 5, steps=12), start=1):
        mean = mean.lerp(run(net, optimizer, [x]), min(1, 8 / age))
    optimizer.eval()
    close(weights(net), mean)


def test_frozen_statistics_that_are_edited_between_steps():
    net, optimizer = trained(net=make().eval())
    net[1].running_mean.fill_(0.5)
    run(net, optimizer, data(16, 5))
    optimizer.eval()
    assert (net[1].running_mean == 0.5).all()


@pytest.mark.parametrize("norm", [nn.BatchNorm1d, nn.InstanceNorm1d])
def test_passes_are_no_edit(norm):
    net = nn.Sequential(nn.Conv1d(2, 4, 1), norm(4, track_running_stats=True))
    twin, batches = copy.deepcopy(net), data(8, 2, 5, steps=20)
    optimizers = AutoKFAC(net), AutoKFAC(twin)
    for each, optimizer in zip((net, twin), optimizers, strict=True):
        run(each, optimizer, batches[:12])
        if each is net:
            optimizer.load_state_dict(optimizer.state_dict())
        before = run(each, optimizer, batches[12:])
        if each is net and norm is nn.BatchNorm1d:
            net(batches[0])
        optimizer.eval()
    assert not torch.equal(weights(twin), before)
    close(values(net), values(twin), 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_constraint_after_every_step_holds_for_the_mean(dtype):
    net = make(dtype)
    optimizer, keep = AutoKFAC(net), torch.rand(4, 5) < 0.5
    for x in data(16, 5, steps=20):
        run(net, optimizer, [x.to(dtype)])
        net[0].weight.data.mul_(keep)
    optimizer.param_groups[0]["lr"] = 0.0  # nothing of the exact weights may come back either
    run(net, optimizer, [x.to(dtype)] * 3)
    optimizer.eval()
    assert not net[0].weight[~keep].any()


class Merging(nn.Module):
    """An adapter that is added to its frozen base in `eval()`."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(5, 3).requires_grad_(False)
        self.change = nn.Parameter(torch.zeros(3, 5))

    def train(self, mode=True):
        self.base.weight.data += (self.training - mode) * self.change.detach()
        return super().train(mode)

    def forward(self, x):
        return self.base(x) + self.training * x @ self.change.T


@pytest.mark.parametrize("leaving", [1, -1])
@pytest.mark.parametrize("entering", [1, -1])
def test_an_adapter_that_merges_itself_keeps_its_base(entering, leaving):
    net = Merging()
    base, optimizer = (
        net.base.weight.clone(),
        AutoKFAC(net),
    )
    for _ in range(3):
        run(net, optimizer, data(16, 5, steps=15))
        for switch in (net.eval, optimizer.eval)[::entering] + (net.train, optimizer.train)[
            ::leaving
        ]:
            switch()
    close(net.base.weight, base, 1e-12)


@pytest.mark.parametrize("ours", ["head", "matrices"])
def test_beside_another_optimiser(ours):
    """Statistics that depend on its weights are never set beside a mean of ours alone."""
    net = make()
    chosen = set(net[4].parameters()) if ours == "head" else {net[0].weight, net[4].weight}
    optimizer = AutoKFAC(net, params=[p for p in net.parameters() if p in chosen])
    other = torch.optim.AdamW([p for p in net.parameters() if p not in chosen], 0.01)
    for x in data(16, 5, steps=20):
        net.zero_grad()
        backward(net, x)
        optimizer.step()
        other.step()
    before = values(net)
    optimizer.eval()
    changed = {name for name, tensor in values(net).items() if not tensor.equal(before[name])}
    assert changed == ({"4.weight", "4.bias"} if ours == "head" else set())


class Centred(nn.Module):
    """A norm layer of the user's own."""

    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("centre", torch.zeros(3), persistent)

    def forward(self, x):
        self.centre.lerp_(x.detach().mean(0), 0.1)
        return x - self.centre


@pytest.mark.parametrize(
    ("last", "is_averaged"),
    [
        (lambda: Centred(persistent=True), False),
        (lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), False),
        (lambda: Centred(persistent=False), True),  # which makes it a cache
    ],
)
def test_weights_are_not_averaged_without_the_buffers_that_follow_them(last, is_averaged):
    net, optimizer = trained(net=make().append(last()))
    before = weights(net)
    optimizer.eval()
    assert torch.equal(weights(net), before) != is_averaged


@pytest.mark.parametrize("steps", [0, 12])
def test_a_validation_under_inference_mode_changes_no_step(steps):
    net, batches = make(torch.bfloat16), [x.bfloat16() for x in data(16, 5, steps=20)]
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net)
    run(net, optimizer, batches[:steps])
    with torch.inference_mode():
        optimizer.eval()
        net.eval()(batches[0])
        optimizer.train()
    run(net.train(), optimizer, batches[steps:])
    run(twin, plain := AutoKFAC(twin), batches)
    assert_same_state(optimizer.state_dict(), plain.state_dict())


def test_eval_takes_effect_inside_autocast(float32):
    (net, optimizer), x = trained(net=make(torch.float32)), torch.randn(8, 5)
    with torch.autocast("cpu", torch.bfloat16):
        net.eval()(x)
        optimizer.eval()
        inside = net(x)
    with torch.autocast("cpu", torch.bfloat16):
        close(inside, net(x), 0)


@pytest.mark.parametrize("every", [1, 5, 25])
def test_a_script_that_never_calls_train_again_ends_well(every, float32):
    """The run is chaotic, so that one start's two ends can differ threefold either way."""
    x = torch.randn(64, 4)
    y = x.sin().sum(1, keepdim=True)

    def end(original, evaluates):
        optimizer = AutoKFAC(net := copy.deepcopy(original))
        for _ in range(200 // every):
            run(net, optimizer, [x] * every, lambda net, x: F.mse_loss(net(x), y).backward())
            if evaluates:
                optimizer.eval()
        return F.mse_loss(net(x), y).item()

    starts = [nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)) for _ in range(5)]
    assert statistics.median(end(net, True) / end(net, False) for net in starts) < 3


def test_one_bad_batch_does_not_spoil_the_mean_of_the_statistics():
    net, optimizer = trained()
    run(net, optimizer, [torch.full((8, 5), math.nan), *data(16, 5)])
    for switch in (optimizer.eval, optimizer.train):
        switch()
        optimizer.load_state_dict(optimizer.state_dict())
        assert all(tensor.isfinite().all() for tensor in values(net).values())


@pytest.mark.parametrize("shape", [(4, 4), (128, 128), (1024, 64)])
def test_a_fingerprint_is_of_the_values_alone(shape):
    t = torch.randn(shape).bfloat16().float()
    same = [t, t.double(), t.bfloat16(), t.T.contiguous().T]
    swapped, nudged, fine = t.clone(), t.double(), t.double() + 1e-3
    swapped[[0, -1]] = t[[-1, 0]]
    nudge(nudged)
    nudge(finer := fine.clone())
    other = [fine, finer, -t, 2 * t, t.T, t.flip(1), t.roll(1), swapped, nudged, 0 * t]
    found = list(fingerprints(dict(enumerate(same + other))).values())
    assert len(set(found[: len(same)])) == 1
    assert len(set(found)) == 1 + len(other)
