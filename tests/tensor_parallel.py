"""Scenarios of AutoKFAC under tensor parallelism, on four gloo ranks. `ranks.py` runs them."""

import copy
from functools import cache
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support import close, loss_of, named, seeded
from torch import nn
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_state_dict,
    set_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.distributed.tensor.placement_types import _StridedShard

from benchmarks.tools.counting import Counter
from ekfac.distributed.shards import full_tensor, local
from ekfac.optim import AutoKFAC

TOKENS, WIDTH, WIDE = 24, 12, 72  # The last is too wide to keep all its eigenvectors.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, WIDE), nn.Linear(WIDE, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(TOKENS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 5)

    def forward(self, tokens):
        return self.head(self.blocks(self.table(tokens))) * 1


@cache
def mesh_of(**sizes):
    return init_device_mesh("cpu", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def plan(is_by_sequence):
    """The head is left out, so the net has plain parameters, or those of a smaller mesh, too."""
    gathered, scattered = (
        {side: Shard(1)} if is_by_sequence else {} for side in ("input_layouts", "output_layouts")
    )
    styles = {"table": RowwiseParallel(input_layouts=Replicate(), **scattered)}
    styles["blocks.*.up"] = ColwiseParallel(**gathered)
    styles["blocks.*.down"] = RowwiseParallel(**scattered)
    if is_by_sequence:  # The norms' gradients are then Partial. The head's 5 rows split unevenly.
        styles["blocks.*.norm"] = SequenceParallel()
        styles["head"] = ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate())
    return styles


# Each gives the sizes of the mesh's axes. Ranks that differ on "stage" train apart.
LAYOUTS = {
    "tp": {"stage": 1, "dp": 1, "tp": 4},
    "tp-sequence": {"stage": 1, "dp": 1, "tp": 4},
    "tp-fsdp": {"stage": 1, "dp": 2, "tp": 2},
    "tp-fsdp-sequence": {"stage": 1, "dp": 2, "tp": 2},
    "tp-stages": {"stage": 2, "dp": 1, "tp": 2},
    "tp-fsdp-stages": {"stage": 2, "dp": 1, "tp": 2},
    "fsdp": {"stage": 1, "dp": 4, "tp": 1},
}


def parallel(net, layout):
    """Returns a parallel copy of the net, and a function that gives this rank's part of a batch."""
    net, mesh = copy.deepcopy(net), mesh_of(**LAYOUTS[layout])
    if "tp" in layout:
        parallelize_module(net, mesh["tp"], plan("sequence" in layout))
    for module in (*net.blocks, net) if "fsdp" in layout else ():
        fully_shard(module, mesh=mesh["dp"])
    return net, lambda batch: batch.chunk(mesh["dp"].size())[mesh["dp"].get_local_rank()]


def batches(steps, seed=0):
    return torch.randint(TOKENS, (steps, 16, 4), generator=seeded(seed))


def weights(net):
    return torch.cat([full_tensor(p.detach()).flatten() for p in net.parameters()])


def train(net, optimizer, batches, part=lambda batch: batch):
    for batch in batches:
        optimizer.zero_grad()
        loss_of(net(part(batch))).backward()
        optimizer.step()
    return weights(net)


def tensor_parallel_equals_one_process(layout, given, folder):
    twin, data = Net(), batches(14, mesh_of(**LAYOUTS[layout])["stage"].get_local_rank())
    net, part = parallel(twin, layout)
    optimizer = AutoKFAC(
        net.parameters() if given == "parameters" else net, shard_state=given == "sharded"
    )
    alone = AutoKFAC(twin.parameters() if given == "parameters" else twin)
    close(train(net, optimizer, data, part), train(twin, alone, data))
    close(optimizer.stats(), alone.stats())
    if given == "net":
        optimizer.eval()
        alone.eval()
        close(weights(net), weights(twin))


def a_tensor_parallel_step_is_lean(layout, folder):
    """It shards its state, reads nothing back, and sends no matrix on its own."""
    net, part = parallel(twin := Net(), layout)
    optimizer, alone = AutoKFAC(net), AutoKFAC(twin)
    train(net, optimizer, batches(6), part)
    train(twin, alone, batches(1))
    with Counter("cpu") as counter, mock.patch.object(dist, "broadcast") as broadcast:
        optimizer.step()
    assert counter.kernels
    assert not counter.waits
    assert not broadcast.called
    held, whole = (
        sum(local(tensor).numel() for entry in each.state.values() for tensor in entry.values())
        for each in (optimizer, alone)
    )
    assert held < 0.3 * whole


PLACEMENTS = {
    "columns": (Shard(1), Shard(1)),
    "both-axes": (Shard(1), Shard(0)),
    "replicated": (Replicate(), Replicate()),
    "half-replicated": (Shard(1), Replicate()),
    "interleaved": (_StridedShard(0, split_factor=3), Replicate()),
    "two-meshes": None,
}


def any_placement_equals_one_process(name, dtype, folder):
    """The shapes are those of a matrix, a kernel and fused experts, and most split unevenly."""
    mesh, shapes = mesh_of(dp=2, tp=2), [(6, 7), (6, 7), (6, 3, 2, 2), (6, 17, 19), (66, 5)]

    def split(tensor, place):
        if name == "two-meshes":
            return distribute_tensor(tensor, mesh[("dp", "tp")[place % 2]], [Shard(place % 2)])
        return distribute_tensor(tensor, mesh, PLACEMENTS[name])

    whole = [nn.Parameter(torch.randn(shape, dtype=dtype) / 4) for shape in shapes]
    parts = [nn.Parameter(split(p.detach().clone(), place)) for place, p in enumerate(whole)]
    optimizers = AutoKFAC(whole), AutoKFAC(parts)
    for _ in range(10):
        for place, (parameter, part) in enumerate(zip(whole, parts, strict=True)):
            parameter.grad = torch.randn_like(parameter)
            part.grad = split(parameter.grad.clone(), place)
        for optimizer in optimizers:
            optimizer.step()
    close([part.full_tensor() for part in parts], whole, 1e-8 if dtype == torch.float64 else 1e-2)


def a_partial_parameter_is_refused(folder):
    parameter = nn.Parameter(DTensor.from_local(torch.ones(3, 3), mesh_of(tp=4), [Partial()]))
    parameter.grad = torch.ones_like(parameter)
    with pytest.raises(ValueError, match="Replicate or Shard"):
        AutoKFAC([parameter]).step()


def a_checkpoint_resumes_on_another_mesh(layouts, form, folder):
    twin, data, path = Net(), batches(14), folder / f"{layouts}-{form}"
    (net, part), (other, other_part) = map(parallel, (twin, Net()), layouts.split(":"))
    optimizer, resumed, alone = AutoKFAC(net), AutoKFAC(other), AutoKFAC(twin)
    train(net, optimizer, data[:7], part)
    options = StateDictOptions(full_state_dict=form == "full")

    def state_of(net, optimizer):
        states = get_state_dict(net, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), states, strict=True))

    state = state_of(net, optimizer)
    if form == "sharded":
        dcp.save(state, checkpoint_id=path)
        dcp.load(state := state_of(other, resumed), checkpoint_id=path)
    set_state_dict(other, resumed, **state, options=options)
    close(train(other, resumed, data[7:], other_part), train(twin, alone, data))
    resumed.eval()
    alone.eval()
    close(weights(other), weights(twin))


MOVES = "tp:tp-fsdp", "tp-fsdp:tp-sequence", "tp-fsdp-sequence:fsdp"
SCENARIOS = (
    named(tensor_parallel_equals_one_process, list(LAYOUTS)[:-1], ["net"])
    | named(tensor_parallel_equals_one_process, ("tp-sequence", "tp-fsdp"), ["parameters"])
    | named(tensor_parallel_equals_one_process, ["tp-stages"], ["sharded"])
    | named(a_tensor_parallel_step_is_lean, ("tp", "tp-fsdp"))
    | named(any_placement_equals_one_process, PLACEMENTS, [torch.float64])
    | named(any_placement_equals_one_process, ["both-axes"], [torch.bfloat16])
    | named(a_partial_parameter_is_refused)
    | named(a_checkpoint_resumes_on_another_mesh, MOVES, ["sharded"])
    | named(a_checkpoint_resumes_on_another_mesh, MOVES[:1], ["full"])
)
