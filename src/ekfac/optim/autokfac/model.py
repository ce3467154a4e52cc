"""What AutoKFAC learns from the net, if it is given one. No other file reads an `nn.Module`.

The net tells which parameters are lookup tables, what they are called, and which buffers belong
with the weight average. It is only read: it gets no hook and no attribute.
"""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from ekfac._torch import buffer_table, children_table, is_saved_buffer, parameter_table
from ekfac.distributed.shards import is_sharded, reshard
from ekfac.layers.discovery import LayerChoice, module_of, without_wrappers
from ekfac.layers.index import are_same, contents
from ekfac.messages import listed, warn
from ekfac.optim.autokfac.state import is_vocabulary
from ekfac.optim.common import members
from ekfac.options import Settings

_IS_TRAINING = attrgetter("training")


class NetTensors(NamedTuple):
    """The tensors that a weight average has to stay consistent with, by name.

    Attributes:
        watched: The parameters, and the saved buffers that are not averaged. A parameter that
            another optimiser is free to change is None.
        statistics: The running means and variances of norm layers, which are averaged.
        frozen: The names of the statistics whose layer is in `eval()`, so that no pass moves them.
        counters: Those layers' counts of batches, which tell a forward pass from an edit.
        is_training: Whether every module is in `train()`.
        is_whole: False if there is no net, so that only the optimiser's parameters are listed.
    """

    watched: Mapping[str, Tensor | None]
    statistics: Mapping[str, Tensor] = {}
    frozen: Collection[str] = ()
    counters: Collection[Tensor] = ()
    is_training: bool = True
    is_whole: bool = True


class Model:
    """A net, as the optimiser last saw it.

    Attributes:
        trains_all: Whether the optimiser was given the whole net, and so trains what is added.
        names: Each parameter's name, without the wrappers of DDP or `torch.compile`.
        reasons: For each parameter, why the net wants Adam's step for it, or None if it does not.
    """

    def __init__(self, net: nn.Module, trains_all: bool, names: dict[Tensor, str] | None = None):
        # The net is not read yet, because it may still be in the middle of being unpickled.
        self.net, self.trains_all, self.names = net, trains_all, names or {}
        self.reasons: dict[Tensor, str | None] = {}
        self._modules: list[nn.Module] = []
        self._norm_layers: list[nn.Module] = []
        self._seen: list[Any] | None = None

    def follow(self, optimizer: Optimizer, settings: Settings, strict: bool = False) -> bool:
        """Catches up with changes to the net, and returns whether there were any.

        It is cheap if there were none. If `strict`, an option that matches no layer is an error.
        """
        reshard(self._modules)
        if self._seen is not None and are_same(self._identities(), self._seen):
            return False
        reshard(self.net.modules())
        self._choose_rules(settings, strict)
        # A scripted module cannot change, and its tables are not dicts.
        self._modules = [m for m in self.net.modules() if not isinstance(m, torch.jit.ScriptModule)]
        self._norm_layers = list(filter(_has_statistics, self._modules))
        self._seen, before = self._identities(), self.names
        self.names = {p: without_wrappers(name) for name, p in self.net.named_parameters()}
        if before:
            self._update_groups(optimizer, before)
        return True

    def modes(self) -> list[bool]:
        """Returns whether each layer with running statistics is in `train()`."""
        return list(map(_IS_TRAINING, self._norm_layers))

    def _identities(self) -> list[Any]:
        """Lists the objects that make up the net. It runs at every step, so C does the looping."""
        tables = [*map(children_table, self._modules), *map(parameter_table, self._modules)]
        return contents([*tables, *map(buffer_table, self._norm_layers)])

    def _choose_rules(self, settings: Settings, strict: bool) -> None:
        """Fills `reasons` from the layers' types and from `skip=`, `only=` and `include=`."""
        modules = dict(self.net.named_modules(remove_duplicate=False))
        choice = LayerChoice.of(self.net, settings, set(modules.values()), strict)
        self.reasons = {}
        for name, parameter in self.net.named_parameters(remove_duplicate=False):
            module, reason = module_of(name, modules), None
            if id(parameter) in choice.unnamed:
                reason = "only= does not name it"
            elif id(parameter) in choice.left_alone:
                reason = "skip= names it"
            elif hasattr(module, "normalized_shape"):
                reason = "a norm layer takes Adam's step"
            elif module not in choice.included and not is_lazy(parameter):
                is_table = hasattr(module, "num_embeddings") or is_vocabulary(parameter)
                reason = "a lookup table takes Adam's step, unless include= names it" * is_table
            self.reasons[parameter] = self.reasons.get(parameter) or reason or None

    def _update_groups(self, optimizer: Optimizer, before: Mapping[Tensor, str]) -> None:
        """Gives each new parameter the place of the one that had its name, and drops the rest."""
        held = {parameter for _, parameter in members(optimizer)}
        new = {name: p for p, name in self.names.items() if p not in before and p not in held}
        dropped = []
        for group in optimizer.param_groups:
            for old in [p for p in group["params"] if p in before and p not in self.names]:
                entry, heir = optimizer.state.pop(old, None), new.pop(before[old], None)
                place = next(i for i, p in enumerate(group["params"]) if p is old)
                if heir is None:
                    dropped.append(before[old])
                    for key in group.keys() & {"params", "param_names"}:
                        del group[key][place]
                    continue
                group["params"][place] = heir
                if entry and _are_equal(old, heir):
                    optimizer.state[heir] = entry
        if self.trains_all and (new or dropped):
            # In the net's order, as a new optimiser has them, so that each loads the other's state.
            first = optimizer.param_groups[0]["params"]
            wanted, others = {*first, *new.values()}, [p for p in first if p not in self.names]
            first[:] = [p for p in self.names if p in wanted] + others

        added = [name for name, parameter in new.items() if parameter.requires_grad]
        verb = "now trains" if self.trains_all else "does not train the new"
        changes = [f"{verb} {listed('parameter', added)}"] * bool(added)
        changes += [f"no longer trains {listed('parameter', dropped)}"] * bool(dropped)
        if changes:
            warn(
                f"the net has changed, and AutoKFAC {' and '.join(changes)}. To choose otherwise, "
                "call add_param_group() after a change, or make a new optimiser"
            )

    def tensors(self, held: Mapping[Tensor, str]) -> NetTensors:
        """Returns what an average of the `held` parameters has to stay consistent with.

        If another optimiser trains a part of the net, the norm layers that come before the first
        held parameter are left to it. Any later ones depend on both optimisers' weights, so then
        the other's weights are watched too, and there will be no average.
        """
        is_ours = all(p in held for p in self.names if p.requires_grad)
        statistics, frozen, counters, buffers = {}, set[str](), [], {}
        for path, module in self.net.named_modules():
            is_ours = is_ours or any(p in held for p in module.parameters(recurse=False))
            for key, buffer in module.named_buffers(recurse=False):
                name = without_wrappers(f"{path}.{key}")
                if not _has_statistics(module):
                    if is_saved_buffer(module, key):
                        buffers[name] = buffer
                elif is_ours and not buffer.is_floating_point():
                    counters.append(buffer)
                elif is_ours and not is_lazy(buffer):
                    statistics[name] = buffer
                    frozen.update(() if module.training else [name])
        parameters = {
            name: p if p in held or statistics or not p.requires_grad else None
            for p, name in (self.names | dict(held)).items()
        }
        is_training = all(map(_IS_TRAINING, self._modules))
        return NetTensors(parameters | buffers, statistics, frozen, counters, is_training)


def _has_statistics(module: nn.Module) -> bool:
    return bool(vars(module).get("track_running_stats"))


def _are_equal(old: Tensor, new: Tensor) -> bool:
    comparable = old.shape == new.shape and not (is_sharded(old) or is_sharded(new))
    return comparable and torch.equal(old.to(new), new)
