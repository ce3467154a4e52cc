"""Whether one run of AutoKFAC is good wherever it is stopped.

At each length it is set beside AutoKFAC with a schedule, and a size of step that is tuned for that
length, on one seed.
"""

from functools import cache, partial

from benchmarks.tools import timing
from benchmarks.tools.search import tune
from benchmarks.tools.training import Training, evaluate
from benchmarks.workloads.catalog import WORKLOADS
from ekfac.optim import AutoKFAC


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", choices=WORKLOADS, default="long")
    parser.add_argument("--steps", type=int, nargs="+", default=[200, 2000, 10_000])
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    workload = WORKLOADS[arguments.workload]
    data = workload.load(arguments.data, arguments.device)
    start = partial(Training, workload, data, seed=0)

    @cache
    def scheduled(steps, step_multiplier):
        run = start(lambda net, _: [AutoKFAC(net, step_multiplier=step_multiplier)], budget=steps)
        return run.advance(steps).result().loss

    default = start(lambda net, _: [AutoKFAC(net)])
    rows, best = [], {"step_multiplier": 1.0}
    for steps in sorted(arguments.steps):
        best = tune(lambda settings, steps=steps: scheduled(steps, **settings), best)
        losses = [
            default.advance(steps).result().loss,
            scheduled(steps, **best),
            scheduled(steps, step_multiplier=1.0),
            evaluate(default.net, workload, data[1]),
        ]
        rows.append([steps, *(f"{loss:.4g}" for loss in losses), best["step_multiplier"]])
    header = ["Steps", "Defaults", "Tuned", "Schedule on top", "No eval()"]
    print(timing.table([*header, "Tuned multiplier"], rows))


if __name__ == "__main__":
    main()
