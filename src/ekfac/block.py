"""A block of the Fisher matrix: one weight, its bias, and every layer that uses them."""

import math
from dataclasses import dataclass, field
from typing import Any

from torch.nn.parameter import is_lazy

from ekfac.layers.base import Layer
from ekfac.options import Settings
from ekfac.shape import Shape


@dataclass(eq=False)
class Block:
    name: str
    layers: list[Layer]  # several when a weight is tied
    settings: Settings  # as they were at the start
    lookups: list[Layer] = field(default_factory=list)  # embeddings tied to this output head
    owns_bias: bool = True
    disabled: str | None = None  # why the optimiser has no use for the block
    sharded: bool = False  # whether FSDP2 holds the weight
    refusal: str | None = None  # why the block was given up, once its calls were seen
    _shapes: dict[tuple[Any, ...], Shape] = field(default_factory=dict)

    # Parameters are looked up each time, because FSDP2 and lazy modules swap them.
    @property
    def weight(self) -> Any:
        return self.layers[0]._weight

    @property
    def bias(self) -> Any:
        """The bias, if it is trained and belongs to this block alone."""
        bias = self.layers[0]._bias
        return bias if self.owns_bias and bias is not None and bias.requires_grad else None

    @property
    def objection(self) -> str | None:
        """Why the block is left alone at present, if it is."""
        reason = self.disabled or self.refusal or self.layers[0]._objection()
        return reason or (None if self.weight.requires_grad else "the layer's weight is frozen")

    @property
    def shape(self) -> Shape | None:
        """None while the weight is lazy or computed."""
        weight = self.weight
        if weight is None or is_lazy(weight):
            return None
        key = (weight.shape, self.bias is not None)
        if key not in self._shapes:
            self._shapes[key] = self._measure(*key)
        return self._shapes[key]

    def _measure(self, sizes: tuple[int, ...], bias: bool) -> Shape:
        layer = self.layers[0]
        taps = math.prod(layer._kernel)
        if layer._elementwise:
            outputs = channels = 1
        else:
            outputs, channels = sizes[0] // layer.groups, math.prod(sizes[1:]) // taps
        if layer.transposed:
            outputs, channels = channels, outputs
        if layer._weight_start is not None:
            outputs = layer.module.embed_dim
        inputs = channels * (1 if layer._sua else taps) + bias
        return Shape(
            groups=layer.groups,
            outputs=outputs,
            channels=channels,
            kernel=layer._kernel,
            bias=bias,
            transposed=layer.transposed,
            sua=layer._sua,
            elementwise=layer._elementwise,
            diagonal_input=layer._elementwise or layer._one_hot or self._too_wide(inputs, outputs),
            diagonal_output=layer._elementwise or self._too_wide(outputs, inputs),
            weight_start=layer._weight_start,
            bias_start=layer._bias_start,
        )

    def _too_wide(self, side: int, other: int) -> bool:
        lopsided = side > max(2 * other, self.settings.max_lopsided_dim)
        return lopsided or side > self.settings.max_factor_dim
