"""AdamW's script with AutoKFAC in its place, beside AdamW, when the script's rate is badly chosen.

Each run is on one seed, and has a share of the steps that AdamW was tuned for. Results gather in
--out, so workloads and optimisers can be run one at a time.
"""

from benchmarks.programs.time_to_loss import SETTINGS, read, store
from benchmarks.tools import timing
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.workloads.catalog import WORKLOADS

RATES = {"A tenth": lambda lr: lr / 10, "Ten times": lambda lr: lr * 10, "1.0": lambda lr: 1.0}
PAIR = ["AdamW", "swap"]


def final_loss(workload, data, name, lr, steps):
    training = OPTIMIZERS[name].training(workload, data, {"lr": lr}, 0, steps)
    return training.advance(steps).result().loss


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--optimizer", nargs="+", choices=PAIR, default=PAIR)
    parser.add_argument("--share", type=float, default=0.5, help="of AdamW's steps")
    timing.add_results_option(parser)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    path = timing.results_file(arguments, "wrong_rates.json")
    for title in arguments.workload:
        workload, tuned = WORKLOADS[title], read(SETTINGS)[title]["AdamW"]["settings"]["lr"]
        data = workload.load(arguments.data, arguments.device)
        steps = round(arguments.share * workload.budget)
        for name in arguments.optimizer:
            losses = [final_loss(workload, data, name, of(tuned), steps) for of in RATES.values()]
            print(title, name, losses, flush=True)
            store(path, title, name, losses)
    rows = [
        [title, *(f"{ours:.4g} ({theirs:.4g})" for theirs, ours in zip(*pair, strict=True))]
        for title, results in read(path).items()
        if all(pair := [results.get(name) for name in PAIR])
    ]
    print(timing.table(["Workload", *RATES], rows))


if __name__ == "__main__":
    main()
