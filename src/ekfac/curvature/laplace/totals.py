"""Sums over a data set's targets, of which the evidence and the calibration are made."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.likelihood import Prediction
from ekfac.curvature.forward import Forward
from ekfac.options import integer, number
from ekfac.saved import finite, listed, optional, read

_ROWS = ("targets", "losses", "sums", "squares")


@dataclass(frozen=True)
class Totals:
    """By output where each may have a noise of its own, and otherwise in one column.

    Attributes:
        table: In float64 on the CPU, with the rows of `_ROWS`. A Gaussian's loss is half the
            squared error. The last two are of its targets, and NaN if they are not known.
        classes: How many a target may be of.
    """

    table: Tensor
    classes: int

    @classmethod
    @torch.no_grad()
    def of(cls, forward: Forward, noises: int | None, lenient: bool = False) -> "Totals":
        """`noises` is how many the user gave. If `lenient`, what is not finite does not count."""
        prediction = forward.prediction(needs_labels=True)
        values, losses = prediction.values, prediction.losses()
        width = _width(forward, prediction, noises)
        live = losses.isfinite() if lenient else torch.ones_like(losses, dtype=torch.bool)
        live = prediction.live_among(live)
        labels = prediction.labels.to(losses) if prediction.likelihood == "gaussian" else losses
        live, losses, labels = (t.where(live, 0).reshape(-1, width) for t in (live, losses, labels))
        # Centred first, since the squares of targets far from zero would lose their spread.
        means = labels.sum(0) / live.sum(0).clamp(min=1)
        found = live.sum(0), losses.sum(0), means, ((labels - means) * live).square().sum(0)
        counts, loss, mean, spread = torch.stack(found).cpu().double()
        table = torch.stack([counts, loss, counts * mean, spread + counts * mean**2])
        return cls(table, values.shape[-1] if prediction.likelihood == "categorical" else 2)

    def __add__(self, other: "Totals | None") -> "Totals":
        if other is None:
            return self
        if self.outputs != other.outputs:
            return self.pooled() + other.pooled()
        return Totals(self.table + other.table, max(self.classes, other.classes))

    def pooled(self) -> "Totals":
        return Totals(self.table.sum(1, keepdim=True), self.classes)

    @property
    def outputs(self) -> int:
        return self.table.shape[1]

    @property
    def targets(self) -> Tensor:
        return self.table[0]

    @property
    def losses(self) -> Tensor:
        return self.table[1]

    @property
    def squared_errors(self) -> Tensor:
        """A Gaussian's mean."""
        return 2 * self.losses / self.targets

    @property
    def variances(self) -> Tensor:
        """Of a Gaussian's targets."""
        return (self.table[3] / self.targets - (self.table[2] / self.targets) ** 2).clamp(min=0)

    def save(self) -> dict[str, Any]:
        rows = (None if any(map(math.isnan, row)) else row for row in self.table.tolist())
        return dict(zip(_ROWS, rows, strict=True)) | {"classes": self.classes}

    @classmethod
    def load(cls, where: str, saved: Any) -> "Totals":
        schema = {"targets": listed(number), "losses": listed(number), "classes": integer}
        schema |= {"sums": optional(listed(finite)), "squares": optional(listed(number))}
        saved = read(saved, schema, where)
        rows = [[math.nan] * len(saved["targets"]) if saved[k] is None else saved[k] for k in _ROWS]
        if len(set(map(len, rows))) != 1 or not rows[0]:
            raise ValueError(f"{where} should have one number for each output in each of {_ROWS}")
        return cls(torch.tensor(rows, dtype=torch.float64, device="cpu"), saved["classes"])


def _width(forward: Forward, prediction: Prediction, noises: int | None) -> int:
    values = prediction.values
    if prediction.likelihood != "gaussian":
        return 1
    if noises is None:
        return forward.meaning.outputs_of(values, forward.last_layer(values))
    require_length(noises, values.shape[-1] if values.ndim > 1 else 1)
    return noises


def require_length(noises: int, outputs: int) -> None:
    if noises != outputs:
        raise ValueError(
            f"noise has length {noises}, for outputs that take {outputs}: give one number, or one "
            "for each entry of the output's last axis"
        )
