"""The contestants of the time-to-loss benchmark.

Each builder takes the net, the workload's weight decay and its own settings, and returns the
things to step, in order.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn

from benchmarks.tools import peers
from benchmarks.tools.training import WARM_UP, Training
from ekfac import EKFAC, KFAC
from ekfac.linalg.products import has_bfloat16, matmul
from ekfac.optim import AutoKFAC

TENSORDOT = torch.tensordot
LEAST_BFLOAT16_WORK = 2**22  # In multiplications. Smaller products are quicker in float32.


def trained(net):
    return [parameter for parameter in net.parameters() if parameter.requires_grad]


def sgd(net, decay, lr):
    return [torch.optim.SGD(trained(net), lr, momentum=0.9)]


def plain_sgd(net, decay, lr):
    return [torch.optim.SGD(trained(net), lr)]


def adamw(net, decay, lr, kind=torch.optim.AdamW):
    return [kind(trained(net), lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=decay, fused=True)]


def narrowed(tensor, multiplications):
    """Casts an operand to bfloat16 where that is quicker, as AutoKFAC does for its own products."""
    is_quicker = has_bfloat16(tensor.device) and multiplications >= LEAST_BFLOAT16_WORK
    return tensor.to(torch.bfloat16) if is_quicker else tensor


def flat_muon(weights, **options):
    """torch's Muon takes matrices only, so it is handed matrix views of the kernels."""
    views = {weight: weight.detach().flatten(1) for weight in weights}

    def cast(matrix):  # Muon iterates in bfloat16, which is far slower on a device that lacks it.
        result = narrowed(matrix, matrix.numel() * min(matrix.shape))
        return result.clone() if result is matrix else result

    class FlatMuon(torch.optim.Muon):  # in here, since the oldest torch that we test has no Muon
        def step(self):
            for weight, view in views.items():
                view.grad = weight.grad.flatten(1)
            with mock.patch.object(torch.Tensor, "bfloat16", cast):
                super().step()

    return FlatMuon(views.values(), **options)


def muon(net, decay, lr):
    """Muon on the hidden weights and AdamW on the rest, as Muon's authors advise."""
    tables = {module.weight for module in net.modules() if isinstance(module, nn.Embedding)}
    hidden = [p for p in trained(net) if p.ndim > 1 and p not in tables][:-1]
    rest = [p for p in trained(net) if p not in set(hidden)]
    return [
        flat_muon(hidden, lr=lr, weight_decay=decay, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, lr, weight_decay=decay, fused=True),
    ]


def quick_tensordot(left, right, dims):
    """Does what `torch.tensordot` does, by the routes that AutoKFAC's products take."""
    depth = math.prod(left.shape[axis] for axis in dims[0])
    work = left.numel() * right.numel() // depth
    if work < LEAST_BFLOAT16_WORK:
        return TENSORDOT(left, right, dims)
    first, second = (
        narrowed(operand, work).movedim(axes, tuple(range(len(axes))))
        for operand, axes in zip((left, right), map(tuple, dims), strict=True)
    )
    product = matmul(first.reshape(depth, -1).T, second.reshape(depth, -1))
    shape = first.shape[len(dims[0]) :] + second.shape[len(dims[1]) :]
    return product.to(left.dtype).reshape(shape)


def soap(net, decay, lr):
    peers.require("pytorch_optimizer")
    from pytorch_optimizer import SOAP

    class QuickSOAP(SOAP):
        def step(self):
            with mock.patch.object(torch, "tensordot", quick_tensordot):
                super().step()

    return [QuickSOAP(trained(net), lr, weight_decay=decay)]


def kl_soap(net, decay, lr):
    peers.require("heavyball")
    import heavyball

    heavyball.utils.compile_mode = None
    return [heavyball.KLSOAP(trained(net), lr, weight_decay=decay)]


def schedule_free(net, decay, lr):
    peers.require("schedulefree")
    from schedulefree import AdamWScheduleFree

    optimizer = AdamWScheduleFree(trained(net), lr, weight_decay=decay, warmup_steps=WARM_UP)
    optimizer.train()
    return [optimizer]


def preconditioned(kind, net, decay, lr, eps, clip=0.1, **options):
    """In front of SGD, whose steps have a Fisher norm of at most `clip` before their momentum."""
    preconditioner = kind(net, eps, update_freq=20, max_fisher_norm=clip / lr, **options)
    return [preconditioner, *sgd(net, decay, lr)]


kfac = partial(preconditioned, KFAC, stats_freq=10, alpha=0.5, pi=True)
ekfac = partial(preconditioned, EKFAC, ra=True)


def in_front(kind, base, net, decay, lr):
    """The README's two lines, added to a script that is otherwise left as it is."""
    return [kind(net, "auto"), *base(net, decay, lr)]


def autokfac(net, decay):
    return [AutoKFAC(net)]


class Contestant(NamedTuple):
    build: Callable
    start: dict  # where the search for its settings begins
    scheduled: bool = True  # otherwise one run gives every budget
    tuned_as: str | None = None  # the contestant whose settings it takes, in place of a search

    def training(self, workload, data, settings, seed, budget):
        """Starts a run. Only a scheduled contestant is told its budget."""
        build = partial(self.build, **settings)
        return Training(workload, data, build, seed, budget if self.scheduled else None)


OPTIMIZERS = {
    "AdamW": Contestant(adamw, {"lr": 0.004}),
    "SGD": Contestant(sgd, {"lr": 0.1}),
    "plain-SGD": Contestant(plain_sgd, {"lr": 20}),
    "Schedule-Free": Contestant(schedule_free, {"lr": 0.008}, scheduled=False),
    "Muon": Contestant(muon, {"lr": 0.008}),
    "SOAP": Contestant(soap, {"lr": 0.008}),
    "KL-SOAP": Contestant(kl_soap, {"lr": 0.008}),
    "KFAC": Contestant(kfac, {"lr": 0.04, "eps": 0.01}),
    "EKFAC": Contestant(ekfac, {"lr": 0.04, "eps": 0.01}),
    **{
        f"{kind.__name__}+{name}": Contestant(partial(in_front, kind, base), start, tuned_as=name)
        for name, base, start in (("SGD", sgd, {"lr": 0.1}), ("AdamW", adamw, {"lr": 0.004}))
        for kind in (KFAC, EKFAC)
    },
    "AutoKFAC": Contestant(autokfac, {}, scheduled=False),
    # AdamW's whole script with the class changed, so eval() is not called.
    "swap": Contestant(partial(adamw, kind=AutoKFAC), {"lr": 0.004}, tuned_as="AdamW"),
}
