"""Data as users have it gives the results of clean data."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from scoring import (
    Laplace,
    assert_scored_as,
    batched,
    classes,
    fit,
    influence,
    self_influence,
    transformer,
)
from support import Wired, close, mlp
from torch import nn

from ekfac.messages import NumericalWarning


@pytest.mark.parametrize("form", ["no rows", "None", "no keys"])
def test_empty_batches(form):
    net, (x, y) = mlp(), classes()
    clean, empty = batched(12, x, y), {"no rows": (x[:0], y[:0]), "None": None, "no keys": {}}[form]
    data = [empty, clean[0], empty, clean[1], empty]
    laplace, expected = (Laplace(net, loader, "categorical") for loader in (data, clean))
    close(laplace.log_evidence(), expected.log_evidence())
    close(*(influence(net, laplace.curvature, loader, loader) for loader in (data, clean)))
    assert laplace.predict(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("sizes", [[8, 1], [1, 8]], ids=str)
@pytest.mark.parametrize(("likelihood", "outputs"), [("gaussian", 1), ("categorical", 3)])
def test_squeeze_and_a_batch_of_one(likelihood, outputs, sizes):
    plain, (x, y) = mlp().append(nn.Linear(3, outputs)), classes(9)
    squeezing = Wired(lambda net, x: net.body(x).squeeze(), body=plain)
    data = batched(sizes, x, y if outputs > 1 else x[:, 0])
    found, expected = (Laplace(net, data, likelihood) for net in (squeezing, plain))
    close(found.moments(x[:1]), tuple(moment.squeeze() for moment in expected.moments(x[:1])))
    own = self_influence(plain, expected.curvature, data)
    close(self_influence(squeezing, found.curvature, data), own)


@pytest.mark.parametrize("samples", [1, "exact"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", ["input", "target"])
def test_a_bad_example_costs_a_fit_that_example(where, value, samples):
    net, x, y = mlp(), torch.randn(24, 5), torch.randn(24, 3)
    bad = torch.isin(torch.arange(24), torch.tensor([0, 13, 14]))
    (x if where == "input" else y)[bad] = value

    def posterior(data):
        torch.manual_seed(1)
        return Laplace(net, data, "gaussian", samples=samples)

    with pytest.warns(NumericalWarning, match="left out"):
        found = posterior(batched(12, x, y))
    assert found.curvature.examples == 21
    close(found.log_evidence(), posterior([(x[~bad], y[~bad])]).log_evidence())


def test_an_example_with_some_targets_missing_keeps_the_others():
    net, x = nn.Linear(2, 3), torch.randn(900, 2)
    y = net(x).detach() + 0.2 * torch.randn(900, 3)
    y[::2, 0] = math.nan
    laplace = Laplace(net, batched(300, x, y), "gaussian").tune()
    assert laplace.curvature.examples == 900
    assert laplace.noise == pytest.approx(0.2, rel=0.05)


def test_mostly_bad_examples_are_refused():
    x, y = classes()
    x[4:, 0] = math.nan
    with pytest.raises(ValueError, match="20 of the loader's first 24 examples"):
        fit(mlp(), batched(12, x, y), F.cross_entropy)


@pytest.mark.parametrize("loss_fn", [None, F.cross_entropy])
def test_a_bad_example_has_no_score_and_ranks_last(loss_fn):
    net, (x, y) = mlp(), classes()
    curvature, queries = fit(net, [(x, y)], likelihood="categorical"), [classes(3)]
    expected = influence(net, curvature, queries, [(x, y)])
    x[2, 0] = expected[:, 2] = math.nan
    with pytest.warns(NumericalWarning, match="NaN"):
        found = influence(net, curvature, queries, batched(12, x, y), loss_fn, top_k=24)
    ranked = expected.nan_to_num(-math.inf).topk(24)
    assert torch.equal(found.indices, ranked.indices)
    close(found.values[:, :-1], ranked.values[:, :-1])
    assert found.values[:, -1].isnan().all()
    with pytest.raises(ValueError, match="query 2 is not finite"):
        influence(net, curvature, [(x, y)], queries, loss_fn)


PACKINGS = {
    "positions": {},
    "lengths": {"return_position_ids": False, "return_flash_attn_kwargs": True},
    "numbers": {"return_position_ids": False, "return_seq_idx": True},
}


@pytest.mark.parametrize("name", PACKINGS)
def test_packed_documents_are_examples(name):
    net = transformer("LlamaForCausalLM")
    documents = [torch.randint(11, (length,)) for length in (3, 2, 2, 15, 4, 5)]
    pack = transformers.DataCollatorWithFlattening(**PACKINGS[name])
    packed = [
        pack([{"input_ids": text.tolist()} for text in part])
        for part in (documents[:4], documents[4:])
    ]
    curvature = fit(net, packed, method="kfac")
    alone = fit(net, [{"input_ids": text[None]} for text in documents], method="kfac")
    close(curvature.eigenvalues(), alone.eigenvalues(), 1e-5)
    losses = (
        F.cross_entropy(net(text[None]).logits[0, :-1], text[1:], reduction="sum")
        for text in documents
    )
    assert_scored_as(losses, net, curvature, packed, None, 1e-5)


def test_gradients_that_underflow(float32):
    def unrolled(net, x):
        state = x[:, 0]
        for position in x.unbind(1):
            state = position + 0.2 * net.cell(state).tanh()
        return net.head(state)

    net = Wired(unrolled, cell=nn.Linear(5, 5), head=nn.Linear(5, 3))
    x, y = torch.randn(4, 70, 5), torch.randint(3, (4,))
    losses = F.cross_entropy(net(x), y, reduction="none")
    assert_scored_as(
        losses, net, fit(net, [(x, y)], F.cross_entropy), [(x, y)], F.cross_entropy, 1e-3
    )
