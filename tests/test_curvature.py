"""Curvature and fit, against dense matrices."""

import collections
import copy
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import Oracle, as_matrices, eigen, example_gradients, kron, moment, rows_of
from support import (
    assert_same_state,
    backward,
    close,
    convnet,
    hooks_on,
    mlp,
    seeded,
    through_a_file,
)
from torch import nn
from zoo import MAPS, NORMS, inputs_for

from ekfac import EKFAC, KFAC, Curvature, fit

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def linear_loss(output, g):
    return (output * g).sum() / len(output)


def in_batches(x, y, sizes):
    return list(zip(x.split(sizes), y.split(sizes), strict=True))


def flat(layer, vector):
    return as_matrices(layer, vector["weight"], vector.get("bias")).flatten()


def dense_fisher(layer, x, g, method):
    blocks = []
    for rows in rows_of(layer, x, g):
        A, G = moment(rows.a), moment(rows.g)
        basis = kron(eigen(G)[1], eigen(A)[1])
        table = (rows.examples.flatten(1) @ basis).square().mean(0)
        blocks.append(rows.g.shape[1] * kron(G, A) if method == "kfac" else basis * table @ basis.T)
    return torch.block_diag(*blocks)


def assert_is(curvature, fisher, flatten):
    v = {name: torch.randn(shape) for name, shape in curvature.shapes.items()}
    damped = fisher + 0.01 * torch.eye(len(fisher))
    close(flatten(curvature.matvec(v)), fisher @ flatten(v))
    close(flatten(curvature.solve(v, 0.01)), torch.linalg.solve(damped, flatten(v)))
    close(curvature.logdet(0.01), damped.logdet())
    close(curvature.trace(), fisher.trace())
    # A sample is the inverse square root applied to the generator's white noise.
    generator = seeded(3)
    sample = flatten(curvature.sample(0.01, generator))
    generator.manual_seed(3)
    white = {n: torch.randn(shape, generator=generator) for n, shape in curvature.shapes.items()}
    values, vectors = torch.linalg.eigh(damped)
    close(sample, vectors * values.rsqrt() @ vectors.T @ flatten(white))
    logarithm = vectors * values.log() @ vectors.T
    close(flatten(curvature.apply(lambda x: x.add_(0.01).log_(), v)), logarithm @ flatten(v))
    close(flatten(curvature.diagonal(lambda x: (x + 0.01).log())), logarithm.diagonal())
    close(flatten(curvature.diagonal()), fisher.diagonal())
    assert {name: t.shape for name, t in curvature.diagonal().items()} == curvature.shapes


@pytest.mark.parametrize("method", ["kfac", "ekfac"])
@pytest.mark.parametrize("name", MAPS)
def test_every_operation_on_every_layer(name, method):
    make, shape = MAPS[name]
    layer = make()
    x = inputs_for(layer, shape)
    g = torch.randn(layer(x).shape)
    fisher = dense_fisher(layer, x, g, method)
    loader = in_batches(x, g, [3, 1, 10])
    fitted = fit(layer, loader, linear_loss, method=method, progress=False, include=layer)
    assert_is(
        Curvature.from_state_dict(through_a_file(fitted.state_dict())),
        fisher,
        lambda v: flat(layer, v),
    )

    preconditioner = (KFAC if method == "kfac" else EKFAC)(layer, include=layer)
    linear_loss(layer(x), g).backward()
    preconditioner.step()
    snapshot = preconditioner.curvature()
    backward(layer, x)
    preconditioner.step()
    assert_is(snapshot, fisher, lambda v: flat(layer, v))


@pytest.mark.parametrize("widest", [2, 8192])
@pytest.mark.parametrize("name", MAPS)
def test_factors_are_oriented_as_the_weight(name, widest):
    make, shape = MAPS[name]
    layer = make()
    x = inputs_for(layer, shape)
    data = [(x, g := torch.randn(layer(x).shape))]
    options = {"progress": False, "include": layer, "max_factor_dim": widest}
    curvature, groups = fit(layer, data, linear_loss, **options), getattr(layer, "groups", 1)
    is_inputs_first = "Transpose" in type(layer).__name__ or name[:5] in ("huggi", "embed")

    def as_documented(vector):
        weight = vector["weight"].unflatten(0, (groups, -1))
        weight = weight.movedim(2, -1).flatten(1, -2) if is_inputs_first else weight.flatten(2)
        if "bias" in vector:
            axis = 1 if is_inputs_first else 2
            weight = torch.cat([weight, vector["bias"].view(groups, -1).unsqueeze(axis)], axis)
        return weight.squeeze(0)

    v = {name: torch.randn(sizes) for name, sizes in curvature.shapes.items()}
    left, right, values = curvature.factors(*curvature.layers)
    left, right = (
        torch.eye(size) if basis is None else basis
        for basis, size in zip((left, right), values.shape[-2:], strict=True)
    )
    found = left @ (values * (left.mT @ as_documented(v) @ right)) @ right.mT
    for tensor in left, right, values:
        tensor.zero_()  # They are copies.
    close(found, as_documented(curvature.matvec(v)))
    if widest > 2:
        close(flat(layer, curvature.matvec(v)), dense_fisher(layer, x, g, "ekfac") @ flat(layer, v))


def test_building_blocks_on_attention_and_bad_arguments():
    net = nn.TransformerEncoderLayer(4, 2, 3, batch_first=True)
    curvature = fit(net, [torch.randn(2, 9, 3, 4).unbind()], linear_loss, progress=False)
    dense = curvature.matvec(torch.eye(curvature.shape[0]))
    close(concatenated(curvature.diagonal()), dense.diagonal())
    v = torch.randn(2, len(dense))
    close(curvature.apply(torch.square, v), v @ dense @ dense)
    close(curvature.factors("linear1.weight"), curvature.factors("linear1"), 0)
    for name in "linear3", "self_attn.in_proj_weight":
        with pytest.raises(ValueError, match=r"layer must be one of.*'linear1'"):
            curvature.factors(name)
    with pytest.raises(ValueError, match="one number for each eigenvalue"):
        curvature.apply(torch.sum, v)
    with pytest.raises(TypeError, match="function must be callable"):
        curvature.apply(v, torch.sqrt)


def concatenated(vector):
    return torch.cat([tensor.flatten() for tensor in vector.values()])


@pytest.mark.parametrize("method", ["kfac", "ekfac"])
@pytest.mark.parametrize("name", NORMS)
def test_norm_layers(name, method):
    make, shape = NORMS[name]
    layer = make().eval()
    x, g = inputs_for(layer, shape), torch.randn(14, *shape)
    grads = example_gradients(layer, x, lambda n: (layer(x[n : n + 1]) * g[n]).sum())
    fisher = concatenated({name: t.square().mean(0) for name, t in grads.items()}).diag()
    fitted = fit(
        layer, in_batches(x, g, 5), linear_loss, method=method, progress=False, include=layer
    )
    assert_is(fitted, fisher, concatenated)


def test_attention_has_the_exact_trace_and_covers_its_parameters():
    net = nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True)
    x, g = torch.randn(2, 10, 3, 4)
    fitted = fit(net, in_batches(x, g, 4), linear_loss, progress=False)
    assert set(fitted.skipped) == {f"norm{i}.{name}" for i in "12" for name in ("weight", "bias")}
    grads = example_gradients(net, x, lambda n: (net(x[n : n + 1]) * g[n]).sum())
    close(fitted.trace(), sum(grads[name].square().sum() for name in fitted.shapes) / 10)
    v = {name: torch.randn(shape) for name, shape in fitted.shapes.items()}
    damped = {name: product + 0.1 * v[name] for name, product in fitted.matvec(v).items()}
    close(fitted.solve(damped, 0.1), v)


def test_sua_needs_a_convolution_without_a_bias():
    layer, x, g = nn.Conv2d(2, 3, 2, bias=False), torch.randn(9, 2, 4, 4), torch.randn(9, 3, 3, 3)
    fitted = fit(layer, in_batches(x, g, 4), linear_loss, sua=True, progress=False)
    v = {"weight": torch.randn(3, 2, 2, 2)}
    expected = Oracle("EKFAC", 0.1).step(*rows_of(layer, x, g, sua=True), v["weight"].flatten(1))
    close(fitted.solve(v, 0.1)["weight"].flatten(1), expected)
    net = convnet()
    with pytest.raises(ValueError, match="layer '0', a convolution with a bias"):
        fit(net, [], linear_loss, sua=True)
    assert not hooks_on(net)
    with pytest.raises(ValueError, match="layer '0', a convolution with a bias"):
        KFAC(net, sua=True).curvature()


@pytest.mark.parametrize("likelihood", [None, "categorical", "gaussian"])
def test_fit_does_not_depend_on_the_batching_and_leaves_the_net(likelihood):
    net = nn.Sequential(nn.Embedding(6, 4), nn.BatchNorm1d(3), nn.Dropout(), nn.Linear(4, 6))
    net[3].weight = net[0].weight
    net[1].eval()
    net[3].bias.grad = torch.ones(6)
    before, x, g = copy.deepcopy(net.state_dict()), torch.randint(6, (40, 3)), torch.randn(40, 3, 6)
    results = []
    for sizes in (40, [1, 22, 17]):
        torch.manual_seed(0)
        with torch.no_grad():
            fitted = fit(
                net, in_batches(x, g, sizes), linear_loss, likelihood=likelihood, progress=False
            )
        results.append(fitted.solve(dict(net.named_parameters()), 0.01))
    close(*results)
    assert_same_state(net.state_dict(), before)
    assert [module.training for module in net] == [True, False, True, True]
    assert net[0].weight.grad is None
    close(net[3].bias.grad, torch.ones(6), 0)
    assert not hooks_on(net)


def test_mappings_progress_and_a_bad_batch(capsys):
    class Keywords(nn.Sequential):
        def forward(self, features, labels):
            return super().forward(features)

    net, pairs = Keywords(*mlp()), in_batches(torch.randn(20, 5), torch.randint(3, (20,)), 10)
    loader = [
        {"features": x, "labels": y} for x, y in [*pairs, (pairs[0][0] * math.nan, pairs[0][1])]
    ]
    with pytest.warns(RuntimeWarning, match="not finite"):
        fitted = fit(net, loader, lambda output, batch: F.cross_entropy(output, batch["labels"]))
    assert "3/3" in capsys.readouterr().err
    close(
        fitted.logdet(0.1),
        fit(nn.Sequential(*net), pairs, F.cross_entropy, progress=False).logdet(0.1),
    )


def test_bad_loaders():
    net, pairs = mlp(), [(torch.randn(8, 5), torch.randn(8, 3))]

    class Once:
        def __iter__(self, remaining=iter(pairs)):  # noqa: B008
            return remaining

    for loader, message in [([], "empty"), (iter(pairs), "one-shot"), (Once(), "one-shot")]:
        with pytest.raises(ValueError, match=message):
            fit(net, loader, F.mse_loss, progress=False)
    with pytest.raises(TypeError, match="pairs or mappings"):
        fit(net, [pairs[0][0]], F.mse_loss, progress=False)
    with pytest.raises(ValueError, match="method"):
        fit(net, pairs, F.mse_loss, method="exact")
    with pytest.raises(ValueError, match=r"shape \(8, 3\)"):
        fit(net, pairs, torch.sub, progress=False)
    assert fit(net, iter(pairs), F.mse_loss, method="kfac", progress=False).trace() > 0
    assert not hooks_on(net)


def test_bad_vectors_and_states():
    net = mlp()
    with pytest.raises(RuntimeError, match="no layer has statistics"):
        KFAC(net).curvature()
    fitted = fit(net, [(torch.randn(8, 5), torch.randn(8, 3))], F.mse_loss, progress=False)
    v = dict(net.named_parameters()) | {"4.bias": torch.zeros(2)}
    del v["0.weight"]
    with pytest.raises(ValueError, match=r"'0.weight' is missing; '4.bias' has shape \(2,\)"):
        fitted.matvec(v)
    with pytest.raises(ValueError, match="eps"):
        fitted.logdet(0)
    for damage, message in [
        (lambda state: state.update(version=4), "version 4"),
        (lambda state: state["layers"].pop("2"), r"2\.weight"),
        (lambda state: state["layers"]["2"]["values"].fill_(math.inf), "layer '2'"),
    ]:
        state = fitted.state_dict()
        damage(state)
        with pytest.raises(ValueError, match=message):
            Curvature.from_state_dict(state)


def test_every_form_of_batch():
    class Field(nn.Sequential):
        def forward(self, x, t):
            return super().forward(torch.cat([x, t], 1))

    net, x, t, y = Field(*mlp()), torch.randn(9, 4), torch.randn(9, 1), torch.randn(9, 3)
    expected = fit(nn.Sequential(*net), [(torch.cat([x, t], 1), y)], linear_loss, progress=False)
    named = collections.namedtuple("Named", "t x y")
    for batch in [(x, t, y), [x, t, y], named(t, x, y), {"x": x, "t": t, "y": y}]:
        loss = (lambda out, b: linear_loss(out, b["y"])) if isinstance(batch, dict) else linear_loss
        close(fit(net, [batch], loss, progress=False).trace(), expected.trace())
    with pytest.raises(TypeError, match=r"forward\(x, t\).*\(\*inputs, target\)"):
        fit(net, [(x, y)], linear_loss, progress=False)
    with pytest.raises(ValueError, match="frozen"):
        fit(net.requires_grad_(False), [(x, t, y)], linear_loss, progress=False)


@pytest.fixture
def attended():
    """A curvature with packed parameters, and its dense matrix."""
    net, (x, g) = (
        nn.TransformerEncoderLayer(4, 2, 3, 0.0, batch_first=True),
        torch.randn(2, 9, 3, 4),
    )
    fitted = fit(net, [(x, g)], linear_loss, progress=False)
    units = torch.eye(fitted.shape[0])
    sizes = [math.prod(shape) for shape in fitted.shapes.values()]

    def named(unit):
        return {
            n: p.view(s) for (n, s), p in zip(fitted.shapes.items(), unit.split(sizes), strict=True)
        }

    return fitted, torch.stack([concatenated(fitted.matvec(named(unit))) for unit in units])


def test_flat_batched_and_moved(attended):
    fitted, dense = attended
    v, damped = torch.randn(2, 3, len(dense)), dense + 0.1 * torch.eye(len(dense))
    close(fitted.matvec(v), v @ dense)
    close(fitted.solve(v, 0.1), v @ damped.inverse())
    close(torch.vmap(lambda one: fitted.solve(one, 0.1))(v[0]), v[0] @ damped.inverse())
    close(fitted.quadratic(v), (v @ dense * v).sum(-1))
    close(fitted.eigenvalues(), torch.linalg.eigvalsh(dense))
    named = {name: torch.randn(5, *shape) for name, shape in fitted.shapes.items()}
    close(
        fitted.quadratic(named),
        fitted.quadratic(torch.cat([t.flatten(1) for t in named.values()], 1)),
    )
    narrow = fitted.to(torch.float32)
    assert (narrow.trace().dtype, fitted.trace().dtype) == (torch.float32, torch.float64)
    assert (narrow.examples, narrow.likelihood) == (9, None)
    with pytest.raises(ValueError, match=f"axis of {len(dense)}"):
        fitted.matvec(v[..., 1:])


def test_derivatives_in_the_vector_and_in_each_layers_eps(attended):
    fitted, dense = attended
    v = torch.randn(len(dense), requires_grad=True)
    close(torch.autograd.grad(fitted.quadratic(v) / 2, v)[0], dense @ v.detach())

    def results(v, eps):
        by_layer = dict(zip(fitted.layers, eps, strict=True))
        return fitted.solve(v, by_layer), fitted.logdet(by_layer), fitted.matvec(v)

    eps = torch.linspace(0.1, 1, len(fitted.layers), requires_grad=True)
    assert torch.autograd.gradcheck(results, (v, eps), fast_mode=True)
    with pytest.raises(ValueError, match=r"no value for .*linear2"):
        fitted.solve(v, dict.fromkeys(fitted.layers[:-1], 1))


def test_scipy(attended):
    from scipy.sparse.linalg import cg, eigsh

    fitted, dense = attended
    close(torch.tensor(eigsh(fitted.as_scipy(), 3)[0]), torch.linalg.eigvalsh(dense)[-3:])
    v = torch.randn(len(dense))
    close(torch.tensor(cg(fitted.as_scipy(0.1), v.numpy(), rtol=1e-12)[0]), fitted.solve(v, 0.1))


HESSIANS = {
    "categorical": lambda z: torch.block_diag(*(p.diag() - p.outer(p) for p in z.softmax(-1))),
    "bernoulli": lambda z: (z.sigmoid() * (1 - z.sigmoid())).flatten().diag(),
    "gaussian": lambda z: torch.eye(z.numel()),
}


@pytest.mark.parametrize("likelihood", HESSIANS)
def test_exact_and_many_samples_give_the_gauss_newton_trace(likelihood):
    net, x = mlp(), torch.randn(12, 2, 5)
    parameters = dict(net.named_parameters())
    slopes = torch.func.jacrev(lambda p: torch.func.functional_call(net, p, x).flatten(1))(
        parameters
    )
    jacobians = torch.cat([slope.flatten(2) for slope in slopes.values()], 2)
    expected = (
        sum(
            (j.T @ HESSIANS[likelihood](z) @ j).trace()
            for j, z in zip(jacobians, net(x), strict=True)
        )
        / 12
    )

    def trace(sizes, samples):
        loader = [(part,) for part in x.split(sizes)]
        options = {"samples": samples, "generator": seeded(1), "progress": False}
        return fit(net, loader, likelihood=likelihood, **options).trace()

    close(trace([5, 7], "exact"), expected)
    close(trace(12, 100), expected, 0.07)
    close(trace([5, 7], 3), trace(12, 3))
    with pytest.raises(ValueError, match="needs likelihood"):
        fit(net, [(x, x)], linear_loss, samples=2)


def test_each_form_of_loss_and_an_error_for_a_wrong_claim():
    net, loader = mlp(), in_batches(torch.randn(20, 5), torch.randint(3, (20,)), 10)

    def trace(reduction, **options):
        loss_fn = nn.CrossEntropyLoss(reduction=reduction)
        return fit(net, loader, loss_fn, progress=False, **options).trace()

    close(trace("none"), trace("mean"))
    close(trace("sum", loss_reduction="sum"), trace("mean"))
    close(trace("sum"), trace("mean"))
    with pytest.raises(ValueError, match="is a sum"):
        trace("sum", loss_reduction="mean")
    with pytest.raises(ValueError, match="is a mean"):
        trace("mean", loss_reduction="sum")
