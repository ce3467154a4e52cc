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
    """A weight and its bias, which have one state, one saved name and one row in `summary()`.

    Attributes:
        layers: The layers that use the weight. There are several if it is tied.
        settings: The options as they were when the block was found.
        lookups: The embeddings that are tied to this weight, if it is an output head.
        hook_fault: Why the block is no longer preconditioned, if its calls showed a reason.
    """

    name: str
    layers: list[LinearMap]
    settings: Settings
    lookups: list[LinearMap] = field(default_factory=list)
    owns_bias: bool = True
    hook_fault: str | None = None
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
        """The device of the block's activations, and therefore of its state."""
        return device_of(self.weight)

    @property
    def like(self) -> dict[str, Any]:
        """The dtype and device for a new tensor of its state, as keywords."""
        return {"dtype": working_dtype(self.weight.dtype), "device": self.device}

    @property
    def bias(self) -> Any:
        """The bias, if it is trained and belongs to this block alone."""
        bias = self.layers[0].bias
        return bias if self.owns_bias and bias is not None and bias.requires_grad else None

    @property
    def skip_reason(self) -> str | None:
        """Why the block is not preconditioned at present, or None."""
        return self.hook_fault or self.weight_fault

    @property
    def weight_fault(self) -> str | None:
        """The part of `skip_reason` that follows from the weight alone."""
        layer = self.layers[0]
        frozen = "the layer's weight is frozen"
        return layer.skip_reason() or (None if layer.weight.requires_grad else frozen)

    @property
    def watched(self) -> bool:
        """Whether hooks can take its statistics."""
        return not self.hook_fault

    def give_up(self, reason: str) -> None:
        """Stops preconditioning the block for good. Only the first reason is kept."""
        self.hook_fault = self.hook_fault or reason

    @property
    def shape(self) -> Shape | None:
        """The block's sizes, or None while the weight is lazy or parametrised."""
        weight = self.weight
        if weight is None or is_lazy(weight):
            return None
        key = (weight.shape, self.bias is not None)
        return self._shapes.get(key) or self._shapes.setdefault(key, self._measure(*key))

    def _measure(self, sizes: tuple[int, ...], bias: bool) -> Shape:
        """Returns the `Shape` for a weight of these sizes, with or without a bias."""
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
