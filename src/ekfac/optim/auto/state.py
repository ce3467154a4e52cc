"""AutoKFAC's state: the eigenvalues and eigenvectors of running factors."""

import torch
from torch import Tensor

from ekfac.capture.batch import Batch
from ekfac.linalg import subspace
from ekfac.linalg.decomposer import Decomposer
from ekfac.linalg.kronecker import diagonal_of
from ekfac.linalg.powers import Power, rebuild
from ekfac.states.base import BaseState

# On a wider side the leading directions give nearly all that the whole basis would, for a small
# part of the products and no large decomposition.
_WIDEST_WHOLE_BASIS = 300
_FACTOR_MEMORY = 0.6  # the weight of the old factor at a refresh
# Added along a wide factor's diagonal, as a share of its mean eigenvalue. It splits repeated
# eigenvalues, so that which directions lead depends on the data and not on rounding.
_TIE_BREAK = 1e-4


class AutoState(BaseState):
    """Keeps no factors: their eigenvalues and bases are the running average."""

    decomposed = ("input_values", "input_basis", "output_values", "output_basis")
    stackable = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout: dict[str, tuple[int, ...]] = {}
        factors = {"input": self.shape.input_factor, "output": self.shape.output_factor}
        for side, (groups, width, *dense) in factors.items():
            kept = _kept_directions(width) if dense else width
            layout[f"{side}_values"] = (groups, kept)
            if dense:
                layout[f"{side}_basis"] = (groups, width, kept)
        return layout

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self.until_step_ends.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        result: dict[str, Tensor] = {}
        for side, factor in self.until_step_ends.items():
            values, basis = self._eigen(side, _normalise(factor), decomposer)
            result[f"{side}_values"] = values
            if basis is not None:
                result[f"{side}_basis"] = basis
        return result

    def _eigen(
        self, side: str, factor: Tensor, decomposer: Decomposer
    ) -> tuple[Tensor, Tensor | None]:
        old = self.tensors.get(f"{side}_basis")
        if self.life.ready:
            factor.lerp_(rebuild(self.tensors[f"{side}_values"], old), _FACTOR_MEMORY)
        width = factor.shape[-1]
        if factor.ndim == 2 or (kept := _kept_directions(width)) == width:
            return decomposer.eigen(factor)
        diagonal_of(factor).add_(torch.linspace(0, _TIE_BREAK, width, out=factor.new_empty(width)))
        guess = subspace.first_guess(factor, kept) if old is None else old
        return subspace.refine(factor, guess, decomposer)

    def power(self, side: str, exponent: float, damping: float) -> Power:
        """A power of one side's factor, which is kept until the next refresh."""
        kept = self.until_refresh.get(side)
        if kept is None or kept[0] != (exponent, damping):
            values, basis = self.tensors[f"{side}_values"], self.tensors.get(f"{side}_basis")
            kept = (exponent, damping), Power.of(values, basis, exponent, damping)
            self.until_refresh[side] = kept
        return kept[1]


def _kept_directions(width: int) -> int:
    return width if width <= _WIDEST_WHOLE_BASIS else max(width // 16, 32)


def _normalise(factor: Tensor) -> Tensor:
    """With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters."""
    mean = diagonal_of(factor).mean(-1).clamp_(min=torch.finfo(factor.dtype).tiny)
    return factor / mean.view(-1, *[1] * (factor.ndim - 1))
