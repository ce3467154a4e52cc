"""The cost of a training step with SGD alone, with ours, and with the peers.

Cycles of ten full steps are timed in turn for every contestant, and the median round counts.
Overhead is the time added to SGD's. Peak memory covers the model, the state and two steps.
"""

import gc
import statistics
import warnings
from functools import partial

import torch

import ekfac
from benchmarks.tools import peers, timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.workloads.catalog import MAIN

CYCLE = 10
RATE = 1e-3
METHODS = {
    "KFAC": ("KFAC", {}),
    "EKFAC": ("EKFAC", {}),
    "EKFAC ra": ("EKFAC", {"ra": True, "alpha": 0.75}),
}


# These choose their own refreshes. Each is set against the peer's method that is most like it.
OWN_SCHEDULE = {"KFAC auto": "KFAC", "EKFAC auto": "EKFAC ra", "AutoKFAC": None}


def with_sgd(library, method, net, update_freq):
    kind, options = METHODS[method]
    preconditioner = getattr(library(), kind)(net, eps=0.1, update_freq=update_freq, **options)
    preconditioner.track.enable()
    return [preconditioner, torch.optim.SGD(net.parameters(), RATE)]


def automatic(kind, net, _):
    return [kind(net, "auto"), torch.optim.SGD(net.parameters(), RATE)]


def singd(net, update_freq):
    peers.require("singd")
    from singd.optim.optimizer import SINGD

    with warnings.catch_warnings(action="ignore"):
        optimizer = SINGD(net, lr=RATE, T=update_freq)
    covered = {p for group in optimizer.param_groups for p in group["params"]}
    rest = [p for p in net.parameters() if p not in covered]
    return [optimizer, *([torch.optim.SGD(rest, RATE)] if rest else [])]


CONTESTANTS = {
    "SGD": lambda net, _: [torch.optim.SGD(net.parameters(), RATE)],
    **{method: partial(with_sgd, lambda: ekfac, method) for method in METHODS},
    "KFAC auto": partial(automatic, ekfac.KFAC),
    "EKFAC auto": partial(automatic, ekfac.EKFAC),
    "AutoKFAC": lambda net, _: [ekfac.optim.AutoKFAC(net)],
    **{f"trojanzoo {method}": partial(with_sgd, peers.trojanzoo, method) for method in METHODS},
    "SINGD": singd,
}


class Contestant:
    def __init__(self, name, workload, arguments):
        torch.manual_seed(0)
        self.workload, self.device = workload, arguments.device
        self.net = workload.model().to(self.device)
        self.batch = workload.random_batch(self.device, arguments.batch_scale)
        self.steppers = CONTESTANTS[name](self.net, arguments.update_freq)

    def seconds(self, steps):
        start = timing.clock(self.device)
        for _ in range(steps):
            self.net.zero_grad()
            self.workload.loss(self.net(self.batch[0]), self.batch[1]).backward()
            for stepper in self.steppers:
                stepper.step()
        return timing.clock(self.device) - start


def measure(workload, arguments):
    running, peaks = {}, {}
    for name in ["SGD", *arguments.only]:
        make = partial(Contestant, name, workload, arguments)
        gc.collect()
        try:
            peaks[name] = peak_megabytes(lambda make=make: make().seconds(2), arguments.device)
        except RuntimeError:
            if not name.startswith("trojanzoo"):
                raise
            continue
        running[name] = make()
        # An own schedule refreshes more often at first, so it gets longer to settle.
        running[name].seconds(3 * CYCLE if name in OWN_SCHEDULE else 2)
    rounds = [
        {name: contestant.seconds(CYCLE) for name, contestant in running.items()}
        for _ in range(arguments.rounds)
    ]
    # An own schedule's refreshes are over a cycle apart, and a median could drop them all.
    times = {
        name: (statistics.mean if name in OWN_SCHEDULE else statistics.median)(
            r[name] for r in rounds
        )
        for name in running
    }
    rows = []
    for name in ["SGD", *arguments.only]:
        if name not in times:
            rows.append([name, "crashes", "", "", ""])
            continue
        peer = times.get(f"trojanzoo {OWN_SCHEDULE.get(name, name)}")
        overhead = times[name] - times["SGD"]
        versus = f"{overhead / (peer - times['SGD']):.2f}" if peer else ""
        step, ratio = 1000 * times[name] / CYCLE, times[name] / times["SGD"]
        rows.append([name, f"{step:.1f}", f"{ratio:.2f}", versus, f"{peaks[name]:.0f}"])
    return timing.table(["", "ms per step", "÷ SGD", "Overhead ÷ trojanzoo's", "Peak MB"], rows)


def main():
    parser = timing.parser(__doc__)
    others = list(CONTESTANTS)[1:]
    parser.add_argument("--workload", nargs="+", choices=MAIN, default=list(MAIN))
    parser.add_argument("--only", nargs="+", choices=others, default=others, metavar="NAME")
    parser.add_argument("--update-freq", type=int, default=10)
    parser.add_argument("--batch-scale", type=int, default=1, help="multiplies the batch size")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    warnings.filterwarnings("ignore", message="Full backward hook")
    for name in arguments.workload:
        print(f"\n### {name}\n\n{measure(MAIN[name], arguments)}", flush=True)


if __name__ == "__main__":
    main()
