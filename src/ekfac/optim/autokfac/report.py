"""AutoKFAC's `summary()` and `stats()`."""

import math
from dataclasses import replace

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import is_sharded
from ekfac.layers.block import Block
from ekfac.optim.autokfac import measuring, rate, step_size
from ekfac.optim.autokfac.run import Run
from ekfac.optim.groups import members
from ekfac.summary import ParameterSummary, Summary, layer_figures


def summary(optimizer: Optimizer, run: Run) -> Summary:
    factors = run.factors
    basic, in_use, data = factors.summary(), factors.index.in_use(), factors.view()
    groups, step = optimizer.param_groups, factors.steps - run.read()[0] + 1
    rates = {
        id(group): float(rate.rate(group, peak, run.scales, step)) * run.scales.schedule(step)
        for group, peak in zip(groups, rate.peaks(groups, step == 1), strict=True)
    }
    matrices = {block.weight: block for block in in_use}

    def rms_of(weight: Tensor, measured: float | None) -> float | None:
        if measured is not None or is_sharded(weight):  # this is a query, which one rank may make
            return measured
        return step_size.weight_rms([weight], RankGroup())[0]

    def rule_and_size(block: Block) -> tuple[str, float]:
        rows, rms = data[block].rows, rms_of(block.weight, data[block].weight_rms)
        source = (
            "activations" if (block.description.watched if rows is None else rows) else "gradients"
        )
        return f"curvature from {source}", step_size.matrix_size(block, rms)

    def adam_size(parameter: Tensor) -> float:
        if (name := tables.get(parameter)) is None or is_lazy(parameter):
            return step_size.ADAM_SIZE
        return step_size.adam_size(rms_of(parameter, run.table_rms.get(name)))

    trained, tables = {}, {p: name for name, p in factors.index.tables().items()}
    for group, parameter in members(optimizer):
        if parameter.requires_grad:
            block = matrices.get(parameter)
            rule, size = ("Adam", adam_size(parameter)) if block is None else rule_and_size(block)
            trained[parameter] = ParameterSummary(rule, rates[id(group)] * size)
    named = dict(factors.index.named_parameters())
    idle = ParameterSummary("not trained", 0.0)
    parameters = {name: trained.get(p, idle) for name, p in named.items() if not is_lazy(p)}
    of_layers = {
        layer.bias for b in factors.index.blocks if not b.skip_reason for layer in b.layers
    }
    skipped = {
        name: "a bias takes Adam's step" if named[name] in of_layers else reason
        for name, reason in basic.skipped.items()
    }
    return replace(basic, skipped=skipped, parameters=parameters)


def figures(run: Run) -> dict[str, float]:
    factors, scales, (masked, _) = run.factors, run.scales, run.read()
    found, steps = factors.figures(), factors.steps - masked
    found |= {
        "steps": float(steps),
        "skipped_steps": found["skipped_steps"] + max(masked, 0),
        "pace": scales.lr_scale(max(steps, 1)),
        "limit": scales.trust_scale,
        "calm": scales.oscillation_scale,
        "stride": float(factors.stride.length),
        "pull": float(measuring.force(run, steps)),
    }
    if run.plan is None or run.plan.is_outdated:
        return found
    schedule = scales.schedule(max(steps, 1))
    rates = {
        block: abs(each) * schedule
        for bucket in run.plan.matrices
        for member, each in zip(bucket.members, bucket.table[0].tolist(), strict=True)
        for block, _ in member.blocks
    }
    readings = run.plan.monitor.read()
    blocks = [block for block in factors.index.blocks if block in readings]
    for block, rms in zip(
        blocks, step_size.weight_rms([b.weight for b in blocks], factors.ranks), strict=True
    ):
        (norm, _, length, slope), shape = readings[block], factors.data[block].shape
        assert shape is not None
        size = rates[block] * length / math.sqrt(math.prod(shape.matrix))
        found |= layer_figures(
            block.name, size, rms, slope / (norm * length) if norm * length else 0
        )
    return found
