"""Rewriting tensors that have the shapes of parameters, as lists of the blocks' matrices."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping
from itertools import groupby
from typing import Any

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
        sizes = shape.matrix, shape.input_factor, shape.output_factor
        kind = sizes, weight.device, weight.dtype, key(block)
        room = _STACK_ELEMENTS // math.prod(shape.matrix)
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


def read(blocks: list[Block], tensors: Mapping[Tensor, Tensor]) -> list[Tensor]:
    """The blocks' matrices, which may be views of `tensors`."""
    return _read(_parts(blocks, _gather(blocks, tensors)), symmetric=False)


def _rewrite_list(
    blocks: list[Block], tensors: Mapping[Tensor, Tensor], function: Rewriter, symmetric: bool
) -> None:
    gathered = _gather(blocks, tensors)
    parts = _parts(blocks, gathered)
    results = function(blocks, _read(parts, symmetric))
    for (shape, weight, bias), result in zip(parts, results, strict=True):
        if result is not None:
            shape.write(result, weight, bias)
    for parameter, full in gathered.items():
        if is_sharded(target := tensors[parameter]):
            local(target).copy_(local(split_like(full, target)))


def _gather(blocks: list[Block], tensors: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    parameters = dict.fromkeys(p for block in blocks for p in (block.weight, block.bias))
    return {p: whole(tensors[p]) for p in parameters if p in tensors}


def _parts(blocks: list[Block], tensors: Mapping[Tensor, Tensor]) -> list[Any]:
    return [(block.shape, tensors[block.weight], tensors.get(block.bias)) for block in blocks]


def _read(parts: list[Any], symmetric: bool) -> list[Tensor]:
    return [shape.read(w, bias, working_dtype(w.dtype), symmetric) for shape, w, bias in parts]
