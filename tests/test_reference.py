"""Replays runs of Thrandis/EKFAC-pytorch and trojanzoo: twelve, of five float64 steps."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ekfac

RECORDINGS = Path(__file__).with_name("fixtures") / "reference.npz"


@pytest.mark.parametrize("index", range(12))
def test_matches_the_existing_libraries(index):
    data = np.load(RECORDINGS)
    case = json.loads(str(data["cases"]))[index]
    params, inputs, labels, expected = (
        torch.tensor(data[f"{index}/{key}"]) for key in ("params", "x", "y", "grads")
    )
    layers = [getattr(nn, name)(*args, **kwargs) for name, args, kwargs in case["layers"]]
    net = nn.Sequential(*layers).double()
    nn.utils.vector_to_parameters(params, net.parameters())
    preconditioner = getattr(ekfac, case["kind"])(net, **case["options"])
    optimizer = torch.optim.SGD(net.parameters(), 0.05)
    for x, y, grads in zip(inputs, labels, expected, strict=True):
        optimizer.zero_grad()
        F.cross_entropy(net(x.double()), y.long()).backward()
        preconditioner.step()
        actual = torch.cat([p.grad.flatten() for p in net.parameters()])
        torch.testing.assert_close(actual, grads, rtol=0, atol=1e-10)
        optimizer.step()
