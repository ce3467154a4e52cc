"""What `skip=`, `include=` and `only=` name."""

from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from ekfac.options import Pattern, Settings


@dataclass(frozen=True)
class Choice:
    """The user's choice of layers. Parameters are given by their `id`."""

    included: set[nn.Module]
    reasons: dict[nn.Module, str]
    left_alone: set[int]
    unnamed: set[int]  # the part of `left_alone` that `only=` does not name

    @classmethod
    def of(
        cls, net: nn.Module, settings: Settings, supported: set[nn.Module], strict: bool
    ) -> "Choice":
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
    """Those that the pattern names, and all inside them."""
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
        cure = "Names are those of net.named_modules(), and may hold * and ?"
        cure = "ekfac.register_layer adds a type of layer" if "layer" in wanted else cure
        raise ValueError(f"{option}={pattern!r} matches no {wanted}. {cure}")
