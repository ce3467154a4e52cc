"""The work that is done only now and then, because it is costly or needs a host sync.

A refresh moves the eigenbases to the factors that the steps have gathered, and measures the
weights and the trust region. It runs before the update of its step, and writes in place, so that a
compiled or captured update stays valid.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.profiler import record_function

from ekfac.linalg.precision import full_precision
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.buckets import MatrixCurvature, ParameterStack, Plan, StepTensors
from ekfac.optim.autokfac.state import Scalars, matrix_shape
from ekfac.optim.autokfac.update import StepInputs
from ekfac.optim.common import Group

_FIRST_ITERATIONS = 2  # The first refresh starts from random directions.
_TRUST_MEMORY = 0.5  # The weight that the old estimate of the trust region keeps.


def refresh(
    work: StepInputs, norms: Tensor, groups: Sequence[Group], is_first: bool
) -> list[Tensor]:
    """Refreshes, and returns the parameters whose decomposition failed and whose basis stays.

    Args:
        norms: The norms of the step's gradients, which must be finite.
    """
    plan, tensors = work.plan, work.tensors
    _measure_steps(plan, tensors, step_size.fast_groups(groups, plan.group_weights))
    failed = torch.zeros_like(norms)
    for stack, packed in zip(plan.stacks, tensors.packed, strict=True):
        if stack.matrix is not None:
            gradient = stack.gradients(tensors).clone()
            taken = norms[stack.places, None].sign().to(gradient)
            if not _refresh_bases(stack, packed, gradient, taken, is_first):
                failed[stack.places] = 1
    flags = plan.totals(failed).tolist()
    return [parameter for parameter, flag in zip(plan.parameters, flags, strict=True) if flag]


def _refresh_bases(
    stack: ParameterStack,
    packed: dict[str, Tensor],
    gradient: Tensor,
    taken: Tensor,
    is_first: bool,
) -> bool:
    """Adds the present gradient to the factors, and returns whether all could be decomposed."""
    outcomes = list[bool]()

    def on_matrices(matrices: Tensor, curvature: MatrixCurvature, taken: Tensor) -> Tensor:
        for left in reversed(range(_FIRST_ITERATIONS if is_first else 1)):
            curvature.observe(matrices.clone() if left else matrices, taken)
            outcomes.extend(basis.refresh(curvature.square) for basis in curvature.bases)
        return matrices

    with full_precision(), record_function("ekfac.refresh"):
        stack.on_whole_matrices(on_matrices, gradient, packed, taken, changes_bases=True)
    return all(outcomes)


def _measure_steps(plan: Plan, tensors: StepTensors, is_fast: list[bool]) -> None:
    """Measures the size of each parameter's full step, and updates the trust region."""
    state = Scalars(*tensors.scalars.unbind())
    # A whitened step of unit root mean square has an inner product with the gradient of about the
    # momentum's norm times the sum of the roots of the second moments.
    pairs = zip(plan.stacks, tensors.packed, strict=True)
    roots = plan.joined([p["square"][:, : None if s.matrix else 0].sqrt().sum(1) for s, p in pairs])
    copy_fractions = plan.sharding.copy_fractions(
        [member.entry["square"] for member in plan.members], roots
    )
    if copy_fractions is not None:
        plan.sharding.ranks.all_reduce([roots.mul_(copy_fractions)])
    state.weight_norm.copy_(plan.norms(plan.local_norms(plan.parameters)))
    read = torch.stack([state.weight_norm, roots * state.momentum_norm, state.excess]).tolist()

    sizes, falls = [], []
    for member, weight_norm, slope in zip(plan.members, read[0], read[1], strict=True):
        is_matrix = member.is_matrix
        sizes.append(step_size.full_size(member.parameter, weight_norm, is_matrix))
        # A fast group settles early. If its fading gradient were the unit, it would stall the net.
        falls.append(sizes[-1] * slope if is_matrix and not is_fast[member.group] else 0)
    old, fan_ins = max(read[2]), [(matrix_shape(p) or (1,))[-1] for p in plan.parameters]
    new = step_size.trust_excess(falls, fan_ins) or old
    state.size.copy_(state.size.new_tensor(sizes))
    state.excess.fill_(new + _TRUST_MEMORY * (old - new) if old else new)
