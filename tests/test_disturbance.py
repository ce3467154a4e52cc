"""The hooks disturb nothing that worked, and Ctrl-C leaves nothing behind."""

import copy
import pickle
import signal
import threading
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import (
    assert_same_state,
    assert_twins,
    backward,
    close,
    data,
    every_class,
    hooks_on,
    in_each_precision,
    loss_of,
    mlp,
    run,
    through_a_file,
    train,
)
from torch import nn

from ekfac import KFAC
from ekfac.optim import SGLD, AutoKFAC


@every_class
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
def test_a_copy_has_no_hook_of_ours(method, duplicate):
    net, x = mlp(), torch.randn(4, 5)
    stepper = method(net)
    train(net, stepper, [x])
    close(torch.jit.script(duplicate(net))(x), net(x))
    net[0].register_forward_hook(print)
    assert hooks_on(duplicate(net)) == 1
    assert not duplicate(net)[0]._forward_hooks_with_kwargs


@every_class
@pytest.mark.filterwarnings("ignore:.*torch.jit.")
def test_the_net_itself_is_scripted_and_traced(method):
    net, batches = mlp(), data(16, 5)
    twin, stepper = copy.deepcopy(net), method(net)
    for export in (torch.jit.script, lambda net: torch.jit.trace(net, batches[0])):
        close(export(net)(batches[1]), twin(batches[1]))
    close(train(net, stepper, batches), train(twin, method(twin), batches))


@every_class
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@in_each_precision
def test_inference_in_another_thread(method, mode):
    def served(net, x):
        def meanwhile(_):
            thread = threading.Thread(target=mode()(net), args=(x[:3],))
            thread.start()
            thread.join()

        hidden = net[:2](x)
        hidden.register_hook(meanwhile)
        loss_of(net[2:](hidden)).backward()

    assert_twins(method, mlp(), data(16, 5), served)


@every_class
@in_each_precision
def test_ctrl_c_inside_attention(method):
    def interrupted(net, x):
        pressed = mock.patch.object(
            F, "scaled_dot_product_attention", side_effect=KeyboardInterrupt
        )
        with pressed, pytest.raises(KeyboardInterrupt):
            net(x)
        assert not torch.overrides.has_torch_function([x])
        backward(net, x)

    net = nn.TransformerEncoderLayer(5, 1, 4, 0.0, batch_first=True)
    assert_twins(method, net, data(16, 3, 5), interrupted)


def test_ctrl_c_waits_for_the_end_of_a_step():
    net, batches, eigh = mlp(), data(16, 5), torch.linalg.eigh
    twin, optimizer, pressed = copy.deepcopy(net), AutoKFAC(net), []

    def pressing(matrix):
        if not pressed:
            pressed.append(signal.raise_signal(signal.SIGINT))
        return eigh(matrix)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with mock.patch("torch.linalg.eigh", pressing), pytest.raises(KeyboardInterrupt):
            run(net, optimizer, batches[:1])
    finally:
        signal.signal(signal.SIGINT, handler)
    close(run(net, optimizer, batches[1:]), run(twin, AutoKFAC(twin), batches), 0)


OPTIMIZERS = {
    "auto": lambda net: AutoKFAC(net, np.float32(0.01), update_freq=np.int64(3)),
    "sgld": lambda net: SGLD(net.parameters(), np.float64(1e-3), 100, preconditioner=KFAC(net)),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)


@every_optimizer
def test_numpy_numbers_and_complex_parameters_are_saved(make):
    net = nn.Sequential(nn.Conv1d(2, 2, np.int64(2)), nn.MultiheadAttention(np.int64(2), 1))
    net.phase = nn.Parameter(torch.randn(2, dtype=torch.complex128))
    optimizer, batches = make(net), data(8, 2, 3)

    def loop(net, x):
        loss_of((net[0](x) * net.phase).abs()).backward()

    torch.optim.lr_scheduler.LambdaLR(optimizer, np.cos)
    run(net, optimizer, batches, loop)
    twin = copy.deepcopy(net)
    resumed = make(twin)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    close(run(twin, resumed, batches, loop), run(net, optimizer, batches, loop), 0)


def test_each_part_of_a_complex_parameter_gets_the_whole_noise():
    parameter = nn.Parameter(torch.zeros(20_000, dtype=torch.complex128))
    parameter.grad = torch.zeros_like(parameter)
    SGLD([parameter], 0.5, 1).step()
    close(torch.view_as_real(parameter.detach()).var(0), torch.ones(2), 0.03)


@every_optimizer
@pytest.mark.parametrize(
    "damage", [{"lr": np.nan}, {"lr": None}, {"lr": -1}, {"initial_lr": None}, {"params": 6}]
)
def test_a_damaged_group_is_refused(make, damage):
    net = mlp()
    optimizer = make(net)
    damaged = optimizer.state_dict()
    damaged["param_groups"][0] |= damage
    run(net, optimizer, data(8, 5))
    before = optimizer.state_dict()
    with pytest.raises(ValueError, match=next(iter(damage))):
        optimizer.load_state_dict(damaged)
    assert_same_state(optimizer.state_dict(), before)


@every_optimizer
def test_save_and_load_hooks_behave_as_in_torch(make):
    net, seen = mlp(), []
    optimizer, fresh = make(net), make(net)
    run(net, optimizer, data(8, 5))
    plain = optimizer.state_dict()
    optimizer.register_state_dict_post_hook(lambda _, state: {"inside": copy.deepcopy(state)})
    fresh.register_load_state_dict_pre_hook(lambda _, state: state["inside"])
    fresh.register_load_state_dict_post_hook(lambda loaded: seen.append(loaded.state_dict()))
    fresh.load_state_dict(optimizer.state_dict())
    assert_same_state(seen, [plain])
