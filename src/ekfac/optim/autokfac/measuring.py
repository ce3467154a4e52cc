"""What a refresh makes of its readings: the step's scales, the guard's pulls, and the stride."""

import math
from typing import NamedTuple

import torch
from torch.optim import Optimizer

from ekfac.layers.block import Block
from ekfac.optim.autokfac import rate, step_size, trust
from ekfac.optim.autokfac.hyperparameters import matrix_momentum
from ekfac.optim.autokfac.monitor import Reading
from ekfac.optim.autokfac.plan import Plan
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.step_size import Cosines
from ekfac.optim.autokfac.strides import Stride, rows_a_weight
from ekfac.optim.groups import Group


class Measured(NamedTuple):
    """It is the same on every rank."""

    readings: dict[Block, Reading]
    cosines: Cosines


def is_capturable(optimizer: Optimizer) -> bool:
    return any(group["capturable"] for group in optimizer.param_groups)


def measure_scales(run: Run, plan: Plan, stride: Stride, errors: trust.Errors) -> Measured:
    """Between a step's directions and its update, which goes by the new scales."""
    readings, cosines = plan.monitor.read(), Cosines(*plan.monitor.cosines.tolist())
    plan.monitor.cosines.zero_()
    blocks = (block for block in run.factors.index.in_use() if block in readings)
    falls = [step_size.FULL_RATE * stride.step_gain * readings[block].slope for block in blocks]
    if is_known := bool(errors.sizes) and math.isfinite(errors.squares):
        run.guard.note(errors)
    errors_stay = is_known and run.guard.is_near_the_largest(errors)
    run.scales.refresh(cosines, trust.excess(falls, errors.unit), run.factors.steps, errors_stay)
    return Measured(readings, cosines)


def force(run: Run, steps: int) -> float:
    """The guard's, as far as the gradients are known to be noisy."""
    weights = sum(parameter.numel() for parameter in run.held if parameter.requires_grad)
    return run.guard.force(steps, weights) * run.scales.noise * (steps > step_size.FIRST_DRIFT)


def choose_pulls(
    optimizer: Optimizer, run: Run, plan: Plan, measured: Measured, tags: list[int]
) -> None:
    factors, step = run.factors, run.factors.steps
    run.guard.repeats.note(tags, step)
    whole = force(run, step)
    for data in factors.data.values():
        data.pull = 0.0
    members = [member for bucket in plan.matrices for member in bucket.members] if whole else []
    terms = {id(g): _terms(g, run) for g in optimizer.param_groups if whole and g["lr"]}
    for member in (member for member in members if id(member.group) in terms):
        noise_share, decay = terms[id(member.group)]
        for block, _ in member.blocks:
            if block in measured.readings and (rms := factors.data[block].weight_rms):
                # The user's own decay counts towards the pull, so the larger of the two applies.
                share = whole / noise_share - decay * rms / step_size.matrix_size(block, rms)
                norm = max(share, 0) * measured.readings[block].momentum_norm
                factors.data[block].pull = norm / (rms * math.sqrt(block.weight.numel()))
    plan.write_pulls(factors, is_capturable(optimizer))


def _terms(group: Group, run: Run) -> tuple[float, float]:
    """The share of the gradients' norm that a momentum of noise has, and the decay over the rate.

    The pull goes by the momentum, since that is far steadier than a gradient.
    """
    scales, step = run.scales, run.factors.steps
    memory = run.factors.stride.memory(matrix_momentum(group, scales))
    if decay := float(group["lr"] * group["weight_decay"]):
        pace = float(rate.rate(group, group["peak"], scales, step)) * scales.schedule(step)
        decay = decay / pace if pace else math.inf
    return math.sqrt((1 - memory) / (1 + memory)), decay


def choose_stride(optimizer: Optimizer, run: Run, plan: Plan, measured: Measured) -> None:
    factors, old, new = run.factors, run.factors.stride, Stride()
    # A layer whose turn comes at every other batch might never have it at a stride's last.
    is_idle = any(plan.absent) or not all(r.gradient_norm for r in measured.readings.values())
    if not (is_idle or is_capturable(optimizer)):
        rows = {block: factors.data[block].rows for block in measured.readings}
        work = rows_a_weight(rows, factors.index.blocks)
        new = old.following(measured.cosines.rms, factors.steps, work)
    factors.stride = new
    if new.length != old.length:  # the mean goes on reaching back over as many batches
        age = plan.monitor.age
        age.copy_(torch.where(age > 0, (age * old.length // new.length).clamp(min=1), age))
        factors.arm()
