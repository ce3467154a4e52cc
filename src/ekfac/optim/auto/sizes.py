"""The root mean square of each parameter's full step, as a multiple of the rate."""

import math
import re
from collections.abc import Sequence

import torch
from torch import nn

from ekfac.distributed import Team, is_sharded, local
from ekfac.layers.block import Block
from ekfac.linalg.precision import read_together, working_dtype

# Adam's rate, at its own pace and under a number. Adam's steps have a root mean square near a
# quarter of its rate. Biases need more than that to reach a mean that is far from zero.
OWN_ADAM, GIVEN_ADAM = 6.0, 4.0

# At its own pace, a matrix moves by this times the rate times the usual size of its weights.
_GAIN = 10.0
_LEAST_FAN_IN = 64  # a first layer with a handful of inputs would otherwise take huge steps
_SMALLEST, _LARGEST = 1 / 4, 4  # the range of weights, as multiples of the usual, that is normal

_FULL_RATE_FAN_IN = 256
_UNBOUNDED_SHARE = 1 / 3
# Many libraries define norm layers of their own, so they are told by name.
_NORM = re.compile(r"(?<!Weight)(?<!Spectral)Norm(?![a-z])|(Layer|Batch|Group|Instance|RMS)Normal")


def own_size(block: Block, spread: float | None) -> float:
    """When no rate is given. `spread` is the root mean square of the weights, if known.

    An update's effect on the output grows as the root of the fan-in. Weights that are smaller than
    usual for it, as in a zeroed adapter, start gently. Steps keep up with those that are larger.
    """
    shape = block.shape
    assert shape is not None
    fan_in = shape.outputs if block.description.one_hot else shape.inputs
    usual = max(fan_in, _LEAST_FAN_IN) ** -0.5
    # The bound of uniform weights, which torch draws from ±1/√fan_in.
    bound = usual if spread is None else math.sqrt(3) * spread
    return _GAIN * max(min(max(bound, _SMALLEST * usual), usual), bound / _LARGEST)


@torch.no_grad()
def spreads(blocks: Sequence[Block], team: Team) -> list[float]:
    """Each weight's root mean square, in one read. If they are sharded, every rank must ask."""
    weights = [local(block.weight) for block in blocks]
    norms = read_together(
        [torch.linalg.vector_norm(w, dtype=working_dtype(w.dtype)) for w in weights]
    )
    sizes: Sequence[float] = [weight.numel() for weight in weights]
    if any(is_sharded(block.weight) for block in blocks):
        totals = team.add_numbers([*(norm**2 for norm in norms), *sizes])
        norms, sizes = list(map(math.sqrt, totals[: len(norms)])), totals[len(norms) :]
    return [norm / math.sqrt(size) for norm, size in zip(norms, sizes, strict=True)]


def given_size(block: Block, share: float) -> float:
    """When the rate is a number. This rule is released, so it stays as it is."""
    shape = block.shape
    assert shape is not None
    if not block.watched:
        return 1  # the usual size of Adam's step at four times the rate
    fan_in = 1 if block.description.one_hot else shape.inputs
    return share * min(1, math.sqrt(_FULL_RATE_FAN_IN / fan_in))


def given_share(net: nn.Module) -> float:
    """Less if nothing holds the activations in range, since the layers' changes then compound."""
    return 1.0 if any(map(_bounds_its_output, net.modules())) else _UNBOUNDED_SHARE


def _bounds_its_output(module: nn.Module) -> bool:
    names = (base.__name__ for base in type(module).__mro__)
    return isinstance(module, nn.Sigmoid) or any(map(_NORM.search, names))
