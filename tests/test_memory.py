"""What bounds memory changes no number: folded passes, early Gram matrices and small chunks."""

import copy
from functools import partial

import pytest
import torch
from loops import LOOPS, accumulate
from support import METHODS, backward, close, convnet, data, every_method, mlp, train
from torch import nn
from zoo import MAPS, inputs_for

from benchmarks.programs.device_cost import peak_bytes
from benchmarks.workloads.large_models import GPT2
from ekfac import EKFAC, KFAC
from ekfac.capture.collector import FactorCollector
from ekfac.layers.index import LayerIndex
from ekfac.options import Settings


def thrifty(monkeypatch):
    """Has the smallest tensors treated as large ones are."""
    monkeypatch.setattr("ekfac.capture.accumulator.MIN_ELEMENTS", 0)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("ignore_padding", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_early_gram_matrices_give_the_same_factors(loop, ignore_padding, monkeypatch):
    net = nn.Sequential(*mlp(), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    (x,), settings = data(16, 3, 5, steps=1), Settings(ignore_padding=ignore_padding)
    thrifty(monkeypatch)

    def factors(early):
        collector = FactorCollector(
            index := LayerIndex(own := copy.deepcopy(net), settings), settings
        )
        collector.arm(index.blocks, early=early)
        LOOPS[loop](own, x)
        taken = collector.take(index.blocks, {id(p): p.grad for p in own.parameters()})
        return [batch.factors() for batch in taken.batches.values()]

    close(factors(early=True), factors(early=False))


def assert_thrift_changes_nothing(monkeypatch, method, net, batches, loop):
    twin = copy.deepcopy(net)
    torch.manual_seed(0)
    expected = train(twin, method(twin), batches, loop)
    thrifty(monkeypatch)
    torch.manual_seed(0)
    close(train(net, method(net), batches, loop), expected)


@every_method
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("loop", LOOPS)
def test_every_loop(loop, method, monkeypatch):
    def twice(net, x):
        LOOPS[loop](net, x)
        accumulate(net, -x)

    net = nn.Sequential(*mlp(), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, 3))
    assert_thrift_changes_nothing(monkeypatch, method, net, data(16, 3, 5), twice)


@every_method
@pytest.mark.parametrize("likelihood", [None, "categorical"])
def test_a_tied_transformer(method, likelihood, monkeypatch):
    net = GPT2(4, 2, 7, 5)
    nn.init.normal_(net.norm.weight)
    method = partial(method, likelihood=likelihood, max_factor_dim=7)
    batches = [torch.randint(7, (16, 5)) for _ in range(4)]
    for norm in (m for m in net.modules() if isinstance(m, nn.LayerNorm)):
        nn.init.normal_(norm.bias)
    assert_thrift_changes_nothing(monkeypatch, method, net, batches, accumulate)


@every_method
def test_convolutions(method, monkeypatch):
    assert_thrift_changes_nothing(monkeypatch, method, convnet(), data(16, 2, 4, 4), accumulate)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", [name for name in MAPS if "embedding" not in name])
@pytest.mark.parametrize("sua", [False, True])
def test_one_example_is_cut_into_chunks(name, sua, monkeypatch):
    make, shape = MAPS[name]
    layer = make()
    twin, batches = copy.deepcopy(layer), [inputs_for(layer, shape) for _ in range(2)]
    method = partial(EKFAC, eps=1e-3, sua=sua, max_factor_dim=1)
    expected = [train(twin, make(twin), batches) for make in (partial(KFAC, sua=sua), method)]
    for name in ("_CPU_CHUNK", "_ACCELERATOR_CHUNK"):
        monkeypatch.setattr(f"ekfac.linalg.products.{name}", 1)
    found = [train(layer, make(layer), batches) for make in (partial(KFAC, sua=sua), method)]
    close(found, expected)


@pytest.mark.parametrize("name", ["kfac", "kfac-running", "ekfac"])
@pytest.mark.parametrize("loop", [backward, accumulate])
def test_stats_examples_measures_the_first_ones(name, loop):
    net = mlp()
    twin = copy.deepcopy(net)
    limited, whole = METHODS[name](net, stats_examples=7), METHODS[name](twin)
    for x in data(16, 3, 5):
        for model, run, batch, stepper in (net, loop, x, limited), (twin, backward, x[:7], whole):
            model.zero_grad()
            run(model, batch)
            stepper.step()
        probe = [torch.randn_like(p) for p in net.parameters()]
        close(limited.calc_grad(probe), whole.calc_grad(probe))


@pytest.mark.parametrize("name", METHODS)
@pytest.mark.parametrize("bad", [0, 1.5])
def test_stats_examples_is_checked(name, bad):
    with pytest.raises((TypeError, ValueError), match="stats_examples"):
        METHODS[name](mlp(), stats_examples=bad)


@pytest.mark.parametrize("contestant", ["KFAC", "EKFAC ra", "EKFAC auto", "AutoKFAC"])
def test_memory_does_not_grow_with_accumulation(contestant):
    few, many = (peak_bytes(partial(GPT2, 64, 1, 500, 256), contestant, n) for n in (3, 6))
    assert many < 1.001 * few
