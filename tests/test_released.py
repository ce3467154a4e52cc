"""States and pickles of released versions load, and go on as they did then."""

import pytest
import released
import torch
from released import CASES, FIXTURES, step, unpickled
from support import assert_same_state, close, weights
from torch import nn

import ekfac
from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.cpu

RELEASES = ["1", "03a2fd9"]
FORMATS = [*RELEASES, "2"]  # the last has AutoKFAC's objects alone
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


def assert_migrated(net, optimizer, state, x, expected):
    """AutoKFAC's recipe has changed since format 1. Its momentum and its size of step have not."""
    for index, entry in as_saved_today(state)["state"].items():
        now = optimizer.state_dict()["state"][index]
        assert_same_state({name: now[name] for name in entry}, entry)
    assert optimizer.stats()["steps"] == 3
    before = {name: p.detach().clone() for name, p in net.named_parameters()}
    then = dict(zip(before, expected.split([p.numel() for p in before.values()]), strict=True))
    step(net, optimizer, x)
    for name, parameter in net.named_parameters():
        ours, theirs = ((t.flatten() - before[name].flatten()) for t in (parameter, then[name]))
        if parameter.ndim > 1 and theirs.any():
            assert 0.8 < ours.norm() / theirs.norm() < 1.25
            assert ours @ theirs > 0
        elif name.startswith("0.") or not theirs.any():  # Adam's step, or none
            close(ours, theirs)
        else:  # a bias, which was a column of its matrix
            rate = optimizer.summary().parameters[name.replace("bias", "weight")].rate
            assert 0 < ours.abs().max() < 1.5 * rate
    fresh = AutoKFAC(net, params=optimizer.param_groups[0]["params"])
    fresh.load_state_dict(optimizer.state_dict())
    assert not fresh.param_groups[0]["own_pace"]


def assert_continues(net, stepper, saved, name):
    if name.startswith("AutoKFAC") and version_of(saved[name]["state"]) == 1:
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


@pytest.mark.parametrize("file", ["format-1.pt", "objects-03a2fd9.pt"])
def test_the_state_of_a_curvature(file):
    saved = torch.load(FIXTURES / file, weights_only=True)["Curvature"]
    curvature = ekfac.Curvature.from_state_dict(saved["state"])
    assert_same_state(curvature.state_dict(), saved["state"])
    close(curvature.solve(saved["v"], 0.1), saved["solved"])


@pytest.mark.parametrize("file", ["laplace-1.pt", "objects-03a2fd9.pt"])
def test_a_laplace(file):
    saved, net = torch.load(FIXTURES / file, weights_only=True), released.small()
    saved = saved.get("Laplace", saved)
    net.load_state_dict(saved["net"])
    for laplace in (ekfac.Laplace.from_state_dict(net, saved["state"]), unpickled(saved["pickle"])):
        assert_same_state(laplace.state_dict(), saved["state"])
        close(laplace.predict(saved["x"]), saved["predicted"])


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
    assert_same_state(optimizer.state_dict(), saved["state"])
    optimizer.train()
    close(weights(net), saved["weights"], 0)
