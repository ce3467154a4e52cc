"""Scenarios that run on every rank of a gloo group. Each checks itself against one process."""

import copy
import errno
import math
import os
import sys
import time
import traceback
import warnings
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from functools import cache, partial
from unittest import mock

import pytest
import released
import tensor_parallel
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from scoring import batched, sequence_problem, transformer
from support import EPS, METHODS, Wired, assert_same_state, close, data, loss_of, mlp, named
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ExponentialLR
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    SequentialSampler,
    TensorDataset,
)

from benchmarks.tools.counting import Counter
from ekfac import EKFAC, KFAC, Index, Laplace, fit, influence, self_influence
from ekfac.curvature.index.files import RecordFile
from ekfac.distributed import waiting
from ekfac.distributed.shards import local
from ekfac.messages import EkfacWarning, NumericalWarning
from ekfac.optim import SGLD, AutoKFAC
from ekfac.precondition.states import automatic

EXAMPLES = 24
MODES = METHODS | {
    "kfac-sua-normalised": partial(KFAC, eps=EPS, sua=True, constraint_norm=True),
    "ekfac-sua-clipped": partial(EKFAC, eps=EPS, sua=True, max_fisher_norm=0.1, stats_freq=2),
    "ekfac-norms-diagonal": partial(EKFAC, eps=EPS, include=nn.LayerNorm, max_factor_dim=4),
    "ekfac-likelihood": partial(EKFAC, eps=EPS, likelihood=lambda y: len(y) * loss_of(y)),
    "kfac-sharded": partial(METHODS["kfac-running"], shard_state=True, max_fisher_norm=0.1),
    "ra-sharded": partial(METHODS["ekfac-ra"], shard_state=True),
    "kfac-auto-norms": partial(METHODS["kfac-auto"], include=nn.LayerNorm),
    "ekfac-auto-sharded": partial(METHODS["ekfac-auto"], shard_state=True),
    "auto": AutoKFAC,
    "auto-sharded": partial(AutoKFAC, shard_state=True, steps_per_epoch=4),
    "auto-bare": lambda net, **options: AutoKFAC(net.parameters(), **options),
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(2, 4, 2)
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.head = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2))

    def forward(self, x):
        x = self.conv(x).tanh().mT
        return self.head(x + self.attention(x, x, x)[0]) * 1


def mine(x):
    """This rank's share. The shares are uneven."""
    return x.tensor_split([5, 16, 20][: dist.get_world_size() - 1])[dist.get_rank()]


def full(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights(net):
    return torch.cat([full(p.detach()).flatten() for p in net.parameters()])


@cache
def mesh_of(*sizes):
    names = ("replicate", "shard")[-len(sizes) :]
    return init_device_mesh("cpu", sizes, mesh_dim_names=names)


def shard(net, hybrid=False):
    mesh = mesh_of(*(2, dist.get_world_size() // 2) if hybrid else (dist.get_world_size(),))
    for module in (*net.children(), net):
        fully_shard(module, mesh=mesh)
    return net


@contextmanager
def without_sync(model):
    if isinstance(model, DistributedDataParallel):
        with model.no_sync():
            yield
    else:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)


def finish_step(net, stepper):
    stepper.step()
    if not isinstance(stepper, torch.optim.Optimizer):
        torch.optim.SGD(net.parameters(), 1e-3).step()


def run_alone(net, stepper, batches):
    for x in batches:
        net.zero_grad()
        loss_of(net(x)).backward()
        finish_step(net, stepper)
    return weights(net)


def run_together(model, stepper, batches, parts=1, set_to_none=True):
    for x in batches:
        model.zero_grad(set_to_none)
        for index, part in enumerate(mine(x).tensor_split(parts)):
            with without_sync(model) if index < parts - 1 else nullcontext():
                (loss_of(model(part)) * len(part) * dist.get_world_size() / len(x)).backward()
        finish_step(model, stepper)
    return weights(model)


def assert_same_on_all_ranks(tensor):
    copies = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(copies, tensor)
    assert all(torch.equal(other, tensor) for other in copies)


def setup(mode, wrap, net=None):
    """The wrapped model and its stepper, and a twin pair that runs alone."""
    net = net or Net()
    twin = copy.deepcopy(net)
    model = wrap(net)
    return model, MODES[mode](net), twin, MODES[mode](twin, process_group=False)


WRAPS = {"ddp": partial(DistributedDataParallel, gradient_as_bucket_view=True), "fsdp": shard}


def equals_one_process(mode, wrap, parts, folder):
    model, stepper, *alone = setup(mode, WRAPS[wrap])
    batches = data(EXAMPLES, 2, 5)
    result = run_together(model, stepper, batches, parts, set_to_none=mode != "kfac")
    close(result, run_alone(*alone, batches))
    assert_same_on_all_ranks(result)


def the_owner_alone_keeps_the_state(mode, hybrid, folder):
    model, stepper, *alone = setup(mode, partial(shard, hybrid=hybrid))
    batches = data(EXAMPLES, 2, 5)
    close(run_together(model, stepper, batches), run_alone(*alone, batches))
    keepers = torch.tensor([bool(data.tensors) for data in stepper._estimator.data.values()]).long()
    dist.all_reduce(keepers)
    assert keepers.tolist() == [1] * 6
    close(*(each.curvature().logdet(0.1) for each in (stepper, alone[1])))


def autokfacs_state_is_sharded(wrap, folder):
    """It has a wide side, and several stacks with fewer matrices than there are ranks."""
    net = nn.Sequential(
        nn.Linear(5, 72), nn.Tanh(), nn.Linear(72, 72), nn.Tanh(), nn.Linear(72, 12)
    )
    wraps = WRAPS | {"hsdp": partial(shard, hybrid=True)}
    model, stepper, *alone = setup("auto-sharded" if wrap == "ddp" else "auto", wraps[wrap], net)
    batches = data(EXAMPLES, 5, steps=7)
    close(run_together(model, stepper, batches), run_alone(*alone, batches))

    def held(optimizer):
        items = (item for entry in optimizer.state.values() for item in entry.items())
        names = ("left", "right") if wrap == "ddp" else ("",)
        return sum(local(t).numel() for k, t in items if k.startswith(names) and k != "rule")

    assert held(stepper) < 1.1 * held(alone[1]) / (2 if wrap == "hsdp" else dist.get_world_size())
    stepper.load_state_dict(state := stepper.state_dict())
    if wrap == "ddp":  # whose state is gathered, and so loads anywhere
        alone[1].load_state_dict(state)
    close(run_together(model, stepper, batches), run_alone(*alone, batches))


def another_ranks_shards_are_refused(folder):
    model, stepper, *_ = setup("auto", shard)
    run_together(model, stepper, data(EXAMPLES, 2, 5))
    torch.save(stepper.state_dict(), folder / f"shards-{dist.get_rank()}.pt")
    dist.barrier()
    for rank in range(2):
        saved = torch.load(folder / f"shards-{rank}.pt", weights_only=True)
        mine = rank == dist.get_rank()
        with nullcontext() if mine else pytest.raises(ValueError, match="full_state_dict=True"):
            stepper.load_state_dict(saved)


def autokfac_runs_no_collective_under_ddp(mode, folder):
    """So ranks may have uneven inputs under join(), and one may train something alone."""
    model, stepper, *_ = setup(mode, DistributedDataParallel)
    with model.join():
        for x in data(EXAMPLES, 2, 5, steps=3 + 2 * dist.get_rank()):
            model.zero_grad()
            loss_of(model(mine(x))).backward()
            stepper.step()
    assert_same_on_all_ranks(weights(model))
    if dist.get_rank() == 0:
        run_alone(probe := mlp(), optimizer := MODES[mode](probe), data(8, 5))
        assert optimizer.stats()["steps"] == optimizer.state_dict()["state"][0]["step"] == 4
    dist.barrier()


def a_released_checkpoint_under_fsdp2(form, folder):
    """The folder is converted as the changelog says, and every rank loads the whole state."""
    unpacked = folder / f"released-{form}-{dist.get_world_size()}-{dist.get_rank()}"
    saved, twin = released.converted_checkpoint(unpacked, form), released.small()
    twin.load_state_dict(saved["model"])
    alone, stepper = AutoKFAC(twin), AutoKFAC(net := shard_whole(twin))
    for optimizer in (alone, stepper):
        optimizer.load_state_dict(saved["optimizer"])
    batches = data(EXAMPLES, 2, 4, 4)
    close(run_together(net, stepper, batches), run_alone(twin, alone, batches), 1e-6)
    for optimizer in (alone, stepper):
        optimizer.eval()
    close(weights(net), weights(twin), 1e-6)


def zero_redundancy(folder):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    alike = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(dist.get_world_size())))
    for net in mlp(), alike:
        sampler = ZeroRedundancyOptimizer(net.parameters(), SGLD, lr=1e-3, num_data=100)
        with pytest.raises(ValueError, match="ZeroRedundancyOptimizer"):
            sampler.step()
    twin, batches = copy.deepcopy(net := mlp()), data(EXAMPLES, 5)
    stepper = ZeroRedundancyOptimizer(net.parameters(), AutoKFAC, lr=1e-3)
    # Each rank measures the trust region and the noise on its own share of the parameters. So the
    # twin has an optimiser for each share.
    names = {parameter: name for name, parameter in net.named_parameters()}
    shares = [None] * dist.get_world_size()
    dist.all_gather_object(shares, [names[p] for p in stepper.optim.param_groups[0]["params"]])
    optimizers = [AutoKFAC(map(twin.get_parameter, share), lr=1e-3) for share in shares]
    for x in batches:
        twin.zero_grad()
        loss_of(twin(x)).backward()
        for optimizer in optimizers:
            optimizer.step()
    close(run_together(DistributedDataParallel(net), stepper, batches), weights(twin))


def zero_redundancy_resumes(folder):
    """With two groups and a schedule, from between two refreshes."""
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def build(net):
        parameters = list(net.parameters())
        groups = [{"params": parameters[:4]}, {"params": parameters[4:], "lr": 3e-4}]
        optimizer = ZeroRedundancyOptimizer(groups, AutoKFAC, lr=1e-3)
        return DistributedDataParallel(net), optimizer, ExponentialLR(optimizer, 0.9)

    def train(model, optimizer, schedule, batches):
        for x in batches:
            run_together(model, optimizer, [x])
            schedule.step()
        return weights(model)

    first, batches = build(Net()), data(EXAMPLES, 2, 5, steps=20)
    train(*first, batches[:10])
    first[1].consolidate_state_dict()
    if dist.get_rank() == 0:
        torch.save([part.state_dict() for part in first], folder / "zero.pt")
    dist.barrier()
    resumed = build(Net())
    for part, state in zip(resumed, torch.load(folder / "zero.pt", weights_only=True), strict=True):
        part.load_state_dict(state)
    close(train(*resumed, batches[10:]), train(*first, batches[10:]), 0)


def rank_zero_saves_alone_under_ddp(mode, folder):
    model, stepper, twin, alone = setup(mode, DistributedDataParallel)
    batches = data(EXAMPLES, 2, 5)
    run_together(model, stepper, batches[:2])
    if dist.get_rank() == 0:
        twin.load_state_dict(model.module.state_dict())
        alone.load_state_dict(stepper.state_dict())
    result = run_together(model, stepper, batches[2:])
    if dist.get_rank() == 0:
        close(result, run_alone(twin, alone, batches[2:]))


def gradients_that_are_averaged_afterwards(folder):
    net, stepper, *alone = setup("kfac", lambda net: net)
    batches = data(EXAMPLES, 2, 5)
    for x in batches:
        net.zero_grad()
        (loss_of(net(mine(x))) * len(mine(x)) * dist.get_world_size() / len(x)).backward()
        stepper.step()
        for parameter in net.parameters():
            dist.all_reduce(parameter.grad)
        torch.optim.SGD(net.parameters(), 1e-3 / dist.get_world_size()).step()
    close(weights(net), run_alone(*alone, batches))


def an_error_on_one_rank(mode, where, folder):
    model, stepper, *_ = setup(mode, shard)
    broken = mock.patch(where, side_effect=MemoryError) if dist.get_rank() == 1 else nullcontext()
    with broken, pytest.raises(MemoryError if dist.get_rank() == 1 else RuntimeError):
        run_together(model, stepper, data(EXAMPLES, 2, 5, steps=1))


FORMS = {
    "sharded": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
    "flattened": {"flatten_optimizer_state_dict": True},
}


def every_form_of_checkpoint(kind, form, folder):
    """With a frozen layer. Two ranks save, and any number resumes."""
    batches, path = data(EXAMPLES, 2, 5), folder / f"{kind}-{form}"
    original, options = Net(), StateDictOptions(**FORMS[form])
    original.head[0].requires_grad_(False)

    def build(wrap, **group):
        net = wrap(copy.deepcopy(original))
        if kind == "auto":
            return net, AutoKFAC(net, **group)
        seeded = torch.Generator().manual_seed(0)
        return net, SGLD(
            net.parameters(), 1e-4, 99, preconditioner=KFAC(net, **group), generator=seeded
        )

    if dist.get_world_size() == 2:
        run_together(*(saving := build(shard)), batches[:2])
        state = get_optimizer_state_dict(*saving, options=options)
        if not options.full_state_dict:
            dcp.save({"optimizer": state}, checkpoint_id=path)
        elif dist.get_rank() == 0:
            torch.save(state, path)
        dist.barrier()
    alone = build(lambda net: net, process_group=False)
    run_alone(*alone, batches[:2])
    original.load_state_dict(alone[0].state_dict())
    resumed = build(shard)
    if options.full_state_dict:
        state = (
            {} if form == "broadcast" and dist.get_rank() else torch.load(path, weights_only=True)
        )
    else:
        state = {"optimizer": get_optimizer_state_dict(*resumed, options=options)}
        dcp.load(state, checkpoint_id=path)
        state = state["optimizer"]
    set_optimizer_state_dict(*resumed, state, options=options)
    close(run_together(*resumed, batches[2:]), run_alone(*alone, batches[2:]))


def shard_whole(net):
    return fully_shard(copy.deepcopy(net), mesh=mesh_of(dist.get_world_size()))


def discarded_passes_and_late_sharding(root_only, folder):
    net, batches = Net(), data(EXAMPLES, 2, 5)
    twin, stepper = copy.deepcopy(net), KFAC(net, EPS)
    if root_only:  # whose last gradients are reduced only as backward ends
        fully_shard(net, mesh=mesh_of(dist.get_world_size()))
    else:
        shard(net)
    for index, x in enumerate(batches):
        loss_of(net(-x)).backward()
        run_together(net, stepper, [x], set_to_none=bool(index % 2))
    close(weights(net), run_alone(twin, KFAC(twin, EPS, process_group=False), batches))


def validation_leaves_the_root_gathered(mode, folder):
    """Only the root is sharded, and a pass with no backward leaves it showing other parameters."""
    mesh = mesh_of(dist.get_world_size())
    model, stepper, *alone = setup(mode, partial(fully_shard, mesh=mesh))
    batches = data(EXAMPLES, 2, 5)

    @torch.no_grad()
    def validate():
        model(batches[0])

    for x in batches:
        before = stepper.state_dict(), stepper.summary()
        validate()
        assert_same_state(stepper.state_dict(), before[0])
        validate()
        assert stepper.summary() == before[1]
        model.zero_grad()
        (loss_of(model(mine(x))) * len(mine(x)) * dist.get_world_size() / len(x)).backward()
        validate()
        finish_step(model, stepper)
    close(weights(model), run_alone(*alone, batches))


def averaged_weights(wrap, dtype, folder):
    """The means equal one process's. Evaluating, and saving meanwhile, change nothing."""
    net, batches = Net().to(dtype), [x.to(dtype) for x in data(EXAMPLES, 2, 5, steps=12)]
    model, stepper, twin, alone = setup("auto", WRAPS[wrap], net)
    before = run_together(model, stepper, batches)
    state = stepper.state_dict()
    with torch.no_grad():
        model(batches[0])
    stepper.eval()
    assert not torch.equal(weights(model), before)
    if dtype == torch.float64:
        run_alone(twin, alone, batches)
        alone.eval()
        with torch.no_grad():
            close(model(batches[0]), twin(batches[0]))
        close(stepper.stats(), alone.stats())
    stepper.load_state_dict(stepper.state_dict())
    stepper.train()
    close(weights(model), before, 0)
    assert_same_state(stepper.state_dict(), state)


def an_edit_of_one_shard(when, folder):
    """The ranks that hold none of it must start their means again too."""
    batches = data(EXAMPLES, 2, 5, steps=24)
    model, stepper, twin, alone = setup("auto", shard)
    for net, optimizer, run in (model, stepper, run_together), (twin, alone, run_alone):
        run(net, optimizer, batches[:12])
        if when == "evaluating":
            optimizer.eval()
        weight = net.conv.weight.detach()
        if net is twin or dist.get_rank() == 0:
            (weight if net is twin else weight.to_local())[0, 0, 0] = 0.5
        optimizer.train()
        run(net, optimizer, batches[12 : 24 if when != "last" else 12])
        optimizer.eval()
    close(weights(model), weights(twin))


def batch_norm_under_ddp(folder):
    """DDP overwrites the other ranks' statistics as a validation starts. That is no edit."""
    net = nn.Sequential(mlp(), nn.BatchNorm1d(3))
    model, stepper, *_ = setup("auto", DistributedDataParallel, net)
    for _ in range(2):
        before = run_together(model, stepper, data(EXAMPLES, 5, steps=12))
        stepper.eval()
        with torch.no_grad():
            model.eval()(torch.randn(4, 5))
        assert not torch.equal(weights(model), before)
        assert_same_on_all_ranks(weights(model))
        stepper.train()
        close(weights(model.train()), before, 0)


def hugging_face_and_a_sharded_state(folder):
    """It is refused at once, and each cure that needs no GPU works."""
    from transformers import Trainer, TrainingArguments

    from ekfac.integrations.transformers import use_autokfac

    def train(shard_state, **given):
        net = Wired(lambda net, x: {"loss": loss_of(net.body(x))}, body=mlp())
        fixed = {"use_cpu": True, "remove_unused_columns": False, "disable_tqdm": True}
        arguments = TrainingArguments(
            folder / "trainer", max_steps=4, save_steps=2, ddp_backend="gloo", **fixed, **given
        )
        chosen = AutoKFAC, {"shard_state": shard_state}
        examples = [{"x": x} for x in data(5, steps=64)]
        trainer = Trainer(net, arguments, train_dataset=examples, optimizer_cls_and_kwargs=chosen)
        use_autokfac(trainer).train()
        assert_same_on_all_ranks(weights(net))

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    launcher = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, launcher, MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1"):
        with pytest.raises(ValueError, match="shard_state=True"):
            train(True)
        train(True, save_only_model=True)
        train(None)


def summed_loss(folder):
    net, batches = mlp(), data(EXAMPLES, 5)
    twin, model = copy.deepcopy(net), DistributedDataParallel(net)
    stepper = EKFAC(net, EPS, ra=True, loss_reduction="sum")
    for x in batches:
        net.zero_grad()
        (loss_of(model(mine(x))) * len(mine(x))).backward()
        stepper.step()
        torch.optim.SGD(net.parameters(), 1e-3 * dist.get_world_size() / len(x)).step()
    close(weights(net), run_alone(twin, EKFAC(twin, EPS, ra=True, process_group=False), batches))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.expert, self.unused = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, x):
        hidden, chosen = self.trunk(x), x[:, 0] > 0
        if chosen.any():
            hidden = hidden.index_put((chosen,), self.expert(hidden[chosen].tanh()))
        return hidden


def a_layer_on_one_rank(mode, folder):
    wrap = partial(DistributedDataParallel, find_unused_parameters=True)
    model, stepper, *alone = setup(mode, wrap, Routed())
    batches = data(EXAMPLES, 3)
    for x in batches:
        x[:, 0] = x[:, 0].abs() * torch.where(torch.arange(EXAMPLES) < 5, 1, -1)
    close(run_together(model, stepper, batches), run_alone(*alone, batches))


def a_nan_on_one_rank(mode, wrap, folder):
    model, stepper, *alone = setup(mode, WRAPS[wrap])
    batches = data(EXAMPLES, 2, 5)
    for x in batches:
        model.zero_grad()
        loss_of(model(mine(x))).backward()
        if dist.get_rank() == 1:
            gradient = next(model.parameters()).grad
            (gradient.to_local() if wrap == "fsdp" else gradient).fill_(math.nan)
        stepper.step()
        run_together(model, stepper, [x])
    close(weights(model), run_alone(*alone, batches))


def a_failure_on_one_rank(folder):
    model, stepper, *_ = setup("ekfac", DistributedDataParallel)
    broken = mock.patch("torch.linalg.eigh", side_effect=torch.linalg.LinAlgError)
    with broken if dist.get_rank() == 1 else nullcontext(), pytest.warns(RuntimeWarning):
        result = run_together(model, stepper, data(EXAMPLES, 2, 5))
    assert result.isfinite().all()
    assert_same_on_all_ranks(result)


def collectives_are_few_and_outside_hooks(folder):
    model, stepper, *_ = setup("kfac", DistributedDataParallel)
    run_together(model, stepper, data(EXAMPLES, 2, 5, steps=2))
    for x, expected in zip(data(EXAMPLES, 2, 5), (5, 2), strict=False):
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            model.zero_grad()
            loss_of(model(mine(x))).backward()
            assert reduce.call_count == 0
            stepper.step()
        assert reduce.call_count == expected
    assert reduce.call_args.args[0].numel() < 30


def sharded_as_accelerate_does(mode, folder):
    """Accelerate makes the optimiser first, shards the net, and swaps the groups' parameters."""
    net, batches = Net(), data(EXAMPLES, 2, 5)
    twin, stepper = copy.deepcopy(net), MODES[mode](net)
    stepper.load_state_dict(stepper.state_dict())
    stepper.param_groups[0]["params"] = list(shard(net).parameters())
    close(
        run_together(net, stepper, batches),
        run_alone(twin, AutoKFAC(twin), batches),
    )
    assert len(stepper.state_dict()["state"]) == len(stepper.state)


def ranks_that_differ(folder):
    for options, name in [({"eps": 0.5}, "eps"), ({"skip": "2"}, "layer '2'")]:
        stepper = KFAC(mlp(), **options if dist.get_rank() == 1 else {})
        with pytest.raises(RuntimeError, match=f"ranks differ in .*{name}"):
            stepper.step()


def other_parallelism_is_refused(folder):
    with warnings.catch_warnings(action="ignore"):
        wrapped = FullyShardedDataParallel(
            mlp(), device_id=torch.device("cpu"), use_orig_params=True
        )
    for net in (wrapped, wrapped.module):
        with pytest.raises(ValueError, match="fully_shard"):
            KFAC(net)
    mesh = mesh_of(dist.get_world_size())
    net = parallelize_module(nn.Sequential(nn.Linear(5, 6)), mesh, {"0": ColwiseParallel()})
    with pytest.raises(RuntimeError, match="tensor parallel"), KFAC(net):
        net(torch.randn(4, 5))


def checkpoints(mode, folder):
    """Two ranks save after three steps. Any number of ranks resumes."""
    batches, path = data(EXAMPLES, 2, 5, steps=6), folder / mode
    original = Net()
    model, stepper, twin, alone = setup(mode, shard, copy.deepcopy(original))

    def state_of(model, stepper):
        return get_optimizer_state_dict(model, stepper) if mode == "auto" else stepper.state_dict()

    if dist.get_world_size() == 2:
        run_together(model, stepper, batches[:3])
        dcp.save({"stepper": state_of(model, stepper)}, checkpoint_id=path)
        state = stepper.state_dict()
        if dist.get_rank() == 0:
            torch.save(state, path / "rank0.pt")
        dist.barrier()
    run_alone(twin, alone, batches[:3])
    # AutoKFAC's own state has shards, so a whole one comes from a lone process.
    whole = alone.state_dict() if mode == "auto" else torch.load(path / "rank0.pt")
    original.load_state_dict(twin.state_dict())
    expected = run_alone(twin, alone, batches[3:])
    for distributed in (True, False):
        model, stepper, *_ = setup(mode, shard, copy.deepcopy(original))
        if distributed:
            state = {"stepper": state_of(model, stepper)}
            dcp.load(state, checkpoint_id=path)
        else:
            state = {"stepper": whole}
        if distributed and mode == "auto":
            set_optimizer_state_dict(model, stepper, state["stepper"])
        else:
            stepper.load_state_dict(state["stepper"])
        close(run_together(model, stepper, batches[3:]), expected)


def a_long_run_with_groups_and_changes(wrap, folder):
    """With a bad batch between refreshes, and a layer that is frozen and thawed."""
    net, batches, results = Net(), data(EXAMPLES, 2, 5, steps=14), []
    batches[6] = batches[6] * math.nan
    for is_alone in (False, True):
        model = copy.deepcopy(net) if is_alone else WRAPS[wrap](copy.deepcopy(net))
        parameters = list(model.parameters())
        groups = [{"params": parameters[:3], "weight_decay": 1.0}, {"params": parameters[3:]}]
        stepper = AutoKFAC(model, params=groups, process_group=False if is_alone else None)
        for index, x in enumerate(batches):
            parameters[0].requires_grad_(wrap == "ddp" or index not in (9, 10))
            (run_alone if is_alone else run_together)(model, stepper, [x])
            if not is_alone and wrap == "ddp" and dist.get_rank() == 0:
                stepper.state_dict()  # which must not put this rank out of step
        results.append((weights(model), stepper.stats()))
    close(*results, 1e-7)


def an_ordinary_step_reads_nothing_back(wrap, folder):
    model, stepper, *_ = setup("auto", WRAPS[wrap])
    run_together(model, stepper, data(EXAMPLES, 2, 5, steps=6))
    with Counter("cpu") as counter:
        stepper.step()
    assert counter.kernels
    assert not counter.waits


def a_compiled_step(wrap, folder):
    model, stepper, *alone = setup("auto", WRAPS[wrap])
    stepper.step, batches = torch.compile(stepper.step, backend="eager"), data(EXAMPLES, 2, 5)
    close(run_together(model, stepper, batches), run_alone(*alone, batches))


def autokfac_on_gradients_that_differ(folder):
    """Each rank solves for its own."""
    net, stepper, *_ = setup("auto", lambda net: net)
    for x in data(EXAMPLES, 2, 5, steps=6):
        before = weights(net)
        change = run_alone(net, stepper, [mine(x)]) - before
        assert change @ torch.cat([p.grad.flatten() for p in net.parameters()]) < 0
    copies = [None] * dist.get_world_size()
    dist.all_gather_object(copies, net.conv.weight.detach())
    assert not torch.allclose(*copies)


def norm_control_in_half_precision(folder):
    net = Net().bfloat16()
    model, batches = DistributedDataParallel(net), [x.bfloat16() for x in data(EXAMPLES, 2, 5)]
    assert_same_on_all_ranks(run_together(model, KFAC(net, max_fisher_norm=0.1), batches))
    model, stepper, *_ = setup("kfac-sharded", DistributedDataParallel, Net().bfloat16())
    assert_same_on_all_ranks(run_together(model, stepper, batches))


def sgld(wrap, folder):
    model, preconditioner, twin, alone = setup("ekfac-ra", WRAPS[wrap])
    samplers = [
        SGLD(
            net.parameters(),
            1e-4,
            1000,
            preconditioner=p,
            generator=torch.Generator().manual_seed(seed),
        )
        for net, p, seed in [(model, preconditioner, dist.get_rank()), (twin, alone, 0)]
    ]
    batches = data(EXAMPLES, 2, 5)
    close(run_together(model, samplers[0], batches), run_alone(twin, samplers[1], batches))


def fit_on_shares(wrap, folder):
    net, (x,) = Net(), data(EXAMPLES, 2, 5, steps=1)
    v = {name: torch.randn_like(p) for name, p in net.named_parameters()}
    options = {"loss_fn": lambda output, _: loss_of(output), "progress": False}
    expected = fit(net, [(x, None)], process_group=False, **options).solve(v, EPS)
    model, parts = WRAPS[wrap](net), mine(x).split(4)
    close(fit(model, [(part, None) for part in parts], **options).solve(v, EPS), expected)
    assert all(p.grad is None for p in model.parameters())


def scores_on_shares(folder):
    from accelerate.data_loader import BatchSamplerShard

    net, (x, y) = mlp(), data(EXAMPLES - 1, 5, steps=2)
    data_set, alone = TensorDataset(x, y[:, :3]), {"process_group": False, "progress": False}
    whole, queries = DataLoader(data_set, 8), [data_set[:3]]
    laplace = Laplace(net, whole, "gaussian", **alone)
    expected = influence(net, laplace.curvature, queries, whole, **alone)
    in_turn = [(mine(x), mine(y[:, :3]))]
    ranks = dist.get_world_size(), dist.get_rank()
    by_batch = BatchSamplerShard(BatchSampler(SequentialSampler(data_set), 5, False), *ranks)
    for share in (
        in_turn,
        DataLoader(data_set, 4, sampler=DistributedSampler(data_set)),
        DataLoader(data_set, batch_sampler=by_batch),  # as Accelerate shares a loader out
    ):
        score = partial(influence, net, laplace.curvature, queries, share, progress=False)
        close(score(query_chunk=2), expected)
        close(tuple(score(top_k=EXAMPLES)), tuple(expected.topk(EXAMPLES - 1)))
        own = self_influence(net, laplace.curvature, share, progress=False)
        close(own[:3], expected.diagonal())
    shared = Laplace(net, in_turn, "gaussian", progress=False)
    close(shared.log_evidence(), laplace.log_evidence())
    close(shared.update(in_turn).tune().predict(x), laplace.update(whole).tune().predict(x), 1e-5)
    classifier = Laplace(net, [(mine(x), mine(y[:, :3].argmax(1)))], "categorical", progress=False)
    assert_same_on_all_ranks(classifier.tune().predict(10 * x))
    with pytest.raises((ValueError, RuntimeError), match=r"targets of shape|another rank"):
        self_influence(
            net, laplace.curvature, [(x, y)] if dist.get_rank() else queries, progress=False
        )


class Folding(nn.Module):
    """It has a layer with folded rows, and one that the loss does not reach."""

    def __init__(self, least=0):
        super().__init__()
        self.first, self.folded, self.aside = nn.Linear(3, 4), nn.Linear(4, 4), nn.Linear(4, 1)
        self.head, self.least = nn.Linear(4, 2), least

    def forward(self, x):
        hidden = self.first(x).tanh()
        assert len(x) >= self.least
        hidden = self.folded(hidden.flatten(0, 1)).view_as(hidden).tanh().mean(1)
        return {"logits": self.head(hidden), "aside": self.aside(hidden)}


def uneven_shares(*tensors):
    """The first rank has most batches, of many sizes, and any third rank has none."""
    batches = batched([10, 1, 0, 4, 9], *tensors)
    return batches, [batches[:4], batches[4:], []][dist.get_rank()]


def sharded_shares_equal_one_process(case, folder):
    net, (x,), y = Folding(), data(EXAMPLES, 2, 3, steps=1), torch.arange(EXAMPLES) % 2
    loss, fisher = None, {"likelihood": "categorical", "samples": "exact"}
    whole, share = uneven_shares(x, y)
    if case in ("loss", "uncut"):
        loss = fisher["loss_fn"] = lambda output, y: F.cross_entropy(output["logits"], y)
        del fisher["likelihood"], fisher["samples"]
    if case == "uncut":
        net.least, whole = 9, batched(12, x, y)
        share = whole[dist.get_rank() :][:1]
    elif case == "nan":
        x[12] = math.nan
    elif case == "language":
        net, tokens = transformer("LlamaForCausalLM"), torch.randint(11, (EXAMPLES, 3))
        whole, share = (
            [{"input_ids": t, "labels": t} for (t,) in part] for part in uneven_shares(tokens)
        )

    def results(net, data, **options):
        curvature = fit(net, data, progress=False, **fisher, **options)
        options |= {"progress": False, "loss_fn": loss}
        return [
            curvature.solve(torch.ones(curvature.shape[0]), EPS),
            self_influence(net, curvature, data, **options).nan_to_num(),
            influence(net, curvature, whole[:1], data, query_chunk=6, **options).nan_to_num(),
            *influence(net, curvature, whole[:1], data, top_k=3, **options),
        ]

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NumericalWarning)
        expected = results(net, whole, process_group=False)
        for layer in net.model.layers if case == "language" else ():
            fully_shard(layer, mesh=mesh_of(dist.get_world_size()))
        close(results(shard(net), share), expected)
    assert all(p.grad is None and isinstance(p, DTensor) for p in net.parameters())


def an_error_in_one_sharded_share(folder):
    net, (x,), y = shard(Folding()), data(EXAMPLES, 2, 3, steps=1), torch.arange(EXAMPLES) % 2
    _, share = uneven_shares(x, y)
    curvature = fit(net, share, likelihood="categorical", progress=False)
    expected = self_influence(net, curvature, share, progress=False)
    bad = [(x, y[:, None].expand(-1, 3))] * (dist.get_rank() == 1)
    with pytest.raises((ValueError, RuntimeError), match=r"targets of shape|another rank"):
        self_influence(net, curvature, share + bad, progress=False)
    close(self_influence(net, curvature, share, progress=False), expected)
    with pytest.raises(ValueError, match="cannot predict"):
        Laplace(net, share, "categorical", progress=False).moments(x)


def an_index_from_shares(wrap, kind, folder):
    net, curvature, data_set = sequence_problem()
    size, rank, queries = dist.get_world_size(), dist.get_rank(), [data_set[:5]]
    data_set, alone = TensorDataset(*data_set[:37]), {"process_group": False, "progress": False}
    path = folder / f"index-{wrap}-{kind}-{size}"
    own = Index.build(f"{path}-{rank}", net, curvature, [data_set[:]], **alone)
    exact = {"top_k": 4, "rescore": data_set, "by": "token", "normalize": True}
    forms = {}, {"top_k": 40, "by": "layer"}, exact
    expected = [influence(net, curvature, queries, own, **form, **alone) for form in forms]
    share = batched(3, *map(mine, data_set.tensors))
    if kind == "sampler":
        share = DataLoader(data_set, 3, sampler=DistributedSampler(data_set))
    model, write = WRAPS[wrap](copy.deepcopy(net)), RecordFile.write

    def filling(file, start, records):
        if rank == 1 and start > 5:
            raise OSError("No space left on device")
        write(file, start, records)

    with (
        mock.patch.object(RecordFile, "write", filling),
        pytest.raises((OSError, RuntimeError), match=r"No space|another rank"),
    ):
        Index.build(path, model, curvature, share, progress=False)
    if rank == 0:  # Any two would find each other's lock first.
        with pytest.raises(FileExistsError, match=f"by {size} ranks"):
            Index.build(path, net, curvature, queries, **alone)
    index = Index.build(path, model, curvature, share, progress=False)
    for form, result in zip(forms, expected, strict=True):
        for found in (
            influence(model, curvature, queries, index, progress=False, **form),
            influence(model, curvature, queries, Index(f"{path}-0"), progress=False, **form),
            influence(net, curvature, queries, index, **form, **alone),
        ):
            close(tuple(found), tuple(result))
    dist.barrier()

    def summed(logits, labels):
        return nn.functional.cross_entropy(logits.mT, labels, reduction="sum")

    # The ranks append to an index that one of them has built alone.
    longer = Index.build(f"{path}-0", model, curvature, share, summed, append=True, progress=False)
    close(influence(model, curvature, queries, longer, progress=False), expected[0].repeat(1, 2))
    found = self_influence(model, curvature, longer, progress=False)
    close(found, self_influence(net, curvature, index, **alone).repeat(2))


def labelled():
    return [(x, x[:, :3].argmax(1)) for x in data(8, 5)]


def stepped(net):
    run_alone(net, KFAC(net), data(8, 5))


def stepped_late(net):
    run_alone(net, stepper := KFAC(net), data(8, 5))
    return partial(run_alone, net, stepper, data(8, 5))


# Each takes a net, and returns a call that rank 1 will be late for.
WORK_ALONE = {
    "fit": lambda net: partial(fit, net, labelled(), F.cross_entropy, progress=False),
    "laplace": lambda net: partial(Laplace, net, labelled(), "categorical", progress=False),
    "first-step": lambda net: partial(stepped, net),
    "later-step": stepped_late,
}


@contextmanager
def quick_clock():
    """The warning comes after 0.75 seconds, in place of 30."""
    time.sleep(waiting._TICK)  # The background thread may be asleep for so long.
    dist.barrier()
    with mock.patch.multiple(waiting, _TICK=0.05, _TICKS_OF_SILENCE=100):
        yield


def a_rank_that_waits_says_for_whom(kind, folder):
    call, is_late = WORK_ALONE[kind](mlp()), dist.get_rank() == 1
    said = pytest.warns(EkfacWarning, match=r"for rank 1, .*process_group=False")
    with quick_clock(), nullcontext() if is_late else said:
        time.sleep(2.5 * is_late)
        call()


def shares_may_finish_after_the_groups_timeout(folder):
    """As NCCL's ten minutes would, this group's timeout ends a collective that waits."""

    def slowly(batches):
        for batch in batches:
            time.sleep(dist.get_rank())
            yield batch

    net, group = mlp(), dist.new_group(timeout=timedelta(seconds=2))
    options = {"method": "kfac", "progress": False, "process_group": group}
    expected = fit(net, labelled(), F.cross_entropy, **options).trace()
    with quick_clock(), warnings.catch_warnings(action="ignore"):
        close(fit(net, slowly(labelled()), F.cross_entropy, **options).trace(), expected)


def a_wait_that_times_out_names_the_way_to_work_alone(folder):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if dist.get_rank() == 0:
        with pytest.raises(RuntimeError, match="process_group=False"):
            fit(mlp(), labelled(), F.cross_entropy, progress=False, process_group=group)
    dist.barrier()


def only_rank_zero_looks_for_the_header(folder):
    """Over NFS, a file that a rank has looked for in vain stays missing for it."""
    net, curvature, data_set = sequence_problem()
    missing, stat = set(), os.stat

    def caching_stat(path, **options):
        if dist.get_rank() and str(path) in missing:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory", str(path))
        try:
            return stat(path, **options)
        except FileNotFoundError:
            missing.add(str(path))
            raise

    path = folder / "over-nfs"
    with mock.patch("os.stat", caching_stat):
        assert not path.exists()
        dist.barrier()
        index = Index.build(path, net, curvature, [data_set[:]], progress=False)
    assert len(index) == len(data_set) * dist.get_world_size()


SCENARIOS = (
    named(equals_one_process, MODES, WRAPS, [1])
    | named(equals_one_process, ("kfac", "ekfac", "ekfac-likelihood", "auto"), WRAPS, [2])
    | named(discarded_passes_and_late_sharding, (False, True))
    | named(validation_leaves_the_root_gathered, ("kfac", "auto"))
    | named(averaged_weights, WRAPS, (torch.float64, torch.bfloat16))
    | named(an_edit_of_one_shard, ("training", "evaluating", "last"))
    | named(batch_norm_under_ddp)
    | named(zero_redundancy)
    | named(zero_redundancy_resumes)
    | named(a_rank_that_waits_says_for_whom, WORK_ALONE)
    | named(shares_may_finish_after_the_groups_timeout)
    | named(a_wait_that_times_out_names_the_way_to_work_alone)
    | named(only_rank_zero_looks_for_the_header)
    | named(hugging_face_and_a_sharded_state)
    | named(summed_loss)
    | named(a_layer_on_one_rank, ("kfac", "ekfac", "auto"))
    | named(a_nan_on_one_rank, ("ekfac-ra", "auto-sharded"), WRAPS)
    | named(a_failure_on_one_rank)
    | named(collectives_are_few_and_outside_hooks)
    | named(ranks_that_differ)
    | named(sharded_as_accelerate_does, ("auto", "auto-bare"))
    | named(checkpoints, ("kfac-running", "ra-sharded", "auto"))
    | named(a_released_checkpoint_under_fsdp2, ("nested", "flattened"))
    | named(every_form_of_checkpoint, ("auto", "sgld"), FORMS)
    | named(the_owner_alone_keeps_the_state, ["kfac-sharded"], [False])
    | named(autokfacs_state_is_sharded, WRAPS)
    | named(autokfac_runs_no_collective_under_ddp, ("auto", "auto-bare"))
    | named(rank_zero_saves_alone_under_ddp, ("ekfac-ra", "auto"))
    | named(gradients_that_are_averaged_afterwards)
    | named(an_error_on_one_rank, ["auto"], ["torch.linalg.eigh"])
    | named(an_error_on_one_rank, ["kfac"], ["ekfac.precondition.states.kfac.sandwich"])
    | named(another_ranks_shards_are_refused)
    | named(a_long_run_with_groups_and_changes, WRAPS)
    | named(an_ordinary_step_reads_nothing_back, WRAPS)
    | named(a_compiled_step, WRAPS)
    | named(autokfac_on_gradients_that_differ)
    | named(norm_control_in_half_precision)
    | named(sgld, WRAPS)
    | named(fit_on_shares, WRAPS)
    | named(scores_on_shares)
    | named(sharded_shares_equal_one_process, ("exact", "loss", "uncut", "nan", "language"))
    | named(an_error_in_one_sharded_share)
    | named(an_index_from_shares, WRAPS, ("lists", "sampler"))
    | named(other_parallelism_is_refused)
)

HYBRID = named(the_owner_alone_keeps_the_state, ["ra-sharded"], [True])
HYBRID |= named(autokfacs_state_is_sharded, ["hsdp"])
HYBRID |= tensor_parallel.SCENARIOS
if torch.__version__ < "2.13":
    # torch 2.7 cannot run HSDP on a CPU, or unflatten entries that differ in their keys.
    HYBRID = {}
    for kind in ("auto", "sgld"):
        del SCENARIOS[f"every_form_of_checkpoint-{kind}-flattened"]
# A third rank makes shards uneven and changes the world's size. It adds nothing to the rest.
UNEVEN = (
    "equals_one",
    "checkpoint",
    "shares",
    "owner_alone",
    "is_sharded",
    "a_long_run",
    "a_layer_on",
    "an_error",
    "for_whom-fit",
)
OF_THREE = {name: run for name, run in SCENARIOS.items() if any(part in name for part in UNEVEN)}
BY_SIZE = {2: SCENARIOS, 3: OF_THREE} | ({4: HYBRID} if HYBRID else {})


def main(rank, size, names, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    automatic._PLAIN_STEPS, automatic._RAMP_STEPS = 0, 3  # As in conftest.py.
    warnings.filterwarnings("error", category=EkfacWarning)
    store = (folder / f"store-{size}").as_uri()
    dist.init_process_group("gloo", store, timedelta(seconds=30), size, rank)
    outcomes = {}
    for name in names:
        torch.manual_seed(0)
        try:
            BY_SIZE[size][name](folder)
            outcomes[name] = "passed"
        except (Exception, pytest.fail.Exception, dcp.CheckpointException):
            outcomes[name] = traceback.format_exc()
    torch.save(outcomes, folder / f"outcomes-{size}-{rank}")
    dist.destroy_process_group()
