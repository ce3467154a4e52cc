"""Choosing the `LinearMap` for a module, and letting users add their own types of layer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor, nn

from ekfac._torch import FORWARD_METHODS
from ekfac.layers import attention, conv, embedding, linear, norm
from ekfac.layers.base import Description, LinearMap, Placement


class Layer:
    """Describes a module as one linear map, applied at several positions of each example.

    The module has a parameter `weight` of shape (outputs, inputs), and may have a `bias`.
    A subclass says where the rows are, by `input_rows` and `output_rows`, and is named in
    a call of `register_layer`. Both methods get a few examples at a time, example axis first.

    Attributes:
        module: The module that is described.
        transposed: Set it on the class if the weight is stored as (inputs, outputs).
    """

    transposed: ClassVar[bool] = False

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @property
    def groups(self) -> int:
        """The number of independent maps that lie side by side along the weight's first axis."""
        return 1

    def example_axis(self, x: Tensor) -> int | None:
        """Returns the axis of the input and output that holds examples, or None if unbatched."""
        return 0

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        """Returns the input as (group, example, position, feature), without the bias's 1.

        `gy`, the output's gradient, is there for layers whose positions depend on the output's
        size.
        """
        raise NotImplementedError

    def output_rows(self, gy: Tensor) -> Tensor:
        """Returns the output's gradient as (group, example, position, feature)."""
        raise NotImplementedError


class Custom(LinearMap):
    """Adapts a user's `Layer` to `LinearMap`, which keeps the library's names off their class."""

    def __init__(self, layer: Layer, placement: Placement) -> None:
        self.layer = layer
        super().__init__(layer.module, placement)

    def describe(self) -> Description:
        return Description(groups=int(self.layer.groups), transposed=self.layer.transposed)

    def example_axis(self, x: Tensor) -> int | None:
        return self.layer.example_axis(x)

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return self.layer.input_rows(x, gy)

    def output_rows(self, gy: Tensor) -> Tensor:
        return self.layer.output_rows(gy)


Registry = Mapping[type[nn.Module], type[Layer]]

# A type from an optional library is keyed by its name, so that the library is never imported.
BUILT_IN: dict[type[nn.Module] | str, type[LinearMap]] = {
    nn.Linear: linear.Linear,
    "transformers.pytorch_utils.Conv1D": linear.TransposedLinear,
    nn.MultiheadAttention: attention.Projection,
    nn.Embedding: embedding.Embedding,
    nn.LayerNorm: norm.LastAxesNorm,
    nn.RMSNorm: norm.LastAxesNorm,
    nn.GroupNorm: norm.GroupNorm,
}
for _axes in ("1d", "2d", "3d"):
    BUILT_IN[getattr(nn, f"Conv{_axes}")] = conv.Conv
    BUILT_IN[getattr(nn, f"ConvTranspose{_axes}")] = conv.TransposedConv
    BUILT_IN[getattr(nn, f"BatchNorm{_axes}")] = norm.BatchNorm
    BUILT_IN[getattr(nn, f"InstanceNorm{_axes}")] = norm.InstanceNorm

REGISTRY: dict[type[nn.Module], type[Layer]] = {}  # Users' types take precedence over ours.


def register_layer(module_type: type[nn.Module], layer_type: type[Layer]) -> None:
    """Registers a new type of module, for all preconditioners and fits that are made afterwards.

    Args:
        module_type: The module's class. Its subclasses are covered too.
        layer_type: A subclass of `Layer` that describes it.
    """
    if not (isinstance(module_type, type) and issubclass(module_type, nn.Module)):
        raise TypeError(f"module_type must be a subclass of nn.Module, not {module_type!r}")
    if not (isinstance(layer_type, type) and issubclass(layer_type, Layer)):
        raise TypeError(f"layer_type must be a subclass of ekfac.Layer, not {layer_type!r}")
    for method in ("input_rows", "output_rows"):
        if getattr(layer_type, method) is getattr(Layer, method):
            raise TypeError(f"layer_type {layer_type.__name__} must define {method}()")
    REGISTRY[module_type] = layer_type


def layers_of(module: nn.Module, placement: Placement, registry: Registry) -> Sequence[LinearMap]:
    """Returns the linear maps of a module, or an empty list if it is not supported.

    If a subclass overrides `forward`, its maps get a `plain_type`, against which calls are checked.
    """
    # A lazy module is judged by the class that it will become.
    module_type = getattr(module, "cls_to_become", None) or type(module)
    for base in module_type.__mro__:
        built_in = BUILT_IN.get(base) or BUILT_IN.get(f"{base.__module__}.{base.__qualname__}")
        if built_in is None and base not in registry:
            continue
        if any(
            method in vars(module)
            or getattr(module_type, method, None) is not getattr(base, method, None)
            for method in FORWARD_METHODS
        ):
            placement = replace(placement, plain_type=base)
        if built_in is None or base in registry:
            return [Custom(registry[base](module), placement)]
        return built_in.all_in(module, placement)
    return []


def registrations_behind(layers: Iterable[LinearMap]) -> Registry:
    """Returns a registry that recreates these layers in a process that has registered nothing."""
    return {
        layer.placement.plain_type or type(layer.module): type(layer.layer)
        for layer in layers
        if isinstance(layer, Custom)
    }
