"""Runs the scenarios of ranks.py. The selected ones share one launch for each world size."""

import multiprocessing
import time
from functools import cache

import pytest
import ranks
import torch

from ekfac.capture.ranks import divide

pytestmark = pytest.mark.timeout(1200)

SECONDS_ALLOWED = 400


def launch(size, names, folder):
    """Runs some scenarios on a new group of processes, and returns each rank's outcomes."""
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
    )
    context = torch.multiprocessing.start_processes(
        ranks.main, (size, names, folder), size, join=False, start_method="forkserver"
    )
    deadline = time.monotonic() + SECONDS_ALLOWED
    while not context.join(timeout=1):
        if time.monotonic() > deadline:
            for process in context.processes:
                process.kill()
            return [dict.fromkeys(names, f"{size} ranks hung")]
    return [torch.load(folder / f"outcomes-{size}-{rank}") for rank in range(size)]


@pytest.fixture(scope="module")
def outcomes(request, tmp_path_factory):
    """Gives a function from a world size to its outcomes, which launches at its first call."""
    folder = tmp_path_factory.mktemp("ranks")
    items = (item for item in request.session.items if item.path == request.path)
    cases = (item.callspec.params for item in items if item.name.startswith("test_scenario"))
    selected = {(case["size"], case["name"]) for case in cases}
    # Three ranks resume from the checkpoints that two have saved.
    resumed = {name for size, name in selected if size == 3 and name.startswith("checkpoints-")}
    selected |= {(2, name) for name in resumed}

    @cache
    def of_size(size):
        if size == 3 and resumed:
            of_size(2)
        return launch(size, [n for n in ranks.BY_SIZE[size] if (size, n) in selected], folder)

    return of_size


@pytest.mark.parametrize(
    ("size", "name"), [(n, name) for n, named in ranks.BY_SIZE.items() for name in named]
)
def test_scenario(outcomes, size, name):
    for rank, found in enumerate(outcomes(size)):
        if found[name] != "passed":
            pytest.fail(f"rank {rank}: {found[name]}", pytrace=False)


def test_work_is_divided_evenly():
    costs = [1, 8, 3, 4, 6, 2]
    owners = torch.tensor(divide(costs, 3))
    assert owners.bincount(torch.tensor(costs)).tolist() == [8, 8, 8]
