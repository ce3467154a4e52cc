"""These tests run on an accelerator: the simulated one, or with `--device` a real one.

The accelerator is never the default device. Each test moves its net and its data there, as a
user's program does, so a tensor that the library makes on the wrong device is an error.
"""

import gc
import warnings
from contextlib import contextmanager

import pytest
import simulator
import torch

# What MPS lacks in some release that we support, or has not been seen to have.
MPS_LACKS = {"float64", "_linalg_eigh", "linalg_qr", "geqrf", "special_ndtri", "cholesky_inverse"}
MPS_LACKS |= {"_embedding_bag", "_embedding_bag_forward_only", "index_add_ of int64"}

DEVICE = pytest.StashKey[torch.device]()


def pytest_addoption(parser):
    parser.addoption("--device", help="cuda or mps. By default it is the simulated one")


def pytest_configure(config):
    name = config.getoption("--device")
    config.stash[DEVICE] = torch.device(name) if name else simulator.install()
    # The tolerances are those of true float32, and resuming is compared bit for bit.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True


@pytest.fixture
def device(request):
    found = request.config.stash[DEVICE]
    if request.node.get_closest_marker("simulated") and found.type != simulator.NAME:
        pytest.skip("it needs the simulated device")
    return found


@pytest.fixture(autouse=True)
def float32_by_default(seeded_float64):
    torch.set_default_dtype(torch.float32)


@pytest.fixture(params=["float64", "float32", "like-mps"])
def tolerance(request, device, monkeypatch, float32_by_default):
    """Runs a test in each precision, and gives the relative error that rounding may leave."""
    if request.param == "like-mps":
        if device.type != simulator.NAME:
            pytest.skip("it needs the simulated device")
        monkeypatch.setattr(simulator.STATE, "lacks", MPS_LACKS)
    if request.param != "float64":
        return 1e-2
    if device.type == "mps":
        pytest.skip("MPS has no float64")
    torch.set_default_dtype(torch.float64)
    return 1e-6


@pytest.fixture
def count_syncs(device):
    """Gives a function that calls another, and returns how often the host had to wait."""

    def simulated(work):
        before = simulator.STATE.syncs
        work()
        return simulator.STATE.syncs - before

    def on_cuda(work):
        with warnings.catch_warnings(record=True, action="always") as caught, warning_of_syncs():
            work()
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    if device.type not in (simulator.NAME, "cuda"):
        pytest.skip("this device cannot count its syncs")
    return on_cuda if device.type == "cuda" else simulated


@contextmanager
def warning_of_syncs():
    torch.cuda.set_sync_debug_mode("warn")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.fixture
def allocated(device):
    """Gives a function for the bytes on the simulated device that were made during the test."""
    if device.type != simulator.NAME:
        pytest.skip("a real device's workspaces would swamp these small nets")

    def total():
        gc.collect()
        return sum(storage.nbytes() for storage in simulator.STATE.storages)

    before = total()
    return lambda: total() - before
