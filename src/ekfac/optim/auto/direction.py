"""AutoKFAC's algebra: orthogonalise the momentum between the roots of the Kronecker factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.linalg.newton_schulz import norms, orthogonaliser, resize
from ekfac.linalg.powers import Power
from ekfac.linalg.products import fastest_dtype, matmul

# A step is cut back if its momentum is over this many times its gradient. Otherwise a layer that
# has fallen silent would have its dying momentum scaled back up for ever.
_MOST_MOMENTUM = 4.0


class Readings(NamedTuple):
    """Sums that working out a stack's updates gives along the way, each (group,)."""

    gradient: Tensor  # its norm
    size: Tensor  # the update's root mean square: 1, unless the layer is coming to rest
    slope: Tensor  # the inner product of gradient and update
    agreement: Tensor  # the cosine of the gradient with the earlier momentum


def direction(
    gradient: Tensor,
    earlier: Tensor,
    momentum: float,
    short: Power,
    long: Power,
    dtype: torch.dtype | None,
) -> tuple[Tensor, Readings]:
    """L^-¼ orthogonalise(L^-¼ M R^-¼) R^-¼ for the Nesterov momentum M, at a unit size.

    Args:
        gradient: (group, m, n), with m ≤ n.
        earlier: The momentum before this gradient.
        momentum: The weight of the earlier momentum.
        short: L^-¼, on the side of m.
        long: R^-½. Newton-Schulz needs only the small Gram matrix, so both R^-¼ go on at once.
        dtype: The precision of the two largest products.
    """
    ahead = gradient.lerp(earlier, momentum**2)
    ahead_norm, gradient_norm = norms(ahead), torch.linalg.vector_norm(gradient, dim=(1, 2))
    half = short.before(ahead.div_(ahead_norm))
    # float16 has too little range for a Gram matrix that is not yet normalised.
    dtype = gradient.dtype if dtype == torch.float16 else dtype or fastest_dtype(gradient)
    whitened = long.after(half).to(dtype)
    gram = matmul(whitened, half.to(dtype).mT).to(gradient.dtype)
    update = matmul(short.before(orthogonaliser(gram)).to(dtype), whitened).to(gradient.dtype)

    size = (_MOST_MOMENTUM * gradient_norm / ahead_norm.flatten()).clamp_(max=1)
    update = resize(update, size[:, None, None])
    lengths = (gradient_norm * norms(earlier).flatten()).clamp_(min=torch.finfo(size.dtype).tiny)
    slope, overlap = ((gradient * other).sum((1, 2)) for other in (update, earlier))
    # A norm can underflow where the product with a larger tensor does not.
    return update, Readings(gradient_norm, size, slope, (overlap / lengths).clamp_(-1, 1))
