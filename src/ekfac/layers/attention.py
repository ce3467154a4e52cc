"""The four projections of nn.MultiheadAttention, as four linear layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ekfac.layers.base import Description, HostHooks, LayerHook, Placement
from ekfac.layers.interception import PROJECTIONS, listen, stop_listening
from ekfac.layers.linear import Linear


class Projection(Linear):
    """One of attention's maps. The module never calls them, so they are intercepted."""

    def __init__(self, attention: Any, placement: Placement, role: str) -> None:
        self._role = role
        super().__init__(attention.out_proj if role == "out_proj" else attention, placement)
        self.host = attention

    @classmethod
    def all_in(cls, module: nn.Module, placement: Placement) -> list["Projection"]:
        return [cls(module, placement, role) for role in PROJECTIONS]

    def describe(self) -> Description:
        role, module = self._role, self.module
        if role == "out_proj":
            return Description(role, rows_are_input=True, on_last_axis=True)
        start = PROJECTIONS.index(role) * int(module.embed_dim)
        packed = module.kdim == module.vdim == module.embed_dim
        return Description(
            role,
            weight="in_proj_weight" if packed else f"{role[0]}_proj_weight",
            bias="in_proj_bias",
            weight_start=start if packed else None,
            bias_start=start,
            packed_outputs=int(module.embed_dim),
            rows_are_input=True,
            on_last_axis=True,
        )

    @property
    def key(self) -> Any:
        return (self.module, self._role) if self.module is self.host else self.module

    def host_hooks(self, hooks: Sequence[LayerHook]) -> HostHooks:
        return HostHooks(partial(_after, hooks), partial(_before, hooks))

    def outer_axis(self, axis: int | None) -> int | None:
        return 0 if axis == 1 and self.host.batch_first else axis

    def axis_among(self, leading_axes: int) -> int | None:
        # The module has put the sequence first by the time that the projections are made.
        return 1 if leading_axes == 2 else None


def _before(hooks: Sequence[LayerHook], module: nn.Module, args: Any, kwargs: Any) -> None:
    by_role = {hook.layer.description.role: hook for hook in hooks}

    def report(role: str, x: Tensor, output: Tensor) -> Tensor:
        return by_role[role].record(x, output) if role in by_role else output

    if any(hook.keeps and hook.accepts(module) for hook in hooks):
        listen(module, id(hooks), report)


def _after(hooks: Sequence[LayerHook], module: Any, *arguments: Any) -> Any:
    stop_listening(module)
    result = arguments[-1]
    if any(hook.keeps for hook in hooks) or not isinstance(result, tuple):
        return None
    # Counting examples needs only the output's shape, and spares the interception.
    for hook in hooks:
        if hook.in_use and hook.accepts(module):
            output = result[0]
            x = output.transpose(0, 1) if module.batch_first else output
            return hook.record(x, output), *result[1:]
    return None
