"""Influence scores and Laplace variances, against per-example autograd and `Curvature.solve`."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from scoring import batched, slopes
from support import Wired, close, hooks_on, mlp
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
from zoo import FOLDINGS, MAPS, NORMS, inputs_for

from ekfac import Laplace, fit, influence, self_influence

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")

QUIET = {"progress": False}


def each_loss(output, target):
    return (3 * output + target).sin().flatten(1).sum(1)


def mean_loss(output, target):
    return each_loss(output, target).mean()


def assert_all_match(net, x, **options):
    net.eval()
    y = torch.randn(net(x).shape)
    curvature = fit(net, batched(6, x, y), mean_loss, **options, **QUIET)
    gradients = slopes(net, curvature, (mean_loss(net(x[[n]]), y[[n]]) for n in range(len(x))))
    expected = curvature.solve(gradients, 0.01) @ gradients.T
    given = {"eps": 0.01} | QUIET
    close(
        self_influence(net, curvature, batched([3, 1, 10], x, y), mean_loss, **given),
        expected.diag(),
    )
    # Few training examples are rotated into the basis, and many have the queries rotated back.
    for queries, train in (14, 1), (2, 14):
        loaders = batched(4, x[:queries], y[:queries]), batched(5, x[:train], y[:train])
        found = influence(net, curvature, *loaders, each_loss, query_chunk=9, **given)
        close(found, expected[:queries, :train])

    options.pop("sua", None)
    laplace = Laplace(net, [(x, y)], "gaussian", noise=0.5, samples=1, **options, **QUIET)
    mean, variance = laplace.moments(x[:3])
    jacobian = slopes(net, laplace.curvature, net(x[:3]).flatten())
    close(mean, net(x[:3]))
    close(
        variance, (laplace.curvature.solve(jacobian, 1 / 14) * jacobian).sum(1).view_as(mean) / 14
    )
    assert not hooks_on(net)
    assert all(parameter.grad is None for parameter in net.parameters())


@pytest.mark.parametrize("name", MAPS | {f"norm-{name}": entry for name, entry in NORMS.items()})
def test_every_layer(name):
    make, shape = MAPS.get(name) or NORMS[name.removeprefix("norm-")]
    layer = make()
    assert_all_match(layer, inputs_for(layer, shape), include=layer)


@pytest.mark.parametrize("name", FOLDINGS)
def test_every_folding(name):
    net, shape = FOLDINGS[name]()
    assert_all_match(net, torch.randn(14, *shape))


@pytest.mark.parametrize("options", [{}, {"max_factor_dim": 3}, {"only": "self_attn"}])
def test_attention_and_diagonal_sides(options):
    net = nn.TransformerEncoderLayer(4, 2, 5, 0.0, "gelu", batch_first=True)
    assert_all_match(net, torch.randn(14, 3, 4), **options)


def test_sua_and_a_layer_that_is_called_twice():
    net = Wired(lambda net, x: net.conv(net.conv(x).tanh()), conv=nn.Conv1d(2, 2, 2, bias=False))
    assert_all_match(net, torch.randn(14, 2, 4), sua=True)


@pytest.mark.parametrize("width", [3, 8192])
@pytest.mark.parametrize("positions", [1, 2])
def test_a_head_that_is_tied_to_its_embedding(width, positions):
    net = nn.Sequential(nn.Embedding(6, 3, padding_idx=1), nn.Tanh(), nn.Linear(3, 6))
    net[2].weight = net[0].weight
    net[0].padding_idx = None
    assert_all_match(net, torch.randint(6, (14, positions)), max_factor_dim=width)


@pytest.fixture
def classifier():
    net, x, y = mlp(), torch.randn(23, 5), torch.randint(3, (23,))
    return net, fit(net, batched(8, x, y), likelihood="categorical", **QUIET), x, y


def test_the_defaults_a_measure_and_the_highest(classifier, capsys):
    net, curvature, x, y = classifier
    layers = curvature.state_dict()["layers"]
    eps = {name: layer["values"].mean() / 10 for name, layer in layers.items()}
    losses = slopes(net, curvature, F.cross_entropy(net(x), y, reduction="none"))
    expected = curvature.solve(slopes(net, curvature, net(x[:7])[:, 0]), eps) @ losses.T
    loaders = batched(4, x[:7], y[:7]), DataLoader(TensorDataset(x, y), 5)
    given = {"measure": lambda output, _: output[:, 0], "query_chunk": 3}
    close(influence(net, curvature, *loaders, **given), expected)
    assert "5/5" in capsys.readouterr().err
    for top_k in (4, 30):
        found = influence(net, curvature, *loaders, top_k=top_k, **given, **QUIET)
        close(tuple(found), tuple(expected.topk(min(top_k, 23))))


def test_a_sampler_of_one_rank_gives_the_data_sets_order(classifier):
    net, curvature, x, y = classifier
    data = TensorDataset(x, y)
    loader = DataLoader(data, 5, sampler=DistributedSampler(data, 1, 0))
    close(*(self_influence(net, curvature, batches, **QUIET) for batches in (loader, [(x, y)])))


def contrastive(output, _):
    return F.cross_entropy(output @ output.T, torch.arange(len(output)))


def test_bad_input(classifier):
    net, curvature, x, y = classifier
    data = [(x, y)]
    for arguments, message in [
        ((nn.Sequential(nn.Linear(5, 3)), curvature, data), "another model.*'0.weight'"),
        ((net, curvature, []), "data is empty"),
        ((net, curvature, [(x, y[:, None].expand(-1, 2))]), r"targets of shape \(23,\)"),
        ((net, curvature, data, contrastive), "couples"),
        ((net, curvature, DataLoader(TensorDataset(x, y), 5, shuffle=True)), "shuffle=False"),
    ]:
        with pytest.raises(ValueError, match=message):
            self_influence(*arguments, **QUIET)
    for loaders, message in [(([], data), "queries is empty"), ((data, iter(data)), "swept once")]:
        with pytest.raises(ValueError, match=message):
            influence(net, curvature, *loaders, query_chunk=20, **QUIET)
    assert not hooks_on(net)


@pytest.mark.parametrize(
    "run",
    [
        lambda net, x: net.head(x + net.body(torch.ones(1, 5))),
        lambda net, x: net.head(net.body(x).tanh() @ net.body.weight),
        lambda net, x: net.head(F.batch_norm(net.body(x), None, None, training=True)),
    ],
)
def test_rows_that_are_not_one_examples_are_refused(run):
    net, data = (
        Wired(run, body=nn.Linear(5, 5), head=nn.Linear(5, 3)),
        [torch.randn(2, 9, 5).unbind()],
    )
    plain = Wired(lambda net, x: net.head(net.body(x)), body=net.body, head=net.head)
    curvature = fit(plain, data, likelihood="gaussian", **QUIET)
    with pytest.raises(ValueError, match=r"'body'|couples"):
        self_influence(net, curvature, data, lambda output, _: output.sum(1), **QUIET)


SIZES = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"bos_token_id": 0, "eos_token_id": 0}
LANGUAGE_MODELS = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, n_inner=8)),
    "opt": lambda: transformers.OPTForCausalLM(transformers.OPTConfig(**SIZES, ffn_dim=8)),
}


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_a_hugging_face_batch_as_it_comes(name):
    net, tokens = LANGUAGE_MODELS[name]().double().eval(), torch.randint(2, 11, (12, 7))
    lengths = torch.randint(2, 6, (12,))
    mask = (torch.arange(7) < lengths[:, None]).long()
    padded = [{"input_ids": tokens, "attention_mask": mask, "labels": tokens}]
    alone = [{"input_ids": row[None, :size]} for row, size in zip(tokens, lengths, strict=True)]
    fits = [fit(net, loader, method="kfac", **QUIET) for loader in (padded, alone)]
    close(fits[0].eigenvalues(), fits[1].eigenvalues())
    rows = (batch["input_ids"] for batch in alone)
    losses = (F.cross_entropy(net(row).logits[0, :-1], row[0, 1:], reduction="sum") for row in rows)
    gradients = slopes(net, fits[0], losses)
    expected = fits[0].solve(gradients, 0.1) @ gradients.T
    close(influence(net, fits[0], alone, padded, eps=0.1, **QUIET), expected)
