"""Given parameters, AutoKFAC finds their net and trains as if it had been given that."""

import copy
import gc
import pickle
import weakref
from itertools import chain

import pytest
import torch
from support import (
    Wired,
    assert_same_state,
    backward,
    close,
    data,
    hooks_on,
    mlp,
    run,
    through_a_file,
    weights,
    without_its_net,
)
from torch import nn

from ekfac.optim import AutoKFAC


def normed():
    return mlp().insert(1, nn.BatchNorm1d(4))


def evaluated(net, optimizer, batches):
    run(net, optimizer, batches)
    optimizer.eval()
    return net.state_dict()


def in_parts(net):
    """Its layers, with no module around them."""
    return [copy.deepcopy(layer) for layer in net]


FORMS = {
    "named": lambda net: AutoKFAC(net.named_parameters()),
    "groups": lambda net: AutoKFAC([{"params": layer.parameters()} for layer in net]),
    "reversed": lambda net: AutoKFAC(list(net.parameters())[::-1]),
    "twice": lambda net: AutoKFAC([*net.parameters(), net[0].weight, net[0].bias]),
    "compiled": lambda net: AutoKFAC(torch.compile(net).parameters()),
}


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
@pytest.mark.parametrize("form", FORMS)
def test_parameters_come_in_every_form_that_torch_takes(form):
    net, batches = normed(), data(16, 5, steps=14)
    twin, optimizer = copy.deepcopy(net), FORMS[form](net)
    assert list(optimizer.summary().layers) == ["0", "3", "5"]
    run(net, optimizer, batches[:4])  # the next step is a refresh, which needs the hooks
    saved, optimizer = through_a_file(optimizer.state_dict()), FORMS[form](net)
    optimizer.load_state_dict(saved)
    close(evaluated(net, optimizer, batches[4:]), evaluated(twin, AutoKFAC(twin), batches))


def test_parts_with_no_module_around_them_and_a_loose_matrix():
    net, batches = normed(), data(16, 5, steps=14)
    net.mixer, layers = nn.Parameter(torch.randn(5, 5)), in_parts(net)
    mixer = net.mixer.detach().clone().requires_grad_()
    optimizer = AutoKFAC([mixer, *chain.from_iterable(layer.parameters() for layer in layers)])
    parts, plain = nn.Sequential(*layers), AutoKFAC(net)
    run(parts, optimizer, batches, lambda net, x: backward(net, x @ mixer))
    run(net, plain, batches, lambda net, x: backward(net, x @ net.mixer))
    for each in (optimizer, plain):
        each.eval()
    close(parts.state_dict() | {"mixer": mixer.detach()}, dict(net.state_dict()))


def test_the_tightest_module_is_the_net():
    """A teacher and a critic beside it are not its business, but a frozen base is."""
    student = Wired(None, base=nn.Linear(5, 5).requires_grad_(False), adapter=mlp())
    everything = Wired(None, student=student, critic=mlp())
    with_teacher = Wired(None, student=student, teacher=mlp().requires_grad_(False))
    assert "adapter.0" in AutoKFAC(student.parameters()).summary().layers
    assert "0" in AutoKFAC(everything.critic.parameters()).summary().layers
    assert "student.adapter.0" in AutoKFAC(with_teacher.named_parameters()).summary().layers
    student.head = nn.Linear(3, 3)
    del with_teacher
    trained = AutoKFAC(p for p in student.parameters() if p.requires_grad)
    assert trained.summary().parameters["base.weight"].rule == "not trained"


def test_a_group_that_is_added_later_is_found_too():
    net, batches = mlp(), data(16, 5, steps=12)
    twin = copy.deepcopy(net)
    optimizers = AutoKFAC(net[4].parameters()), AutoKFAC(twin, params=twin[4].parameters())
    for each, optimizer in zip((net, twin), optimizers, strict=True):
        run(each, optimizer, batches[:6], lambda net, x: (net.zero_grad(), backward(net, x)))
        optimizer.add_param_group({"params": each[:4].parameters()})
        run(each, optimizer, batches[6:], lambda net, x: (net.zero_grad(), backward(net, x)))
    close(weights(net), weights(twin))
    assert optimizers[0].stats().keys() == optimizers[1].stats().keys()


def test_a_loose_matrix_that_is_added_later():
    net, batches, loose = mlp(), data(16, 5, steps=6), torch.randn(5, 5, requires_grad=True)
    twin, optimizer = copy.deepcopy(net), AutoKFAC(net.parameters())
    run(net, optimizer, batches[:3])
    optimizer.add_param_group({"params": loose})
    close(run(net, optimizer, batches[3:]), run(twin, AutoKFAC(twin), batches), 0)
    assert optimizer.summary().parameters["6"].rule == "curvature from gradients"


@pytest.mark.parametrize("saver", ["net", "parameters"])
def test_either_loads_the_others_state(saver):
    makers = [AutoKFAC, lambda net: AutoKFAC(net.parameters())][:: 1 if saver == "net" else -1]
    net, batches = normed(), data(16, 5, steps=16)
    run(net, optimizer := makers[0](net), batches[:12])
    resumed = makers[1](twin := copy.deepcopy(net))
    resumed.load_state_dict(optimizer.state_dict())
    close(evaluated(twin, resumed, batches[12:]), evaluated(net, optimizer, batches[12:]), 0)


def test_a_state_loads_though_the_net_has_been_wrapped_since():
    net, batches = normed(), data(16, 5, steps=12)
    run(net, optimizer := AutoKFAC(net.parameters()), batches)
    wrapped = nn.Sequential(copy.deepcopy(net))
    resumed = AutoKFAC(wrapped.parameters())
    resumed.load_state_dict(optimizer.state_dict())
    before = weights(net)
    changes = run(wrapped, resumed, batches[:1]) - before, run(net, optimizer, batches[:1]) - before
    assert torch.cosine_similarity(*changes, 0) > 0.9
    close(changes[0].norm(), changes[1].norm(), 0.01)


@pytest.mark.parametrize("gives_net", [False, True])
def test_a_state_is_not_loaded_into_other_layers(gives_net):
    net = nn.Sequential(*(nn.Linear(5, 5) for _ in range(3)))
    run(net, optimizer := AutoKFAC(net), data(8, 5))
    params = [p for layer in reversed(net) for p in layer.parameters()]
    with pytest.raises(ValueError, match=r"parameter 0 was '0\.weight'.*same order"):
        AutoKFAC(net if gives_net else None, params=params).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("order", ["net first", "optimiser first", "held"])
def test_a_copy_finds_the_copy_of_its_net(order):
    net, batches = normed(), data(16, 5, steps=16)
    run(net, optimizer := AutoKFAC(net.parameters()), batches[:12])
    if order == "held":
        net.optimizer = optimizer
        copied = (twin := copy.deepcopy(net)).optimizer
    else:
        step = 1 if order == "net first" else -1
        twin, copied = pickle.loads(pickle.dumps((net, optimizer)[::step]))[::step]
    close(evaluated(twin, copied, batches[12:]), evaluated(net, optimizer, batches[12:]), 0)


def test_it_is_pickled_without_a_net_that_it_found():
    net = Wired(lambda net, x: net.body(x), body=normed())  # which cannot be pickled
    run(net, optimizer := AutoKFAC(net.parameters()), data(16, 5, steps=12))
    assert_same_state(pickle.loads(pickle.dumps(optimizer)).state_dict(), optimizer.state_dict())


def test_it_leaves_nothing_behind():
    net = mlp()
    run(net, AutoKFAC(net.parameters()), data(8, 5))
    assert not hooks_on(net)
    for given in (net, net.parameters()):
        twin = copy.deepcopy((net, AutoKFAC(given)))[0]
        assert not hooks_on(twin)
    reference = weakref.ref(net)
    del net
    gc.collect()
    assert reference() is None


def test_one_that_is_dropped_in_the_middle_of_a_pass():
    net = mlp()
    held = [AutoKFAC(net.parameters())]
    net[0].register_forward_hook(lambda *_: held.clear(), prepend=True)
    assert net(torch.randn(8, 5)).shape == (8, 3)
    assert hooks_on(net) == 1


def test_replicas_of_data_parallel_go_by_the_gradient():
    net = nn.Linear(5, 3)
    optimizer, replica = AutoKFAC(net.parameters()), net._replicate_for_data_parallel()
    replica.weight, replica.bias = net.weight * 1, net.bias * 1
    run(net, optimizer, data(8, 5, steps=1), lambda _, x: backward(replica, x))
    assert optimizer.summary().parameters["weight"].rule == "curvature from gradients"


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("is_part", [False, True])
def test_a_scripted_net_goes_by_its_gradients(is_part):
    twin, batches = mlp(), data(16, 5, steps=8)
    net = torch.jit.script(copy.deepcopy(twin))
    optimizer = AutoKFAC((net := nn.Sequential(net) if is_part else net).parameters())
    close(run(net, optimizer, batches), run(twin, plain := without_its_net(twin), batches))
    assert optimizer.stats()["refreshes"] == plain.stats()["refreshes"]


def test_options_that_name_layers():
    net = mlp()
    assert list(AutoKFAC(net.parameters(), skip="2").summary().layers) == ["0", "4"]
    assert list(AutoKFAC(net.named_parameters(), only="2.*").summary().layers) == ["2"]
    with pytest.raises(ValueError, match="matches no parameter"):
        AutoKFAC(net.parameters(), only="head")


def test_what_cannot_be_meant_is_refused():
    loose = [torch.zeros(2, 2, requires_grad=True)]
    with pytest.raises(TypeError, match="likelihood= needs the net"):
        AutoKFAC(loose, likelihood="gaussian")
    for arguments in ({}, {"net": loose, "params": loose}):
        with pytest.raises(TypeError, match="give the net"):
            AutoKFAC(**arguments)
