import gc
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from ekfac.layers import registry
from ekfac.precondition.states import automatic

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks the million objects that the imports have made


@pytest.fixture(autouse=True)
def device(request):
    """Where a test's tensors are made: on CUDA if there is one, unless the test is marked `cpu`."""
    if request.node.get_closest_marker("cpu") or not torch.cuda.is_available():
        yield torch.device("cpu")
        return
    # The oracles' tolerances are those of true float32.
    with torch.device("cuda") as cuda, torch.backends.cudnn.flags(True, allow_tf32=False):
        yield cuda


@pytest.fixture(autouse=True)
def seeded_float64():
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.fixture(autouse=True)
def short_ramp(monkeypatch):
    """Has eps="auto" act from the first step, or the short runs of the tests would not see it."""
    monkeypatch.setattr(automatic, "_PLAIN_STEPS", 0)
    monkeypatch.setattr(automatic, "_RAMP_STEPS", 3)


@pytest.fixture
def float32():
    torch.set_default_dtype(torch.float32)


@pytest.fixture
def own_registry(monkeypatch):
    """What the test registers is forgotten afterwards."""
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch, own_registry):
    """For programs that write files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.fixture
def one_rank(monkeypatch):
    """The environment that torchrun would give a lone process."""
    launcher = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    launcher["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
