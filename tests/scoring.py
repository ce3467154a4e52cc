"""Quiet calls of the curvature tools, and per-example autograd to check them by."""

from functools import partial

import torch
import transformers
from support import close
from torch import nn
from torch.utils.data import TensorDataset

import ekfac

fit, influence, self_influence, Laplace, build = (
    partial(tool, progress=False)
    for tool in (ekfac.fit, ekfac.influence, ekfac.self_influence, ekfac.Laplace, ekfac.Index.build)
)


def batched(sizes, *tensors):
    return list(zip(*(tensor.split(sizes) for tensor in tensors), strict=True))


def classes(count=24):
    """For `mlp`."""
    return torch.randn(count, 5), torch.randint(3, (count,))


def sequence_problem():
    """A net, its curvature and its data set."""
    net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 6))
    data = TensorDataset(torch.randn(40, 3, 8), torch.randint(6, (40, 3)))
    options = {"likelihood": "categorical", "samples": "exact", "process_group": False}
    return net, fit(net, [data[:]], **options), data


def slopes(net, curvature, values):
    """The flat gradient of each value."""
    parameters = [net.get_parameter(name) for name in curvature.shapes]
    found = (
        torch.autograd.grad(v, parameters, retain_graph=True, materialize_grads=True)
        for v in values
    )
    return torch.stack([torch.cat([part.flatten() for part in parts]) for parts in found])


def assert_scored_as(losses, net, curvature, data, loss_fn=None, tolerance=1e-8, **options):
    """`losses` are the examples' own."""
    gradients = slopes(net, curvature, losses)
    expected = (curvature.solve(gradients, 0.1) * gradients).sum(1)
    close(self_influence(net, curvature, data, loss_fn, eps=0.1, **options), expected, tolerance)


def transformer(kind, **options):
    """A tiny one of Hugging Face's classes, with 11 tokens."""
    kind = getattr(transformers, kind)
    sizes = {"vocab_size": 11, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "initializer_range": 0.3}
    return kind(kind.config_class(**sizes, **options)).double().eval()
