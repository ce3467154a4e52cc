"""The benchmarks' own logic. Nothing here is timed."""

import math

import pytest
import torch
from optimizers import OPTIMIZERS
from search import ladder, smallest_budget, tune
from training import train
from workloads import WORKLOADS, Workload

pytestmark = [pytest.mark.cpu, pytest.mark.usefixtures("float32")]


def test_tuning_ends_at_an_interior_best_point():
    def loss(settings):
        if settings["lr"] > 0.2:
            return math.inf
        return abs(math.log(settings["lr"] / 0.025)) + abs(math.log(settings["eps"]))

    assert tune(loss, {"lr": 0.8, "eps": 0.01}) == {"lr": 0.025, "eps": 1}


@pytest.mark.parametrize("needed", [1, 100, 350, 700, 701])
@pytest.mark.parametrize("guess", [0, 20, -1])
def test_the_smallest_budget_is_found(needed, guess):
    budgets = ladder(700)
    expected = next((budget for budget in budgets if budget >= needed), None)
    assert smallest_budget(lambda budget: budget >= needed, budgets, budgets[guess]) == expected


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_model_takes_its_batch(name):
    workload = WORKLOADS[name]
    x, y = workload.random_batch("cpu")
    assert workload.loss(workload.model()(x[:2]), y[:2]).isfinite()


@pytest.mark.parametrize("name", ["AdamW", "SGD", "KFAC", "EKFAC", "AutoKFAC"])
def test_a_run_learns(name):
    x = torch.randn(256, 4)
    pair = x, x[:, :3].argmax(1)
    run = train(
        Workload(lambda: torch.nn.Linear(4, 3), 32, 0), (pair, pair), *OPTIMIZERS[name], 400, 0, 2
    )
    assert run.loss == run.curve[-1][1] < run.curve[0][1] < math.log(3)


def test_missing_data_is_named():
    with pytest.raises(SystemExit, match=r"tinyshakespeare\.txt"):
        WORKLOADS["gpt"].load(None, "cpu")
