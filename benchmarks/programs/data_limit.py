"""Whether the examples of a shorter run are enough to reach tuned AdamW's loss at all.

It keeps the examples that a share of AdamW's steps would see, and trains on those for more and
more epochs, until the held-out loss rises again. If the best loss is above the target, then the
data is what limits a run of that length, and not the optimiser.
"""

from functools import partial
from itertools import islice

import torch

from benchmarks.programs.time_to_loss import SETTINGS, read
from benchmarks.tools import timing
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.tools.training import Training, batches
from benchmarks.workloads.catalog import WORKLOADS

EPOCHS = 1, 2, 4, 8, 16


def best_loss(workload, data, name, lr, steps):
    """Returns the lowest held-out loss of scheduled runs on the first steps' examples."""
    examples, held_out = data
    rows = torch.cat(list(islice(batches(len(examples[0]), workload.batch, 0), steps))).unique()
    few, build = [part[rows] for part in examples], partial(OPTIMIZERS[name].build, lr=lr)
    losses = []
    for budget in (steps * epochs for epochs in EPOCHS):
        training = Training(workload, (few, held_out), build, 0, budget)
        losses.append(training.advance(budget).result().loss)
        if losses[-1] > min(losses):
            break
    return min(losses)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, required=True)
    parser.add_argument("--share", type=float, default=0.5, help="of AdamW's steps")
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    rows = []
    for title in arguments.workload:
        workload, record = WORKLOADS[title], read(SETTINGS)[title]["AdamW"]
        data, lr = workload.load(arguments.data, arguments.device), record["settings"]["lr"]
        steps = round(arguments.share * workload.budget)
        found = [
            min(best_loss(workload, data, name, rate, steps) for rate in (lr, lr / 2))
            for name in ("AdamW", "swap")
        ]
        rows.append([title, steps, *(f"{loss:.4g}" for loss in (record["loss"], *found))])
    print(timing.table(["Workload", "Steps", "Target", "AdamW's best", "The swap's best"], rows))


if __name__ == "__main__":
    main()
