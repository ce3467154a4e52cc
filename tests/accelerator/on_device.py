"""What the tests on an accelerator share."""

from functools import partial

import pytest
import torch
from support import METHODS, backward, loss_of, seeded
from torch.utils._pytree import tree_leaves

from ekfac import EKFAC, KFAC
from ekfac.distributed.shards import full_tensor
from ekfac.optim import SGLD, AutoKFAC

CPU = torch.device("cpu")


class Preconditioned:
    """A preconditioner in front of SGD, with the face of an optimiser."""

    def __init__(self, method, net, **options):
        self.preconditioner = method(net, **options)
        self.optimizer = torch.optim.SGD(net.parameters(), 1e-3)

    def step(self):
        self.preconditioner.step()
        self.optimizer.step()

    def state_dict(self):
        return self.preconditioner.state_dict()

    def load_state_dict(self, state):
        self.preconditioner.load_state_dict(state)


def summed_loss(output):
    return len(output) * loss_of(output)


def sampler(net):
    """It draws on the CPU, so its noise is the same wherever the net is."""
    options = {"preconditioner": KFAC(net, update_freq=3), "generator": seeded(0)}
    return SGLD(net.parameters(), 1e-3, 1000, **options)


# The damping is large, because a net's small eigenvalues would magnify float32's rounding.
PRECONDITIONERS = {
    name: method if method.keywords["eps"] == "auto" else partial(method, eps=0.1)
    for name, method in METHODS.items()
}
PRECONDITIONERS["ekfac-likelihood"] = partial(EKFAC, eps=0.1, likelihood=summed_loss)
PRECONDITIONERS["kfac-clipped"] = partial(KFAC, sua=True, max_fisher_norm=0.1, update_freq=2)
STEPPERS = {name: partial(Preconditioned, method) for name, method in PRECONDITIONERS.items()}
STEPPERS |= {
    "autokfac": AutoKFAC,
    "autokfac-parameters": lambda net: AutoKFAC(net.parameters(), amsgrad=True, steps_per_epoch=9),
    "sgld": sampler,
}
every_stepper = pytest.mark.parametrize("make", STEPPERS.values(), ids=STEPPERS)


def weights(net):
    return torch.cat([full_tensor(p.detach()).cpu().flatten() for p in net.parameters()])


def train(net, stepper, batches, loop=backward):
    """Returns how far the weights have moved. Each batch goes where the first parameter is."""
    before = weights(net)
    for x in batches:
        net.zero_grad()
        loop(net, x.to(next(net.parameters()).device))
        stepper.step()
    return weights(net) - before


def agree(actual, expected, tolerance):
    """Compares tensors, or structures of them, by each one's norm, on whichever devices."""
    for found, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        found, wanted = (torch.as_tensor(t).detach().cpu().double() for t in (found, wanted))
        assert found.shape == wanted.shape
        assert wanted.any()
        assert (found - wanted).norm() <= tolerance * wanted.norm()


def devices_in(nested):
    return {tensor.device for tensor in tree_leaves(nested) if torch.is_tensor(tensor)}
