"""The ordinary step. It changes tensors in place, and reads nothing back from the device."""

import torch
from torch import Tensor

from ekfac.fingerprint import column_sums
from ekfac.optim.autokfac.buckets import AdamBucket, Bucket, MatrixBucket, Scalars
from ekfac.optim.autokfac.direction import Readings, compare, precondition
from ekfac.optim.autokfac.plan import Gradients, Plan
from ekfac.optim.groups import exact


def update(
    plan: Plan, gradients: Gradients, listens: bool, known: dict[Bucket, Tensor] | None = None
) -> None:
    """Moves the momenta, the weights and their means. A step that is not finite is masked.

    The first batch after an update `listens` for an overshoot. A refresh has found its step to be
    finite, and brings the matrices' directions as `known`.
    """
    finite = plan.monitor.all_finite(gradients) if known is None else plan.monitor.true
    schedule, recency = plan.monitor.tick(finite)
    readings: list[Readings] = []
    sums = []
    for bucket, bucket_gradients in zip(plan.buckets, gradients, strict=True):
        gradient = gradient_of(bucket, bucket_gradients, finite)
        scalars = bucket.scalars(finite, schedule)
        if isinstance(bucket, MatrixBucket):
            direction = known.pop(bucket) if known else solve(bucket, gradient, scalars, readings)
            advance_momentum(bucket, gradient, scalars)
            direction = bucket.deliver(direction)
        else:
            advance_momentum(bucket, gradient, scalars)
            direction = adam(bucket, advance_square(bucket, gradient, scalars), scalars)
        del gradient
        sums.append(move(bucket, direction, scalars, recency.to(bucket.device)))
    for still in plan.unmoved:  # a bad batch spoils batch norm's statistics
        change = (still.unpadded(still.read()) - still.mean).nan_to_num_(0, 0, 0)
        still.mean.addcmul_(change, recency.to(still.device))
    plan.snapshot.take()
    plan.monitor.look_for_edits(sums)
    if known is None:
        plan.monitor.note(readings, finite, listens)


def accumulate(plan: Plan, gradients: Gradients, listens: bool) -> None:
    """A batch that does not end its stride moves the momenta alone."""
    finite, comparisons = plan.monitor.all_finite(gradients), []
    plan.monitor.steps.add_(finite)
    for bucket, bucket_gradients in zip(plan.buckets, gradients, strict=True):
        gradient = gradient_of(bucket, bucket_gradients, finite)
        scalars = bucket.scalars(finite, finite)
        if listens and isinstance(bucket, MatrixBucket) and bucket.stacks is not None:
            mine = bucket.solved
            comparisons.append(compare(bucket.stacks, gradient[mine], bucket.momentum[mine]))
        advance_momentum(bucket, gradient, scalars)
        if isinstance(bucket, AdamBucket):
            advance_square(bucket, gradient, scalars)
    plan.snapshot.take()
    if listens and plan.matrices:
        plan.monitor.listen(comparisons, finite)


def gradient_of(bucket: Bucket, gradients: list[Tensor], finite: Tensor) -> Tensor:
    """A copy with the guard's pull, laid out as the momentum is. Zeros, unless `finite`."""
    flat = bucket.gather(gradients)
    if flat.numel():  # the bits are multiplied, since NaN times 0 is NaN
        flat.view(torch.int32).mul_(finite.to(flat.device))
    if isinstance(bucket, MatrixBucket) and bucket.is_pulled:
        # Of a weight that has no gradient, the batch says nothing either way.
        weights = bucket.gather(bucket.tensors).masked_fill_(flat == 0, 0)
        for pull, g, w in bucket.momentum_layout.align(bucket.held(bucket.pulls), flat, weights):
            g.addcmul_(w, pull)
    return flat


def solve(
    bucket: MatrixBucket, gradient: Tensor, scalars: Scalars, readings: list[Readings]
) -> Tensor:
    """This rank's directions, laid out as the momentum is. It adds to `readings`."""
    direction, momentum, mine = torch.empty_like(gradient), bucket.momentum, bucket.solved
    weight = bucket.held(scalars.nesterov)
    for w, g, m, nesterov in bucket.momentum_layout.align(weight, gradient, momentum, direction):
        torch.lerp(g, m, w, out=nesterov)
    if bucket.stacks is not None:
        readings.append(
            precondition(bucket.stacks, direction[mine], gradient[mine], momentum[mine])
        )
    return direction


def advance_momentum(bucket: Bucket, gradient: Tensor, scalars: Scalars) -> None:
    bucket.steps.add_(scalars.taken.real)
    gain = bucket.held(scalars.momentum_gain)
    for w, momentum, g in bucket.momentum_layout.align(gain, bucket.momentum, gradient):
        momentum.lerp_(g, w)


def advance_square(bucket: AdamBucket, gradient: Tensor, scalars: Scalars) -> Tensor:
    """Squares `gradient` in place, and returns it."""
    squares = gradient.mul_(gradient.conj().resolve_conj())
    for gain, square, new in bucket.layout.align(scalars.square_gain, bucket.square, squares):
        square.lerp_(new, gain)
    if bucket.max_square is not None:
        torch.maximum(bucket.max_square.real, bucket.square.real, out=bucket.max_square.real)
    return squares


def adam(bucket: AdamBucket, room: Tensor, scalars: Scalars) -> Tensor:
    """Adam's direction, once its moments have advanced. It is written into `room`."""
    square = bucket.square if bucket.max_square is None else bucket.max_square
    # (m / a) / (√(v / b) + eps), with the members' own corrections a and b in the divisor.
    first, second = bucket.corrections()
    terms = torch.stack([scalars.eps * first, first / second.sqrt()])
    divisor = torch.sqrt(square, out=room)
    for (offset, factor), part in bucket.layout.align(terms, divisor):
        torch.addcmul(offset, part, factor, out=part)
    return torch.div(bucket.momentum, divisor, out=divisor)


def move(
    bucket: Bucket, direction: Tensor, scalars: Scalars, recency: Tensor
) -> tuple[Tensor, Tensor]:
    """Moves the weights and their mean. Returns the weights' `column_sums` before and after."""
    padded = bucket.read()
    before, stored = column_sums(padded), bucket.unpadded(padded)
    weights = exact(stored, bucket.master)
    for shrink, part in bucket.layout.align(scalars.shrink, weights) if bucket.decays else ():
        part.addcmul_(part, shrink, value=-1)
    for rate, part, towards in bucket.layout.align(scalars.rate, weights, direction):
        part.addcmul_(towards, rate, value=-1)
    bucket.mean.lerp_(weights, recency)
    if bucket.master is not None:
        bucket.master.copy_(weights)
        stored.copy_(weights)
    bucket.write(stored)
    return before, column_sums(padded)
