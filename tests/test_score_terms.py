"""`by=`, `pool=` and `normalize=`, and the defaults of the scores, against per-example autograd."""

import copy

import pytest
import torch
import torch.nn.functional as F
from scoring import batched, classes, fit, influence, self_influence, slopes, transformer
from support import Wired, close, convnet, mlp, seeded
from torch import nn
from zoo import FOLDINGS, MAPS, NORMS, inputs_for

from ekfac.capture.likelihood import Prediction


def each_loss(output, target):
    return (3 * output + target).sin().flatten(1).sum(1)


def problem(net, x, **options):
    y = torch.randn(net(x).shape)
    data = batched([3, 1, len(x) - 4], x, y)
    curvature = fit(net, data, each_loss, **options)
    return curvature, data, slopes(net, curvature, each_loss(net(x), y))


def at_position(net, curvature, losses, position):
    """Each example's gradient, if the weights count at one position and are constants elsewhere."""

    def mask(module, args, output):
        fixed = constants[module](*args).view(11, -1, output.shape[-1])
        is_there = torch.arange(fixed.shape[1])[:, None] == position
        return output.view_as(fixed).where(is_there, fixed).view_as(output)

    layers = [m for m in net.modules() if isinstance(m, nn.Linear | nn.Embedding | nn.LayerNorm)]
    constants = {layer: copy.deepcopy(layer).requires_grad_(False) for layer in layers}
    hooks = [layer.register_forward_hook(mask) for layer in layers]
    found = slopes(net, curvature, losses())
    for hook in hooks:
        hook.remove()
    return found


def tied():
    net = nn.Sequential(nn.Embedding(6, 3), nn.LayerNorm(3), nn.Linear(3, 3), nn.Linear(3, 6))
    net[3].weight = net[0].weight
    return net, torch.randint(6, (11, 4)), {"include": nn.LayerNorm}


def padded():
    net = nn.Sequential(nn.Embedding(6, 3, padding_idx=2), nn.Tanh(), nn.Linear(3, 2))
    return net, torch.randint(6, (11, 4)), {"include": nn.Embedding}


def folded_and_shared():
    def run(net, x):
        return net.b(net.b(net.a(x.flatten(0, 1)).view_as(x).cumsum(1)).tanh())

    return Wired(run, a=nn.Linear(3, 3), b=nn.Linear(3, 3)), torch.randn(11, 4, 3), {}


@pytest.mark.parametrize("make", [tied, padded, folded_and_shared])
@pytest.mark.parametrize("normalize", [False, True])
def test_by_token(make, normalize):
    net, x, options = make()
    curvature, data, gradients = problem(net, x, **options)
    y, solved = torch.cat([y for _, y in data]), curvature.solve(gradients, 0.1)
    terms = [at_position(net, curvature, lambda: each_loss(net(x), y), t) for t in range(4)]
    expected = torch.einsum("qp,tnp->qnt", solved, torch.stack(terms))
    if normalize:
        roots = (solved * gradients).sum(1).sqrt()
        expected /= torch.outer(roots, roots)[..., None]
    given = {"by": "token", "normalize": normalize, "eps": 0.1, "query_chunk": 6}
    close(influence(net, curvature, data, data, each_loss, **given), expected)
    values, indices = influence(net, curvature, data, data, each_loss, top_k=3, **given)
    assert torch.equal(indices, expected.sum(2).topk(3).indices)
    close(values, expected.take_along_dim(indices[..., None], 1))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(("make", "shape"), [*MAPS.values(), *NORMS.values()], ids=[*MAPS, *NORMS])
def test_the_positions_of_every_layer_add_up(make, shape):
    layer = make().eval()
    curvature, data, gradients = problem(layer, inputs_for(layer, shape), include=layer)
    found = influence(layer, curvature, data, data, each_loss, by="token", eps=0.1)
    close(found.sum(2), curvature.solve(gradients, 0.1) @ gradients.T)


def test_tokens_of_a_language_model_whose_batches_differ_in_length():
    net, tokens = transformer("LlamaForCausalLM"), torch.randint(11, (11, 5))
    short, long = {"input_ids": tokens[:4, :3]}, {"input_ids": tokens}
    curvature = fit(net, [long], likelihood="categorical")

    def losses():
        return F.cross_entropy(net(tokens).logits[:, :-1].mT, tokens[:, 1:], reduction="none").sum(
            1
        )

    solved = curvature.solve(slopes(net, curvature, losses()[:4]), 0.1)
    terms = torch.stack([at_position(net, curvature, losses, t) for t in range(5)])
    score = lambda **o: influence(net, curvature, [{"input_ids": tokens[:4]}], [short, long], **o)  # noqa: E731
    found = score(by="token", eps=0.1)
    close(found[:, 4:], torch.einsum("qp,tnp->qnt", solved, terms), 1e-5)
    close(found.sum(2), score(eps=0.1))
    assert not found[:, :4, 2:].any()


def test_a_head_on_the_whole_example_is_shared_among_its_tokens():
    def run(net, x):
        return net.head((net.body(x).tanh() * x.any(2, keepdim=True)).sum(1))

    net, x = Wired(run, body=nn.Linear(3, 3), head=nn.Linear(3, 2)), torch.randn(11, 4, 3)
    x[:, 0] = 0  # padding
    curvature, data, _ = problem(net, x)
    tokens, layers = (
        influence(net, curvature, data, data, each_loss, by=b) for b in ("token", "layer")
    )
    body = influence(net, fit(net, data, each_loss, only="body"), data, data, each_loss, by="token")
    close(tokens[..., 1:], body[..., 1:] + layers[..., 1:] / 3)
    assert not tokens[..., 0].any()


def test_layers_without_the_same_positions_are_refused():
    for net, shape in (convnet(), (2, 4, 4)), FOLDINGS["experts"]():
        curvature, data, _ = problem(net, torch.randn(11, *shape))
        with pytest.raises(ValueError, match=r"by='token' needs .* layer '.*skip="):
            influence(net, curvature, data, data, each_loss, by="token")


@pytest.mark.parametrize("name", ["mlp", "convnet", "tied"])
@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("pool", [None, "mean"])
def test_by_layer_pooled_and_normalised(name, normalize, pool):
    net, x, options = {
        "mlp": lambda: (mlp(), torch.randn(11, 5), {}),
        "convnet": lambda: (convnet(), torch.randn(11, 2, 4, 4), {}),
        "tied": tied,
    }[name]()
    curvature, data, gradients = problem(net, x, **options)
    solved, layers = curvature.solve(gradients, 0.1), curvature.state_dict()["layers"]
    sizes = torch.tensor([torch.Size(shape).numel() for shape in curvature.shapes.values()])
    owns = [
        [n in (each["weight"], each["bias"]) for n in curvature.shapes] for each in layers.values()
    ]
    masks = torch.tensor(owns).repeat_interleave(sizes, 1).double()
    expected = torch.einsum("qp,np,lp->qnl", solved, gradients, masks)
    if normalize:
        roots = (solved * gradients).sum(1).sqrt()
        expected /= torch.outer(roots, roots)[..., None]
    expected = expected.mean(0, keepdim=True) if pool else expected
    given = {"pool": pool, "normalize": normalize, "eps": 0.1, "query_chunk": 5}
    close(influence(net, curvature, data, data, each_loss, by="layer", **given), expected)
    close(influence(net, curvature, data, data, each_loss, **given), expected.sum(2))
    found = influence(net, curvature, data, data, each_loss, top_k=2, **given)
    close(tuple(found), tuple(expected.sum(2).topk(2)))


def test_an_example_without_a_gradient_has_normalised_scores_of_zero():
    net, (x, y) = mlp(), classes()
    curvature, y[3] = fit(net, [(x, y)], likelihood="categorical"), -100
    found = influence(net, curvature, [(x, y)], [(x, y)], normalize=True)
    close(found.diagonal(), (y >= 0).double())
    assert not found[3].any()


@pytest.mark.parametrize(
    ("options", "error"),
    [({"by": "head"}, ValueError), ({"pool": "sum"}, ValueError), ({"normalize": 1}, TypeError)],
)
def test_bad_choices(options, error):
    net, data = mlp(), [classes()]
    with pytest.raises(error, match=f"{next(iter(options))} must be"):
        influence(net, fit(net, data, likelihood="categorical"), data, data, **options)


@pytest.mark.parametrize(("examples", "share"), [(400, 0.1), (20, 1.2), (1, 10)])
def test_the_default_damping_follows_the_weights_for_each_example(examples, share):
    net = nn.Linear(40, 30, bias=False)
    data = [(torch.randn(examples, 40), torch.randint(30, (examples,)))]
    curvature = fit(net, data, likelihood="categorical")
    eps = share * curvature.trace() / 1200
    close(self_influence(net, curvature, data), self_influence(net, curvature, data, eps=eps))


@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_random_signs_give_the_hessian_however_confident_the_net(likelihood):
    logits = torch.tensor([16.0, 0, 1, -1, 0.5])
    loss = {
        "categorical": lambda z: z.logsumexp(0),
        "bernoulli": lambda z: F.softplus(z).sum(),
        "gaussian": lambda z: z.square().sum() / 2,
    }[likelihood]
    drawn = Prediction(likelihood, logits.expand(20_000, -1)).signed(seeded(0))
    close(drawn.T @ drawn / len(drawn), torch.autograd.functional.hessian(loss, logits), 0.03)


def test_the_default_fisher_of_a_confident_net_is_near_the_exact_one():
    net, (x, y) = nn.Linear(5, 3), classes(400)
    net.bias.data[0] = 14
    found, exact = (
        fit(net, [(x, y)], likelihood="categorical", samples=s) for s in (None, "exact")
    )
    close(found.eigenvalues(), exact.eigenvalues(), 0.15)
