"""The ordinary step. It changes tensors in place, and reads nothing back from the device."""

import torch
from torch import Tensor

from ekfac.optim.autokfac.buckets import AdamBucket, Bucket, MatrixBucket, Scalars
from ekfac.optim.autokfac.direction import Readings, precondition
from ekfac.optim.autokfac.plan import Gradients, Plan

_ADAM_EPS = 1e-8


def update(plan: Plan, gradients: Gradients, known: dict[Bucket, Tensor] | None = None) -> None:
    """Moves the momenta, the weights and their means. A step that is not finite is masked.

    A refresh has found its step to be finite, and brings the matrices' directions as `known`.
    """
    finite = plan.monitor.all_finite(gradients) if known is None else plan.monitor.true
    schedule, recency = plan.monitor.tick(finite)
    readings: list[Readings] = []
    for bucket, bucket_gradients in zip(plan.buckets, gradients, strict=True):
        gradient = masked(bucket.gather(bucket_gradients), finite)
        scalars = bucket.scalars(finite, schedule)
        if isinstance(bucket, MatrixBucket):
            direction = known.pop(bucket) if known else solve(bucket, gradient, scalars, readings)
            advance_momentum(bucket, gradient, scalars)
            direction = bucket.deliver(direction)
        else:
            advance_momentum(bucket, gradient, scalars)
            direction = adam(bucket, gradient, scalars)
        del gradient
        weights = move(bucket, direction, scalars)
        bucket.mean.lerp_(weights, recency.to(bucket.device))
    for still in plan.unmoved:  # a bad batch spoils batch norm's statistics too
        still.mean.lerp_(masked(still.read(), finite), recency.to(still.device))
    if known is None:
        plan.monitor.note(readings, finite)


def masked(flat: Tensor, finite: Tensor) -> Tensor:
    """Zeros in place, unless `finite`. The bits are multiplied, since NaN times 0 is NaN."""
    if flat.numel():
        flat.view(torch.int32).mul_(finite.to(flat.device))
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


def adam(bucket: AdamBucket, gradient: Tensor, scalars: Scalars) -> Tensor:
    """Adam's direction, once the momentum has advanced. It overwrites `gradient`."""
    squares = gradient.mul_(gradient.conj().resolve_conj())
    for gain, square, new in bucket.layout.align(scalars.square_gain, bucket.square, squares):
        square.lerp_(new, gain)
    # size (m / a) / (√(v / b) + eps), with the members' own corrections a and b in the divisor.
    terms = bucket.corrections()
    first = terms[0] / bucket.sizes
    terms = torch.stack([first * _ADAM_EPS, first / terms[1].sqrt()])
    divisor = torch.sqrt(bucket.square, out=squares)
    for (offset, factor), part in bucket.layout.align(terms, divisor):
        torch.addcmul(offset, part, factor, out=part)
    return torch.div(bucket.momentum, divisor, out=divisor)


def move(bucket: Bucket, direction: Tensor, scalars: Scalars) -> Tensor:
    """Returns the new weights. They are rounded once, or a decay would vanish in half precision."""
    weights = bucket.read()
    for shrink, part in bucket.layout.align(scalars.shrink, weights) if bucket.decays else ():
        part.addcmul_(part, shrink, value=-1)
    for rate, part, towards in bucket.layout.align(scalars.rate, weights, direction):
        part.addcmul_(towards, rate, value=-1)
    return bucket.write(weights)
