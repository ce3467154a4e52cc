"""What an accelerator needs of a step. Kernels and waits are counted on the meta device."""

import copy
from functools import partial

import pytest
import torch
from support import backward, close, data, every_method, if_numeric, mlp, train
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from benchmarks.programs.device_cost import kernels_and_waits
from benchmarks.workloads.large_models import GPT2
from ekfac import EKFAC, KFAC, fit
from ekfac.optim import SGLD, AutoKFAC


def counts(contestant, depth, passes=1):
    return kernels_and_waits(partial(GPT2, 8, depth, 50, 4), contestant, passes=passes)


@pytest.mark.parametrize("contestant", ["KFAC", "EKFAC", "EKFAC ra", "AutoKFAC"])
def test_kernels_and_waits_do_not_grow(contestant):
    (kernels, waits), (_, on_refresh) = counts(contestant, 2)
    (more_kernels, more_waits), (_, deeper) = counts(contestant, 4)
    (_, accumulating), (_, accumulated) = counts(contestant, 2, passes=3)
    assert waits == more_waits == accumulating == (contestant != "AutoKFAC")
    assert on_refresh == deeper == accumulated
    if contestant != "EKFAC":  # whose ordinary step takes statistics
        assert kernels <= (400 if contestant == "AutoKFAC" else 250)
        assert more_kernels <= kernels + 2 * 8


class Operators(TorchDispatchMode):
    """Each operator that runs, with its first argument and the precision that is set for it."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        dtype = getattr(args[0], "dtype", None) if args else None
        precision = torch.get_float32_matmul_precision()
        self.seen.append((function.overloadpacket.__name__, dtype, precision))
        return function(*args, **kwargs or {})

    def products(self):
        return [rest for name, *rest in self.seen if name in ("mm", "bmm", "baddbmm")]


@every_method
def test_tf32_is_off_for_a_step_and_back_afterwards(method, float32):
    net = mlp()
    stepper = method(net)
    torch.set_float32_matmul_precision("high")
    try:
        backward(net, torch.randn(16, 5))
        with Operators() as operators:
            stepper.step()
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")
    assert {precision for _, precision in operators.products()} == {"highest"}


def test_autokfac_turns_tf32_off_for_its_factors_alone(float32):
    net = mlp()
    optimizer, used = AutoKFAC(net), []
    torch.set_float32_matmul_precision("high")
    try:
        for x in data(16, 5):
            optimizer.zero_grad()
            backward(net, x)
            with Operators() as operators:
                optimizer.step()
            used.append(operators)
    finally:
        torch.set_float32_matmul_precision("highest")
    names = [name for name, *_ in used[0].seen]
    until_decomposed = used[0].seen[: len(names) - names[::-1].index("_linalg_eigh")]
    assert {precision for name, _, precision in until_decomposed if "mm" in name} == {"highest"}
    assert {precision for _, precision in used[3].products()} == {"high"}


@pytest.mark.parametrize("sizes", [(16, 5), (16, 2, 5), (16, 9, 5)])
def test_the_table_is_made_in_matmul_dtype(sizes, float32):
    net = mlp()
    preconditioner = EKFAC(net, update_freq=9, matmul_dtype=torch.bfloat16)
    train(net, preconditioner, data(*sizes, steps=1))
    backward(net, torch.randn(sizes))
    with Operators() as operators:
        preconditioner.step()
    assert {dtype for dtype, _ in operators.products()} == {torch.bfloat16}


@pytest.mark.parametrize(
    "make",
    [
        AutoKFAC,
        lambda net: SGLD(net.parameters(), 1e-3, 100, preconditioner=KFAC(net)),
    ],
)
def test_nothing_that_mps_lacks(make, float32):
    net = mlp()
    optimizer = make(net)
    with Operators() as operators:
        train(net, optimizer, data(16, 5))
    saved = filter(torch.is_tensor, tree_leaves([optimizer.state_dict(), dict(optimizer.state)]))
    assert torch.float64 not in {tensor.dtype for tensor in saved}
    assert not {"special_ndtri", "bincount"} & {name for name, *_ in operators.seen}


@every_method
@pytest.mark.parametrize("options", [{}, {"max_fisher_norm": 0.1}, {"include": nn.LayerNorm}])
def test_stacked_layers_solve_as_they_would_alone(method, options, monkeypatch):
    parts = (make(4, 4) for _ in range(3) for make in (nn.Linear, lambda n, _: nn.LayerNorm(n)))
    net, batches = nn.Sequential(*(m for part in parts for m in (part, nn.Tanh()))), data(16, 3, 4)
    twin = copy.deepcopy(net)
    options = if_numeric(method, **options) if "max_fisher_norm" in options else options
    together = train(net, method(net, **options), batches)
    for name in ("_CPU_ELEMENTS", "_ACCELERATOR_ELEMENTS"):
        monkeypatch.setattr(f"ekfac.precondition.solve.{name}", 0)
    close(together, train(twin, method(twin, **options), batches), 1e-7)


def test_fit_keeps_a_recurrent_layer_in_train_mode_without_dropout():
    """cuDNN refuses its backward pass otherwise."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.recurrent = nn.Linear(3, 3), nn.GRU(3, 3, 2, True, True, dropout=0.5)

        def forward(self, x):
            assert self.recurrent.training
            return self.recurrent(self.first(x))[0]

    net, batches = Net(), [(x, x) for x in data(8, 2, 3)]
    run = partial(fit, net, batches, nn.functional.mse_loss, progress=False)
    close(run().trace(), run().trace(), 0)
    assert net.recurrent.dropout == 0.5


def test_the_phases_have_names_in_the_profiler():
    net = mlp()
    with torch.profiler.profile() as profile:
        train(net, KFAC(net), data(16, 5, steps=1))
        train(net, AutoKFAC(net), data(16, 5, steps=1))
    phases = {"check", "statistics", "decompose", "refresh"}
    assert {f"ekfac.{phase}" for phase in phases} <= {event.name for event in profile.events()}
