"""The net that some parameters belong to.

A parameter does not know its module, so the modules are looked for among Python's objects. A hook
on the first pass would come too late for a checkpoint, which is loaded before it by layers' names.
"""

import gc
from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, starmap

from torch import Tensor, nn

from ekfac.layers.discovery import is_built, unwrap


class Parts(nn.ModuleList):
    """Stands for the net where no one module holds all the parameters, or none holds any."""


def find_net(names: Mapping[Tensor, str]) -> nn.Module:
    """`names` has the parameters, in order, with the names that they were given under."""
    wanted = set(names)
    held = {module: dict(_named_parameters(module)) for module in _holders(wanted)}
    left, parts = set(wanted), []

    def fit(module: nn.Module) -> tuple[int, ...]:
        """The tightest is the best. Of those, the outermost may use a weight in its own code."""
        own = set(held[module].values())
        others = own - wanted
        return (
            len(own & left),
            sum(names.get(parameter) == name for name, parameter in held[module].items()),
            -sum(parameter.requires_grad for parameter in others),
            not others,
            len(list(module.modules())),
        )

    while candidates := [module for module in held if not left.isdisjoint(held[module].values())]:
        parts.append(max(candidates, key=fit))
        left -= set(held[parts[-1]].values())
    places = {parameter: place for place, parameter in enumerate(names)}
    parts.sort(key=lambda part: min(places[p] for p in held[part].values() if p in places))
    return unwrap(parts[0]) if len(parts) == 1 else Parts(map(unwrap, parts))


def _holders(parameters: set[Tensor]) -> list[nn.Module]:
    """Every module that has one of them, or has a descendant that does."""
    if not any(isinstance(parameter, nn.Parameter) for parameter in parameters):
        return []
    found, parents = [], defaultdict(list)
    for module in _all_modules():
        fields = vars(module)  # a module that is still being built or unpickled has none
        if not parameters.isdisjoint(fields.get("_parameters", {}).values()):
            found.append(module)
        for child in list(fields.get("_modules", {}).values()):
            parents[id(child)].append(module)
    for module in found:  # which grows
        found += parents.pop(id(module), ())
    return [module for module in found if not isinstance(module, Parts | nn.DataParallel)]


def _all_modules() -> list[nn.Module]:
    # In one call of C, since no other thread may run while its half-made tuples are held.
    kinds = set(map(type, chain.from_iterable(starmap(gc.get_objects, [()]))))
    classes = {kind for kind in kinds if issubclass(kind, nn.Module)}
    return [found for found in gc.get_referrers(*classes) if type(found) in classes]


def _named_parameters(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return module.named_parameters() if is_built(module) else iter(())
