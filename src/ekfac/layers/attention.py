"""The four projections of nn.MultiheadAttention, as four linear layers."""

from typing import Any

from torch import nn

from ekfac.layers.base import Layer
from ekfac.layers.linear import Linear

PROJECTIONS = ("query", "key", "value", "out_proj")


class Projection(Linear):
    def __init__(self, attention: Any, role: str) -> None:
        super().__init__(attention.out_proj if role == "out_proj" else attention)
        self._host = attention
        self.role = role
        if role == "out_proj":
            return
        self._bias_name = "in_proj_bias"
        self._bias_start = PROJECTIONS.index(role) * attention.embed_dim
        if attention.kdim == attention.vdim == attention.embed_dim:
            self._weight_name, self._weight_start = "in_proj_weight", self._bias_start
        else:
            self._weight_name = f"{role[0]}_proj_weight"

    @classmethod
    def _split(cls, module: nn.Module) -> dict[str, Layer]:
        return {role: cls(module, role) for role in PROJECTIONS}

    def _axis_among(self, leading_axes: int) -> int | None:
        # The module has put the sequence first by the time that the projections are made.
        return 1 if leading_axes == 2 else None
