"""Counting the steps that were skipped because something was not finite.

One bad batch costs only that batch. But a run that skips most of its steps is not training, so it
first gets a warning and then an error.
"""

from collections.abc import Iterable

from torch import Tensor

from ekfac.distributed.shards import local, local_parts
from ekfac.linalg.precision import overflow_ratio
from ekfac.messages import NumericalWarning, listed, warn

_PATIENCE = 5  # This many skipped steps in a row bring a warning.
_MAX_EXCESS = 30  # This many more skipped than taken steps, in any stretch, are an error.
# Both limits rise by this much with a GradScaler, which skips steps to find its scale.
_FOR_A_SCALER = 20
_FIX = "Look at the data and the rate, and find the cause with torch.autograd.detect_anomaly()"

NamedGradients = Iterable[tuple[str, Tensor | None]]  # Each gradient may be replaced by its norm.


class Skips:
    """Counts the steps that were skipped."""

    def __init__(self) -> None:
        self.total = self._in_a_row = self._excess = 0

    def taken(self, steps: int = 1) -> None:
        """Records steps that were taken."""
        if steps:
            self._in_a_row, self._excess = 0, max(self._excess - steps, 0)

    def skipped(
        self, gradients: NamedGradients, has_scaler: bool = False, steps: int = 1, among: int = 0
    ) -> None:
        """Records steps that were skipped, and warns or raises if there have been too many.

        Args:
            gradients: They are read only to name the cause in a message.
            among: How many steps were taken in between, if the order of the two is not known.
        """
        before, allowance = self._in_a_row, _FOR_A_SCALER * has_scaler
        self.total, self._in_a_row = self.total + steps, before + steps
        self._excess = max(self._excess + steps - among, 0)
        if self._excess >= _MAX_EXCESS + allowance:
            self._excess = 0
            raise RuntimeError(f"most steps are skipped, because {_cause(gradients)}. {_FIX}")
        if before < _PATIENCE + allowance <= self._in_a_row:
            message = (
                f"{self._in_a_row} of the last steps were skipped, because {_cause(gradients)}"
            )
            warn(f"{message}. {_FIX}", NumericalWarning)


def _cause(gradients: NamedGradients) -> str:
    """Returns a phrase that names the parameter which is most likely to blame."""
    found = {name: local(g).to_dense() for name, g in gradients if g is not None}
    if names := [name for name, gradient in found.items() if not gradient.isfinite().all()]:
        return f"the gradient of {listed('parameter', names)} is not finite"
    names = sorted(found, key=lambda name: -found[name].abs().sum().item())[:1]
    return f"statistics are not finite, here or on another rank. The largest gradient is {names}"


def gradient_overflow_ratio(gradients: Iterable[Tensor]) -> list[Tensor]:
    """Returns the `overflow_ratio` of this rank's shards of some dense or sparse gradients."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return overflow_ratio(local_parts(dense))
