"""An index's scores, beside the exact ones."""

import math
import pickle
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from scoring import (
    batched,
    build,
    fit,
    influence,
    self_influence,
    sequence_problem,
    slopes,
    transformer,
)
from support import close, hooks_on
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from zoo import FOLDINGS, MAPS, NORMS, inputs_for

from ekfac import Index
from ekfac.curvature.index import codes, files, plan, search
from ekfac.curvature.index.codes import Projector, Side
from ekfac.curvature.influence.queries import Inverse
from ekfac.curvature.passes.by_example import whole_pieces
from ekfac.curvature.passes.sweep import loss_sweep, paired
from ekfac.messages import NumericalWarning

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def each_loss(output, target):
    return (3 * output + target).sin().flatten(1).sum(1)


def error(found, exact):
    return float((found - exact).norm() / exact.norm())


def assert_projected_exactly(net, x, folder, **options):
    """With every direction kept, only the rounding to bits is left to differ from the truth."""
    y = torch.randn(net.eval()(x).shape)
    curvature = fit(net, data := [(x, y)], each_loss, **options)
    gradients = slopes(net, curvature, each_loss(net(x), y))
    exact, found = curvature.solve(gradients, 0.1) @ gradients.T, 0
    with paired(net, curvature, {}) as (watch, parts):
        (forward,) = loss_sweep(watch, curvature, each_loss, None).forwards(data, "")
        inverse, rows = Inverse(parts, 0.1), forward.own_rows()
        for block, examples in inverse.rotated(rows).items():
            whole = torch.zeros(len(x), *parts[block].shape.matrix)
            examples.write_gradients(slice(0, len(x)), whole)
            lengths = whole.flatten(1, -3).shape[1:]
            for fold in 1, 2:
                orders = [torch.randperm(n).tolist() for n in lengths]
                sides = [
                    Side(directions=o, coordinates=math.ceil(len(o) / fold), unseen=[], spare=0)
                    for o in orders
                ]
                projection = Projector(sides, inverse, block)
                chunks = projection.of_rows(rows[block]).chunks(whole_pieces(rows[block]))
                kept = torch.cat([projection.of_groups(each) for _, each in chunks]).flatten(1)
                if fold == 1:
                    found += (
                        projection.of_queries(whole * inverse.values[block]).flatten(1) @ kept.T
                    )
                else:
                    folded = projection._folded(
                        projection._kept(whole.flatten(1, -3)), projection._weights
                    )
                    close(kept, folded.flatten(1))
    close(found, exact)
    index = build(folder, net, curvature, data, each_loss, eps=0.1)
    assert error(influence(net, curvature, data, index, each_loss), exact) < 0.75


@pytest.mark.parametrize("name", MAPS | {f"norm-{name}": entry for name, entry in NORMS.items()})
def test_every_layer(name, tmp_path):
    make, shape = MAPS.get(name) or NORMS[name.removeprefix("norm-")]
    layer = make()
    assert_projected_exactly(layer, inputs_for(layer, shape), tmp_path, include=layer)


@pytest.mark.parametrize("name", FOLDINGS)
def test_every_folding(name, tmp_path):
    net, shape = FOLDINGS[name]()
    assert_projected_exactly(net, torch.randn(14, *shape), tmp_path)


@pytest.mark.parametrize("width", [3, 8192])
def test_a_tied_head(width, tmp_path):
    net = nn.Sequential(nn.Embedding(6, 3), nn.Tanh(), nn.Linear(3, 6))
    net[2].weight = net[0].weight
    assert_projected_exactly(net, torch.randint(6, (14, 2)), tmp_path, max_factor_dim=width)


def test_sua(tmp_path):
    net = nn.Conv1d(2, 3, 2, bias=False)
    assert_projected_exactly(net, torch.randn(14, 2, 4), tmp_path, sua=True)


@pytest.mark.parametrize(("make", "most"), [(nn.Linear, 1.2), (nn.Embedding, 1.5)])
def test_signs_are_unbiased_and_little_noisier_than_one_bit_must_be(make, most, tmp_path):
    """Rounding a normal to its sign adds π/2 - 1 of its variance."""
    net, y = make(30, 30), torch.randn(200, 4, 30)
    data = [(inputs_for(net, (4, 30) if make is nn.Linear else (4,), 200), y)]
    curvature = fit(net, data, each_loss, include=net)
    index = build(tmp_path, net, curvature, data, each_loss)
    found, exact = (influence(net, curvature, data, each, each_loss) for each in (index, data))
    assert (found * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.03)
    noise = (found - exact).square().mean() * curvature.shape[0] / exact.diagonal().mean() ** 2
    assert noise < most * (math.pi / 2 - 1)


@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("is_large", [False, True])
def test_layers_with_one_row_are_all_but_exact(pool, is_large, tmp_path, monkeypatch):
    if is_large:
        monkeypatch.setattr(codes, "_MAX_PRODUCTS", 0)
    net = nn.Sequential(nn.Linear(30, 20), nn.Tanh(), nn.Linear(20, 12))
    data = batched(50, torch.randn(200, 30), torch.randint(12, (200,)))
    curvature = fit(net, data, likelihood="categorical")
    index = build(tmp_path, net, curvature, data)
    found, exact = (influence(net, curvature, data[:1], each, pool=pool) for each in (index, data))
    assert error(found, exact) < (0.1 if is_large and not pool else 0.02)


def test_more_bytes_give_better_scores_and_none_are_exceeded(tmp_path):
    net = nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40))
    data = [(torch.randn(60, 3, 40) * 0.9 ** torch.arange(40), torch.randn(60, 3, 40))]
    curvature = fit(net, data, each_loss)
    exact, errors = influence(net, curvature, data, data, each_loss, eps=100), []
    for size in 48, 120, 8192:
        index = build(
            tmp_path / str(size), net, curvature, data, each_loss, example_bytes=size, eps=100
        )
        assert (index.path / "records-0.bin").stat().st_size <= 60 * size
        errors.append(error(influence(net, curvature, data, index, each_loss), exact))
    assert errors == sorted(errors, reverse=True)
    assert errors[-1] < 0.25 < errors[0] / 1.5


def test_peaks_are_unbiased_and_less_noisy_than_signs_can_be(tmp_path, monkeypatch):
    """With the same coordinates in half the bytes, four bits for eight add 1.52 of the variance."""
    monkeypatch.setattr(plan, "_PEAKS_FROM", 1)
    net = nn.Linear(32, 32, bias=False)
    data = [(torch.randn(300, 8, 32), torch.randn(300, 8, 32))]
    curvature = fit(net, data, each_loss)
    index = build(tmp_path, net, curvature, data, each_loss, example_bytes=24 + 64)
    found, exact = (influence(net, curvature, data, each, each_loss) for each in (index, data))
    assert (found * exact).sum() / exact.square().sum() == pytest.approx(1, abs=0.04)
    noise = (found - exact).square().mean() * curvature.shape[0] / exact.diagonal().mean() ** 2
    assert noise < 1.8  # Adding pairs up and keeping their signs would give 2.14.


UNSEEN = {
    "one row": (lambda: nn.Linear(60, 16), (60,), ()),
    "positions": (lambda: nn.Linear(60, 16), (4, 60), (4,)),
    "tokens": (lambda: nn.Embedding(300, 16), (4,), (4,)),
}


@pytest.mark.parametrize("size", [400, 8192])
@pytest.mark.parametrize("name", UNSEEN)
def test_examples_with_features_that_the_fit_never_saw(name, size, tmp_path):
    make, inputs, targets = UNSEEN[name]
    net, y = nn.Sequential(make(), nn.Tanh(), nn.Linear(16, 3)), torch.randint(3, (205, *targets))
    if name == "tokens":
        x = torch.randint(30, (205, *inputs))
        x[195:, 0] = torch.arange(100, 300, 40).repeat(2)
    else:
        x = F.pad(torch.randn(205, *inputs)[..., :40], (0, 20))
        x[195:].view(10, -1, 60)[:, 0, -5:] = 6 * torch.eye(5).repeat(2, 1)
    y[200:], data, queries = y[195:200], batched(50, x[:200], y[:200]), [(x[200:], y[200:])]
    curvature = fit(net, data[:3], likelihood="categorical", include=net[0])
    index = build(tmp_path, net, curvature, data, example_bytes=size)
    best = influence(net, curvature, queries, data).argmax(1)
    assert best.tolist() == list(range(195, 200))
    assert (
        (influence(net, curvature, queries, index, top_k=3).indices == best[:, None]).any(1).all()
    )


@pytest.mark.parametrize("eps", [None, 0.05])
@pytest.mark.parametrize(
    ("positions", "size", "most"), [((), 8192, 0.02), ((4,), 8192, 0.15), ((4,), 100, 0.25)]
)
def test_self_influence_from_an_index(positions, size, most, eps, tmp_path):
    net = nn.Sequential(nn.Linear(30, 40), nn.Tanh(), nn.Linear(40, 12))
    x, y = torch.randn(300, *positions, 30), torch.randint(12, (300, *positions))
    data = batched(50, x * torch.rand(300, *[1] * (x.ndim - 1)), y)
    curvature = fit(net, data, likelihood="categorical")
    index = build(tmp_path, net, curvature, data, example_bytes=size)
    exact = self_influence(net, curvature, data, eps=eps)
    net.register_forward_pre_hook(lambda *_: pytest.fail("the net was run"))
    assert error(self_influence(net, curvature, index, eps=eps), exact) < most
    net[0].bias.data[0] += 1
    with pytest.raises(ValueError, match="other weights"):
        self_influence(net, curvature, index)


def test_a_large_layers_gradient_is_never_made(tmp_path):
    net = nn.Sequential(nn.Embedding(500, 200), nn.Linear(200, 300))
    data = [(torch.randint(500, (2, 310)), torch.randn(2, 310, 300))]
    curvature = fit(net, data, each_loss, include=nn.Embedding)
    with torch.profiler.profile(record_shapes=True) as profiler:
        build(tmp_path, net, curvature, data, each_loss, example_bytes=256)
    shapes = {tuple(shape) for event in profiler.events() for shape in event.input_shapes}
    assert (2, 310, 300) in shapes
    assert not [s for s in shapes if s[-3:] in [(2, 300, 200), (2, 300, 201), (2, 501, 200)]]


@pytest.fixture
def built(tmp_path):
    net, curvature, data = sequence_problem()
    return net, curvature, data, build(tmp_path / "index", net, curvature, DataLoader(data, 7))


def test_the_highest_layers_pools_and_windows_agree(built, monkeypatch):
    net, curvature, data, index = built
    queries = [data[:4], data[4:9]]
    table = influence(net, curvature, queries, index)
    assert table.shape == (9, len(index)) == (9, 40)
    monkeypatch.setattr(files, "_WINDOW", 500)
    monkeypatch.setattr(search, "_MAX_QUERIES", 2)
    layers = influence(net, curvature, queries, pickle.loads(pickle.dumps(index)), by="layer")
    close(layers.sum(2), table)
    assert error(layers, influence(net, curvature, queries, [data[:]], by="layer")) < 0.5
    close(influence(net, curvature, queries, index, pool="mean"), table.mean(0, keepdim=True))
    for top_k in 3, 50:
        found = influence(net, curvature, queries, Index(index.path), top_k=top_k, query_chunk=1)
        close(tuple(found), tuple(table.topk(min(top_k, 40))))
    assert not hooks_on(net)


def test_an_index_does_not_depend_on_the_batches_and_takes_another_eps(built, tmp_path):
    net, curvature, data, index = built
    other = build(tmp_path / "other", net, curvature, iter(batched([1, 30, 0, 9], *data.tensors)))
    close(*(influence(net, curvature, [data[:3]], each) for each in (index, other)))
    found, exact = (influence(net, curvature, [data[:9]], t, eps=50) for t in (index, [data[:]]))
    assert error(found, exact) < 0.5


@pytest.mark.parametrize("by", [None, "layer", "token"])
@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"pool": "mean", "eps": 0.3}])
def test_rescoring_is_exact(built, by, options):
    net, curvature, data, index = built
    queries = [data[:3], data[3:11]]
    exact = influence(net, curvature, queries, [data[:]], by=by, **options)
    values, indices = influence(
        net, curvature, iter(queries), index, by=by, top_k=12, rescore=data, **options
    )
    close(values, exact.take_along_dim(indices[..., None] if by else indices, 1))
    assert torch.equal(indices[:, :2], (exact.sum(2) if by else exact).topk(2).indices)


@pytest.mark.parametrize("by", [None, "layer"])
@pytest.mark.parametrize("source", ["loader", "index", "rescored"])
def test_the_lowest_scores(built, source, by):
    net, curvature, data, index = built
    ask = partial(influence, net, curvature, [data[:3]], by=by)
    train, rescore = [data[:]] if source == "loader" else index, source == "rescored"
    table = ask([data[:]] if rescore else train)
    close(ask(train, largest=False), ask(train))
    found = ask(train, top_k=30, largest=False, rescore=data if rescore else None)
    expected = (table.sum(2) if by else table).topk(3, largest=False)
    assert torch.equal(found.indices[:, :3], expected.indices)
    close((found.values.sum(2) if by else found.values)[:, :3], expected.values)


def test_rescoring_texts_that_differ_in_length(tmp_path):
    net = transformer("LlamaForCausalLM")
    texts = [{"input_ids": torch.randint(11, (3 + n // 2 % 3,))} for n in range(12)]

    def collate(examples):
        tokens = [example["input_ids"] for example in examples]
        padded = nn.utils.rnn.pad_sequence(tokens, batch_first=True, padding_value=-1)
        return {"input_ids": padded.clamp(min=0), "attention_mask": (padded >= 0).long()}

    loader, queries = DataLoader(texts, 5, collate_fn=collate), [collate(texts[:2])]
    curvature = fit(net, loader, likelihood="categorical")
    index, exact = (
        build(tmp_path, net, curvature, loader),
        influence(net, curvature, queries, loader),
    )
    for rescore in texts, loader:
        found = influence(net, curvature, queries, index, top_k=12, rescore=rescore)
        close(tuple(found), tuple(exact.topk(12)), 1e-5)


def test_what_an_index_cannot_give(built):
    net, curvature, data, index = built
    shifted = TensorDataset(*(tensor.roll(1, 0) for tensor in data.tensors))
    doubled = {"loss_fn": lambda z, y: 3 * F.cross_entropy(z.mT, y, reduction="none").sum(1)}
    for options, kind, message in [
        ({"by": "token"}, ValueError, "cannot give by='token'.*rescore=.*loader"),
        ({"normalize": True}, ValueError, "cannot give normalize=True.*rescore=.*loader"),
        ({"rescore": data}, ValueError, "needs top_k"),
        ({"rescore": shifted, "top_k": 2}, ValueError, "do not have the gradients"),
        ({"rescore": data, "top_k": 2, **doubled}, ValueError, "same loss_fn"),
        ({"rescore": [data[:]], "top_k": 2}, ValueError, "not its batches"),
        ({"rescore": iter(data), "top_k": 2}, TypeError, "training data set"),
        ({"train": [data[:]], "rescore": data, "top_k": 2}, ValueError, "is for an Index"),
        ({"train": str(index.path)}, TypeError, r"pass ekfac.Index\(path\)"),
    ]:
        with pytest.raises(kind, match=message):
            influence(net, curvature, [data[:2]], **{"train": index} | options)


def test_an_example_that_is_not_finite_ranks_last(tmp_path):
    net, curvature, data = sequence_problem()
    data.tensors[0][5] = math.nan
    index = build(tmp_path, net, curvature, DataLoader(data, 7))
    with pytest.warns(NumericalWarning, match="examples of the index"):
        values, indices = influence(net, curvature, [data[:2]], index, top_k=40)
    assert indices[:, -1].tolist() == [5, 5]
    assert values.isnan().sum() == 2


def test_a_sampler_keeps_the_data_sets_order(built, tmp_path):
    net, curvature, data, index = built
    loader = DataLoader(data, 7, sampler=DistributedSampler(data, 1, 0))
    other = build(tmp_path / "other", net, curvature, loader)
    close(*(influence(net, curvature, [data[:3]], each) for each in (index, other)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_other_precisions_and_modes(dtype, tmp_path):
    net, _, data = sequence_problem()
    net, data = net.to(dtype), TensorDataset(data.tensors[0].to(dtype), data.tensors[1])
    curvature = fit(net, [data[:]], likelihood="categorical")
    with torch.inference_mode():
        index = build(tmp_path, net, curvature, DataLoader(data, 7))
        found = influence(net, curvature, [data[:5]], index, top_k=4, rescore=data)
    assert (
        found.indices[:, 0].tolist()
        == influence(net, curvature, [data[:5]], [data[:]]).argmax(1).tolist()
    )
