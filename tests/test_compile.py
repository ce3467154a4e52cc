"""Compiled models stay whole, and give the numbers of their plain twins."""

import copy
from functools import partial

import pytest
import torch
from loops import LOOPS
from support import CLASSES, assert_twins, backward, close, convnet, data, every_class, mlp, train
from support import train as train_with
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks.tools.counting import Graphs
from benchmarks.workloads.large_models import GPT2
from ekfac import EKFAC, KFAC, fit
from ekfac.capture.hooks import TRACEABLE
from ekfac.optim import AutoKFAC

recent_compiler = pytest.mark.skipif(not TRACEABLE, reason="needs the compiler of torch 2.13")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return self[1](checkpoint(self[0], x, use_reentrant=False))


MODELS = {
    "mlp": partial(mlp, partial(nn.ELU, inplace=True)),
    "transformer": partial(nn.TransformerEncoderLayer, 5, 1, 4, 0.0, "gelu", 1e-5, True, True),
    "checkpointed": lambda: Checkpointed(mlp(), nn.Linear(3, 3)),
}


@pytest.mark.parametrize("name", ["kfac", "ekfac-ra"])
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("likelihood", [None, "gaussian"])
def test_equals_its_plain_twin(name, model, likelihood):
    net = MODELS[model]()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=TRACEABLE and not likelihood)

    def method(net):
        torch.manual_seed(0)
        return CLASSES[name](net, likelihood=likelihood)

    assert_twins(method, net, data(16, 3, 5), lambda _, x: backward(compiled, x))


@pytest.mark.parametrize("name", ["ekfac", "auto"])
def test_inductor(name):
    net = convnet()
    compiled = torch.compile(net, fullgraph=TRACEABLE)
    assert_twins(CLASSES[name], net, data(16, 2, 4, 4), lambda _, x: backward(compiled, x))


def two_backward_passes(call, x):
    output = call(x)
    for share in (0.25, 0.75):
        (share * (3 * output + 1).sin().sum() / len(x)).backward(retain_graph=share < 0.5)


@pytest.mark.parametrize("loop", [LOOPS["accumulation"], two_backward_passes])
def test_awkward_loops(loop):
    net = mlp()
    compiled = torch.compile(net, backend="aot_eager", fullgraph=TRACEABLE)
    assert_twins(CLASSES["ekfac"], net, data(16, 5), lambda _, x: loop(compiled, x))


@recent_compiler
@pytest.mark.parametrize(
    "method",
    [*CLASSES.values(), partial(KFAC, update_freq=3, likelihood="categorical")],
    ids=[*CLASSES, "likelihood"],
)
def test_one_graph_on_every_step_though_a_layer_is_never_called(method):
    net, backend = GPT2(8, 3, 11, 4), Graphs()
    net.spare = nn.Linear(2, 2)
    stepper, compiled = method(net), torch.compile(net, backend=backend)
    for step in range(1, 7):
        net.zero_grad()
        (4 * net.random_loss(compiled)).backward()  # a sum over the four positions
        stepper.step()
        assert backend.runs == step


@recent_compiler
def test_blocks_that_are_compiled_singly_share_their_graphs():
    graphs, net = [], GPT2(8, 6, 11, 4)
    preconditioner = KFAC(net, update_freq=3)

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    for block in net.blocks:
        block.compile(backend=backend, fullgraph=True)
    train(net, preconditioner, range(5), lambda net, _: net.random_loss(net).backward())
    assert len(graphs) == 2


@recent_compiler
@pytest.mark.parametrize(("make", "tolerance"), [(AutoKFAC, 1e-12), (EKFAC, 0)])
def test_a_compiled_step(make, tolerance):
    """AutoKFAC's is really compiled, and so rounds in its own way."""
    net, batches = mlp(), data(16, 5)
    twin, stepper = copy.deepcopy(net), make(net)
    stepper.step = torch.compile(stepper.step, backend="aot_eager")
    close(train_with(net, stepper, batches), train_with(twin, make(twin), batches), tolerance)


@recent_compiler
@every_class
def test_an_exported_model_has_nothing_of_ours(method):
    net, x = mlp(), torch.randn(4, 5)
    _stepper = method(net)
    exported = torch.export.export(net, (x,))
    assert "ekfac" not in exported.graph_module.code
    close(exported.module()(x), net(x))


def test_fit_on_a_model_that_has_run_compiled():
    net, batches = mlp(), [(x, x[:, :3]) for x in data(16, 5)]
    twin = copy.deepcopy(net)
    net.compile(backend="aot_eager")
    backward(net, batches[0][0])
    fitted = (fit(model, batches, nn.functional.mse_loss, progress=False) for model in (net, twin))
    close(*(curvature.logdet(0.1) for curvature in fitted))
