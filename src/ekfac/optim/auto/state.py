"""AutoKFAC's state: the eigenbases of running factors, and a table of second moments."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from ekfac.capture.batch import Batch
from ekfac.linalg import subspace
from ekfac.linalg.decomposer import Decomposer, compose
from ekfac.linalg.kronecker import Spectrum, diagonal_of
from ekfac.linalg.newton_schulz import resize
from ekfac.linalg.products import fastest_dtype
from ekfac.optim.auto.direction import Frame, average_squares, even_out
from ekfac.states.base import BaseState

_GROUP_AXIS = -3
_AXES = {"input": -1, "output": -2}  # of a gradient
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

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout: dict[str, tuple[int, ...]] = {}
        table = list(self.shape.matrix)
        factors = {"input": self.shape.input_factor, "output": self.shape.output_factor}
        for side, (groups, width, *dense) in factors.items():
            if dense:
                kept = _kept_directions(width)
                layout[f"{side}_values"] = (groups, kept)
                layout[f"{side}_basis"] = (groups, width, kept)
                table[_AXES[side]] += kept if kept < width else 0
        return {"table": tuple(table)} | layout

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self.until_step_ends["factors"] = measured
        if "table" not in self.tensors:
            self.tensors["table"] = measured["input"].new_zeros(self.layout()["table"])

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        # The table stays: both bases are sorted by eigenvalue, so an entry keeps its rank.
        # Projecting it onto the new basis blurs it, and trained more slowly.
        result: dict[str, Tensor] = {}
        for side, factor in self.until_step_ends["factors"].items():
            if factor.ndim == 3:  # the table scales a diagonal side by itself
                values, basis = self._eigen(side, _normalise(factor), decomposer)
                assert basis is not None
                result |= {f"{side}_values": values, f"{side}_basis": basis}
        return result

    def _eigen(
        self, side: str, factor: Tensor, decomposer: Decomposer
    ) -> tuple[Tensor, Tensor | None]:
        old = self.tensors.get(f"{side}_basis")
        if old is not None:
            factor.lerp_(compose(self.tensors[f"{side}_values"], old), _FACTOR_MEMORY)
        width = factor.shape[-1]
        if (kept := _kept_directions(width)) == width:
            return decomposer.eigen(factor)
        guess = subspace.first_guess(factor, kept) if old is None else old
        return subspace.refine(factor, guess, decomposer)

    @classmethod
    def directions(
        cls, states: Sequence[Self], momenta: Sequence[Tensor], steps: int, size: float
    ) -> Sequence[Tensor]:
        """Each layer's update, with a root mean square of `size`. The momenta enter the tables.

        Several layers must be alike and have no groups. They are stacked on the group axis,
        because for a small layer the calls cost more than the arithmetic.
        """
        first, momentum = states[0], _stack(momenta)
        one_layer = list(range(-momentum.ndim, 0))  # the axes that a layer spans
        if len(states) > 1:
            one_layer.remove(_GROUP_AXIS)
        if not first.life.ready:
            return resize(momentum.clone(), size, one_layer).chunk(len(states), _GROUP_AXIS)
        dtype = first.settings.matmul_dtype or fastest_dtype(momentum)
        frame = _frame(states, dtype)
        rotated = frame.enter(momentum)
        table = average_squares(frame.spectrum.values, rotated, steps)
        if len(states) > 1:
            for state, part in zip(states, table.split(1, _GROUP_AXIS), strict=True):
                state.tensors["table"].copy_(part)
        update = frame.leave(even_out(rotated, table, one_layer, dtype), size, one_layer)
        return update.chunk(len(states), _GROUP_AXIS)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), _GROUP_AXIS)


def _frame(states: Sequence[AutoState], dtype: torch.dtype) -> Frame:
    whole, leading = {}, {}
    for side, axis in _AXES.items():
        name = f"{side}_basis"
        if name not in states[0].tensors:
            continue
        width, kept = states[0].tensors[name].shape[-2:]
        if kept < width:
            leading[axis] = _stack([state.tensors[name] for state in states])
        else:
            operands = (state.matmul_operand(name, dtype) for state in states)
            whole[side] = _stack([basis for basis in operands if basis is not None])
    table = _stack([state.tensors["table"] for state in states])
    spectrum = Spectrum(whole.get("input"), whole.get("output"), table)
    return Frame(spectrum, leading, states[0].shape.kernel)


def _kept_directions(width: int) -> int:
    return width if width <= _WIDEST_WHOLE_BASIS else max(width // 16, 32)


def _normalise(factor: Tensor) -> Tensor:
    """With a mean eigenvalue of 1, neither a loss's scale nor a GradScaler's matters."""
    mean = diagonal_of(factor).mean(-1).clamp_(min=torch.finfo(factor.dtype).tiny)
    factor = factor / mean[:, None, None]
    diagonal_of(factor).add_(torch.linspace(0, _TIE_BREAK, factor.shape[-1]).to(factor))
    return factor
