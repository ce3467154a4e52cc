"""`Laplace(...).tune().predict(x)` beside the plain net, temperature scaling and laplace-torch.

Losses are negative log-likelihoods of a test set, for each target. A plain regression has the
normal distribution of each output's training error, and a scaled one that of its held-out error.
"""

import math
import statistics
import sys
import warnings
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import ekfac
from benchmarks.tools import peers, timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.workloads.trained_nets import CLASSIFIERS, LOSSES, REGRESSIONS, Trained

BATCH, TIMED, ENOUGH_SECONDS = 128, 500, 10
PICTURED = ("garments", "garments, few", "garments, convnet, few")


def loader(data):
    return DataLoader(TensorDataset(*data), BATCH)


def in_batches(predict, x, size=BATCH):
    parts = [predict(batch) for batch in x.split(size)]
    if isinstance(parts[0], tuple):
        return tuple(torch.cat(moment).detach() for moment in zip(*parts, strict=True))
    return torch.cat(parts).detach()


def fitted(problem):
    return ekfac.Laplace(problem.net, loader(problem.train), problem.likelihood, progress=False)


def scaled(problem, data=None):
    """The net's own predictions. With `data`, at the temperature or noise that suits it best."""
    x, y = data or problem.train
    seen = in_batches(problem.net, x)
    if problem.likelihood == "gaussian":
        errors = (seen - y).square().mean(0)
        return lambda x: (mean := problem.net(x), errors.expand_as(mean))
    loss, choices = LOSSES[problem.likelihood], torch.linspace(-2, 5, 351).exp().tolist()
    best = min(choices, key=lambda choice: loss(seen / choice, y)) if data else 1
    link = torch.sigmoid if problem.likelihood == "bernoulli" else partial(torch.softmax, dim=1)
    return lambda x: link(problem.net(x).double() / best)


def loss_of(predicted, y):
    if isinstance(predicted, tuple):
        mean, variance = (moment.double() for moment in predicted)
        return float(((y - mean) ** 2 / variance + (2 * math.pi * variance).log()).mean() / 2)
    if y.is_floating_point():
        return float(F.binary_cross_entropy(predicted.double(), y.double()))
    return float(F.nll_loss(predicted.double().log(), y))


def coverage(predicted, y):
    return float(((y - predicted[0]) ** 2 < 1.96**2 * predicted[1]).float().mean())


def auroc(problem, predict):
    """The chance that a test input gets more confidence than an unfamiliar one."""
    found = (in_batches(predict, x).double() for x in (problem.test[0], problem.unfamiliar))
    is_binary = problem.likelihood == "bernoulli"
    known, new = (p.maximum(1 - p).prod(1) if is_binary else p.amax(1) for p in found)
    return float((known[:, None] - new).sign().mean() + 1) / 2


def quality(problem):
    """The losses of four predictors, and a second measure of three. Also their predictions."""
    laplace, (x, y), losses, others, results = fitted(problem), problem.test, [], [], []
    for make in (
        lambda: scaled(problem),
        lambda: laplace.tune().predict,
        lambda: scaled(problem, problem.held_out),
        lambda: laplace.tune(loader(problem.held_out)).predict,
    ):
        results.append(in_batches(predict := make(), x))
        losses.append(loss_of(results[-1], y))
        is_gaussian = problem.likelihood == "gaussian"
        others.append(coverage(results[-1], y) if is_gaussian else auroc(problem, predict))
    return [*losses, *others[:2], others[3]], results


def ours(problem):
    return in_batches(fitted(problem).tune().predict, problem.test[0][:TIMED])


def theirs(problem):
    kind = "regression" if problem.likelihood == "gaussian" else "classification"
    laplace = peers.laplace()(problem.net, kind, "all", "kron")
    laplace.fit(loader(problem.train))
    laplace.optimize_prior_precision(pred_type="glm", method="marglik")
    # It holds every Jacobian of a batch, so a batch is as large as 16 MB of them allow.
    size = min(max(2**22 // (laplace.n_params * laplace.n_outputs), 8), BATCH)
    return in_batches(laplace, problem.test[0][:TIMED], size)


def cost(problem, device, rounds, memory):
    seconds = {ours: [], theirs: []}
    while len(seconds[ours]) < rounds and sum(seconds[theirs]) < ENOUGH_SECONDS:
        for work, times in seconds.items():
            times.append(timing.timed(partial(work, problem), device)[1])
    mine, other = map(statistics.median, seconds.values())
    peaks = [
        f"{peak_megabytes(partial(w, problem), device):.3g}" if memory else "" for w in seconds
    ]
    return [f"{mine:.2f}", f"{other:.2f}", f"{other / mine:.1f}×", *peaks]


def draw(results, path):
    """How often each predictor is right, against how sure it is, in bins of equally many."""
    import matplotlib.pyplot as plt

    figure, panels = plt.subplots(1, len(results), figsize=(3.4 * len(results), 3.4), sharey=True)
    for panel, (name, (predictions, y)) in zip(panels, results.items(), strict=True):
        panel.plot([0.3, 1], [0.3, 1], "k:")
        for label, index in {"plain net": 0, "tune()": 1, "tune(held_out)": 3}.items():
            sure, guesses = predictions[index].cpu().max(1)
            bins, right = sure.argsort().tensor_split(10), (guesses == y.cpu()).float()
            panel.plot(*([t[b].mean() for b in bins] for t in (sure, right)), "o-", label=label)
        panel.set(title=name, xlabel="confidence")
    panels[0].set(ylabel="accuracy")
    panels[0].legend()
    figure.savefig(path, dpi=80, bbox_inches="tight")


def on_device(problem, device):
    parts = (
        tuple(t.to(device) for t in d) for d in (problem.train, problem.held_out, problem.test)
    )
    unfamiliar = None if problem.unfamiliar is None else problem.unfamiliar.to(device)
    return Trained(problem.net.to(device), problem.likelihood, *parts, unfamiliar)


def main():
    parser, nets = timing.parser(__doc__), CLASSIFIERS | REGRESSIONS
    parser.add_argument("--net", nargs="+", choices=nets, default=list(nets), metavar="NAME")
    parser.add_argument(
        "--rounds", type=int, default=0, help="the most, of timing beside laplace-torch"
    )
    parser.add_argument("--memory", action="store_true", help="run each once more, in the profiler")
    parser.add_argument("--picture", type=Path, help="where to put a reliability diagram")
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    warnings.simplefilter("ignore")
    rows, costs, pictured = {}, [], {}
    for name in arguments.net:
        problem = on_device(nets[name](arguments.data), arguments.device)
        rows[name], results = quality(problem)
        pictured |= {name: (results, problem.test[1])} if name in PICTURED else {}
        if arguments.rounds and problem.likelihood != "bernoulli":  # which laplace-torch lacks
            if not costs:
                theirs(problem)  # its first use imports much
            costs.append(
                [name, *cost(problem, arguments.device, arguments.rounds, arguments.memory)]
            )
        print(name, *rows[name], *(costs[-1:]), file=sys.stderr, flush=True)
    losses = ["Plain", "`tune()`", "Scaled", "`tune(held_out)`"]
    for title, group, other in (
        ("Classifier", CLASSIFIERS, "AUROC"),
        ("Regression", REGRESSIONS, "Covered"),
    ):
        header = [title, *losses, f"{other}: plain", "`tune()`", "`tune(held_out)`"]
        body = [
            [name, *(f"{f:.3g}" if f > 100 else f"{f:.3f}" for f in rows[name])]
            for name in group
            if name in rows
        ]
        print(timing.table(header, body), end="\n\n")
    header = ["Net", "ekfac, s", "laplace-torch, s", "Sooner by", "ekfac, MB", "laplace-torch, MB"]
    print(timing.table(header, costs))
    if arguments.picture:
        draw(pictured, arguments.picture)


if __name__ == "__main__":
    main()
