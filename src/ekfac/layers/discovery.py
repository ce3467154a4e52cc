"""Finding a net's blocks, and the reason why each of its other modules is left out."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from torch import nn

from ekfac._torch import COMPILED_CHILD, WRAPPED_CHILDREN
from ekfac.distributed.shards import refuse_deepspeed
from ekfac.layers.base import LinearMap, Placement
from ekfac.layers.block import Block
from ekfac.layers.linear import Linear
from ekfac.layers.registry import Registry, layers_of
from ekfac.options import Pattern, Settings


@dataclass(frozen=True)
class LayerChoice:
    """The modules and parameters that `skip=`, `include=` and `only=` select.

    Attributes:
        included: The modules that `include=` or `only=` names.
        reasons: Why each excluded module is excluded.
        left_alone: The `id` of each excluded parameter.
        unnamed: Those of them that are excluded because `only=` does not name them.
    """

    included: set[nn.Module]
    reasons: dict[nn.Module, str]
    left_alone: set[int]
    unnamed: set[int]

    @classmethod
    def of(
        cls, net: nn.Module, settings: Settings, supported: set[nn.Module], strict: bool
    ) -> "LayerChoice":
        """Matches the options against a net. If `strict`, a pattern without a match is an error."""
        holders: dict[str, tuple[nn.Module, int]] = {
            name: (module, id(parameter))
            for path, module in net.named_modules(remove_duplicate=False)
            for name, parameter in module.named_parameters(path, False, remove_duplicate=False)
        }
        skipped, included, named = set[nn.Module](), set[nn.Module](), set[int]()
        for pattern in settings.skip:
            skipped |= (modules := _modules(net, pattern))
            _require(modules or not strict, "skip", pattern, "module of the net")
        for pattern in settings.include:
            included |= (modules := _modules(net, pattern))
            _require(modules or not strict, "include", pattern, "module of the net")
            _require(modules & supported or not strict, "include", pattern, "supported layer")
        for pattern in settings.only or ():
            modules = _modules(net, pattern)
            found = [
                (module, parameter)
                for name, (module, parameter) in holders.items()
                if module in modules or (isinstance(pattern, str) and fnmatchcase(name, pattern))
            ]
            _require(found or not strict, "only", pattern, "parameter, and no module that has one")
            included.update(module for module, _ in found)
            named.update(parameter for _, parameter in found)
        rest = [] if settings.only is None else [o for o in holders.values() if o[1] not in named]
        reasons = {module: "only= does not name it" for module, _ in rest}
        unnamed = {parameter for _, parameter in rest}
        left_alone = {parameter for module, parameter in holders.values() if module in skipped}
        reasons |= dict.fromkeys(skipped, "skip= names it")
        return cls(included, reasons, left_alone | unnamed, unnamed)


def _modules(net: nn.Module, pattern: Pattern) -> set[nn.Module]:
    """Returns the modules that the pattern names, and all modules inside them."""
    return {
        inner
        for name, module in net.named_modules(remove_duplicate=False)
        if module is pattern
        or (isinstance(pattern, str) and fnmatchcase(name, pattern))
        or (isinstance(pattern, type) and isinstance(module, pattern))
        for inner in module.modules()
    }


def _require(found: object, option: str, pattern: Pattern, wanted: str) -> None:
    if not found:
        fix = "Names are those of net.named_modules(), and may hold * and ?"
        fix = "ekfac.register_layer adds a type of layer" if "layer" in wanted else fix
        raise ValueError(f"{option}={pattern!r} matches no {wanted}. {fix}")


DATA_PARALLEL = (
    "nn.DataParallel on several devices is not supported: "
    "use DistributedDataParallel, launched with torchrun"
)


def unwrap(net: nn.Module) -> nn.Module:
    """Returns the module inside any wrappers, so that names do not depend on DDP or compile."""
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
    """Returns False while the module, or a part of it, is still being unpickled."""
    return bool(vars(module)) and all(map(is_built, module.children()))


class Discovered(NamedTuple):
    """A net's blocks, and the reason for each supported module that gave none."""

    blocks: list[Block]
    reasons: dict[nn.Module, str]


def discover(net: nn.Module, settings: Settings, registry: Registry, strict: bool) -> Discovered:
    """Groups the supported layers by their weight, and makes a block of each group.

    Args:
        strict: Whether an option that matches nothing is an error.
    """
    layers_by_name = list(_named_layers(net, settings, registry))
    supported = {module for _, layer in layers_by_name for module in (layer.module, layer.host)}
    choice = LayerChoice.of(net, settings, supported, strict)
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
        # If a head is tied to embeddings, the block is the head's, and they become its lookups.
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
    return Discovered(blocks, reasons)


def without_wrappers(name: str) -> str:
    """Drops wrappers from a dotted name, since they may differ between a save and a load."""
    return ".".join(part for part in name.split(".") if part and part not in WRAPPED_CHILDREN)


def module_of(name: str, modules: dict[str, nn.Module]) -> nn.Module:
    """Returns the module that a named parameter belongs to, looking past a parametrisation."""
    path = name.rpartition(".")[0].partition("parametrizations")[0].rstrip(".")
    return modules.get(path, modules[""])


def _named_layers(
    net: nn.Module, settings: Settings, registry: Registry
) -> Iterable[tuple[str, LinearMap]]:
    """Yields each supported layer of the net, with its name."""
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
    """Returns `batch_first` for each module inside one of torch's transformer layers or stacks."""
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
