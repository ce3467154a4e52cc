"""`eval()` and `train()`. The mean is of the weights since the user last wrote into the net.

So an edit is never undone, and never mixed with weights from before it.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.capture.guards import defer_sigint
from ekfac.layers.discovery import without_wrappers
from ekfac.optim.autokfac.average import VOID
from ekfac.optim.autokfac.edits import Sight
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.running_statistics import other_buffers
from ekfac.optim.groups import started

# A gradient that was taken at the mean does no harm if it is rarer than one in this many.
_LEAST_GAP = 20


def switch(optimizer: Optimizer, run: Run, evaluating: bool) -> None:
    averages = run.averages
    if evaluating == averages.evaluating:
        return
    # Tensors that are made under inference_mode could never be stepped.
    with torch.inference_mode(False), torch.no_grad(), defer_sigint():
        run.follow(optimizer)
        if run.age() > 0:
            _swap(optimizer, run, evaluating)
        averages.evaluating = evaluating


def _swap(optimizer: Optimizer, run: Run, evaluating: bool) -> None:
    sight = _sight(run)
    own = {p: entry for p in run.held if (entry := started(optimizer.state.get(p)))}
    edited = run.averages.edited(sight, after_a_pass=False)
    weights = edited - sight.statistics.keys() - sight.buffers.keys()
    stays = _is_stepped_weight_edited(run) or any(sight.parameters.get(n) in own for n in weights)
    if evaluating:
        stays |= bool(edited)
    elif weights:  # an adapter that is merged into a frozen weight will be taken out of it again
        stays |= not all(module.training for module in run.factors.index.net.modules())
    # Buffers alone never keep the weights from going back, since DDP overwrites some ranks'.
    if not (stays := _on_any_shard(run, stays)):
        run.averages.swap(own.items(), sight.statistics, edited)
    if stays or weights:
        run.set_age(VOID)
    elif run.plan is not None:
        run.plan.remember_values()
    run.averages.seen.remember(sight)


def return_for_a_step(optimizer: Optimizer, run: Run) -> None:
    """The gradients are of the mean. If that happens often, the mean is kept from lagging."""
    switch(optimizer, run, evaluating=False)
    steps, before = run.factors.steps, run.averages.last_stray
    if before is not None and steps - before < _LEAST_GAP:
        run.set_age(VOID)
    run.averages.last_stray = steps


def settle_age(run: Run) -> None:
    """Before the plan goes, and what it knows of the net with it."""
    age = run.age()
    if age > 0:
        edited = run.averages.edited(_sight(run), after_a_pass=True)
        age = VOID if _on_any_shard(run, _is_stepped_weight_edited(run) or bool(edited)) else age
    run.averages.age = age


def remember(run: Run) -> None:
    """Takes all that the plan does not move for unedited."""
    run.averages.seen.remember(_sight(run))


def save(run: Run) -> dict[str, Any]:
    averages, sight = run.averages, _sight(run)
    age = VOID if _on_any_shard(run, _is_stepped_weight_edited(run)) else run.age()
    return {
        "evaluating": averages.evaluating,
        "buffers": averages.save_buffers(sight.statistics),
        "age": age,
        "seen": averages.seen.save(sight) if age > 0 else "{}",
        "last_stray": averages.last_stray,
    }


def _sight(run: Run) -> Sight:
    """Another optimiser may train other parameters, unless our statistics could depend on them."""
    held, statistics, plan = set(run.held), run.statistics(), run.plan
    parameters: dict[str, Tensor | None] = {
        without_wrappers(name): p if p in held or statistics or not p.requires_grad else None
        for name, p in run.factors.index.named_parameters()
    }
    stepped, last = ({}, {}) if plan is None else (plan.names, plan.snapshot.statistics)
    return Sight(parameters, other_buffers(run.factors.index.net), statistics, stepped, last)


def _is_stepped_weight_edited(run: Run) -> bool:
    return run.plan is not None and run.plan.is_edited()


def _on_any_shard(run: Run, found: bool) -> bool:
    if run.plan is None or not run.plan.has_shards:
        return found
    return bool(run.factors.ranks.add_numbers([found])[0])
