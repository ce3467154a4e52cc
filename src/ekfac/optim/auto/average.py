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

from ekfac.distributed import local
from ekfac.engine.saved import require
from ekfac.layers.discovery import without_wrappers
from ekfac.linalg.precision import widened, working_dtype
from ekfac.optim.groups import members, started
from ekfac.optim.saving import new_counter, read_entry

Entry = dict[str, Any]  # tensors, and a parameter's count of steps

_RECENCY = 8  # a step has the weight 8 / t, so the mean lags by a ninth of the run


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
    """Moves the means along, and swaps them with the net's tensors.

    Attributes:
        evaluating: Whether the net holds the means.
        buffers: The entries of the buffers, by name. The parameters' are in the optimiser's state.
    """

    evaluating: bool = False
    buffers: dict[str, Entry] = field(default_factory=dict)

    def follow(self, optimizer: Optimizer, net: nn.Module, step: int) -> None:
        pairs = list(self._pairs(optimizer, net))
        means = [local(entry["average"]) for _, entry in pairs]
        torch._foreach_lerp_(means, widened([local(t) for t, _ in pairs]), min(1, _RECENCY / step))

    @torch.no_grad()
    def swap(self, optimizer: Optimizer, net: nn.Module) -> None:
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

    def _pairs(self, optimizer: Optimizer, net: nn.Module) -> Iterator[tuple[Tensor, Entry]]:
        """Each tensor with its entry. A parameter that has never moved needs no mean."""
        pairs = [
            (p, optimizer.state[p])
            for _, p in members(optimizer)
            if started(optimizer.state.get(p))
        ]
        pairs += [
            (t, self.buffers.setdefault(name, {})) for name, t in _running_statistics(net).items()
        ]
        for tensor, entry in pairs:
            mean = entry.get("average")
            like = tensor.device, working_dtype(tensor.dtype)
            if mean is not None and mean.shape != tensor.shape:  # its layer was replaced
                entry.clear()
            if not entry or mean is None or (mean.device, mean.dtype) != like:
                entry.update(fitted(entry, tensor))
            yield tensor, entry

    def save(self, net: nn.Module) -> dict[str, Any]:
        buffers = {}
        for name, buffer in _running_statistics(net).items():
            entry = to_save(fitted(self.buffers.get(name, {}), buffer), buffer)
            buffers[name] = {key: tensor.clone() for key, tensor in entry.items()}
        return {"evaluating": self.evaluating, "buffers": buffers}

    @classmethod
    def read(cls, saved: Any, net: nn.Module) -> "Averages":
        """Undoes `save`, and raises if that does not fit the net."""
        present, buffers = _running_statistics(net, lazy=True), {}
        saved = saved if present else {"buffers": {}, **saved}  # full checkpoints drop empty dicts
        require(saved, ("evaluating", "buffers"), "the state")
        require(saved["buffers"], (), "the state's buffers")
        for name in present.keys() & saved["buffers"].keys():
            where = f"the state of buffer {name!r}"
            require(saved["buffers"][name], ("average",), where)
            buffers[name] = read_entry(present[name], saved["buffers"][name], where)
        return cls(bool(saved["evaluating"]), buffers)


def _running_statistics(net: nn.Module, lazy: bool = False) -> dict[str, Tensor]:
    """The buffers that belong with the weights. Masks, caches and counters are left alone."""
    return {
        without_wrappers(name): buffer
        for path, module in net.named_modules()
        if vars(module).get("track_running_stats")
        for name, buffer in module.named_buffers(path, recurse=False)
        if buffer.is_floating_point() and (lazy or not is_lazy(buffer))
    }
