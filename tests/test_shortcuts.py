"""Quicker routes that only large layers take give the same numbers."""

import copy
from unittest import mock

import pytest
import torch
from support import close, gradients
from torch import nn

from ekfac import EKFAC, KFAC
from ekfac.layers import conv
from ekfac.linalg import products
from ekfac.linalg.kronecker import Spectrum


def last_gradients(method, net, eps, batches, edit=lambda layer: None):
    with method(net, eps, update_freq=10) as preconditioner:
        for x in batches:
            net.zero_grad()
            net(x).sin().sum(1).mean().backward()
            edit(net)
            preconditioner.step()
    return gradients(net)


@pytest.mark.parametrize("sizes", [(7, 384), (1, 500, 641)])
def test_a_gram_matrix_from_strips(sizes):
    rows = torch.randn(sizes)
    assert products.has_strips(rows)
    close(products.gram(rows), rows.mT @ rows)
    close(products.gram(rows.mT.contiguous().mT), rows.mT @ rows)


def test_a_product_with_padded_rows(monkeypatch):
    monkeypatch.setattr(products, "_CONVOLUTION_IS_FASTER", False)
    left, right = torch.randn(210, 300), torch.randn(300, 251)
    result = products.matmul(left.float(), right.float())
    assert result.stride() == (256, 1)
    close(result.double(), left @ right, 1e-4)


@pytest.mark.parametrize("method", [KFAC, EKFAC])
def test_padded_rows_change_no_step(method, monkeypatch):
    layer, batches = nn.Linear(12, 10), torch.randn(2, 30, 12)
    plain = last_gradients(method, copy.deepcopy(layer), 0.1, batches)
    monkeypatch.setattr(products, "_gains_from_alignment", lambda left, right: left.ndim == 2)
    close(last_gradients(method, layer, 0.1, batches), plain)


CONVOLUTIONS = {
    "plain": {"kernel_size": 3, "padding": 1},
    "strided": {"kernel_size": (3, 2), "stride": (2, 1), "bias": False},
    "dilated": {"kernel_size": 3, "dilation": 2, "padding": "same", "padding_mode": "reflect"},
    "grouped": {"kernel_size": 3, "groups": 2},
    "depthwise": {"kernel_size": 3, "groups": 16},
}


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("options", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_examples_as_groups_of_one_convolution(options, memory_format, monkeypatch):
    layer = nn.Conv2d(16, 32, **options).float()
    batches = [
        x.to(torch.float32, memory_format=memory_format) for x in torch.randn(2, 5, 16, 20, 18)
    ]
    with mock.patch.object(conv, "conv2d_weight", wraps=conv.conv2d_weight) as kernel:
        grouped = last_gradients(EKFAC, copy.deepcopy(layer), 0.1, batches)
    assert kernel.called
    monkeypatch.setattr(conv.Conv, "_grouping_is_quicker", lambda *_: False)
    close(grouped, last_gradients(EKFAC, layer, 0.1, batches), 1e-3)


EDITS = {
    "none": lambda layer: None,
    "slight weight decay": lambda layer: layer.weight.grad.add_(layer.weight.detach(), alpha=1e-11),
    "clipping": lambda layer: nn.utils.clip_grad_norm_(layer.parameters(), 0.01),
    "one masked weight": lambda layer: layer.weight.grad[3, 4].zero_(),
    "a zeroed bias": lambda layer: layer.bias.grad.zero_(),
}


@pytest.mark.parametrize("edit", EDITS)
def test_ekfac_rotates_the_rows_only_if_they_make_up_the_gradient(edit, monkeypatch):
    layer, batches = nn.Linear(250, 260), torch.randn(2, 100, 250)
    twin, verdicts, judge = copy.deepcopy(layer), [], Spectrum.rotates_to

    def watched(*arguments):
        verdicts.append(judge(*arguments))
        return verdicts[-1]

    monkeypatch.setattr(Spectrum, "rotates_to", watched)
    result = last_gradients(EKFAC, layer, 1e-3, batches, EDITS[edit])
    assert verdicts == [edit == "none"]
    monkeypatch.setattr(Spectrum, "rotates_to", lambda *_: False)
    close(result, last_gradients(EKFAC, twin, 1e-3, batches, EDITS[edit]))
