"""The programs that build on the race: its ablations, its timings and its baselines' routes."""

import math
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.programs import side_by_side
from benchmarks.programs.ablation import Trial, crossing
from benchmarks.programs.data_limit import best_loss
from benchmarks.programs.time_to_loss import SETTINGS, read
from benchmarks.tools import optimizers
from benchmarks.tools.rules import RULES, without
from benchmarks.tools.training import Run
from benchmarks.workloads.catalog import WORKLOADS, Workload
from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.usefixtures("float32")


def test_every_workload_has_a_record_of_every_contestant():
    settings = read(SETTINGS)
    for title in WORKLOADS:
        assert settings[title]["AdamW"]["loss"] > 0
        assert all(
            "misses" in settings[title][name] for name in ("AutoKFAC", "swap", "Muon", "SOAP")
        )


@pytest.mark.parametrize(("needed", "expected"), [(5, 10), (37, 37), (99, 99), (150, 100)])
def test_a_crossing_is_interpolated(needed, expected):
    found = crossing(lambda steps: -math.log(steps), -math.log(needed), 10, 100)
    assert found == pytest.approx(expected)


def test_a_final_loss_differs_only_by_the_rule():
    trial = Trial("tabular", SimpleNamespace(data=None, device="cpu"))
    trial.workload = replace(trial.workload, budget=30)
    whole, again, ablated = (trial.final_loss("AutoKFAC", r, 0) for r in (None, None, "average"))
    assert whole == again
    with mock.patch.object(AutoKFAC, "eval"):  # This is another way to go without the average.
        assert trial.final_loss("AutoKFAC", None, 0) == pytest.approx(ablated)
    assert ablated != pytest.approx(whole)


def weights_after_a_run(rule):
    """The shapes, the sizes and the gradients are such that every rule acts."""
    torch.manual_seed(0)
    matrices = [(400, 400), (20, 4), (30, 100), (4, 200)]
    net = nn.ModuleList(nn.Linear(columns, rows) for rows, columns in matrices)
    net.insert(0, nn.ModuleList([nn.Embedding(9000, 128), nn.Embedding(10, 8)]))
    with torch.no_grad():
        net[1].weight.mul_(0.01)
        net[3].weight.mul_(20)
    groups = [
        {"params": net[:3].parameters()},
        {"params": net[3].parameters(), "betas": (0.5, 0.99)},
        {"params": net[4].parameters(), "weight_decay": 3.0},
    ]
    swing = [torch.randn_like(parameter) for parameter in net.parameters()]
    with without(rule):
        optimizer = AutoKFAC(net, params=groups)
        for step in range(32):
            for parameter, part in zip(net.parameters(), swing, strict=True):
                noise = torch.randn(part.shape[-1])
                parameter.grad = part * (1 if step < 20 else 3 * (-1) ** step) + noise
            optimizer.step()
        optimizer.eval()
    return nn.utils.parameters_to_vector(net.parameters()).detach()


@pytest.fixture(scope="module")
def with_all_rules():
    torch.set_default_dtype(torch.float32)
    return weights_after_a_run(None)


@pytest.mark.parametrize("rule", sorted(RULES.keys() - {"bfloat16"}))  # That needs the hardware.
def test_each_ablation_still_reaches_its_rule(rule, with_all_rules):
    """A patch that no longer changed anything would report its rule as useless."""
    found = weights_after_a_run(rule)
    assert found.isfinite().all()
    assert not found.equal(with_all_rules)


@pytest.mark.parametrize("axes", [[[0], [1]], [[0, 2, 3], [0, 2, 3]]])
@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_soaps_quick_products_are_its_own(axes, has_bfloat16, monkeypatch):
    monkeypatch.setattr(optimizers, "has_bfloat16", lambda _: has_bfloat16)
    kernel = torch.randn(64, 128, 3, 3)
    other = kernel if len(axes[0]) > 1 else torch.randn(64, 64)
    exact = torch.tensordot(kernel, other, axes)
    error = (optimizers.quick_tensordot(kernel, other, axes) - exact).norm() / exact.norm()
    assert error < (0.01 if has_bfloat16 else 1e-5)


class Metronome:
    """A training run whose first step takes 5 seconds, and every other one a second."""

    def __init__(self, *_):
        self.steps, self.seconds = 0, 0

    def advance(self, stop):
        self.steps, self.seconds = stop, stop + 4


@pytest.mark.parametrize("limit", [1, 30, 1000])
def test_a_run_that_is_cut_short_counts_its_start_once(limit, monkeypatch):
    monkeypatch.setattr(optimizers, "Training", Metronome)
    budgets = {"AdamW": 95, "AutoKFAC": 7, "swap": 41, "Muon": 60, "SOAP": 95}
    records = {name: {"settings": {}, "budget": steps} for name, steps in budgets.items()}
    records["SOAP"]["misses"] = True
    seconds = side_by_side.timed(None, None, records, limit)
    assert seconds == {"AdamW": 99, "AutoKFAC": 11, "swap": 45, "Muon": 64}
    assert side_by_side.gain(seconds, records, "swap", ["Muon", "SOAP"]) == 64 / 45
    records["swap"]["misses"] = True
    assert side_by_side.gain(seconds, records, "swap", ["AdamW"]) == 0


def test_a_footprint_counts_the_model_and_the_optimisers_state():
    workload, records = WORKLOADS["tabular"], read(SETTINGS)["tabular"]
    count, *peaks = side_by_side.footprint(workload, workload.load(None, "cpu"), records)
    assert count == 9 * 128 + 129 * 128 + 129
    # Every contestant holds the weights, their gradient and two moments, in float32.
    assert all(4 * 4 * count < 1e6 * peak < 100 * 4 * count for peak in peaks)


def test_the_data_limit_keeps_only_the_first_steps_examples(monkeypatch):
    seen, losses = [], iter([3.0, 2.0, 2.5])

    class Recorded(Metronome):
        def __init__(self, workload, data, build, seed, budget):
            seen.append((len(data[0][0]), budget))

        def advance(self, stop):
            return self

        def result(self):
            return Run(0, next(losses), 0)

    monkeypatch.setattr("benchmarks.programs.data_limit.Training", Recorded)
    pair = torch.randn(100, 2), torch.zeros(100)
    assert best_loss(Workload(None, 4, 20), (pair, pair), "AdamW", 0.1, 10) == 2
    assert seen == [(40, 10), (40, 20), (40, 40)]
