"""The states of `eps="auto"`, which change a gradient's direction and keep its length.

Each layer's gradient is rotated into the eigenbasis of its Kronecker factors, divided by the
square root of the curvature along each direction, and rotated back. Three choices make that safe
in front of an optimiser whose rate was tuned without it:

- The curvature is scaled to a mean of 1 before it is damped, and the result is scaled to the norm
  of the raw gradient. So neither the loss's scale nor the number of examples matters.
- The square root evens out the directions without favouring the flattest, whose gradient is mostly
  noise. The full inverse makes SGD diverge at its tuned rate.
- The first steps are left as they are, and the exponent then rises from 0. A new net's gradient is
  large and lies almost wholly in a few directions. Moving that length elsewhere can saturate a
  layer for good, or make SGD diverge.
"""

import torch
from torch import Tensor

from ekfac.linalg.eigenbasis import Basis, basis_columns, first_vectors
from ekfac.linalg.kronecker import Decomposer, diagonal_of
from ekfac.linalg.precision import min_norm
from ekfac.precondition.states.base import BaseState
from ekfac.statistics.batch import Batch

LONGEST_GAP = 64  # The most steps between two refreshes, unless the user sets `update_freq`.
_DAMPING = 0.1  # The damping is this fraction of the mean curvature.
_POWER = 0.5
_PLAIN_STEPS, _RAMP_STEPS = 25, 25
_VARIANCE_DECAY = 0.6  # The weight that KFAC's old variances keep at a refresh.
_TABLE_DECAY = 0.95  # The weight that EKFAC's old second moments keep in a step.
_ROUNDING = 16  # An entry counts as zero below this many roundings of the root mean square.
_SIDES = ("input", "output")
_BASIS_TENSORS = ("input_vectors", "input_factor", "output_vectors", "output_factor")


class AutomaticState(BaseState):
    """The eigenbasis and the solve, which both methods share. A subclass gives the curvature.

    A side's `vectors` and `factor` are those of `Basis`. A diagonal side has neither.
    """

    @classmethod
    def for_norm_layers(cls) -> type[BaseState]:
        return AutomaticNormState

    def layout(self) -> dict[str, tuple[int, ...]]:
        layout: dict[str, tuple[int, ...]] = {}
        sizes = self.shape.input_factor, self.shape.output_factor
        for side, (groups, width, *is_dense) in zip(_SIDES, sizes, strict=True):
            if is_dense:
                vectors, kept = basis_columns(width)
                layout[f"{side}_vectors"] = groups, width, vectors
                layout[f"{side}_factor"] = groups, width, kept
        return layout

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self.until_step_ends.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        # The work is done on copies, so that a failure leaves the last good state as it is.
        tensors = {name: tensor.clone() for name, tensor in self.tensors.items()}
        if not self.layer_data.ready:
            tensors = self._first_tensors(like=self.until_step_ends["input"])
        bases = _bases(tensors)
        for side in _SIDES:
            factor = self.until_step_ends[side]
            trace = (
                diagonal_of(factor).sum(1, keepdim=True).clamp(min=torch.finfo(factor.dtype).tiny)
            )
            if basis := bases.get(side):
                basis.factor.addcdiv_(basis.leading_columns(factor), trace[:, None])
                decomposer.failed |= not basis.refresh(self._carried(tensors, side))
            self._learn_side(tensors, side, factor, trace)
        return tensors

    def solve(self, gradient: Tensor) -> Tensor | None:
        if not self._power:
            return None
        rotated, norm = self.until_step_ends.pop("rotated", None) or self._rotated(gradient)
        result = self._rotated_back(self._scaled(rotated, -self._power))
        # Rotating leaks a little into dead units' weights, and Adam would make full steps of it.
        rounding = (
            _ROUNDING * torch.finfo(norm.dtype).eps / (gradient.numel() / norm.numel()) ** 0.5
        )
        result.mul_(gradient.abs().gt_(rounding * norm))
        return result.mul_(norm / _floored(self._norm(result)))

    def undo(self, result: Tensor) -> Tensor:
        """Returns the gradient that `solve` turns into this result, apart from masked entries."""
        rotated, norm = self._rotated(result)
        gradient = self._rotated_back(self._scaled(rotated, self._power))
        return gradient.mul_(norm / _floored(self._norm(gradient)))

    @property
    def _power(self) -> float:
        """The exponent of the curvature at this step, which ramps up from 0 to 0.5."""
        return _POWER * min(max(self.layer_data.steps() - _PLAIN_STEPS, 0) / _RAMP_STEPS, 1)

    def _norm(self, matrix: Tensor) -> Tensor:
        """Returns each group's norm, (group, 1, 1). In a stack, groups belong to several layers."""
        norm: Tensor = torch.linalg.vector_norm(matrix, dim=(1, 2), keepdim=True)
        return norm

    def _rotated(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a copy of the gradient in the eigenbasis, at unit norm, and its own norm."""
        norm = self._norm(gradient)
        rotated = gradient / _floored(norm)
        for basis in _bases(self.tensors).values():
            rotated = basis.rotate(rotated)
        return rotated, norm

    def _rotated_back(self, rotated: Tensor) -> Tensor:
        for basis in _bases(self.tensors).values():
            rotated = basis.rotate(rotated, back=True)
        return rotated

    def _first_tensors(self, like: Tensor) -> dict[str, Tensor]:
        """Returns a state with equal curvature in all directions, which changes no gradient."""
        tensors = {name: like.new_ones(sizes) for name, sizes in self.layout().items()}
        for basis in _bases(tensors).values():
            basis.vectors.copy_(first_vectors(basis.vectors.shape[1], like.dtype))
            basis.factor.zero_()
        return tensors

    def _carried(self, tensors: dict[str, Tensor], side: str) -> Tensor:
        """Returns the second moments that have to follow this side to its new basis."""
        raise NotImplementedError

    def _learn_side(
        self, tensors: dict[str, Tensor], side: str, factor: Tensor, trace: Tensor
    ) -> None:
        """Updates from a batch's factor, once the side has its new basis. `trace` is (group, 1)."""

    def _scaled(self, rotated: Tensor, power: float) -> Tensor:
        """Multiplies in place by this power of the damped curvature."""
        raise NotImplementedError


class AutomaticKFACState(AutomaticState):
    """Takes the curvature as a product of the two factors' variances in the eigenbasis.

    Each side's `values`, (group, n), are a running average of those, with a mean of 1. They are
    the eigenvalues along the directions that are eigenvectors.
    """

    decomposed = (*_BASIS_TENSORS, "input_values", "output_values")
    stackable = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        groups, outputs, inputs = self.shape.matrix
        values = {"input_values": (groups, inputs), "output_values": (groups, outputs)}
        return super().layout() | values

    def _carried(self, tensors: dict[str, Tensor], side: str) -> Tensor:
        return tensors[f"{side}_values"].unsqueeze(1 if side == "input" else 2)

    def _learn_side(
        self, tensors: dict[str, Tensor], side: str, factor: Tensor, trace: Tensor
    ) -> None:
        basis = _bases(tensors).get(side)
        variances = basis.variances(factor) if basis else factor
        relative = variances.clamp(min=0) / trace * factor.shape[1]
        tensors[f"{side}_values"].lerp_(relative, 1 - _VARIANCE_DECAY)

    def _scaled(self, rotated: Tensor, power: float) -> Tensor:
        for side in _SIDES:
            rotated.mul_((self._carried(self.tensors, side) + _DAMPING).pow_(power))
        return rotated


class AutomaticEKFACState(AutomaticState):
    """Takes the curvature from the gradients themselves, with one value for each direction.

    The tensor `table`, (group, output, input), holds the damped second moments. It is a running
    average of the squared rotated gradient, which is first scaled to a mean square of 1. At a
    refresh it is carried over to the new basis.
    """

    decomposed = (*_BASIS_TENSORS, "table")
    observed = ("table",)
    stackable = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        return super().layout() | {"table": self.shape.matrix}

    def wants_gradients(self) -> bool:
        return True

    def observe_gradient(self, gradient: Tensor, weight: float) -> None:
        rotated, norm = self.until_step_ends["rotated"] = self._rotated(gradient)
        table, fraction = self.tensors["table"], 1 - _TABLE_DECAY
        # With the damping included, no entry decays to subnormal numbers, which are slow.
        table.lerp_(table.new_full((), _DAMPING), fraction)
        table.addcmul_(rotated, rotated, value=fraction * (rotated.numel() / norm.numel()))

    def _carried(self, tensors: dict[str, Tensor], side: str) -> Tensor:
        return tensors["table"]

    def _scaled(self, rotated: Tensor, power: float) -> Tensor:
        return rotated.mul_(self.tensors["table"].pow(power))


class AutomaticNormState(AutomaticEKFACState):
    """The second moments of a norm layer, which need no basis.

    Each feature is a group of its own here. So the norm is kept for the layer as a whole, and
    layers cannot be stacked.
    """

    def _norm(self, matrix: Tensor) -> Tensor:
        norm: Tensor = torch.linalg.vector_norm(matrix)
        return norm


def _bases(tensors: dict[str, Tensor]) -> dict[str, Basis]:
    """Returns the bases of the dense sides. They share the tensors."""
    return {
        side: Basis(tensors[f"{side}_vectors"], tensors[f"{side}_factor"], side == "output")
        for side in _SIDES
        if f"{side}_vectors" in tensors
    }


def _floored(norm: Tensor) -> Tensor:
    """Makes a norm safe to divide by, so that a gradient of zero stays zero."""
    return norm.clamp(min=min_norm(norm.dtype))
