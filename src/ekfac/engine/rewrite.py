"""Rewriting tensors that have the shapes of parameters, as lists of the blocks' matrices."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby

from torch import Tensor

from ekfac.distributed import is_sharded, local, split_like, whole
from ekfac.layers.block import Block
from ekfac.linalg.precision import working_dtype

# Takes blocks and their matrices, and gives each a new matrix, or None to leave it as it is.
Rewriter = Callable[[list[Block], list[Tensor]], Iterable[Tensor | None]]

# Past this many weights, stacking layers saves nothing, and under FSDP2 costs memory.
_STACK_ELEMENTS = 2**19


def by_weight(blocks: Iterable[Block]) -> list[list[Block]]:
    """A list for each weight. Attention packs three blocks into one, which is gathered once."""
    return [list(packed) for _, packed in groupby(blocks, key=lambda block: id(block.weight))]


def by_shape(blocks: Iterable[Block], key: Callable[[Block], Hashable]) -> list[list[Block]]:
    """Lists of small layers of one shape and `key`, so that one set of calls can serve each."""
    stacks: list[list[Block]] = []
    latest: dict[Hashable, list[Block]] = {}
    for block in blocks:
        shape, weight = block.shape, block.weight
        assert shape is not None
        sizes = shape.matrix, shape.kernel, shape.input_factor, shape.output_factor
        kind = sizes, weight.device, weight.dtype, key(block)
        room = _STACK_ELEMENTS // math.prod(shape.matrix) if shape.groups == 1 else 1
        if kind not in latest or len(latest[kind]) >= room:
            latest[kind] = []
            stacks.append(latest[kind])
        latest[kind].append(block)
    return stacks


def rewrite(
    lists: Iterable[list[Block]],
    tensors: Mapping[Tensor, Tensor],
    function: Rewriter,
    symmetric: bool = False,
) -> None:
    """Replaces each block's part of `tensors`, keyed by parameter, by `function` of it.

    Sharded tensors are gathered for one list at a time. `symmetric` is that of `Shape.read`.
    """
    for blocks in lists:
        _rewrite_list(blocks, tensors, function, symmetric)


def _rewrite_list(
    blocks: list[Block], tensors: Mapping[Tensor, Tensor], function: Rewriter, symmetric: bool
) -> None:
    gathered: dict[Tensor, Tensor] = {}
    parts, matrices = [], []
    for block in blocks:
        own = block.weight, block.bias
        for parameter in own:
            if parameter in tensors and parameter not in gathered:
                gathered[parameter] = whole(tensors[parameter])
        shape, weight, bias = block.shape, gathered[own[0]], gathered.get(own[1])
        assert shape is not None
        parts.append((shape, weight, bias))
        matrices.append(shape.read(weight, bias, working_dtype(weight.dtype), symmetric))
    for (shape, weight, bias), result in zip(parts, function(blocks, matrices), strict=True):
        if result is not None:
            shape.write(result, weight, bias)
    for parameter, full in gathered.items():
        if is_sharded(target := tensors[parameter]):
            local(target).copy_(local(split_like(full, target)))
