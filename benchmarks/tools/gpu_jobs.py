"""The measurements of `gpu_report.py`: the time of a step, and a race for equal seconds.

Each job is a generator of (key, result), so that one which runs out of time keeps what it has.
"""

import gc
import math
import random
import re
import time
from collections import Counter as Tally
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.tools.counting import Counter
from benchmarks.tools.graphs import cuda_graphs_on
from benchmarks.tools.timing import clock, timed
from benchmarks.workloads.large_models import GPT2, ResNet50
from ekfac.optim import AutoKFAC

OPTIMIZERS = ("Fused AdamW", "Muon", "AutoKFAC")
WARM_UP, DECAY = 0.1, 0.7  # As fractions of a race's seconds.
LOOKS = 10  # How often AutoKFAC is evaluated in a race.
HELD_OUT_BATCHES = 4
TOKENS = 6_000_000


def source_code(net, examples, device, tokens=TOKENS):
    """Returns two functions that draw a batch of text: for training, and held out.

    The text is torch's own Python source, which every user has. A token is a word, a run of white
    space or a mark, and the rare ones share a number.
    """
    paths, words = sorted(Path(torch.__file__).parent.rglob("*.py")), []
    random.Random(0).shuffle(paths)
    while paths and len(words) < tokens:
        words += re.findall(r" ?\w+|\s+|.", paths.pop().read_text("utf-8", "replace"))
    common = Tally(words).most_common(len(net.head.weight) - 1)
    numbers = {word: number for number, (word, _) in enumerate(common, start=1)}
    text = torch.tensor([numbers.get(word, 0) for word in words], device=device)
    offsets = torch.arange(len(net.positions.weight) + 1, device=device)

    def draw(part):
        windows = part[
            torch.randint(len(part) - len(offsets), (examples, 1), device=device) + offsets
        ]
        return windows[:, :-1], windows[:, 1:]

    return [partial(draw, part) for part in text.tensor_split([len(text) * 19 // 20])]


def textures(net, examples, device, classes=100, period=8):
    """Returns two functions that draw a batch of images. No image comes twice.

    Each class is a random pattern that repeats. An image has its own class's, another class's at
    half the strength, and noise, all at a random offset.
    """
    patterns = torch.randn(classes, 3, period, period, device=device)
    pixels = torch.arange(net.pixels, device=device)

    def draw():
        labels, others = torch.randint(classes, (2, examples), device=device)
        rows, columns = (torch.randint(period, (2, 1), device=device) + pixels) % period
        images = (patterns[labels] + patterns[others] / 2)[:, :, rows[:, None], columns]
        return (images + 3 * torch.randn_like(images)) / 3, labels

    return draw, draw


class Model(NamedTuple):
    """A net, the examples in its batch, and the race's data.

    Muon's steps are scaled to AdamW's, so both try the same `rates`.
    """

    make: Callable
    examples: int
    data: Callable
    rates: tuple

    def build(self, device):
        gc.collect()  # The last net has to go first, or it would count in the peak.
        torch.manual_seed(0)
        with device:
            net = self.make()
        for parameter in net.parameters() if isinstance(net, GPT2) else ():
            if parameter.ndim > 1:
                nn.init.normal_(parameter, std=0.02)  # As GPT-2 was initialised.
        return net


MODELS = {
    "GPT-2": Model(GPT2, 8, source_code, (3e-4, 1e-3, 3e-3)),
    "ResNet-50": Model(ResNet50, 64, textures, (1e-3, 3e-3, 1e-2)),
}
_FAST = (3e-3, 1e-2, 3e-2)
SMALL_MODELS = {
    "GPT-2": Model(partial(GPT2, 64, 2, 512, 32), 8, partial(source_code, tokens=100_000), _FAST),
    "ResNet-50": Model(partial(ResNet50, 4, 32, (1, 1)), 16, partial(textures, classes=10), _FAST),
}


class Flattener:
    """torch's Muon takes only matrices, so it is given views of the kernels and their gradients."""

    def __init__(self, weights):
        self.views = {weight: weight.detach().flatten(1) for weight in weights}

    def step(self):
        for weight, view in self.views.items():
            view.grad = weight.grad.flatten(1)


def steppers_of(name, net, lr=1e-3, capturable=False):
    """Returns the things to step, in order. Muon leaves all but the hidden weights to AdamW."""
    if name == "AutoKFAC":
        return [AutoKFAC(net, capturable=capturable)]
    hidden = Flattener(p for p in net.blocks.parameters() if p.ndim > 1 and name == "Muon")
    rest = [parameter for parameter in net.parameters() if parameter not in hidden.views]
    steppers = [torch.optim.AdamW(rest, lr, fused=True, capturable=capturable)]
    if name == "Muon":
        options = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}
        steppers += [hidden, torch.optim.Muon(hidden.views.values(), lr, **options)]
    return steppers


def in_bfloat16(device):
    """Autocast's cache of weights cannot be captured in a graph, and one pass has no use for it."""
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def take_step(passes, steppers):
    passes()
    for stepper in steppers:
        stepper.step()


def captured(passes, steppers, device):
    """Returns a function that replays a CUDA graph of the whole step, as the manual shows."""
    with cuda_graphs_on(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                take_step(passes, steppers)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            take_step(passes, steppers)

    def replay():
        if not (isinstance(steppers[0], AutoKFAC) and steppers[0].refresh(passes)):
            graph.replay()

    return replay


def training_step(model, name, mode, device, backend="inductor"):
    """Returns a new net, and a function that takes one of its steps on random data."""
    call = net = model.build(device)
    # torch's AdamW can be made capturable only where there are real graphs.
    is_capturable = mode == "captured" and (name == "AutoKFAC" or device.type == "cuda")
    steppers = steppers_of(name, net, capturable=is_capturable)
    if mode == "compiled":
        call = torch.compile(net, backend=backend)
        if name != "Fused AdamW":  # Its step is one kernel already.
            steppers[-1].step = torch.compile(steppers[-1].step, backend=backend)

    def passes():
        net.zero_grad()
        with in_bfloat16(device):
            loss = net.random_loss(call, model.examples)
        loss.backward()

    if mode == "captured":
        return net, captured(passes, steppers, device)
    return net, partial(take_step, passes, steppers)


def repeat(step, count):
    for _ in range(count):
        step()


def milliseconds(model, name, mode, device, count, backend):
    """Returns the mean time of `count` steps, refreshes included, that follow as many others."""
    net, step = training_step(model, name, mode, device, backend)
    repeat(step, count)
    _, seconds = timed(partial(repeat, step, count), device)
    if not all(parameter.isfinite().all() for parameter in net.parameters()):
        raise FloatingPointError("the weights are not finite")
    return 1000 * seconds / count


def peak_bytes(model, name, device):
    """Returns the most memory in use over three eager steps, with the net and the state."""
    if device.type != "cuda":
        with Counter(device.type) as counter:
            repeat(training_step(model, name, "eager", device)[1], 3)
        return counter.peak
    _, step = training_step(model, name, "eager", device)
    torch.cuda.reset_peak_memory_stats(device)
    repeat(step, 3)
    return torch.cuda.max_memory_allocated(device)


def steps_to_time(model, device):
    """Returns 32, or on a slow device as few as 8."""
    _, step = training_step(model, OPTIMIZERS[0], "eager", device)
    repeat(step, 2)
    return min(max(int(1.5 / timed(step, device)[1]), 8), 32)


def attempt(work, *arguments):
    """Returns the result, or the error, so that one failure leaves the other cells to be filled."""
    try:
        return work(*arguments)
    except Exception as error:
        return error.with_traceback(None)  # The traceback would keep the net on the device.


def time_steps(model, device, deadline, modes, backend):
    yield "count", (count := steps_to_time(model, device))
    for mode in modes:
        for name in "Fused AdamW", "AutoKFAC", "Muon":  # If time runs out, the last is missed.
            if mode == "captured" and device.type not in ("cuda", "cpu"):
                yield (name, mode), "needs CUDA"
                continue
            yield (name, mode), attempt(milliseconds, model, name, mode, device, count, backend)
            if mode == "eager":
                yield (name, "peak"), attempt(peak_bytes, model, name, device)


class Point(NamedTuple):
    """A moment in a run."""

    seconds: float
    steps: int
    loss: float


def loss_of(net, batch, device):
    with in_bfloat16(device):
        return F.cross_entropy(net(batch[0]).flatten(0, -2).float(), batch[1].flatten())


@torch.no_grad()
def held_out_loss(net, batches, device):
    loss = float(sum(loss_of(net.eval(), batch, device) for batch in batches)) / len(batches)
    net.train()
    return loss if math.isfinite(loss) else math.inf


def run(model, name, lr, data, device, seconds):
    """Trains for so many seconds, and returns the points at which it was evaluated.

    AutoKFAC is as the README shows it, with no rate and no schedule. The others' schedule follows
    the clock. Their loss is only meant to be good at the end, so they are evaluated once.
    """
    net, (draw, held_out), points = model.build(device), data, []
    steppers, steps, spent = steppers_of(name, net, lr), 0, 0.0
    groups = [group for each in steppers for group in getattr(each, "param_groups", ())]
    looks = LOOKS if name == "AutoKFAC" else 1

    def passes():
        net.zero_grad()
        loss_of(net, draw(), device).backward()

    for look in range(1, looks + 1):
        start = clock(device) - spent
        while spent < seconds * look / looks:
            share = min(spent / seconds / WARM_UP, 1, (1 - spent / seconds) / DECAY)
            for group in groups if name != "AutoKFAC" else ():
                group["lr"] = lr * share
            take_step(passes, steppers)
            # The host runs little ahead of the device, and waiting for it would slow every step.
            steps, spent = steps + 1, time.perf_counter() - start
        spent = clock(device) - start
        if name == "AutoKFAC":
            steppers[0].eval()
        points.append(Point(spent, steps, held_out_loss(net, held_out, device)))
        if name == "AutoKFAC":
            steppers[0].train()
    return points


def race(model, device, deadline, longest):
    """Shares the time until the deadline among the runs, up to `longest` seconds for each."""
    draw, draw_held_out = model.data(model.build(device), model.examples, device)
    data = draw, [draw_held_out() for _ in range(HELD_OUT_BATCHES)]
    entries = [("AutoKFAC", None), *((name, lr) for name in OPTIMIZERS[:2] for lr in model.rates)]
    # These first runs load every kernel, and show what a run costs beyond its seconds.
    for name in OPTIMIZERS[::-1]:
        _, overhead = timed(partial(run, model, name, model.rates[0], data, device, 0.01), device)
    share = 0.85 * (deadline - time.time()) / len(entries) - overhead
    yield "seconds", (seconds := min(max(share, 0.1), longest))
    for name, lr in entries:
        yield (name, lr), attempt(run, model, name, lr, data, device, seconds)
