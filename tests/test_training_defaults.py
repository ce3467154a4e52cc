"""Ordinary training scripts get the right step without an option, or else an error."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from support import (
    EPS,
    Wired,
    assert_twins,
    backward,
    close,
    data,
    every_class,
    every_method,
    gradients,
    in_each_precision,
    loss_of,
    mlp,
    through_a_file,
    train,
)
from torch import nn
from torch.utils.checkpoint import checkpoint

from ekfac import EKFAC, KFAC
from ekfac.optim import SGLD, AutoKFAC


@every_method
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
@in_each_precision
def test_padding_does_not_count(method, reentrant, monkeypatch):
    def padded(net, x):
        x = F.pad(x, (0, 0, 0, 5), value=2.0).requires_grad_()
        output = net(x) if reentrant is None else checkpoint(net, x, use_reentrant=reentrant)
        loss_of(output[:, :3]).backward()

    monkeypatch.setattr("ekfac.capture.accumulator.MIN_ELEMENTS", 0)
    assert_twins(method, mlp(), data(16, 3, 5), padded)


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("unscales", [False, True])
def test_a_scaler_that_was_not_named_is_asked_for(clips, unscales, float32):
    net, scaler = mlp(), torch.amp.GradScaler("cpu")
    preconditioner = KFAC(net)
    scaler.scale(loss_of(net(torch.randn(8, 5)))).backward()
    if unscales:
        scaler.unscale_(torch.optim.SGD(net.parameters()))
    if clips:
        nn.utils.clip_grad_norm_(net.parameters(), 0.01)
    before = gradients(net)
    with pytest.raises(ValueError, match="scaler="):
        preconditioner.step()
    close(gradients(net), before, 0)


@pytest.mark.parametrize(
    "make", [KFAC, AutoKFAC, lambda net: SGLD(net.named_parameters(), 1e-3, 100)]
)
@pytest.mark.filterwarnings("ignore:.*steps were skipped")
def test_a_run_is_stopped_only_if_it_mostly_skips(make):
    def run(bad_in_four):
        stepper = make(net := mlp())
        for step, x in enumerate(data(8, 5, steps=300)):
            net.zero_grad()
            backward(net, x * (math.nan if step % 4 < bad_in_four else 1))
            stepper.step()

    run(1)
    with pytest.raises(RuntimeError, match=r"most steps are skipped.*'0.weight'"):
        run(3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sgld_moves_half_precision_by_less_than_its_rounding(dtype):
    def advance(weight, sampler):
        for _ in range(100):
            weight.grad = -torch.ones_like(weight)
            sampler.step()

    weight = nn.Parameter(torch.ones(3, dtype=dtype))
    advance(weight, sampler := SGLD([weight], 2**-13, 100, temperature=0))
    resumed = SGLD([twin := copy.deepcopy(weight)], 2**-13, 100, temperature=0)
    resumed.load_state_dict(through_a_file(sampler.state_dict()))
    advance(twin, resumed)
    close(twin.detach(), torch.full_like(twin, 1 + 200 * 2**-13), 0)


@every_class
@in_each_precision
def test_parameters_that_are_swapped_on_conversion(method):
    def converted(net, x):
        net.to(x.dtype)
        backward(net, x)

    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        assert_twins(method, mlp(), data(16, 5), converted)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="it came in torch 2.9")
@every_class
def test_precisions_go_on_being_inherited(method, monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    train(net := mlp(), method(net), data(16, 5))
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


def test_a_compiled_net_is_checked_too():
    def also_directly(net, x):
        return net.head(net.body(x).tanh() @ net.body.weight)

    net = Wired(also_directly, body=nn.Linear(5, 5), head=mlp())
    preconditioner = EKFAC(net, EPS)
    backward(torch.compile(net, backend="aot_eager"), torch.randn(8, 5))
    with pytest.warns(UserWarning, match="layer 'body' directly"):
        preconditioner.step()


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("factor", [1, 1000])
def test_an_unrelated_scaler_changes_nothing(reduction, factor, float32):
    def loop(net, x):
        (factor * F.mse_loss(net(x), torch.ones(len(x), 3), reduction=reduction)).backward()

    twin, batches = copy.deepcopy(net := mlp()), data(64, 5)
    expected = train(twin, KFAC(twin, loss_reduction=reduction), batches, loop)
    unrelated = torch.amp.GradScaler("cpu")
    unrelated.scale(torch.ones(()))
    close(train(net, KFAC(net, loss_reduction=reduction), batches, loop), expected, 0)


def test_a_scaler_on_a_tiny_loss_is_asked_for_once_it_has_been_updated(float32):
    net, scaler = mlp(), torch.amp.GradScaler("cpu")
    preconditioner, optimizer = KFAC(net), torch.optim.SGD(net.parameters())

    def step():
        net.zero_grad()
        scaler.scale(0.003 * loss_of(net(torch.randn(8, 5)))).backward()
        preconditioner.step()
        scaler.step(optimizer)
        scaler.update()

    step()
    with pytest.raises(ValueError, match="scaler="):
        step()
