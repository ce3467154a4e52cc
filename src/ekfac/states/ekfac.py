"""EKFAC: the Kronecker eigenbasis, with a scale of its own for each direction."""

from dataclasses import replace

from torch import Tensor

from ekfac.factor import Spectrum
from ekfac.linalg import Decomposer
from ekfac.states.base import BaseState
from ekfac.statistics.batch import Batch


class EKFACState(BaseState):
    """A layer's Kronecker eigenbasis and its table of second moments.

    With groups, each tensor has a leading group axis. A diagonal side has no basis.
    """

    decomposed = ("input_basis", "output_basis", "table")

    @property
    def kfe_x(self) -> Tensor | None:
        """The eigenvectors of the input factor, as columns."""
        return self._shown("input_basis")

    @property
    def kfe_gy(self) -> Tensor | None:
        """The eigenvectors of the output factor, as columns."""
        return self._shown("output_basis")

    @property
    def m2(self) -> Tensor | None:
        """The table, (out, in). Under SUA it is (out, channels, *kernel)."""
        table = self.tensors.get("table")
        if table is not None and self.shape.sua:
            table = table.movedim(0, -1).unflatten(-1, self.shape.kernel)
        return None if table is None else table.squeeze(0)

    def layout(self) -> dict[str, tuple[int, ...]]:
        bases = {"input_basis": self.shape.input_factor, "output_basis": self.shape.output_factor}
        dense = {name: sizes for name, sizes in bases.items() if len(sizes) == 3}
        return dense | {"table": self.shape.matrix}

    def wants_statistics(self, stats_step: bool) -> bool:
        return stats_step and not self.settings.ra

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return {"table": batch.squared_gradients()} if self.shape.elementwise else batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self._factors = measured

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        assert self._positions is not None
        if self.shape.elementwise:
            return self._factors
        inputs, outputs = self._factors["input"], self._factors["output"]
        spectrum = Spectrum.of_product(inputs, outputs, self._positions, decomposer)
        tensors = {
            "input_basis": spectrum.input_basis,
            "output_basis": spectrum.output_basis,
            "table": spectrum.values.expand(self.shape.matrix).contiguous(),
        }
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def solve(self, gradient: Tensor) -> Tensor:
        return self._advance(gradient, weight=0)

    @property
    def _counts_examples(self) -> bool:
        return self.settings.ra

    def _wants_factors(self, refresh: bool) -> bool:
        return refresh

    def _wants_table(self) -> bool:
        return not self.settings.ra

    def _measure_table(self, batch: Batch, prepare: bool = False) -> Tensor:
        # The table rotates the rows anyway, and `.grad` is usually just their product.
        settings = self.settings
        plain = not (settings.likelihood or settings.scaler or settings.matmul_dtype)
        bases = self.tensors.get("input_basis"), self.tensors.get("output_basis")
        table = batch._table(*bases, with_gradient=prepare and plain and batch._rows_are_cheaper)
        self._cache["rotated"] = table.gradient
        return table.total

    def _advance(self, gradient: Tensor, weight: float) -> Tensor:
        input_basis, output_basis = self._operand("input_basis"), self._operand("output_basis")
        spectrum = Spectrum(input_basis, output_basis, self.tensors["table"])
        rotated = self._cache.pop("rotated", None)
        if rotated is None or not spectrum.rotates_to(gradient, rotated):
            rotated = spectrum.rotate(gradient)
        if weight and self.settings.ra:
            # Here alpha weighs the old average, as in the libraries that users come from.
            alpha = self.settings.alpha
            spectrum.values.mul_(alpha).addcmul_(rotated, rotated, value=(1 - alpha) * weight)
        return spectrum.rotate_back(rotated / (spectrum.values + self.settings.eps))

    def _fisher(self, decomposer: Decomposer) -> Spectrum:
        tensors = self.tensors
        return Spectrum(tensors.get("input_basis"), tensors.get("output_basis"), tensors["table"])

    def _inverse(self, decomposer: Decomposer) -> Spectrum:
        fisher = self._fisher(decomposer)
        return replace(fisher, values=(fisher.values + self.settings.eps).reciprocal())
