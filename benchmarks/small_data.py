"""The held-out loss at the end of a run on small data, where a quick optimiser can overfit.

AdamW has the baselines' schedule, and the rate that ends best on the mean of the seeds. So it stops
early by being slow. AutoKFAC runs for as many epochs, with its defaults and in AdamW's script.
"""

import statistics
from functools import cache, partial

import readers
import timing
import torch
import torch.nn.functional as F
from optimizers import OPTIMIZERS
from other_models import IntentGRU, perceptron
from search import tune
from torch import nn
from training import Training
from workloads import Workload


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
NAMES = ["AdamW", "AutoKFAC", "swap"]


def compare(job, data, seeds):
    """AdamW's rate, and each contestant's mean loss."""

    @cache
    def mean_loss(name, **settings):
        contestant = OPTIMIZERS[name]
        build, horizon = partial(contestant.build, **settings), contestant.scheduled and job.budget
        runs = (Training(job, data, build, seed, horizon) for seed in range(seeds))
        return statistics.mean(run.advance(job.budget).result().loss for run in runs)

    tuned = tune(lambda trial: mean_loss("AdamW", **trial), {"lr": 0.001})
    return tuned["lr"], [mean_loss(n, **({} if n == "AutoKFAC" else tuned)) for n in NAMES]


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
        lr, (adamw, *ours) = compare(job, data, arguments.seeds)
        epochs = job.budget // (len(data[0][0]) // job.batch)
        cells = (f"{loss:.3g} ({loss / adamw:.2f}×)" for loss in ours)
        rows.append([title, len(data[0][0]), epochs, lr, f"{adamw:.3g}", *cells])
    print(timing.table(["Job", "Examples", "Epochs", "AdamW's rate", *NAMES], rows))


if __name__ == "__main__":
    main()
