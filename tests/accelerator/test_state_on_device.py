"""Saving, loading and moving the state of a run on an accelerator."""

import copy
import pickle

import pytest
import torch
from on_device import CPU, STEPPERS, agree, devices_in, every_stepper, train
from support import assert_same_state, backward, data, mlp, through_a_file
from torch import nn

from ekfac import EKFAC
from ekfac.optim import SGLD, AutoKFAC


@every_stepper
@pytest.mark.parametrize("map_location", ["cpu", "device"])
def test_a_state_resumes_on_either_device(map_location, make, device):
    net, batches = mlp().to(device), data(32, 5, steps=8)
    train(net, stepper := make(net), batches[:4])
    state, copies = stepper.state_dict(), [copy.deepcopy(net), copy.deepcopy(net).cpu()]
    assert devices_in(state) == {CPU}
    expected = train(net, stepper, batches[4:])
    for other, tolerance in zip(copies, (0, 1e-2), strict=True):
        resumed = make(other)
        resumed.load_state_dict(through_a_file(state, device if map_location == "device" else CPU))
        agree(train(other, resumed, batches[4:]), expected, tolerance)


@every_stepper
@pytest.mark.parametrize("how", ["deepcopy", "pickle", "to-cpu", "to-device"])
def test_a_whole_object_resumes_on_either_device(how, make, device):
    net, batches = mlp().to(CPU if how == "to-device" else device), data(32, 5, steps=8)
    train(net, stepper := make(net), batches[:4])
    copied = {
        "deepcopy": copy.deepcopy,
        "pickle": lambda pair: pickle.loads(pickle.dumps(pair)),
        "to-cpu": lambda pair: through_a_file(pair, CPU, weights_only=False),
        "to-device": lambda pair: through_a_file(pair, device, weights_only=False),
    }[how]((net, stepper))
    assert next(copied[0].parameters()).is_cpu == (how == "to-cpu")
    tolerance = 1e-2 if how.startswith("to-") else 0
    agree(train(*copied, batches[4:]), train(net, stepper, batches[4:]), tolerance)


@pytest.mark.parametrize("how", ["state", "pickle"])
@pytest.mark.parametrize("target", ["same", "other"])
@pytest.mark.parametrize("source", ["cpu", "device"])
def test_a_samplers_own_generator_crosses_devices(source, target, how, device):
    """On the same type of device its stream goes on. On another it gets a seed from the state."""
    places = [CPU, device][:: 1 if source == "cpu" else -1]
    net, batches = mlp().to(places[0]), data(32, 5)
    train(net, sampler := SGLD(net.parameters(), 1e-3, 100), batches)

    def resumed():
        place = places[target == "other"]
        if how == "pickle":
            return through_a_file((net, sampler), place, weights_only=False)
        other = copy.deepcopy(net).to(place)
        (new := SGLD(other.parameters(), 1e-3, 100)).load_state_dict(sampler.state_dict())
        return other, new

    first, second = (train(*resumed(), batches) for _ in range(2))
    expected = train(net, sampler, batches)
    agree(first, expected if target == "same" else second, 0)
    agree(first.std(), expected.std(), 0.3)


def test_a_rate_that_is_a_tensor_is_saved_as_a_copy(device):
    net, batches = mlp().to(device), data(16, 5)
    optimizer = AutoKFAC(net, torch.tensor(1e-3).to(device))
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    train(net, optimizer, batches)
    state, other = optimizer.state_dict(), copy.deepcopy(net)
    expected = train(net, optimizer, batches)
    schedule.step()
    assert devices_in(state) == {CPU}
    assert state["param_groups"][0]["lr"] == torch.tensor(1e-3)
    (resumed := AutoKFAC(other, torch.tensor(1.0).to(device))).load_state_dict(state)
    assert devices_in(resumed.param_groups[0]) == devices_in(optimizer.param_groups[0])
    agree(train(other, resumed, batches), expected, 0)


def wide():
    return nn.Sequential(nn.Linear(5, 400), nn.Tanh(), nn.Linear(400, 400), nn.Linear(400, 3))


@pytest.mark.parametrize("name", ["kfac", "ekfac-auto", "autokfac", "sgld"])
def test_a_state_dict_takes_no_room_on_the_device(name, device, allocated):
    net = wide().to(device)
    stepper = STEPPERS[name](net)
    for steps in (0, 1):
        train(net, stepper, data(16, 5, steps=steps))
        before, state = allocated(), stepper.state_dict()
        assert state
        assert allocated() - before < 2**17  # The checksums have a table of weights.


def test_moving_the_net_and_the_state_frees_the_device(device, allocated):
    """Lightning does this after `fit`, and RL trainers between their phases."""
    twin, batches = wide(), data(16, 5, steps=6)
    net = copy.deepcopy(twin).to(device)
    size, optimizer = allocated(), AutoKFAC(net)
    moved = train(net, optimizer, batches[:3])
    for place in CPU, device:
        net.zero_grad()
        for entry in optimizer.state.values():
            entry.update({key: tensor.to(place) for key, tensor in entry.items()})
        net.to(place)
        assert place == device or allocated() < 0.25 * size
    moved += train(net, optimizer, batches[3:])
    twin = twin.to(device)
    agree(moved, train(twin, AutoKFAC(twin), batches), 1e-6)


def test_lightnings_teardown_frees_the_device_of_a_preconditioner(device, allocated):
    from ekfac.integrations.lightning import PreconditionerCallback

    net = wide().insert(2, nn.Linear(400, 400))  # Two layers of one shape are stacked.
    callback = PreconditionerCallback(EKFAC, ra=True)
    callback.start_preconditioning(net.to(device), None)
    size = allocated()
    for x in data(16, 5, steps=2):
        backward(net, x.to(device))
        callback.preconditioner.step()
        net.zero_grad()
    state = callback.state_dict()
    callback.on_train_end(None, net)
    callback.teardown(None, net.cpu(), "fit")
    assert allocated() < 0.1 * size
    assert_same_state(callback.state_dict(), state)
