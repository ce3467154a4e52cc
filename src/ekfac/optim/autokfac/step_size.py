"""How far each parameter moves in a step.

A parameter's *rate* is the root mean square of its step if it is a matrix, and otherwise the
learning rate of Adam's step. It is `step_multiplier` times the larger of two terms:

    own   = size × schedule × calm × min(limit × lr / peak, lr / 0.001)
    floor = the step that AdamW would take at `lr`

- `size` is the full step, which follows from the parameter's fan-in.
- `schedule` is a warm-up, followed by a decay that needs no horizon.
- `calm` falls below 1 while the steps overshoot.
- `limit` is the trust region, and `peak` is the highest `lr` so far.

So a schedule of `lr` keeps its shape, and a rate that was tuned for AdamW does no harm. Under a
strong weight decay, a matrix's floor is up to three times as high.

The host computes what follows from the groups' options. The device does the rest for all parameters
at once, so that a step needs no host sync. `benchmarks/programs/ablation.py` measures what each
rule here is worth.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.optim.autokfac.state import DEFAULTS, Scalars, is_vocabulary, matrix_shape
from ekfac.optim.common import Group

_WARM_UP = 6  # The warm-up lasts this many steps.
_HORIZON = 75  # The decay is 1 / √(1 + step / this).

_GAIN = 0.07  # A matrix's full step, as a fraction of the usual size of its weights.
# A matrix's step is proportional to a scale of its weights, which is normally 1 / √fan_in. If the
# weights are smaller, the scale follows them down to `_MIN_OF_USUAL` of that. If they are much
# larger, it is at least `_MIN_OF_OWN` of their own scale.
_MIN_OF_USUAL, _MIN_OF_OWN = 0.25, 0.2
_MIN_FAN_IN = 32  # A first layer with a handful of inputs would otherwise take huge steps.
# A vector's full rate is the first of these. Once the vector's root mean square exceeds the second,
# the rate grows in proportion.
_VECTOR_RATE, _LARGE_VECTOR = 0.03, 2
# An embedding's full rate is this multiple of a matrix's full step. Adam's steps are several times
# smaller than its rate, and an embedding with unit variance has far to move from its random start.
_TABLE_GAIN = 5
_HIGHEST_RATE = 0.15  # No full rate of Adam's step is above this.

# All matrices together may lower the loss this many times as much as the last one alone.
_TRUST = 20
# As the last matrix's fan-in grows from the first of these to the second, the trust region shrinks
# with its square. This is an empirical fit: pretrained encoders need the smaller steps, and small
# convolutional nets do not.
_NARROW_HEAD, _WIDE_HEAD = 160, 400
_MIN_LIMIT = 1 / 16  # The trust region has this floor, since the last matrix may not be the head.

# The cosine between gradient and momentum is near 0 for noise, and near -1 if the last step jumped
# across a valley. Below this cosine `calm` shrinks, and above it `calm` grows back.
_OVERSHOOT = -0.63
# In each step, log(`calm`) changes by this times the cosine's excess over `_OVERSHOOT`.
_CALMING_RATE = 0.05
_MIN_CALM = 1e-4
_LONGEST_MEMORY = 4  # As `calm` falls, the momentum's memory grows by up to this factor.
# The row power sets how strongly a matrix's rows are whitened: at 0 as strongly as its columns, and
# at -1 not at all. The rows' weak directions are the first to drown in noise. So the power is -0.8
# for pure noise, and rises to 0 as the mean cosine falls to -0.35, as it does with large batches.
_NOISY_ROW_POWER, _QUIET_TURNING = -0.8, 0.35

# Momentum pays by cancelling oscillation, which shows as a negative cosine. Without any, as in
# fine-tuning on small batches, it only makes the step stale, and in a GAN it feeds cycles. So a
# matrix's step has all of its momentum at a mean cosine of -0.1, and a quarter of it from 0 up.
# The momentum itself is kept as usual, as in quasi-hyperbolic momentum (Ma and Yarats 2019).
_CLEAR_TURNING, _MIN_MOMENTUM = 0.1, 0.25
_TURNING_GAIN = 0.03  # The weight of a new cosine in `turning`.
# Scripts use a low first beta when their target moves, as a GAN's does, and short steps suit that
# too. So a matrix's step is multiplied by (beta1 / momentum) to this power.
_CAUTION = 2
_CURVATURE_GAIN = 0.05  # The weight of a new square in a matrix's second moments.
# The floor is the step of an AdamW with this second beta, unless `betas` is given.
_ADAMW_BETA2 = 0.999

# A strong weight decay shrinks the weights more under whitened steps than under Adam's. So if a
# step at the peak rate removes more than `_STRONG_DECAY` of a matrix, its floor rises in
# proportion, by up to `_MAX_SUPPORT` times.
_STRONG_DECAY, _MAX_SUPPORT = 1e-3, 3

# A group with less than this fraction of the weights does not set the shared peak.
_SMALL_GROUP = 0.05
_RESTART = 0.01  # A rate that falls to this fraction of the last one starts a new peak.
_HIGHEST_ADAMW_RATE = 0.11  # A peak above this cannot be meant for AdamW, so it sets no floor.
# The Transformer's schedule multiplies a base rate near 1 by a small function of the step. So a
# base rate of at least this much is only a unit, and does not count as a peak.
_MIN_UNIT = 0.5
# `steps_per_epoch` turns on a weight decay whose norm is this many standard errors of the whole
# data set's gradient. With 0.33, noisy tabular data still overfits. With 0.6, images underfit.
_STANDARD_ERRORS = 0.45
_TINY = 1e-30


class GroupOptions(NamedTuple):
    """What a step needs of a group's options. On the device, each is a vector over parameters.

    Attributes:
        relative_rate: `lr / peak`, which the trust region scales.
        highest_rate: `lr / 0.001`.
        floor: The rate of the AdamW whose step is the floor, or 0.
        decay: The fraction of the weights that weight decay removes.
        beta1: The weight of the old momentum.
        adapts: 1 if `beta1` rises while the steps overshoot, and 0 if the user's `betas` set it.
        sign: -1 to maximise, and otherwise 1.
        extra_decay: The norm of the weight decay against overfitting, as a fraction of the
            gradient's norm, times `sign`.
        is_matrix: 1 for a matrix's step, and 0 for Adam's.
    """

    relative_rate: Any
    highest_rate: Any
    floor: Any
    decay: Any
    beta1: Any
    adapts: Any
    beta2: Any
    eps: Any
    sign: Any
    extra_decay: Any
    is_matrix: Any


class Coefficients(NamedTuple):
    """The numbers that one step multiplies by, as vectors over the parameters.

    The gains, `rate` and `extra_decay` are 0 for a parameter that does not take the step.

    Attributes:
        taken: 1 if the parameter has a gradient that is not all zero, and the step is finite.
        row_power: The power of each row's mean that a matrix's second moments are multiplied by.
        curvature_gain: The weight of a new square in a matrix's second moments.
        nesterov: The weight of the momentum, against the gradient, in a matrix's step.
        momentum_gain, square_gain: The weights of the new gradient in the two moments.
        rate: The multiple of the direction that is subtracted from the weights.
        decay: The fraction of the weights that is removed.
        pull: The multiple of the weights that is added to the gradient.
    """

    taken: Tensor
    row_power: Tensor
    curvature_gain: Tensor
    nesterov: Tensor
    momentum_gain: Tensor
    square_gain: Tensor
    eps: Tensor
    rate: Tensor
    decay: Tensor
    extra_decay: Tensor


def track_peaks(groups: Sequence[Group]) -> None:
    """Records the rates that a step is about to use.

    A group's `peak` is the highest rate that a step has used, or that a scheduler has `announced`.
    If the rate falls a hundredfold from `last_lr`, as after a range test, the peak starts again.
    """
    for group in groups:
        if group["peak"] is None:  # The group is from format 1 or 2, where a rate had no peak.
            continue
        lr, base = group["lr"], group.get("initial_lr", 0)
        announced = _larger(base * (base < _MIN_UNIT), group.get("max_lr", 0))
        continues = (lr == 0) | (lr > _RESTART * group["last_lr"])
        news = announced * (announced != group["announced"])
        group["peak"] = _larger(_larger(group["peak"] * continues, news), lr)
        group["last_lr"], group["announced"] = lr + group["last_lr"] * (lr == 0), announced


def shared_peaks(groups: Sequence[Group], weights: Sequence[int]) -> dict[int, Any]:
    """Returns the peak that the groups of each cohort share, so that they keep their ratios.

    A cohort is the groups that were added to the optimiser at the same time. A group with a small
    fraction of its cohort's `weights` does not raise the peak for the others.
    """
    shared = {}
    with_peaks = [pair for pair in zip(groups, weights, strict=True) if pair[0]["peak"] is not None]
    for cohort in {group["cohort"] for group in groups}:
        peaks = [(group["peak"], count) for group, count in with_peaks if group["cohort"] == cohort]
        counts = [count for _, count in peaks] or [0]
        least = min(_SMALL_GROUP * sum(counts), max(counts))
        shared[cohort] = reduce(_larger, (peak for peak, count in peaks if count >= least), _TINY)
    return shared


def fast_groups(groups: Sequence[Group], weights: Sequence[int]) -> list[bool]:
    """Tells which groups have a peak of their own, above the shared one."""
    shared = shared_peaks(groups, weights)
    return [bool((group["peak"] or 0) > shared[group["cohort"]]) for group in groups]


def group_options(groups: Sequence[Group], weights: Sequence[int], step: int) -> list[GroupOptions]:
    """Returns two entries for each group: one for Adam's step, and then one for a matrix's."""
    shared, found = shared_peaks(groups, weights), []
    for group in groups:
        lr, peak, (beta1, beta2) = group["lr"], group["peak"], map(float, group["betas"])
        # `support` is the factor that lifts a matrix's step under a strong weight decay. A run from
        # format 1 or 2 keeps its old steps, so it has neither that nor a floor.
        scaled = lr * group["step_multiplier"]
        highest, support = scaled / DEFAULTS["lr"], 1
        if peak is None:  # Its steps are in proportion to its rate alone.
            highest, relative, floor = highest / schedule(step), highest / _TINY**0.5, 0 * scaled
        else:
            floor = scaled * (peak < _HIGHEST_ADAMW_RATE) * group["floor_share"]
            peak = _larger(peak, shared[group["cohort"]])
            relative, strength = scaled / peak, peak * group["weight_decay"] / _STRONG_DECAY
            if group["floor_share"]:  # This clamps `strength`, which may be a number or a tensor.
                support = _larger(strength, 1) / _larger(strength / _MAX_SUPPORT, 1)
        decay = lr * group["weight_decay"]
        # A low first beta lowers a matrix's momentum, as GANs need. A high one, such as AdamW's
        # 0.9, does not raise it, since that would slow training.
        is_default = (beta1, beta2) == DEFAULTS["betas"]
        momentum = group["momentum"] if is_default else min(group["momentum"], beta1)
        sign = -1 if group["maximize"] else 1
        rest = max(group["eps"], _TINY), sign
        extra_decay = sign * _STANDARD_ERRORS / math.sqrt(group["steps_per_epoch"] or math.inf)
        betas = momentum if is_default else beta1, is_default, beta2
        found.append(GroupOptions(relative, highest, floor, decay, *betas, *rest, 0, 0))
        caution = (momentum / group["momentum"]) ** _CAUTION if group["momentum"] else 1
        # The support lifts the floor, or the step itself where there is no floor.
        own_support = 1 + (support - 1) * (floor == 0)
        relative, highest = relative * own_support * caution, highest * caution
        floor = floor * support
        betas = momentum, momentum == group["momentum"], _ADAMW_BETA2 if is_default else beta2
        found.append(GroupOptions(relative, highest, floor, decay, *betas, *rest, extra_decay, 1))
    return found


def _larger(first: Any, second: Any) -> Any:
    """Returns the maximum of two numbers, either of which may be a tensor that must not be read."""
    if isinstance(first, Tensor):
        return first.clamp(min=second.to(first.device) if isinstance(second, Tensor) else second)
    return second.clamp(min=first) if isinstance(second, Tensor) else max(first, second)


def schedule(step: Any) -> Any:
    """Returns the warm-up and decay at a step that is counted from 1. It may be a tensor."""
    warm = step.clamp(max=_WARM_UP) if isinstance(step, Tensor) else min(step, _WARM_UP)
    return warm * (step + (_HORIZON - 1)) ** -0.5 * (_HORIZON**0.5 / _WARM_UP)


def full_size(parameter: Tensor, weight_norm: float, is_matrix: bool) -> float:
    """Returns the root mean square of a matrix's full step, or the full rate of Adam's.

    A step's effect on a layer's output grows as the root of its fan-in. Weights that are smaller
    than usual for their fan-in, such as a new adapter's, start gently. The steps of weights that
    are far larger than usual keep up with them.
    """
    if (shape := matrix_shape(parameter)) is None:
        growth = weight_norm / math.sqrt(max(parameter.numel(), 1)) / _LARGE_VECTOR
        return min(_VECTOR_RATE * max(growth, 1), _HIGHEST_RATE)
    usual = max(shape[2], _MIN_FAN_IN) ** -0.5
    # torch initialises weights uniformly within ±1 / √fan_in. `bound` is the limit of a uniform
    # distribution with the same norm as these weights.
    bound = weight_norm * math.sqrt(3 / parameter.numel())
    size = _GAIN * max(min(max(bound, _MIN_OF_USUAL * usual), usual), _MIN_OF_OWN * bound)
    # A vocabulary is often the head too, and then all its rows move the outputs in every step.
    if is_matrix or is_vocabulary(parameter):
        return size
    return min(_TABLE_GAIN * size, _HIGHEST_RATE)


def trust_excess(falls: Sequence[float], fan_ins: Sequence[int]) -> float:
    """Returns the ratio of a full step to the trust region, or 0 if that cannot be measured.

    A step should move the net's outputs by a bounded amount, which gradients do not show. But the
    last matrix writes the outputs directly, so its own full step moves them by a safe amount. It
    serves as the unit for the others. The scale of the loss drops out.

    Args:
        falls: For each matrix in order, how far its full step lowers the loss to first order.
        fan_ins: Their numbers of columns. The step of a head with many inputs moves the outputs
            further, so it is a larger unit.
    """
    known = [pair for pair in zip(falls, fan_ins, strict=True) if pair[0] > 0]
    if not known:
        return 0.0
    last, fan_in = known[-1]
    return sum(falls) / (_TRUST * last) * max(min(fan_in, _WIDE_HEAD) / _NARROW_HEAD, 1) ** 2


def trust_limit(excess: Tensor) -> Tensor:
    """Returns the fraction of a full step that the trust region allows."""
    return excess.clamp(1, 1 / _MIN_LIMIT).reciprocal()


def rates(state: Scalars, options: GroupOptions) -> tuple[Tensor, Tensor]:
    """Returns each parameter's own rate and its floor. A step takes the larger.

    A rate is the root mean square of a matrix's step, or the learning rate of Adam's.
    """
    allowed = torch.minimum(trust_limit(state.excess) * options.relative_rate, options.highest_rate)
    own = allowed.mul_(state.size).mul_(state.calm).mul_(schedule(state.clock))
    # AdamW's step has a root mean square of about its rate times ‖momentum‖ / √energy. That is 1
    # for a steady gradient, and less for noise. Before the first step it is 0 / 0, and counts as 1.
    like_adamw = state.momentum_norm / (1 - options.beta1**state.step) / state.energy.sqrt()
    like_adamw.nan_to_num_(1).clamp_(max=1)
    # The first term corrects for AdamW's longer momentum, which keeps 0.23 of the noise where ours
    # keeps 0.33. The second doubles the floor for a steady gradient, along which a whitened step
    # moves only half as far as an Adam step of the same size.
    like_adamw = like_adamw**1.25 + like_adamw**3
    return own, like_adamw.pow_(options.is_matrix).mul_(options.floor)


def begin_step(
    state: Scalars, options: GroupOptions, norms: Tensor, finite: Tensor
) -> Coefficients:
    """Counts a step in `state`, and returns its coefficients.

    Args:
        norms: The norm of each gradient, or zeros if the step is not `finite`.
    """
    taken = norms.sign()
    state.clock.add_(taken.max())
    own, floor = rates(state, options)
    state.step.add_(taken)

    memory = state.calm.sqrt().clamp_(min=1 / _LONGEST_MEMORY).pow_(options.adapts)
    kept = _by_turning(state.turning, _MIN_MOMENTUM, 1, _CLEAR_TURNING)
    # With less momentum, more of a step is noise. So a step near its floor keeps its momentum, or
    # it would make less progress than AdamW's. `fmax` ignores the 0 / 0 of a rate of zero.
    kept = torch.fmax(kept, floor / own).clamp_(_MIN_MOMENTUM, 1)
    momentum_gain = (1 - options.beta1).mul_(memory)
    beta1, counted = 1 - momentum_gain, state.step.clamp(min=1)
    first, second = 1 - beta1**counted, 1 - options.beta2**counted
    square_gain = (1 - options.beta2).mul_(taken)
    # A state that was migrated has counted steps, but has no energy yet.
    state.energy.lerp_(norms * norms, torch.where(state.energy == 0, taken, square_gain / second))

    # Adam's bias corrections go into its rate and its eps. A matrix's step is normalised anyway.
    root, rate = second.sqrt_(), torch.maximum(own, floor)
    rate *= (root / first).pow_(1 - options.is_matrix).mul_(options.sign).mul_(taken)
    row_power = _by_turning(state.turning, _NOISY_ROW_POWER, 0, _QUIET_TURNING)
    extra_decay = options.extra_decay * norms / state.weight_norm
    return Coefficients(
        taken,
        row_power.clamp_(_NOISY_ROW_POWER, 0),
        taken * _CURVATURE_GAIN,
        kept.mul_(beta1),
        momentum_gain.mul_(taken),
        square_gain,
        options.eps * root,
        rate,
        options.decay * finite,
        extra_decay.nan_to_num_(0, 0, 0),
    )


def _by_turning(turning: Tensor, for_noise: float, for_swings: float, gap: float) -> Tensor:
    """Returns a linear function of `turning`: `for_noise` at 1, and `for_swings` at 1 + `gap`."""
    slope = (for_swings - for_noise) / gap
    return torch.rsub(turning, for_noise - slope, alpha=-slope)  # This takes a single kernel.


def end_step(
    state: Scalars, options: GroupOptions, used: Coefficients, norms: Tensor, momentum_norms: Tensor
) -> None:
    """Adjusts `calm` and `turning` by the mean cosine of the matrices' gradients and old momenta.

    The new momentum is the sum of two vectors whose norms are known. So the law of cosines gives
    their angle, without another pass over the weights.
    """
    old, new = (1 - used.momentum_gain) * state.momentum_norm, used.momentum_gain * norms
    state.momentum_norm.lerp_(momentum_norms, used.taken)
    gap = momentum_norms.square().addcmul_(old, old, value=-1).addcmul_(new, new, value=-1)
    cosines = gap.div_(2 * old * new).nan_to_num_(0, 0, 0).clamp_(-1, 1)
    # The weights sum to 1. If no matrix has taken the step, they are 0 and nothing changes.
    weights = F.normalize(used.taken * options.is_matrix, p=1, dim=0, eps=1)
    state.turning.lerp_((1 - cosines).dot(weights), weights.sum().mul_(_TURNING_GAIN))
    change = cosines.sub_(_OVERSHOOT).dot(weights).mul_(_CALMING_RATE).exp_()
    state.calm.mul_(change).clamp_(_MIN_CALM, 1)
