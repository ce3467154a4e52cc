"""Whether one run of AutoKFAC is good wherever it is stopped, and however it is called.

At each length it is set beside AutoKFAC with a rate and a schedule that are tuned for that
length, on one seed.
"""

from functools import cache, partial

import timing
from search import tune
from training import Training, evaluate
from workloads import WORKLOADS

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
    def scheduled(steps, lr):
        return start(lambda net, _: [AutoKFAC(net, lr)], budget=steps).advance(steps).result().loss

    default = start(lambda net, _: [AutoKFAC(net)])
    bare = start(lambda net, _: [AutoKFAC(net.parameters())])
    rows, best = [], {"lr": 0.007}
    for steps in sorted(arguments.steps):
        best = tune(lambda settings, steps=steps: scheduled(steps, **settings), best)
        losses = [
            default.advance(steps).result().loss,
            scheduled(steps, **best),
            scheduled(steps, None),
            evaluate(default.net, workload, data[1]),
            bare.advance(steps).result().loss,
        ]
        rows.append([steps, *(f"{loss:.4g}" for loss in losses), best["lr"]])
    header = ["Steps", "Defaults", "Tuned", "Schedule on top", "No eval()", "Parameters alone"]
    print(timing.table([*header, "Tuned rate"], rows))


if __name__ == "__main__":
    main()
