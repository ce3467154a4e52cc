"""AutoKFAC's state: what it holds, and what it loads into."""

import copy
import gc
import math
import pickle
import weakref

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import Wired, assert_same_state, close, data, mlp, run, through_a_file, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from benchmarks.tools.counting import Counter
from ekfac.optim import AutoKFAC

every_form = pytest.mark.parametrize("given", [lambda net: net, nn.Module.parameters])


def normed():
    return mlp().extend([nn.BatchNorm1d(3), nn.Linear(3, 70)])


@every_form
@pytest.mark.parametrize("stop", [0, 1, 3, 5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_resumes_bit_for_bit(stop, dtype, given):
    net, batches = normed().to(dtype), [x.to(dtype) for x in data(16, 5, steps=10)]
    optimizer = AutoKFAC(given(net), steps_per_epoch=5, update_freq=3)
    run(net, optimizer, batches[:stop])
    twin, saved = copy.deepcopy(net), optimizer.state_dict()
    expected = run(net, optimizer, batches[stop:])
    resumed = AutoKFAC(given(twin), 0.5)
    resumed.load_state_dict(through_a_file(saved))
    close(run(twin, resumed, batches[stop:]), expected, 0)
    assert_same_state(resumed.state_dict(), optimizer.state_dict())


def test_the_groups_and_the_entries_are_all_of_the_state():
    """Wrappers such as ZeroRedundancyOptimizer move those, and never call load_state_dict."""
    net, batches = normed(), data(16, 5, steps=14)
    run(net, optimizer := AutoKFAC(net.parameters(), 4e-3), batches[:7])
    twin, state, (group,) = copy.deepcopy((net, dict(optimizer.state), optimizer.param_groups))
    other = AutoKFAC(twin.parameters())
    other.state.update(state)
    other.param_groups[0].update(group)
    close(run(twin, other, batches[7:]), run(net, optimizer, batches[7:]), 0)


@every_form
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_helpers_make_the_state_with_a_step_that_decides_nothing(given, tmp_path):
    net = nn.Sequential(nn.Embedding(50, 5), normed())
    net.unused, batches = nn.Parameter(torch.ones(2, 2)), torch.randint(50, (12, 8))
    twin, other = copy.deepcopy(net), copy.deepcopy(net)
    optimizer = AutoKFAC(given(net))
    get_optimizer_state_dict(net, optimizer)
    close(
        run(net, optimizer, batches[:6]), run(twin, plain := AutoKFAC(given(twin)), batches[:6]), 0
    )

    dcp.save(get_optimizer_state_dict(twin, plain), checkpoint_id=tmp_path)
    other.load_state_dict(twin.state_dict())
    dcp.load(
        state := get_optimizer_state_dict(other, resumed := AutoKFAC(given(other))),
        checkpoint_id=tmp_path,
    )
    set_optimizer_state_dict(other, resumed, state)
    close(run(other, resumed, batches[6:]), run(net, optimizer, batches[6:]), 0)

    dcp.save(plain.state_dict(), checkpoint_id=tmp_path / "plain")
    dcp.load(
        state := (fresh := AutoKFAC(given(other))).state_dict(), checkpoint_id=tmp_path / "plain"
    )
    with pytest.raises(ValueError, match="get_optimizer_state_dict"):
        fresh.load_state_dict(state)


def test_moving_the_state_frees_its_memory():
    net, batches = normed(), data(16, 5, steps=8)
    twin = copy.deepcopy(net)
    with Counter("cpu") as counter:
        run(net, optimizer := AutoKFAC(net), batches[:4])
        net.zero_grad()
        held = counter.bytes
    for entry in optimizer.state.values():
        entry.update({key: t.clone() for key, t in entry.items() if torch.is_tensor(t)})
    averages = sum(p.nbytes for p in net.parameters())
    assert (
        held - counter.bytes > 3 * averages + optimizer.state[net[6].weight]["left_vectors"].nbytes
    )
    close(run(net, optimizer, batches[4:]), run(twin, AutoKFAC(twin), batches), 0)


@pytest.mark.parametrize("saver", ["net", "parameters"])
def test_either_form_loads_the_others_state(saver):
    makers = [AutoKFAC, lambda net: AutoKFAC(net.parameters())][:: 1 if saver == "net" else -1]
    net, batches = normed(), data(16, 5, steps=16)
    run(net, optimizer := makers[0](net), batches[:12])
    resumed = makers[1](twin := copy.deepcopy(net))
    resumed.load_state_dict(optimizer.state_dict())
    close(run(twin, resumed, batches[12:]), run(net, optimizer, batches[12:]), 0)
    assert all(("average" in entry) == (saver != "net") for entry in resumed.state.values())


@pytest.mark.parametrize("how", ["train", "step", "another net"])
def test_a_state_from_eval_gives_parameters_their_training_weights_back(how):
    net, batches = mlp(), data(16, 5, steps=14)
    trained = run(net, optimizer := AutoKFAC(net), batches[:12])
    optimizer.eval()
    twin = mlp() if how == "another net" else copy.deepcopy(net)
    before, resumed = weights(twin), AutoKFAC(twin.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    resumed.load_state_dict(through_a_file(resumed.state_dict()))
    resumed.eval()
    close(weights(twin), before, 0)
    if how == "step":
        close(run(twin, resumed, batches[12:]), run(net, optimizer, batches[12:]), 0)
    else:
        resumed.train()
        close(weights(twin), trained if how == "train" else before, 0)


def test_a_state_is_not_loaded_into_other_layers():
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    run(net, optimizer := AutoKFAC(net), data(8, 5))
    params = [p for layer in reversed(net) for p in layer.parameters()]
    with pytest.raises(ValueError, match=r"parameter 0 was '0\.weight'.*same order"):
        AutoKFAC(net, params=params).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda state: state["state"][2]["momentum"].fill_(math.nan), r"2\.weight"),
        (lambda state: state["state"][2].pop("left_vectors"), r"2\.weight"),
        (lambda state: state["state"][2].pop("average"), r"2\.weight"),
        (lambda state: state["state"][2].update(rule=3), "rule"),
        (lambda state: state["state"].pop(2), r"2\.weight"),
        (lambda state: state["param_groups"][0].pop("ekfac"), "another kind"),
        (lambda state: state["param_groups"][0]["ekfac"].update(version=5), "version 5"),
        (lambda state: state["param_groups"][0]["ekfac"].update(seen='{"a": [1]}'), "seen"),
        (lambda state: state["param_groups"][0]["ekfac"].pop("buffers"), "buffers"),
        (lambda state: state["param_groups"][0]["params"].pop(), "sizes"),
    ],
)
def test_a_damaged_state_is_refused(damage, message):
    run(net := normed(), optimizer := AutoKFAC(net), data(8, 5))
    damage(state := optimizer.state_dict())
    run(net, optimizer, data(8, 5))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(state)
    assert_same_state(optimizer.state_dict(), before)


def test_given_parameters_it_is_pickled_without_their_net():
    net = Wired(lambda net, x: net.body(x), body=normed())  # which cannot be pickled
    run(net, optimizer := AutoKFAC(net.parameters()), data(16, 5, steps=12))
    assert_same_state(pickle.loads(pickle.dumps(optimizer)).state_dict(), optimizer.state_dict())


def test_close_lets_go_of_the_net_and_keeps_the_training_weights():
    net, batches = mlp(), data(16, 5, steps=14)
    twin, around = copy.deepcopy(net), nn.Sequential(net)
    run(net, optimizer := AutoKFAC(around), batches[:12])
    optimizer.eval()
    optimizer.close()
    reference = weakref.ref(around)
    del around
    gc.collect()
    assert reference() is None
    optimizer.train()
    close(run(net, optimizer, batches[12:]), run(twin, AutoKFAC(twin), batches), 0)


def test_a_state_that_has_lost_its_names_is_refused():
    """Otherwise it would load into parameters of any order."""
    run(net := mlp(), optimizer := AutoKFAC(net), data(8, 5))
    state = optimizer.state_dict()
    del state["param_groups"][0]["ekfac"]["order"]
    with pytest.raises(ValueError, match="order"):
        optimizer.load_state_dict(state)
