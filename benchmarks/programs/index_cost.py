"""What an index costs to build and to query, beside the same work from a loader.

`--task scale` builds ever larger indexes of a small net, on generated examples.
"""

import multiprocessing
import resource
import statistics
import tempfile
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from torch import nn
from torch.utils.data import TensorDataset

import ekfac
from benchmarks.programs.attribution import MODELS, QUIET, Problem
from benchmarks.tools import timing

EXAMPLES, QUERIES, TOP = 10_000, 100, 50
SIZES = 2048, 8192


def sizes(index):
    """The records' bytes for each example, and the header's kilobytes."""
    records, header = (
        sum(p.stat().st_size for p in index.path.glob(g)) for g in ("*.bin", "*.json")
    )
    return records // len(index), round(header / 1000)


def speeds(name, arguments):
    problem, device = Problem.of(name, arguments.data, arguments.device), arguments.device
    data, unseen = (
        TensorDataset(*(t[:count].to(device) for t in part))
        for part, count in zip(MODELS[name][1](arguments.data), (EXAMPLES, QUERIES), strict=True)
    )
    net, train = (
        problem.net,
        list(zip(*(t.split(problem.batch) for t in data.tensors), strict=True)),
    )
    curvature = ekfac.fit(net, train, likelihood="categorical", **QUIET)
    ask = partial(ekfac.influence, net, curvature, [unseen.tensors], top_k=TOP, **QUIET)
    build = partial(ekfac.Index.build, net=net, curvature=curvature, train=train, **QUIET)
    seconds, on_disk = defaultdict(list), {}

    def measured(key, work):
        result, spent = timing.timed(work, device)
        seconds[key].append(spent)
        return result

    for _ in range(arguments.rounds):  # each has all the work, so that a slow minute is shared
        measured("sweep", partial(ekfac.self_influence, net, curvature, train, **QUIET))
        measured("loader", partial(ask, train))
        for size in SIZES:
            with tempfile.TemporaryDirectory() as folder:
                index = measured(("build", size), partial(build, folder, example_bytes=size))
                measured(("query", size), partial(ask, index))
                on_disk[size] = sizes(index)
    spent = {key: statistics.median(each) for key, each in seconds.items()}
    for size in SIZES:
        built, loader, query = spent["build", size], spent["loader"], spent["query", size]
        building = f"{built:.2f}", f"{built / spent['sweep']:.2f}"
        asking = f"{loader:.1f}", f"{query:.2f}", f"{loader / query:.0f}×"
        yield [name, size, *on_disk[size], *building, *asking]


def small_problem(device):
    torch.manual_seed(0)
    layers = nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4)
    net = nn.Sequential(*layers).to(device)
    return net, ekfac.fit(net, list(generated(10_000)), likelihood="categorical", **QUIET)


def generated(count):
    for start in range(0, count, 500):
        size = min(500, count - start)
        yield torch.randn(size, 3, 32), torch.randint(4, (size, 3))


def query_alone(folder, device, threads):
    """The seconds, and the most megabytes that the process has had. Mapped pages count."""
    timing.prepare(threads)
    net, curvature = small_problem(device)
    given = net, curvature, list(generated(QUERIES)), ekfac.Index(folder)
    _, spent = timing.timed(partial(ekfac.influence, *given, top_k=TOP, **QUIET), device)
    return spent, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def scale(count, arguments):
    net, curvature = small_problem(arguments.device)
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with tempfile.TemporaryDirectory() as folder, fresh:
        index = ekfac.Index.build(folder, net, curvature, generated(count), **QUIET)
        spent, peak = fresh.submit(
            query_alone, folder, arguments.device, arguments.threads
        ).result()
        return [f"{count:,}", f"{sizes(index)[0] * count / 1e6:.0f}", f"{spent:.1f}", f"{peak:.0f}"]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--task", choices=("speed", "scale"), default="speed")
    parser.add_argument("--examples", nargs="+", type=int, default=[125_000, 250_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    if arguments.task == "scale":
        header = ["Examples", "On disk, MB", "Queries, s", "Peak of the process, MB"]
        rows = [scale(count, arguments) for count in arguments.examples]
    else:
        header = ["Model", "example_bytes", "Used", "Header, kB", "Build, s", "÷ self-influence"]
        header += ["Loader, s", "Index, s", "Sooner by"]
        rows = [row for name in arguments.model for row in speeds(name, arguments)]
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
