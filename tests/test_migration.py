"""The migration page's recipes, against the oracle on the old libraries' schedules."""

import copy
import math
import re
from pathlib import Path

import pytest
import torch
from oracle import Oracle, gradient_of, rows_of
from support import EPS, close
from torch import nn

from ekfac import EKFAC, KFAC


@pytest.fixture
def recipes():
    page, namespace = (Path(__file__).parents[1] / "docs/migration.md").read_text(), {}
    for snippet in re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        exec(snippet, namespace)
    return namespace


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_refreshing_just_when_the_loop_says(kind, recipes):
    layer = nn.Linear(4, 3)
    plain, preconditioner = copy.deepcopy(layer), kind(layer, EPS)
    oracle = Oracle(kind.__name__, EPS)
    for refresh in (True, False, False, True, True, False):
        x, g = torch.randn(12, 4), torch.randn(12, 3)
        oracle.update_freq = 1 if refresh else math.inf
        recipes["plan"](preconditioner, refresh)
        layer.zero_grad()
        layer(x).backward(g / 12)
        preconditioner.step()
        close(gradient_of(layer)[0], oracle.step(*rows_of(plain, x, g)))


def test_only_the_old_layers_with_dense_sides(recipes):
    others = nn.Conv1d(2, 2, 2), nn.ConvTranspose2d(2, 2, 2), nn.MultiheadAttention(2, 1)
    net = nn.ModuleList([nn.Conv2d(2, 2, 2), nn.Linear(9000, 1), *others])
    layers = KFAC(net, **recipes["old_layers"](net)).summary().layers
    assert {name: layer.input_factor for name, layer in layers.items()} == {
        "0": (1, 9, 9),
        "1": (1, 9001, 9001),
    }
