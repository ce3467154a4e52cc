"""AutoKFAC's state: the eigenbases of running factors, and a table of second moments."""

import torch
from torch import Tensor

from ekfac import leading
from ekfac.factor import diagonal_of
from ekfac.linalg import Decomposer, compose
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch

AXES = {"input": -1, "output": -2}  # of a gradient
# 256 features and a bias. On a wider side the leading directions give nearly all that the
# whole basis would, for an eighth to a quarter of the products and no large decomposition.
_WIDEST_WHOLE_BASIS = 257
_FACTOR_MEMORY = 0.6  # the weight of the old factor at a refresh
# Added along a factor's diagonal, as a share of its mean eigenvalue. It splits repeated
# eigenvalues, so that the basis depends on the data and not on rounding.
_TIE_BREAK = 1e-4


class AutoState(BaseState):
    """Keeps no factors: their eigenvalues and bases are the running average."""

    decomposed = ("input_values", "input_basis", "output_values", "output_basis")
    _ignores_scale = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout: dict[str, tuple[int, ...]] = {}
        table = list(self.shape.matrix)
        factors = {"input": self.shape.input_factor, "output": self.shape.output_factor}
        for side, (groups, width, *dense) in factors.items():
            if dense:
                kept = _kept_directions(width)
                layout[f"{side}_values"] = (groups, kept)
                layout[f"{side}_basis"] = (groups, width, kept)
                table[AXES[side]] += kept if kept < width else 0
        return {"table": tuple(table)} | layout

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self._factors = measured
        if "table" not in self.tensors:
            self.tensors["table"] = measured["input"].new_zeros(self.layout()["table"])

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        # The table stays: both bases are sorted by eigenvalue, so an entry keeps its rank.
        # Projecting it onto the new basis blurs it, and trained more slowly.
        result: dict[str, Tensor] = {}
        for side, factor in self._factors.items():
            if factor.ndim == 3:  # the table scales a diagonal side by itself
                values, basis = self._eigen(side, _normalise(factor), decomposer)
                assert basis is not None
                result |= {f"{side}_values": values, f"{side}_basis": basis}
        return result

    def _eigen(
        self, side: str, factor: Tensor, decomposer: Decomposer
    ) -> tuple[Tensor, Tensor | None]:
        old = self.tensors[f"{side}_basis"] if self._ready else None
        if old is not None:
            factor.lerp_(compose(self.tensors[f"{side}_values"], old), _FACTOR_MEMORY)
        width = factor.shape[-1]
        if (kept := _kept_directions(width)) == width:
            return decomposer.eigen(factor)
        guess = leading.first_guess(factor, kept) if old is None else old
        return leading.refine(factor, guess, decomposer)


def _kept_directions(width: int) -> int:
    return width if width <= _WIDEST_WHOLE_BASIS else max(width // 16, 32)


def _normalise(factor: Tensor) -> Tensor:
    """With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters."""
    mean = diagonal_of(factor).mean(-1).clamp_(min=torch.finfo(factor.dtype).tiny)
    factor = factor / mean[:, None, None]
    diagonal_of(factor).add_(torch.linspace(0, _TIE_BREAK, factor.shape[-1]).to(factor))
    return factor
