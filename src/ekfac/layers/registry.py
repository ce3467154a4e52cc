"""Which class describes which type of module."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from torch import nn

from ekfac._torch import FORWARD_METHODS
from ekfac.layers import attention, conv, embedding, linear, norm
from ekfac.layers.base import LinearMap, Placement
from ekfac.layers.custom import Custom, Layer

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

REGISTRY: dict[type[nn.Module], type[Layer]] = {}  # users' types, which come before ours


def register_layer(module_type: type[nn.Module], layer_type: type[Layer]) -> None:
    """Teaches preconditioners that are made from now on a new type of module.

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
    """The linear maps of a module. There are none if it is unsupported."""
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
    """A registry that gives these layers again, in a process that has registered nothing."""
    return {
        layer.placement.plain_type or type(layer.module): type(layer.layer)
        for layer in layers
        if isinstance(layer, Custom)
    }
