"""Verifying that a build has the same data and the same loss as the index that it continues.

The data is compared by checksums. A loss function cannot be compared directly, so a resumed build
runs a few stored batches again (`Rechecks`). An append has none of the old data, so it runs the
loss on a synthetic batch instead (`probe`).
"""

import math
import os
import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import is_dataclass, replace
from typing import Any, TypedDict

import torch
from torch import Tensor

from ekfac.capture.batch_size import tensors_in
from ekfac.curvature.data.batches import LoaderBatch, is_dense
from ekfac.curvature.index.codes import stable_random
from ekfac.curvature.passes.forward import Forward
from ekfac.curvature.passes.loss_checks import Trial
from ekfac.fingerprint import dense_parts

_MAX_RECHECKS = 16  # At most this many batches are run again, besides the last.
_LABELS = -100, 255  # Integers in this range are taken for classes or masks.
_PROBED_EXAMPLES, _PROBED_ELEMENTS = 64, 2**20
_PERIOD = 8191  # The synthetic numbers repeat with this period.


def digest(item: LoaderBatch, start: int, is_dense_only: bool) -> int:
    """Returns a checksum of all batches up to this one. Format 1 covered dense tensors only."""
    everything = item.args, item.kwargs, item.target
    if not is_dense_only:
        return _digest(everything, start, frozenset()) % 2**31
    for tensor in filter(is_dense, tensors_in(everything)):
        start = checksum(tensor, start)
    return start % 2**31


def _digest(value: Any, total: int, outer: frozenset[int]) -> int:
    """Adds any nested value to a checksum. `outer` has its containers' ids, to stop at cycles."""
    if isinstance(value, Tensor):
        for part in dense_parts(value):
            total = checksum(part, zlib.crc32(str(list(part.shape)).encode(), total))
        return total
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str | bytes | int | float | os.PathLike):
        return zlib.crc32(ascii(value).encode(), total)
    if id(value) in outer or callable(value):
        return total
    # An object, such as a graph, is known by its attributes.
    named = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
    parts = value if isinstance(value, tuple | list) else [named[k] for k in sorted(named, key=str)]
    for part in parts:
        total = _digest(part, total, outer | {id(value)})
    return total


class Rechecks:
    """Chooses the stored batches to run again: the first, and those that bring a new label.

    Two losses may differ on one class alone, as with class weights.
    """

    def __init__(self) -> None:
        self._labels, self._count = set[int](), 0

    def wants(self, item: LoaderBatch) -> bool:
        if self._count >= _MAX_RECHECKS:
            return False
        labels = {label for tensor in tensors_in(item.labels) for label in _labels_in(tensor)}
        is_wanted = not self._count or not labels <= self._labels
        self._labels |= labels
        self._count += is_wanted
        return is_wanted


def _labels_in(tensor: Tensor) -> list[int]:
    if tensor.is_floating_point() or tensor.is_complex() or not is_dense(tensor):
        return []
    return tensor.long().unique().tolist()


class Probe(TypedDict):
    """The gradients of a loss on a synthetic batch, which identify it without any real data.

    Attributes:
        tensors: The shape and the labels of each tensor, by its path in the output or the target.
        slopes: A random projection of each example's gradient.
    """

    tensors: dict[str, tuple[list[int], list[int]]]
    slopes: list[float]


def probe(whole: Forward, trial: Trial, like: Probe | None) -> Probe | None:
    """Runs the loss on a batch with the structure of `whole`, and the shapes of any earlier probe.

    Returns None for a loss that is random, or that needs more than tensors of the right shape.
    """
    size = sum(tensor.numel() for tensor, _ in whole.ends()) // whole.examples
    count = min(whole.examples, _PROBED_EXAMPLES, max(_PROBED_ELEMENTS // max(size, 1), 1))
    part = trial.on_outputs([0] * len(like["slopes"]) if like else range(count))
    tensors = dict(like["tensors"]) if like else {}

    def slopes(part: Forward) -> list[float]:
        item = replace(part.item, target=_synthetic(part.item.target, "target", tensors))
        with torch.enable_grad():
            synthetic = part.with_output(
                item, _synthetic(part.output, "output", tensors), part.examples
            )
        rows = torch.cat(synthetic.output_gradients(), 1).cpu().double()
        as_sum = rows @ (_uniform(rows.shape[1:], "projection").double() - 0.5)
        kinds = {"sum": as_sum.tolist(), "mean": (as_sum * float(synthetic.divisor)).tolist()}
        kind = "sum" if synthetic.has_each_loss else whole.meaning.reduction
        # A batch of one example does not show the reduction, so either may be the right one.
        return (
            kinds[kind]
            if kind
            else min(kinds.values(), key=lambda k: math.dist(k, like["slopes"] if like else k))
        )

    with suppress(Exception):  # The loss is the user's, and was not written for made-up data.
        if part is not None and (found := slopes(part)) == slopes(part):
            return Probe(tensors=tensors, slopes=found) if math.isfinite(sum(found)) else None
    return None


def are_alike(first: Probe, second: Probe, tolerance: float) -> bool:
    """Returns whether two probes come from the same loss."""
    return math.dist(first["slopes"], second["slopes"]) <= tolerance * math.hypot(*first["slopes"])


def _synthetic(value: Any, place: str, tensors: dict[str, tuple[list[int], list[int]]]) -> Any:
    """Returns the same structure with fixed numbers, and notes each new tensor in `tensors`."""
    if isinstance(value, Tensor):
        # Larger integers may be tokens or identifiers, which must not end up in the header.
        labels = [label for label in _labels_in(value) if _LABELS[0] <= label <= _LABELS[1]]
        shape, labels = tensors.setdefault(place, (list(value.shape), labels or [0]))
        if not value.is_floating_point():
            choices = torch.tensor(labels, device="cpu")
            return (
                choices[torch.arange(math.prod(shape), device="cpu") % len(labels)]
                .view(shape)
                .to(value)
            )
        return _uniform(shape, place).to(value).requires_grad_(value.requires_grad)
    if is_dataclass(value) and not isinstance(value, type):
        return replace(value, **_synthetic(vars(value), place, tensors))
    if isinstance(value, Mapping):
        return {key: _synthetic(each, f"{place}/{key}", tensors) for key, each in value.items()}
    if isinstance(value, tuple | list):
        parts = [_synthetic(each, f"{place}/{n}", tensors) for n, each in enumerate(value)]
        return getattr(type(value), "_make", type(value))(parts)
    return None


def _uniform(shape: Any, label: str) -> Tensor:
    """Returns numbers between 0 and 1, which no release of torch can change."""
    count, period = math.prod(shape), (stable_random(label, _PERIOD) % 255 + 1).float() / 256
    return period.repeat(count // _PERIOD + 1)[:count].view(tuple(shape))


def checksum(tensor: Tensor, start: int = 0) -> int:
    """Returns the CRC-32 of a tensor's values."""
    return zlib.crc32(as_bytes(tensor), start)


def as_bytes(tensor: Tensor) -> bytearray:
    """Returns a copy of a tensor's values as bytes, without needing NumPy."""
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return data
