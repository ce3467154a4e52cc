"""A refresh on one and on two one-thread ranks over gloo, and projections to many ranks.

The autoencoder's batch of 500 is divided among the ranks. A refresh is the whole of a `step()`
that takes statistics and decomposes them, less a `step()` that only solves. Bytes are those
that a rank hands to collectives in that step, without DDP's own.
"""

import argparse
import math
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from unittest import mock

import timing
import torch
import torch.distributed as dist
from memory import peak_megabytes
from workloads import MAIN

import ekfac
from ekfac.distributed import divide
from ekfac.linalg import Decomposer

ROUNDS = 7
LINK_BYTES_PER_SECOND = 12.5e9  # an assumed 100 Gbit/s for each rank


def resnet50():
    """(inputs, outputs) of each layer."""
    layers, channels = [(3 * 7 * 7, 64), (2048 + 1, 1000)], 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        layers.append((channels, 4 * width))
        for _ in range(blocks):
            layers += [(channels, width), (9 * width, width), (width, 4 * width)]
            channels = 4 * width
    return layers


def gpt2():
    """The head's vocabulary side is diagonal, and so costs next to nothing."""
    return [(769, 2304), (769, 768), (769, 3072), (3073, 768)] * 12 + [(768, 1)]


def bytes_sent(work):
    with ExitStack() as stack:
        spies = [
            stack.enter_context(mock.patch.object(dist, name, wraps=getattr(dist, name)))
            for name in ("all_reduce", "broadcast")
        ]
        work()
    return sum(call.args[0].nbytes for spy in spies for call in spy.call_args_list)


def measure(kind, rank, size):
    workload, device = MAIN["autoencoder"], torch.device("cpu")
    torch.manual_seed(0)
    net = workload.model()
    model = torch.nn.parallel.DistributedDataParallel(net)
    x = workload.random_batch(device)[0].chunk(size)[rank]

    def step(preconditioner):
        net.zero_grad()
        workload.loss(model(x), x).backward()
        dist.barrier()
        start = time.perf_counter()
        preconditioner.step()
        dist.barrier()
        return time.perf_counter() - start

    def cycle(preconditioner):
        return step(preconditioner) - step(preconditioner)

    with kind(net, update_freq=2, stats_freq=2) as preconditioner:
        seconds = statistics.median([cycle(preconditioner) for _ in range(ROUNDS + 1)][1:])
        sent = bytes_sent(lambda: step(preconditioner))
    return seconds, sent / 1e6, peak_megabytes(lambda: cycle(kind(net)), device)


def worker(rank, size, folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    timing.prepare(1)
    dist.init_process_group(
        "gloo", (folder / f"store{size}").as_uri(), timedelta(minutes=2), size, rank
    )
    results = {kind.__name__: measure(kind, rank, size) for kind in (ekfac.KFAC, ekfac.EKFAC)}
    torch.save(results, folder / f"{size}-{rank}")
    dist.destroy_process_group()


def seconds_per_cube():
    """The cost of decomposing an n x n factor over n cubed, at a size near the models' own."""
    rows = torch.randn(1, 4000, 2000)
    factor, costs = rows.mT @ rows, {}
    for name, work in [
        ("KFAC", lambda: Decomposer().inverse(factor, torch.ones(1))),
        ("EKFAC", lambda: Decomposer().eigen(factor)),
    ]:
        work()
        start = time.perf_counter()
        work()
        costs[name] = (time.perf_counter() - start) / 2000**3
    return costs


def projections():
    rows, unit_costs = [], seconds_per_cube()
    for model, layers in (("ResNet-50", resnet50()), ("GPT-2", gpt2())):
        cubes = [inputs**3 + outputs**3 for inputs, outputs in layers]
        factors = 4 * sum(inputs**2 + outputs**2 for inputs, outputs in layers)
        tables = 4 * sum(map(math.prod, layers))
        for name, reduced, shared, state in [
            ("KFAC", factors, factors, 2 * factors),
            ("EKFAC", factors + tables, factors + tables, factors + tables),
        ]:
            cells = []
            for ranks in (1, 8, 64, 512):
                owners = divide(cubes, ranks)
                busiest = max(
                    sum(cube for cube, owner in zip(cubes, owners, strict=True) if owner == rank)
                    for rank in set(owners)
                )
                # A ring all-reduce moves its bytes twice, and a broadcast once.
                link = (2 * reduced + shared) * (ranks - 1) / ranks / LINK_BYTES_PER_SECOND
                cells.append(f"{busiest * unit_costs[name] + link:.1f}")
            rows.append(
                [model, name, f"{state / 1e6:.0f}", f"{(reduced + shared) / 1e6:.0f}", *cells]
            )
    header = ["Model", "Method", "State MB", "Sent MB", "1 rank, s", "8, s", "64, s", "512, s"]
    return timing.table(header, rows)


def main():
    argparse.ArgumentParser(description=__doc__).parse_args()
    timing.prepare(1)
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for size in (1, 2):
            torch.multiprocessing.spawn(worker, (size, folder), size)
        for method, (alone, *_) in torch.load(folder / "1-0").items():
            for size in (1, 2):
                ranks = [torch.load(folder / f"{size}-{rank}")[method] for rank in range(size)]
                seconds, sent, peak = map(max, zip(*ranks, strict=True))
                figures = (
                    f"{1000 * seconds:.0f}",
                    f"{seconds / alone:.2f}",
                    f"{sent:.0f}",
                    f"{peak:.0f}",
                )
                rows.append([method, size, *figures])
    header = ["Method", "Ranks", "Refresh, ms", "÷ one rank", "Sent MB", "Peak MB a rank"]
    print(f"Measured\n\n{timing.table(header, rows)}\n\nProjected\n\n{projections()}")


if __name__ == "__main__":
    main()
