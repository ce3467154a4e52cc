"""The contestants of the time-to-loss benchmark.

Each builder takes the net, the name of its likelihood and its settings, and returns the things
to step, in order.
"""

from unittest import mock

import torch
from torch import nn

from ekfac import EKFAC, KFAC
from ekfac.linalg.products import fastest_dtype
from ekfac.optim import AutoKFAC

WEIGHT_DECAY = 0.01  # AdamW's default, given to the baselines that have decoupled decay


def sgd(net, likelihood, lr):
    return [torch.optim.SGD(net.parameters(), lr, momentum=0.9)]


def adamw(net, likelihood, lr):
    return [torch.optim.AdamW(net.parameters(), lr, weight_decay=WEIGHT_DECAY, fused=True)]


class FlatMuon(torch.optim.Muon):
    """torch's Muon takes matrices only, so it is handed matrix views of the kernels."""

    def __init__(self, weights, **options):
        self.views = {weight: weight.detach().flatten(1) for weight in weights}
        super().__init__(self.views.values(), **options)

    def step(self):
        for weight, view in self.views.items():
            view.grad = weight.grad.flatten(1)
        # Muon iterates in bfloat16, which is many times slower on a device that lacks it.
        dtype = fastest_dtype(max(self.views.values(), key=torch.numel))
        with mock.patch.object(torch.Tensor, "bfloat16", lambda self: self.to(dtype, copy=True)):
            super().step()


def muon(net, likelihood, lr):
    """Muon on the hidden weights and AdamW on the rest, as Muon's authors advise."""
    hidden = [m.weight for m in net.modules() if isinstance(m, nn.Linear | nn.Conv2d)][:-1]
    rest = [p for p in net.parameters() if p not in set(hidden)]
    return [
        FlatMuon(hidden, lr=lr, weight_decay=WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr, weight_decay=WEIGHT_DECAY, fused=True),
    ]


def soap(net, likelihood, lr):
    from pytorch_optimizer import SOAP

    return [SOAP(net.parameters(), lr, weight_decay=WEIGHT_DECAY)]


def kfac(net, likelihood, lr, eps):
    options = {"update_freq": 20, "stats_freq": 10, "alpha": 0.5, "pi": True}
    return [KFAC(net, eps, max_fisher_norm=0.1 / lr, **options), *sgd(net, likelihood, lr)]


def ekfac(net, likelihood, lr, eps):
    options = {"update_freq": 20, "ra": True}
    return [EKFAC(net, eps, max_fisher_norm=0.1 / lr, **options), *sgd(net, likelihood, lr)]


def autokfac(net, likelihood):
    return [AutoKFAC(net, likelihood=likelihood)]


# Each builder, with the point where the search for its settings starts.
OPTIMIZERS = {
    "AdamW": (adamw, {"lr": 0.004}),
    "SGD": (sgd, {"lr": 0.1}),
    "Muon": (muon, {"lr": 0.008}),
    "SOAP": (soap, {"lr": 0.008}),
    "KFAC": (kfac, {"lr": 0.04, "eps": 0.01}),
    "EKFAC": (ekfac, {"lr": 0.04, "eps": 0.01}),
    "AutoKFAC": (autokfac, {}),
}
