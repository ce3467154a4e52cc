"""How many of the exact top 10 an index finds, for distilgpt2 on passages of Shakespeare.

Beside the index as it is run the two projections that it lies between: the leading directions
alone, and a random projection of all of them.
"""

import math
import tempfile
from contextlib import nullcontext
from functools import partial
from unittest import mock

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ekfac
from benchmarks.programs.attribution import QUIET
from benchmarks.tools import timing
from benchmarks.workloads import readers
from ekfac.curvature.index import plan

POSITIONS, BATCH = 32, 16
# Changes to the plan's constants.
PROJECTIONS = {
    "Index": {},
    "Leading directions": {"_REACH": 0},
    "Random projection": {
        "_REACH": 1,
        "_ENOUGH": 1,
        "_CANDIDATES": 1,
        "_FOLD_FROM": 1,
        "_PEAKS_FROM": math.inf,
    },
}


def recall(exact, found, among):
    best, candidates = exact.topk(10).indices, found.topk(among).indices
    return f"{(best[:, :, None] == candidates[:, None]).any(2).float().mean():.0%}"


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--passages", type=int, default=1024)
    parser.add_argument("--fitted", type=int, default=256, help="how many the curvature is of")
    parser.add_argument("--queries", type=int, default=32)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    torch.manual_seed(1)
    net = AutoModelForCausalLM.from_pretrained(arguments.model).to(arguments.device)
    text = readers.find(arguments.data, "tinyshakespeare.txt").read_text("utf-8")
    tokens = torch.tensor(AutoTokenizer.from_pretrained(arguments.model)(text).input_ids)
    passages = tokens.unfold(0, POSITIONS, POSITIONS)
    passages = passages[torch.randperm(len(passages))]
    train, queries = (
        [{"input_ids": batch, "use_cache": False} for batch in part.split(BATCH)]
        for part in (passages[: arguments.passages], passages[-arguments.queries :])
    )
    fitted = train[: arguments.fitted // BATCH]
    curvature = ekfac.fit(net, fitted, likelihood="categorical", only="*.h.*", **QUIET)
    ask = partial(ekfac.influence, net, curvature, queries, **QUIET)
    exact, rows = ask(train, query_chunk=arguments.queries), []
    for name, changes in PROJECTIONS.items():
        changed = mock.patch.multiple(plan, **changes) if changes else nullcontext()
        with tempfile.TemporaryDirectory() as folder, changed:
            found = ask(ekfac.Index.build(folder, net, curvature, train, **QUIET))
        rows.append([name, *(recall(exact, found, among) for among in (50, 20))])
        print(rows[-1], flush=True)
    print(timing.table(["Projection", "In its top 50", "In its top 20"], rows))


if __name__ == "__main__":
    main()
