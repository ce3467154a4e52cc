"""What every benchmark needs to time a device fairly."""

import argparse
import time
from pathlib import Path

import torch


def parser(description):
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    result.add_argument("--device", default="cpu", type=torch.device)
    result.add_argument("--threads", default=2, type=int, help="CPU threads (default: 2)")
    result.add_argument("--data", metavar="DIR", help="the data sets, where real data is needed")
    return result


def add_results_option(parser):
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"))


def results_file(arguments, name):
    """Its folder is made now, so that a bad `--out` fails before a long run and not after it."""
    arguments.out.mkdir(parents=True, exist_ok=True)
    return arguments.out / name


def prepare(threads):
    # Before the thread pool exists, so that its threads inherit the flag.
    torch.set_flush_denormal(True)
    torch.set_num_threads(threads)


def clock(device):
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def timed(work, device):
    """Its result, and its seconds."""
    start = clock(device)
    result = work()
    return result, clock(device) - start


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
