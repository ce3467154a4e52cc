"""The buffers that are averaged with the weights. All others are left alone."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac.layers.discovery import without_wrappers
from ekfac.linalg.batching import bins

_UNCOUNTED = (nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)


class Statistic(NamedTuple):
    """A norm layer's running mean or variance."""

    values: Tensor
    batches: Tensor | None  # the layer's count of them, if it keeps one
    is_frozen: bool  # the layer is in eval(), so that no pass changes it


def running_statistics(
    net: nn.Module, held: Collection[Tensor], lazy: bool = False
) -> dict[str, Statistic]:
    """Those that may depend on the `held` parameters, by name.

    Where others are trained too, the layers that come before the first of ours are left to them.
    """
    found, is_ours = {}, all(p in held for p in net.parameters() if p.requires_grad)
    for path, module in net.named_modules():
        is_ours = is_ours or any(p in held for p in module.parameters(recurse=False))
        if not (is_ours and _tracks(module)):
            continue
        counter = module._buffers.get("num_batches_tracked")
        for name, buffer in module.named_buffers(path, recurse=False):
            if buffer.is_floating_point() and (lazy or not is_lazy(buffer)):
                batches = None if isinstance(module, _UNCOUNTED) else counter
                found[without_wrappers(name)] = Statistic(buffer, batches, not module.training)
    return found


def other_buffers(net: nn.Module) -> dict[str, Tensor]:
    """Those that are saved and have no mean. If one changes, it may depend on the weights."""
    return {
        without_wrappers(f"{path}.{name}"): buffer
        for path, module in net.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not (_tracks(module) or name in module._non_persistent_buffers_set)
    }


def statistics_tables(net: nn.Module) -> list[Any]:
    """Where the running statistics are found, so that a change to them can be seen."""
    return [module._buffers for module in net.modules() if _tracks(module)]


def _tracks(module: nn.Module) -> bool:
    return bool(vars(module).get("track_running_stats"))


class Snapshot:
    """Copies of some statistics, which `take` brings up to date in a kernel for each dtype."""

    def __init__(self, statistics: Mapping[str, Statistic]) -> None:
        copies = {t: t.clone() for each in statistics.values() for t in each[:2] if t is not None}
        self.statistics = {
            name: Statistic(copies[values], None if batches is None else copies[batches], False)
            for name, (values, batches, _) in statistics.items()
        }
        alike = bins(copies, lambda tensor: (tensor.device, tensor.dtype))
        self._lists = [([copies[tensor] for tensor in each], each) for each in alike]

    def note_frozen(self, statistics: Mapping[str, Statistic]) -> None:
        """Only a step can tell, since every layer is in eval() for a validation."""
        for name, each in statistics.items():
            self.statistics[name] = Statistic(*self.statistics[name][:2], each.is_frozen)

    def take(self) -> None:
        for copies, originals in self._lists:
            torch._foreach_copy_(copies, originals)
