"""The number of examples, however a net folds them and in whatever order it makes its calls."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support import (
    EPS,
    Wired,
    assert_twins,
    backward,
    close,
    convnet,
    data,
    every_class,
    every_method,
    exact_trace,
    in_each_precision,
    loss_of,
    mlp,
    trace_of,
    train,
)
from torch import nn
from zoo import FOLDINGS

from ekfac import EKFAC, KFAC, fit


def each_loss(output, target):
    return (3 * output + target).sin().flatten(1).sum(1)


def mean_loss(output, target):
    return each_loss(output, target).mean()


@settings(max_examples=60)
@given(st.sampled_from(list(FOLDINGS)), st.integers(1, 40), st.integers(1, 40))
def test_fit_regroups_drawn_foldings(name, first, second):
    torch.manual_seed(first)
    net, shape = FOLDINGS[name]()
    x, y = torch.randn(first + second, *shape), torch.randn(first + second, 2)
    loader = list(zip(x.split([first, second]), y.split([first, second]), strict=True))
    fitted = fit(net, loader, mean_loss, progress=False)
    close(fitted.trace(), exact_trace(net, fitted.shapes, x, lambda out, n: each_loss(out, y[n])))


@pytest.mark.parametrize("whole", [True, False])
@pytest.mark.parametrize("name", ["frames", "windows", "flattened", "state"])
def test_the_head_has_its_exact_trace_in_training(name, whole):
    net, shape = FOLDINGS[name]()
    x, preconditioner = torch.randn(6, *shape), EKFAC(net)
    loss_of(net(x) if whole else net.forward(x)).backward()
    preconditioner.step()
    names = ["head.weight", "head.bias"]
    expected = exact_trace(net, names, x, lambda out, _: loss_of(out))
    close(preconditioner.state_storage[net.head].m2.sum(), expected)


@settings(max_examples=30)
@given(st.permutations([0, 1, 3, 10, 24]), st.booleans(), st.sampled_from([KFAC, EKFAC]))
@in_each_precision
def test_the_order_of_the_calls_changes_nothing(order, whole, kind):
    torch.manual_seed(0)
    net = mlp()

    def run(sizes, net, x):
        call = net if whole else net.forward
        sum((3 * call(x[:size]) + 1).sin().sum() / max(size, 1) for size in sizes).backward()

    in_order = partial(run, [24, 10, 3, 1])
    assert_twins(partial(kind, eps=EPS), net, data(24, 5), partial(run, order), in_order)


def test_a_graphs_nodes_are_not_its_examples():
    def pooled(net, nodes, graphs):
        return net.head(torch.zeros(4, 3).index_add(0, graphs, net.node(nodes).tanh()))

    net = Wired(pooled, node=nn.Linear(5, 3), head=nn.Linear(3, 2))
    nodes, graphs, y = torch.randn(23, 5), torch.randint(4, (23,)), torch.randn(4, 2)
    losses = each_loss(net(nodes, graphs), y)
    slopes = [torch.autograd.grad(loss, net.parameters(), retain_graph=True) for loss in losses]
    expected = sum(g.square().sum() for each in slopes for g in each) / 4
    close(fit(net, [(nodes, graphs, y)], mean_loss, progress=False).trace(), expected)


@every_method
def test_layers_that_see_only_flattened_tokens(method):
    def flattened(net, x):
        return net.body(x.flatten(0, 1)).unflatten(0, (len(x), -1))

    net, (x,) = Wired(flattened, body=nn.Linear(5, 3)), data(8, 3, 5, steps=1)
    preconditioner = method(net)
    train(net, preconditioner, [x])
    assert preconditioner.state_storage[net.body].num_locations == 3


@every_method
@pytest.mark.parametrize("examples", [8, lambda: 8, lambda x: len(x) // 3])
@in_each_precision
def test_examples_can_be_given(method, examples):
    def packed(net, x):
        loss_of(net(x.flatten(0, 1)).view(8, -1)).backward()

    method = partial(method, ra=True, alpha=None) if getattr(method, "func", 0) is EKFAC else method
    assert_twins(method, mlp(), data(8, 3, 5), packed, examples=examples)


def test_bad_examples_and_a_guess():
    with pytest.raises(ValueError, match="examples"):
        KFAC(mlp(), examples=0)
    net = mlp()
    with KFAC(net, examples=len), pytest.raises(RuntimeError, match="not called as a whole"):
        loss_of(net.forward(torch.randn(4, 5))).backward()
    net.zero_grad()
    preconditioner = KFAC(net)
    loss_of(net[2:](net[0](torch.randn(7, 5))[:5])).backward()
    with pytest.raises(ValueError, match="examples="):
        preconditioner.step()


def encoder_layer():
    return nn.TransformerEncoderLayer(5, 1, 4, 0.0, "gelu", batch_first=True)


@every_class
@pytest.mark.parametrize(
    ("make", "shape", "mapped"),
    [
        (mlp, (5,), torch.vmap),
        (mlp, (3, 5), torch.vmap),
        (mlp, (3, 5), lambda net: torch.vmap(torch.vmap(net))),
        (mlp, (3, 5), lambda net: lambda x: torch.vmap(net, 1)(x.transpose(0, 1))),
        (convnet, (2, 4, 4), lambda net: torch.vmap(lambda x: net(x[None])[0])),
        (lambda: convnet()[:3], (2, 4, 4), torch.vmap),
    ],
)
@in_each_precision
def test_a_mapped_net_equals_its_plain_twin(method, make, shape, mapped):
    assert_twins(method, make(), data(16, *shape), lambda n, x: loss_of(mapped(n)(x)).backward())


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("options", [{}, {"likelihood": "gaussian"}])
def test_mapped_attention_and_mapped_draws(options):
    traces, net = [], encoder_layer()
    for wrap in (torch.vmap, lambda net: net):
        torch.manual_seed(0)
        twin = copy.deepcopy(net)
        preconditioner = EKFAC(twin, **options)
        backward(wrap(twin), *data(16, 3, 5, steps=1))
        traces.append(trace_of(preconditioner))
    close(*traces)


@pytest.mark.parametrize("shape", [(4,), (1, 4)])
@pytest.mark.parametrize("how", ["fit", "step"])
def test_a_position_table_has_each_examples_gradient(shape, how):
    def positioned(net, x):
        return net.head((x + net.table(torch.tensor([0, 1, 1, 2]).view(shape))).tanh())

    net = Wired(positioned, table=nn.Embedding(3, 5), head=nn.Linear(5, 2))
    x = torch.randn(9, 4, 5)
    expected = exact_trace(net, ["table.weight"], x, lambda out, _: loss_of(out))
    if how == "fit":
        fitted = fit(net, [(x,)], lambda out, _: loss_of(out), only="table", progress=False)
        return close(fitted.trace(), expected)
    preconditioner = EKFAC(net, only="table")
    for _ in range(2):
        net.zero_grad()
        backward(net, x)
        close(trace_of(preconditioner), expected)


@every_method
@pytest.mark.parametrize("layout", ["sparse", "sparse_csr", "jagged"])
def test_sparse_and_jagged_input(method, layout):
    def awkward(net, x):
        if layout != "jagged":
            return backward(net, getattr(x, f"to_{layout}")())
        nested = torch.nested.as_nested_tensor(list(x.split([3, 9, 4])), layout=torch.jagged)
        loss_of(net(nested).values()).mul(16 / 3).backward()

    def plain(net, x):
        (loss_of(net(x)) * (16 / 3 if layout == "jagged" else 1)).backward()

    net, batches = mlp(), data(16, 5)
    twin = copy.deepcopy(net)
    given = {"examples": 3} if layout == "jagged" else {}
    close(
        train(net, method(net), batches, awkward),
        train(twin, method(twin, **given), batches, plain),
    )


@every_method
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_layer_without_inputs_is_left_alone(method):
    net = Wired(lambda net, x: net.body(x + net.empty(x[:, :0])), empty=nn.Linear(0, 5), body=mlp())
    stepper = method(net)
    assert train(net, stepper, data(16, 5)).isfinite().all()
    assert "no inputs" in stepper.summary().skipped["empty.weight"]


def padded(x, lengths):
    live = torch.arange(x.shape[1]) < lengths[:, None]
    return x.where(live[..., None], 7.0), live


@settings(max_examples=25)
@given(st.lists(st.integers(0, 4), min_size=6, max_size=9), st.sampled_from(["kfac", "ekfac"]))
def test_drawn_padding_changes_no_fit(lengths, method):
    torch.manual_seed(0)
    net, lengths = mlp(), torch.tensor([*lengths, 4, 4])
    x, live = padded(torch.randn(len(lengths), 6, 5), lengths)
    y = torch.randint(3, live.shape).where(live, -100)
    alone = [(x[[n], : max(size, 1)], y[[n], : max(size, 1)]) for n, size in enumerate(lengths)]

    def summed(output, y):
        return F.cross_entropy(output.mT, y, reduction="sum") / len(y)

    for likelihood in (None, "categorical"):
        results = []
        for loader in ([(x, y)], [(x[:, :4], y[:, :4])], alone):
            torch.manual_seed(1)
            fitted = fit(net, loader, summed, method=method, likelihood=likelihood, progress=False)
            results.append(fitted.solve(dict(net.named_parameters()), 0.01))
        close(results[0], results[1])
        if lengths.all():  # a lone row without a gradient is an example, and no padding
            close(results[0], results[2])


@every_method
@pytest.mark.parametrize("how", ["plain", "summed", "flattened"])
@in_each_precision
def test_padding_changes_no_step(method, how, monkeypatch):
    if how == "summed":
        monkeypatch.setattr("ekfac.capture.accumulator.MIN_ELEMENTS", 0)

    def run(extra, net, x):
        for part in x.split(8):
            part = F.pad(part, (0, 0, 0, extra), value=7)
            output = net(part.flatten(0, 1) if how == "flattened" else part)
            (loss_of(output.view(8, -1, 3)[:, :3]) / 3).backward()

    method = partial(method, ignore_padding=True, examples=8)
    assert_twins(method, mlp(), data(24, 3, 5), partial(run, 9), partial(run, 0))


@pytest.mark.parametrize("told", [True, False])
def test_drawn_targets_skip_the_padding(told):
    net = Wired(lambda net, x, attention_mask=None: net.head(x), head=nn.Linear(5, 3))
    x, live = padded(torch.randn(20_000, 6, 5), torch.ones(20_000))
    preconditioner = EKFAC(net, likelihood="categorical", ignore_padding=not told)
    output = net(x, attention_mask=live) if told else net(x)
    F.cross_entropy(output[:, 0], torch.randint(3, (len(x),))).backward()
    p = output[:, 0].softmax(-1).detach()
    expected = ((1 - p.square().sum(1)) * (1 + x[:, 0].square().sum(1))).mean()
    close(trace_of(preconditioner), expected, 0.02)
