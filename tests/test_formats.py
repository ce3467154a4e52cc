"""State that a released version saved still opens, and continues as it did then.

Run this file as a script to write the fixture of a new format version. Never rewrite an old one.
"""

from pathlib import Path

import pytest
import torch
from support import assert_same_state, backward, close, convnet, weights
from torch import nn

from ekfac import EKFAC, KFAC, Curvature
from ekfac.engine.saved import VERSION
from ekfac.optim import SGLD, AutoKFAC

FIXTURES = Path(__file__).with_name("fixtures")
KINDS = {
    "KFAC": lambda net: KFAC(net, update_freq=10, alpha=0.5, include=nn.GroupNorm),
    "EKFAC": lambda net: EKFAC(net, update_freq=10, ra=True, max_factor_dim=12),
    "AutoKFAC": AutoKFAC,
    "SGLD": lambda net: SGLD(
        net.parameters(), 1e-3, 100, preconditioner=KFAC(net, sua=True), temperature=0
    ),
}


def make_net():
    return nn.Sequential(nn.GroupNorm(1, 2), convnet())


def step(net, stepper, x):
    net.zero_grad()
    backward(net, x)
    stepper.step()
    if not isinstance(stepper, torch.optim.Optimizer):
        torch.optim.SGD(net.parameters(), 0.01).step()
    return weights(net)


def load(version):
    return torch.load(FIXTURES / f"format-{version}.pt", weights_only=True)


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("kind", KINDS)
def test_resumes(version, kind):
    saved, net = load(version), make_net()
    net.load_state_dict(saved[kind]["net"])
    stepper = KINDS[kind](net)
    stepper.load_state_dict(saved[kind]["state"])
    if version == VERSION:
        assert_same_state(stepper.state_dict(), saved[kind]["state"])
    close(step(net, stepper, saved["x"]), saved[kind]["next"])


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_curvature(version):
    saved = load(version)["Curvature"]
    close(Curvature.from_state_dict(saved["state"]).solve(saved["v"], 0.1), saved["solved"])


def write_fixture():
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    saved = {"x": torch.randn(8, 2, 4, 4)}
    for kind, build in KINDS.items():
        net = make_net()
        stepper = build(net)
        for _ in range(3):
            step(net, stepper, torch.randn(8, 2, 4, 4))
        v = {name: tensor.clone() for name, tensor in net.state_dict().items()}
        saved[kind] = {
            "net": v,
            "state": stepper.state_dict(),
            "next": step(net, stepper, saved["x"]),
        }
        if kind == "EKFAC":
            curvature = stepper.curvature()
            saved["Curvature"] = {
                "state": curvature.state_dict(),
                "v": v,
                "solved": curvature.solve(v, 0.1),
            }
    with (FIXTURES / f"format-{VERSION}.pt").open("xb") as file:
        torch.save(saved, file)


if __name__ == "__main__":
    write_fixture()
