"""Which parameters are matrices: in a net, or among parameters that were given without one."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import Tensor, nn

from ekfac.layers.block import Block
from ekfac.layers.discovery import Found, module_of, without_wrappers
from ekfac.layers.index import BlockIndex, LayerIndex
from ekfac.layers.matrix import Matrix, is_matrix
from ekfac.optim.groups import Group
from ekfac.options import Settings

# A vocabulary's side costs far more to measure than it gains in steps. The limit is the patch of
# a 3 × 3 kernel on 512 channels.
_WIDEST_LOPSIDED = 4608


@dataclass(eq=False)
class MatrixBlock(Block):
    """A weight alone. Where its calls cannot be used, its factors come from its gradient."""

    in_a_group: bool = True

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
        for name, parameter in self.net.named_parameters():
            module = module_of(name, modules)
            is_table = hasattr(module, "num_embeddings")
            if id(parameter) not in found.settled and is_matrix(parameter) and not is_table:
                path, _, attribute = name.rpartition(".")
                says_nothing = not path and type(module) is nn.Module
                is_kernel = None if says_nothing else hasattr(module, "kernel_size")
                layer = Matrix(modules[path]._parameters, attribute, modules[path], is_kernel)
                found.blocks.append(MatrixBlock(without_wrappers(name), [layer], self.settings))
        return found


class BareIndex(BlockIndex):
    """The matrices in an optimiser's groups, under their names or else their positions."""

    def __init__(self, groups: list[Group], settings: Settings) -> None:
        super().__init__()
        self._settings, self._table = settings, dict[str, Tensor]()
        self.hold(groups)
        self.follow()
        for pattern in settings.only or ():
            if not any(_matches(name, pattern) for name in self._table):
                raise ValueError(f"only={pattern!r} matches no parameter: give the net itself")

    def hold(self, groups: list[Group]) -> None:
        parameters = [parameter for group in groups for parameter in group["params"]]
        names = [name for group in groups for name in group.get("param_names", ())]
        if len(set(names)) != len(parameters):
            names = list(map(str, range(len(parameters))))
        self._table.clear()
        self._table.update(zip(names, parameters, strict=True))
        self._is_followed = False

    def follow(self, in_forward: bool = False) -> bool:
        if self._is_followed:
            return False
        self._is_followed, self.revision = True, self.revision + 1
        self.take(
            MatrixBlock(without_wrappers(name), [Matrix(self._table, name)], self._settings)
            for name, parameter in self.named_parameters()
            if is_matrix(parameter) and self._is_named(name)
        )
        return True

    def _is_named(self, name: str) -> bool:
        only = self._settings.only
        return only is None or any(_matches(name, pattern) for pattern in only)

    def named_parameters(self) -> Iterable[tuple[str, Tensor]]:
        names = {parameter: name for name, parameter in reversed(self._table.items())}
        return [(name, p) for name, p in self._table.items() if names[p] == name]

    def skipped(self) -> dict[str, str]:
        covered = {block.weight for block in self.blocks}
        return {
            name: "it is not a matrix" if self._is_named(name) else "only= does not name it"
            for name, parameter in self.named_parameters()
            if parameter.requires_grad and parameter not in covered
        }


def _matches(name: str, pattern: object) -> bool:
    return isinstance(pattern, str) and fnmatchcase(name, pattern)
