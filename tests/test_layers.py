"""Every geometry in every mode, against the dense oracle."""

import copy

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from oracle import follow, kron
from support import (
    EPS,
    assert_twins,
    backward,
    close,
    convnet,
    data,
    every_class,
    gradients,
    in_each_precision,
)
from torch import nn
from zoo import MAPS, NORMS, inputs_for

import ekfac
from ekfac.layers.registry import BUILT_IN
from ekfac.linalg import products

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

MODES = {
    "kfac": ("KFAC", {}),
    "kfac-pi-running": ("KFAC", {"pi": True, "alpha": 0.3, "update_freq": 2}),
    "kfac-sua-normalised": ("KFAC", {"sua": True, "pi": True, "constraint_norm": True}),
    "kfac-diagonal": ("KFAC", {"max_factor_dim": 3}),
    "ekfac": ("EKFAC", {"update_freq": 2}),
    "ekfac-stats-freq": ("EKFAC", {"update_freq": 3, "stats_freq": 2}),
    "ekfac-ra": ("EKFAC", {"ra": True, "alpha": 0.6, "update_freq": 2}),
    "ekfac-sua": ("EKFAC", {"sua": True, "update_freq": 2}),
    "ekfac-sua-ra": ("EKFAC", {"sua": True, "ra": True, "update_freq": 2}),
    "ekfac-diagonal": ("EKFAC", {"max_factor_dim": 2}),
}


def test_the_zoo_has_every_registered_layer():
    types = {type(make()) for make, _ in (MAPS | NORMS).values()} | {nn.MultiheadAttention}
    names = {f"{kind.__module__}.{kind.__qualname__}" for kind in types}
    assert set(BUILT_IN) <= types | names


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MAPS)
def test_conforms_to_the_oracle(name, mode):
    (make, shape), (kind, options) = MAPS[name], MODES[mode]
    layer = make()
    follow(layer, lambda: inputs_for(layer, shape), kind, {"eps": EPS, **options})


@pytest.mark.parametrize("name", MAPS)
def test_chunks_do_not_change_the_result(name, monkeypatch):
    monkeypatch.setattr(products, "_CPU_CHUNK", 40)
    make, shape = MAPS[name]
    layer = make()
    follow(layer, lambda: inputs_for(layer, shape), "EKFAC", {"eps": EPS}, steps=1)


@settings(max_examples=60)
@given(st.data(), st.integers(1, 3), st.booleans(), st.sampled_from(list(MODES)))
def test_drawn_convolutions(drawn, axes, transposed, mode):
    def per_axis(low, high):
        return drawn.draw(st.tuples(*[st.integers(low, high)] * axes))

    groups, largest = drawn.draw(st.integers(1, 2)), 4 - axes
    options = {
        "kernel_size": per_axis(1, largest + 1),
        "stride": per_axis(1, 3 if axes < 3 else 2),
        "dilation": per_axis(1, 2),
        "padding": per_axis(0, largest),
        "bias": drawn.draw(st.booleans()),
    }
    if transposed:
        options["output_padding"] = [drawn.draw(st.integers(0, s - 1)) for s in options["stride"]]
    else:
        options["padding_mode"] = drawn.draw(st.sampled_from(["zeros", "reflect", "circular"]))
    kind = getattr(nn, f"Conv{'Transpose' * transposed}{axes}d")
    layer = kind(groups, 2 * groups, groups=groups, **options)
    shape = (groups, *per_axis(2, 2 * largest + 1))
    try:
        size = layer(inputs_for(layer, shape))[0].numel()
    except RuntimeError:
        size = 0
    assume(0 < size < 300)
    kind, options = MODES[mode]
    follow(layer, lambda: inputs_for(layer, shape, 20), kind, {"eps": 0.01, **options}, steps=2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("kind", [ekfac.KFAC, ekfac.EKFAC])
@pytest.mark.parametrize("name", NORMS)
def test_norm_layers_have_a_diagonal_block(name, kind, training):
    make, shape = NORMS[name]
    layer = make().train(training)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    plain, x = copy.deepcopy(layer), inputs_for(layer, shape)
    g = torch.randn(x.shape)
    losses = (plain(x) * g).flatten(1).sum(1)
    grads = [
        torch.autograd.grad(loss, list(plain.parameters()), retain_graph=True) for loss in losses
    ]
    examples = torch.stack([torch.cat([t.flatten() for t in grad]) for grad in grads])

    preconditioner = kind(layer, EPS, include=type(layer))
    ((layer(x) * g).sum() / len(x)).backward()
    preconditioner.step()
    close(gradients(layer), examples.mean(0) / (examples.square().mean(0) + EPS))
    close(layer.state_dict(), plain.state_dict(), 0)


@every_class
@in_each_precision
def test_channels_last(method):
    net = convnet()
    twin = copy.deepcopy(net)
    net.to(memory_format=torch.channels_last)

    def run(net, x):
        backward(net, x.contiguous(memory_format=torch.channels_last))

    assert_twins(method, net, data(16, 2, 4, 4), run, twin=twin)
    assert net[0].weight.grad.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("name", ["linear", "conv1d", "conv2d", "transposed2d"])
@in_each_precision
def test_unbatched_input_is_one_example(name):
    make, shape = MAPS[name]

    def method(net):
        return ekfac.KFAC(net, EPS)

    def run(net, x):
        net(x).sin().sum().backward()

    assert_twins(method, make(), data(*shape), run, lambda net, x: run(net, x[None]))


@pytest.mark.parametrize("name", ["linear", "linear-sequence", "conv2d", "conv2d-strided"])
def test_ekfac_is_never_further_from_the_fisher_than_kfac(name):
    make, shape = MAPS[name]
    for _ in range(5):
        layer = make()
        x = inputs_for(layer, shape, 30)
        examples = []
        for example in x:
            layer.zero_grad()
            backward(layer, example[None])
            bias = [] if layer.bias is None else [layer.bias.grad[:, None]]
            examples.append(torch.cat([layer.weight.grad.flatten(1), *bias], 1).flatten())
        fisher = torch.stack(examples).T @ torch.stack(examples) / len(x)

        preconditioners = ekfac.KFAC(layer), ekfac.EKFAC(layer)
        layer.zero_grad()
        backward(layer, x)
        for preconditioner in preconditioners:
            preconditioner.step(update_params=False)
        kronecker, corrected = (p.state_storage[layer] for p in preconditioners)
        basis = kron(corrected.kfe_gy, corrected.kfe_x)
        kfac_error = fisher - kronecker.num_locations * kron(kronecker.ggt, kronecker.xxt)
        ekfac_error = fisher - basis * corrected.m2.flatten() @ basis.T
        assert ekfac_error.norm() <= kfac_error.norm() < fisher.norm()


def test_a_very_wide_layer_takes_a_diagonal_side(float32):
    net = nn.Linear(4, 50_000)
    preconditioner = ekfac.EKFAC(net)
    assert preconditioner.summary().layers["Linear"].output_factor == (1, 50_000)
    F.cross_entropy(net(torch.randn(8, 4)), torch.arange(8)).backward()
    preconditioner.step()
    assert preconditioner.state_storage[net].kfe_gy is None
    assert gradients(net).isfinite().all()


@pytest.mark.parametrize("left_order", ["rows", "columns"])
@pytest.mark.parametrize("right_order", ["rows", "columns"])
@pytest.mark.parametrize("sizes", [(40, 30, 20), (9, 40, 7), (1, 30, 20), (40, 1, 20), (40, 30, 1)])
def test_products_by_convolution(monkeypatch, float32, left_order, right_order, sizes):
    monkeypatch.setattr(products, "_CONVOLUTION_IS_FASTER", True)
    monkeypatch.setattr(products, "_MIN_WORK", 0)
    monkeypatch.setattr(products, "_MIN_IMAGE", 0)
    left, right = torch.randn(1, *sizes[:2]), torch.randn(1, *sizes[1:])
    left = left if left_order == "rows" else left.mT.contiguous().mT
    right = right if right_order == "rows" else right.mT.contiguous().mT
    close(products.matmul(left, right).double(), left.double() @ right.double(), 1e-5)
