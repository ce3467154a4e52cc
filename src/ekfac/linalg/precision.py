"""The precision that statistics are kept in, and whether numbers fit in it."""

import math
from collections.abc import Iterable
from contextlib import ExitStack

import torch
from torch import Tensor


def full_precision(device: torch.device) -> ExitStack:
    """Turns off autograd and autocast, which the caller may have on."""
    stack = ExitStack()
    stack.enter_context(torch.no_grad())
    for device_type in {"cpu", device.type}:
        if torch.amp.is_autocast_available(device_type):
            stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Statistics are kept in float32 or better, whatever the model's precision."""
    return torch.promote_types(dtype, torch.float32)


def headroom(*kinds: Iterable[Tensor], gain: float = 1) -> bool:
    """Whether squares of products, with one term from each kind of tensor, sum without overflow.

    It is False if anything is not finite. An accelerator is waited for once for each kind.
    """
    bound, limit = gain, math.inf
    for tensors in kinds:
        # The norm of float16 values would overflow long before float32 statistics do.
        wide = [t.float() if t.dtype == torch.float16 else t for t in tensors if t.numel()]
        if wide:
            norm = torch.nn.utils.get_total_norm(wide)
            bound *= float(norm) + 1
            limit = min(limit, torch.finfo(norm.dtype).max ** 0.5)
    return bound < limit
