"""Small nets, and twin runs that must agree."""

import copy
import io
import math
from functools import partial
from itertools import product

import pytest
import torch
from torch import nn

from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC

EPS = 1e-3  # small enough for the curvature to matter


class AutoStep:
    """AutoKFAC with the face of a preconditioner, so that one test serves every class.

    Its step leaves the weights as they were, and the update in `.grad`.
    """

    def __init__(self, net, eps=None, **options):
        self.net, self.optimizer = net, AutoKFAC(net, average=False, **options)

    def step(self):
        before = {p: p.detach().clone() for p in self.net.parameters() if p.grad is not None}
        self.optimizer.step()
        if all(torch.equal(parameter, old) for parameter, old in before.items()):
            return  # the step was skipped
        for parameter, old in before.items():
            parameter.grad.copy_(10 * (old - parameter.detach()))
            parameter.detach().copy_(old)

    def __getattr__(self, name):
        if name not in ("summary", "state_dict", "load_state_dict", "close"):
            raise AttributeError(name)
        return getattr(self.optimizer, name)


NUMERIC = {
    "kfac": partial(KFAC, eps=EPS, update_freq=2),
    "kfac-running": partial(KFAC, eps=EPS, update_freq=3, alpha=0.4, pi=True),
    "ekfac": partial(EKFAC, eps=EPS, update_freq=2),
    "ekfac-ra": partial(EKFAC, eps=EPS, update_freq=3, ra=True),
}
METHODS = NUMERIC | {
    "kfac-auto": partial(KFAC, eps="auto"),
    "ekfac-auto": partial(EKFAC, eps="auto"),
}
every_numeric_method = pytest.mark.parametrize("method", NUMERIC.values(), ids=NUMERIC)
every_method = pytest.mark.parametrize("method", METHODS.values(), ids=METHODS)
CLASSES = METHODS | {"auto": AutoStep}
every_class = pytest.mark.parametrize("method", CLASSES.values(), ids=CLASSES)
in_each_precision = pytest.mark.usefixtures("each_precision")


def if_numeric(method, **options):
    """Returns the options, or none for the automatic mode, which would refuse them."""
    return {} if method.keywords["eps"] == "auto" else options


def named(function, *choices):
    """Returns the function with each combination of first arguments, under a name for each."""
    return {
        "-".join([function.__name__, *map(str, arguments)]): partial(function, *arguments)
        for arguments in product(*choices)
    }


def mlp(activation=nn.Tanh):
    """No layer is wider than the one after it, so factors have full rank and a unique basis."""
    return nn.Sequential(
        nn.Linear(5, 4), activation(), nn.Linear(4, 4), activation(), nn.Linear(4, 3)
    )


def convnet(activation=nn.Tanh):
    return nn.Sequential(
        nn.Conv2d(2, 3, 3, padding=1),
        activation(),
        nn.Conv2d(3, 2, 2, stride=2),
        activation(),
        nn.Flatten(),
        nn.Linear(8, 3),
    )


def seeded(seed):
    return torch.Generator().manual_seed(seed)


def data(*shape, steps=4, seed=1):
    generator = seeded(seed)
    return [torch.randn(shape, generator=generator) for _ in range(steps)]


def loss_of(output):
    """A mean over examples, with a gradient of full rank."""
    return (3 * output + 1).sin().sum() / len(output)


def backward(net, x):
    loss_of(net(x)).backward()


def gradients(net):
    return torch.cat([p.grad.flatten() for p in net.parameters() if p.grad is not None])


def weights(net):
    return torch.cat([p.detach().flatten() for p in net.parameters()])


def descend(net):
    with torch.no_grad():
        for parameter in net.parameters():
            if parameter.grad is not None:
                parameter -= 1e-3 * parameter.grad.tanh()


def train(net, preconditioner, batches, run=backward):
    """The preconditioned gradients of every step."""
    history = []
    for x in batches:
        net.zero_grad()
        run(net, x)
        preconditioner.step()
        history.append(gradients(net))
        descend(net)
    return torch.cat(history)


def close(actual, expected, tolerance=1e-8):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def assert_twins(method, net, batches, awkward, plain=backward, twin=None, **options):
    twin = copy.deepcopy(net) if twin is None else twin
    found = train(net, method(net, **options), batches, awkward)
    expected = train(twin, method(twin), batches, plain)
    if expected.dtype == torch.float64:
        close(found, expected)
        return
    # The small damping magnifies rounding. In AutoKFAC's first steps, rounding also turns the
    # basis of the directions that no gradient has shown yet.
    assert (found - expected).norm() <= (2e-2 if method is AutoStep else 2e-3) * expected.norm()


def assert_same_state(first, second):
    if isinstance(first, dict):
        assert first.keys() == second.keys()
        first, second = list(first.values()), [second[key] for key in first]
    if isinstance(first, list | tuple):
        for pair in zip(first, second, strict=True):
            assert_same_state(*pair)
    elif torch.is_tensor(first):
        assert first.dtype == second.dtype
        assert torch.equal(first, second)
    else:
        assert first == second


def hooks_on(net):
    return sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in net.modules()) + sum(
        len(p._backward_hooks or ()) + len(p._post_accumulate_grad_hooks or ())
        for p in net.parameters()
    )


def through_a_file(state, map_location=None, weights_only=True):
    buffer = io.BytesIO()
    torch.save(state, buffer)
    buffer.seek(0)
    return torch.load(buffer, map_location=map_location, weights_only=weights_only)


def break_linalg(monkeypatch, how, when=lambda matrix: True):
    eigh = torch.linalg.eigh

    def failing(matrix):
        if not when(matrix):
            return eigh(matrix)
        values, vectors = eigh(matrix)
        matrix.fill_(math.nan)  # as CUDA's may
        if how == "raises":
            raise torch.linalg.LinAlgError("did not converge")
        return values, vectors * math.nan

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda m, upper: (m, torch.ones(len(m))))


def run(net, optimizer, batches, loop=backward):
    """The weights after an optimiser has taken a step on each batch."""
    for x in batches:
        optimizer.zero_grad()
        loop(net, x)
        optimizer.step()
    return weights(net)


def size_of(change):
    return change.square().mean().sqrt().item()


class Wired(nn.Module):
    """Some named modules, and a function of them and the input."""

    def __init__(self, run, **modules):
        super().__init__()
        self.run = run
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *args, **kwargs):
        return self.run(self, *args, **kwargs)


def exact_trace(net, names, x, loss):
    """The Fisher matrix's, by one backward pass for each example's `loss(output, index)`."""
    parameters = [net.get_parameter(name) for name in names]
    each = (torch.autograd.grad(loss(net(x[[n]]), [n]).sum(), parameters) for n in range(len(x)))
    return sum(gradient.square().sum() for gradients in each for gradient in gradients) / len(x)


def trace_of(preconditioner):
    preconditioner.step()
    return preconditioner.curvature().trace()
