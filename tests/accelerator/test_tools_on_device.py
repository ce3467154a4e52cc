"""`fit`, the scores, the index and Laplace give on an accelerator what they give on the CPU.

The batches stay on the CPU, as a loader's do.
"""

import copy
import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import zoo
from on_device import CPU, agree, devices_in
from scoring import Laplace, batched, build, fit, influence, self_influence
from support import Wired, mlp, seeded, through_a_file
from torch import nn
from torch.utils.data import TensorDataset

import ekfac
from ekfac.curvature.index import codes


def on_both(net, device, work):
    """Returns what `work` gives for a copy of the net on the device, and for the net itself."""
    return work(copy.deepcopy(net).to(device)), work(net)


def squared(output, _):
    return (3 * output + 1).sin().flatten(1).sum(1)


@pytest.mark.parametrize("name", [n for n in zoo.MAPS | zoo.NORMS if n != "hugging-face"])
def test_every_layer(name, device, tolerance):
    """EKFAC's basis is arbitrary where eigenvalues repeat, but the trace of its matrix is not."""
    make, shape = (zoo.MAPS | zoo.NORMS)[name]
    layer = make()
    data = batched(7, x := zoo.inputs_for(layer, shape), x)

    def work(net):
        kfac, exact = (fit(net, data, squared, method=m, include=net) for m in ("kfac", "ekfac"))
        return self_influence(net, kfac, data, squared, eps=0.1), exact.trace()

    agree(*on_both(layer, device, work), tolerance)


@pytest.mark.parametrize("name", zoo.FOLDINGS)
def test_rows_are_traced_to_their_examples(name, device, tolerance):
    net, shape = zoo.FOLDINGS[name]()
    data = batched(12, x := torch.randn(24, *shape), x)

    def work(net):
        return self_influence(net, fit(net, data, squared, method="kfac"), data, squared, eps=0.1)

    agree(*on_both(net, device, work), tolerance)


@pytest.mark.parametrize("samples", [None, 2, "exact"])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_a_fit_depends_on_neither_the_device_nor_the_batches(
    likelihood, samples, device, tolerance
):
    x, y = torch.randn(24, 2, 5), torch.randint(2, (24, 2) if likelihood[0] == "c" else (24, 2, 3))
    y = y.where(x[..., 0] > -1, -100) if likelihood == "categorical" else y.to(x.dtype)
    v = torch.randn(59)

    def work(net):
        data = batched(24 if next(net.parameters()).is_cpu else 7, x, y)
        curvature = fit(net, data, likelihood=likelihood, samples=samples, generator=seeded(0))
        assert devices_in(curvature.trace()) == devices_in(list(net.parameters()))
        products = curvature.solve(v, 0.1), curvature.matvec(v), curvature.quadratic(v)
        return products, curvature.logdet(0.1), curvature.sample(0.1, seeded(0))

    agree(*on_both(mlp(), device, work), tolerance)


def problem(positions=(2,)):
    examples = TensorDataset(torch.randn(24, *positions, 5), torch.randint(3, (24, *positions)))
    net, data = mlp(), batched(12, *examples.tensors)
    return net, fit(net, data, likelihood="categorical", samples="exact"), examples, data


def in_two_places(net, device):
    """Returns the net, with its last layer on the device and the others on the CPU."""
    net[-1].to(device).register_forward_pre_hook(lambda _, args: (args[0].to(device),))
    return net


@pytest.mark.parametrize("place", [nn.Module.to, in_two_places])
def test_scores(place, device, tolerance):
    net, curvature, _, data = problem()

    def work(net):
        score = partial(influence, net, curvature, data[:1], data)
        forms = {}, {"by": "layer"}, {"by": "token"}, {"normalize": True, "query_chunk": 5}
        tables = [score(**form) for form in forms]
        refitted = fit(net, data, likelihood="categorical", samples="exact")
        return tables, score(top_k=3).values, self_influence(net, refitted, data)

    agree(work(place(copy.deepcopy(net), device)), work(net), tolerance)


@pytest.mark.parametrize("positions", [(), (2,)])
def test_an_index_is_built_and_read_on_either_device(
    positions, device, tolerance, tmp_path, monkeypatch
):
    monkeypatch.setattr(codes, "_MAX_PRODUCTS", 0)  # The queries are then cut to a low rank.
    net, curvature, examples, data = problem(positions)
    nets = copy.deepcopy(net).to(device), net
    indexes = [build(tmp_path / str(n), each, curvature, data) for n, each in enumerate(nets)]
    scores = [[influence(n, curvature, data[:1], index) for n in nets] for index in indexes]
    for on_device, on_cpu in scores:
        agree(on_device, on_cpu, tolerance)
    agree(*scores, 0.1)  # Rounding may flip the sign that is stored for a coordinate near zero.
    assert len(build(tmp_path / "1", nets[0], curvature, data)) == 24
    rescored = influence(nets[0], curvature, data[:1], indexes[1], top_k=24, rescore=examples)
    agree(rescored.values, influence(net, curvature, data[:1], data, top_k=24).values, tolerance)


@pytest.mark.parametrize("size", [50, 8192])
@pytest.mark.parametrize("positions", [(), (2,)])
def test_appending_and_self_influence(positions, size, device, tmp_path):
    net = nn.Sequential(nn.Linear(30, 30), nn.Tanh(), nn.Linear(30, 3))
    data = batched(20, torch.randn(40, *positions, 30), torch.randint(3, (40, *positions)))
    curvature, moved = fit(net, data, likelihood="categorical"), copy.deepcopy(net).to(device)
    build(tmp_path, net, curvature, data, example_bytes=size)
    index = build(tmp_path, moved, curvature, data, append=True)
    agree(*self_influence(moved, curvature, index).chunk(2), 0.1)
    agree(*influence(moved, curvature, data[:1], index).chunk(2, 1), 0.1)


@pytest.mark.parametrize("join", [torch.mean, torch.sum])
def test_a_scalar_loss_and_the_building_blocks(join, device, tolerance):
    data, v = [(torch.randn(12, 5), torch.randint(3, (12,)))] * 2, torch.randn(59)

    def work(net):
        weight = net[0].bias.new_tensor([1.0, 2, 3])
        plain = fit(net, data, lambda *both: join(squared(*both)), method="kfac")
        weighted = fit(net, data, nn.CrossEntropyLoss(weight), method="kfac")
        diagonal = list(plain.diagonal().values())
        return plain.apply(torch.square, v), diagonal, weighted.trace()

    agree(*on_both(mlp(), device, work), tolerance)


def test_the_last_layers_shortcut_follows_the_net(device, tolerance):
    net, _, examples, data = problem(())
    laplace, x = Laplace(net, data, "categorical", only="4"), examples.tensors[0]
    expected = [laplace.predict(x) for _ in range(2)]
    net.to(device)
    agree([laplace.predict(x) for _ in range(2)], expected, tolerance)


@pytest.mark.parametrize("place", [nn.Module.to, in_two_places])
@pytest.mark.parametrize("likelihood", ["categorical", "bernoulli", "gaussian"])
def test_laplace(likelihood, place, device, tolerance):
    net, x = mlp(), torch.randn(36, 5)
    y = x[:, :3].argmax(1) if likelihood == "categorical" else (x[:, :3] > 0).to(x.dtype)
    data = batched(12, x, y)

    def work(net):
        laplace = Laplace(net, data[:1], likelihood).update(data[1:2]).tune()
        found = [laplace.predict(x), laplace.covariance(x[:3]), laplace.log_evidence()]
        laplace.tune(data[2:], per_layer=True)
        return found, laplace.moments(x), laplace.sample(2, seeded(0))

    agree(work(place(copy.deepcopy(net), device)), work(net), max(tolerance, 1e-3))


def test_saved_tools_are_on_the_cpu_and_load_anywhere(device):
    net, _, examples, data = problem()
    x, twin = examples.tensors[0], copy.deepcopy(net)
    laplace = Laplace(net.to(device), data, "categorical").tune()
    expected, here = laplace.predict(x), devices_in(list(net.parameters()))
    assert devices_in([laplace.state_dict(), laplace.curvature.state_dict()]) == {CPU}
    for map_location in CPU, device:
        state = through_a_file(laplace.state_dict(), map_location)
        for target in net, twin:
            loaded = ekfac.Laplace.from_state_dict(target, state)
            assert devices_in(loaded.curvature.trace()) == devices_in(list(target.parameters()))
            agree(loaded.predict(x), expected, 1e-3)
        agree(through_a_file(laplace, map_location, weights_only=False).predict(x), expected, 1e-3)
    for copied in copy.deepcopy(laplace).curvature, copy.deepcopy(laplace.curvature):
        assert devices_in(copied.trace()) == here
    net.cpu()
    agree(laplace.predict(x), expected, 1e-3)


def test_the_callers_autocast_changes_nothing(device):
    net, _, examples, data = problem()
    net.to(device)

    def work():
        laplace = Laplace(net, data, "categorical")
        return laplace.predict(examples.tensors[0]), self_influence(net, laplace.curvature, data)

    with torch.autocast(device.type, torch.bfloat16):
        inside = work()
    agree(inside, work(), 1e-5)


class Unrepeatable(torch.autograd.Function):
    """The identity, whose gradient is off by up to 3% in each entry, differently each time.

    That is what flash attention's atomic sums come to, in bfloat16, through a deep net. In float32
    it is off by up to 1%, as if only the attention were in bfloat16.
    """

    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        draws = torch.rand(gradient.shape, generator=seeded(random.getrandbits(32)))
        most = 0.03 if gradient.dtype == torch.bfloat16 else 0.01
        return gradient * (1 + most * (2 * draws - 1)).to(gradient)


@pytest.mark.parametrize("size", [2, 3, 12])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_backward_pass_that_does_not_repeat_is_scored(dtype, size, device, tmp_path):
    """Yet a net in which each example leaks 5% into the next one is still refused."""

    def forward(net, x):
        hidden = Unrepeatable.apply(net.first(x.flatten(0, 1))).view(len(x), -1).tanh()
        return net.last(hidden + net.leak * hidden.roll(1, 0))

    random.seed(0)
    twin = Wired(forward, first=nn.Linear(5, 8), last=nn.Linear(16, 3))
    twin.leak, x, y = 0, torch.randn(24, 2, 5).to(dtype), torch.randint(3, (24,))
    net, data = copy.deepcopy(twin).to(device, dtype), batched(size, x, y)
    curvature = fit(net, data, likelihood="categorical")
    expected = self_influence(twin, curvature, batched(1, x.float(), y))
    agree(self_influence(net, curvature, data), expected, 0.1)
    for _ in range(2):  # The second call checks the last batch against its records.
        index = build(tmp_path, net, curvature, data)
    influence(net, curvature, data[:1], index, top_k=2, rescore=TensorDataset(x, y))
    net.leak = 0.05
    with pytest.raises(ValueError, match="cannot be told apart"):
        self_influence(net, curvature, data, partial(F.cross_entropy, reduction="none"))
