"""What KFAC(net, "auto") and EKFAC(net, "auto") gain in front of a tuned SGD or AdamW.

The optimiser keeps the rate and the schedule that are best for it alone. Each preconditioner is
run for the same steps, and then for the fewest that reach the bare optimiser's loss. Counts that
in_front.json has are not made again, so delete a workload there to repeat it. With --time, the
counted runs take turns in one process, as in side_by_side.py.
"""

from pathlib import Path

from benchmarks.programs.side_by_side import SLOW_STEP, Lap, median, take_turns
from benchmarks.programs.time_to_loss import SETTINGS, Race, read, store
from benchmarks.tools import timing
from benchmarks.tools.search import smallest_budget, tune
from benchmarks.workloads.catalog import SET_ASIDE, WORKLOADS

COUNTS = Path(__file__).with_name("in_front.json")
BASES, KINDS = ("SGD", "AdamW"), ("KFAC", "EKFAC")


def count_bare(title, data, base):
    """Returns the optimiser's best rate and its loss. The race has tuned AdamW already."""
    workload = WORKLOADS[title]
    race = Race(workload, data, base, None)
    known = read(COUNTS).get(title, {}).get(base) or read(SETTINGS)[title].get(base)
    if known:
        settings = known["settings"]
    else:
        settings = tune(lambda trial: race.run(workload.budget, 0, **trial).loss, {"lr": 0.2})
    loss = race.run(workload.budget, 0, **settings).loss
    return {"settings": settings, "budget": workload.budget, "loss": loss}


def count_preconditioned(workload, data, name, bare):
    """Returns the loss after the bare optimiser's steps, and the fewest that reach its loss."""
    race = Race(workload, data, name, bare["loss"])

    def loss(budget):
        return race.run(budget, 0, **bare["settings"]).loss

    guess = min(race.budgets, key=lambda steps: abs(steps - workload.budget / 2))
    budget = smallest_budget(lambda steps: loss(steps) <= bare["loss"], race.budgets, guess)
    return {"settings": bare["settings"], "budget": budget, "loss": loss(workload.budget)}


def count(title, data, base):
    known = read(COUNTS).get(title, {})
    if "loss" not in known.get(base, {}):
        known[base] = count_bare(title, data, base)
        store(COUNTS, title, base, known[base])
    for name in (f"{kind}+{base}" for kind in KINDS):
        if name not in known:
            store(
                COUNTS, title, name, count_preconditioned(WORKLOADS[title], data, name, known[base])
            )


def timed(title, data, base, limit):
    """Returns each run's seconds. One that misses the bare optimiser's loss is not timed."""
    records = read(COUNTS)[title]
    names = [name for name in records if name.endswith(base) and records[name]["budget"]]
    return take_turns({n: Lap(WORKLOADS[title], data, n, records[n], limit) for n in names})


def table(titles, base, seconds):
    """Returns a row for each workload, and rows of medians. A miss counts as a gain of 0."""
    names, counts = [f"{kind}+{base}" for kind in KINDS], read(COUNTS)
    rows, gains, slow = [], {}, []
    for title in (title for title in titles if names[-1] in counts.get(title, ())):
        bare, ours = counts[title][base], [counts[title][name] for name in names]
        times = seconds.get(title, {})
        step = times.get(base, 0) / bare["budget"]
        gains[title] = [bare["budget"] / run["budget"] if run["budget"] else 0 for run in ours]
        gains[title] += [times[base] / times[n] if n in times else 0 for n in names]
        slow += [title] * (step > SLOW_STEP)
        rows.append(
            [
                title + " †" * (title in SET_ASIDE),
                bare["settings"]["lr"],
                f"{1000 * step:.1f}" if step else "",
                *(f"{run['loss'] / bare['loss']:.3f}" for run in ours),
                *(f"{gain:.2f}×" if gain else "" for gain in gains[title]),
            ]
        )
    aside = [title for title in gains if title in SET_ASIDE]
    for label, subset in (("all", gains), ("set aside", aside), ("steps over 10 ms", slow)):
        columns = zip(*map(gains.get, subset), strict=True)
        rows += [[f"**Median, {label}**", "", "", "", "", *map(median, columns)]] * bool(subset)
    figures = (
        f"{figure}, `{kind}`" for figure in ("Loss", "Fewer steps", "Sooner") for kind in KINDS
    )
    return timing.table([f"In front of {base}", "Rate", "Bare step, ms", *figures], rows)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=list(read(COUNTS)))
    parser.add_argument("--base", nargs="+", choices=BASES, default=BASES)
    parser.add_argument("--time", action="store_true")
    parser.add_argument("--limit", type=float, default=5, help="in seconds, for each timed run")
    timing.add_results_option(parser)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    path = timing.results_file(arguments, "in_front.json")
    for title in arguments.workload:
        data = WORKLOADS[title].load(arguments.data, arguments.device)
        for base in arguments.base:
            count(title, data, base)
            if arguments.time:
                # A short run comes first, since a process's first steps import much of torch.
                timed(title, data, base, limit=0.01)
                for name, seconds in timed(title, data, base, arguments.limit).items():
                    store(path, title, name, seconds)
    print(*(table(WORKLOADS, base, read(path)) for base in arguments.base), sep="\n\n")


if __name__ == "__main__":
    main()
