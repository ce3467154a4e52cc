"""Rewriting tensors that have the shapes of parameters, one block's matrix at a time."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from ekfac.block import Block
from ekfac.distributed import is_sharded, local, split_like, whole
from ekfac.linalg import working_dtype


def rewrite(
    blocks: Iterable[Block],
    tensors: Mapping[Tensor, Tensor],
    function: Callable[[Block, Tensor], Tensor | None],
    symmetric: bool = False,
) -> None:
    """Replaces each block's part of `tensors`, keyed by parameter, by `function` of it.

    Sharded tensors are gathered for one weight at a time. A result of None changes nothing.
    """
    present = (block for block in blocks if block.weight in tensors)
    # Attention packs three blocks into one weight, which is then gathered only once.
    for _, packed in groupby(present, key=lambda block: id(block.weight)):
        rewrite_together(list(packed), tensors, partial(map, function), symmetric)


def rewrite_together(
    blocks: list[Block],
    tensors: Mapping[Tensor, Tensor],
    function: Callable[[list[Block], list[Tensor]], Iterable[Tensor | None]],
    symmetric: bool = False,
) -> None:
    """`rewrite`, for a function that takes all of these blocks at once."""
    gathered: dict[Tensor, Tensor] = {}
    parts, matrices = [], []
    for block in blocks:
        for parameter in (block.weight, block.bias):
            if parameter in tensors and parameter not in gathered:
                gathered[parameter] = whole(tensors[parameter])
        shape, weight, bias = block.shape, gathered[block.weight], gathered.get(block.bias)
        assert shape is not None
        parts.append((shape, weight, bias))
        matrices.append(shape.read(weight, bias, working_dtype(weight.dtype), symmetric))
    for (shape, weight, bias), result in zip(parts, function(blocks, matrices), strict=True):
        if result is not None:
            shape.write(result, weight, bias)
    for parameter, full in gathered.items():
        if is_sharded(target := tensors[parameter]):
            local(target).copy_(local(split_like(full, target)))


def rewrite_to_norm(
    blocks: list[Block],
    gradients: Mapping[Tensor, Tensor],
    solve: Callable[[Block, Tensor], Tensor | None],
    limit: float | None,
) -> None:
    """`rewrite`, with the results clipped to a Fisher norm of `limit`, or if None scaled to 1."""
    # Half precision could overflow before the results are scaled down.
    wide = {
        parameter: gradients[parameter].to(working_dtype(gradients[parameter].dtype))
        for block in blocks
        for parameter in (block.weight, block.bias)
        if parameter in gradients
    }
    products: dict[Block, Tensor] = {}

    def solve_and_measure(block: Block, matrix: Tensor) -> Tensor | None:
        result = solve(block, matrix)
        if result is not None and block.shape is not None:
            products[block] = block.shape.inner(matrix, result)
        return result

    rewrite(blocks, wide, solve_and_measure)
    if not products:
        return
    device = next(iter(products.values())).device
    squared_norm = torch.stack([product.to(device) for product in products.values()]).sum()
    scale = squared_norm.rsqrt() if limit is None else (limit * squared_norm.rsqrt()).clamp(max=1)
    scale = scale.where(squared_norm > 0, 1)
    for parameter in {p for block in products for p in (block.weight, block.bias) if p in wide}:
        result = local(wide[parameter])
        local(gradients[parameter]).copy_(result.mul_(scale.to(result.device)))
