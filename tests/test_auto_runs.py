"""AutoKFAC follows its recorded runs to rounding."""

import pytest
import torch
from recorded_runs import FIXTURE, MODELS, OPTIMIZERS, result
from support import close

from ekfac.optim import AutoKFAC

pytestmark = pytest.mark.cpu


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("model", MODELS)
def test_follows_the_recorded_run(model, optimizer):
    expected = torch.load(FIXTURE, weights_only=True)[f"{model}-{optimizer}"]
    close(result(model, optimizer), expected, 1e-7)


@pytest.mark.parametrize("model", MODELS)
def test_parameters_give_the_run_of_their_net(model, monkeypatch):
    monkeypatch.setitem(OPTIMIZERS, "net", lambda net: AutoKFAC(net.parameters()))
    close(result(model, "net"), torch.load(FIXTURE, weights_only=True)[f"{model}-net"], 1e-7)
