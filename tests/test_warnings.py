"""What cannot be put right is refused, with a cure that works. Warnings leave the result right."""

import copy
import math
import re
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import Wired, backward, close, data, every_method, gradients, loss_of, mlp, train
from torch import nn
from zoo import Recurrent

from ekfac import EKFAC, KFAC, fit
from ekfac.optim import SGLD, AutoKFAC


def said(action):
    with warnings.catch_warnings(record=True, action="always") as caught:
        action()
    return [str(warning.message) for warning in caught]


def also_directly(net, x):
    return net.head(net.body(x).tanh() @ net.body.weight)


def forces(net, x):
    x = x.clone().requires_grad_()
    return net.head(torch.autograd.grad(net.body(x).sin().sum(), x, create_graph=True)[0])


def shared_row(net, x):
    return net.head(x + net.body(torch.ones(1, 5)).tanh())


every_missed_gradient = pytest.mark.parametrize(
    ("forward", "message"),
    [
        (also_directly, "directly"),
        (forces, "derivatives"),
        (shared_row, "all examples share|apart"),
    ],
)


@every_missed_gradient
def test_fit_refuses_a_gradient_that_the_hooks_miss(forward, message):
    def use(**options):
        net, batches = Wired(forward, body=nn.Linear(5, 5), head=mlp()), data(16, 5)
        return fit(net, [(x,) for x in batches], lambda y, _: loss_of(y), progress=False, **options)

    with pytest.raises(ValueError, match=message) as caught:
        use()
    assert "layer 'body'" in str(caught.value)
    assert not said(lambda: use(skip="body"))


@every_method
@every_missed_gradient
def test_training_keeps_a_gradient_that_the_hooks_miss(method, forward, message):
    net, batches = Wired(forward, body=nn.Linear(5, 5), head=mlp()), data(16, 5)
    twin, preconditioner = copy.deepcopy(net), method(net)
    with pytest.warns(UserWarning, match=message) as caught:
        found = train(net, preconditioner, batches)
    assert ["layer 'body'" in str(warning.message) for warning in caught] == [True]
    assert re.search(message, preconditioner.summary().skipped["body.weight"])
    close(found, train(twin, method(twin, skip="body"), batches))


@every_method
def test_gradients_that_opacus_has_privatised_are_refused(method):
    preconditioner = method(net := mlp())
    backward(net, torch.randn(8, 5))
    for parameter in net.parameters():
        parameter.grad_sample = parameter.grad.expand(8, *parameter.shape)
    raw = gradients(net)
    with pytest.raises(ValueError, match="undo the privacy"):
        preconditioner.step()
    close(gradients(net), raw, 0)


@pytest.mark.parametrize("derivative", [torch.autograd.grad, torch.func.grad])
@pytest.mark.parametrize("weight", [1e-4, 1e4])
def test_a_loss_on_derivatives_is_named_unless_it_is_a_small_penalty(derivative, weight):
    def physical(net, x):
        if derivative is torch.func.grad:
            slope = derivative(lambda x: net(x).sum())(x)
        else:
            (slope,) = derivative(net(x.requires_grad_()).sum(), x, create_graph=True)
        (loss_of(net(x)) + weight * slope.square().mean()).backward()

    net = mlp()
    with pytest.warns(UserWarning, match="derivatives") if weight > 1 else nullcontext():
        assert train(net, KFAC(net), data(16, 5), physical).isfinite().all()


@pytest.mark.parametrize(
    ("edit", "warns"),
    [
        (lambda p: p.grad.copy_(torch.randn_like(p)), True),
        (lambda p: p.grad.add_(p.detach(), alpha=30), False),
        (lambda p: nn.utils.clip_grad_norm_(p, 1e-3), False),
    ],
)
def test_gradients_that_are_assigned_by_hand(edit, warns):
    def edited(net, x):
        backward(net, x)
        edit(net[0].weight)

    net = mlp()
    messages = said(lambda: train(net, KFAC(net), data(16, 5), edited))
    assert ["`.grad` of layer '0'" in message for message in messages] == [True] * warns


@pytest.mark.parametrize(
    ("likelihood", "last"), [("categorical", nn.Softmax(-1)), ("bernoulli", nn.Sigmoid())]
)
def test_probabilities_in_place_of_logits(likelihood, last):
    net, batches = mlp().append(last), data(16, 5)
    with pytest.raises(ValueError, match="probabilities"):
        fit(net, [(x,) for x in batches], None, likelihood=likelihood, progress=False)
    with pytest.raises(ValueError, match="probabilities"):
        train(net, KFAC(net, likelihood=likelihood), batches)


@pytest.mark.parametrize(
    ("likelihood", "last"),
    [
        ("categorical", lambda z: z.bfloat16().softmax(-1).to(z)),
        ("bernoulli", lambda z: (5 * z).sigmoid()),
    ],
)
def test_probabilities_that_are_rounded_or_of_scaled_logits(likelihood, last):
    net = Wired(lambda net, x: last(net.head(x)), head=nn.Linear(5, 3))
    with pytest.raises(ValueError, match="probabilities"):
        fit(net, [(torch.randn(40, 5),)], likelihood=likelihood, progress=False)


def test_classes_on_the_second_axis():
    net, x, y = nn.Conv1d(3, 4, 1), torch.randn(4000, 3, 5), torch.randint(4, (4000, 5))
    p = net(x).softmax(1).detach()
    expected = ((1 - p.square().sum(1)) * (1 + x.square().sum(1))).sum(1).mean()
    close(
        fit(net, [(x, y)], None, likelihood="categorical", progress=False).trace(), expected, 0.03
    )

    def summed(net, x):
        (5 * F.cross_entropy(net(x), y)).backward()

    with pytest.raises(ValueError, match="class_axis=1"):
        train(net, EKFAC(net, likelihood="categorical", class_axis=-1), [x], summed)
    preconditioner = EKFAC(net, likelihood="categorical")
    train(net, preconditioner, [x], summed)
    close(preconditioner.curvature().trace(), expected, 0.03)


def test_two_calls_draw_their_own_targets():
    net, x = nn.Linear(1, 1, bias=False), torch.ones(20_000, 1)
    preconditioner = EKFAC(net, likelihood="gaussian")
    train(net, preconditioner, [x], lambda net, x: loss_of(net(x) + net(x)).backward())
    close(preconditioner.curvature().trace(), torch.tensor(2.0), 0.03)


@pytest.mark.parametrize("likelihood", ["gaussian", "categorical"])
def test_a_mean_over_outputs_is_refused_and_its_cure_trains(likelihood):
    x = torch.randn(128, 40, 3)
    y = x.roll(1, -1) if likelihood == "gaussian" else x.argmax(-1)

    def loss(net):
        return F.mse_loss(net(x), y) / 2 if y.ndim == 3 else F.cross_entropy(net(x).mT, y)

    def remaining(factor):
        net = nn.Linear(3, 3)
        first, preconditioner = loss(net).item(), KFAC(net, 1e-3, likelihood=likelihood)
        for _ in range(5):
            net.zero_grad()
            (factor * loss(net)).backward()
            preconditioner.step()
            torch.optim.SGD(net.parameters(), 0.5).step()
        return loss(net).item() / first

    # A Gaussian's gradient does not tell a mean from a sum with small residuals.
    is_certain = likelihood != "gaussian"
    expect, kind = (pytest.raises, ValueError) if is_certain else (pytest.warns, UserWarning)
    with expect(kind, match=f"multiply it by {y[0].numel()}"):
        remaining(1)
    assert remaining(y[0].numel()) < 0.3


OTHER_PASSES = {
    "saliency": lambda output, x: torch.autograd.grad(output[..., 0].sum(), x, retain_graph=True),
    "to the input": lambda output, x: output.square().sum().backward(inputs=[x], retain_graph=True),
    "under vmap": lambda output, x: torch.vmap(
        lambda seed: torch.autograd.grad(output, x, seed, retain_graph=True)
    )(torch.randn(2, *output.shape)),
    "none": lambda output, x: None,
}


@pytest.mark.filterwarnings("ignore:Using backward.. with create_graph")
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("other", OTHER_PASSES)
def test_the_loss_is_judged_by_the_passes_that_reach_the_weights(other, create_graph):
    def step(factor):
        net, x = nn.Linear(5, 3), torch.randn(8, 16, 5, requires_grad=True)
        preconditioner = KFAC(net, 0.1, likelihood="categorical")
        OTHER_PASSES[other](output := net(x), x)
        loss = F.cross_entropy(output.mT, torch.randint(3, (8, 16)))
        (factor * loss).backward(create_graph=create_graph)
        preconditioner.step()

    with pytest.raises(ValueError, match=r"multiply it by 16$"):
        step(1)
    step(16)


@pytest.mark.parametrize(
    "make", [KFAC, AutoKFAC, lambda net: SGLD(net.named_parameters(), 0.01, 100)]
)
def test_a_run_of_skipped_steps_names_a_parameter(make):
    def spoilt(net, x):
        backward(net, x)
        net[2].bias.grad[0] = math.nan

    net = mlp()
    stepper = make(net)
    for loop in (spoilt, backward, spoilt):
        for x in data(8, 5):
            net.zero_grad()
            loop(net, x)
            stepper.step()
    (message,) = said(lambda: [stepper.step() for _ in range(9)])
    assert "'2.bias' is not finite" in message


@pytest.mark.parametrize(
    ("first", "cure"),
    [
        (lambda: Recurrent(5, 5, 3), {"skip": "0"}),
        (lambda: nn.Embedding(9000, 5), {"include": "0"}),
    ],
)
def test_most_of_the_weights_are_left_alone(first, cure):
    net = nn.Sequential(first(), mlp())
    batches = data(8, 5) if "skip" in cure else [torch.randint(9000, (8,))]
    with pytest.warns(UserWarning, match=r"most of the weights.*'0\.weight"):
        train(net, KFAC(net), batches)
    train(net, KFAC(net, **cure), batches)


def test_sgld_refuses_the_preconditioner_of_another_net():
    with pytest.raises(ValueError, match="another net"):
        SGLD(mlp().parameters(), 0.01, 100, preconditioner=KFAC(mlp()))


@pytest.mark.parametrize("kind", [KFAC, AutoKFAC])
def test_deepspeed_is_refused(kind):
    with pytest.raises(ValueError, match="DeepSpeed"):
        kind(type("DeepSpeedEngine", (nn.Sequential,), {})(mlp()))
    net = mlp()
    stepper = kind(net)
    net[0].weight.ds_id = 0
    with pytest.raises(ValueError, match="fully_shard"):
        train(net, stepper, data(8, 5))


def test_the_callbacks_refuse_deepspeed():
    from ekfac.integrations import lightning, transformers

    theirs = type("DeepSpeedStrategy", (), {})()
    with pytest.raises(ValueError, match="DeepSpeed"):
        lightning.PreconditionerCallback().on_train_start(SimpleNamespace(strategy=theirs), mlp())
    with pytest.raises(ValueError, match="DeepSpeed"):
        transformers.PreconditionerCallback().on_train_begin(None, None, None, optimizer=theirs)


@pytest.mark.parametrize("kind", [KFAC, EKFAC])
def test_a_factor_that_does_not_fit_is_named(kind, monkeypatch):
    def full(*_, **__):
        raise RuntimeError("DefaultCPUAllocator: can't allocate memory")

    net = mlp()
    stepper = kind(net)
    backward(net, torch.randn(8, 5))
    raw = gradients(net)
    for name in ("eigh", "cholesky_ex"):
        monkeypatch.setattr(torch.linalg, name, full)
    with pytest.raises(RuntimeError, match=r"layer '0'.*max_factor_dim"):
        stepper.step()
    close(gradients(net), raw, 0)


@pytest.mark.parametrize(("kind", "eps"), [(EKFAC, 0.1), (EKFAC, 1e-3), (KFAC, 1e-8)])
def test_rounding_does_not_take_over_the_step(kind, eps):
    x, y, net = torch.rand(256, 100) * 255, torch.randn(256, 10), nn.Linear(100, 10)
    x[:, :40], x[:, 40:70] = 0, 255
    steps = []
    for dtype in (torch.float64, torch.float32):
        twin = copy.deepcopy(net).to(dtype)
        preconditioner = kind(twin, eps)
        F.mse_loss(twin(x.to(dtype)), y.to(dtype)).backward()
        raw = gradients(twin)
        preconditioner.step()
        steps.append(gradients(twin).norm())
        assert raw @ gradients(twin) > 0
    assert steps[1] < 2 * steps[0]


def decoded_by_the_same_weight(net, x):
    return net.body(net.head(x).tanh()).tanh() @ net.body.weight


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (also_directly, "directly"),
        (decoded_by_the_same_weight, "directly"),
        (shared_row, "all examples share"),
    ],
)
def test_a_missed_gradient_is_found_in_a_net_that_is_called_in_parts(forward, message):
    net = Wired(forward, body=nn.Linear(5, 5), head=nn.Linear(5, 5))
    preconditioner = KFAC(net)
    with pytest.warns(UserWarning, match=message):
        train(net, preconditioner, data(16, 5), lambda net, x: loss_of(forward(net, x)).backward())
    assert list(preconditioner.summary().layers) == ["head"]


def test_penalties_and_masks_are_no_missed_gradient():
    def loop(net, x):
        penalty = sum(p.square().sum() + p.abs().sum() for p in net.parameters())
        (loss_of(net.forward(x)) + penalty).backward()

    net = mlp()
    mask = torch.rand_like(net[0].weight) < 0.3
    net[0].weight.register_hook(lambda gradient: gradient * mask)
    preconditioner = KFAC(net)
    train(net, preconditioner, data(16, 5), loop)
    assert not preconditioner.summary().skipped
