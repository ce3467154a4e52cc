"""Weights that no hook can watch, whose factors come from their gradient."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac.layers.base import Description, LinearMap, Placement

# With no module to ask, a last axis up to this long is taken for a kernel.
_LONGEST_KERNEL = 7


class Matrix(LinearMap):
    """A parameter as (outputs, all other axes), or as a stack of experts (expert, out, in).

    Args:
        table: Where it is found by its name: a module's parameters, or an optimiser's.
        is_kernel: Whether it belongs to a convolution. None if that is not known.
    """

    def __init__(
        self,
        table: Mapping[str, Any],
        name: str,
        module: nn.Module | None = None,
        is_kernel: bool | None = None,
    ) -> None:
        self._table, self._name, self._is_kernel = table, name, is_kernel
        super().__init__(module, Placement())

    @property
    def weight(self) -> Any:
        # A scripted module's table has no `get`.
        return self._table[self._name] if self._name in self._table else None  # noqa: SIM401

    @property
    def bias(self) -> None:
        return None

    def describe(self) -> Description:
        sizes, is_kernel = self.weight.shape, self._is_kernel
        is_kernel = sizes[-1] <= _LONGEST_KERNEL if is_kernel is None else is_kernel
        stacked = len(sizes) == 3 and not is_kernel
        return Description(
            weight=self._name, groups=sizes[0] if stacked else 1, stacked=stacked, watched=False
        )


def is_matrix(parameter: Tensor) -> bool:
    """Gains and tokens of shape (1, 1, n) or (n, 1, 1) are vectors in disguise."""
    if is_lazy(parameter) or not parameter.is_floating_point() or not parameter.numel():
        return False
    return sum(size > 1 for size in parameter.shape) >= 2
