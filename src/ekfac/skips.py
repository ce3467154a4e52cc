"""Steps that are not finite: one costs one batch, and a run of mostly such steps is stopped."""

from collections.abc import Iterable

from torch import Tensor

from ekfac.distributed.shards import local, local_parts
from ekfac.linalg.precision import overflow_ratio
from ekfac.messages import NumericalWarning, listed, warn

_PATIENCE = 5  # skipped steps in a row, before a warning
_MOST_EXCESS = 30  # of skipped steps over taken ones, in any stretch of the run
_FOR_A_SCALER = 20  # more of both, since a GradScaler skips many while it looks for its scale
_CURE = "Look at the data and the rate, and find the cause with torch.autograd.detect_anomaly()"

Gradients = Iterable[tuple[str, Tensor | None]]  # by name. Their norms will do


class Skips:
    """Counts the steps that were skipped."""

    def __init__(self) -> None:
        self.total = self._in_a_row = self._excess = 0

    def taken(self, steps: int = 1) -> None:
        if steps:
            self._in_a_row, self._excess = 0, max(self._excess - steps, 0)

    def skipped(
        self, gradients: Gradients, has_scaler: bool = False, steps: int = 1, among: int = 0
    ) -> None:
        """`among` is how many others were taken, if their order is not known."""
        before, allowance = self._in_a_row, _FOR_A_SCALER * has_scaler
        self.total, self._in_a_row = self.total + steps, before + steps
        self._excess = max(self._excess + steps - among, 0)
        if self._excess >= _MOST_EXCESS + allowance:
            self._excess = 0
            raise RuntimeError(f"most steps are skipped, because {_cause(gradients)}. {_CURE}")
        if before < _PATIENCE + allowance <= self._in_a_row:
            message = (
                f"{self._in_a_row} of the last steps were skipped, because {_cause(gradients)}"
            )
            warn(f"{message}. {_CURE}", NumericalWarning)


def _cause(gradients: Gradients) -> str:
    found = {name: local(g).to_dense() for name, g in gradients if g is not None}
    if names := [name for name, gradient in found.items() if not gradient.isfinite().all()]:
        return f"the gradient of {listed('parameter', names)} is not finite"
    names = sorted(found, key=lambda name: -found[name].abs().sum().item())[:1]
    return f"statistics are not finite, here or on another rank. The largest gradient is {names}"


def gradient_overflow_ratio(gradients: Iterable[Tensor]) -> list[Tensor]:
    """`overflow_ratio` of this rank's part of some gradients, sparse or not."""
    dense = [g.coalesce().values() if g.is_sparse else g for g in gradients]
    return overflow_ratio(local_parts(dense))
