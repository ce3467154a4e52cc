"""The steps and seconds that AutoKFAC needs without each of its rules, over those with it.

A run's steps are interpolated between two evaluations, since most effects are smaller than a rung
of the race's ladder. One that misses AdamW's loss counts as taking AdamW's steps. With --cost, it
times steps instead of counting them, so nothing else may be running. Results gather in --out.

With --loss, it prints the held-out loss after AdamW's steps. That suits a run that misses the
target even with every rule.
"""

import math
import statistics
from functools import cache, partial

from benchmarks.programs.time_to_loss import SETTINGS, read, store
from benchmarks.tools import timing
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.tools.rules import RULES, without
from benchmarks.workloads.catalog import TUNED_ON

GAP = 1.25  # The ratio between the steps of two evaluations.
TIMED = 20, 60  # The steps whose cost is compared.


def crossing(loss_after, target, first, last):
    """Returns the step at which a loss falls to the target, between `first` and `last`."""
    stop, before = round(first), None
    while (loss := loss_after(stop)) > target:
        if stop == last:
            return last
        stop, before = min(round(stop * GAP), last), (stop, loss)
    if before is None or before[1] == math.inf:
        return stop
    return before[0] * (stop / before[0]) ** ((before[1] - target) / (before[1] - loss))


class Trial:
    """One workload, with the settings and the target that the race has for it."""

    def __init__(self, title, arguments):
        self.workload, self.settings = TUNED_ON[title], read(SETTINGS)[title]
        self.data = self.workload.load(arguments.data, arguments.device)

    def training(self, contestant, seed, budget=None):
        settings = self.settings["AdamW"]["settings"] if contestant == "swap" else {}
        return OPTIMIZERS[contestant].training(self.workload, self.data, settings, seed, budget)

    def steps(self, contestant, rule, seed):
        """A scheduled contestant needs a run for each evaluation, and the other only one."""
        start = partial(self.training, contestant, seed)
        unscheduled = cache(start)

        def loss_after(steps):
            run = start(steps) if OPTIMIZERS[contestant].scheduled else unscheduled()
            return run.advance(steps).result().loss

        # One seed can be well ahead of the race's median. Early evaluations of one run are cheap.
        rungs = 2 if OPTIMIZERS[contestant].scheduled else 5
        first = self.settings[contestant]["budget"] / GAP**rungs
        with without(rule):
            return crossing(loss_after, self.settings["AdamW"]["loss"], first, self.workload.budget)

    def final_loss(self, contestant, rule, seed):
        steps = self.workload.budget
        with without(rule):
            return self.training(contestant, seed, steps).advance(steps).result().loss

    def costs(self, rules):
        """Returns a step's time without each rule, over that with all. The runs take turns."""
        runs, seconds = {rule: self.training("AutoKFAC", 0) for rule in [None, *rules]}, {}
        for stop in range(TIMED[0], TIMED[1] + 1, 10):
            for rule, run in runs.items():
                with without(rule):
                    seconds.setdefault(rule, []).append(run.advance(stop).seconds)
        spent = {rule: times[-1] - times[0] for rule, times in seconds.items()}
        return {rule: spent[rule] / spent[None] for rule in rules}


def row(rule, steps, costs):
    mean, whole = statistics.geometric_mean, RULES[rule].contestant
    ratios = {
        title: mean(own[rule]) / mean(own[whole]) for title, own in steps.items() if rule in own
    }
    seconds = {title: ratio * costs.get(title, {}).get(rule, 1) for title, ratio in ratios.items()}
    worst = sorted(seconds, key=seconds.get, reverse=True)[:2]
    return [
        rule,
        len(ratios),
        *(f"{statistics.median(each.values()):.2f}" for each in (ratios, seconds)),
        ", ".join(f"{title} {seconds[title]:.2f}" for title in worst),
    ]


def print_losses(arguments):
    rows, seeds = [], range(arguments.seeds)
    for title in arguments.workload:
        final_loss = cache(Trial(title, arguments).final_loss)
        for rule in arguments.rule:
            contestant = RULES[rule].contestant
            losses = (
                statistics.mean(final_loss(contestant, name, seed) for seed in seeds)
                for name in (contestant, rule)
            )
            rows.append([title, rule, *(f"{loss:.4g}" for loss in losses)])
    print(timing.table(["Workload", "Rule", "With it", "Without it"], rows))


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="*", choices=TUNED_ON, default=list(TUNED_ON))
    parser.add_argument("--rule", nargs="+", choices=RULES, default=list(RULES))
    parser.add_argument("--seeds", type=int, default=1)
    measure = parser.add_mutually_exclusive_group()
    measure.add_argument("--cost", action="store_true")
    measure.add_argument("--loss", action="store_true")
    timing.add_results_option(parser)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    if arguments.loss:
        print_losses(arguments)
        return
    paths = [timing.results_file(arguments, f"ablation_{kind}.json") for kind in ("steps", "costs")]
    for title in arguments.workload:
        trial = Trial(title, arguments)
        if arguments.cost:
            for rule, cost in trial.costs([r for r in arguments.rule if RULES[r].has_cost]).items():
                store(paths[1], title, rule, cost)
            continue
        for rule in arguments.rule:
            contestant = RULES[rule].contestant
            for name in (contestant, rule):
                found = read(paths[0]).get(title, {}).get(name, [])
                for seed in range(len(found), arguments.seeds):
                    store(
                        paths[0],
                        title,
                        name,
                        found := [*found, trial.steps(contestant, name, seed)],
                    )
    steps, costs = map(read, paths)
    measured = [rule for rule in RULES if any(rule in own for own in steps.values())]
    header = ["Without", "Workloads", "Steps", "Seconds", "The most seconds"]
    print(timing.table(header, [row(rule, steps, costs) for rule in measured]))


if __name__ == "__main__":
    main()
