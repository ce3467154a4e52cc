"""What a training step asks of an accelerator, for GPT-2 and ResNet-50 at full size.

Kernels and waits are those beyond the forward and backward passes, on an ordinary step and on a
refresh. They and the peak memory are counted on the meta device, so no accelerator is needed.
Compiled graphs, and the Python calls of an ordinary `step()`, are counted on a CPU, for a narrow
model of the same depth. With --device cuda, steps are timed too.
"""

from functools import partial
from unittest import mock

import torch

from benchmarks.tools import timing
from benchmarks.tools.counting import Counter, Graphs, python_calls
from benchmarks.tools.optimizers import flat_muon
from benchmarks.workloads.large_models import GPT2, ResNet50
from ekfac import EKFAC, KFAC
from ekfac.optim import AutoKFAC
from ekfac.precondition.states import automatic

ORDINARY, REFRESH = 3, 4  # steps that are so for every contestant
MODELS = {
    "GPT-2": (GPT2, {"width": 8, "vocabulary": 50, "positions": 4}),
    "ResNet-50": (ResNet50, {"width": 2, "pixels": 33}),
}


def adamw(parameters):
    parameters = list(parameters)
    return torch.optim.AdamW(parameters, **{"fused" if parameters[0].is_cuda else "foreach": True})


def muon(net):
    hidden = {p: None for p in net.blocks.parameters() if p.ndim > 1}
    return [flat_muon(hidden), adamw(p for p in net.parameters() if p not in hidden)]


# A preconditioner is counted without the optimiser that would follow it.
CONTESTANTS = {
    "AdamW": lambda net: [adamw(net.parameters())],
    "Muon": muon,
    "KFAC": lambda net: [KFAC(net, update_freq=REFRESH)],
    "EKFAC": lambda net: [EKFAC(net, update_freq=REFRESH)],
    "EKFAC ra": lambda net: [EKFAC(net, update_freq=REFRESH, ra=True)],
    "KFAC auto": lambda net: [KFAC(net, "auto")],
    "EKFAC auto": lambda net: [EKFAC(net, "auto")],
    "AutoKFAC": lambda net: [AutoKFAC(net)],
}


def step(net, steppers, passes=1, call=None, **batch):
    net.zero_grad()
    for _ in range(passes):
        (net.random_loss(net if call is None else call, **batch) / passes).backward()
    for stepper in steppers:
        stepper.step()


def kernels_and_waits(make, contestant, device="meta", passes=1):
    """A pair for an ordinary step, and one for a refresh."""
    counter = Counter(device)
    with torch.device(device):
        net = make()

    def count(steppers):
        counter.kernels = counter.waits = 0
        with counter:
            step(net, steppers, passes)
        return counter.kernels, counter.waits

    own, _ = count([])
    steppers = CONTESTANTS[contestant](net)
    found = [count(steppers) for _ in range(REFRESH + 1)]
    return [(kernels - own, waits) for kernels, waits in found[ORDINARY:]]


def peak_bytes(make, contestant, passes, device="meta", **batch):
    """Over the first two steps with checkpointing, the model and the state included."""
    with Counter(device) as counter:
        with torch.device(device):
            net = make()
        net.blocks.checkpointed = True
        steppers = CONTESTANTS[contestant](net)
        for _ in range(2):
            step(net, steppers, passes, **batch)
    return counter.peak


def compiled_graphs(make, contestant):
    """How many graphs run on an ordinary step, and on a refresh."""
    torch.compiler.reset()
    net, backend, found = make(), Graphs(), []
    steppers, compiled = CONTESTANTS[contestant](net), torch.compile(net, backend=backend)
    for _ in range(REFRESH + 1):
        backend.runs = 0
        step(net, steppers, call=compiled, examples=2)
        found.append(backend.runs)
    return found[ORDINARY:]


def calls_in_a_step(make, contestant):
    net = make()
    steppers = CONTESTANTS[contestant](net)
    for _ in range(REFRESH + 1):
        step(net, steppers, examples=2)
    step(net, [], examples=2)
    return sum(python_calls(stepper.step) for stepper in steppers)


def milliseconds(make, contestant, device, steps=32):
    """The mean over `steps` steps that follow as many others, under bfloat16 autocast."""
    net = make().to(device)
    steppers, call = CONTESTANTS[contestant](net), torch.autocast(device.type, torch.bfloat16)(net)
    for _ in range(2):
        start = timing.clock(device)
        for _ in range(steps):
            step(net, steppers, call=call)
    return 1000 * (timing.clock(device) - start) / steps


# The automatic mode leaves its first gradients alone, and those steps would count too cheaply.
@mock.patch.object(automatic, "_PLAIN_STEPS", 0)
def row(model, contestant, arguments):
    make, narrow = MODELS[model]
    kernels, waits = zip(*kernels_and_waits(make, contestant), strict=True)
    graphs = compiled_graphs(partial(make, **narrow), contestant)
    cells = [" / ".join(f"{count:,}" for count in pair) for pair in (kernels, waits, graphs)]
    cells.append(f"{calls_in_a_step(partial(make, **narrow), contestant):,}")
    cells += [f"{peak_bytes(make, contestant, n) / 1e9:.2f}" for n in arguments.passes]
    if arguments.device.type != "cpu":
        cells.append(f"{milliseconds(make, contestant, arguments.device):.1f}")
    return [contestant, *cells]


def main():
    parser = timing.parser(__doc__)
    parser.add_argument("--model", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--passes", nargs="*", type=int, default=[1, 40], help="micro-batches")
    arguments = parser.parse_args()
    timing.prepare(arguments.threads)
    header = [
        "Kernels",
        "Waits",
        "Graphs",
        "Python calls",
        *(f"Peak GB, {n} ×" for n in arguments.passes),
    ]
    header += ["ms a step"] * (arguments.device.type != "cpu")
    for model in arguments.model:
        rows = [row(model, contestant, arguments) for contestant in arguments.only]
        print(f"\n{timing.table([model, *header], rows)}", flush=True)


if __name__ == "__main__":
    main()
