"""AutoKFAC's `summary()` and `stats()`."""

import math
from dataclasses import replace

import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.engine import stats
from ekfac.engine.summary import ParameterSummary, Summary, summarise
from ekfac.optim.auto import sizes
from ekfac.optim.auto.stepper import Stepper
from ekfac.optim.groups import members


def summary(optimizer: Optimizer, stepper: Stepper) -> Summary:
    estimator = stepper.estimator
    basic, in_use = summarise(estimator), [b for b in estimator.blocks if not b.objection]
    group_of = {p: group for group, p in members(optimizer) if p.requires_grad and not is_lazy(p)}
    blocks = [block for block in in_use if block.shape is not None]
    rates = stepper.rates_for(group_of, blocks, estimator.schedule.steps + 1)
    sources = {True: "curvature from gradients", False: "curvature from activations"}
    rules = {block.weight: sources[stepper.goes_by_gradient(block)] for block in blocks}
    biases = {layer.bias for block in in_use for layer in block.layers}
    parameters, skipped = {}, dict(basic.skipped)
    for name, parameter in estimator.net.named_parameters():
        if parameter in rates:
            rate = math.prod(rates[parameter])
            parameters[name] = ParameterSummary(rules.get(parameter, "Adam"), rate)
        elif not is_lazy(parameter):
            parameters[name] = ParameterSummary("not trained", 0.0)
        if name in skipped and parameter in biases:
            skipped[name] = "a bias takes Adam's step"
    return replace(basic, skipped=skipped, parameters=parameters)


@torch.no_grad()
def figures(stepper: Stepper) -> dict[str, float]:
    estimator, pace = stepper.estimator, stepper.pace
    found = stats.overall(estimator, estimator.view()) | {
        "pace": pace.share(max(estimator.schedule.steps, 1)),
        "limit": pace.limit,
        "calm": pace.calm,
    }
    if not stepper.readings or any(b.weight not in stepper.rates for b in stepper.by_block()[0]):
        return found
    blocks, readings = stepper.by_block()
    columns = readings.T.tolist()
    for block, spread, (norm, size, slope) in zip(
        blocks, sizes.spreads(blocks, estimator.join()), columns, strict=True
    ):
        assert block.shape is not None
        length = size * math.sqrt(math.prod(block.shape.matrix))
        cosine = slope / (norm * length) if norm * length else 0
        found |= stats.of_layer(block, size * stepper.rates[block.weight], spread, cosine)
    return found
