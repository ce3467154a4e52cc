"""States and pickles of released versions load, and go on as they did then."""

import copy
from contextlib import contextmanager, nullcontext
from unittest import mock

import pytest
import released
import torch
import torch.distributed.checkpoint as dcp
from released import CASES, FIXTURES, step, unpickled
from support import assert_same_state, close, weights
from torch import nn
from torch.distributed.checkpoint import state_dict as helpers
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import ekfac
from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.state import stored_rule

RELEASES = ["1", "03a2fd9", "e6a5dfa"]
FORMATS = [*RELEASES, "2", "3", "4", "auto", "sgld-2"]  # A number has AutoKFAC alone.
every_release = pytest.mark.parametrize("release", RELEASES)


def objects(version):
    return torch.load(FIXTURES / f"objects-{version}.pt", weights_only=True)


def as_saved_today(state):
    """The counts of steps were in float64, which some devices lack."""
    entries = {
        index: entry | {"step": entry["step"].float()}
        for index, entry in state.get("state", {}).items()
    }
    return state | {"state": entries} if entries else state


def version_of(state):
    return state["param_groups"][0]["ekfac"]["version"]


def assert_same_pace(net, ours, theirs):
    """Of changes to the weights. A group's matrices keep their size together, and roughly each."""
    sizes = [p.numel() for p in net.parameters()]
    pairs = zip(net.parameters(), ours.split(sizes, -1), theirs.split(sizes, -1), strict=True)
    matrices = []
    for parameter, now, then in pairs:
        assert now.any() == then.any()
        # A table that is tied to the head was a matrix, and now takes Adam's step.
        is_table = any(parameter is m.weight for m in net.modules() if type(m) is nn.Embedding)
        if parameter.ndim > 1 and then.any() and not is_table:
            assert (now * then).sum() > 0
            matrices.append([now.norm(), then.norm()])
    now, then = torch.tensor(matrices).norm(dim=0)
    assert 0.8 < now / then < 1.25


def assert_carried_over(optimizer, state):
    """All that an earlier format had, and that has kept its meaning."""
    now, shared = optimizer.state_dict(), state["param_groups"][0]["ekfac"]
    ours = now["param_groups"][0]["ekfac"]
    for index, entry in state["state"].items():
        kept = {name: tensor for name, tensor in entry.items() if name not in ("remainder", "step")}
        assert_same_state({name: now["state"][index][name] for name in kept}, kept)
        assert now["state"][index]["step"] == entry["step"]
    assert optimizer.stats()["steps"] == shared["steps"]
    if shared["version"] > 1:
        assert ours["evaluating"] == shared["evaluating"]
        assert ours["age"] == shared.get("age", shared["steps"])
        for name, entry in shared["buffers"].items():
            assert_same_state(ours["buffers"][name]["average"], entry["average"])
        for entry in now["state"].values():
            assert {key: entry[key] for key in ("excess", "calm")} == {
                key: shared["pace"][key] for key in ("excess", "calm")
            }


@contextmanager
def the_rules_of(version, optimizer):
    """Puts back the rules that differ on purpose from those of an earlier format.

    The warm-up was longer, format 3 had no floor, and at its own pace format 2 gave narrow layers
    smaller steps.
    """
    if version == 3:
        rule = mock.patch.dict(optimizer.param_groups[0], floor_share=0.0)
    elif any(group["peak"] is None for group in optimizer.param_groups):
        rule = nullcontext()
    else:
        rule = mock.patch.object(step_size, "_MIN_FAN_IN", 64)
    with rule, mock.patch.object(step_size, "_WARM_UP", 10):
        yield


def assert_migrated(net, optimizer, state, x, expected):
    assert_carried_over(optimizer, state)
    before = weights(net)
    with the_rules_of(version_of(state), optimizer):
        assert_same_pace(net, step(net, optimizer, x) - before, expected - before)
    fresh = AutoKFAC(net, params=optimizer.param_groups[0]["params"])
    fresh.load_state_dict(optimizer.state_dict())
    assert_same_state(
        fresh.state_dict()["state"][0]["square"], optimizer.state_dict()["state"][0]["square"]
    )


def assert_continues(net, stepper, saved, name):
    if name.startswith("AutoKFAC") and version_of(saved[name]["state"]) < 4:
        first = saved["batches"][0], saved[name]["next"][0]
        return assert_migrated(net, stepper, saved[name]["state"], *first)
    if name != "held":
        state = saved[name]["state"]
        is_autokfac = name.startswith("AutoKFAC")
        if is_autokfac:  # A state may have a plain number for each rule.
            entries = state["state"].items()
            state = state | {"state": {i: e | {"rule": stored_rule(e["rule"])} for i, e in entries}}
        assert_same_state(stepper.state_dict(), state if is_autokfac else as_saved_today(state))
    for x, expected in zip(saved["batches"], saved[name]["next"], strict=True):
        close(step(net, stepper, x), expected, 1e-10)


every_object = pytest.mark.parametrize(
    ("version", "name"), [(v, name) for v in FORMATS for name in objects(v) if name in CASES]
)


@every_object
@pytest.mark.usefixtures("own_registry")
def test_a_state_resumes(version, name):
    ekfac.register_layer(released.Mixer, released.MixerLayer)
    saved, (make, build) = objects(version), CASES[name]
    net = make()
    net.load_state_dict(saved[name]["net"])
    stepper = build(net)
    stepper.load_state_dict(saved[name]["state"])
    assert_continues(net, stepper, saved, name)


@every_object
def test_a_pickle_resumes(version, name):
    saved = objects(version)
    net, stepper = unpickled(saved[name]["pickle"])
    assert_continues(net, stepper, saved, name)


def resumed_with_its_scheduler(name, load=AutoKFAC.load_state_dict):
    saved, (build, schedule) = objects("scheduled-03a2fd9"), released.SCHEDULED[name]
    scheduler = schedule(optimizer := build(net := released.small()))
    states = unpickled(saved[name]["states"])
    net.load_state_dict(states[0])
    load(optimizer, states[1])
    scheduler.load_state_dict(states[2])
    with the_rules_of(2, optimizer):
        changes = released.scheduled_steps(net, optimizer, scheduler, saved["batches"])
    return net, changes, saved[name]["changes"].double()


@pytest.mark.parametrize("name", released.SCHEDULED)
def test_a_run_with_a_saved_scheduler_keeps_its_pace(name):
    net, changes, expected = resumed_with_its_scheduler(name)
    for part in (slice(1), slice(None)):
        assert_same_pace(net, changes[part], expected[part])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["own", "number"])
def test_a_distributed_checkpoint_of_format_2(name, tmp_path):
    def load(optimizer, state):
        dcp.save({"optimizer": state}, checkpoint_id=tmp_path)
        dcp_to_torch_save(tmp_path, tmp_path / "whole.pt")
        optimizer.load_state_dict(torch.load(tmp_path / "whole.pt")["optimizer"])

    close(resumed_with_its_scheduler(name, load)[1], resumed_with_its_scheduler(name)[1], 0)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("form", ["nested", "flattened"])
def test_a_distributed_checkpoint_of_format_3_opens_whole_or_not_at_all(form, tmp_path, float32):
    saved, net = released.converted_checkpoint(tmp_path, form), released.small()
    whole = torch.load(tmp_path / "whole.pt", weights_only=True)
    net.load_state_dict(saved["model"])
    optimizer, names = AutoKFAC(net), dict(net.named_parameters())
    optimizer.load_state_dict(saved["optimizer"])
    entries = dict(enumerate(map(whole["optimizer"]["state"].get, names)))
    assert_carried_over(optimizer, whole["optimizer"] | {"state": entries})
    optimizer.eval()
    close(weights(net), torch.cat([entry["average"].flatten() for entry in entries.values()]), 0)

    options = helpers.StateDictOptions(flatten_optimizer_state_dict=form == "flattened")
    fresh = AutoKFAC(net)
    state = {"optimizer": helpers.get_optimizer_state_dict(net, fresh, options=options)}
    with pytest.raises(dcp.CheckpointException, match="Missing key"):
        dcp.load(state, checkpoint_id=tmp_path / form)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
    dcp.load(state, checkpoint_id=tmp_path / form, planner=planner)
    with pytest.raises(ValueError, match="dcp_to_torch_save"):
        helpers.set_optimizer_state_dict(net, fresh, state["optimizer"], options=options)


def resumed_in_a_mode(name, give):
    saved, (outputs, _, mode) = objects("modes-e6a5dfa")[name], released.MODES[name]
    net = released.normed(outputs)
    net.load_state_dict(saved[mode])
    optimizer = AutoKFAC(give(net))
    optimizer.load_state_dict(saved["state"])
    return net, optimizer, saved


@pytest.mark.parametrize("give", [lambda net: net, nn.Sequential], ids=["net", "wrapped"])
@pytest.mark.parametrize("name", released.MODES)
def test_the_net_takes_over_an_average_of_format_3(name, give, float32):
    net, optimizer, saved = resumed_in_a_mode(name, give)
    for mode in ("train", "eval", "train"):
        getattr(optimizer, mode)()
        assert_same_state(dict(net.state_dict()), dict(saved[mode]))
    before, x = weights(net), objects("modes-e6a5dfa")["batches"][0]
    assert_same_pace(net, step(net, optimizer, x) - before, saved["next"][0] - before)
    optimizer.eval()
    assert not torch.equal(weights(net), before)
    assert optimizer.state_dict()["param_groups"][0]["ekfac"]["age"] == 38


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("name", released.MODES)
def test_parameters_get_their_training_weights_back_from_format_3(name, form, float32):
    net, optimizer, saved = resumed_in_a_mode(name, nn.Module.parameters)
    if form == "pickle":
        net, optimizer = unpickled(saved["pickle"])
    assert_carried_over(optimizer, saved["state"])
    close(dict(net.state_dict()), dict(saved[released.MODES[name][2]]), 0)
    optimizer.train()
    close(
        dict(net.named_parameters()),
        {key: saved["train"][key] for key, _ in net.named_parameters()},
        0,
    )


@pytest.mark.parametrize("give", [lambda net: net, nn.Module.parameters])
def test_the_bases_of_format_3_carry_over(give, float32):
    _, optimizer, saved = resumed_in_a_mode("net-eval", give)
    layers, entries = saved["state"]["param_groups"][0]["ekfac"]["layers"], optimizer.state_dict()
    narrow, wide = entries["state"][4]["right_vectors"], entries["state"][6]["left_vectors"]
    close(narrow, layers["4"]["tensors"]["input_basis"][0].flip(1), 0)
    v, w = wide.chunk(2, 1)
    overlap = (torch.eye(301) - w @ v.T).T @ layers["5"]["tensors"]["output_basis"][0].flip(1)
    close(overlap[:, :16].abs(), torch.eye(301, 16), 1e-5)


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_long_run_of_format_3_keeps_its_pace_and_adamws_floor(is_loaded, float32):
    """It does not matter whether the net is loaded before the optimiser or after it."""
    saved = resumed_in_a_mode("net-eval", lambda net: net)[2]
    found = []
    for steps in (37, 30_000):
        net, optimizer, _ = resumed_in_a_mode("net-eval", lambda net: net)
        state = copy.deepcopy(saved["state"])
        state["param_groups"][0]["ekfac"]["steps"] = steps
        for parameter in net.parameters() if not is_loaded and steps > 37 else ():
            nn.init.zeros_(parameter)
        optimizer.load_state_dict(state)
        group = optimizer.param_groups[0]
        assert group["step_multiplier"] * group["floor_share"] == pytest.approx(1)
        found.append(group["step_multiplier"] * step_size.schedule(steps + 1))
    assert found[1] / found[0] == pytest.approx(((300 + 37) / (300 + 30_000)) ** 0.5)


def test_a_rate_from_format_2_has_no_floor():
    saved, net = objects("2")["AutoKFAC"], released.small()
    (optimizer := AutoKFAC(net)).load_state_dict(saved["state"])
    with the_rules_of(2, optimizer):
        rate = optimizer.summary().parameters["1.0.weight"].rate
    assert rate < optimizer.param_groups[0]["lr"]


FIRST_STATES = {
    "KFAC": lambda net: KFAC(net, update_freq=10, alpha=0.5, include=nn.GroupNorm),
    "EKFAC": lambda net: EKFAC(net, update_freq=10, ra=True, max_factor_dim=12),
    "AutoKFAC": AutoKFAC,
    "SGLD": lambda net: released.sampler(net, KFAC(net, sua=True), temperature=0),
}


@pytest.mark.parametrize("kind", FIRST_STATES)
def test_the_first_fixture_of_states(kind):
    saved, net = torch.load(FIXTURES / "format-1.pt", weights_only=True), released.small()
    net.load_state_dict(saved[kind]["net"])
    stepper = FIRST_STATES[kind](net)
    stepper.load_state_dict(saved[kind]["state"])
    if kind == "AutoKFAC":
        return assert_migrated(net, stepper, saved[kind]["state"], saved["x"], saved[kind]["next"])
    assert_same_state(stepper.state_dict(), as_saved_today(saved[kind]["state"]))
    close(step(net, stepper, saved["x"]), saved[kind]["next"])


LATER = "objects-03a2fd9.pt", "objects-curvature-2.pt", "objects-curvature-3.pt"


@pytest.mark.parametrize("file", ["format-1.pt", *LATER])
def test_the_state_of_a_curvature(file):
    saved = torch.load(FIXTURES / file, weights_only=True)["Curvature"]
    curvature = ekfac.Curvature.from_state_dict(saved["state"])
    kept = {key: item for key, item in saved["state"].items() if key != "version"}
    assert_same_state({key: curvature.state_dict()[key] for key in kept}, kept)
    close(curvature.solve(saved["v"], 0.1), saved["solved"])


@pytest.mark.parametrize("file", ["laplace-1.pt", *LATER])
def test_a_laplace(file):
    saved, net = torch.load(FIXTURES / file, weights_only=True), released.small()
    saved = saved.get("Laplace", saved)
    net.load_state_dict(saved["net"])
    for laplace in (ekfac.Laplace.from_state_dict(net, saved["state"]), unpickled(saved["pickle"])):
        close(laplace.predict(saved["x"]), saved["predicted"])
        laplace = ekfac.Laplace.from_state_dict(net, laplace.state_dict())
        close(laplace.predict(saved["x"]), saved["predicted"])
        mean, variance = (
            laplace.update([(saved["x"], saved["predicted"][0])]).tune().predict(saved["x"])
        )
        close(mean, saved["predicted"][0])
        assert (variance > 0).all()


@pytest.mark.parametrize("file", ["laplace-1.pt", "objects-03a2fd9.pt"])
def test_an_old_laplace_still_has_the_evidence_that_it_was_tuned_by(file):
    saved, net = torch.load(FIXTURES / file, weights_only=True), released.small()
    saved = saved.get("Laplace", saved)
    net.load_state_dict(saved["net"])
    laplace = ekfac.Laplace.from_state_dict(net, saved["state"]).tune(calibrate=False)
    close(laplace.predict(saved["x"]), saved["predicted"], 1e-3)


@every_release
def test_a_pickle_keeps_what_subclasses_added(release):
    saved = objects(release)
    assert unpickled(saved["EKFAC-subclass"]["pickle"])[1].label == "mine"
    net, preconditioner = unpickled(saved["BaseKFAC-extended"]["pickle"])
    assert preconditioner.state_storage[net[1]].folds == 3


@every_release
def test_a_pickled_curvature_state_and_summary(release):
    saved = objects(release)
    curvature = unpickled(saved["Curvature"]["pickle"])
    close(curvature.solve(saved["Curvature"]["v"], 0.1), saved["Curvature"]["solved"], 1e-12)
    state, summary = unpickled(saved["parts"]["pickle"])
    close(state.xxt, saved["parts"]["xxt"], 0)
    assert (state.num_locations, state.settings.alpha, state.shape.matrix) == (16, 0.5, (1, 3, 19))
    assert summary.layers["1.0"].input_factor == (1, 19, 19)


@every_release
@pytest.mark.parametrize("order", ["net first", "preconditioner first", "sampler first"])
def test_a_pickled_net_that_holds_its_preconditioner_and_sampler(release, order):
    saved = objects(release)
    loaded = unpickled(saved["held"][order])
    net = loaded if order == "net first" else loaded[1]
    assert_same_state(net.preconditioner.state_dict(), saved["held"]["state"])
    if order == "net first":
        with pytest.warns(UserWarning, match="on a copy"):
            step(net, net.sampler, saved["batches"][0])
    else:
        assert_continues(net, net.sampler, saved, "held")
        assert net.preconditioner.state_dict()["steps"] == 5


def test_the_pickled_state_of_a_norm_layer():
    state = unpickled(objects("03a2fd9")["norm"])
    close(state.solve(state.tensors["table"] + 0.1), torch.ones(2, 1, 2))
    assert type(state) is ekfac.KFACState.for_norm_layers()


@pytest.mark.parametrize("form", ["state", "pickle"])
@pytest.mark.parametrize("release", RELEASES[1:])
def test_autokfac_that_was_saved_in_eval_and_half_precision(form, release):
    saved = objects(release)["evaluating"]
    net, optimizer, summary = unpickled(saved["pickle"])
    assert summary.parameters["up.bias"].rule == "Adam"
    if form == "state":
        optimizer = AutoKFAC(net)
        optimizer.load_state_dict(saved["state"])
    assert_carried_over(optimizer, saved["state"])
    optimizer.train()
    close(weights(net), saved["weights"], 0)
