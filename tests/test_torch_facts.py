"""What the package assumes of torch beyond its documented behaviour."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.checkpoint import checkpoint

from ekfac import _torch
from ekfac._torch import (
    after_backward,
    has_saved_tensors_hooks,
    hookable,
    in_backward,
    node_number,
    output_shape,
    renew_hooks,
    retains_graph,
    saved_argument,
    unwrap_vmap,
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
    seen, x = [has_saved_tensors_hooks()], torch.ones(1, requires_grad=True)
    checkpoint(lambda x: seen.append(has_saved_tensors_hooks()) or x.sin(), x, use_reentrant=False)
    assert seen == [False, True]


def test_a_node_knows_its_shape_and_vmap_its_axes():
    assert output_shape((torch.ones(1, 3, requires_grad=True) + torch.ones(2, 3)).grad_fn) == (2, 3)
    x, seen = torch.ones(2, 3, 4), []
    torch.vmap(torch.vmap(lambda t: seen.append(unwrap_vmap(t)) or t, 1), 1)(x)
    assert seen[0][0] is x
    assert seen[0][1] == [1, 2]


def test_a_node_shows_its_operations_arguments():
    leaf = torch.ones(3, requires_grad=True)
    assert saved_argument(leaf.add(leaf, alpha=2).grad_fn, "alpha") == 2


def test_nodes_are_numbered_as_they_are_made():
    number, output = node_number(), torch.ones((), requires_grad=True).sin()
    assert number == node_number(output.grad_fn) < node_number()


def test_hooks_can_be_renewed_after_a_swap():
    weight, seen = nn.Parameter(torch.ones(())), []
    weight.register_post_accumulate_grad_hook(seen.append)
    torch.utils.swap_tensors(weight, nn.Parameter(torch.zeros(())))
    renew_hooks(weight)
    weight.sin().backward()
    assert len(seen) == 1


def test_the_foreach_operators_work_on_each_tensor():
    tensors = [torch.ones(4), torch.ones(9)]
    _torch.foreach_zero_(tensors)
    _torch.foreach_add_(tensors, [1.0, 2.0])
    assert _torch.foreach_norm(tensors, 2) == (2, 6)
    _torch.foreach_copy_(tensors[:1], [torch.arange(4.0)])
    assert tensors[0].tolist() == [0, 1, 2, 3]


def test_transforms_can_be_suspended():
    seen = []

    def function(row):
        with _torch.outside_transforms():
            seen.append(unwrap_vmap(torch.randn(2)))  # vmap would refuse a random operation.
        return row

    torch.vmap(function)(torch.ones(3, 2))
    assert seen[0][1] == []


def test_the_quick_walks_agree_with_the_public_ones():
    net = nn.Sequential(first := nn.Linear(2, 2), nn.BatchNorm1d(2), first)
    net.register_buffer("cache", torch.ones(1), persistent=False)
    modules = _torch.modules_of(net)
    assert modules == list(net.modules())
    assert {id(t) for *_, t in _torch.buffers_of(modules)} == set(map(id, net.buffers()))
    saved = net.state_dict(keep_vars=True).values()
    assert set(map(id, _torch.saved_tensors_of(modules))) == set(map(id, saved))
    assert list(_torch.children_table(net).values()) == list(net)
    assert _torch.parameter_table(first) == dict(first.named_parameters())
    assert _torch.buffer_table(net) == {"cache": net.cache}


def test_a_parametrised_weight_is_not_the_modules_own():
    layer = nn.Linear(2, 2)
    assert _torch.own_parameter(layer, "weight") is layer.weight
    assert _torch.own_parameter(nn.utils.parametrizations.spectral_norm(layer), "weight") is None


def test_layers_show_their_convolution_and_their_number_of_axes():
    conv, x = nn.Conv1d(1, 1, 3, padding=1, padding_mode="circular"), torch.randn(2, 1, 5)
    assert torch.equal(_torch.conv_forward(nn.Conv1d)(conv, x, conv.weight, conv.bias), conv(x))
    assert all(hasattr(nn.Conv1d, name) for name in _torch.FORWARD_METHODS)
    assert _torch.unbatched_ndim(nn.InstanceNorm2d(1)) == 3


def test_wrappers_leave_their_marks():
    layer = nn.Linear(2, 2)
    wrappers = torch.compile(layer, backend="eager"), checkpoint_wrapper(layer)
    assert [dict(w.named_children()) for w in wrappers] == [
        {name: layer} for name in _torch.WRAPPED_CHILDREN
    ]
    assert not _torch.is_data_parallel_replica(layer)
    assert _torch.is_data_parallel_replica(layer._replicate_for_data_parallel())


def test_fsdp_leaves_its_marks_and_a_group_has_a_store(one_rank):
    dist.init_process_group("gloo")
    try:
        old, new = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
        assert not _torch.managed_by_fsdp2(new[0])
        assert not _torch.is_flattened_by_fsdp1(old.weight)
        assert _torch.managed_by_fsdp2(fully_shard(new)[0])
        old = FullyShardedDataParallel(old, device_id=torch.device("cpu"), use_orig_params=True)
        assert all(map(_torch.is_flattened_by_fsdp1, old.parameters()))
        assert [_torch.default_store().add("key", 2) for _ in range(2)] == [2, 4]
    finally:
        dist.destroy_process_group()


def test_an_optimiser_keeps_its_hooks_in_known_attributes():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))])
    optimizer.register_step_pre_hook(print)
    holders = [n for n, t in vars(optimizer).items() if isinstance(t, dict) and print in t.values()]
    assert list(map(_torch.is_optimizer_hook_table, holders)) == [True]


def test_a_scaler_shows_whether_it_was_used():
    scaler = torch.amp.GradScaler("cpu")
    assert not _torch.has_scaled_a_loss(scaler)
    scaler.scale(torch.ones(()))
    assert _torch.has_scaled_a_loss(scaler)
