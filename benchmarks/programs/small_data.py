"""The held-out loss on small data, where a quick optimiser can overfit.

AdamW has the baselines' schedule, and the rate that ends best on the mean of the seeds. So it stops
early by being slow. AutoKFAC runs for as many epochs. With its defaults, its best loss counts, as
with early stopping. With `steps_per_epoch=`, its last loss does.
"""

import statistics
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tools import timing
from benchmarks.tools.optimizers import adamw, autokfac
from benchmarks.tools.search import tune
from benchmarks.tools.training import Training
from benchmarks.workloads import readers
from benchmarks.workloads.catalog import Workload
from benchmarks.workloads.other_models import IntentGRU, perceptron
from ekfac.optim import AutoKFAC


def few_images(folder):
    (images, labels), (others, their_labels) = readers.clothes(folder)
    return [
        (F.avg_pool2d(images[:2000], 2), labels[:2000]),
        (F.avg_pool2d(others, 2), their_labels),
    ]


def few_questions(folder):
    (words, intents), held_out = readers.banking_words(folder)
    return [(words[::5], intents[::5]), held_out]


def small_convnet():
    convolutions = [nn.Conv2d(1, 12, 3), nn.ReLU(), nn.Conv2d(12, 24, 3, stride=2), nn.ReLU()]
    pooled = [nn.AvgPool2d(2, ceil_mode=True), nn.Flatten()]
    return nn.Sequential(*convolutions, *pooled, *perceptron([216, 64, 10], nn.ReLU))


def toy_table(name, folder):
    """One of scikit-learn's, standardised. Two fifths are held out."""
    from sklearn import datasets

    def standardised(columns):
        return ((columns - columns.mean(0)) / columns.std(0).clamp(min=1e-9)).float()

    x, y = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    x, y = standardised(x), standardised(y[:, None]) if y.is_floating_point() else y
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [(x[rows], y[rows]) for rows in order.tensor_split([len(x) * 3 // 5])]


def tabular(name, inputs, outputs, steps=300, **more):
    model = partial(perceptron, [inputs, 64, 64, outputs], nn.ReLU)
    return Workload(model, 32, steps, partial(toy_table, name), **more)


JOBS = {
    "images": Workload(small_convnet, 64, 600, few_images),
    "cancer": tabular("breast_cancer", 30, 2),
    "diabetes": tabular("diabetes", 10, 1, loss=F.mse_loss),
    # No choice in AutoKFAC may rest on a run of these.
    "digits": tabular("digits", 64, 10, steps=1000),
    "questions": Workload(IntentGRU, 32, 1000, few_questions),
}
LOOKS = 30  # The best loss of a run is that of so many evaluations, at equal distances.


def compare(job, data, seeds):
    """Returns AdamW's rate, its best and last losses, and the same two for AutoKFAC."""

    def best_and_last(build, budget=None):
        stops = [job.budget * look // LOOKS for look in range(1, LOOKS + 1)]
        runs = (Training(job, data, build, seed, budget) for seed in range(seeds))
        curves = [[run.advance(stop).result().loss for stop in stops] for run in runs]
        return statistics.mean(map(min, curves)), statistics.mean(curve[-1] for curve in curves)

    @cache
    def last_of_adamw(lr):
        runs = (
            Training(job, data, partial(adamw, lr=lr), seed, job.budget) for seed in range(seeds)
        )
        return statistics.mean(run.advance(job.budget).result().loss for run in runs)

    lr = tune(lambda trial: last_of_adamw(**trial), {"lr": 0.001})["lr"]
    penalised = partial(AutoKFAC, steps_per_epoch=len(data[0][0]) // job.batch)
    best, _ = best_and_last(autokfac)
    _, last = best_and_last(lambda net, _: [penalised(net)])
    return lr, best_and_last(partial(adamw, lr=lr), job.budget), (best, last)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--job", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    rows = []
    for title in arguments.job:
        job = JOBS[title]
        data = job.load(arguments.data, arguments.device)
        lr, theirs, ours = compare(job, data, arguments.seeds)
        epochs = job.budget // (len(data[0][0]) // job.batch)
        cells = (f"{a:.3g} ÷ {b:.3g} = {a / b:.2f}" for a, b in zip(ours, theirs, strict=True))
        rows.append([title, len(data[0][0]), epochs, lr, *cells])
    header = ["Job", "Examples", "Epochs", "AdamW's rate", "Best, by default"]
    print(timing.table([*header, "Last, with `steps_per_epoch=`"], rows))


if __name__ == "__main__":
    main()
