"""Whole objects in pickles and deep copies."""

import copy
import io
import pickle
from pkgutil import resolve_name

import pytest
import released
import torch
from released import CASES, step, trained
from support import close, data, mlp, train
from torch import nn

import ekfac
from ekfac import KFAC
from ekfac.layers import registry

PUBLIC = {"ekfac", "ekfac.optim", "ekfac.summary"}


def names_in(data):
    """The modules and names of ours that a pickle looks up."""
    found = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            if module.startswith("ekfac"):
                found.add((module, name))
            return super().find_class(module, name)

    Watching(io.BytesIO(data)).load()
    return found


@pytest.mark.usefixtures("own_registry")
@pytest.mark.parametrize("name", CASES)
def test_a_pickle_names_public_classes_and_resumes(name):
    ekfac.register_layer(released.Mixer, released.MixerLayer)
    net, stepper = trained(*CASES[name])
    registry.REGISTRY.clear()
    saved = pickle.dumps((net, stepper))
    assert all(name in resolve_name(module).__all__ for module, name in names_in(saved))
    pair = pickle.loads(saved)
    assert type(pair[1]) is type(stepper)
    for x in data(8, 2, 4, 4):
        close(step(*pair, x), step(net, stepper, x), 0)


def test_what_the_library_hands_out_names_public_modules():
    net, preconditioner = trained(*CASES["KFAC"])
    curvature, state = preconditioner.curvature(), preconditioner.state_storage[net[1][0]]
    curvature.note = "kept"
    saved = pickle.dumps((curvature, state, preconditioner.summary()))
    assert {module for module, _ in names_in(saved)} <= PUBLIC
    loaded = pickle.loads(saved)
    close(loaded[0].logdet(0.1), curvature.logdet(0.1), 0)
    close(loaded[1].xxt, state.xxt, 0)
    assert (loaded[0].note, loaded[2]) == ("kept", preconditioner.summary())


def test_a_copy_leaves_the_random_stream_alone():
    preconditioner, before = KFAC(mlp(), likelihood="gaussian"), torch.get_rng_state()
    copy.deepcopy(preconditioner)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_copy_keeps_tracking_off():
    preconditioner = KFAC(mlp())
    preconditioner.track.disable()
    assert not copy.deepcopy(preconditioner).track


def test_a_net_that_has_changed_is_still_copied():
    net = mlp()
    preconditioner = KFAC(net, update_freq=10)
    train(net, preconditioner, data(8, 5))
    net[4] = nn.Linear(4, 7)
    other, copied = copy.deepcopy((net, preconditioner))
    train(other, copied, data(8, 5))
    close(copied.state_storage[other[0]].xxt, preconditioner.state_storage[net[0]].xxt, 0)
    assert copied.state_storage[other[4]].ggt.shape == (7, 7)


@pytest.mark.parametrize("name", ["AutoKFAC", "SGLD"])
def test_a_net_that_holds_its_optimiser_is_copied(name):
    net, net.optimizer = trained(*CASES[name])
    other = copy.deepcopy(net)
    assert other.optimizer.state_dict()["state"][0]["step"] == 3
    assert other.optimizer.param_groups[0]["params"][0] is next(other.parameters())


@pytest.mark.parametrize("name", ["AutoKFAC", "SGLD"])
def test_a_pickle_leaves_out_the_optimisers_hooks_as_adamws_does(name):
    net, optimizer = trained(*CASES[name])
    calls = []
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            getattr(optimizer, f"register_{kind}_{when}_hook")(lambda *_: calls.append(1))
    pair = pickle.loads(pickle.dumps((net, optimizer)))
    calls.clear()
    (x,) = data(8, 2, 4, 4, steps=1)
    copied = step(*pair, x)
    assert not calls
    close(copied, step(net, optimizer, x), 0)
