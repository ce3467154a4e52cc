"""Two ranks on the simulated device, whose process group is as strict as NCCL."""

import copy
import os
import sys
import traceback
from datetime import timedelta

import pytest
import simulator
import torch
import torch.distributed as dist
from on_device import CPU, STEPPERS, agree, devices_in, weights
from support import data, loss_of, mlp, named
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

import ekfac
from ekfac.distributed.shards import is_sharded, local
from ekfac.optim import AutoKFAC
from ekfac.precondition.states import automatic

RANKS, WRAPS = 2, ("replicated", "fsdp", "offloaded")


def wrapped(net, wrap):
    net = copy.deepcopy(net).to(simulator.NAME)
    if wrap != "replicated":
        policy = CPUOffloadPolicy(pin_memory=False) if wrap == "offloaded" else OffloadPolicy()
        fully_shard(net, mesh=init_device_mesh(simulator.NAME, (RANKS,)), offload_policy=policy)
    return net


def train(net, stepper, batches, is_alone=False):
    """Returns how far the weights have moved. Unless FSDP2 does, it averages the gradients."""
    before = weights(net)
    for x in batches:
        net.zero_grad()
        loss_of(
            net(x if is_alone else x.chunk(RANKS)[dist.get_rank()].to(simulator.NAME))
        ).backward()
        for parameter in () if is_alone else net.parameters():
            if not is_sharded(parameter):
                dist.all_reduce(parameter.grad.div_(RANKS))
        stepper.step()
    return weights(net) - before


def training_equals_one_process(name, wrap, folder):
    net, batches = wrapped(twin := mlp(), wrap), data(32, 5)
    options = {"shard_state": True} if name != "ekfac" else {}
    stepper, alone = STEPPERS[name](net, **options), STEPPERS[name](twin, process_group=False)
    agree(train(net, stepper, batches), train(twin, alone, batches, is_alone=True), 1e-8)
    assert devices_in(stepper.state_dict()) == {CPU}


FORMS = {
    "sharded": {},
    "full": {"full_state_dict": True},
    "broadcast": {"full_state_dict": True, "cpu_offload": True, "broadcast_from_rank0": True},
}


def torchs_helpers_resume_autokfac(wrap, form, folder):
    net, batches = wrapped(twin := mlp(), wrap), data(32, 5, steps=8)
    optimizer, alone, options = AutoKFAC(net), AutoKFAC(twin), StateDictOptions(**FORMS[form])
    train(net, optimizer, batches[:4])
    train(twin, alone, batches[:4], is_alone=True)
    assert all(local(t).is_cpu for t in optimizer.state_dict()["state"][0].values())
    state = get_optimizer_state_dict(net, optimizer, options=options)
    resumed = AutoKFAC(net := wrapped(twin, wrap))
    set_optimizer_state_dict(net, resumed, state, options=options)
    agree(train(net, resumed, batches[4:]), train(twin, alone, batches[4:], is_alone=True), 1e-8)


def the_tools_equal_one_process(wrap, folder):
    twin, whole = mlp(), [(x, x[:, :3].argmax(1)) for x in data(8, 5, steps=3)]

    def results(net, data, name, **options):
        options["progress"] = False
        laplace = ekfac.Laplace(net, data, "categorical", **options)
        index = ekfac.Index.build(folder / name, net, laplace.curvature, data, **options)
        found = [laplace.log_evidence()]
        for source in data, index:
            found.append(ekfac.influence(net, laplace.curvature, whole[:1], source, **options))
        top = ekfac.influence(net, laplace.curvature, whole[:1], data, top_k=3, **options)
        return found, top.values

    rank = dist.get_rank()
    expected = results(twin, whole, f"alone-{wrap}-{rank}", process_group=False)
    agree(results(wrapped(twin, wrap), [whole[:2], whole[2:]][rank], wrap), expected, 1e-2)


SCENARIOS = (
    named(training_equals_one_process, ("ekfac", "kfac-clipped", "kfac-auto", "autokfac"), WRAPS)
    | named(torchs_helpers_resume_autokfac, WRAPS[1:], FORMS)
    | named(the_tools_equal_one_process, WRAPS)
)


def run_scenarios(rank, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    simulator.install()
    torch.set_num_threads(1)
    torch.set_default_dtype(torch.float64)
    automatic._PLAIN_STEPS, automatic._RAMP_STEPS = 0, 3  # As in tests/conftest.py.
    store = (folder / "store").as_uri()
    dist.init_process_group(simulator.COLLECTIVES, store, timedelta(seconds=30), RANKS, rank)
    failures = []
    for name, scenario in SCENARIOS.items():
        torch.manual_seed(0)
        try:
            scenario(folder)
        except Exception:
            failures.append(f"{name}: {traceback.format_exc()}")
    (folder / f"failures-{rank}").write_text("\n".join(failures))
    dist.destroy_process_group()


@pytest.mark.simulated
def test_scenarios(device, tmp_path):
    torch.multiprocessing.spawn(run_scenarios, (tmp_path,), RANKS)
    for rank in range(RANKS):
        assert not (failures := (tmp_path / f"failures-{rank}").read_text()), failures
