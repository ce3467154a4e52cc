"""The seconds that each optimiser takes for the steps in which it reaches tuned AdamW's loss.

The steps are those in settings.json, which time_to_loss.py has counted. All the runs of a workload
take turns in one process, so that a busy machine slows them alike. A run that has used up --limit
stops, and the rest of its steps count at the cost of its later half. Results gather in --out.
With --memory, it gives each model's size and its peak memory instead.
"""

import statistics
from functools import partial

from benchmarks.programs.time_to_loss import SETTINGS, read, store
from benchmarks.tools import timing
from benchmarks.tools.memory import peak_megabytes
from benchmarks.tools.optimizers import OPTIMIZERS
from benchmarks.workloads.catalog import HELD_BACK, SET_ASIDE, WORKLOADS

OURS, PEERS = ["AutoKFAC", "swap"], ["Muon", "SOAP"]
TURN = 10  # In steps. It is the gap between SOAP's refreshes.
LEAST_TURNS = 2
WATCHED = 4  # The steps over which memory is watched. Three of them are refreshes.
SLOW_STEP = 0.01  # In seconds. Jobs whose AdamW step takes longer have a median of their own.


class Lap:
    """One contestant's run, and its steps and seconds after each turn."""

    def __init__(self, workload, data, name, record, limit):
        self.steps, self.limit = record["budget"], limit
        self.run = OPTIMIZERS[name].training(workload, data, record["settings"], 0, self.steps)
        self.marks = []

    def progress(self):
        """Returns a fraction that is 1 or more once the run is over."""
        used = min(self.run.seconds / self.limit, len(self.marks) / LEAST_TURNS)
        return max(self.run.steps / self.steps, used)

    def take_turn(self):
        self.run.advance(min(self.run.steps + TURN, self.steps))
        self.marks.append((self.run.steps, self.run.seconds))

    def seconds(self):
        (then, before), (now, spent) = self.marks[(len(self.marks) - 1) // 2], self.marks[-1]
        return spent + (self.steps - now) * (spent - before) / max(now - then, 1)


def timed(workload, data, records, limit):
    """Returns each contestant's seconds. A peer that misses the target is not timed."""
    names = ["AdamW", *OURS, *(name for name in PEERS if not records[name].get("misses"))]
    return take_turns({name: Lap(workload, data, name, records[name], limit) for name in names})


def take_turns(laps):
    """Runs the laps to their ends, and returns the seconds of each."""
    while (behind := min(laps.values(), key=Lap.progress)).progress() < 1:
        behind.take_turn()
    return {name: lap.seconds() for name, lap in laps.items()}


def footprint(workload, data, records):
    """Returns the model's number of weights, and the peak megabytes of AdamW's run and of ours.

    A peak is that of all tensors, with the model's and without the data set's.
    """

    def train(name):
        settings, budget = records[name]["settings"], records[name]["budget"]
        OPTIMIZERS[name].training(workload, data, settings, 0, budget).advance(WATCHED)

    peaks = [peak_megabytes(partial(train, name), data[0][0].device) for name in ["AdamW", *OURS]]
    return sum(weight.numel() for weight in workload.model().parameters()), *peaks


def gain(seconds, records, name, rivals):
    """Returns how many times sooner `name` is than its best rival, or None if all rivals miss.

    If `name` misses the target, that counts as 0.
    """
    theirs = [seconds[rival] for rival in rivals if rival in seconds]
    return min(theirs) / seconds[name] * (not records[name].get("misses")) if theirs else None


def tables(results, settings):
    """Returns a table with a row for each workload, and one of medians."""
    pairs = [(OURS[0], ["AdamW"]), (OURS[1], ["AdamW"]), (OURS[0], PEERS)]
    header, rows, gains, step = ["Sooner", "The swap, sooner", "Sooner than both peers"], [], {}, {}
    for title in filter(results.get, WORKLOADS):
        seconds, records = results[title], settings[title]
        gains[title] = [gain(seconds, records, *pair) for pair in pairs]
        step[title] = seconds["AdamW"] / records["AdamW"]["budget"]
        times = [
            "never" if records[name].get("misses") else f"{seconds[name]:.1f}"
            for name in ["AdamW", *OURS, *PEERS]
        ]
        cells = [f"{figure:.2f}×" if figure else "" for figure in gains[title]]
        rows.append(
            [title + " †" * (title in SET_ASIDE), f"{1000 * step[title]:.1f}", *times, *cells]
        )
    subsets = {
        "All": list(gains),
        "AdamW's step takes over 10 ms": [title for title in gains if step[title] > SLOW_STEP],
        "Set aside": [title for title in gains if title in SET_ASIDE],
        "Set aside last": [title for title in gains if title in HELD_BACK],
    }
    medians = [
        [label, len(titles), *map(median, zip(*map(gains.get, titles), strict=True))]
        for label, titles in subsets.items()
    ]
    return (
        timing.table(["Workload", "AdamW's step, ms", "AdamW", *OURS, *PEERS, *header], rows),
        timing.table(["Median", "Workloads", *header], [row for row in medians if row[1]]),
    )


def median(gains):
    known = [figure for figure in gains if figure is not None]
    return f"{statistics.median(known):.2f}×" if known else ""


def footprints(titles, settings, arguments):
    """Returns a table with a row for each workload."""
    rows = []
    for title in titles:
        workload = WORKLOADS[title]
        data = workload.load(arguments.data, arguments.device)
        count, *peaks = footprint(workload, data, settings[title])
        rows.append([title, f"{count:,}", *(f"{peak:,.1f}" for peak in peaks)])
    return timing.table(["Workload", "Weights", "AdamW, MB", *OURS], rows)


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--workload", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--limit", type=float, default=20, help="in seconds, for each run")
    parser.add_argument("--memory", action="store_true")
    timing.add_results_option(parser)
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    settings = read(SETTINGS)
    if arguments.memory:
        print(footprints(arguments.workload, settings, arguments))
        return
    path = timing.results_file(arguments, "side_by_side.json")
    # The first steps of a process import much of torch, which is no one's training time.
    first = WORKLOADS["tabular"]
    warm = {
        name: record | {"budget": TURN, "misses": False}
        for name, record in settings["tabular"].items()
    }
    timed(first, first.load(None, arguments.device), warm, arguments.limit)
    for title in arguments.workload:
        workload = WORKLOADS[title]
        data = workload.load(arguments.data, arguments.device)
        for name, seconds in timed(workload, data, settings[title], arguments.limit).items():
            store(path, title, name, seconds)
    print(*tables(read(path), settings), sep="\n\n")


if __name__ == "__main__":
    main()
