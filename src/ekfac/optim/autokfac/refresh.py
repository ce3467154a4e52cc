"""A step that waits for the device: to refresh the factors, the plan and the measured scales."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from ekfac.distributed.shards import is_sharded
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.optim import callers
from ekfac.optim.autokfac import measuring, modes, step_size, trust
from ekfac.optim.autokfac.average import has_shape_of
from ekfac.optim.autokfac.buckets import Bucket, Member
from ekfac.optim.autokfac.direction import Readings
from ekfac.optim.autokfac.layout import is_channels_last
from ekfac.optim.autokfac.plan import Gradients, Plan, outline
from ekfac.optim.autokfac.run import Run
from ekfac.optim.autokfac.stacks import Form, has_few_rows
from ekfac.optim.autokfac.update import accumulate, gradient_of, solve, update
from ekfac.optim.groups import members, started


def refreshing_step(optimizer: Optimizer, run: Run) -> None:
    """Changes nothing if there is no gradient, or if anything is not finite."""
    factors, scales = run.factors, run.scales
    dense = {p: p.grad.to_dense() for _, p in members(optimizer) if p.grad is not None}
    with factors.stepping():
        if factors.settings.shard_state and run.is_replicated:
            callers.refuse_saving_on_one_rank()
        run.settle()
        if (learnt := factors.learn(dense)) is None:
            return
        run.ranks_differ = not learnt.gradients_agree
        moving = [block for block in factors.index.in_use() if block.weight in dense]
        is_full = factors.is_refresh or any(factors.data[b].weight_rms is None for b in moving)
        paced = moving if is_full else []  # or only a layer that was late has been refreshed
        tables = factors.index.tables()
        sized = {name: table for name, table in tables.items() if is_full and table in dense}
        sizes = step_size.weight_rms([b.weight for b in paced] + [*sized.values()], factors.ranks)
        for block, rms in zip(paced, sizes, strict=False):
            factors.data[block].weight_rms = rms
        run.table_rms.update(zip(sized, sizes[len(paced) :], strict=True))
        plan = _replan(optimizer, run, dense)
        plan.write_sizes(factors, {p: run.table_rms.get(name) for name, p in tables.items()})
        plan.write_roots(factors, scales)
        plan.write_pulls(factors, measuring.is_capturable(optimizer))
        factors.count()
        errors = trust.Errors()
        if paced:
            errors = trust.errors_at_the_head(
                factors.ranks, learnt.head, moving, dense, factors.steps, run.guard.remaining
            )

    gradients = plan.gradients() or [list(map(torch.zeros_like, b.tensors)) for b in plan.buckets]
    stride = factors.stride.ending_now() if paced else factors.stride
    plan.write_scalars(optimizer.param_groups, scales, stride, factors.steps)
    before = scales.oscillation_scale
    if paced:
        # The scales depend on this step's directions, so those come first and the weights wait.
        known = _directions(plan, gradients, stride.is_first)
        measured = measuring.measure_scales(run, plan, stride, errors)
        plan.write_scalars(optimizer.param_groups, scales, stride, factors.steps)
        with record_function("ekfac.update"):
            update(plan, gradients, stride.is_first, known)
        measuring.choose_pulls(optimizer, run, plan, measured, learnt.tags)
        measuring.choose_stride(optimizer, run, plan, measured)
    elif stride.is_last:
        known = _directions(plan, gradients, stride.is_first)
        with record_function("ekfac.update"):
            update(plan, gradients, stride.is_first, known)
    else:
        accumulate(plan, gradients, stride.is_first)
    stride.advance()
    if scales.oscillation_scale != before:  # which the damping and the power follow
        with full_precision():
            plan.write_roots(factors, scales)
    factors.warn()


def _directions(plan: Plan, gradients: Gradients, listens: bool) -> dict[Bucket, Tensor]:
    known, readings, true = dict[Bucket, Tensor](), list[Readings](), plan.monitor.true
    with record_function("ekfac.directions"):
        for bucket, each in zip(plan.matrices, gradients, strict=False):
            gradient = gradient_of(bucket, each, true)
            with bucket.ranks.together():
                known[bucket] = solve(bucket, gradient, bucket.scalars(true, true), readings)
        plan.monitor.note(readings, true, listens)
    return known


def _replan(optimizer: Optimizer, run: Run, gradients: Mapping[Tensor, Tensor]) -> Plan:
    """Keeps the plan if it still fits. Otherwise the state moves to a new one."""
    old = run.plan
    is_stale = old is None or old.is_stale(optimizer)
    statistics = run.statistics()
    moving, unmoved = _members(optimizer, run, gradients)
    unmoved += [Member(*pair) for pair in run.averages.entries(statistics)]
    if old is None or is_stale or old.outline != outline(moving, unmoved):
        modes.settle_age(run)
        for member, momentum in old.sharded_momenta() if old else ():
            if "momentum" in member.entry:
                member.entry["momentum"] = momentum
        run.plan = old = None  # so that its buffers are freed as the entries leave them
        for member in moving + unmoved:
            _drop_what_does_not_fit(member)
        counted = run.averages.age, run.cosines
        run.plan = old = Plan(moving, unmoved, run.factors, statistics, *counted)
        old.remember(optimizer)
        modes.remember(run)
    old.snapshot.note_frozen(statistics)
    data = run.factors.data
    ready = {
        member.tensor
        for member in moving
        for each in [[data[block] for block, _ in member.blocks]]
        if not any(d.needs_refresh or d.weight_rms is None for d in each)
    }
    run.waiting = [parameter for _, parameter in members(optimizer) if parameter not in ready]
    return old


def _drop_what_does_not_fit(member: Member) -> None:
    tensor, entry = member.tensor, member.entry
    if not (started(entry) and has_shape_of(entry, tensor)):
        entry.clear()
    if tensor.dtype == working_dtype(tensor.dtype):
        entry.pop("master", None)


def _members(
    optimizer: Optimizer, run: Run, gradients: Mapping[Tensor, Tensor]
) -> tuple[list[Member], list[Member]]:
    """Those that move, and those that only have a mean. A parameter joins with its first step."""
    factors, blocks_of = run.factors, dict[Tensor, list[Block]]()
    for block in factors.index.in_use():
        blocks_of.setdefault(block.weight, []).append(block)
    # A CUDA graph has its kernels, whatever a later refresh finds of the rows.
    captured = run.capture.plan.matrices if run.capture else []
    pinned = {b: form.few_rows for each in captured for m in each.members for b, form in m.blocks}

    def form_of(block: Block) -> Form:
        shape, weight = factors.data[block].shape, block.weight
        assert shape is not None
        few_rows = pinned.get(block, has_few_rows(shape, factors.data[block].rows))
        return Form(shape.unpacked, is_channels_last(weight) * weight.shape[1], few_rows)

    moving, unmoved = [], []
    for parameter, group in {p: group for group, p in members(optimizer)}.items():
        entry, blocks = optimizer.state[parameter], blocks_of.get(parameter, [])
        if parameter not in gradients and not started(entry):
            continue
        is_live = parameter.requires_grad or parameter in gradients
        if not (is_live and all(factors.data[block].ready for block in blocks)):
            unmoved.append(Member(parameter, entry))
            continue
        is_divided = is_sharded(parameter) or (factors.ranks.size > 1 and not run.ranks_differ)
        owner = factors.owner(blocks[0]) if blocks and is_divided else None
        moving.append(
            Member(parameter, entry, group, tuple((b, form_of(b)) for b in blocks), owner)
        )
    return moving, unmoved
