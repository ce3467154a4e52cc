"""Finding a net's blocks, and the reason for each parameter that is left out."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from ekfac._torch import COMPILED_CHILD, WRAPPED_CHILDREN
from ekfac.distributed.unsupported import refuse_deepspeed
from ekfac.layers.base import LinearMap, Placement
from ekfac.layers.block import Block
from ekfac.layers.choice import Choice
from ekfac.layers.linear import Linear
from ekfac.layers.registry import Registry, layers_of
from ekfac.options import Settings

DATA_PARALLEL = (
    "nn.DataParallel on several devices is not supported: "
    "use DistributedDataParallel, launched with torchrun"
)


def unwrap(net: nn.Module) -> nn.Module:
    """The module inside DDP's or torch.compile's wrapper, so that names do not depend on it."""
    if not isinstance(net, nn.Module):
        raise TypeError(f"net must be the nn.Module itself, not {type(net).__name__}")
    refuse_deepspeed(net)
    if isinstance(net, nn.DataParallel) and len(net.device_ids) > 1:
        raise ValueError(DATA_PARALLEL)
    if isinstance(net, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(net.module)
    inner = dict(net.named_children()).get(COMPILED_CHILD)
    return net if inner is None else unwrap(inner)


def is_built(module: nn.Module) -> bool:
    """False while it or a part of it is still being unpickled."""
    return bool(vars(module)) and all(map(is_built, module.children()))


class Found(NamedTuple):
    """What a net holds."""

    blocks: list[Block]
    reasons: dict[nn.Module, str]  # why each module that gave no block was passed over


def discover(net: nn.Module, settings: Settings, registry: Registry, strict: bool) -> Found:
    """If `strict`, an option that matches nothing is an error."""
    layers_by_name = list(_named_layers(net, settings, registry))
    supported = {module for _, layer in layers_by_name for module in (layer.module, layer.host)}
    choice = Choice.of(net, settings, supported, strict)
    reasons, left_alone = dict(choice.reasons), choice.left_alone
    users: dict[tuple[int, int | None], dict[str, LinearMap]] = {}
    for name, layer in layers_by_name:
        if id(layer.weight) in left_alone:
            reasons.setdefault(layer.module, "it is tied to a module that skip= names")
        elif fault := layer.skip_reason():
            reasons.setdefault(layer.module, fault)
        else:
            users.setdefault((id(layer.weight), layer.description.weight_start), {})[name] = layer

    blocks = []
    taken_biases: set[tuple[int, int | None]] = set()
    for tied in users.values():
        # An output head leads the embeddings that are tied to it.
        name, lead = min(tied.items(), key=lambda item: item[1].description.opt_in)
        lookups = [
            layer for layer in tied.values() if layer.description.one_hot and type(lead) is Linear
        ]
        layers = [layer for layer in tied.values() if layer not in lookups]
        if lead.description.opt_in and not any(x.module in choice.included for x in layers):
            reason = f"{type(lead.module).__name__} is preconditioned only if include= names it"
        elif len({layer.description.reading for layer in layers}) > 1:
            reason = "its weight is tied between layers that read it in different ways"
        else:
            bias = (id(lead.bias), lead.description.bias_start)
            owns_bias = bias not in taken_biases and all(x.bias is lead.bias for x in layers)
            owns_bias = owns_bias and id(lead.bias) not in choice.unnamed
            taken_biases.add(bias)
            blocks.append(Block(name, layers, settings, lookups, owns_bias))
            continue
        reasons.update({layer.module: reason for layer in layers})
    return Found(blocks, reasons)


def without_wrappers(name: str) -> str:
    """Wrappers come and go between a save and a load, so they stay out of a block's name."""
    return ".".join(part for part in name.split(".") if part and part not in WRAPPED_CHILDREN)


def module_of(name: str, modules: dict[str, nn.Module]) -> nn.Module:
    """The module that a parameter belongs to. A parametrisation keeps it in a child of that."""
    path = name.rpartition(".")[0].partition("parametrizations")[0].rstrip(".")
    return modules.get(path, modules[""])


def _named_layers(
    net: nn.Module, settings: Settings, registry: Registry
) -> Iterable[tuple[str, LinearMap]]:
    layouts = _transformer_layouts(net)
    described: set[nn.Module] = set()
    for name, module in net.named_modules():
        if module in described:
            continue
        batch_first = layouts.get(module, settings.batch_first)
        placement = Placement(batch_first, in_transformer=module in layouts, sua=settings.sua)
        for layer in layers_of(module, placement, registry):
            described.add(layer.module)
            path = without_wrappers(f"{name}.{layer.description.role}")
            yield path or type(module).__name__.removeprefix("FSDP"), layer


def _transformer_layouts(net: nn.Module) -> dict[nn.Module, bool]:
    """`batch_first` for each module inside one of torch's transformer layers or stacks."""
    layouts = {}
    for module in net.modules():
        layer: Any = module
        if isinstance(module, nn.TransformerEncoder | nn.TransformerDecoder) and module.layers:
            layer = module.layers[0]
        if isinstance(layer, nn.TransformerEncoderLayer | nn.TransformerDecoderLayer):
            batch_first = getattr(layer.self_attn, "batch_first", None)
            if batch_first is not None:
                layouts.update(dict.fromkeys(module.modules(), batch_first))
    return layouts
