"""Keeping the parameter groups in line with a net that changes."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ekfac.distributed.shards import is_sharded
from ekfac.layers.discovery import without_wrappers
from ekfac.messages import listed, warn
from ekfac.optim.groups import members, started


@dataclass
class Membership:
    """What the optimiser last saw of the net.

    Attributes:
        trains_all: Whether it was given all of the net, and so trains what is added to it.
    """

    names: dict[Tensor, str]
    trains_all: bool

    @classmethod
    def of(cls, net: nn.Module, trains_all: bool) -> "Membership":
        return cls({p: without_wrappers(name) for name, p in net.named_parameters()}, trains_all)

    def follow(self, optimizer: Optimizer, net: nn.Module) -> None:
        """A new parameter takes the place of the one that had its name."""
        before, self.names = self.names, self.of(net, self.trains_all).names
        held = {parameter for _, parameter in members(optimizer)}
        new = {name: p for p, name in self.names.items() if p not in before and p not in held}
        dropped = []
        for group in optimizer.param_groups:
            for old in [p for p in group["params"] if p in before and p not in self.names]:
                entry, heir = started(optimizer.state.pop(old, {})), new.pop(before[old], None)
                place = next(i for i, p in enumerate(group["params"]) if p is old)
                if heir is not None:
                    group["params"][place] = heir
                    optimizer.state[heir] = entry if entry and _are_equal(old, heir) else {}
                    continue
                dropped.append(before[old])
                for key in group.keys() & {"params", "param_names"}:
                    del group[key][place]
        if self.trains_all and (new or dropped):
            # In the net's order, as a new optimiser has them, so that each loads the other's state.
            first = optimizer.param_groups[0]["params"]
            wanted = {*first, *new.values()}
            first[:] = [p for p in self.names if p in wanted] + [
                p for p in first if p not in self.names
            ]
        self._tell([name for name, p in new.items() if p.requires_grad], dropped)

    def _tell(self, new: list[str], dropped: list[str]) -> None:
        verb = "now trains" if self.trains_all else "does not train the new"
        parts = [f"{verb} {listed('parameter', new)}"] * bool(new)
        parts += [f"no longer trains {listed('parameter', dropped)}"] * bool(dropped)
        if parts:
            warn(
                f"the net has changed, and AutoKFAC {' and '.join(parts)}. To choose otherwise, "
                "call add_param_group() after a change, or make a new optimiser"
            )


def _are_equal(old: Tensor, new: Tensor) -> bool:
    comparable = old.shape == new.shape and not (is_sharded(old) or is_sharded(new))
    return comparable and torch.equal(old.to(new), new)
