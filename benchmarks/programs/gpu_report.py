"""Tests this library on your GPU, times it beside fused AdamW and Muon, and writes a report.

It runs the device tests. Then, for GPT-2 and ResNet-50 at real size under bfloat16 autocast, it
times the eager, compiled and captured steps, measures the peak memory, and runs a race. It
downloads nothing. Each part has a share of the minutes, and is stopped if it needs more.

Without a GPU the nets are small, the tests' device is simulated, a stand-in replays the graphs, and
the compiler only traces. That checks this program, and its figures say nothing about a GPU.
"""

import argparse
import multiprocessing
import os
import platform
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

import ekfac
from benchmarks.tools import gpu_jobs, timing
from benchmarks.tools.gpu_jobs import OPTIMIZERS

ROOT = Path(__file__).parents[2]
MODES = ("eager", "compiled", "captured")
# Each part's share of the time that is left when it starts. The races come last, and take the rest.
SHARES = {"tests": 1.9, "steps": 1.0, "compiled": 2.6, "race": 1.5}
OUT_OF_TIME = "out of time"


class Failure(NamedTuple):
    """An error in place of a result. Running out of memory is the card's limit, and no fault."""

    message: str
    is_fault: bool

    @classmethod
    def of(cls, error):
        first_line = next(iter(str(error).splitlines()), "")[:300]
        is_fault = not isinstance(error, torch.OutOfMemoryError)
        return cls(f"{type(error).__name__}: {first_line}", is_fault)

    def __str__(self):
        return "failed" if self.is_fault else "out of memory"


def work(job, model, device, deadline, sender):
    """Runs a job in a process of its own, and sends each result as it comes."""
    torch.set_flush_denormal(True)
    torch.set_float32_matmul_precision("high")
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    try:
        for key, result in job(model, device, deadline):
            sender.send((key, Failure.of(result) if isinstance(result, Exception) else result))
    except Exception as error:
        sender.send(("stopped", Failure.of(error)))


def results_of(job, model, device, seconds):
    """Returns what a job finds in so many seconds. A process can be stopped, even in a compiler."""
    context, deadline, found = multiprocessing.get_context("spawn"), time.time() + seconds, {}
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=work, args=(job, model, device, deadline, sender))
    process.start()
    sender.close()
    try:
        while receiver.poll(max(deadline - time.time(), 0)):
            found.update([receiver.recv()])
    except EOFError:
        process.join(5)
        if process.exitcode:
            found["stopped"] = Failure(f"its process ended with status {process.exitcode}", True)
    process.kill()
    process.join()
    return found


def run_tests(device, selection, seconds):
    """Returns pytest's summary, and whether any test failed."""
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-k", selection]
    command += ["-n", str(min(os.cpu_count(), 4)), str(ROOT / "tests" / "accelerator")]
    command += [] if device.type == "cpu" else ["--device", str(device)]
    # pytest's own limit ends the run between two tests, so that it still prints its summary.
    command += ["--session-timeout", str(0.7 * seconds)]
    try:
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        return OUT_OF_TIME, False
    *lines, last = (done.stdout + done.stderr * (not done.stdout)).strip().splitlines()
    failed = [line for line in lines if line.startswith(("FAILED", "ERROR"))]
    is_cut = any("session-timeout" in line for line in lines)
    summary = [*failed, *[f"{OUT_OF_TIME}, so not all were run"] * is_cut, last]
    return "\n".join(summary), bool(failed or (done.returncode and not is_cut))


def name_of(device):
    if device.type == "cuda":
        card = torch.cuda.get_device_properties(device)
        return f"{card.name} ({card.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda})"
    return f"{device.type.upper()} ({platform.machine()})"


def cell(found, key, show):
    result = found.get(key, found.get("stopped", OUT_OF_TIME))
    return str(result) if isinstance(result, Failure | str) else show(result)


def table_of_steps(found):
    def with_ratio(mode, milliseconds):
        base = found.get((OPTIMIZERS[0], mode))
        ratio = f" ({milliseconds / base:.2f}×)" if isinstance(base, float) else ""
        return f"{milliseconds:.1f}{ratio}"

    rows = [
        [
            name,
            *(cell(found, (name, mode), partial(with_ratio, mode)) for mode in MODES),
            cell(found, (name, "peak"), lambda peak: f"{peak / 1e9:.3g}"),
        ]
        for name in OPTIMIZERS
    ]
    return timing.table(["Step", *(f"{mode.title()}, ms" for mode in MODES), "Peak GB"], rows)


def table_of_the_race(found, tried):
    """The last column compares AutoKFAC with each rival at that one's best rate."""
    ours, rows = found.get(("AutoKFAC", None)), []
    for name in OPTIMIZERS:
        rates = [None] if name == "AutoKFAC" else tried
        losses = [cell(found, (name, lr), lambda run: f"{run[-1].loss:.3f}") for lr in rates]
        ends = [run[-1] for lr in rates if isinstance(run := found.get((name, lr)), list)]
        best, verdict = min(ends, key=lambda end: end.loss, default=None), ""
        if best and name != "AutoKFAC" and isinstance(ours, list):
            first = next((point for point in ours if point.loss <= best.loss), None)
            verdict = (
                f"{best.seconds / first.seconds:.1f}× as soon" if first else "not in that time"
            )
        rows.append([name, " / ".join(losses), best.steps if best else "", verdict])
    rates = " / ".join(f"{lr:g}" for lr in tried)
    header = ["Race", f"Held-out loss, at rates {rates}", "Steps", "AutoKFAC reaches its best"]
    return timing.table(header, rows)


def report(device, models, tests, steps, races):
    versions = f"ekfac {ekfac.__version__} and torch {torch.__version__}"
    lines = [f"# {versions} on {name_of(device)}", ""]
    if device.type == "cpu":
        lines += [__doc__.split("\n\n")[-1]]
    lines += ["## Device tests", "", "```text", tests, "```", ""]
    for name, model in models.items():
        count, seconds = steps[name].get("count", 0), races[name].get("seconds", 0)
        lines += [f"## {name}, with {model.examples} examples in a batch", ""]
        lines += [
            f"A whole training step, as the mean of {count} that follow as many others. Ratios are "
            "to AdamW's in the same column, and the peak is that of an eager step.",
            *("", table_of_steps(steps[name]), ""),
            f"Each run trains eagerly for {seconds:.1f} seconds, on one seed. AdamW and Muon have "
            "a warm-up and a linear decay. If one is best at its first or last rate, another rate "
            "may be better still. `AutoKFAC(net)` has no rate and no schedule.",
            *("", table_of_the_race(races[name], model.rates), ""),
        ]
        results = {**steps[name], **races[name]}.items()
        if failures := [f"{k}: {r.message}" for k, r in results if isinstance(r, Failure)]:
            lines += ["```text", *failures, "```", ""]
    return "\n".join(lines)


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    found = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    parser.add_argument("--device", default=found, type=torch.device)
    parser.add_argument("--minutes", default=9.5, type=float, help="more make the races longer")
    parser.add_argument("--small", action="store_true", help="use the CPU's small nets on a GPU")
    parser.add_argument("--tests", default="", help="which to run, as for pytest's -k")
    parser.add_argument("--out", default="gpu-report.md", type=Path)
    arguments = parser.parse_args()
    if not arguments.out.parent.is_dir() or arguments.out.is_dir():
        parser.error(f"--out must be a file in a folder that exists, not {arguments.out}")
    if not arguments.minutes > 0:
        parser.error(f"--minutes must be above 0, not {arguments.minutes}")
    if arguments.device.type not in ("cpu", torch.device(found).type):
        parser.error(f"--device is {arguments.device}, but this build of torch finds only {found}")
    return arguments


def main():
    arguments = parse_arguments()
    device, deadline = arguments.device, time.time() + 60 * arguments.minutes
    is_small = arguments.small or device.type == "cpu"
    models = gpu_jobs.SMALL_MODELS if is_small else gpu_jobs.MODELS
    time_steps = partial(
        gpu_jobs.time_steps, backend="eager" if device.type == "cpu" else "inductor"
    )
    jobs = {
        "steps": partial(time_steps, modes=["eager", "captured"]),
        "compiled": partial(time_steps, modes=["compiled"]),
        "race": partial(gpu_jobs.race, longest=0.5 if is_small else float("inf")),
    }
    parts = [("tests", ""), *((part, name) for part in jobs for name in models)]
    steps, races = ({name: {} for name in models} for _ in range(2))
    for place, (part, name) in enumerate(parts):
        seconds = (deadline - time.time()) * SHARES[part] / sum(SHARES[p] for p, _ in parts[place:])
        print(f"{name} {part}: up to {seconds:.0f} seconds".strip(), file=sys.stderr, flush=True)
        if part == "tests":
            tests, has_failed = run_tests(device, arguments.tests, seconds)
        else:
            found = results_of(jobs[part], models[name], device, seconds)
            has_failed |= any(isinstance(r, Failure) and r.is_fault for r in found.values())
            (races if part == "race" else steps)[name].update(found)
        # After every part, so that Ctrl-C loses little.
        arguments.out.write_text(text := report(device, models, tests, steps, races), "utf-8")
    print(f"{text}\nThis report is in {arguments.out}.")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
