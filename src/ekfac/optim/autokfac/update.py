"""One step of AutoKFAC. It changes tensors in place, and reads nothing back from the device.

This is what `torch.compile` traces and what a CUDA graph replays. So every number that changes
between steps arrives in a tensor, and a step that is not finite is masked instead of skipped.

Let N be a matrix's Nesterov momentum, (rows, columns), scaled to unit norm, and let L and R be the
eigenbases of its two sides. Then

    P = Lᵀ N R
    V ← 0.95 V + 0.05 P²
    H = (V + damping)^-¼ × (the mean of each row of V + damping)^(0.2 noisiness)
    direction = L (orthogonalise(P ∘ H) ∘ H) Rᵀ,  scaled to a root mean square of 1

V is EKFAC's eigenvalue correction (George et al. 2018), used under a square root as in SOAP (Vyas
et al. 2024). The orthogonalisation is a short form of Muon's (Jordan et al. 2024). `noisiness` runs
from 0 to 1, and `step_size` measures it.
"""

import math
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.linalg.precision import min_norm
from ekfac.linalg.products import matmul
from ekfac.optim.autokfac import step_size
from ekfac.optim.autokfac.averaging import WeightAverage
from ekfac.optim.autokfac.buckets import MatrixCurvature, ParameterStack, Plan, StepTensors
from ekfac.optim.autokfac.state import Scalars
from ekfac.optim.autokfac.step_size import Coefficients, GroupOptions
from ekfac.optim.common import master_weights
from ekfac.runtime import is_capturing

_DAMPING = 3e-3  # The damping is this fraction of the mean second moment.
_MATRIX_FIELDS = slice(3)  # The `Coefficients` that `matrix_direction` needs come first.


class StepInputs(NamedTuple):
    """What a step works on. `averages` are the packed ones of the weight average, if any."""

    plan: Plan
    tensors: StepTensors
    average: WeightAverage | None
    averages: list[Tensor]


def update(work: StepInputs) -> None:
    """Moves the weights, their average and the state."""
    # Inference mode saves about 7% of the time of a small net's step. Graphs have no use for it,
    # and tensor subclasses and gloo's threads fail under it.
    is_eager = work.plan.is_plain and not (torch.compiler.is_compiling() or is_capturing())
    with torch.inference_mode() if is_eager else nullcontext():
        _update(work)


def _update(work: StepInputs) -> None:
    """Computes the step's coefficients, steps each stack, and updates the statistics."""
    plan, tensors, average, averages = work
    if average is not None:
        average.before_step()
    state, options = Scalars(*tensors.scalars.unbind()), GroupOptions(*plan.options.unbind())
    norms, finite = plan.gradient_norms(tensors.gradients)
    plan.skipped.add_(~finite)
    torch.maximum(plan.largest_norms, norms, out=plan.largest_norms)
    norms = torch.where(finite, norms, 0)
    coefficients = step_size.begin_step(state, options, norms, finite)

    columns = torch.stack(coefficients).index_select(1, plan.order)[..., None].split(plan.counts, 1)
    measured, mask = [], finite.int()
    for stack, own, packed in zip(plan.stacks, columns, tensors.packed, strict=True):
        gradient = _masked(stack.gradients(tensors), mask, is_copy=len(stack.places) > 1)
        measured.append(_step_stack(stack, packed, gradient, own.to(gradient)))
        del gradient

    slopes, momentum_norms = map(plan.joined, zip(*measured, strict=True))
    step_size.end_step(state, options, coefficients, norms, plan.norms(momentum_norms))
    taken = coefficients.taken.max()
    plan.last_step.lerp_(torch.stack([coefficients.rate, slopes, norms]), taken)
    if average is not None:
        average.after_step(averages, taken)


def _masked(rows: Tensor, mask: Tensor, is_copy: bool) -> Tensor:
    """Returns a copy of the rows, or zeros if `mask` is 0.

    It multiplies their bits, since NaN times 0 is NaN. Rows that are a copy already are masked in
    place: on a CPU, the first touch of a large new tensor costs more than several passes over an
    old one.
    """
    bits, mask = rows.flatten().view(torch.int32), mask.to(rows.device)
    return (bits.mul_(mask) if is_copy else bits * mask).view(rows.dtype).view_as(rows)


def _step_stack(
    stack: ParameterStack, packed: dict[str, Tensor], gradient: Tensor, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """Steps the parameters of one stack. The gradient and the state are (parameters, elements).

    `coefficients` holds the fields of `Coefficients`, with shape (field, parameters, 1).

    It overwrites `gradient`. For each matrix, it returns the inner product of the gradient with
    the direction, and the norm of the momentum. Both are 0 for a parameter that takes Adam's step.
    """
    c, stored = Coefficients(*coefficients.unbind()), stack.gather(stack.parameters)
    weights = master_weights(stored, packed.get("master"))
    if stack.has_extra_decay:
        # The decay spares entries that have no gradient, so that masks hold.
        gradient.addcmul_(weights * (gradient != 0), c.extra_decay)
    momentum = packed["momentum"].lerp_(gradient, c.momentum_gain)

    if stack.matrix is None:
        # Adam's step measures nothing. Its `extra_decay` is 0, so that serves as the zeros to
        # return.
        direction, measured = _adam_direction(packed, gradient, c), (c.extra_decay[:, 0],) * 2
    else:
        nesterov = torch.lerp(gradient, momentum, c.nesterov)
        numbers = coefficients[_MATRIX_FIELDS, :, 0].T
        direction = stack.on_whole_matrices(matrix_direction, nesterov, packed, numbers)
        products = gradient.mul_(direction)
        measured = products.sum(1), torch.linalg.vector_norm(momentum, dim=1)
        # The rotations mix entries, and would otherwise move those whose gradient is held at zero.
        direction.mul_(products.ne_(0))

    weights.addcmul_(weights, c.decay, value=-1).addcmul_(direction, c.rate, value=-1)
    if "master" in packed:
        packed["master"].copy_(weights)
        stored.copy_(weights)
    stack.scatter(stored)
    return measured


def _adam_direction(packed: dict[str, Tensor], gradient: Tensor, c: Coefficients) -> Tensor:
    """Updates the second moments, and writes Adam's direction into the gradient's memory."""
    square = packed["square"].lerp_(gradient.mul_(gradient), c.square_gain)
    if "max_square" in packed:
        square = torch.maximum(packed["max_square"], square, out=packed["max_square"])
    return torch.div(packed["momentum"], torch.sqrt(square, out=gradient).add_(c.eps), out=gradient)


def matrix_direction(nesterov: Tensor, curvature: MatrixCurvature, numbers: Tensor) -> Tensor:
    """Updates the curvature of whole matrices, and returns their directions.

    Args:
        nesterov: The Nesterov momenta, (count, rows, columns), which are overwritten.
        numbers: For each matrix, `taken`, `row_power` and `curvature_gain`, (count, 3, 1).
    """
    taken, row_power, gain = numbers.chunk(3, 1)
    elements = nesterov.shape[1] * nesterov.shape[2]
    rotated, precise = curvature.observe(nesterov, taken)
    scale = precise * precise if precise is rotated else precise.mul_(precise)
    curvature.square.lerp_(scale, gain)

    # The momentum has unit norm, so the mean second moment is 1 / elements.
    torch.add(curvature.square, _DAMPING / elements, out=scale)
    scale.mul_(scale.mean(2, keepdim=True).pow_(row_power)).rsqrt_().rsqrt_()  # This is 1 / H.
    scale = scale.to(rotated.dtype)
    direction = _orthogonalised(rotated.div_(scale), curvature.probes).div_(scale)
    del scale

    for basis in curvature.bases:
        direction = basis.rotate(direction, back=True)
    if direction.dtype != nesterov.dtype:
        direction = nesterov.copy_(direction)
    norm = torch.linalg.vector_norm(direction, dim=(1, 2), keepdim=True)
    return direction.div_(norm.clamp_(min=min_norm(norm.dtype)).div_(math.sqrt(elements)))


def _orthogonalised(x: Tensor, probes: Tensor | None) -> Tensor:
    """Evens out the singular values of (count, rows, columns)."""
    rows, columns = x.shape[1:]
    if min(rows, columns) == 1:
        return x
    if probes is not None:
        return flatten_leading(x, probes)
    if rows <= columns:
        return matmul(orthogonaliser(matmul(x, x.mT)), x)
    return matmul(x, orthogonaliser(matmul(x.mT, x)))


# Evening out the singular values of an update

# One Newton-Schulz step maps a singular value s to a s + b s³ + c s⁵. The coefficients are
# those of Muon (Jordan et al. 2024).
_POLYNOMIAL = (3.4445, -4.775, 2.0315)
# Two Newton-Schulz steps raise the small singular values about twelve times against the largest.
# `flatten_leading` gets the same effect by lowering the large ones. It starts at those whose square
# is `_KNEE` times the largest square.
_FLOOR, _KNEE = 1 / 12, 1 / 72
_RIDGE = 1e-5


def orthogonaliser(gram: Tensor) -> Tensor:
    """Returns the Q for which Q X is two Newton-Schulz steps on X.

    `gram` is X Xᵀ, (group, n, n).
    """
    # This bounds the largest singular value far more tightly than the norm of X would.
    gram = gram / torch.linalg.matrix_norm(gram, keepdim=True).clamp_(min=min_norm(gram.dtype))
    first = _polynomial(gram)
    return matmul(first, _polynomial(matmul(matmul(first, gram), first)))


def _polynomial(gram: Tensor) -> Tensor:
    constant, linear, square = _POLYNOMIAL
    result = torch.baddbmm(gram, gram, gram, beta=linear, alpha=square)
    result.diagonal(dim1=-2, dim2=-1).add_(constant)
    return result


def flatten_leading(x: Tensor, probes: Tensor) -> Tensor:
    """Lowers only the largest singular values of X, (group, m, n), in place.

    With S the Nyström estimate of X Xᵀ from k probes, and c the knee, X becomes (floor + (1 -
    floor) c (S + c)⁻¹) X. That costs O(m n k), where Newton-Schulz costs O(m² n).
    """
    once = matmul(probes.expand(x.shape[0], -1, -1), x)
    exact = torch.promote_types(x.dtype, torch.float32)
    once, twice = once.to(exact), matmul(once, x.mT).to(exact)
    # The norm of `twice` estimates that of X Xᵀ, which stands in for the largest squared singular
    # value.
    small = (once @ once.mT).mul_(torch.linalg.matrix_norm(twice, keepdim=True))
    small.baddbmm_(twice, twice.mT, beta=_KNEE / probes.shape[1] ** 0.5)
    # X may have a lower rank than there are probes.
    diagonal = small.diagonal(dim1=-2, dim2=-1)
    diagonal.add_(diagonal.mean(-1, keepdim=True), alpha=_RIDGE)
    # Unlike a general solve, these two make no host sync. If X is zero, or if rounding has made the
    # matrix indefinite after all, X stays as it is.
    triangle, failed = torch.linalg.cholesky_ex(small)
    leading = torch.linalg.solve_triangular(triangle, twice, upper=False)
    leading = leading.masked_fill_(failed.bool()[:, None, None], 0).to(x.dtype)
    return x.baddbmm_(leading.mT, matmul(leading, x), alpha=_FLOOR - 1)
