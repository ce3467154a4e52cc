"""Running several small batches as one, since a small net's pass costs more than its arithmetic."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ekfac.capture.preserving import restoring
from ekfac.curvature.forward import Forward
from ekfac.curvature.items import Item, is_dense
from ekfac.curvature.sweep import Sweep

_MOST_ELEMENTS = 2**19  # in the layers' inputs and outputs, of a pass that was joined
_MOST_GAP = 1e-4  # as a share of each output's largest value


class Joining:
    """It stops for good once the net gives joined batches other outputs than it gives each."""

    def __init__(self, sweep: Sweep, by_example: bool) -> None:
        self._sweep, self._by_example = sweep, by_example
        has_name = sweep.objective.uses_named_likelihood
        self._is_on = has_name and sweep.watch.settings.examples is None
        self._is_on &= not sweep.watch.lockstep.is_needed
        self._room = 0  # in inputs' elements

    def forwards(self, items: Iterable[Item]) -> Iterator[Forward]:
        waiting = list[Item]()
        for item in items:
            size = item.args[0].numel() if _is_pair(item) else self._room + 1
            is_full = size + sum(other.args[0].numel() for other in waiting) > self._room
            if waiting and (is_full or _layout(item) != _layout(waiting[0])):
                yield from self._flush(waiting)
            if self._is_on and 2 * size <= self._room:
                waiting.append(item.map(Tensor.clone))  # a loader may fill its tensors again
            else:
                yield self._alone(item)
        yield from self._flush(waiting)

    def _alone(self, item: Item) -> Forward:
        forward = self._sweep.forward(item, self._by_example)
        if self._is_on and _is_pair(item) and isinstance(forward.output, Tensor):
            held = sum(
                p.sizes.numel() + p.call.x.numel()
                for p in forward.destinations
                if p.call.x is not None
            )
            fits = self._sweep.is_plain and not forward.is_sideways and forward.calls
            self._room = _MOST_ELEMENTS * item.args[0].numel() // max(held, 1) if fits else 0
        return forward

    def _flush(self, waiting: list[Item]) -> Iterator[Forward]:
        items, waiting[:] = list(waiting), []
        if len(items) > 1 and self._is_on:
            if (forward := self._together(items)) is not None:
                yield forward
                return
            self._is_on = False
        yield from map(self._alone, items)

    def _together(self, items: list[Item]) -> Forward | None:
        watch = self._sweep.watch
        # Whatever fails is run again batch by batch, and raises there if it is the data's fault.
        with restoring(watch.net, watch.index.device), suppress(Exception):
            with torch.no_grad():
                apart = torch.cat([watch.net(item.args[0].clone()) for item in items])
            x, y = torch.cat([i.args[0] for i in items]), torch.cat([i.target for i in items])
            forward = self._sweep.forward(replace(items[0], args=(x,), target=y), self._by_example)
            together, apart = (t.nan_to_num(0, 0, 0) for t in (forward.output.detach(), apart))
            is_same = (together - apart).abs().amax(0) <= _MOST_GAP * apart.abs().amax(0)
            if forward.examples == len(x) and is_same.all():
                return forward
        return None


def _is_pair(item: Item) -> bool:
    tensors = *item.args, item.target
    is_plain = all(type(t) is Tensor and is_dense(t) and t.ndim for t in tensors)
    return len(tensors) == 2 and not item.kwargs and is_plain


def _layout(item: Item) -> list[object]:
    return [(t.shape[1:], t.dtype) for t in (*item.args, item.target)]
