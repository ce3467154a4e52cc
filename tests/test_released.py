"""States and pickles of released versions load, and go on as they did then."""

from contextlib import nullcontext
from unittest import mock

import pytest
import released
import torch
import torch.distributed.checkpoint as dcp
from released import CASES, FIXTURES, step, unpickled
from support import assert_same_state, close, weights
from torch import nn

import ekfac
from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.cpu

RELEASES = ["1", "03a2fd9", "e6a5dfa"]
FORMATS = [*RELEASES, "2", "3"]  # the last two have AutoKFAC's objects alone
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
        if parameter.ndim > 1 and then.any():
            assert 0.8 < now.norm() / then.norm() < 1.25
            assert (now * then).sum() > 0
            matrices.append([now.norm(), then.norm()])
    now, then = torch.tensor(matrices).norm(dim=0)
    assert 0.8 < now / then < 1.25


def assert_carried_over(optimizer, state):
    """All that an earlier format had, and that has kept its meaning."""
    now, shared = optimizer.state_dict(), state["param_groups"][0]["ekfac"]
    for index, entry in as_saved_today(state)["state"].items():
        kept = {name: tensor for name, tensor in entry.items() if name != "remainder"}
        assert_same_state({name: now["state"][index][name] for name in kept}, kept)
    assert optimizer.stats()["steps"] == shared["steps"]
    if shared["version"] == 2:
        ours = now["param_groups"][0]["ekfac"]
        assert_same_state({key: ours["pace"][key] for key in shared["pace"]}, shared["pace"])
        for key in ("spreads", "rows", "layers"):
            assert_same_state(*(by_module(each[key]) for each in (ours, shared)))
        assert ours["evaluating"] == shared["evaluating"]


def by_module(table):
    """A bare matrix was named after its parameter, and a layer is named after its module."""
    return {name.removesuffix(".weight"): item for name, item in table.items()}


def recipe_of_format_2():
    """With the constants that it had then, a run at its own pace must go on exactly as it did."""
    constants = {"_NOISY_POWER": 1 / 4, "_LEAST_FAN_IN": 64, "_SMALLEST": 1 / 4}
    return mock.patch.multiple("ekfac.optim.autokfac.step_size", **constants)


def assert_migrated(net, optimizer, state, x, expected):
    assert_carried_over(optimizer, state)
    before, group = weights(net), state["param_groups"][0]
    if not group.get("own_pace"):
        assert_same_pace(net, step(net, optimizer, x) - before, expected - before)
    else:  # exactly, except that the decay no longer waits for the warm-up
        with recipe_of_format_2():
            after = step(net, optimizer, x)
        decay = optimizer.param_groups[0]["weight_decay"]
        decay -= group["weight_decay"] * optimizer.stats()["pace"]
        assert abs(decay) < 0.6 * group["weight_decay"] + 1e-12
        close(after + group["lr"] * decay * before, expected, 1e-7)
    fresh = AutoKFAC(net, params=optimizer.param_groups[0]["params"])
    fresh.load_state_dict(optimizer.state_dict())
    assert fresh.summary() == optimizer.summary()


def assert_continues(net, stepper, saved, name):
    if name.startswith("AutoKFAC") and version_of(saved[name]["state"]) < 3:
        first = saved["batches"][0], saved[name]["next"][0]
        return assert_migrated(net, stepper, saved[name]["state"], *first)
    if name != "held":
        assert_same_state(stepper.state_dict(), as_saved_today(saved[name]["state"]))
    # A key's bias has a gradient of pure rounding, which differs between processors. Adam divides
    # that by its eps of 1e-8.
    tolerance = 1e-7 if name == "AutoKFAC-everything" else 1e-10
    for x, expected in zip(saved["batches"], saved[name]["next"], strict=True):
        close(step(net, stepper, x), expected, tolerance)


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
    changes = released.scheduled_steps(net, optimizer, scheduler, saved["batches"])
    return net, changes, saved[name]["changes"].double()


@pytest.mark.parametrize("name", released.SCHEDULED)
def test_a_run_with_a_saved_scheduler_keeps_its_pace(name):
    is_own = name in ("own", "doubled", "cycle", "decay", "bare")
    with recipe_of_format_2() if is_own else nullcontext():
        net, changes, expected = resumed_with_its_scheduler(name)
    if name in ("own", "doubled", "cycle"):
        close(changes, expected)
    for part in (slice(1), slice(None)):
        assert_same_pace(net, changes[part], expected[part])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", ["own", "number"])
def test_a_distributed_checkpoint_of_format_2(name, tmp_path):
    def load(optimizer, state):
        dcp.save({"optimizer": state}, checkpoint_id=tmp_path)
        fresh = {"optimizer": optimizer.state_dict()}
        planner = dcp.DefaultLoadPlanner(allow_partial_load=True)
        dcp.load(fresh, checkpoint_id=tmp_path, planner=planner)
        optimizer.load_state_dict(fresh["optimizer"])

    close(resumed_with_its_scheduler(name, load)[1], resumed_with_its_scheduler(name)[1], 0)


@pytest.mark.parametrize("version", ["03a2fd9", "2"])
def test_a_pickle_that_had_no_net_finds_it(version):
    net, optimizer = unpickled(objects(version)["AutoKFAC-bare"]["pickle"])
    assert optimizer.summary().layers.keys() == AutoKFAC(net).summary().layers.keys()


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


@pytest.mark.parametrize("file", ["format-1.pt", "objects-03a2fd9.pt", "objects-curvature-2.pt"])
def test_the_state_of_a_curvature(file):
    saved = torch.load(FIXTURES / file, weights_only=True)["Curvature"]
    curvature = ekfac.Curvature.from_state_dict(saved["state"])
    kept = {key: item for key, item in saved["state"].items() if key != "version"}
    assert_same_state({key: curvature.state_dict()[key] for key in kept}, kept)
    close(curvature.solve(saved["v"], 0.1), saved["solved"])


@pytest.mark.parametrize("file", ["laplace-1.pt", "objects-03a2fd9.pt", "objects-curvature-2.pt"])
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
def test_autokfac_that_was_saved_in_eval_and_half_precision(form):
    saved = objects("03a2fd9")["evaluating"]
    net, optimizer, summary = unpickled(saved["pickle"])
    assert summary.parameters["up.bias"].rule == "Adam"
    if form == "state":
        optimizer = AutoKFAC(net)
        optimizer.load_state_dict(saved["state"])
    assert_carried_over(optimizer, saved["state"])
    optimizer.train()
    close(weights(net), saved["weights"], 0)
