"""Which parameters AutoKFAC steps as matrices, and how it reads their shapes."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import backward, close, data, loss_of, mlp, run, weights
from torch import nn
from torch.nn.utils import parametrizations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from zoo import Recurrent, Standardised

from benchmarks.tools.counting import Counter
from benchmarks.workloads.large_models import GPT2
from ekfac.optim import AutoKFAC


def matrices(optimizer):
    return list(optimizer.summary().layers)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Recurrent(5, 4),
        lambda: parametrizations.weight_norm(nn.Linear(5, 3)),
        lambda: Standardised(5, 3),
        lambda: torch.jit.script(mlp()),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_matrix_has_curvature_whatever_its_module_does(make):
    net = make()
    run(net, optimizer := AutoKFAC(net), data(16, 5))
    for name, parameter in net.named_parameters():
        rule = "curvature from gradients" if parameter.ndim == 2 else "Adam"
        assert optimizer.summary().parameters[name].rule == rule
    assert optimizer.stats()["curvature_share"] > 0.7


@pytest.mark.parametrize(
    ("shape", "sides"),
    [
        ((4, 3, 3, 3), [(1, 4, 4), (1, 27, 27)]),
        ((4, 3, 9), [(1, 4, 4), (1, 27, 27)]),
        ((40, 1, 31), [(1, 40, 40), (1, 31, 31)]),
        ((3, 8, 16), [(3, 8, 8), (3, 16, 16)]),
        ((1, 9), [(1, 1), (1, 9, 9)]),
        ((3, 101), [(1, 3, 3), (1, 101)]),
        ((1, 1, 9), None),
        ((9, 1, 1), None),
        ((0, 3), None),
        ((), None),
    ],
)
def test_the_sides_of_each_shape(shape, sides):
    weight = nn.Parameter(torch.randn(shape))
    optimizer, weight.grad = AutoKFAC([weight], max_factor_dim=100), torch.randn(shape)
    before = weight.detach().clone()
    optimizer.step()
    assert (weight != before).all()
    layer = optimizer.summary().layers.get("0")
    assert (layer and [layer.output_factor, layer.input_factor]) == sides


def test_fused_experts_are_one_matrix_each():
    """One has no gradient at times. The rate is low enough to be below the trust region."""
    fused = nn.Parameter(torch.zeros(3, 4, 16))
    apart = [nn.Parameter(expert.detach().clone()) for expert in fused]
    optimizers = [AutoKFAC(each, 1e-7, (0.9, 0.99)) for each in ([fused], apart)]
    for step, gradient in enumerate(torch.randn(8, 3, 4, 16)):
        before = fused.detach().clone(), torch.stack(apart).detach()
        gradient[1] *= step < 6
        for parameter, own in zip([fused, *apart], [gradient, *gradient], strict=True):
            parameter.grad = own
        for optimizer in optimizers:
            optimizer.step()
        changes = fused.detach() - before[0], torch.stack(apart).detach() - before[1]
        cosines = F.cosine_similarity(*(1e7 * change.flatten(1) for change in changes))
        close(cosines[::2], torch.ones(2), 1e-6)
        assert (changes[0][1].abs().max() < 1e-13) == (step >= 6)


@pytest.mark.parametrize("sparse", [False, True])
def test_without_the_net_a_table_is_told_by_its_gradient(sparse):
    net = nn.Sequential(nn.Embedding(100, 5, sparse=sparse), mlp())
    twin, batches = copy.deepcopy(net), torch.randint(100, (6, 8))
    optimizer = AutoKFAC(net.named_parameters())
    close(run(net, optimizer, batches), run(twin, AutoKFAC(twin), batches), 0)
    assert matrices(optimizer) == ["1.0", "1.2", "1.4"]


def test_a_table_behind_a_head_of_zeros_is_told_once_it_has_a_gradient():
    net = nn.Sequential(nn.Embedding(100, 5), nn.Linear(5, 3))
    nn.init.zeros_(net[1].weight)
    run(net, optimizer := AutoKFAC(net.named_parameters()), torch.randint(100, (2, 8)))
    assert matrices(optimizer) == ["1"]


def test_a_tall_table_is_told_although_a_batch_touches_half_of_it():
    net = nn.Sequential(nn.Embedding(2000, 5), mlp())
    batches = torch.randperm(2000).view(2, 1000)
    run(net, optimizer := AutoKFAC(net.named_parameters()), batches)
    assert matrices(optimizer) == ["1.0", "1.2", "1.4"]


def test_a_wide_first_layer_with_half_its_units_dead_is_no_table():
    net = nn.Sequential(nn.Linear(2, 512), nn.ReLU(), nn.Linear(512, 3))
    nn.init.constant_(net[0].bias[::2], -100)
    run(net, optimizer := AutoKFAC(net.named_parameters()), data(64, 2, steps=1))
    assert matrices(optimizer) == ["0", "2"]


def test_dead_units_do_not_make_a_table():
    net = nn.Sequential(*(m for _ in range(12) for m in (nn.Linear(40, 40), nn.ReLU())))
    run(net, optimizer := AutoKFAC(net.parameters()), data(1, 40, steps=1))
    assert len(matrices(optimizer)) == 12


def test_options_that_name_layers():
    net = nn.Sequential(nn.Embedding(6, 5), mlp())
    assert matrices(AutoKFAC(net, skip="1.2")) == ["1.0", "1.4"]
    assert matrices(AutoKFAC(net, only="1.2.*")) == ["1.2"]
    assert matrices(AutoKFAC(net, include=nn.Embedding, skip="1")) == ["0"]


def test_a_state_takes_the_rules_of_the_optimiser_that_loads_it():
    net, batches = mlp(), data(16, 5, steps=12)
    run(net, saver := AutoKFAC(net, skip="0"), batches[:6])
    optimizer = AutoKFAC(net, skip="2")
    optimizer.load_state_dict(saver.state_dict())
    before = weights(net)
    assert (run(net, optimizer, batches[6:]) - before).abs().max() < 0.5
    assert [key for key in optimizer.stats() if "size" in key] == ["size/0", "size/4"]


@pytest.mark.parametrize("why", ["frozen", "unused"])
def test_a_layer_that_starts_late_takes_the_direction_of_a_new_one(why):
    net, (x, *earlier) = nn.ModuleList(nn.Linear(5, 3, False) for _ in range(2)), data(16, 5)
    twin, optimizer = copy.deepcopy(net[1]), AutoKFAC(net, weight_decay=0)
    start = weights(twin)
    net[1].requires_grad_(why != "frozen")
    run(net, optimizer, earlier, lambda net, x: backward(net[0], x))  # the next is no refresh
    close(weights(net[1]), start, 0)
    net[1].requires_grad_(True)
    run(net, optimizer, [x], lambda net, x: backward(net[1], x))
    run(twin, AutoKFAC(twin, weight_decay=0), [x])
    assert F.cosine_similarity(weights(net[1]) - start, weights(twin) - start, 0) > 0.999


def test_a_tied_weight_takes_one_step():
    net = nn.Sequential(nn.Linear(4, 4, False), nn.Tanh(), nn.Linear(4, 4, False))
    net[2].weight = net[0].weight
    weight, batches = nn.Parameter(net[0].weight.detach().clone()), data(16, 4)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = AutoKFAC([net[0].weight, net[2].weight])
    alone = nn.ParameterList([weight])
    run(
        alone,
        AutoKFAC([weight]),
        batches,
        lambda _, x: loss_of((x @ weight.T).tanh() @ weight.T).backward(),
    )
    close(run(net, optimizer, batches), weights(alone))


class Largest(TorchDispatchMode):
    """Records the most elements of any tensor that an operator returns."""

    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (t.numel() for t in tree_leaves(result) if torch.is_tensor(t))
        self.elements = max([self.elements, *sizes])
        return result


def test_no_large_square_matrix_is_made():
    net = nn.Linear(3000, 8, bias=False)
    optimizer = AutoKFAC(net)
    with Largest() as largest:
        run(net, optimizer, data(4, 3000))
    assert largest.elements < 100 * 3000


def test_the_state_of_gpt2_is_little_larger_than_adamws(float32):
    with Counter("meta"):
        with torch.device("meta"):
            net = GPT2()
        for parameter in net.parameters():
            parameter.grad = torch.empty_like(parameter)
        (optimizer := AutoKFAC(net.parameters())).step()
        assert len(matrices(optimizer)) == 4 * 12 + 1
    held = sum(t.nbytes for t in tree_leaves(list(optimizer.state.values())) if torch.is_tensor(t))
    assert held < 1.15 * 2 * sum(parameter.nbytes for parameter in net.parameters())
