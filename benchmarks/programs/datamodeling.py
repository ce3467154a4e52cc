"""How well scores predict retraining: by Fisher, by damping, and from an index.

The measure is the linear datamodeling score (LDS). `--cache` keeps the retrained nets' losses.
"""

import math
import tempfile
import warnings

import torch
from torch import nn

import ekfac
from benchmarks.programs.attribution import QUIET, each_loss, tenths, their_scores
from benchmarks.tools import timing
from benchmarks.workloads.retraining import RECIPES, Retrained

SIZES = 2048, 8192


def scored(problem, curvature, train=None, **options):
    queries, train = [problem.queries.tensors], problem.loader if train is None else train
    return ekfac.influence(problem.net, curvature, queries, train, each_loss, **options, **QUIET)


def fitted(problem, **options):
    torch.manual_seed(0)
    return ekfac.fit(problem.net, problem.loader, **options, **QUIET)


def by_defaults(problem):
    ours = fitted(problem, likelihood="categorical")
    drawn = fitted(problem, likelihood="categorical", samples=1)
    return {
        "Defaults": scored(problem, ours),
        "One drawn target": scored(problem, drawn),
        "Empirical Fisher": scored(problem, fitted(problem, loss_fn=each_loss)),
        "eps = 0.1 × mean": scored(problem, ours, eps=tenths(ours)),
        "eps = mean": scored(problem, ours, eps=tenths(ours, 10)),
        "One drawn target, 0.1 × mean": scored(problem, drawn, eps=tenths(drawn)),
        "kronfluence": their_scores(problem, pairwise=True, as_ours=False),
    }


def by_size(problem):
    curvature = fitted(problem, likelihood="categorical")
    found = {"Exact": scored(problem, curvature)}
    for size in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            given = folder, problem.net, curvature, problem.loader
            index = ekfac.Index.build(*given, example_bytes=size, **QUIET)
            found[f"Index, {size}"] = scored(problem, curvature, index)
    for size in SIZES:
        by_damping = randomly_projected(problem, size)
        found[f"Random, {size}"] = by_damping[0]
        found[f"Random, {size}, best eps"] = max(by_damping, key=problem.lds)
    return found


def randomly_projected(problem, size):
    """The usual index: each layer's gradient between two random matrices, in float16.

    The empirical Fisher is fitted in that space. It is damped by 0.1, 1 and 10 times its mean.
    """
    layers = {n: m for n, m in problem.net.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    side, weights = int((size / 2 / len(layers)) ** 0.5), dict(problem.net.named_parameters())
    shapes = {f"{n}.weight": m.weight.flatten(1).shape for n, m in layers.items()}
    sides = {
        name: [torch.randn(n, side).to(weights[name]) / math.sqrt(n) for n in shape]
        for name, shape in shapes.items()
    }

    def loss(chosen, x, y):
        logits = torch.func.functional_call(problem.net, chosen, x[None])
        return each_loss(logits, y[None])[0]

    def projected(x, y):
        slopes = torch.func.grad(loss)({name: weights[name].detach() for name in sides}, x, y)
        return torch.stack(
            [(a.T @ slopes[n].flatten(1) @ b).flatten() for n, (a, b) in sides.items()]
        )

    train, queries = (
        torch.vmap(projected, chunk_size=64)(*data.tensors).detach().transpose(0, 1)
        for data in (problem.train, problem.queries)
    )
    scales = train.abs().amax(2, keepdim=True).clamp(min=1e-30)
    train = ((train / scales).half() * scales).double()
    values, bases = torch.linalg.eigh(train.mT @ train)
    train, queries, values = train @ bases, queries.double() @ bases, values[:, None]
    dampings = (share * values.mean(2, keepdim=True) for share in (0.1, 1, 10))
    return [(queries / (values + eps) @ train.mT).sum(0) for eps in dampings]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--model", nargs="+", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--cache", metavar="DIR")
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    warnings.simplefilter("ignore")
    tables = {by_defaults: [], by_size: []}
    headers = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.model:
            given = name, arguments.data, arguments.device, arguments.cache or scratch
            problem = Retrained.cached(*given)
            for measure, rows in tables.items():
                headers[measure] = found = measure(problem)
                rows.append([name, *(f"{problem.lds(scores):.3f}" for scores in found.values())])
                print(rows[-1], flush=True)
    for measure, rows in tables.items():
        print(timing.table(["Net", *headers[measure]], rows), end="\n\n")


if __name__ == "__main__":
    main()
