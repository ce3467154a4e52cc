"""K-FAC (Martens and Grosse 2015): the inverse of each damped Kronecker factor.

With T positions for each example and λ = eps / T, a gradient W of shape (output, input) becomes

    (G + √λ / π I)⁻¹ W (A + √λ π I)⁻¹ / T

π is 1, or with `pi=True` the square root of the ratio of A's mean eigenvalue to G's.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ekfac.linalg.kronecker import Decomposer, Spectrum, diagonal_of, sandwich, without_single_group
from ekfac.precondition.states.base import BaseState, FisherState
from ekfac.statistics.batch import Batch


class _RunningState(FisherState):
    """A state whose statistics are running averages, in which `alpha` weighs the new batch."""

    def wants_statistics(self, stats_step: bool) -> bool:
        return stats_step and self.settings.alpha < 1

    def fold(self, measured: dict[str, Tensor]) -> None:
        for name, tensor in measured.items():
            if name in self.tensors and self.settings.alpha < 1:
                tensor.lerp_(self.tensors[name], 1 - self.settings.alpha)
            self.tensors[name] = tensor


class KFACState(_RunningState):
    """A layer's Kronecker factors and their damped inverses.

    With groups, each matrix has a leading group axis. A diagonal side is a vector.
    """

    decomposed = ("input_inverse", "output_inverse")
    stackable = True

    @property
    def xxt(self) -> Tensor | None:
        """The input factor A, with a last row and column for a trained bias."""
        return without_single_group(self.tensors.get("input"))

    @property
    def ggt(self) -> Tensor | None:
        """The output factor G."""
        return without_single_group(self.tensors.get("output"))

    @property
    def ixxt(self) -> Tensor | None:
        """The inverse of the damped A, as of the last refresh."""
        return without_single_group(self.tensors.get("input_inverse"))

    @property
    def iggt(self) -> Tensor | None:
        """The inverse of the damped G, as of the last refresh."""
        return without_single_group(self.tensors.get("output_inverse"))

    def layout(self) -> dict[str, tuple[int, ...]]:
        sides = {"input": self.shape.input_factor, "output": self.shape.output_factor}
        return sides | {f"{side}_inverse": sizes for side, sizes in sides.items()}

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        inputs, outputs = self.tensors["input"], self.tensors["output"]
        pi = inputs.new_ones(len(inputs))
        if self.settings.pi:
            pi = diagonal_of(inputs).mean(1).sqrt() / diagonal_of(outputs).mean(1).sqrt()
            pi = torch.where(pi.isfinite() & (pi > 0), pi, 1)
        damping = (self.settings.eps / self.mean_positions) ** 0.5
        return {
            "input_inverse": decomposer.inverse(inputs, damping * pi),
            "output_inverse": decomposer.inverse(outputs, damping / pi),
        }

    def solve(self, gradient: Tensor) -> Tensor:
        result = sandwich(
            self.matmul_operand("output_inverse"), gradient, self.matmul_operand("input_inverse")
        )
        return result if self.mean_positions == 1 else result.div_(self.mean_positions)

    @classmethod
    def for_norm_layers(cls) -> type[BaseState]:
        return DiagonalState

    def fisher_spectrum(self, decomposer: Decomposer) -> Spectrum:
        inputs, outputs = self.tensors["input"], self.tensors["output"]
        return Spectrum.of_product(inputs, outputs, self.mean_positions, decomposer)

    def inverse_spectrum(self, decomposer: Decomposer) -> Spectrum:
        if "inverse" not in self.until_refresh:
            inputs, outputs = (self.tensors[name] for name in self.decomposed)
            self.until_refresh["inverse"] = Spectrum.of_product(inputs, outputs, 1, decomposer)
        inverse = self.until_refresh["inverse"]
        return replace(inverse, values=inverse.values / self.mean_positions)


class DiagonalState(_RunningState):
    """K-FAC's state for a norm layer, whose block is diagonal and is inverted exactly."""

    decomposed = ("inverse",)
    stackable = True

    def layout(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("table", "inverse"), self.shape.matrix)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return {"table": batch.squared_gradients()}

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        return {"inverse": (self.tensors["table"] + self.settings.eps).reciprocal()}

    def solve(self, gradient: Tensor) -> Tensor:
        return gradient * self.tensors["inverse"]

    def fisher_spectrum(self, decomposer: Decomposer) -> Spectrum:
        return Spectrum(None, None, self.tensors["table"])

    def inverse_spectrum(self, decomposer: Decomposer) -> Spectrum:
        return Spectrum(None, None, self.tensors["inverse"])
