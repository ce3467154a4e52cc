"""What the package assumes of torch beyond its documented behaviour."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ekfac.autograd import (
    after_backward,
    argument,
    backward_roots,
    hookable,
    in_backward,
    made_by,
    node_number,
    renew_hooks,
    retains_graph,
    saves_lazily,
    unmapped,
    version,
)


def test_the_callback_runs_after_every_gradient_has_accumulated():
    layer, events = nn.Linear(2, 2), []
    layer.weight.register_hook(lambda _: events.append("before"))
    layer.weight.register_post_accumulate_grad_hook(lambda _: events.append("accumulated"))
    output = layer(torch.ones(1, 2))
    output.register_hook(lambda _: after_backward(lambda: events.append("end")) and None)
    torch.autograd.grad(output.sum(), layer.weight, retain_graph=True)
    output.sum().backward()
    assert events == ["before", "end", "before", "accumulated", "end"]


def test_a_backward_pass_tells_whether_it_keeps_its_graph():
    output, seen = torch.ones((), requires_grad=True).sin(), []
    output.register_hook(lambda _: seen.append(retains_graph()))
    output.backward(retain_graph=True)
    output.backward()
    assert seen == [True, False]


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_recomputation_runs_in_backward(reentrant):
    seen = []

    def function(x):
        seen.append(in_backward())
        return x.sin()

    checkpoint(function, torch.ones(1, requires_grad=True), use_reentrant=reentrant).backward()
    assert seen == [False, True]


@pytest.mark.parametrize(
    "view", [lambda t: t, lambda t: t.view(3, 2), lambda t: t.T, lambda t: t[0]]
)
def test_a_hook_survives_an_in_place_change(view):
    output, receiver = hookable(view(torch.ones(2, 3, requires_grad=True) * 1))
    seen, slope = [], torch.randn(output.shape)
    receiver.register_hook(seen.append)
    output.mul_(slope).sum().backward()
    assert torch.equal(seen[0].reshape(slope.shape), slope)


def test_a_detached_alias_shares_the_version():
    tensor = torch.ones(2)
    alias = tensor.detach()
    before = version(alias)
    tensor.add_(1)
    assert version(alias) != before


def test_a_second_unscale_raises_the_message_that_the_callbacks_expect():
    weight = nn.Parameter(torch.ones(1, dtype=torch.float32))
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD([weight])
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)


def test_a_backward_pass_that_raises_lets_go_of_its_callbacks():
    hidden, tests = torch.ones((), requires_grad=True).sin(), []
    output = hidden.sin()
    output.register_hook(lambda _: tests.append(after_backward(lambda: None)))
    hidden.register_hook(lambda _: tests.append(tests[0]()) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        output.backward()
    assert (tests[1], tests[0]()) == (True, False)


def test_checkpointing_can_be_told_from_inside():
    seen, x = [saves_lazily()], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(saves_lazily()) or x.sin(), x, use_reentrant=False)
    assert seen == [False, True]


def test_a_node_knows_its_shape_and_vmap_its_axes():
    assert made_by((torch.ones(1, 3, requires_grad=True) + torch.ones(2, 3)).grad_fn) == (2, 3)
    x, seen = torch.ones(2, 3, 4), []
    torch.vmap(torch.vmap(lambda t: seen.append(unmapped(t)) or t, 1), 1)(x)
    assert seen[0][0] is x
    assert seen[0][1] == [1, 2]


def test_a_node_shows_its_operations_arguments():
    leaf = torch.ones(3, requires_grad=True)
    assert argument(leaf.add(leaf, alpha=2).grad_fn, "alpha") == 2


def test_nodes_are_numbered_as_they_are_made():
    number, output = node_number(), torch.ones((), requires_grad=True).sin()
    assert number == node_number(output.grad_fn) < node_number()


def test_a_hook_can_find_the_loss_of_its_backward_pass():
    loss, seen = torch.ones((), requires_grad=True).sin(), []
    loss.register_hook(lambda _: seen.extend(backward_roots()))
    loss.backward()
    assert [root is loss for root in seen] == [True]


def test_hooks_can_be_renewed_after_a_swap():
    weight, seen = nn.Parameter(torch.ones(())), []
    weight.register_post_accumulate_grad_hook(seen.append)
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(())))
    renew_hooks(weight)
    weight.sin().backward()
    assert len(seen) == 1
