"""The weight average, which stands in for the end of a decaying schedule.

A tensor's average is under "average" in its entry. `eval()` swaps the two, and `train()` swaps them
back. The running statistics of norm layers are averaged and swapped with the weights.

What the user writes into the net is never undone. One mechanism gives that: the average remembers
checksums of the net as the optimiser left it, and starts again when one has changed. A step checks
the weights that it moves, on the device. Everything else is checked before a swap.
"""

import json
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import is_sharded, local
from ekfac.fingerprint import column_sums, fingerprints
from ekfac.linalg.batching import bins, joined
from ekfac.linalg.precision import working_dtype
from ekfac.optim.autokfac.buckets import Plan, load_of, pack, unpack
from ekfac.optim.autokfac.model import NetTensors
from ekfac.optim.autokfac.sharding import all_reduced
from ekfac.optim.common import Entry, master_weights

_RECENCY = 8  # Step t has a weight of 8 / t, so the average lags by a ninth of the run.
# A step after `eval()` has its gradient at the averaged weights. That does no harm if it is rarer
# than one step in this many.
_MIN_STRAY_GAP = 20
_SMALLER_ON_A_CPU = 64  # On a CPU, a chunk is this many times smaller than a stack.
_EDITED = -1  # No fingerprint has this value.

# Checksums by name. None stands for a tensor that may have any values.
Checksums = dict[str, int | None]


def with_average(entry: Entry, tensor: Tensor) -> Entry:
    """Returns the entry with an average, and in half precision a master copy, if it lacks them.

    A master copy is ignored wherever it does not round to the tensor's value, so it can start as
    zeros.
    """
    dtype = working_dtype(tensor.dtype)
    keys = ["average"] if dtype == tensor.dtype else ["average", "master"]
    missing = (key for key in keys if key not in entry or entry[key].shape != tensor.shape)
    return entry | {key: tensor.detach().to(dtype) * (key == "average") for key in missing}


def _has_average(entry: Entry, tensor: Tensor) -> bool:
    return "average" in entry and entry["average"].shape == tensor.shape


class _Chunk:
    """Tensors of one dtype and device, whose averages lie side by side.

    Attributes:
        sums: The `column_sums` of the tensors, as the optimiser left them.
    """

    def __init__(self, named: list[tuple[str, Tensor, Entry]], is_statistics: bool) -> None:
        self.names, self.tensors, self.entries = map(list, zip(*named, strict=True))
        first, self.is_statistics = self.tensors[0], is_statistics
        for _, tensor, entry in named:
            entry.update(with_average(entry, tensor))
        pack(self.entries, "average", first)
        self.size = sum(local(tensor).numel() for tensor in self.tensors)
        self._is_sharded, self._like = is_sharded(first), local(first).new_empty(())
        self.sums = column_sums(self.values())

    def values(self) -> Tensor:
        """Returns the tensors as one vector of real numbers."""
        parts = map(local, self.tensors) if self._is_sharded else self.tensors
        flat = joined(list(map(torch.ravel, parts))).detach().to(self._like)
        return torch.view_as_real(flat).flatten() if flat.is_complex() else flat

    def is_edited(self) -> bool:
        """Returns whether the tensors differ from their checksum. It makes a host sync."""
        return not (self.sums.is_meta or column_sums(self.values()).equal(self.sums))


class WeightAverage:
    """The state of the weight average, apart from the parameters' own averages.

    Attributes:
        evaluating: Whether `eval()` was called last.
        age: The number of steps in the average. At 0 there is none, and no mode swaps anything.
        buffers: The entries of the running statistics, by name.
    """

    def __init__(self, saved: Mapping[str, Any] | None = None) -> None:
        saved = saved or {}
        self.evaluating: bool = saved.get("evaluating", False)
        self.age = torch.tensor(saved.get("age", 0), device="cpu")
        self.buffers: dict[str, Entry] = saved.get("buffers", {})
        self._last_stray: int | None = saved.get("last_stray")
        self._seen: Checksums = saved.get("seen", {})
        self._chunks: list[_Chunk] = []
        self._frozen, self._counters, self._ranks = set[str](), list[Tensor](), RankGroup()
        self._batches = torch.zeros_like(self.age)

    def bind(self, entries: Mapping[Tensor, Entry], net: NetTensors, plan: Plan) -> None:
        """Lays out the averages for the steps to come, after the net or the state has changed."""
        # The passes of this step have moved the statistics that are not frozen.
        moving = {name for name in net.statistics.keys() - net.frozen if self.buffers.get(name)}
        age = 0 if self._age() and self._edited(net) - moving else self._age()
        self.buffers = {name: self.buffers.get(name, {}) for name in net.statistics}
        weights = [
            (n, p, entries[p]) for n, p in net.watched.items() if p is not None and p in entries
        ]
        statistics = [(name, t, self.buffers[name]) for name, t in net.statistics.items()]
        self._chunks = [
            _Chunk(alike, is_statistics=named is statistics)
            for named in (weights, statistics)
            for alike in bins(named, lambda each: _kind(each[1]), lambda each: _load(each[1]))
        ]
        self._frozen, self._counters = set(net.frozen), list(net.counters)
        self._ranks = plan.sharding.ranks if any(map(is_sharded, entries)) else RankGroup()
        self.age = torch.tensor(age, device=plan.options.device)
        self._batches = self._count_batches()
        self._remember(net)

    def packed(self) -> list[Tensor]:
        """Returns each chunk's averages as one vector."""
        return [unpack(chunk.entries[0]["average"], 1, chunk.size)[0] for chunk in self._chunks]

    def before_step(self) -> None:
        """Restarts the average if a weight is not as the last step left it."""
        checked = [chunk for chunk in self._chunks if not chunk.is_statistics]
        flags = [(column_sums(c.values()) != c.sums).any().to(self.age.device) for c in checked]
        edits = torch.stack(flags).sum()
        edits = edits if self._ranks.size == 1 else all_reduced(self._ranks, edits)
        self.age.masked_fill_(edits > 0, 0)

    def after_step(self, averages: list[Tensor], taken: Tensor) -> None:
        """Adds the new weights to `averages`, the result of `packed`, if the step was `taken`."""
        self.age.add_(taken > 0)
        weight = taken / (self.age.to(taken) / _RECENCY).clamp_(min=1)
        for chunk, average in zip(self._chunks, averages, strict=True):
            values = chunk.values()
            chunk.sums.copy_(column_sums(values))
            if chunk.is_statistics:  # After a bad batch, batch norm's statistics stay NaN.
                average.addcmul_((values - average).nan_to_num_(0, 0, 0), weight.to(average))
            else:
                average.lerp_(values.to(average.dtype), weight.to(average))
        if self._counters:
            self._batches.copy_(self._count_batches())

    def _count_batches(self) -> Tensor:
        counts = [counter.to(self.age.device) for counter in self._counters]
        return torch.stack(counts).sum() if counts else torch.zeros_like(self.age)

    def switch(self, entries: Mapping[Tensor, Entry], net: NetTensors, evaluating: bool) -> None:
        """Swaps the weights with their averages, unless that would undo an edit."""
        if self._age():
            edited = self._edited(net)
            weights = edited - net.statistics.keys()
            if evaluating:
                stays = bool(edited)
            else:
                # `net.eval()` may have merged an adapter into a frozen weight, and `net.train()`
                # will subtract it again. So the adapter must keep its values until then. An edit of
                # only the statistics never blocks the swap, since DDP overwrites those anyway.
                is_own = any(net.watched.get(name) in entries for name in weights)
                stays = is_own or (bool(weights) and not net.is_training)
            if not stays:
                self._swap(entries, net.statistics, edited)
            if stays or weights:
                self.age.zero_()
            self._remember(net)
        self.evaluating = evaluating

    def _swap(
        self, entries: Mapping[Tensor, Entry], statistics: Mapping[str, Tensor], edited: set[str]
    ) -> None:
        """Swaps each weight and statistic with its average, except the `edited` statistics."""
        for parameter, entry in entries.items():
            if _has_average(entry, parameter):
                _swap(parameter, entry)
        for name, buffer in statistics.items():
            if not _has_average(entry := self.buffers.get(name, {}), buffer):
                continue
            if name in edited:  # The average goes on from what was written.
                entry["average"].copy_(buffer)
            else:
                buffer.copy_(torch.where(buffer.isfinite(), buffer, entry["average"].to(buffer)))
                _swap(buffer, entry)
            # In train(), the master copy of a buffer is unused.
            if self.evaluating and "master" in entry:
                entry["master"].zero_()
        # Autocast has cached casts of the weights from before the swap.
        torch.clear_autocast_cache()

    def note_stray_step(self, steps: int) -> None:
        """Notes a step whose gradient was taken at the average, and restarts if that is frequent.

        Otherwise a script that never calls `train()` would always learn from lagging weights.
        """
        if self._last_stray is not None and steps - self._last_stray < _MIN_STRAY_GAP:
            self.age.zero_()
        self._last_stray = steps

    def _age(self) -> int:
        return 0 if self.age.is_meta else int(self.age)

    def _remember(self, net: NetTensors) -> None:
        """Records checksums of the net as it is now, to detect later edits."""
        self._seen = _checksums({**net.watched, **net.statistics})
        for chunk in self._chunks:
            sums = column_sums(chunk.values())
            chunk.sums = chunk.sums.copy_(sums) if sums.shape == chunk.sums.shape else sums
        self._batches.copy_(self._count_batches())

    def _expected(self) -> Checksums:
        """Returns the checksums that the net would have if nobody had written into it."""
        if self.evaluating or not self._chunks:
            return self._seen
        had_passes = not self.age.is_meta and bool(self._count_batches() > self._batches)
        flags = [c.is_edited() and not (c.is_statistics and had_passes) for c in self._chunks]
        expected = dict(self._seen)
        for chunk, is_edited in zip(self._chunks, self._ranks.sum_numbers(flags), strict=True):
            named = zip(chunk.names, chunk.tensors, strict=True)
            moving = {name: tensor for name, tensor in named if name not in self._frozen}
            expected |= dict.fromkeys(moving, _EDITED) if is_edited else _checksums(moving)
        return expected

    def _edited(self, net: NetTensors) -> set[str]:
        """Returns the names of the tensors that were added, removed or written to."""
        unknown = {name for name in net.statistics if not self.buffers.get(name)}
        if not (then := self._expected()):  # Format 2 has no checksums, so its average is trusted.
            return unknown
        now = _checksums({**net.watched, **net.statistics})
        known = (name for name in then.keys() & now.keys() if None not in (then[name], now[name]))
        unknown |= then.keys() ^ now.keys() if net.is_whole else set()
        return unknown | {name for name in known if then[name] != now[name]}

    def release(self) -> None:
        """Drops all references to the net's tensors, and keeps their checksums."""
        self._seen, self._chunks, self._counters = self._expected(), [], []

    def saved(self) -> dict[str, Any]:
        """Returns plain data for the constructor.

        The checksums are one JSON string and not a dict, because a distributed checkpoint restores
        only the keys that a fresh optimiser already has.
        """
        return {
            "evaluating": self.evaluating,
            "age": (age := self._age()),
            "last_stray": self._last_stray,
            "seen": json.dumps(self._expected() if age else {}, sort_keys=True),
            "buffers": self.buffers,
        }


def _kind(tensor: Tensor) -> Hashable:
    return is_sharded(tensor), tensor.dtype, tensor.device


def _load(tensor: Tensor) -> float:
    """Returns the fraction of a chunk that a tensor takes.

    On a CPU, copying a large tensor into a chunk costs more than the calls that it saves.
    """
    return load_of(tensor) * (_SMALLER_ON_A_CPU if tensor.is_cpu else 1)


def _checksums(tensors: Mapping[str, Tensor | None]) -> Checksums:
    # Integers, such as counters, are not averaged and may change at any step.
    present = ((name, tensor) for name, tensor in tensors.items() if tensor is not None)
    watched = {name: t for name, t in present if t.is_floating_point() or t.is_complex()}
    return dict.fromkeys(tensors) | fingerprints(watched)


def _swap(tensor: Tensor, entry: Entry) -> None:
    """Swaps a tensor with its average. In half precision, the master copy keeps both exact."""
    stored, average = local(tensor), local(entry["average"])
    master = local(entry["master"]).to(stored.device) if "master" in entry else None
    outgoing = master_weights(stored, master).clone()
    stored.copy_(average)
    if master is not None:
        local(entry["master"]).copy_(average)
    average.copy_(outgoing)
