"""A running mean of the weights, which stands in for the end of a decaying schedule.

The mean is under "average" in a tensor's entry. To evaluate, the two change places.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac.distributed.shards import local
from ekfac.layers.discovery import without_wrappers
from ekfac.linalg.precision import working_dtype
from ekfac.optim.groups import Entry, members, started
from ekfac.optim.saving import new_counter, read_entry
from ekfac.saved import Droppable, anything, read

RECENCY = 8  # a step has the weight 8 / t, so the mean lags by a ninth of the run


def fitted(entry: Entry, tensor: Tensor) -> Entry:
    """The entry with a mean, which starts from the tensor, and follows it to its device."""
    mean = entry["average"] if "average" in entry else tensor.detach().clone()
    return entry | {"average": mean.to(tensor.device, working_dtype(tensor.dtype))}


def to_save(entry: Entry, tensor: Tensor) -> Entry:
    """The same keys in both modes, since a sharded checkpoint loads into a fresh optimiser's."""
    if "step" in entry:
        entry = entry | {"step": new_counter(entry["step"])}
    if "average" not in entry or tensor.dtype == working_dtype(tensor.dtype):
        return entry
    return {"remainder": torch.zeros_like(entry["average"])} | entry


@dataclass
class Averages:
    """Swaps the means with the net's tensors.

    Attributes:
        evaluating: Whether the net holds the means.
        buffers: The entries of the buffers, by name. The parameters' are in the optimiser's state.
    """

    evaluating: bool = False
    buffers: dict[str, Entry] = field(default_factory=dict)

    def statistics(self, net: nn.Module | None) -> list[tuple[Tensor, Entry]]:
        """Each buffer that has a mean, or is to have one, with its entry."""
        return [
            (t, self.buffers.setdefault(name, {})) for name, t in _running_statistics(net).items()
        ]

    @torch.no_grad()
    def swap(self, optimizer: Optimizer, net: nn.Module | None) -> None:
        """Nothing is lost to a model's half precision: what it rounds off a mean is kept aside."""
        for tensor, entry in self._pairs(optimizer, net):
            incoming, remainder = entry["average"], entry.pop("remainder", None)
            outgoing = local(tensor).to(incoming.dtype, copy=True)
            local(tensor).copy_(local(incoming))
            if not self.evaluating and tensor.dtype != incoming.dtype:
                entry["remainder"] = incoming - tensor.to(incoming.dtype)
            elif self.evaluating and remainder is not None:
                outgoing += local(remainder).to(outgoing)
            local(incoming).copy_(outgoing)
        self.evaluating = not self.evaluating

    def _pairs(self, optimizer: Optimizer, net: nn.Module | None) -> Iterator[tuple[Tensor, Entry]]:
        """Each tensor with its entry. A parameter that has never moved needs no mean."""
        pairs = [
            (p, optimizer.state[p])
            for _, p in members(optimizer)
            if started(optimizer.state.get(p))
        ]
        for tensor, entry in pairs + self.statistics(net):
            mean = entry.get("average")
            like = tensor.device, working_dtype(tensor.dtype)
            if mean is not None and mean.shape != tensor.shape:  # its layer was replaced
                entry.clear()
            if not entry or mean is None or (mean.device, mean.dtype) != like:
                entry.update(fitted(entry, tensor))
            yield tensor, entry

    def save(self, net: nn.Module | None) -> dict[str, Any]:
        buffers = {}
        for name, buffer in _running_statistics(net).items():
            entry = to_save(fitted(self.buffers.get(name, {}), buffer), buffer)
            buffers[name] = {key: tensor.clone() for key, tensor in entry.items()}
        return {"evaluating": self.evaluating, "buffers": buffers}

    @classmethod
    def read(cls, saved: Any, net: nn.Module | None) -> "Averages":
        """Undoes `save`, and raises if that does not fit the net."""
        present, buffers = _running_statistics(net, lazy=True), {}
        saved = read(saved, {"evaluating": anything, "buffers": {} if present else Droppable({})})
        for name in present.keys() & saved["buffers"].keys():
            where = f"the state of buffer {name!r}"
            buffers[name] = read_entry(present[name], saved["buffers"][name], ["average"], where)
        return cls(bool(saved["evaluating"]), buffers)


def statistics_tables(net: nn.Module | None) -> list[Any]:
    """Where the running statistics are found, so that a change to them can be seen."""
    return [module._buffers for _, module in _trackers(net)]


def _trackers(net: nn.Module | None) -> list[tuple[str, nn.Module]]:
    modules = () if net is None else net.named_modules()
    return [(path, module) for path, module in modules if vars(module).get("track_running_stats")]


def _running_statistics(net: nn.Module | None, lazy: bool = False) -> dict[str, Tensor]:
    """The buffers that belong with the weights. Masks, caches and counters are left alone."""
    return {
        without_wrappers(name): buffer
        for path, module in _trackers(net)
        for name, buffer in module.named_buffers(path, recurse=False)
        if buffer.is_floating_point() and (lazy or not is_lazy(buffer))
    }
