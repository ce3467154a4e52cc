"""A score is of its example's own loss, whatever the reduction, class axis, mask or shift."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from scoring import Laplace, assert_scored_as, batched, classes, fit, self_influence, transformer
from support import Wired, close, mlp, through_a_file
from torch import nn

from ekfac import Curvature

WEIGHTS = [1.0, 6.0, 0.1]


def squares(output, y):
    return (output - y[:, None]).square().sum(1)


def weighted(output, y, **options):
    return F.cross_entropy(output, y, torch.tensor(WEIGHTS), **options)


def entropies(output, y):
    return F.cross_entropy(output, y, reduction="none")


# A loss of a batch, and the same for each example.
REDUCTIONS = {
    "sum": (lambda o, y: squares(o, y).sum(), squares),
    "sum over a constant": (lambda o, y: squares(o, y).sum() / 6, lambda o, y: squares(o, y) / 6),
    "mean by hand": (lambda o, y: squares(o, y).sum() / len(o), squares),
    "mean times the size": (lambda o, y: squares(o, y).mean() * len(o), squares),
    "class weights": (weighted, lambda o, y: weighted(o, y, reduction="none")),
    "ignored class": (
        lambda o, y: F.cross_entropy(o, y, ignore_index=1),
        lambda o, y: entropies(o, y) * (y != 1),
    ),
}


@pytest.mark.parametrize("sizes", [[12, 11, 1], [1, 2, 21]], ids=str)
@pytest.mark.parametrize("name", REDUCTIONS)
def test_the_reduction_is_found(name, sizes):
    net, (x, y), (loss_fn, each) = mlp(), classes(), REDUCTIONS[name]
    data = batched(sizes, x, y.sort().values)
    curvature = fit(net, data, loss_fn, method="kfac")
    close(curvature.eigenvalues(), fit(net, data, each, method="kfac").eigenvalues())
    assert_scored_as(each(net(x), y.sort().values), net, curvature, data, loss_fn)


TOKEN_MEANS = {
    "ignored": lambda o, y: F.cross_entropy(o.mT, y),
    "selected": lambda o, y: F.cross_entropy(o[y >= 0], y[y >= 0]),
    "indexed": lambda o, y: entropies(o.mT, y)[y >= 0].mean(),
    "divided": lambda o, y: entropies(o.mT, y).sum() / (y >= 0).sum(),
}


@pytest.mark.parametrize("name", TOKEN_MEANS)
@pytest.mark.parametrize("first_short", [2, 10, 20], ids=["at once", "in the batch", "later"])
def test_a_mean_over_tokens_is_refused_once_the_examples_differ_in_length(name, first_short):
    net, x, y = mlp(), torch.randn(24, 4, 5), torch.randint(3, (24, 4))
    curvature = fit(net, batched(12, x, y), TOKEN_MEANS[name])
    own = entropies(net(x).mT, y).mean(1)
    assert_scored_as(own, net, curvature, batched(12, x, y), TOKEN_MEANS[name])
    y[first_short:, 1:] = -100
    with pytest.raises(ValueError, match="weighs each example"):
        fit(net, batched(12, x, y), TOKEN_MEANS[name])


@pytest.mark.parametrize("bend", [torch.sqrt, lambda loss: 10 * (loss + 1e-8).log10()])
def test_a_function_of_the_mean_is_refused(bend, float32):
    with pytest.raises(ValueError, match="couples"):
        fit(mlp(), [classes()], lambda output, y: bend(entropies(output, y).mean()))


def test_a_random_loss_is_read_from_its_graph_or_else_asked_about():
    def noisy(output, y):
        return squares(output, y) + torch.rand(len(y))

    net, data = mlp(), batched(12, *classes())
    expected = fit(net, data, squares).trace()
    close(fit(net, data, lambda *both: noisy(*both).mean()).trace(), expected)
    with pytest.raises(ValueError, match="loss_reduction="):
        fit(net, data, lambda *both: noisy(*both).sum())
    close(fit(net, data, lambda *b: noisy(*b).sum(), loss_reduction="sum").trace(), expected)


@pytest.mark.parametrize("sizes", [(4, 5), (3, 3)], ids=["unlike", "all equal"])
def test_a_pixels_classes(sizes):
    net = nn.Sequential(nn.Conv2d(2, 3, 3, padding=1), nn.Tanh(), nn.Conv2d(3, 3, 1))
    x, y = torch.randn(6, 2, *sizes), torch.randint(3, (6, *sizes))
    laplace = Laplace(net, [(x, y)], "categorical", prior_precision=1e12)
    close(laplace.predict(x), net(x).softmax(1), 1e-6)
    saved = Curvature.from_state_dict(through_a_file(laplace.curvature.state_dict()))
    assert_scored_as(entropies(net(x), y).sum((1, 2)), net, saved, [(x, y)])


def test_a_class_axis_that_nothing_shows_is_asked_for():
    net = Wired(lambda net, x: net.body(x) @ net.body(x).mT, body=mlp())
    data = [(torch.randn(6, 3, 5), torch.randint(3, (6, 3)))]
    with pytest.raises(ValueError, match="class_axis=1"):
        fit(net, data, likelihood="categorical")
    curvature = fit(net, data, likelihood="categorical", class_axis=1)
    assert_scored_as(entropies(net(data[0][0]), data[0][1]).sum(1), net, curvature, data)


def padded_text(rows=6, length=5):
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(1, 11, mask.shape) * mask, "attention_mask": mask.long()}


def test_as_many_labels_as_tokens_are_not_masked():
    net = transformer("BertForSequenceClassification", num_labels=5)
    text, labels = padded_text(), torch.rand(6, 5).round()
    data = [text | {"labels": labels}]
    losses = F.binary_cross_entropy_with_logits(net(**text).logits, labels, reduction="none")
    assert_scored_as(losses.sum(1), net, fit(net, data, likelihood="bernoulli"), data)


def test_the_labels_of_tokens_are_masked_and_not_shifted():
    net, text = transformer("BertForTokenClassification", num_labels=5), padded_text()
    data = [text | {"labels": (labels := torch.randint(5, (6, 5)))}]
    losses = entropies(net(**text).logits.mT, labels) * text["attention_mask"]
    assert_scored_as(losses.sum(1), net, fit(net, data), data)


@pytest.mark.parametrize("form", ["labels", "shift_labels", "none", "next in a pair"])
def test_every_form_of_a_causal_models_labels(form):
    net, text = transformer("LlamaForCausalLM"), torch.randint(11, (6, 7))
    x, y = text[:, :-1], text[:, 1:].contiguous()
    batch = {
        "labels": {"input_ids": text, "labels": text},
        "shift_labels": {"input_ids": x, "labels": x, "shift_labels": y},
        "none": {"input_ids": text},
        "next in a pair": (x, y),
    }[form]
    # Labels may be laid out otherwise than in the fit.
    curvature = fit(net, [{"input_ids": text, "labels": text}], likelihood="categorical")
    assert_scored_as(entropies(net(x).logits.mT, y).sum(1), net, curvature, [batch], None, 1e-5)


def test_a_decoder_that_does_not_shift_is_believed():
    sizes = {"d_model": 8, "decoder_ffn_dim": 8, "decoder_attention_heads": 2, "decoder_layers": 1}
    config = transformers.BartConfig(vocab_size=11, init_std=0.3, encoder_layers=1, **sizes)
    net, (x, y) = transformers.BartForCausalLM(config).eval(), torch.randint(3, 11, (2, 6, 5))
    data = [{"input_ids": x, "labels": y}]
    curvature = fit(net, data, only="*.fc2")
    assert_scored_as(entropies(net(x).logits.mT, y).sum(1), net, curvature, data)


def with_own_loss(loss):
    def run(net, input_ids, labels):
        logits = net.head(net.tokens(input_ids))
        return {"logits": logits, "loss": loss(logits, labels)}

    return Wired(run, tokens=nn.Embedding(7, 4), head=nn.Linear(4, 7))


def test_a_shift_that_only_the_nets_own_loss_shows():
    def each(logits, labels):
        return entropies(logits[:, :-1].mT, labels[:, 1:])

    net, text = with_own_loss(lambda *both: each(*both).mean()), torch.randint(7, (6, 5))
    data = [{"input_ids": text, "labels": text}]
    assert_scored_as(each(net(text, text)["logits"], text).sum(1), net, fit(net, data), data)


def test_a_default_loss_that_is_not_the_nets_own_is_refused():
    def each(logits, labels):
        return F.cross_entropy(logits.mT, labels, label_smoothing=0.2, reduction="none").sum(1)

    net, text = with_own_loss(lambda *both: each(*both).mean()), torch.randint(7, (6, 5))
    data = [{"input_ids": text, "labels": text}]
    curvature = fit(net, data, likelihood="categorical")
    with pytest.raises(ValueError, match="a loss of its own"):
        self_influence(net, curvature, data)
    own = each(net(text, text)["logits"], text)
    assert_scored_as(own, net, curvature, data, lambda o, batch: each(o["logits"], batch["labels"]))
