"""AutoKFAC's algebra: even out the momentum, between roots of the Kronecker factors."""

from typing import NamedTuple

import torch
from torch import Tensor

from ekfac.linalg.batching import in_batches
from ekfac.linalg.newton_schulz import flatten_leading, least_norm, orthogonaliser
from ekfac.linalg.products import matmul
from ekfac.optim.autokfac.stacks import Stack, Stacks

# A step is cut back if its momentum is over this many times its gradient. Otherwise a layer that
# has fallen silent would have its dying momentum scaled back up for ever.
_MOST_MOMENTUM = 4.0


class Readings(NamedTuple):
    """Sums that working out the directions gives along the way, with an entry for each matrix."""

    gradient_norm: Tensor
    momentum_norm: Tensor  # before this gradient
    overlap: Tensor  # the inner product of those two
    length: Tensor  # the direction's norm: that of a full step, unless the layer is coming to rest
    slope: Tensor  # the inner product of gradient and direction


def compare(stacks: Stacks, gradient: Tensor, momentum: Tensor) -> tuple[Tensor, ...]:
    """The first three `Readings`, for a batch that takes no direction."""
    norms = stacks.norms([*stacks.split(gradient), *stacks.split(momentum)])
    return *norms.chunk(2), *stacks.inner(gradient, momentum)


def precondition(stacks: Stacks, nesterov: Tensor, gradient: Tensor, momentum: Tensor) -> Readings:
    """Turns Nesterov's momentum into the direction, in place. All three are flat buffers."""
    parts, least = stacks.split(nesterov), least_norm(nesterov.dtype)
    norms = stacks.norms([*stacks.split(gradient), *stacks.split(momentum), *parts])
    gradient_norm, momentum_norm, norm = norms.chunk(3)
    norm = norm.clamp(min=least)
    # Or the products could overflow. A compiler would copy the whole buffer for each part.
    divide = Tensor.div if torch.compiler.is_compiling() else Tensor.div_
    parts = list(map(divide, parts, norm[:, None].split_with_sizes(stacks.counts)))

    evened = _even_out(stacks.each, parts)

    length = (_MOST_MOMENTUM * gradient_norm / norm).clamp_(max=1).mul_(stacks.lengths)
    scales = (length / stacks.norms(evened).clamp_(min=least)).split_with_sizes(stacks.counts)
    stacks.write(evened, scales, nesterov)
    overlap, slope = stacks.inner(gradient, momentum, nesterov)
    return Readings(gradient_norm, momentum_norm, overlap, length, slope)


def _even_out(stacks: list[Stack], parts: list[Tensor]) -> list[Tensor]:
    """G^-p orthogonalise(G^-p M A^-¼) A^-¼ for each stack, up to a scale.

    With few rows, it is G^-2p M A^-½ with its largest singular values lowered.
    """
    found, waiting, grams = [], [], []
    for index, (stack, part) in enumerate(zip(stacks, parts, strict=True)):
        matrices = stack.read(part)
        if stack.probes is not None:
            found.append(
                flatten_leading(stack.left.before(stack.right.after(matrices)), stack.probes)
            )
            continue
        matrices = matrices.mT if stack.is_tall else matrices  # so the short side is first
        short, long = (stack.right, stack.left) if stack.is_tall else (stack.left, stack.right)
        if matrices.shape[1] == 1:  # a lone row has nothing to even out
            found.append(long.after(matrices).mT if stack.is_tall else long.after(matrices))
            continue
        half = short.before(matrices)
        found.append(long.after(half).to(stack.dtype))
        grams.append(matmul(found[-1], half.to(stack.dtype).mT))
        waiting.append((index, short, half.dtype))
    for (index, short, dtype), mixer in zip(
        waiting, in_batches(orthogonaliser, grams), strict=True
    ):
        whitened = found[index]
        mixer = short.before(mixer.to(dtype)).to(whitened.dtype)
        found[index] = (
            matmul(whitened.mT, mixer.mT) if stacks[index].is_tall else matmul(mixer, whitened)
        )
    return found
