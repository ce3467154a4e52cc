"""The precision that statistics are kept in, and whether numbers fit in it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import foreach_norm
from ekfac.runtime import ProcessWide

# Where torch 2.9 and later keep the precision of float32 products. Older ones have one setting.
_BACKENDS: list[Any] = [
    backend
    for backend in (
        torch.backends.cuda.matmul,
        getattr(torch.backends.mkldnn, "matmul", None),
        getattr(torch.backends.mkldnn, "conv", None),
    )
    if hasattr(torch.backends, "fp32_precision")
]


def full_precision() -> ExitStack:
    """Turns off autograd, autocast and TF32, which the caller may have on."""
    stack = true_products()
    stack.enter_context(torch.no_grad())
    return stack


def true_products() -> ExitStack:
    """Turns off autocast and TF32 alone."""
    stack = without_autocast()
    stack.enter_context(_TRUE_FLOAT32)
    return stack


def without_autocast() -> ExitStack:
    stack = ExitStack()
    for device_type in filter(torch.is_autocast_enabled, _device_types()):
        stack.enter_context(torch.autocast(device_type, enabled=False))
    return stack


@cache
def _device_types() -> list[str]:
    accelerator = torch.accelerator.current_accelerator()
    found = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return list(filter(torch.amp.is_autocast_available, found))


@contextmanager
def _true_float32() -> Iterator[None]:
    """TF32 keeps ten bits, which would swamp a factor's small eigenvalues."""
    overall, each = "highest", [backend.fp32_precision for backend in _BACKENDS]
    with suppress(RuntimeError):  # torch will not say once the newer settings were used
        overall = torch.get_float32_matmul_precision()
    if overall == "highest" and set(each) <= {"none", "ieee"}:
        yield
        return
    each = _own_precisions()
    if overall != "highest":
        torch.set_float32_matmul_precision("highest")
    for backend in _BACKENDS:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        if overall != "highest":
            torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(_BACKENDS, each, strict=True):
            backend.fp32_precision = precision


_TRUE_FLOAT32 = ProcessWide(_true_float32)


def _own_precisions() -> list[str]:
    """A backend that has none shows its parent's. Writing that back would make it its own."""
    with ExitStack() as undo:
        parents: list[Any] = [torch.backends, torch.backends.cudnn] if _BACKENDS else []
        for parent in parents:
            undo.callback(setattr, parent, "fp32_precision", parent.fp32_precision)
            parent.fp32_precision = "none"
        return [backend.fp32_precision for backend in _BACKENDS]


@cache
def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Statistics are kept in float32 or better, whatever the model's precision."""
    return torch.promote_types(dtype, torch.float32)


def norms_of(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Each tensor's norm, as a vector on the first one's device. There must be one or more."""
    found: dict[int, Tensor] = {}
    # This runs at every step, and `bins` would make several Python calls for each tensor.
    kinds = [(tensor.device, tensor.dtype) for tensor in tensors]
    for kind in dict.fromkeys(kinds):
        indices = [index for index, other in enumerate(kinds) if other == kind]
        alike = [tensors[index] for index in indices]
        # The norm of float16 values would overflow long before float32 statistics do.
        wide = torch.float32 if alike[0].dtype == torch.float16 else None
        norms = foreach_norm(alike, order, dtype=wide)
        if alike[0].device != tensors[0].device:
            norms = torch.stack(norms).to(tensors[0].device).unbind()
        found.update(zip(indices, norms, strict=True))
    return torch.stack([found[index] for index in range(len(tensors))])


def overflow_ratio(*kinds: Iterable[Tensor], order: float = 2) -> list[Tensor]:
    """One number, or none for no tensors. It is below 1 if there is room to compute with them.

    That is, if squares of products, with one term from each kind of tensor, sum without
    overflow. With an infinite `order` the tensors are such sums already.
    """
    lists = ([tensor for tensor in kind if 0 not in tensor.shape] for kind in kinds)
    totals = [norms_of(tensors, order).norm(order) + 1 for tensors in lists if tensors]
    if not totals:
        return []
    largest = min(torch.finfo(total.dtype).max for total in totals)
    ratio = totals[0] / (largest**0.5 if order == 2 else largest)
    for total in totals[1:]:
        ratio = ratio * total.to(ratio.device)
    return [ratio]


def has_room(ratios: Iterable[float]) -> bool:
    """Judges what `overflow_ratio` gave, once it has been read. NaN has no room."""
    return all(ratio < 1 for ratio in ratios)


def read_together(tensors: Sequence[Tensor]) -> list[float]:
    """The elements of some scalars and vectors, for one wait on the device."""
    if not tensors:
        return []
    return torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors]).tolist()
