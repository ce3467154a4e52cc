import gc
import sys
from importlib import import_module
from importlib.util import find_spec
from unittest import mock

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


@pytest.fixture(params=[torch.float64, torch.float32], ids=["float64", "float32"])
def each_precision(request):
    """Users train in float32, where other kernels run and rounding can hide or fake a zero."""
    torch.set_default_dtype(request.param)


@pytest.fixture
def own_registry(monkeypatch):
    """What the test registers is forgotten afterwards."""
    monkeypatch.setattr(registry, "REGISTRY", dict(registry.REGISTRY))


@pytest.fixture
def elsewhere(tmp_path, monkeypatch, own_registry):
    """For programs that write files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")


@pytest.fixture(scope="session")
def timm():
    """Imports timm. If torchvision is not installed, empty modules stand in for it meanwhile."""
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    parts += [".models", ".models.feature_extraction"]
    stand_ins = [] if find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    sys.modules.update({name: mock.MagicMock() for name in stand_ins})
    try:
        return import_module("timm")
    finally:
        for name in stand_ins:
            del sys.modules[name]


@pytest.fixture
def one_rank(monkeypatch):
    """The environment that torchrun would give a lone process."""
    launcher = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    launcher["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    for name, value in launcher.items():
        monkeypatch.setenv(name, value)
