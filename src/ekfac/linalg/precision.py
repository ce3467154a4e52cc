"""The precision that statistics are computed in, and predicting whether they will overflow."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ekfac._torch import foreach_norm
from ekfac.runtime import ProcessWide

# From torch 2.9 on, each of these has its own float32 precision. Before that there is one setting.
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
    """Returns a context without autograd, autocast or TF32, any of which the caller may have on."""
    stack = exact_matmuls()
    stack.enter_context(torch.no_grad())
    return stack


def exact_matmuls() -> ExitStack:
    """Returns a context without autocast or TF32. Autograd stays as it is."""
    stack = without_autocast()
    stack.enter_context(_TRUE_FLOAT32)
    return stack


def without_autocast() -> ExitStack:
    """Returns a context in which autocast is off on every device."""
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
    """Turns TF32 off. Its ten bits of mantissa would swamp a factor's small eigenvalues."""
    overall, each = "highest", [backend.fp32_precision for backend in _BACKENDS]
    with suppress(RuntimeError):  # The getter raises once the newer settings have been used.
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
    """Returns what each backend has been set to, with "none" if it inherits its precision.

    The getters return the inherited value, and writing that back would end the inheritance.
    """
    with ExitStack() as undo:
        parents: list[Any] = [torch.backends, torch.backends.cudnn] if _BACKENDS else []
        for parent in parents:
            undo.callback(setattr, parent, "fp32_precision", parent.fp32_precision)
            parent.fp32_precision = "none"
        return [backend.fp32_precision for backend in _BACKENDS]


@cache
def working_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype of the statistics for a weight's dtype, which is float32 or wider."""
    return torch.promote_types(dtype, torch.float32)


def norms_of(tensors: Sequence[Tensor], order: float = 2) -> Tensor:
    """Returns each tensor's norm, as a vector on the first one's device. The list is not empty."""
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
    """Returns a scalar that is below 1 if statistics of these tensors cannot overflow.

    A statistic is a sum of squared products, with one factor from each kind of tensor, such as
    inputs and output gradients. So the product of the kinds' total norms bounds its square root.
    With an infinite `order`, the tensors are such sums already.

    The scalar stays on the device. It comes in a list, which is empty if there are no tensors.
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


def is_below_overflow(ratios: Iterable[float]) -> bool:
    """Judges the values that `overflow_ratio` gave. NaN counts as an overflow."""
    return all(ratio < 1 for ratio in ratios)


def read_together(tensors: Sequence[Tensor]) -> list[float]:
    """Returns the elements of some scalars and vectors, at the cost of one host sync."""
    if not tensors:
        return []
    return torch.cat([tensor.reshape(-1).to(tensors[0].device) for tensor in tensors]).tolist()


def min_norm(dtype: torch.dtype) -> float:
    """Returns a floor for a norm, such that dividing by its square does not overflow."""
    return torch.finfo(dtype).tiny ** 0.5
