"""K-FAC: the inverse of each damped Kronecker factor."""

import torch
from torch import Tensor

from ekfac.factor import Spectrum, diagonal_of, sandwich
from ekfac.linalg import Decomposer
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch


class _RunningState(BaseState):
    """Statistics that are running averages, in which `alpha` weighs the new batch."""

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

    @property
    def xxt(self) -> Tensor | None:
        """The input factor A, with a last row and column for a trained bias."""
        return self._shown("input")

    @property
    def ggt(self) -> Tensor | None:
        """The output factor G."""
        return self._shown("output")

    @property
    def ixxt(self) -> Tensor | None:
        """The inverse of the damped A, as of the last refresh."""
        return self._shown("input_inverse")

    @property
    def iggt(self) -> Tensor | None:
        """The inverse of the damped G, as of the last refresh."""
        return self._shown("output_inverse")

    def layout(self) -> dict[str, tuple[int, ...]]:
        sides = {"input": self.shape.input_factor, "output": self.shape.output_factor}
        return sides | {f"{side}_inverse": sizes for side, sizes in sides.items()}

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return batch.factors()

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        assert self._positions is not None
        inputs, outputs = self.tensors["input"], self.tensors["output"]
        pi = inputs.new_ones(len(inputs))
        if self.settings.pi:
            pi = diagonal_of(inputs).mean(1).sqrt() / diagonal_of(outputs).mean(1).sqrt()
            pi = torch.where(pi.isfinite() & (pi > 0), pi, 1)
        damping = (self.settings.eps / self._positions) ** 0.5
        return {
            "input_inverse": decomposer.inverse(inputs, damping * pi),
            "output_inverse": decomposer.inverse(outputs, damping / pi),
        }

    def solve(self, gradient: Tensor) -> Tensor:
        assert self._positions is not None
        result = sandwich(self._operand("output_inverse"), gradient, self._operand("input_inverse"))
        return result if self._positions == 1 else result.div_(self._positions)

    @classmethod
    def _for_elementwise(cls) -> type[BaseState]:
        return DiagonalState

    def _fisher(self, decomposer: Decomposer) -> Spectrum:
        assert self._positions is not None
        inputs, outputs = self.tensors["input"], self.tensors["output"]
        return Spectrum.of_product(inputs, outputs, self._positions, decomposer)

    def _inverse(self, decomposer: Decomposer) -> Spectrum:
        assert self._positions is not None
        if "inverse" not in self._cache:
            inputs, outputs = (self.tensors[name] for name in self.decomposed)
            self._cache["inverse"] = Spectrum.of_product(inputs, outputs, 1, decomposer)
        inverse = self._cache["inverse"]
        return Spectrum(inverse.input_basis, inverse.output_basis, inverse.values / self._positions)


class DiagonalState(_RunningState):
    """K-FAC's schedule on a block that is diagonal."""

    decomposed = ("inverse",)

    def layout(self) -> dict[str, tuple[int, ...]]:
        return dict.fromkeys(("table", "inverse"), self.shape.matrix)

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return {"table": batch.squared_gradients()}

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        return {"inverse": (self.tensors["table"] + self.settings.eps).reciprocal()}

    def solve(self, gradient: Tensor) -> Tensor:
        return gradient * self.tensors["inverse"]

    def _fisher(self, decomposer: Decomposer) -> Spectrum:
        return Spectrum(None, None, self.tensors["table"])

    def _inverse(self, decomposer: Decomposer) -> Spectrum:
        return Spectrum(None, None, self.tensors["inverse"])
