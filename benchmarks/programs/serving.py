"""What one prediction of `Laplace`, and one query of an index, cost beside the plain net.

The plain net runs under `no_grad`. Each figure is the median of calls that take turns.
"""

import statistics
import tempfile
from functools import partial

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import ekfac
from benchmarks.programs.attribution import QUIET
from benchmarks.tools import timing

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
QUESTIONS = ["Where is the card that I ordered last week?", "Why was I charged twice?"] * 16


def minilm():
    """The encoder is not frozen, and a question has 12 tokens."""
    net = AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=77)
    tokenize = partial(AutoTokenizer.from_pretrained(MINILM), padding=True, return_tensors="pt")
    batch = {**tokenize(QUESTIONS), "labels": torch.randint(77, (len(QUESTIONS),))}
    return net, batch, "classifier"


class Bags(nn.Module):
    """It has 19 million frozen weights, of which a prediction reads very few."""

    def __init__(self):
        super().__init__()
        self.words = nn.EmbeddingBag(50_000, 384).requires_grad_(False)
        self.head = nn.Linear(384, 5)

    def forward(self, tokens):
        return self.head(self.words(tokens).tanh())


def bags():
    batch = {"tokens": torch.randint(50_000, (32, 12)), "labels": torch.randint(5, (32,))}
    return Bags(), batch, "head"


def milliseconds(works, device, rounds):
    spent = [[timing.timed(work, device)[1] for work in works] for _ in range(rounds)]
    return [1000 * statistics.median(each) for each in zip(*spent, strict=True)]


def measured(make, size, arguments):
    torch.manual_seed(0)
    net, batch, head = make()
    net, device = net.to(arguments.device).eval(), arguments.device
    query = {name: tensor[:size].to(device) for name, tensor in batch.items()}
    inputs = {name: tensor for name, tensor in query.items() if name != "labels"}
    laplace = ekfac.Laplace(net, [batch], "categorical", only=head, **QUIET).tune()
    plain = torch.no_grad()(partial(net, **inputs))
    alone, predicted = milliseconds(
        [plain, partial(laplace.predict, inputs)], device, arguments.rounds
    )
    with tempfile.TemporaryDirectory() as folder:
        index = ekfac.Index.build(folder, net, laplace.curvature, [batch], **QUIET)
        ask = partial(ekfac.influence, net, laplace.curvature, [query], index, top_k=5, **QUIET)
        (asked,) = milliseconds([ask], device, arguments.rounds)
    return [f"{alone:.2f}", f"{predicted:.2f}", f"{predicted / alone:.2f}", f"{asked:.1f}"]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    rows = [
        [name, size, *measured(make, size, arguments)]
        for name, make in (("MiniLM", minilm), ("Bags of words", bags))
        for size in (1, 32)
    ]
    header = ["Net", "Inputs", "Plain, ms", "`predict`, ms", "÷ plain", "Index query, ms"]
    print(timing.table(header, rows))


if __name__ == "__main__":
    main()
