"""Runs the scenarios of ranks.py, with one launch for each world size."""

import multiprocessing
import time

import pytest
import ranks
import torch

from ekfac.capture.ranks import divide

pytestmark = pytest.mark.timeout(1200)

SECONDS_ALLOWED = 400


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    multiprocessing.set_forkserver_preload(
        ["torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.fsdp"]
    )
    for size in ranks.BY_SIZE:
        context = torch.multiprocessing.start_processes(
            ranks.main, (size, folder), size, join=False, start_method="forkserver"
        )
        deadline = time.monotonic() + SECONDS_ALLOWED
        while not context.join(timeout=1):
            if time.monotonic() > deadline:
                for process in context.processes:
                    process.kill()
                pytest.fail(f"{size} ranks hung")
    return lambda size, rank: torch.load(folder / f"outcomes-{size}-{rank}")


@pytest.mark.parametrize(
    ("size", "name"), [(n, name) for n, named in ranks.BY_SIZE.items() for name in named]
)
def test_scenario(outcomes, size, name):
    for rank in range(size):
        if (outcome := outcomes(size, rank)[name]) != "passed":
            pytest.fail(f"rank {rank}: {outcome}", pytrace=False)


def test_work_is_divided_by_cost():
    assert divide([1, 8, 3, 4], 2) == [1, 0, 1, 1]
