"""The benchmarks' own logic. Nothing here is timed."""

import gzip
import math
import struct
import tarfile

import numpy as np
import pytest
import torch

from benchmarks.programs import calibration, fetch_data
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.tools.search import ladder, nearest_budget, smallest_budget, tune
from benchmarks.workloads import held_back, larger_jobs, readers
from benchmarks.workloads.catalog import SET_ASIDE, TUNED_ON, WORKLOADS, Workload
from benchmarks.workloads.retraining import Retrained
from benchmarks.workloads.trained_nets import Trained

pytestmark = pytest.mark.usefixtures("float32")


def test_tuning_ends_at_an_interior_best_point():
    def loss(settings):
        if settings["lr"] > 0.2:
            return math.inf
        return abs(math.log(settings["lr"] / 0.025)) + abs(math.log(settings["eps"]))

    assert tune(loss, {"lr": 0.8, "eps": 0.01}) == {"lr": 0.025, "eps": 1}
    assert tune(loss, {"lr": 0.025, "eps": 1, "pi": False}) == {"lr": 0.025, "eps": 1, "pi": False}


@pytest.mark.parametrize("needed", [1, 100, 350, 700, 701])
@pytest.mark.parametrize("guess", [0, 20, -1])
def test_the_smallest_budget_is_found(needed, guess):
    budgets = ladder(700)
    expected = next((budget for budget in budgets if budget >= needed), None)
    assert smallest_budget(lambda budget: budget >= needed, budgets, budgets[guess]) == expected
    nearest = nearest_budget(lambda budget: budget >= needed, budgets, budgets[guess])
    assert nearest == (expected or 700)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Small files in the formats of the public ones, fetched as those would be."""
    origin, random = tmp_path_factory.mktemp("origin"), np.random.default_rng(0)
    for key, name in fetch_data.IDX_FILES.items():
        values = random.integers(10, size=(20, 28, 28) if key.endswith("x") else (20,), dtype="u1")
        header = struct.pack(f">3sB{values.ndim}I", b"\0\0\x08", values.ndim, *values.shape)
        (origin / name).write_bytes(gzip.compress(header + values.tobytes()))
    (origin / "text").write_text("To be, or not to be: that is the question.\n" * 60)
    (origin / "table").write_text(
        'text,category\nWhere is my card?,arrival\n"Two lines,\nand £1",fee\n', "utf-8"
    )
    with tarfile.open(origin / "archive", "w:gz") as archive:
        for name in ("data_batch_1.bin", "data_batch_2.bin", "test_batch.bin"):
            # Label 7, and a red plane whose rows count up, with green and blue planes of zeros.
            record = bytes([7]) + bytes(np.arange(32, dtype="u1").repeat(32)) + bytes(2048)
            (origin / name).write_bytes(4 * record)
            archive.add(origin / name, f"cifar-10-batches-bin/{name}")
    files = {".npz": "", ".txt": "text", ".csv": "table"}
    sources = {name: ((origin / files[name[-4:]]).as_uri(), "") for name in fetch_data.SOURCES}
    sources["cifar10_part.npz"] = (origin / "archive").as_uri(), ""
    fetch_data.fetch_all(origin / "data", sources)
    return origin / "data"


def test_fetched_files_are_parsed(folder):
    first = np.random.default_rng(0).integers(10, size=(20, 28, 28), dtype="u1")
    assert np.array_equal(np.load(folder / "mnist.npz")["train_x"], first)
    (texts, intents), _ = readers.banking(folder)
    assert (texts, intents.tolist()) == (["Where is my card?", "Two lines,\nand £1"], [0, 1])
    (inputs, targets), _ = readers.words(folder)
    assert torch.equal(inputs[0, 1:], targets[0, :-1])
    assert inputs[0, 0] == inputs[0, 5] != inputs[0, 1]  # "To" and "to"
    photographs = np.load(folder / "cifar10_part.npz")
    assert photographs["train_y"].tolist() == [7] * 8
    assert photographs["test_x"][3, 5, 9].tolist() == [5, 0, 0]


def test_augmentation_shifts_and_mirrors():
    image = torch.arange(1.0, 1 + 2 * 32 * 32).view(2, 32, 32)
    padded = torch.nn.functional.pad(image, [4] * 4)
    crops = [padded[:, top:, left:][:, :32, :32] for top in range(9) for left in range(9)]
    expected = {crop.numpy().tobytes() for crop in crops + [crop.flip(-1) for crop in crops]}
    found = larger_jobs.augmented(image.expand(3000, -1, -1, -1))
    assert {crop.numpy().tobytes() for crop in found} == expected


def test_the_operators_data_solves_burgers_equation():
    (before, after), _ = held_back.burgers(None)
    velocity, gap, steps = before[:4].double(), 2 * math.pi / held_back.GRID, 2000
    for _ in range(steps):
        right, left = velocity.roll(-1, -1), velocity.roll(1, -1)
        change = 0.1 * (right + left - 2 * velocity) / gap**2 - (right**2 - left**2) / (4 * gap)
        velocity = velocity + change / steps
    assert (velocity - after[:4]).norm() < 0.01 * after[:4].norm()


@pytest.mark.parametrize(
    "content",
    [None, b"<html>", gzip.compress(b"<html>"), gzip.compress(b"\0\0\x08\x01\0\0\0\x05ab")],
    ids=["absent", "not-gzip", "not-idx", "truncated"],
)
def test_a_failed_fetch_is_named_and_leaves_no_file(content, tmp_path):
    if content is not None:
        (tmp_path / fetch_data.IDX_FILES["train_x"]).write_bytes(content)
    with pytest.raises(SystemExit, match=r"Could not fetch mnist\.npz"):
        fetch_data.fetch_all(tmp_path / "data", {"mnist.npz": (tmp_path.as_uri(), "")})
    assert not list((tmp_path / "data").iterdir())


def test_a_third_of_the_workloads_are_set_aside():
    assert not SET_ASIDE.keys() & TUNED_ON.keys()
    assert 3 * len(SET_ASIDE) >= len(WORKLOADS)


PRETRAINED = {"finetune", "lora", "gpt2", "gpt2-lora"}  # These download a model.


@pytest.mark.parametrize("name", sorted(WORKLOADS.keys() - PRETRAINED))
def test_each_model_takes_its_data(name, folder):
    workload = WORKLOADS[name]
    (x, y), _ = workload.load(folder, "cpu")
    assert workload.objective(workload.model(), x[:2], y[:2]).isfinite()


def training(name, budget):
    x = torch.randn(256, 4, generator=torch.Generator().manual_seed(0))
    pair, contestant = (x, x[:, :3].argmax(1)), OPTIMIZERS[name]
    workload = Workload(lambda: torch.nn.Linear(4, 3), 32, budget)
    return contestant.training(workload, (pair, pair), contestant.start, 0, budget)


@pytest.mark.parametrize("name", ["AdamW", "SGD", "KFAC", "EKFAC", "EKFAC+SGD", "AutoKFAC", "swap"])
def test_a_run_learns(name):
    run = training(name, 400)
    assert run.advance(200).result().loss > run.advance(400).result().loss
    assert run.result().loss < 0.8 * math.log(3)


@pytest.mark.parametrize("needed", [30, 40, 50, 60])
def test_one_run_without_a_schedule_gives_every_budget(needed):
    target = training("AutoKFAC", 0).advance(needed).result().loss
    found = training("AutoKFAC", 0).first_to_reach(target, list(range(10, 100, 10)))
    assert (found.steps, found.loss) == (needed, target)


def test_missing_data_is_named():
    with pytest.raises(SystemExit, match=r"tinyshakespeare\.txt is missing: run .*fetch_data"):
        WORKLOADS["gpt"].load(None, "cpu")


def test_calibration_measures():
    y, predicted = torch.tensor([[0.0], [3.0]]), (torch.zeros(2, 1), torch.ones(2, 1))
    expected = -torch.distributions.Normal(0, 1).log_prob(y).mean().item()
    assert calibration.loss_of(predicted, y) == pytest.approx(expected)
    assert calibration.coverage(predicted, y) == 0.5
    known, new = torch.tensor([[0.9, 0.1], [0.6, 0.4]]), torch.tensor([[0.3, 0.7]])
    problem = Trained(None, "categorical", (), (), (known, None), new)
    assert calibration.auroc(problem, lambda probabilities: probabilities) == 0.5


def test_the_datamodeling_score_ranks_halves_by_their_summed_scores():
    torch.manual_seed(0)
    scores, halves = torch.randn(4, 30), torch.rand(12, 30) < 0.5
    losses = torch.tensor([[(-row[half].sum()).exp() for half in halves] for row in scores])
    problem = Retrained(None, None, None, 1, halves, losses)
    assert problem.lds(scores) == pytest.approx(1)
    assert problem.lds(scores * torch.tensor([[1], [1], [1], [-1]])) == pytest.approx(0.5)
