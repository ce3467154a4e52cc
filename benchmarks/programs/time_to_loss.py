"""How soon each optimiser reaches the held-out loss that tuned AdamW ends with.

Rates and budgets are read from settings.json. An optimiser that has no entry there, or any with
--tune, is first tuned on one seed, which takes hours. A scheduled optimiser's budget then moves
to the least at which the median of the seeds reaches the target. One with no schedule runs
until it does.

Results gather in --out, so workloads and optimisers can be run one at a time.
"""

import json
import statistics
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch

from benchmarks.tools import timing
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.tools.search import ladder, nearest_budget, smallest_budget, tune
from benchmarks.workloads.catalog import WORKLOADS

SETTINGS = Path(__file__).with_name("settings.json")


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def store(path, key, name, entry):
    """Reads the file again first, since another process may be counting steps too."""
    content = read(path)
    content.setdefault(key, {})[name] = entry
    lines = (
        f' "{title}": {{\n'
        + ",\n".join(f'  "{name}": {json.dumps(item)}' for name, item in entries.items())
        + "\n }"
        for title, entries in content.items()
    )
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


class Race:
    """One optimiser on one workload. The target is None for AdamW, which sets it."""

    def __init__(self, workload, data, name, target):
        self.workload, self.data, self.name, self.target = workload, data, name, target
        self.contestant, self.budgets = OPTIMIZERS[name], ladder(workload.budget)
        self.run = cache(self.run)

    def run(self, budget, seed, **settings):
        """With no budget, it stops at the target."""
        training = self.contestant.training(self.workload, self.data, settings, seed, budget)
        if budget is None:
            run = training.first_to_reach(self.target, self.budgets)
        else:
            run = training.advance(budget).result()
        print(f"  {self.name} {settings}, seed {seed}: {run}", flush=True)
        return run

    def search(self, start):
        """The best settings at the budget last found, and the smallest budget for them."""
        budget = start["budget"] if self.target else self.workload.budget
        settings = start["settings"]
        if not self.contestant.tuned_as:
            settings = tune(lambda trial: self.run(budget, 0, **trial).loss, settings)
        if self.target and self.contestant.scheduled:
            budget = smallest_budget(
                lambda steps: self.run(steps, 0, **settings).loss <= self.target,
                self.budgets,
                min(self.budgets, key=lambda steps: abs(steps - budget)),
            )
        return {"settings": settings, "budget": budget or self.workload.budget}

    def measure(self, found, seeds):
        def runs(budget):
            return [self.run(budget, seed, **found["settings"]) for seed in range(seeds)]

        def reaches(budget):
            return statistics.median(run.loss for run in runs(budget)) <= self.target

        budget = found["budget"] if self.contestant.scheduled else None
        if budget and self.target:  # which moves with the seeds, and with the machine's rounding
            budget = nearest_budget(reaches, self.budgets, budget)
        return {"settings": found["settings"], "runs": list(map(asdict, runs(budget)))}


def median(result, field):
    return statistics.median(run[field] for run in result["runs"])


def record(result, target):
    """Returns what settings.json keeps of a result, for the programs that build on the race."""
    loss, seeds = median(result, "loss"), len(result["runs"])
    outcome = {"loss": float(f"{loss:.5g}")} if target is None else {"misses": loss > target}
    return {
        "settings": result["settings"],
        "budget": median(result, "steps"),
        "seeds": seeds,
    } | outcome


def table(results):
    adamw, rows = results["AdamW"], []
    for name in filter(results.get, OPTIMIZERS):
        result = results[name]
        steps, loss, seconds = (median(result, field) for field in ("steps", "loss", "seconds"))
        gains = [f"{median(adamw, f) / median(result, f):.2f}×" for f in ("steps", "seconds")]
        settings = ", ".join(f"{key} {value}" for key, value in result["settings"].items())
        rows.append(
            [
                name,
                settings or "defaults",
                len(result["runs"]),
                steps,
                f"{loss:.4g}",
                f"{seconds:.1f}",
            ]
            + (gains if loss <= median(adamw, "loss") else ["not reached", ""])
        )
    header = ["", "Settings", "Seeds", "Steps", "Loss", "Seconds", "Fewer steps", "Sooner"]
    return timing.table(header, rows)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--optimizer", nargs="+", choices=OPTIMIZERS, help="default: all with settings"
    )
    parser.add_argument(
        "--tune", action="store_true", help="search again, and rewrite settings.json"
    )
    parser.add_argument("--record", action="store_true", help="keep the steps in settings.json")
    parser.add_argument("--seeds", type=int, default=3, choices=(1, 3, 5))
    timing.add_results_option(parser)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    # The first optimiser of a process imports much of torch, which is no one's training time.
    torch.optim.SGD([torch.zeros(1)]).step()
    path = timing.results_file(arguments, "time_to_loss.json")
    for title in arguments.workload:
        workload, known = WORKLOADS[title], read(SETTINGS).get(title, {})
        data = workload.load(arguments.data, arguments.device)
        wanted = set(arguments.optimizer or [*known, "AutoKFAC"])
        wanted |= {"AdamW"} - set(read(path).get(title, ()))
        print(f"\n### {title}\n")
        for name in filter(wanted.__contains__, OPTIMIZERS):
            target = None if name == "AdamW" else median(read(path)[title]["AdamW"], "loss")
            race = Race(workload, data, name, target)
            found = known.get(
                name, {"settings": race.contestant.start, "budget": workload.budget // 2}
            )
            if race.contestant.tuned_as:
                found["settings"] = read(SETTINGS)[title][race.contestant.tuned_as]["settings"]
            if found["settings"] and (arguments.tune or name not in known):
                store(SETTINGS, title, name, found := race.search(found))
            store(path, title, name, result := race.measure(found, arguments.seeds))
            if arguments.record:
                store(SETTINGS, title, name, record(result, target))
        print(f"\n{table(read(path)[title])}")


if __name__ == "__main__":
    main()
