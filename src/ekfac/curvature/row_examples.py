"""Finding the example that each of a layer's rows belongs to, however the net has folded them.

If each example's gradient is scaled by a power of two at the net's output, a row's gradient is
scaled by its example's, in any precision. A row that several examples share is not just scaled.
"""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ekfac.capture.side_pass import Seed
from ekfac.layers.block import Block
from ekfac.linalg.precision import read_together, working_dtype
from ekfac.statistics.calls import Call
from ekfac.statistics.rows import examples_first

_BASE, _BASE_IN_FLOAT16 = 32, 8  # how many powers of two one backward pass tells apart
# An accelerator does not always add in the same order. In half precision that flips roundings, and
# each flip causes more in the layers before it: several percent in all, under flash attention.
# A net in float32 may still run its attention in half precision, which leaves about one percent.
_MOST_ERROR, _MOST_ERROR_IN_HALF = 0.04, 0.25
# The first and last examples' scales differ by at least 2 to this power, so weak mixing shows too.
_LEAST_SPAN = 4

# A tensor that the loss is of, a gradient for it, and the example of each of its entries.
Start = tuple[Tensor, Tensor, Tensor]


def find(
    calls: Sequence[Call],
    starts: Sequence[Start],
    examples: int,
    differentiate: Callable[[Sequence[Seed]], object],
) -> set[Block]:
    """Sets `row_examples` where a call's first axis is not simply the examples.

    Returns the blocks with rows that belong to no single example.
    """
    narrow = any(call.x is not None and call.x.dtype == torch.float16 for call in calls)
    base, spacing = _BASE_IN_FLOAT16 if narrow else _BASE, math.ceil(_LEAST_SPAN / (examples - 1))
    differentiate([(tensor, slope) for tensor, slope, _ in starts])
    is_half = any(call.sampled is not None and call.sampled.itemsize == 2 for call in calls)
    most_error = _MOST_ERROR_IN_HALF if is_half else _MOST_ERROR
    plain = {call: _rows(call) for call in calls}
    found = {call: rows.new_zeros(len(rows), dtype=torch.long) for call, rows in plain.items()}
    faults = {call: rows.new_zeros((), dtype=torch.bool) for call, rows in plain.items()}
    sizes = {call: _sizes(call, rows) for call, rows in plain.items()}
    for place in (base**digit for digit in range(math.ceil(math.log(examples, base) - 1e-9))):
        powers = [(t, g, whose // place % base * spacing) for t, g, whose in starts]
        differentiate([(t, g * 2.0 ** power.to(g)) for t, g, power in powers])
        for call, before in plain.items():
            after, size = _rows(call), sizes[call]
            digits = ((after.abs().amax(1) / size).log2() / spacing).round().where(size > 0, 0)
            unscaled = after / 2 ** (spacing * digits[:, None])
            error = (unscaled - before).abs().amax(1).where(size > 0, 0)
            # Rounding can leave a row whose terms cancel with nothing but noise.
            allowed = most_error * size + size.max() * torch.finfo(size.dtype).eps * 16
            faults[call] |= (error > allowed).any() | (digits < 0).any() | (digits >= base).any()
            found[call] += place * digits.nan_to_num(0, 0, 0).clamp(0, base - 1).long()
    questions = []
    for call, rows in plain.items():
        in_order = torch.arange(len(rows), device=rows.device) * examples // len(rows)
        is_traced = sizes[call] > 0
        moved = ((found[call] != in_order) & is_traced).any()
        found[call] = found[call].where(is_traced, in_order.where(rows.any(1) & ~moved, -1))
        questions += [faults[call] | (found[call] >= examples).any(), moved]
    answers, shared = iter(read_together(questions)), set[Block]()
    for call in plain:
        is_shared, is_moved = next(answers), next(answers)
        if is_shared:
            shared.add(call.block)
        elif is_moved or call.length != examples:
            call.row_examples = found[call]
    return shared


def give_to_one(calls: Sequence[Call]) -> None:
    """For a batch of one example."""
    for call in calls:
        assert call.x is not None
        if call.length > 1:
            layer = call.layer.description
            rows = call.x.numel() // (1 if layer.one_hot else call.x.shape[-1])
            rows = rows if layer.on_last_axis else call.length
            call.row_examples = torch.zeros(rows, dtype=torch.long, device=call.x.device)


def _sizes(call: Call, rows: Tensor) -> Tensor:
    """It is 0 for rows that cannot be traced, since they are not finite or close to underflow."""
    assert call.sampled is not None
    dtype, sizes = call.sampled.dtype, rows.abs().amax(1)
    floor = torch.finfo(dtype).tiny ** (1 if dtype == torch.float16 else 0.5)
    return sizes.where((sizes > floor) & sizes.isfinite(), 0)


def _rows(call: Call) -> Tensor:
    """The gradient, with a row for each of the parts that `Call.row_examples` tells apart."""
    assert call.sampled is not None
    gradient = examples_first(call, call.sampled).to(working_dtype(call.sampled.dtype))
    if call.layer.description.on_last_axis:
        return gradient.reshape(-1, gradient.shape[-1])
    return gradient.reshape(len(gradient), -1)
