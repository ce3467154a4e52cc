"""The whole step on 1, 2 and 4 one-thread ranks over gloo.

The model has 16 equal dense layers, and its batch is divided among the ranks. Times are means over
a cycle of ten steps with one refresh, on the slowest rank, and the median of some cycles counts.
Bytes are those that a rank hands to collectives in `step()`, without DDP's and FSDP2's own.
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.tools import timing
from benchmarks.tools.memory import peak_megabytes
from ekfac import EKFAC, KFAC
from ekfac.distributed.shards import local
from ekfac.optim import AutoKFAC

LAYERS, WIDTH, ROWS, CYCLE = 16, 256, 1024, 10
METHODS = {"AutoKFAC": AutoKFAC, "KFAC": KFAC, "EKFAC ra": partial(EKFAC, ra=True)}
# Each collective, and the place of the argument that holds what is sent.
COLLECTIVES = {"all_reduce": 0, "broadcast": 0, "all_to_all_single": 1}


def wrapped(net, how, size):
    if size == 1:
        return net
    if how == "DDP":
        return nn.parallel.DistributedDataParallel(net)
    return fully_shard(net, mesh=init_device_mesh("cpu", (size,)))


def bytes_sent(work):
    with ExitStack() as stack:
        spies = [
            (stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name))), place)
            for name, place in COLLECTIVES.items()
        ]
        work()
    return sum(call.args[place].nbytes for spy, place in spies for call in spy.call_args_list)


def bytes_held(stepper):
    if isinstance(stepper, AutoKFAC):
        tensors = [t for entry in stepper.state.values() for t in entry.values()]
    else:
        tensors = [t for data in stepper._estimator.data.values() for t in data.tensors.values()]
    return sum(local(tensor).nbytes for tensor in tensors if torch.is_tensor(tensor))


def measure(make, how, size, rounds):
    torch.manual_seed(0)
    net = nn.Sequential(
        *(m for _ in range(LAYERS) for m in (nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)))
    )
    model, x = wrapped(net, how, size), torch.randn(ROWS, WIDTH).chunk(size)[dist.get_rank()]
    stepper = make(net, update_freq=CYCLE)

    def cycle():
        """Seconds in `step()`, and in all."""
        own, first = 0, time.perf_counter()
        for _ in range(CYCLE):
            net.zero_grad()
            model(x).sin().mean().backward()
            dist.barrier()
            start = time.perf_counter()
            stepper.step()
            dist.barrier()
            own += time.perf_counter() - start
        return own / CYCLE, (time.perf_counter() - first) / CYCLE

    cycle(), cycle()  # AutoKFAC's first refreshes are closer together
    own, whole = map(statistics.median, zip(*(cycle() for _ in range(rounds)), strict=True))
    held, sent = bytes_held(stepper), bytes_sent(cycle) / CYCLE
    return own, whole, sent / 1e6, held / 1e6, peak_megabytes(cycle, torch.device("cpu"))


def worker(rank, size, folder, rounds):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timing.prepare(1)
    dist.init_process_group(
        "gloo", (folder / f"store{size}").as_uri(), timedelta(minutes=2), size, rank
    )
    ways = ("DDP", "FSDP2") if size > 1 else ("",)
    results = {
        (name, how): measure(make, how, size, rounds)
        for name, make in METHODS.items()
        for how in ways
    }
    torch.save(results, folder / f"{size}-{rank}")
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4], help="beside one")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in (1, *arguments.ranks):
            torch.multiprocessing.spawn(worker, (size, folder, arguments.rounds), size)
            ranks = [torch.load(folder / f"{size}-{rank}") for rank in range(size)]
            for key in ranks[0]:
                results[*key, size] = list(
                    map(max, zip(*(rank[key] for rank in ranks), strict=True))
                )
    rows = []
    for (method, how, size), (own, whole, sent, held, peak) in sorted(results.items()):
        alone = results[method, "", 1]
        times = f"{1000 * whole:.0f}", f"{1000 * own:.0f}", f"{own / alone[0]:.2f}"
        rows.append(
            [
                method,
                f"{size} {how}".strip(),
                *times,
                f"{sent:.1f}",
                f"{held:.1f}",
                f"{held / alone[3]:.2f}",
                f"{peak:.0f}",
            ]
        )
    header = ["Method", "Ranks", "Whole step, ms", "`step()`, ms", "÷ one rank", "Sent, MB"]
    header += ["State, MB", "÷ one rank", "Peak, MB"]
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
