"""AutoKFAC's lasting plan: what it holds, when it is rebuilt, and what its step is fit for."""

import copy
import math
import pickle
from functools import partial

import pytest
import torch
from auto_nets import MODELS, in_groups
from auto_nets import loss_of as recorded_loss
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    assert_same_state,
    backward,
    close,
    convnet,
    data,
    loss_of,
    mlp,
    run,
    through_a_file,
    weights,
)
from torch import nn

from benchmarks.tools.counting import Counter, python_calls
from benchmarks.tools.graphs import Graph, capture
from benchmarks.workloads.large_models import GPT2
from ekfac.capture.hooks import TRACEABLE
from ekfac.optim import AutoKFAC
from ekfac.optim.autokfac.state import FIRST_SCALARS

recent_compiler = pytest.mark.skipif(not TRACEABLE, reason="needs the compiler of torch 2.13")
ORDINARY = 5  # after this many steps, the next three are no refresh


def fitting(net, x):
    recorded_loss(net(x), x).backward()


def batches_of(draw, steps):
    return [draw() for _ in range(steps)]


@pytest.mark.parametrize("scale", [1, math.nan])
@pytest.mark.parametrize(("bare", "lr"), [(False, None), (True, None), (False, 0.01)])
@pytest.mark.parametrize("model", MODELS)
def test_an_ordinary_step_reads_nothing_back(model, bare, lr, scale):
    net, draw = MODELS[model]()
    optimizer = AutoKFAC(net.parameters()) if bare else AutoKFAC(net, lr and torch.tensor(lr))
    run(net, optimizer, batches_of(draw, 20), fitting)
    optimizer.zero_grad()
    optimizer.param_groups[0]["lr"] /= 2
    x = draw()
    with Counter("cpu") as counter:
        (scale * recorded_loss(net(x), x)).backward()
        counter.waits = 0 if model == "experts" else counter.waits  # whose routing reads
        optimizer.step()
    assert not counter.waits
    assert optimizer.stats()["skipped_steps"] == math.isnan(scale)


@pytest.mark.parametrize("bare", [False, True])
def test_python_calls_grow_little_with_depth(bare):
    def calls(depth):
        net = GPT2(8, depth, 50, 4)
        optimizer = AutoKFAC(net.parameters() if bare else net)
        run(net, optimizer, range(ORDINARY), lambda net, _: net.random_loss(net).backward())
        return python_calls(optimizer.step)

    assert calls(12) < min(2000, calls(2) + 10 * 12 * 3)


@pytest.mark.filterwarnings("ignore:.*steps were skipped")
@settings(max_examples=15)
@given(st.lists(st.sampled_from([1, 1, math.nan, math.inf, 1e200]), min_size=8, max_size=24))
def test_masked_steps_cost_just_their_batches(scales):
    """Also in when the refreshes come, and the state at any moment."""
    torch.manual_seed(0)
    net, batches = convnet(), data(8, 2, 4, 4, steps=len(scales) + ORDINARY)
    twin, scales = copy.deepcopy(net), [1] * ORDINARY + scales
    optimizer, plain = (AutoKFAC(n, weight_decay=0.1) for n in (net, twin))
    plain.load_state_dict(optimizer.state_dict())
    for x, scale in zip(batches, scales, strict=True):
        run(net, optimizer, [x], lambda net, x, s=scale: (s * loss_of(net(x))).backward())
        close(weights(net), run(twin, plain, [x] * (scale == 1)), 0)
        assert_same_state(optimizer.state_dict(), plain.state_dict())
    skipped = sum(scale != 1 for scale in scales)
    close(optimizer.stats(), plain.stats() | {"skipped_steps": float(skipped)}, 0)


def test_a_masked_step_leaves_the_mean_of_spoilt_statistics():
    net = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    optimizer = AutoKFAC(net)
    run(net, optimizer, data(8, 5, steps=ORDINARY))
    before = optimizer.state_dict()
    run(net, optimizer, [torch.full((8, 5), math.nan)])
    after = optimizer.state_dict()
    for state in (before, after):  # the net's own statistics have changed
        del state["param_groups"][0]["ekfac"]["seen"]
    assert_same_state(after, before)


def test_masked_steps_are_reported_at_the_next_refresh():
    def spoilt(net, x):
        backward(net, x)
        net[2].bias.grad[0] = math.nan

    net = mlp()
    optimizer = AutoKFAC(net)
    run(net, optimizer, data(8, 5, steps=17))
    run(net, optimizer, data(8, 5, steps=6), spoilt)
    with pytest.warns(RuntimeWarning, match=r"6 of the last steps.*'2\.bias' is not finite"):
        run(net, optimizer, data(8, 5))


def test_a_parameter_without_a_gradient_keeps_its_place_and_its_state():
    net = mlp()
    optimizer = AutoKFAC(net, weight_decay=0.5)
    run(net, optimizer, data(8, 5, steps=ORDINARY))
    idle, shared = list(net[2].parameters()), ("average", "clock", "calm", "turning", "rule")

    def state():
        return [(p, *(t for k, t in optimizer.state[p].items() if k not in shared)) for p in idle]

    before, addresses = copy.deepcopy(state()), [t.data_ptr() for each in state() for t in each]
    others = weights(net[4])
    for parameter in idle:
        parameter.grad = None
    optimizer.step()
    assert_same_state(state(), before)
    assert [t.data_ptr() for each in state() for t in each] == addresses
    assert (weights(net[4]) != others).all()


def test_mixed_dtypes_step_as_they_would_apart(monkeypatch):
    # The layers share their mean cosine. From this start, it changes none of the first steps.
    monkeypatch.setitem(FIRST_SCALARS, "turning", 2.0)
    dtypes = torch.float64, torch.float32, torch.bfloat16, torch.float16
    net = nn.ModuleList(nn.Linear(5, 3, dtype=dtype) for dtype in dtypes)
    twins = copy.deepcopy(net)

    def loop(layers, x):
        for layer in layers:
            backward(layer, x.to(layer.weight.dtype))

    run(net, AutoKFAC(net, 1e-5, step_multiplier=100), data(16, 5, steps=8), loop)
    for layer, twin in zip(net, twins, strict=True):
        run(
            twin,
            AutoKFAC(twin, 1e-5, step_multiplier=100),
            data(16, 5, steps=8),
            lambda twin, x: loop([twin], x),
        )
        close(weights(layer), weights(twin), 64 * torch.finfo(layer.weight.dtype).eps)


def transposed(net):
    net[5].weight.data = net[5].weight.data.T.contiguous().T
    net[5].bias.data = net[5].bias.data.repeat_interleave(2)[::2]


def moved_state(optimizer):
    for entry in optimizer.state.values():
        entry.update({name: copy.deepcopy(item) for name, item in entry.items()})


def new_memory(net):
    for tensor in (*net.parameters(), *net.buffers()):
        tensor.data = tensor.data.clone()


CHANGES = {
    "channels-last": lambda net, _: net.to(memory_format=torch.channels_last),
    "strided": lambda net, _: transposed(net),
    "new memory": lambda net, _: new_memory(net),
    "new buffer": lambda net, _: setattr(net[7], "running_var", net[7].running_var.clone()),
    "assigned": lambda net, _: net.load_state_dict(copy.deepcopy(net.state_dict()), assign=True),
    "moved state": lambda _, optimizer: moved_state(optimizer),
    "tensor rate": lambda _, optimizer: optimizer.param_groups[0].update(lr=torch.tensor(0.001)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_plan_follows_a_change_between_refreshes(name):
    net = convnet().extend([nn.Tanh(), nn.BatchNorm1d(3, affine=False)])
    twin, batches = copy.deepcopy(net), data(8, 2, 4, 4, steps=12)
    optimizer, plain = AutoKFAC(net), AutoKFAC(twin)
    run(net, optimizer, batches[:ORDINARY])
    CHANGES[name](net, optimizer)
    close(run(net, optimizer, batches[ORDINARY:]), run(twin, plain, batches))
    for each in (optimizer, plain):
        each.eval()
    close(net.state_dict(), twin.state_dict())


@pytest.mark.parametrize(
    "change",
    [
        {"weight_decay": 3.0},
        {"momentum": 0.2},
        {"lr": 2e-4},
        {"betas": (0.1, 0.5)},
        {"maximize": True},
        {"eps": 1.0},
        {"step_multiplier": 2},
        {"steps_per_epoch": 2},
        None,
    ],
)
def test_edits_of_the_groups_and_the_state_take_effect_at_once(change):
    net, batches = mlp(), data(16, 5, steps=ORDINARY + 1)
    optimizer = AutoKFAC(net)
    run(net, optimizer, batches[:-1])
    unchanged = copy.deepcopy((net, optimizer))
    if change is None:
        optimizer.state.clear()
    optimizer.param_groups[0].update(change or {})
    afresh = copy.deepcopy((net, optimizer))  # whose plan is new
    close(run(net, optimizer, batches[-1:]), run(*afresh, batches[-1:]), 0)
    assert not torch.allclose(weights(net), run(*unchanged, batches[-1:]))


@pytest.mark.parametrize("model", MODELS)
def test_resumes_bit_for_bit_between_refreshes(model):
    net, draw = MODELS[model]()
    optimizer, batches = in_groups(net), batches_of(draw, 26)
    run(net, optimizer, batches[:19], fitting)
    resumed = in_groups(twin := copy.deepcopy(net))
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    close(run(twin, resumed, batches[19:], fitting), run(net, optimizer, batches[19:], fitting), 0)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_a_pickle_does_not_repeat_the_buffers():
    net = nn.Sequential(*(nn.Linear(30, 30, bias=False) for _ in range(20)))
    optimizer = AutoKFAC(net)
    run(net, optimizer, data(8, 30))
    assert len(pickle.dumps(optimizer)) < 12 * len(pickle.dumps(net))


# torch.compile


@recent_compiler
@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"experts"}))
def test_a_compiled_step_is_one_graph_whatever_the_rate(model):
    torch.compiler.reset()
    (net, draw), graphs, runs = MODELS[model](), [], []
    twin, batches = copy.deepcopy(net), batches_of(draw, 20)

    def backend(graph, examples):
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, examples)
        graphs.append(graph)  # only now, since that may have the tracing start again
        return lambda *arguments: runs.append(1) or compiled(*arguments)

    for each in (net, twin):
        optimizer = in_groups(each)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        step = torch.compile(optimizer.step, backend=backend) if each is net else optimizer.step
        for x in batches:
            optimizer.zero_grad()
            fitting(each, x)
            step()
            schedule.step()
    close(weights(net), weights(twin))
    assert len(graphs) == 1
    assert len(runs) == 20


@recent_compiler
def test_inductor_takes_the_step_and_masks_a_bad_one(float32):
    torch.compiler.reset()
    net, batches = mlp(), data(16, 5, steps=8)
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net)
    optimizer.step = torch.compile(optimizer.step)
    spoilt = [*batches[:6], batches[0] * math.nan, *batches[6:]]
    close(run(net, optimizer, spoilt), run(twin, AutoKFAC(twin), batches), 1e-4)


# CUDA graphs


def captured(net, optimizer, x, warm_up):
    """A graph of the passes and the step, and the closure of the passes."""

    def closure():
        optimizer.zero_grad()
        fitting(net, x)

    for batch in warm_up:
        x.copy_(batch)
        optimizer.step(closure)
    with capture(graph := Graph()):
        optimizer.step(closure)
    return graph, closure


@pytest.mark.parametrize("rate", [None, partial(torch.tensor, 0.01)])
@pytest.mark.parametrize("warm_up", [3, 4])  # the second captures a step that would refresh
@pytest.mark.parametrize("model", sorted(MODELS.keys() - {"experts"}))
def test_replays_equal_eager_steps(model, warm_up, rate):
    net, draw = MODELS[model]()
    twin, batches = copy.deepcopy(net), batches_of(draw, 30)
    if model == "dense":
        batches[10] = batches[10] * math.nan
    optimizer, eager = (AutoKFAC(n, rate and rate(), capturable=True) for n in (net, twin))
    graph, closure = captured(net, optimizer, x := draw().clone(), batches[:warm_up])
    run(twin, eager, batches[:warm_up], fitting)
    for batch in batches[warm_up:]:
        for each in (optimizer, eager):
            each.param_groups[0]["lr"] *= 0.95
        x.copy_(batch)
        if not optimizer.refresh(closure):
            graph.replay()
        close(weights(net), run(twin, eager, [batch], fitting), 0)
    assert_same_state(optimizer.state_dict(), eager.state_dict())
    assert optimizer.stats() == eager.stats()


def test_misuse_of_a_graph_is_refused():
    net, x = mlp(), torch.randn(8, 5)
    with pytest.raises(RuntimeError, match="capturable=True"):
        captured(net, AutoKFAC(net), x, [x])
    optimizer = AutoKFAC(net, capturable=True)
    with pytest.raises(RuntimeError, match="outside the CUDA graph first"):
        captured(net, optimizer, x, [])
    for change in (
        lambda: optimizer.load_state_dict(optimizer.state_dict()),
        partial(new_memory, net),
    ):
        _, closure = captured(net, optimizer, x, [x])
        change()
        with pytest.raises(RuntimeError, match="capture it again"):
            optimizer.refresh(closure)
    with pytest.raises(TypeError, match="capturable"):
        AutoKFAC(net, capturable="yes")
