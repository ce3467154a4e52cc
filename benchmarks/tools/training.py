"""One timed training run."""

import copy
import math
from dataclasses import dataclass

import torch

from benchmarks.tools.timing import clock

WARM_UP = 10
DECAY_SHARE = 0.7
EVALUATED_TOGETHER = 256
RUNGS_AT_ONCE = 3
GLANCE, FAR = (
    8,
    1.25,
)  # a run is still far off if every eighth held-out example says so by this much


@dataclass
class Run:
    steps: int
    loss: float
    seconds: float


@torch.no_grad()
def evaluate(net, workload, held_out):
    """The held-out loss. Any noise in it is the same every time, and training's is left alone."""
    inputs, targets = held_out
    score, loss = workload.score or workload.objective, 0.0
    with torch.random.fork_rng(devices=[inputs.device] * (inputs.device.type == "cuda")):
        torch.manual_seed(0)
        net.eval()
        for x, y in zip(*(t.split(EVALUATED_TOGETHER) for t in held_out), strict=True):
            loss += score(net, x, y).item() * len(x) / len(targets)
        net.train()
    return loss if math.isfinite(loss) else math.inf


def batches(count, size, seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count // size * size].split(size)


class Training:
    """A run that can be taken further. The clock counts all but evaluation.

    With a `budget`, the optimisers get the warm-up and the linear decay. Without one they get no
    schedule, and are evaluated on their averaged weights.
    """

    def __init__(self, workload, data, build, seed, budget=None):
        self.workload, (self.examples, self.held_out) = workload, data
        self.device = self.examples[0].device
        torch.manual_seed(seed)
        self.net = workload.model().to(self.device)
        self.order = batches(len(self.examples[0]), workload.batch, seed)

        def share_of_rate(step):
            return min((step + 1) / WARM_UP, 1, (budget - step) / (DECAY_SHARE * budget))

        start = clock(self.device)
        self.steppers = build(self.net, workload.weight_decay)
        self.averaging = [] if budget else list(self.steppers)
        self.steppers += [
            torch.optim.lr_scheduler.LambdaLR(stepper, share_of_rate)
            for stepper in self.steppers
            if budget and isinstance(stepper, torch.optim.Optimizer)
        ]
        self.steps, self.seconds = 0, clock(self.device) - start

    def advance(self, stop):
        start = clock(self.device)
        for _ in range(self.steps, stop):
            rows = next(self.order)
            self.net.zero_grad()
            loss = self.workload.objective(self.net, *(t[rows] for t in self.examples))
            self.steps += 1
            if self.steps % 50 == 0 and not loss.isfinite():
                self.steps, self.seconds = stop, math.inf
                break
            loss.backward()
            if self.workload.clip:
                torch.nn.utils.clip_grad_norm_(self.net.parameters(), self.workload.clip)
            for stepper in self.steppers:
                stepper.step()
        self.seconds += clock(self.device) - start
        return self

    def freeze(self):
        """A function that evaluates the run as it is now."""
        for optimizer in self.averaging:
            optimizer.eval()
        net, steps, seconds = copy.deepcopy(self.net), self.steps, self.seconds
        for optimizer in self.averaging:
            optimizer.train()

        def result(stride=1):
            held_out = [tensor[::stride] for tensor in self.held_out]
            return Run(steps, evaluate(net, self.workload, held_out), seconds)

        return result

    def result(self):
        return self.freeze()()

    def first_to_reach(self, target, stops):
        """The run at the first of `stops` that reaches the target, or else at the last.

        Evaluating is dear, so it looks at every third stop, and then back at the two before.
        """
        for first in range(0, len(stops), RUNGS_AT_ONCE):
            frozen = [self.advance(stop).freeze() for stop in stops[first:][:RUNGS_AT_ONCE]]
            if self.steps < stops[-1] and frozen[-1](GLANCE).loss > FAR * target:
                continue
            run = frozen.pop()()
            if run.loss <= target:
                while frozen and (earlier := frozen.pop()()).loss <= target:
                    run = earlier
                break
        return run
