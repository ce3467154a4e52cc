"""The four projections of nn.MultiheadAttention, as four linear layers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from ekfac.layers.base import Description, Hooks, Placement, Tap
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

    def hooks(self, taps: Sequence[Tap]) -> Hooks:
        return Hooks(partial(_after, taps), partial(_before, taps))

    def outer_axis(self, axis: int | None) -> int | None:
        return 0 if axis == 1 and self.host.batch_first else axis

    def axis_among(self, leading_axes: int) -> int | None:
        # The module has put the sequence first by the time that the projections are made.
        return 1 if leading_axes == 2 else None


def _before(taps: Sequence[Tap], module: nn.Module, args: Any, kwargs: Any) -> None:
    by_role = {tap.layer.description.role: tap for tap in taps}

    def report(role: str, x: Tensor, output: Tensor) -> Tensor:
        return by_role[role].record(x, output) if role in by_role else output

    if any(tap.keeps and tap.accepts(module) for tap in taps):
        listen(module, id(taps), report)


def _after(taps: Sequence[Tap], module: Any, *arguments: Any) -> Any:
    stop_listening(module)
    result = arguments[-1]
    if any(tap.keeps for tap in taps) or not isinstance(result, tuple):
        return None
    # Counting examples needs only the output's shape, and spares the interception.
    for tap in taps:
        if tap.in_use and tap.accepts(module):
            output = result[0]
            x = output.transpose(0, 1) if module.batch_first else output
            return tap.record(x, output), *result[1:]
    return None
