"""Which parameters are matrices: in a net, or among those that belong to no module."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ekfac.layers.block import Block
from ekfac.layers.discovery import Found, module_of, without_wrappers
from ekfac.layers.index import LayerIndex
from ekfac.layers.matrix import Matrix, is_matrix
from ekfac.layers.registry import Registry
from ekfac.optim.autokfac.finding import find_net
from ekfac.optim.groups import Group
from ekfac.options import Settings

# A vocabulary's side costs far more to measure than it gains in steps. The limit is the patch of
# a 3 × 3 kernel on 512 channels.
_WIDEST_LOPSIDED = 4608


@dataclass(eq=False)
class MatrixBlock(Block):
    """A weight alone. Where its calls cannot be used, its factors come from its gradient."""

    in_a_group: bool = True
    needs_calls = False

    @property
    def bias(self) -> None:
        return None

    @property
    def skip_reason(self) -> str | None:
        if self.description.elementwise:
            return "a norm layer takes Adam's step"
        return (
            self.weight_fault if self.in_a_group else "the layer's weight is in no parameter group"
        )

    def is_too_wide(self, side: int, other: int) -> bool:
        return side > max(2 * other, _WIDEST_LOPSIDED) or super().is_too_wide(side, other)


class MatrixIndex(LayerIndex):
    """The supported layers, and then every other matrix of the net, lookup tables aside."""

    block_type = MatrixBlock

    def discover(self, strict: bool) -> Found:
        found, modules = super().discover(strict), dict(self.net.named_modules())
        self._tables = {p: m for p, m in modules.items() if hasattr(m, "num_embeddings")}
        for name, parameter in self.net.named_parameters():
            module = module_of(name, modules)
            is_table = module in self._tables.values()
            if id(parameter) not in found.settled and is_matrix(parameter) and not is_table:
                path, _, attribute = name.rpartition(".")
                says_nothing = not path and type(module) is nn.Module
                is_kernel = None if says_nothing else hasattr(module, "kernel_size")
                layer = Matrix(modules[path]._parameters, attribute, modules[path], is_kernel)
                found.blocks.append(MatrixBlock(without_wrappers(name), [layer], self.settings))
        return found

    def tables(self) -> dict[str, Tensor]:
        """The embeddings' weights that are trained, by name."""
        return {
            without_wrappers(name): parameter
            for path, module in self._tables.items()
            for name, parameter in module.named_parameters(path, recurse=False)
            if parameter.requires_grad
        }


class GroupIndex(MatrixIndex):
    """For an optimiser that was given parameters. Their net is found, and may hold others too."""

    def __init__(
        self, groups: list[Group], settings: Settings, saved_types: Registry | None = None
    ) -> None:
        """`saved_types` are a pickle's types of layer. Its options may match nothing."""
        self._loose: dict[str, Tensor] = {}  # those that are in no module
        self._is_outdated, self._is_strict = False, saved_types is None
        self.net = find_net(given_names(groups))
        self.hold(groups)
        super().__init__(self.net, settings, saved_types)

    @property
    def has_loose_parameters(self) -> bool:
        return bool(self._loose)

    def hold(self, groups: list[Group]) -> None:
        in_net = set(self.net.parameters())
        loose = {name: p for p, name in given_names(groups).items() if p not in in_net}
        self._is_outdated |= list(loose) != list(self._loose)
        self._loose.clear()  # its layers look their weights up in it
        self._loose.update(loose)

    def follow(self, in_forward: bool = False) -> bool:
        has_changed = super().follow(in_forward)
        if not self._is_outdated:
            return has_changed
        self.revision += 1
        self.rediscover(strict=False)
        return True

    def discover(self, strict: bool) -> Found:
        self._is_outdated, only = False, self.settings.only
        named = {name for name in self._loose if any(_matches(name, p) for p in only or ())}
        found = super().discover(strict and self._is_strict and not named)
        found.blocks.extend(
            MatrixBlock(name, [Matrix(self._loose, name)], self.settings)
            for name, parameter in self._loose.items()
            if is_matrix(parameter) and (only is None or name in named)
        )
        return found

    def named_parameters(self) -> Iterable[tuple[str, Tensor]]:
        return [*super().named_parameters(), *self._loose.items()]


def given_names(groups: list[Group]) -> dict[Tensor, str]:
    """The names that the parameters came with, or else their positions."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    names = [without_wrappers(name) for group in groups for name in group.get("param_names", ())]
    if len(set(names)) != len(parameters):
        names = list(map(str, range(len(parameters))))
    found: dict[Tensor, str] = {}
    for parameter, name in zip(parameters, names, strict=True):
        found.setdefault(parameter, name)
    return found


def _matches(name: str, pattern: object) -> bool:
    return isinstance(pattern, str) and fnmatchcase(name, pattern)
