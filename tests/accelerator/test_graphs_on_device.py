"""CUDA graphs and torch.compile. Only a real device has a compiler, or real graphs."""

import copy
import re
from pathlib import Path

import pytest
import simulator
import torch
import torch.nn.functional as F
from on_device import STEPPERS, agree, train, weights
from support import close, data, mlp

import ekfac.capture.hooks  # noqa: F401  (It defines the operators.)
from benchmarks.tools.graphs import cuda_graphs_on
from ekfac.optim import AutoKFAC

PAGE = Path(__file__).parents[2] / "docs" / "gpus.md"


def test_the_manuals_snippet_of_a_cuda_graph(device):
    blocks = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE)
    (snippet,) = (block for block in blocks if "CUDAGraph" in block)
    exec(snippet, namespace := {"torch": torch, "F": F, "AutoKFAC": AutoKFAC})
    twin, batches = mlp(), data(16, 5, steps=20)
    net, before = copy.deepcopy(twin).to(device), weights(twin)
    labelled = [(x.to(device), x[:, :3].argmax(1).to(device)) for x in batches]
    with cuda_graphs_on(device):
        namespace["train_in_a_graph"](net, labelled)

    def classifying(net, x):
        F.cross_entropy(net(x), x[:, :3].argmax(1)).backward()

    eager = copy.deepcopy(twin).to(device)
    for each in eager, twin:
        train(each, optimizer := AutoKFAC(each), batches, classifying)
        optimizer.eval()
    close(weights(net), weights(eager), 1e-5)
    agree(weights(net) - before, weights(twin) - before, 1e-3)


def test_the_operators_that_report_calls_are_kept_out_of_cuda_graphs():
    for operator in torch.ops.ekfac.begin, torch.ops.ekfac.report:
        assert torch.Tag.cudagraph_unsafe in operator.default.tags


@pytest.mark.parametrize("name", ["ekfac", "autokfac"])
def test_compiled_training_equals_the_cpus(name, device):
    """On CUDA, this mode replays the net's graphs."""
    if device.type == simulator.NAME:
        pytest.skip("the simulated device has no compiler")
    twin, batches = mlp(), data(32, 5, steps=8)
    stepper = STEPPERS[name](net := copy.deepcopy(twin).to(device))
    if name == "autokfac":
        stepper.step = torch.compile(stepper.step)
    found = train(torch.compile(net, mode="reduce-overhead"), stepper, batches)
    agree(found, train(twin, STEPPERS[name](twin), batches), 1e-2)
