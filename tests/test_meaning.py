"""A score is of its example's own loss, whatever the reduction, class axis, mask or shift."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from scoring import (
    Laplace,
    assert_scored_as,
    batched,
    build,
    classes,
    fit,
    self_influence,
    slopes,
    transformer,
)
from support import Wired, close, mlp, through_a_file
from torch import nn

import ekfac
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


@pytest.mark.parametrize("kind", ["mean", "sum"])
def test_a_random_loss_is_asked_about(kind):
    def noisy(output, y):
        return getattr(torch, kind)(squares(output + 1e-3 * torch.randn_like(output), y)) + 1

    net, data = mlp(), batched(12, *classes())
    with pytest.raises(ValueError, match="loss_reduction="):
        fit(net, data, noisy)
    close(fit(net, data, noisy, loss_reduction=kind).trace(), fit(net, data, squares).trace(), 2e-3)


def in_the_net(loss_fn, returns_logits=True):
    def run(net, x, labels):
        logits = net.body(x)
        return {"loss": loss_fn(logits, labels)} | ({"logits": logits} if returns_logits else {})

    return Wired(run, body=mlp())


@pytest.mark.parametrize("returns_logits", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_loss_that_the_net_computes_is_checked_in_every_batch(returns_logits, dtype):
    net = in_the_net(TOKEN_MEANS["ignored"], returns_logits).to(dtype)
    x, y = torch.randn(40, 4, 5).to(dtype), torch.randint(3, (40, 4))
    data = [{"x": x, "labels": y} for x, y in batched(4, x, y)]
    curvature = fit(net, data, lambda output, _: output["loss"])
    exact = slopes(net, curvature, entropies(net.body(x).mT, y).mean(1)).double().square().sum()
    close(curvature.trace().double(), exact / 40, 0.03 if dtype == torch.bfloat16 else 1e-5)
    y[26, 1:] = -100
    with pytest.raises(ValueError, match="weighs each example"):
        fit(net, data, lambda output, _: output["loss"])


@pytest.mark.parametrize("join", [torch.mean, torch.sum])
def test_a_term_that_bypasses_the_output(join):
    def run(net, x):
        net.kept = net.body[:2](x)
        return net.body[2:](net.kept)

    def loss_fn(output, y):
        return entropies(output, y).mean() + join(net.kept.square().sum(1))

    net, (x, y) = Wired(run, body=mlp()), classes()
    if join is torch.sum:
        with pytest.raises(ValueError, match="one loss for each example"):
            fit(net, [(x, y)], loss_fn)
        return
    curvature = fit(net, [(x, y)], loss_fn)
    own = entropies(net(x), y) + net.kept.square().sum(1)
    assert_scored_as(own, net, curvature, batched(12, x, y), loss_fn)


# How a net puts each example's members in one batch, and how its loss takes them apart.
GROUPINGS = {
    "halves": (lambda x: x.transpose(0, 1).flatten(0, 1), lambda z, k: z.view(k, -1).T),
    "neighbours": (lambda x: x.flatten(0, 1), lambda z, k: z.view(-1, k)),
}


def preferences(grouping, members, join=lambda losses: losses):
    def loss_fn(output, margin):
        rewards = GROUPINGS[grouping][1](output[:, 0].contiguous(), members)
        return join(-F.logsigmoid(rewards[:, 0] - rewards[:, 1:].sum(1) - margin))

    return loss_fn


@pytest.mark.parametrize("size", [2, 3, 4, 12])
@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("folds", ["the net", "the loader"])
def test_examples_of_several_members(folds, grouping, members, size):
    fold, body = GROUPINGS[grouping][0], mlp()
    x, margin = torch.randn(12, members, 5), torch.randn(12)
    net, data = Wired(lambda net, x: net.body(fold(x)), body=body), batched(size, x, margin)
    own = preferences(grouping, members)(net(x), margin)
    if folds == "the loader":
        net, data = body, [(fold(x), margin) for x, margin in data]
    each, mean = preferences(grouping, members), preferences(grouping, members, torch.mean)
    assert_scored_as(own, net, curvature := fit(net, data, each), data, each)
    for options in {}, {"loss_reduction": "mean"}:
        if grouping == "neighbours":
            assert_scored_as(own, net, curvature, data, mean, **options)
            continue
        with pytest.raises(ValueError, match="one loss for each example"):
            self_influence(net, curvature, data, mean, **options)


@pytest.mark.parametrize("size", [1, 2, 3, 4])
@pytest.mark.parametrize("members", [2, 3])
@pytest.mark.parametrize("grouping", GROUPINGS)
def test_members_are_never_taken_for_examples(grouping, members, size):
    """There is no target here that could show the number of examples."""
    mean, data = preferences(grouping, members, torch.mean), [(torch.randn(size * members, 5),)]
    with pytest.raises(ValueError, match="one loss for each example"):
        fit(mlp(), data, lambda output, _: mean(output, 0), loss_reduction="mean")


def test_declared_examples_whose_rows_are_not_together():
    net = Wired(lambda net, x: net.body(GROUPINGS["halves"][0](x)), body=mlp())
    data, options = [(torch.randn(6, 2, 5), torch.randint(3, (12,)))], {"examples": 6}
    curvature = fit(net, data, likelihood="categorical", **options)
    with pytest.raises(ValueError, match="one loss for each example"):
        self_influence(net, curvature, data, **options)


@pytest.mark.parametrize("counts", [(2, 1, 3, 1, 4, 2), (2,) * 6, (6, 1, 1, 2, 1, 1)], ids=str)
@pytest.mark.parametrize("form", ["dicts", "tensors", "names"])
@pytest.mark.parametrize("stacks", [False, True])
@pytest.mark.parametrize("join", [torch.mean, torch.sum, torch.clone])
def test_a_list_of_targets(join, stacks, form, counts):
    def run(net, images):
        return net.conv(torch.stack(list(images))).flatten(2).mT

    def each(output, targets):
        read = {"dicts": lambda t: t["boxes"], "tensors": lambda t: t, "names": boxes.get}[form]
        pairs = zip(output, map(read, targets), strict=True)
        return torch.stack([F.mse_loss(found[: len(wanted)], wanted) for found, wanted in pairs])

    net, images = Wired(run, conv=nn.Conv2d(3, 2, 1)), torch.randn(6, 3, 3, 3)
    boxes = {f"image {n}": torch.randn(count, 2) for n, count in enumerate(counts)}
    forms = {"dicts": [{"boxes": b} for b in boxes.values()], "tensors": [*boxes.values()]}
    targets = forms.get(form, [*boxes])
    data = [(images if stacks else list(images), targets)]
    assert fit(net, data, likelihood="gaussian").examples == 6
    curvature = fit(net, data, loss_fn := lambda *both: join(each(*both)))
    assert_scored_as(each(net(images), targets), net, curvature, data, loss_fn)


class Graphs:
    """Four graphs in one object, which cannot be cut."""

    def __init__(self):
        self.nodes, self.graphs, self.y = torch.randn(12, 5), torch.arange(12) % 4, classes(4)[1]


@pytest.mark.parametrize("name", ["class weights", "ignored class", "sum", "mean by hand"])
def test_a_batch_that_cannot_be_cut(name):
    def run(net, batch):
        return torch.zeros(4, 3).index_add(0, batch.graphs, net.body(batch.nodes))

    def loss_fn(output, batch):
        return REDUCTIONS[name][0](output, batch.y)

    net, batch, options = Wired(run, body=mlp()), Graphs(), {"examples": 4}
    if name == "mean by hand":
        with pytest.raises(ValueError, match="loss_reduction="):
            fit(net, [(batch, batch)], loss_fn, **options)
        options["loss_reduction"] = "mean"
    own, curvature = (
        REDUCTIONS[name][1](net(batch), batch.y),
        fit(net, [(batch, batch)], loss_fn, **options),
    )
    assert_scored_as(own, net, curvature, [(batch, batch)], loss_fn, **options)


@pytest.mark.parametrize("keeps_axis", [False, True])
def test_a_net_that_loops_over_its_examples(keeps_axis):
    def run(net, images):
        maps = (net.conv(image[None])[0] if keeps_axis else net.conv(image) for image in images)
        return torch.stack([each.mean((1, 2)) for each in maps])

    net, y = Wired(run, conv=nn.Conv2d(3, 2, 1)), torch.randint(2, (6,))
    data = [([torch.randn(3, size, size) for size in (2, 3, 4, 5, 2, 3)], y)]
    own, options = entropies(net(data[0][0]), y), {} if keeps_axis else {"examples": 6}
    if not keeps_axis:
        with pytest.raises(ValueError, match="examples="):
            fit(net, data, F.cross_entropy)
    assert_scored_as(own, net, curvature := fit(net, data, entropies), data, entropies)
    assert_scored_as(own, net, curvature, data, F.cross_entropy, **options)


def test_boxes_whose_number_divides_the_images_are_no_examples():
    def loss_fn(output, boxes):
        return (output[boxes[:, 0].long()] - boxes[:, 1:]).square().sum() / len(output)

    net, x = mlp(), torch.randn(6, 5)
    boxes = torch.cat([torch.tensor([[1.0], [4], [5]]), torch.randn(3, 3)], 1)
    assert fit(net, [(x, boxes)], likelihood="gaussian").examples == 6
    with pytest.raises(ValueError, match="one loss for each example"):
        fit(net, [(x, boxes)], loss_fn, loss_reduction="mean")


def test_losses_that_are_each_divided_by_the_batchs_tokens():
    x, y = torch.randn(12, 4, 5), torch.randint(3, (12, 4))
    with pytest.raises(ValueError, match="weighs each example"):
        fit(mlp(), [(x, y)], lambda output, y: entropies(output.mT, y).sum(1) / (y >= 0).sum())


def test_examples_on_the_second_axis():
    net, x, y = mlp(), torch.randn(4, 6, 5), torch.randint(3, (4, 6))
    loss_fn, options = lambda o, y: entropies(o.mT, y).mean(), {"batch_first": False}
    curvature = fit(net, [(x, y)], loss_fn, **options)
    assert_scored_as(entropies(net(x).mT, y).mean(0), net, curvature, [(x, y)], loss_fn)


@pytest.mark.parametrize("void", [255, -1, 0])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli"])
def test_ignore_index(likelihood, void, tmp_path):
    net = nn.Conv2d(2, 3 if likelihood == "categorical" else 1, 1)
    x, is_void = torch.randn(8, 2, 4, 5), torch.rand(8, 4, 5) < 0.4
    y = torch.randint(1, 3 if likelihood == "categorical" else 2, (8, 4, 5))
    usual, other = ([(x, y.masked_fill(is_void, label))] for label in (-100, void))
    if void == 255:
        other = [(x, other[0][1].to(torch.uint8 if likelihood == "categorical" else x.dtype))]
    options = {"likelihood": likelihood, "samples": "exact"}
    expected, found = (
        Laplace(net, usual, **options),
        Laplace(net, other, ignore_index=void, **options),
    )
    close(found.log_evidence(), expected.log_evidence())
    found = ekfac.Laplace.from_state_dict(net, through_a_file(found.state_dict())).update(other)
    close(found.log_evidence(), expected.update(usual).log_evidence())
    plain, told = fit(net, usual, **options), fit(net, other, ignore_index=void, **options)
    scores = self_influence(net, plain, usual)
    close(self_influence(net, Curvature.from_state_dict(told.state_dict()), other), scores)
    close(self_influence(net, plain, other, ignore_index=void), scores)
    uses = (
        lambda: fit(net, other, **options),
        lambda: Laplace(net, other, likelihood),
        lambda: self_influence(net, plain, other),
        lambda: build(tmp_path, net, plain, other),
    )
    for use in uses if void else ():
        with pytest.raises(ValueError, match=f"label {void},.*ignore_index={void}"):
            use()


def test_a_label_under_the_mask_may_be_anything():
    net, text = transformer("BertForTokenClassification", num_labels=5), padded_text()
    wrapped = Wired(
        lambda net, **text: net.bert(text["input_ids"], text["attention_mask"]), bert=net
    )
    labels = torch.randint(5, (6, 5))
    loaders = ([text | {"labels": labels.where(text["attention_mask"] > 0, v)}] for v in (0, -1))
    close(*(fit(wrapped, data).trace() for data in loaders))


@pytest.mark.parametrize(
    ("last", "axis"),
    [
        (lambda z: F.interpolate(z, scale_factor=1.0, mode="bilinear") / 2, 1),
        (lambda z: z.permute(0, 2, 3, 1), -1),
        (lambda z: z.transpose(1, 3).relu(), -1),
    ],
)
def test_the_class_axis_is_traced_to_the_last_layer(last, axis):
    net = Wired(lambda net, x: last(net.conv(x)), conv=nn.Conv2d(2, 3, 1))
    data = [(torch.randn(6, 2, 3, 3), torch.randint(3, (6, 3, 3)))]
    assert fit(net, data, likelihood="categorical").state_dict()["class_axis"] == axis


@pytest.mark.parametrize("output", ["for each token", "pooled first", "pooled last"])
def test_an_output_with_the_masks_shape(output):
    def run(net, input_ids, attention_mask, labels):
        hidden = net.body(net.tokens(input_ids))
        if output == "for each token":
            return net.head(hidden)[..., 0]
        return net.head(hidden.mean(1)) if output == "pooled first" else net.head(hidden).mean(1)

    head = nn.Linear(4, 1 if output == "for each token" else 5)
    net = Wired(run, tokens=nn.Embedding(11, 4), body=nn.Linear(4, 4), head=head)
    data = [padded_text() | {"labels": torch.rand(6, 5).round()}]
    curvature = fit(net, data, likelihood="bernoulli")
    assert curvature.state_dict()["masked"] == (output == "for each token")
    with pytest.raises(ValueError, match="nothing shows whether the positions"):
        fit(net, data, likelihood="bernoulli", skip="head")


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


def test_a_weight_on_a_class_that_comes_late_is_refused():
    net, (x, y) = in_the_net(weighted), classes()
    y[:18] = 0
    with pytest.raises(ValueError, match="a loss of its own"):
        fit(net, [{"x": x, "labels": y} for x, y in batched(3, x, y)])
