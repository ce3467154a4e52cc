"""Influence scores beside kronfluence, and Laplace predictions beside laplace-torch.

Each model is trained first, with 5% of its labels changed. Every library is then timed from the
start of its fit to its result, on the same weights and batches. Memory is in tensors.
"""

import copy
import logging
import statistics
import tempfile
import warnings
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import ekfac
from benchmarks.tools import peers, timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.workloads import readers

QUERIES, CHANGED = 64, 0.05
QUIET = {"progress": False}


class LanguageModel(nn.Module):
    """Two blocks of width 64. With `last`, it predicts only the character after its input."""

    def __init__(self, last=False, width=64):
        super().__init__()
        self.last, self.tokens = last, nn.Embedding(65, width).requires_grad_(False)
        self.register_buffer("positions", torch.randn(readers.POSITIONS, width) / 2)
        sizes = {"mix": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        self.blocks = nn.ModuleList(
            nn.ModuleDict(
                {n: nn.Linear(a * width, b * width, False) for n, (a, b) in sizes.items()}
            )
            for _ in range(2)
        )
        self.head = nn.Linear(width, 65, False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions
        for block in self.blocks:
            heads = block.mix(F.layer_norm(x, x.shape[-1:])).unflatten(-1, (3, 4, -1))
            query, key, value = heads.permute(2, 0, 3, 1, 4)
            # Written out, since laplace-torch maps the backward pass and the fused one cannot be.
            future = x.new_full((x.shape[1],) * 2, -torch.inf).triu(1)
            mixed = (query @ key.mT / 4 + future).softmax(-1) @ value
            x = x + block.out(mixed.transpose(1, 2).flatten(2))
            x = x + block.down(F.gelu(block.up(F.layer_norm(x, x.shape[-1:]))))
        return self.head(F.layer_norm(x[:, -1] if self.last else x, x.shape[-1:]))


# No layer has a bias: laplace-torch gives those blocks of their own, so the numbers would differ.
def perceptron():
    first, second, last = (nn.Linear(a, b, False) for a, b in ((784, 256), (256, 256), (256, 10)))
    return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU(), last)


def convnet():
    layers = [nn.Conv2d(a, b, 3, 2, 1, bias=False) for a, b in ((1, 16), (16, 32), (32, 64))]
    steps = (part for layer in layers for part in (layer, nn.ReLU()))
    return nn.Sequential(*steps, nn.Flatten(), nn.Linear(1024, 10, False))


# Each has its data, the numbers of training and of held-out examples, and its batch size.
MODELS = {
    "mlp": (perceptron, readers.clothes, 2048, 256, 64),
    "convnet": (convnet, readers.clothes, 2048, 1024, 64),
    "language": (LanguageModel, readers.characters, 256, 64, 32),
}


def each_loss(logits, labels):
    losses = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses.view(len(labels), -1).sum(1)


@dataclass
class Problem:
    net: nn.Module
    train: TensorDataset
    held_out: TensorDataset
    batch: int
    changed: int  # the first this many examples have wrong labels

    @classmethod
    def of(cls, name, folder, device, classifier=False):
        make, read, size, unseen, batch = MODELS[name]
        torch.manual_seed(0)
        (x, y), held_out = (
            [t[:n].to(device) for t in part]
            for part, n in zip(read(folder), (size, unseen), strict=True)
        )
        net, changed, y = make().to(device), int(CHANGED * size), y.clone()
        classes = int(y.max()) + 1
        y[:changed] = (y[:changed] + torch.randint_like(y[:changed], 1, classes)) % classes
        optimizer = torch.optim.AdamW(net.parameters(), 3e-3)
        for _ in range(8):
            for rows in torch.randperm(size).split(batch):
                optimizer.zero_grad()
                each_loss(net(x[rows]), y[rows]).mean().backward()
                optimizer.step()
        optimizer.zero_grad()
        if classifier and y.ndim > 1:  # laplace-torch wants one prediction for each example
            net.last, y, held_out[1] = True, y[:, -1], held_out[1][:, -1]
        return cls(net.eval(), TensorDataset(x, y), TensorDataset(*held_out), batch, changed)

    @property
    def loader(self):
        return DataLoader(self.train, self.batch)

    @property
    def queries(self):
        return TensorDataset(*self.held_out[:QUERIES])


def tenths(curvature, count=1):
    """So many tenths of each layer's mean eigenvalue. One is kronfluence's heuristic damping."""
    return {name: count / 10 * p.spectrum.values.mean() for name, p in curvature._parts.items()}


def our_scores(problem, pairwise):
    net, train = problem.net, problem.loader
    curvature = ekfac.fit(net, train, each_loss, **QUIET)
    options = {"loss_fn": each_loss, "eps": tenths(curvature), **QUIET}
    if pairwise:
        queries = DataLoader(problem.queries, QUERIES)
        return ekfac.influence(net, curvature, queries, train, **options)
    return ekfac.self_influence(net, curvature, train, **options)


def their_scores(problem, pairwise, as_ours=True):
    """Without `as_ours` it keeps its defaults."""
    peers.require("kronfluence")
    from kronfluence import Analyzer, FactorArguments, ScoreArguments, Task, prepare_model

    class Loss(Task):
        def compute_train_loss(self, batch, model, sample=False):
            device = next(model.parameters()).device
            logits, labels = model(batch[0].to(device)), batch[1].to(device)
            if sample:
                labels = torch.distributions.Categorical(logits=logits.detach()).sample()
            return each_loss(logits, labels).sum()

        def compute_measurement(self, batch, model):
            return self.compute_train_loss(batch, model)

    with tempfile.TemporaryDirectory() as folder:
        model, data, size = (
            prepare_model(copy.deepcopy(problem.net), Loss()),
            problem.train,
            problem.batch,
        )
        on_cpu = data.tensors[0].is_cpu
        analyzer = Analyzer(
            "run",
            model,
            Loss(),
            on_cpu,
            logging.ERROR,
            output_dir=folder,
            disable_tqdm=True,
            disable_model_save=True,
        )
        # Its decompositions are in float64 by default, and ours are not.
        factors = FactorArguments(use_empirical_fisher=True, eigendecomposition_dtype=torch.float32)
        analyzer.fit_all_factors("f", data, size, factor_args=factors if as_ours else None)
        given = {"score_args": ScoreArguments(damping_factor=None) if as_ours else None}
        if pairwise:
            analyzer.compute_pairwise_scores(
                "s", "f", problem.queries, data, QUERIES, size, **given
            )
            return analyzer.load_pairwise_scores("s")["all_modules"]
        analyzer.compute_self_scores("s", "f", data, size, **given)
        return analyzer.load_self_scores("s")["all_modules"]


def predicted(predict, problem, batch):
    return torch.cat([predict(x).detach() for x in problem.held_out.tensors[0].split(batch)])


def our_laplace(problem, tuned=False, **options):
    laplace = ekfac.Laplace(problem.net, problem.loader, "categorical", **options, **QUIET)
    return predicted(
        (laplace.tune(calibrate=False) if tuned else laplace).predict, problem, problem.batch
    )


def their_laplace(problem, tuned=False):
    laplace = peers.laplace()(problem.net, "classification", "all", "kron")
    laplace.fit(problem.loader)
    if tuned:
        laplace.optimize_prior_precision(pred_type="glm", method="marglik")
    # It holds every Jacobian of a batch, so it is given small ones.
    return predicted(partial(laplace, link_approx="probit"), problem, 8)


def race(title, ours, theirs, device, rounds, memory):
    """A row of the table, and both results."""
    seconds, results = ([], []), [None, None]
    for _ in range(rounds):
        for index, work in enumerate((ours, theirs)):
            start = timing.clock(device)
            results[index] = work().to(device)
            seconds[index].append(timing.clock(device) - start)
    mine, other = map(statistics.median, seconds)
    peaks = [f"{peak_megabytes(work, device):.0f}" if memory else "" for work in (ours, theirs)]
    difference = (results[0] - results[1]).norm() / results[1].norm()
    row = [
        *title,
        f"{mine:.2f}",
        f"{other:.2f}",
        f"{other / mine:.1f}×",
        *peaks,
        f"{difference:.0e}",
    ]
    print(row, flush=True)
    return row, results


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument(
        "--task", nargs="+", choices=("scores", "laplace"), default=["scores", "laplace"]
    )
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--memory", action="store_true", help="run each once more, in the profiler")
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    warnings.simplefilter("ignore")
    run = partial(race, device=arguments.device, rounds=arguments.rounds, memory=arguments.memory)
    # The first use of each library imports much, which is no one's time.
    small = Problem(
        nn.Sequential(nn.Linear(2, 2, False)),
        *[TensorDataset(torch.randn(4, 2), torch.arange(4) % 2)] * 2,
        4,
        0,
    )
    for warm_up in (our_scores, their_scores, our_laplace, their_laplace):
        warm_up(small, True)
    speeds, flipped = [], []
    for name in arguments.model:
        make = partial(Problem.of, name, arguments.data, arguments.device)
        if "scores" in arguments.task:
            problem = make()
            for title, pairwise in ("Pairwise", True), ("Self-influence", False):
                row, results = run(
                    (name, title),
                    *(partial(f, problem, pairwise) for f in (our_scores, their_scores)),
                )
                speeds.append(row)
            losses = torch.cat([each_loss(problem.net(x), y) for x, y in problem.loader])
            top = [scores.topk(problem.changed).indices for scores in (*results, losses)]
            flipped.append(
                [name, problem.changed, *(int((t < problem.changed).sum()) for t in top)]
            )
        if "laplace" in arguments.task:
            problem = make(classifier=True)
            ours, theirs = (partial(f, problem, True) for f in (our_laplace, their_laplace))
            row, _ = run((name, "Laplace"), partial(ours, method="kfac", samples="exact"), theirs)
            speeds.append(row)
    header = [
        "Model",
        "Task",
        "ekfac, s",
        "Peer, s",
        "Faster by",
        "ekfac, MB",
        "Peer, MB",
        "Difference",
    ]
    print(timing.table(header, speeds), end="\n\n")
    print(timing.table(["Model", "Changed", "ekfac finds", "kronfluence", "The loss"], flipped))


if __name__ == "__main__":
    main()
