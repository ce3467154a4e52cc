"""The cost of a whole training step with AutoKFAC, refreshes included, over fused AdamW's.

Both runs take the steps that AutoKFAC needs to reach AdamW's loss, a few at a time in turn, so that
a busy machine slows them alike. The median of some such runs counts.
"""

import statistics

import timing
from optimizers import adamw, autokfac
from training import Training
from workloads import WORKLOADS

STEPS = {"tabular": 290, "deep": 770, "mlp": 203, "long": 3415, "gpt": 270}
TURN = 20


def seconds(workload, data, steps):
    """AdamW's and AutoKFAC's."""
    runs = [
        Training(workload, data, lambda net, decay: adamw(net, decay, 1e-3), 0, steps),
        Training(workload, data, autokfac, 0),
    ]
    for stop in [*range(TURN, steps, TURN), steps]:
        for run in runs:
            run.advance(stop)
    return [run.seconds for run in runs]


def row(name, arguments):
    workload, steps = WORKLOADS[name], STEPS.get(name, 300)
    data = workload.load(arguments.data, arguments.device)
    seconds(workload, data, 5)  # torch imports much on an optimiser's first step
    rounds = [seconds(workload, data, steps) for _ in range(arguments.rounds)]
    each = (1000 * statistics.median(times) / steps for times in zip(*rounds, strict=True))
    ratio = statistics.median(ours / theirs for theirs, ours in rounds)
    return [name, steps, *(f"{figure:.2f}" for figure in (*each, ratio))]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(STEPS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    rows = [row(name, arguments) for name in arguments.workload]
    print(timing.table(["Workload", "Steps", "AdamW, ms", "AutoKFAC, ms", "÷ AdamW's"], rows))


if __name__ == "__main__":
    main()
