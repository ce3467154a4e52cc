"""A running mean of the weights, which stands in for the end of a decaying schedule.

The mean is under "average" in a tensor's entry. To evaluate, the two change places. A tensor in
half precision has its exact values under "master".
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed.shards import local
from ekfac.linalg.precision import working_dtype
from ekfac.optim.autokfac.edits import Seen, Sight
from ekfac.optim.autokfac.running_statistics import Statistic
from ekfac.optim.groups import Entry, exact
from ekfac.optim.saving import new_counter, read_entry
from ekfac.options import integer
from ekfac.saved import Droppable, count, flag, optional, read

RECENCY = 8  # a step has the weight 8 / t, so the mean lags by a ninth of the run
# The age that an edit leaves. A step that finds the edit itself ends at 0, and so does the next
# step from here, so the run does not depend on who finds it.
VOID = -1


def has_shape_of(entry: Entry, tensor: Tensor) -> bool:
    """False for the entry of a tensor that has been resized."""
    return bool(entry.get("average", tensor).shape == tensor.shape)


def fitted(entry: Entry, tensor: Tensor) -> Entry:
    """The entry with a mean and any master. They start from the tensor, and follow it."""
    dtype = working_dtype(tensor.dtype)
    return {key: item for key, item in entry.items() if key != "master"} | {
        key: entry.get(key, tensor.detach()).to(tensor.device, dtype, copy=key not in entry)
        for key in (("average",) if tensor.dtype == dtype else ("average", "master"))
    }


def to_save(entry: Entry) -> Entry:
    return entry | {"step": new_counter(entry["step"])} if "step" in entry else entry


def swap(tensor: Tensor, entry: Entry, is_statistic: bool = False) -> None:
    entry.update(fitted(entry, tensor))
    stored, mean = local(tensor), local(entry["average"])
    master = local(entry["master"]) if "master" in entry else None
    outgoing = exact(stored, master).clone()
    if is_statistic:  # which one bad batch spoils for good
        outgoing = torch.where(outgoing.isfinite(), outgoing, mean)
    stored.copy_(mean)
    if master is not None:
        master.copy_(mean)
    mean.copy_(outgoing)


@dataclass
class Averages:
    """What goes with the means.

    Attributes:
        evaluating: Whether `eval()` was the last to be called.
        buffers: The entries of the buffers, by name. The parameters' are in the optimiser's state.
        age: The steps in the mean, while there is no plan to count them. With none the mean is
            void, and the net stays as it is in either mode.
        last_stray: The last step whose gradient was taken at the mean.
    """

    evaluating: bool = False
    buffers: dict[str, Entry] = field(default_factory=dict)
    age: int = 0
    seen: Seen = field(default_factory=Seen)
    last_stray: int | None = None

    def entries(self, statistics: Mapping[str, Statistic]) -> list[tuple[Tensor, Entry]]:
        """Each buffer with its entry. Those of any others go."""
        self.buffers = {name: self.buffers.get(name, {}) for name in statistics}
        return [(each.values, self.buffers[name]) for name, each in statistics.items()]

    def edited(self, sight: Sight, after_a_pass: bool) -> set[str]:
        """The tensors that the mean does not belong with. A buffer that has no mean is one."""
        unknown = {name for name in sight.statistics if not self.buffers.get(name)}
        return unknown | self.seen.edited(sight, after_a_pass)

    def swap(
        self,
        parameters: Iterable[tuple[Tensor, Entry]],
        statistics: Mapping[str, Statistic],
        edited: Collection[str],
    ) -> None:
        for parameter, entry in parameters:
            swap(parameter, entry)
        for name, (buffer, _, _) in statistics.items():
            entry = self.buffers.get(name, {})
            if "average" not in entry or not has_shape_of(entry, buffer):
                entry.clear()
            elif name in edited:  # the mean goes on from what was written
                entry["average"].copy_(buffer)
            else:
                swap(buffer, entry, is_statistic=True)
        torch.clear_autocast_cache()  # which holds casts of the other weights

    def save_buffers(self, statistics: Mapping[str, Statistic]) -> dict[str, Entry]:
        """The same keys in both modes, since a sharded checkpoint loads into a fresh state's."""
        buffers = {}
        for name, (buffer, _, _) in statistics.items():
            entry = self.buffers.get(name, {})
            entry = dict(entry) if has_shape_of(entry, buffer) else {}
            if not self.evaluating:
                entry.pop("master", None)
            buffers[name] = {key: tensor.clone() for key, tensor in fitted(entry, buffer).items()}
        return buffers

    @classmethod
    def read(cls, saved: Any, statistics: Mapping[str, Statistic]) -> "Averages":
        """Raises if the state does not fit the net."""
        schema = {
            "evaluating": flag,
            "buffers": {} if statistics else Droppable({}),
            "age": partial(integer, least=VOID),
            "seen": Seen.read,
            "last_stray": optional(count),
        }
        saved, buffers = read(saved, schema), {}
        for name in statistics.keys() & saved["buffers"].keys():
            buffer, where = statistics[name].values, f"the state of buffer {name!r}"
            buffers[name] = read_entry(buffer, saved["buffers"][name], ["average"], where)
        evaluating, age = saved["evaluating"], saved["age"]
        return cls(evaluating, buffers, age, saved["seen"], saved["last_stray"])
