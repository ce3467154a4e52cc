"""Repeated predictions and queries: the quick check of the weights, and the head's shortcut."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from scoring import Laplace, build, classes, fit, influence
from support import Wired, close, hooks_on, mlp
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import ekfac
from ekfac import fingerprint


class Stored(nn.Module):
    """A frozen linear map whose weight is kept in another form."""

    def __init__(self, form, as_buffer=False):
        super().__init__()
        self.read, weight = FORMS[form][1], FORMS[form][0](torch.randint(-9, 9, (5, 5)))
        if as_buffer:
            self.register_buffer("weight", weight)
        else:
            self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x):
        return F.linear(x, self.read(self.weight).to(x) / 9)


FORMS = {
    "int8": (lambda w: w.to(torch.int8), torch.clone),
    "int64": (lambda w: w << 40, lambda w: w >> 40),
    "bool": (lambda w: w > 0, torch.clone),
    "float8": (lambda w: w.to(torch.float8_e4m3fn), torch.clone),
    "sparse": (lambda w: w.double().to_sparse(), torch.Tensor.to_dense),
    "quantised": (
        lambda w: torch.quantize_per_tensor(w.float(), 1.0, 0, torch.qint8),
        torch.dequantize,
    ),
    "wrapped": (lambda w: TwoTensor(w.double(), w.double()), lambda w: w.a),
}


def served(net, folder, data):
    """Returns a function for each product that must notice other weights, after one use."""
    laplace = Laplace(net, data, "categorical")
    index = build(folder, net, laplace.curvature, data)
    uses = (
        lambda: laplace.predict(data[0][0]),
        lambda: influence(net, laplace.curvature, data, index),
    )
    for use in uses:
        use()
    return uses


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_weights_of_any_kind_are_checked(form, as_buffer, tmp_path):
    net = nn.Sequential(first := Stored(form, as_buffer), nn.Linear(5, 3))
    uses, net[0] = served(net, tmp_path, [classes()]), Stored(form, as_buffer)
    for use in uses:
        with pytest.raises(ValueError, match=r"'0\.weight'"):
            use()
    net[0] = first
    assert all(use().isfinite().all() for use in uses)


def test_packed_weights_are_checked(tmp_path, float32):
    with warnings.catch_warnings(action="ignore"):
        first, second = (torch.ao.nn.quantized.dynamic.Linear(5, 5) for _ in range(2))
        for layer in first, second:
            weight = torch.quantize_per_tensor(torch.randn(5, 5), 0.1, 0, torch.qint8)
            layer.set_weight_bias(weight, None)
        uses = served(nn.Sequential(first, nn.Linear(5, 3)), tmp_path, [classes()])
        first.load_state_dict(second.state_dict())
        for use in uses:
            with pytest.raises(ValueError, match="_packed_params"):
                use()


def test_a_tensor_that_an_earlier_release_did_not_cover_is_unchecked():
    net, (x, y) = nn.Sequential(Stored("int8"), nn.BatchNorm1d(5), nn.Linear(5, 3)), classes()
    state = Laplace(net, [(x, y)], "categorical").state_dict()
    state["fingerprints"] |= {"0.weight": None, "1.num_batches_tracked": None}
    net[0] = Stored("int8")
    laplace = ekfac.Laplace.from_state_dict(net, state)
    assert laplace.predict(x).isfinite().all()
    net[1].running_mean += 1
    with pytest.raises(ValueError, match="running_mean"):
        laplace.predict(x)


EDITS = {
    "one value, in place": lambda net: net[0].weight.detach()[7, 3].add_(1),
    "another address": lambda net: setattr(
        net[0].weight, "data", net[0].weight.data.index_fill(0, torch.tensor(7), 0)
    ),
    "all values, through data": lambda net: net[0].weight.data.mul_(1.001),
    "a block of rows, through data": lambda net: net[0].weight.data[1000:1100].zero_(),
    "one value of a small tensor, through data": lambda net: net[2].bias.data[1].add_(1e-6),
    "a new parameter": lambda net: net[1].register_parameter("new", nn.Parameter(torch.ones(1))),
}


@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("edit", EDITS)
def test_large_weights_are_read_once_and_edits_are_noticed(edit, layout, tmp_path, monkeypatch):
    net = nn.Sequential(nn.Embedding(4000, 8).requires_grad_(False), nn.Tanh(), nn.Linear(8, 3))
    if layout == "columns":
        net[0].weight.data = net[0].weight.data.T.contiguous().T
    uses = served(net, tmp_path, [(torch.randint(4000, (20,)), torch.randint(3, (20,)))])
    with monkeypatch.context() as patch:
        patch.setattr(fingerprint, "column_sums", lambda _: pytest.fail("a weight was read"))
        for use in uses:
            use()
    EDITS[edit](net)
    for use in uses * 2:
        with pytest.raises(ValueError, match=r"changed since|other weights"):
            use()


def test_an_index_notices_another_curvature_after_its_first_query(tmp_path):
    net, data = mlp(), [classes()]
    first, second = (fit(net, data, likelihood="categorical") for _ in range(2))
    index = build(tmp_path, net, first, data)
    influence(net, first, data, index)
    with pytest.raises(ValueError, match="another curvature"):
        influence(net, second, data, index)


def counts_calls(net, x):
    net.calls.data += 1
    return net.head(net.body(x) * net.calls)


# The likelihood, the shape of an example, the forward pass, and whether it may take the shortcut.
HEADS = {
    "classes": ("categorical", (5,), lambda net, x: net.head(net.body(x)), True),
    "positions": ("categorical", (2, 5), lambda net, x: {"logits": net.head(net.body(x))}, True),
    "labels": ("bernoulli", (5,), lambda net, x: net.head(net.body(x)), True),
    "means": ("gaussian", (2, 5), lambda net, x: net.head(net.body(x)).flatten(1), None),
    "scaled": ("categorical", (5,), lambda net, x: net.head(net.body(x)).mul_(2), False),
    "split": ("categorical", (5,), lambda net, x: net.head(net.body(x)).view(-1, 2, 2), False),
    "twice": ("gaussian", (5,), lambda net, x: net.head(net.head(net.body(x))[:, :3]), False),
    "sometimes scaled": (
        "gaussian",
        (5,),
        lambda net, x: net.head(net.body(x)).mul_(2) if len(x) == 3 else net.head(net.body(x)),
        None,
    ),
    "writes to a buffer": ("gaussian", (5,), counts_calls, False),
}


@pytest.mark.parametrize("name", HEADS)
def test_later_predictions_equal_a_first_one(name):
    likelihood, shape, run, is_quick = HEADS[name]
    net = Wired(run, body=mlp().append(nn.Dropout()), head=nn.Linear(3, 4))
    net.register_buffer("calls", torch.zeros(()))
    output = copy.deepcopy(net)(x := torch.randn(20, *shape))
    output = output["logits"] if isinstance(output, dict) else output
    y = {"categorical": output.argmax(-1), "bernoulli": output > 0}.get(
        likelihood, x.sum() + output
    )
    laplace = Laplace(net, [(x, y.detach())], likelihood, only="head", class_axis=-1)
    graphs = []
    net.body.register_forward_hook(lambda *_: graphs.append(torch.is_grad_enabled()))
    changes = (
        lambda: None,
        laplace.tune,
        lambda: laplace.update([(2 * x, y.detach())]),
        lambda: setattr(laplace, "prior_precision", {"head": 3.0}),
        lambda: laplace.prior_precision.update(head=0.1),
    )
    for change in changes:
        change()
        for some in x[:5], x[:3], x[:1], x[:5]:
            fresh = ekfac.Laplace.from_state_dict(net, laplace.state_dict())
            close(laplace.moments(some), copy.copy(fresh).moments(some))
            close(fresh.predict(some), found := laplace.predict(some))
    assert is_quick in (None, not graphs[-1])
    assert not found[0].requires_grad
    assert (net.training, net.calls) == (True, 0)
    assert not hooks_on(net.head)
