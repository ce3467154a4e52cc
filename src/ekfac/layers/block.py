"""A block of the Fisher matrix: one weight, its bias, and every layer that uses them."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from ekfac.distributed.shards import device_of
from ekfac.layers.base import Description, LinearMap
from ekfac.layers.shape import Shape
from ekfac.linalg.precision import working_dtype
from ekfac.options import Settings


@dataclass(eq=False)
class Block:
    """The unit that has a state, a name in checkpoints, and a row in `summary()`."""

    name: str
    layers: list[LinearMap]  # several when a weight is tied
    settings: Settings  # as they were at the start
    lookups: list[LinearMap] = field(default_factory=list)  # embeddings tied to this output head
    owns_bias: bool = True
    hook_fault: str | None = None  # why its calls were given up, once they were seen
    _shapes: dict[tuple[Any, ...], Shape] = field(default_factory=dict)

    @property
    def description(self) -> Description:
        return self.layers[0].description

    # Parameters are looked up each time, because FSDP2 and lazy modules swap them.
    @property
    def weight(self) -> Any:
        return self.layers[0].weight

    @property
    def device(self) -> torch.device:
        """That of its activations, and so of its state."""
        return device_of(self.weight)

    @property
    def like(self) -> dict[str, Any]:
        """The keywords for a new tensor of its state."""
        return {"dtype": working_dtype(self.weight.dtype), "device": self.device}

    @property
    def bias(self) -> Any:
        """The bias, if it is trained and belongs to this block alone."""
        bias = self.layers[0].bias
        return bias if self.owns_bias and bias is not None and bias.requires_grad else None

    @property
    def skip_reason(self) -> str | None:
        """Why the block is left alone at present, if it is."""
        return self.hook_fault or self.weight_fault

    @property
    def weight_fault(self) -> str | None:
        layer = self.layers[0]
        frozen = "the layer's weight is frozen"
        return layer.skip_reason() or (None if layer.weight.requires_grad else frozen)

    @property
    def watched(self) -> bool:
        """Whether hooks can take its statistics."""
        return not self.hook_fault

    def give_up(self, reason: str) -> None:
        """Gives up the block's calls for good. The first reason stands."""
        self.hook_fault = self.hook_fault or reason

    @property
    def shape(self) -> Shape | None:
        """None while the weight is lazy or computed."""
        weight = self.weight
        if weight is None or is_lazy(weight):
            return None
        key = (weight.shape, self.bias is not None)
        return self._shapes.get(key) or self._shapes.setdefault(key, self._measure(*key))

    def _measure(self, sizes: tuple[int, ...], bias: bool) -> Shape:
        layer = self.description
        groups, taps = layer.groups, math.prod(layer.kernel)
        if layer.elementwise:
            groups, outputs, channels = math.prod(sizes), 1, 1
        else:
            outputs, channels = sizes[0] // groups, math.prod(sizes[1:]) // taps
        if layer.transposed:
            outputs, channels = channels, outputs
        outputs = layer.packed_outputs or outputs
        inputs = channels * (1 if layer.sua else taps) + bias
        widest = self.settings.max_factor_dim  # A wider factor keeps only its diagonal.
        return Shape(
            groups=groups,
            outputs=outputs,
            channels=channels,
            kernel=layer.kernel,
            bias=bias,
            transposed=layer.transposed,
            sua=layer.sua,
            elementwise=layer.elementwise,
            diagonal_input=layer.elementwise or layer.one_hot or inputs > widest,
            diagonal_output=layer.elementwise or outputs > widest,
            weight_start=layer.weight_start,
            bias_start=layer.bias_start,
        )
