"""The preconditioners, AutoKFAC and SGLD take on an accelerator the steps of the CPU."""

import copy
import math
import threading
import time
from functools import partial

import auto_nets
import pytest
import simulator
import torch
import torch.nn.functional as F
from loops import LOOPS
from on_device import (
    PRECONDITIONERS,
    STEPPERS,
    Preconditioned,
    agree,
    every_stepper,
    train,
    weights,
)
from support import Wired, backward, convnet, data, loss_of, mlp
from torch import nn

from ekfac import EKFAC, KFAC
from ekfac.capture.pass_log import PassLog
from ekfac.linalg import Decomposer
from ekfac.messages import EkfacWarning
from ekfac.optim import SGLD, AutoKFAC

NETS = {"sequence": (mlp, (3, 5)), "conv": (convnet, (2, 4, 4))}


@every_stepper
@pytest.mark.parametrize("model", NETS)
def test_steps_equal_the_cpus(model, make, device, tolerance):
    twin, batches = NETS[model][0](), data(32, *NETS[model][1])
    net = copy.deepcopy(twin).to(device)
    agree(train(net, make(net), batches), train(twin, make(twin), batches), tolerance)


@pytest.mark.parametrize("name", ["autokfac", "kfac-auto", "ekfac-auto"])
@pytest.mark.parametrize("model", ["dense", "convolutional", "transformer", "experts"])
@pytest.mark.filterwarnings("ignore::ekfac.messages.EkfacWarning")
def test_every_kind_of_matrix_equals_the_cpus(model, name, device, tolerance):
    twin, draw = auto_nets.MODELS[model]()
    net, batches = copy.deepcopy(twin).to(device), [draw() for _ in range(4)]
    # A GPU would otherwise take the large stacks in bfloat16.
    options = {"matmul_dtype": torch.get_default_dtype()} if name == "autokfac" else {}
    found = [train(each, STEPPERS[name](each, **options), batches) for each in (net, twin)]
    agree(*found, 5 * tolerance)


def test_the_average_and_the_reports_equal_the_cpus(device, tolerance):
    twin, found = nn.Sequential(nn.BatchNorm1d(5), mlp()), []
    for net in copy.deepcopy(twin).to(device), twin:
        train(net, optimizer := AutoKFAC(net), data(32, 5, steps=12))
        optimizer.eval()
        rates = [each.rate for each in optimizer.summary().parameters.values()]
        found.append([net.state_dict(), torch.tensor([*optimizer.stats().values(), *rates])])
    agree(*found, tolerance)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("name", ["ekfac", "ekfac-auto"])
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_an_awkward_loop_equals_the_cpus_plain_one(name, loop, device):
    """On an accelerator, the hooks of a backward pass run in a thread of their own."""
    if loop == "failed-backward" and device.type == simulator.NAME:
        pytest.skip("torch aborts if a hook raises in the thread of a backend in Python")
    twin, batches, make = mlp(), data(16, 3, 5, steps=3), STEPPERS[name]
    net = copy.deepcopy(twin).to(device)
    agree(train(net, make(net), batches, LOOPS[loop]), train(twin, make(twin), batches), 1e-2)


@pytest.mark.parametrize("name", ["kfac", "ekfac", "ekfac-auto", "autokfac"])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_and_a_scaler(name, half, device):
    """The whole step is inside autocast, and the third batch overflows."""
    twin, batches = mlp(), data(32, 5, steps=5)
    net, scaler = copy.deepcopy(twin).to(device), torch.amp.GradScaler(device.type, 1024)
    stepper = STEPPERS[name](net, **{} if name == "autokfac" else {"scaler": scaler})
    optimizer, before = getattr(stepper, "optimizer", stepper), weights(net)
    for x in [*batches[:2], batches[0] * math.inf, *batches[2:]]:
        net.zero_grad()
        with torch.autocast(device.type, half):
            output = net(x.to(device))
            assert output.dtype == half
            scaler.scale(loss_of(output.float())).backward()
            scaler.unscale_(optimizer)
            if optimizer is not stepper:
                stepper.preconditioner.step()
            scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 512
    expected = train(twin, STEPPERS[name](twin), batches)
    agree(weights(net) - before, expected, 0.15 if half == torch.bfloat16 else 0.03)


@every_stepper
def test_the_net_may_move_between_steps(make, device, tolerance):
    twin, batches = mlp(), data(32, 5, steps=6)
    stepper, moves = make(net := copy.deepcopy(twin)), []
    for place, some in zip(("cpu", device, "cpu"), torch.stack(batches).chunk(3), strict=True):
        net.zero_grad()
        moves.append(train(net.to(place), stepper, some))
    agree(sum(moves), train(twin, make(twin), batches), tolerance)


def towers(net, x):
    return net.near(x) * net.far(x.to(net.far[0].weight.device)).cpu()


def pipeline(net, x):
    return net.far(F.pad(net.near(x), (0, 2)).to(net.far[0].weight.device))


def accumulating(net, x):
    for part in x.chunk(3):
        (loss_of(net(part)) / 3).backward()


@every_stepper
@pytest.mark.parametrize("wiring", [towers, pipeline])
def test_a_net_on_two_devices_equals_one(wiring, make, device, monkeypatch):
    """Each device's thread is held up as it opens a pass, so that the other comes in meanwhile."""
    forget = PassLog.forget_cleared
    monkeypatch.setattr(PassLog, "forget_cleared", lambda log: (time.sleep(0.005), forget(log)))
    twin, batches = Wired(wiring, near=mlp(), far=mlp()), data(48, 5)
    net = copy.deepcopy(twin)
    net.far.to(device)
    agree(*(train(each, make(each), batches, accumulating) for each in (net, twin)), 1e-2)


def test_hooks_do_run_in_another_thread(device):
    threads, x = [], torch.ones(2).to(device).requires_grad_()
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.square().sum().backward()
    assert threads != [threading.get_ident()]


def test_a_direct_use_is_found_behind_a_derivative(device):
    """The derivative's nodes would be numbered by the device's thread, and look old."""

    def force(net, x):
        hidden = net.first(x) + x @ net.first.weight
        return net.last(torch.autograd.grad(hidden.sin().sum(), hidden, create_graph=True)[0])

    for _ in range(20_000):  # This thread's count is now far ahead of the device's.
        torch.ones(1, requires_grad=True).neg()
    net = Wired(force, first=nn.Linear(5, 5), last=nn.Linear(5, 3)).to(device)
    with pytest.warns(EkfacWarning, match="parameters of layer 'first' directly"):
        train(net, Preconditioned(KFAC, net), data(16, 5, steps=1))
    assert torch.autograd.is_multithreading_enabled()


def whole_step(net, stepper, x, loop=backward):
    net.zero_grad()
    loop(net, x)
    stepper.step()


ORDINARY = {
    "kfac": partial(KFAC, update_freq=9),
    "kfac-running": partial(KFAC, update_freq=9, alpha=0.5, pi=True, max_fisher_norm=0.1),
    "ekfac": partial(EKFAC, update_freq=9),
    "ekfac-ra": partial(EKFAC, update_freq=9, ra=True, constraint_norm=True),
    "ekfac-likelihood": partial(EKFAC, update_freq=9, likelihood="categorical"),
    "kfac-auto": PRECONDITIONERS["kfac-auto"],
    "ekfac-auto": PRECONDITIONERS["ekfac-auto"],
    "sgld": lambda net: SGLD(net.parameters(), 1e-3, 100),
    "sgld-tensor": lambda net: SGLD(net.parameters(), net[0].bias.new_tensor(1e-3), 100),
    "sgld-kfac": lambda net: SGLD(
        net.parameters(), 1e-3, 100, preconditioner=KFAC(net, update_freq=9)
    ),
}


@pytest.mark.parametrize("name", ORDINARY)
@pytest.mark.parametrize("loop", [backward, accumulating])
def test_a_preconditioners_ordinary_step_has_one_sync(loop, name, device, count_syncs):
    net, x = convnet().to(device), torch.randn(12, 2, 4, 4).to(device)
    step = partial(whole_step, net, ORDINARY[name](net), x, loop)
    counts = [count_syncs(step) for _ in range(8)]
    assert counts[5:] == [1] * 3


RATES = {
    "number": lambda device: 1e-3,
    "tensor": lambda device: torch.tensor(1e-3),
    "tensor-on-device": lambda device: torch.tensor(1e-3).to(device),
}


@pytest.mark.parametrize("rate", RATES)
@pytest.mark.parametrize("model", ["dense", "convolutional"])
def test_autokfacs_ordinary_step_has_no_sync(model, rate, device, count_syncs):
    """The rate changes at every step. One parameter has no gradient, and one batch is NaN."""
    twin, draw = auto_nets.MODELS[model]()
    batches, found = [draw() for _ in range(8)], []
    batches[6] *= math.nan if model == "dense" else 1
    for place, lr in (device, RATES[rate](device)), ("cpu", 1e-3):
        net, counts = copy.deepcopy(twin).to(place), []
        optimizer = AutoKFAC(net, lr, weight_decay=0.5, matmul_dtype=torch.float32)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        for index, x in enumerate(batches):
            net.zero_grad()
            backward(net, x.to(place))
            if index == 5:
                net[-1].bias.grad = None
            counts.append(count_syncs(optimizer.step))
            schedule.step()
        assert counts[5:] == [0] * 3
        found.append(weights(net) - weights(twin))
    agree(*found, 5e-2)


@pytest.mark.simulated
@every_stepper
def test_no_copy_reads_memory_that_may_be_freed(make, device):
    """MPS does not keep the source of a non-blocking copy alive (pytorch#189690)."""
    simulator.STATE.pending.clear()
    train(net := mlp().to(device), make(net), data(16, 5))
    assert all(source() is not None for source in simulator.STATE.pending)


@pytest.mark.parametrize("fault", ["skewed", "exchanged", "repeated"])
def test_a_finite_but_wrong_decomposition_is_retried(fault, device, monkeypatch):
    """One vector of one matrix in a batch is wrong. Exchanged vectors are still orthonormal."""
    eigh, rows = torch.linalg.eigh, torch.randn(3, 200, 200) * torch.logspace(0, -2, 200)

    def faulty(matrix):
        values, vectors = eigh(matrix.cpu())
        first, last = vectors[1, :, 0].clone(), vectors[1, :, -1].clone()
        if not matrix.is_cpu:
            vectors[1, :, -1] = last + first / 3 if fault == "skewed" else first
            vectors[1, :, 0] = last if fault == "exchanged" else first
        return values.to(matrix.device), vectors.to(matrix.device)

    monkeypatch.setattr(torch.linalg, "eigh", faulty)
    factor, decomposer = rows.mT @ rows, Decomposer()
    values, vectors = (tensor.cpu() for tensor in decomposer.eigen(factor.to(device)))
    assert not decomposer.failed
    agree(vectors * values[:, None] @ vectors.mT, factor, 1e-4)
    agree(vectors.mT @ vectors, torch.eye(200).expand(3, -1, -1), 1e-4)
