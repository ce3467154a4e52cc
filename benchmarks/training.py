"""One timed training run, with the schedule that every optimiser gets."""

import math
from dataclasses import dataclass

import torch
from timing import clock

WARM_UP = 10
DECAY_SHARE = 0.7


@dataclass
class Run:
    loss: float
    accuracy: float | None
    seconds: float
    curve: list  # (seconds, held-out loss)


@torch.no_grad()
def evaluate(net, workload, held_out):
    net.eval()
    loss = correct = 0.0
    inputs, targets = held_out
    for x, y in zip(inputs.split(workload.batch), targets.split(workload.batch), strict=True):
        output = net(x)
        loss += workload.loss(output, y).item() * len(x) / len(inputs)
        if not y.is_floating_point():
            correct += (output.argmax(-1) == y).sum().item()
    net.train()
    accuracy = None if targets.is_floating_point() else correct / targets.numel()
    return loss if math.isfinite(loss) else math.inf, accuracy


def batches(count, size, seed):
    generator = torch.Generator().manual_seed(seed)
    while True:
        yield from torch.randperm(count, generator=generator)[: count // size * size].split(size)


def train(workload, data, build, settings, budget, seed, evaluations=1):
    """Trains for `budget` steps. The clock stops only while the held-out loss is measured."""
    (inputs, targets), held_out = data
    device = inputs.device
    torch.manual_seed(seed)
    net = workload.model().to(device)

    def share_of_rate(step):
        return min((step + 1) / WARM_UP, 1, (budget - step) / (DECAY_SHARE * budget))

    start = clock(device)
    steppers = build(net, workload.likelihood, **settings)
    steppers += [
        torch.optim.lr_scheduler.LambdaLR(stepper, share_of_rate)
        for stepper in steppers
        if isinstance(stepper, torch.optim.Optimizer)
    ]
    stops = {budget * (i + 1) // evaluations for i in range(evaluations)}
    seconds, curve = 0.0, []
    order = batches(len(inputs), workload.batch, seed)
    for step, rows in zip(range(1, budget + 1), order, strict=False):
        net.zero_grad()
        batch_loss = workload.loss(net(inputs[rows]), targets[rows])
        if step % 50 == 0 and not batch_loss.isfinite():
            return Run(math.inf, None, math.inf, curve)
        batch_loss.backward()
        for stepper in steppers:
            stepper.step()
        if step in stops:
            seconds += clock(device) - start
            loss, accuracy = evaluate(net, workload, held_out)
            curve.append((seconds, loss))
            start = clock(device)
    return Run(loss, accuracy, seconds, curve)
