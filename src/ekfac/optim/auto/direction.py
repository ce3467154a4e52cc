"""AutoKFAC's algebra: even out the momentum, between roots of the Kronecker factors."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.layers.shape import Shape
from ekfac.linalg.newton_schulz import flatten_leading, norms, orthogonaliser
from ekfac.linalg.products import fastest_dtype, is_flipped, matmul
from ekfac.optim.auto.state import AutoState

# A step is cut back if its momentum is over this many times its gradient. Otherwise a layer that
# has fallen silent would have its dying momentum scaled back up for ever.
_MOST_MOMENTUM = 4.0
# Newton-Schulz costs as much as a forward and backward pass of 1 to 3 rows for each unit of the
# shorter side. With few rows, most of the small singular values are noise in any case.
_LEAST_ROWS_A_UNIT, _ALWAYS_WHOLE = 4, 128


class Recipe(NamedTuple):
    """What the layers of a stack have in common, apart from their shape."""

    momentum: float  # the weight of the earlier momentum
    damping: float
    few_rows: bool


class Readings(NamedTuple):
    """Sums that working out a stack's updates gives along the way, each (group,)."""

    gradient: Tensor  # its norm
    earlier: Tensor  # the norm of the momentum before it
    overlap: Tensor  # the inner product of those two
    size: Tensor  # the update's root mean square: 1, unless the layer is coming to rest
    slope: Tensor  # the inner product of gradient and update


def has_few_rows(shape: Shape, rows: float) -> bool:
    """With 0 rows they are not known."""
    short = min(shape.outputs, shape.inputs)
    return short > _ALWAYS_WHOLE and 0 < rows < _LEAST_ROWS_A_UNIT * short


def direction(
    state: AutoState, recipe: Recipe, gradient: Tensor, earlier: Tensor
) -> tuple[Tensor, Readings]:
    """The update at a unit size, from (group, output, input) and the momentum before it."""
    ahead = gradient.lerp(earlier, recipe.momentum**2)  # Nesterov's momentum
    gradient_norm, earlier_norm = (
        torch.linalg.vector_norm(matrix, dim=(1, 2)) for matrix in (gradient, earlier)
    )
    ahead_norm, dtype = norms(ahead), state.settings.matmul_dtype
    # float16 has too little range for a Gram matrix that is not yet normalised.
    dtype = gradient.dtype if dtype == torch.float16 else dtype or fastest_dtype(gradient)
    even_out = _leading if recipe.few_rows else _whole
    update = even_out(state, recipe.damping, ahead.div_(ahead_norm), dtype)

    size = gradient_norm.div(ahead_norm.flatten()).clamp_(max=1 / _MOST_MOMENTUM) * _MOST_MOMENTUM
    update *= size[:, None, None] / norms(update).div_(math.sqrt(update[0].numel()))
    overlap, slope = (_inner(gradient, other) for other in (earlier, update))
    return update, Readings(gradient_norm, earlier_norm, overlap, size, slope)


def _whole(state: AutoState, damping: float, ahead: Tensor, dtype: torch.dtype) -> Tensor:
    """G^-¼ orthogonalise(G^-¼ M A^-¼) A^-¼."""
    tall = ahead.shape[1] > ahead.shape[2]
    sides = ("input", "output") if tall else ("output", "input")
    # Newton-Schulz needs only the short side's Gram matrix, so both long roots go on at once.
    short, long = state.power(sides[0], -0.25, damping), state.power(sides[1], -0.5, damping)
    half = short.before(ahead.mT if tall else ahead)
    whitened = long.after(half).to(dtype)
    gram = matmul(whitened, half.to(dtype).mT)
    mixer = short.before(orthogonaliser(gram).to(ahead.dtype)).to(dtype)
    update = matmul(whitened.mT, mixer.mT).mT if is_flipped(whitened) else matmul(mixer, whitened)
    return (update.mT if tall else update).to(ahead.dtype)


def _leading(state: AutoState, damping: float, ahead: Tensor, dtype: torch.dtype) -> Tensor:
    """G^-½ M A^-½, with its largest singular values lowered."""
    outputs, inputs = (state.power(side, -0.5, damping) for side in ("output", "input"))
    return flatten_leading(outputs.before(inputs.after(ahead)), dtype)


def _inner(first: Tensor, second: Tensor) -> Tensor:
    if len(first) == 1 and first.is_contiguous() and second.is_contiguous():
        return first.view(-1).dot(second.view(-1))[None]  # which needs no temporary
    return (first * second).sum((1, 2))
