"""The interface of a method."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from ekfac.factor import Spectrum
from ekfac.linalg import Decomposer
from ekfac.options import Settings
from ekfac.shape import Shape
from ekfac.statistics.batch import Batch


class BaseState:
    """What a preconditioner keeps for one layer. As it stands, it only records.

    A new method is a subclass, passed to `BaseKFAC` as `state_type`. It declares its tensors
    in `layout`, takes statistics in `measure` and uses them in `solve`. Hooks, accumulation,
    bad batches, ranks and checkpoints are the library's business.

    Attributes:
        tensors: The tensors that `layout` declares, once they have been made.
        shape: The layer's sizes: `matrix` is the shape of a gradient, (group, output, input),
            and `input_factor` and `output_factor` those of the Kronecker factors.
        settings: The preconditioner's present options, such as `settings.eps`.
        decomposed: The names of the tensors that `decompose` returns. Set it on the class.
    """

    decomposed: ClassVar[tuple[str, ...]] = ()

    shape: Shape
    settings: Settings

    def __init__(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self._positions: float | None = None
        self._ready = False
        self._sound = False  # whether the decomposition is a real one, not the diagonal
        self._factors: dict[str, Tensor] = {}  # those that are held only during a refresh
        self._cache: dict[str, Any] = {}  # whatever is derived from the decomposition
        self._latest: Callable[[], tuple[Tensor, Tensor, float, float] | None] = lambda: None

    @property
    def x(self) -> Tensor | None:
        """The latest pass's input. It is there between backward and `step()`, if recorded."""
        latest = self._latest()
        return None if latest is None else latest[0]

    @property
    def gy(self) -> Tensor | None:
        """The gradient of each example's own loss at the output, for the same pass as `x`."""
        latest = self._latest()
        return None if latest is None else latest[1] * latest[2]

    @property
    def num_locations(self) -> float | None:
        """The number of positions in an example: yh * yw for a 2-D convolution."""
        latest = self._latest()
        positions = self._positions if latest is None else latest[3]
        return int(positions) if positions and positions % 1 == 0 else positions

    def layout(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that is kept and saved."""
        return {}

    def wants_statistics(self, stats_step: bool) -> bool:
        """Whether to measure on a step without a refresh. `stats_step` follows `stats_freq`."""
        return False

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """New tensors of statistics. They are added up over the ranks, and passed to `fold`."""
        return {}

    def fold(self, measured: dict[str, Tensor]) -> None:
        """Takes in a batch's statistics. By default they replace the tensors of those names."""
        self.tensors.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        """The costly work of a refresh, which one rank does for all.

        `decomposer.inverse(factor, damping)` and `decomposer.eigen(factor)` are checked. If
        one fails, the result is dropped in favour of the last good one.
        """
        return {}

    def solve(self, gradient: Tensor) -> Tensor | None:
        """The preconditioned gradient, or None to leave it. It must not change `gradient`."""
        return None

    # The rest is for the built-in methods, and may change between releases.

    _ignores_scale: ClassVar[bool] = False  # whether a loss scale drops out of the result

    @classmethod
    def _for_elementwise(cls) -> "type[BaseState]":
        """The state to use for a norm layer, whose Fisher block is diagonal."""
        return cls

    @property
    def _counts_examples(self) -> bool:
        return False

    def _wants_factors(self, refresh: bool) -> bool:
        return True

    def _wants_table(self) -> bool:
        return False

    def _end_refresh(self) -> None:
        self._factors, self._cache = {}, {}

    def _measure_table(self, batch: Batch, prepare: bool = False) -> Tensor:
        """Statistics in the basis, taken after any refresh. `prepare` may keep work for `solve`."""
        raise NotImplementedError

    def _advance(self, gradient: Tensor, weight: float) -> Tensor | None:
        """`solve`, for a method that also learns from `weight` times the squared gradient."""
        return self.solve(gradient)

    def _fisher(self, decomposer: Decomposer) -> Spectrum:
        raise TypeError(f"{type(self).__name__} has no Fisher matrix: use KFAC or EKFAC")

    def _inverse(self, decomposer: Decomposer) -> Spectrum:
        """The matrix that `solve` multiplies by."""
        raise TypeError(f"{type(self).__name__} cannot shape noise: use KFAC or EKFAC")

    def _operand(self, name: str, dtype: torch.dtype | None = None) -> Tensor | None:
        """A decomposed tensor, in the precision of the per-step products."""
        tensor, dtype = self.tensors.get(name), dtype or self.settings.matmul_dtype
        if dtype is None or tensor is None or tensor.ndim == 2:
            return tensor
        if name not in self._cache:
            self._cache[name] = tensor.to(dtype)
        return self._cache[name]

    def _shown(self, name: str) -> Tensor | None:
        """A tensor as users see it, with a group axis only if there are several groups."""
        tensor = self.tensors.get(name)
        return None if tensor is None else tensor.squeeze(0)

    def _move(self, device: torch.device, dtype: torch.dtype) -> None:
        for name, tensor in self.tensors.items():
            if tensor.device != device or tensor.dtype != dtype:
                self.tensors[name] = tensor.to(device, dtype)
                self._cache.clear()

    def _forget(self) -> None:
        self.tensors, self._positions, self._cache = {}, None, {}
        self._ready = self._sound = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_latest": type(None)}
