"""Each piece of state has one owner: overrides are used, and queries change nothing."""

import copy
import gc
from itertools import pairwise

import pytest
import torch
from support import (
    EPS,
    assert_same_state,
    backward,
    close,
    data,
    every_class,
    every_method,
    gradients,
    mlp,
    train,
)
from torch import nn

from ekfac import EKFAC, KFAC, BaseKFAC, EKFACState, KFACState
from ekfac.linalg.eigenbasis import is_due
from ekfac.optim import SGLD


@pytest.mark.parametrize(("kind", "base"), [(KFAC, KFACState), (EKFAC, EKFACState)])
@pytest.mark.parametrize("options", [{}, {"max_fisher_norm": 1e9}])
def test_an_overridden_solve_is_used(kind, base, options):
    class Doubled(base):
        def solve(self, gradient):
            return super().solve(2 * gradient)

    net, batches = mlp(), data(16, 5)
    twin = copy.deepcopy(net)
    doubled = BaseKFAC(net, EPS, state_type=Doubled, **options)
    close(train(net, doubled, batches[:1]), 2 * train(twin, kind(twin, EPS), batches[:1]))
    copies = doubled.calc_grad([torch.ones_like(p) for p in net.parameters()])
    state = doubled.state_storage[net[0]]
    close(copies[1], 2 * base.solve(state, torch.ones(state.shape.matrix))[0, :, -1])


def test_a_method_of_ones_own_can_be_ekfac_with_a_running_table():
    class Running(EKFACState):
        def remeasured(self):
            return ()

        def wants_gradients(self):
            return True

        def observe_gradient(self, gradient, weight):
            rotated = self.kfe_gy.T @ gradient @ self.kfe_x
            self.tensors["table"].lerp_(weight * rotated**2, 0.25)

    net, batches = mlp(), data(16, 5)
    twin = copy.deepcopy(net)
    expected = train(twin, EKFAC(twin, EPS, update_freq=3, ra=True), batches)
    close(train(net, BaseKFAC(net, EPS, update_freq=3, state_type=Running), batches), expected)


@pytest.mark.parametrize("promised", [False, True])
def test_a_subclass_is_stacked_only_if_it_says_so(promised):
    groups = []

    class Watched(KFACState):
        def solve(self, gradient):
            groups.append(len(gradient))
            return super().solve(gradient)

    def run(net, x):
        net(x, x, x)[0].sin().sum().backward()

    Watched.stackable |= promised
    net, batches = nn.MultiheadAttention(4, 2), data(5, 6, 4, steps=1)
    twin = copy.deepcopy(net)
    result = train(net, BaseKFAC(net, state_type=Watched), batches, run)
    close(result, train(twin, KFAC(twin), batches, run))
    assert groups == ([4] if promised else [1] * 4)


def frozen_sampler():
    net = nn.Linear(5, 3)
    preconditioner = KFAC(net)
    sampler = SGLD(net.parameters(), 1e-3, 100, preconditioner=preconditioner, burn_in=1)
    train(net, sampler, data(8, 5))
    return net, preconditioner, sampler


def test_a_frozen_sampler_holds_no_activations():
    net, preconditioner, _sampler = frozen_sampler()
    backward(net, torch.randn(8, 5))
    assert preconditioner.state_storage[net].x is None


@pytest.mark.parametrize("how", ["new sampler", "dropped", "reset", "stepped"])
def test_a_samplers_freeze_is_its_own(how):
    net, preconditioner, sampler = frozen_sampler()
    stepper, (x, other) = preconditioner, data(8, 5, steps=2, seed=7)
    if how == "new sampler":
        stepper = SGLD(net.parameters(), 1e-3, 100, preconditioner=preconditioner)
    elif how == "dropped":
        del sampler
        gc.collect()
    elif how == "reset":
        preconditioner.reset()
    else:  # this pass was not recorded, but it ends the pause
        train(net, preconditioner, [other])
    train(net, stepper, [x])
    close(preconditioner.state_storage[net].xxt[:5, :5], x.T @ x / 8)


def ask_everything(net, stepper):
    stepper.summary()
    stepper.state_dict()
    copy.deepcopy(stepper)
    if isinstance(stepper, BaseKFAC):
        if stepper.eps != "auto":
            stepper.curvature()
        stepper.calc_grad([torch.ones_like(p) for p in net.parameters()])


CHANGES = {
    "bias": lambda net, undo: net[2].bias.requires_grad_(undo),
    "weight": lambda net, undo: net[2].weight.requires_grad_(undo),
    "precision": lambda net, undo: net.double() if undo else net.float(),
}


@every_class
@pytest.mark.filterwarnings("ignore:layer '2' has a gradient but no statistics")
@pytest.mark.parametrize("change", CHANGES)
def test_queries_change_nothing_while_the_model_is_changed(method, change):
    original, batches, results = mlp(), data(16, 5, steps=5), []
    for asked in (True, False):
        net = copy.deepcopy(original)
        stepper = method(net)
        train(net, stepper, batches[:3])
        before = stepper.state_dict()
        CHANGES[change](net, False)
        if asked:
            ask_everything(net, stepper)
        CHANGES[change](net, True)
        assert_same_state(stepper.state_dict(), before)
        results.append(train(net, stepper, batches[3:]))
    close(*results, 0)


@every_method
def test_queries_between_backward_and_step_change_nothing(method):
    net, batches = mlp(), data(16, 5)
    twin, preconditioner = copy.deepcopy(net), method(net)
    first = train(net, preconditioner, batches[:1])

    def run(net, x):
        backward(net, x)
        raw = gradients(net)
        ask_everything(net, preconditioner)
        close(gradients(net), raw, 0)

    rest = train(net, preconditioner, batches[1:], run)
    close(torch.cat([first, rest]), train(twin, method(twin), batches), 0)


@pytest.mark.parametrize("update_freq", [1, 3, 10, 12, 64, 100, 129])
def test_autokfac_never_waits_longer_than_update_freq(update_freq):
    refreshes = [step for step in range(20_000) if is_due(step, update_freq)]
    assert max(after - before for before, after in pairwise(refreshes)) == update_freq
