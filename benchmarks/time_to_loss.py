"""How soon each optimiser reaches the held-out loss that tuned AdamW ends with.

Rates and budgets are read from settings.json. Each optimiser runs on three seeds, and if the
median loss misses the target its budget grows until it does not. --tune searches for the
settings again first, on one seed, which takes hours.

Results gather in --out, so workloads and optimisers can be run one at a time.
"""

import json
import statistics
from dataclasses import asdict
from functools import cache
from pathlib import Path

import timing
import torch
from matplotlib.figure import Figure
from optimizers import OPTIMIZERS
from search import ladder, smallest_budget, tune
from training import train
from workloads import MAIN, WORKLOADS

SETTINGS = Path(__file__).with_name("settings.json")
CURVE_POINTS = 8


def read(path):
    return json.loads(path.read_text()) if path.exists() else {}


def search(workload, data, name, known):
    """The best settings at the budget last found, and the smallest budget for them."""
    build, start = OPTIMIZERS[name]

    @cache
    def loss(budget, **settings):
        result = train(workload, data, build, settings, budget, seed=0).loss
        print(f"  {name} {settings}, {budget} steps: {result:.4f}", flush=True)
        return result

    previous = known.get(name, {"settings": start, "budget": workload.budget})
    settings = tune(lambda trial: loss(previous["budget"], **trial), previous["settings"])
    if name == "AdamW":
        return {
            "settings": settings,
            "budget": workload.budget,
            "loss": loss(workload.budget, **settings),
        }
    budget = smallest_budget(
        lambda steps: loss(steps, **settings) <= known["AdamW"]["loss"],
        ladder(workload.budget),
        previous["budget"],
    )
    return {"settings": settings, "budget": budget or workload.budget}


def measure(workload, data, name, found, target, seeds):
    for budget in (steps for steps in ladder(workload.budget) if steps >= found["budget"]):
        runs = []
        for seed in range(seeds):
            points = CURVE_POINTS if seed == 0 else 1
            runs.append(
                train(workload, data, OPTIMIZERS[name][0], found["settings"], budget, seed, points)
            )
            outcome = f"{runs[-1].loss:.4f} in {runs[-1].seconds:.1f} s"
            print(f"  {name}, {budget} steps, seed {seed}: {outcome}", flush=True)
            misses = 0 if target is None else sum(run.loss > target for run in runs)
            if misses > seeds // 2 and budget < workload.budget:
                break
        if misses <= seeds // 2:
            break
    return {"settings": found["settings"], "budget": budget, "runs": list(map(asdict, runs))}


def median(result, field):
    values = [run[field] for run in result["runs"] if run[field] is not None]
    return statistics.median(values) if values else None


def table(results):
    target, baseline = (median(results["AdamW"], field) for field in ("loss", "seconds"))
    rows = []
    for name in filter(results.get, OPTIMIZERS):
        result = results[name]
        loss, accuracy, seconds = (median(result, f) for f in ("loss", "accuracy", "seconds"))
        rows.append(
            [
                name,
                ", ".join(f"{key} {value}" for key, value in result["settings"].items())
                or "defaults",
                result["budget"],
                f"{loss:.4g}",
                "" if accuracy is None else f"{accuracy:.1%}",
                f"{seconds:.1f}",
                f"{baseline / seconds:.2f}×" if loss <= target else "not reached",
            ]
        )
    return timing.table(["", "Settings", "Steps", "Loss", "Accuracy", "Seconds", "Sooner"], rows)


def plot(results, title, path):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    panel = figure.subplots()
    for index, name in enumerate(OPTIMIZERS):
        if name in results and (curve := results[name]["runs"][0]["curve"]):
            panel.plot(*zip(*curve, strict=True), ".-", label=name, color=f"C{index}")
    target = median(results["AdamW"], "loss")
    panel.axhline(target, color="grey", linestyle=":")
    panel.set(
        xlabel="Seconds", ylabel="Held-out loss", title=title, ylim=(0.9 * target, 1.9 * target)
    )
    panel.legend()
    figure.savefig(path, dpi=100)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="+", choices=WORKLOADS, default=list(MAIN))
    parser.add_argument(
        "--optimizer", nargs="+", choices=OPTIMIZERS, help="default: all with settings"
    )
    parser.add_argument(
        "--tune", action="store_true", help="search again, and rewrite settings.json"
    )
    parser.add_argument("--seeds", type=int, default=3, choices=(1, 3, 5))
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    # The first optimiser of a process imports much of torch, which is no one's training time.
    torch.optim.SGD([torch.zeros(1)]).step()
    settings = read(SETTINGS)
    for title in arguments.workload:
        workload, known = WORKLOADS[title], settings.setdefault(title, {})
        data = workload.load(arguments.data, arguments.device)
        arguments.out.mkdir(parents=True, exist_ok=True)
        results = read(path := arguments.out / f"{title}.json")
        wanted = {*(arguments.optimizer or known), *({"AdamW"} - set(results))}
        print(f"\n### {title}\n")
        for name in filter(wanted.__contains__, OPTIMIZERS):
            if arguments.tune or name not in known:
                known[name] = search(workload, data, name, known)
                SETTINGS.write_text(json.dumps(settings, indent=1) + "\n")
            target = None if name == "AdamW" else median(results["AdamW"], "loss")
            results[name] = measure(workload, data, name, known[name], target, arguments.seeds)
            path.write_text(json.dumps(results))
        path.with_suffix(".md").write_text(table(results) + "\n")
        plot(results, title, path.with_suffix(".png"))
        print(f"\n{table(results)}")


if __name__ == "__main__":
    main()
