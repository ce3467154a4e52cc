"""EKFAC (George et al. 2018): K-FAC's eigenbasis, with a measured scale for each direction.

With Qa and Qg the eigenvectors of the two factors, a gradient W of shape (output, input) becomes

    Qg [(Qgᵀ W Qa) / (S + eps)] Qaᵀ

S, which is saved as "table", holds the second moments. It is the mean over the examples of their
squared gradients in that basis, or with `ra=True` a running average from the batch's gradient. The
bases change only at a refresh, while S is cheap enough to follow every step.
"""

from dataclasses import replace

from torch import Tensor

from ekfac.linalg.kronecker import Decomposer, Spectrum, without_single_group
from ekfac.precondition.states.base import FisherState
from ekfac.statistics.batch import Batch

# With fewer multiplications than this, checking the shortcut costs more than it saves.
_MIN_WORK = 2**22


class EKFACState(FisherState):
    """A layer's Kronecker eigenbasis, and the second moments in it.

    With groups, each tensor has a leading group axis. A diagonal side has no basis.
    """

    decomposed = ("input_basis", "output_basis", "table")
    observed = ("table",)
    stackable = True

    @property
    def kfe_x(self) -> Tensor | None:
        """The eigenvectors of the input factor, as columns."""
        return without_single_group(self.tensors.get("input_basis"))

    @property
    def kfe_gy(self) -> Tensor | None:
        """The eigenvectors of the output factor, as columns."""
        return without_single_group(self.tensors.get("output_basis"))

    @property
    def m2(self) -> Tensor | None:
        """The second moments, (out, in). Under SUA they are (out, channels, *kernel)."""
        table = self.tensors.get("table")
        if table is not None and self.shape.sua:
            table = table.movedim(0, -1).unflatten(-1, self.shape.kernel)
        return without_single_group(table)

    def layout(self) -> dict[str, tuple[int, ...]]:
        bases = {"input_basis": self.shape.input_factor, "output_basis": self.shape.output_factor}
        dense = {name: sizes for name, sizes in bases.items() if len(sizes) == 3}
        return dense | {"table": self.shape.matrix}

    def wants_statistics(self, stats_step: bool) -> bool:
        return stats_step and not self.settings.ra

    def measures_between_refreshes(self) -> bool:
        return False

    def remeasured(self) -> tuple[str, ...]:
        return () if self.settings.ra else ("table",)

    def wants_gradients(self) -> bool:
        return self.settings.ra

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        return {"table": batch.squared_gradients()} if self.shape.elementwise else batch.factors()

    def fold(self, measured: dict[str, Tensor]) -> None:
        self.until_step_ends.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        measured = self.until_step_ends
        if self.shape.elementwise:
            return {"table": measured["table"]}
        inputs, outputs = measured["input"], measured["output"]
        spectrum = Spectrum.of_product(inputs, outputs, self.mean_positions, decomposer)
        tensors = {
            "input_basis": spectrum.input_basis,
            "output_basis": spectrum.output_basis,
            "table": spectrum.values.expand(self.shape.matrix).contiguous(),
        }
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def remeasure(self, batch: Batch, refreshed: bool) -> dict[str, Tensor]:
        bases = self.tensors.get("input_basis"), self.tensors.get("output_basis")
        # A refresh is when memory peaks, so nothing more is kept then.
        if refreshed or not self._rows_are_cheaper(batch):
            return {"table": batch.squared_gradients(*bases)}
        # Measuring S rotates the rows anyway, and `.grad` is usually just their product. `solve`
        # verifies that, and then need not rotate `.grad`.
        table, self.until_step_ends["rotated rows"] = batch.squares_and_sum(*bases)
        return {"table": table}

    def _rows_are_cheaper(self, batch: Batch) -> bool:
        """Returns whether the rotated gradient is much cheaper to build from the rows.

        They must all be on this rank. On an accelerator, verifying the result would be a host sync.
        """
        settings, shape, rows = self.settings, self.shape, batch.counts.rows
        return (
            not (settings.likelihood or settings.scaler or settings.matmul_dtype)
            and batch.rows.device.type == "cpu"
            and rows == batch.rows.held_counts()[0]
            and 2 * rows < shape.inputs + shape.outputs
            and rows * shape.inputs * shape.outputs >= _MIN_WORK
        )

    def observe_gradient(self, gradient: Tensor, weight: float) -> None:
        rotated = self._working_spectrum().rotate(gradient)
        # Here alpha weighs the old average, as in the libraries that users come from.
        alpha = self.settings.alpha
        self.tensors["table"].mul_(alpha).addcmul_(rotated, rotated, value=(1 - alpha) * weight)
        self.until_step_ends["observed"] = gradient, rotated

    def solve(self, gradient: Tensor) -> Tensor:
        spectrum = self._working_spectrum()
        observed, rotated = self.until_step_ends.pop("observed", (None, None))
        if observed is not gradient:
            rotated = self.until_step_ends.pop("rotated rows", None)
            if rotated is None or not spectrum.rotates_to(gradient, rotated):
                rotated = spectrum.rotate(gradient)
        return spectrum.rotate_back(rotated / spectrum.damped(self.settings.eps))

    def _working_spectrum(self) -> Spectrum:
        bases = self.matmul_operand("input_basis"), self.matmul_operand("output_basis")
        return Spectrum(*bases, self.tensors["table"])

    def fisher_spectrum(self, decomposer: Decomposer) -> Spectrum:
        tensors = self.tensors
        return Spectrum(tensors.get("input_basis"), tensors.get("output_basis"), tensors["table"])

    def inverse_spectrum(self, decomposer: Decomposer) -> Spectrum:
        fisher = self.fisher_spectrum(decomposer)
        return replace(fisher, values=fisher.damped(self.settings.eps).reciprocal())
