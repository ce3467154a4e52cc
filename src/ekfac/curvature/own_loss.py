"""Checking a likelihood's loss against the one that a model returns beside its logits.

Their gradients at the logits are compared, since the two are reduced in different ways.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from ekfac.capture.meaning import Meaning
from ekfac.curvature.forward import Forward
from ekfac.linalg.precision import read_together, working_dtype

_LEAST_SQUARE = 1e-6  # a smaller gradient is mostly rounding
_MARGIN = 0.01  # by which one shift must agree better than the other
_LEAST_COSINE = 0.5  # at which a shift is believed


def compare(forward: Forward) -> bool:
    """Settles the shift, and refuses a default loss that differs. False if it cannot yet tell.

    A weight on a rare class shows only in a batch that has it. So for a default loss with one
    label for each example, where comparing is cheap, it never says that it can tell.
    """
    output, meaning = forward.output, forward.meaning
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if not (isinstance(own, Tensor) and own.requires_grad):
        return True
    logits = forward.values()
    if not (logits.requires_grad and forward.prediction().is_labelled):
        return True
    theirs = forward.gradients(own, [logits])[0]
    if theirs is None:  # it was made from another tensor
        return True
    tolerance = 1e-4 if logits.dtype.itemsize > 2 else 1e-2
    if (cosine := _cosine(forward, meaning, logits, theirs)) is None:
        return False
    if cosine < 1 - tolerance and meaning.shifted is not None:
        other = _cosine(forward, replace(meaning, shifted=not meaning.shifted), logits, theirs)
        if other is not None and other > max(cosine + _MARGIN, _LEAST_COSINE):
            meaning.shifted, cosine = not meaning.shifted, other
    if forward.objective.is_default_loss and cosine < 1 - tolerance:
        raise ValueError(
            f"the net returns a loss of its own, which is not that of likelihood="
            f"{forward.likelihood!r} on the batch's labels: pass as {forward.objective.name} a "
            "function that returns the net's loss for each example, of shape (N,)"
        )
    return not (forward.objective.is_default_loss and logits.ndim == 2)


@torch.enable_grad()
def _cosine(forward: Forward, meaning: Meaning, logits: Tensor, theirs: Tensor) -> float | None:
    """Padding is left out, which a model's own loss counts unless its labels say not to."""
    losses = forward.prediction(meaning=meaning).losses()
    if (ours := forward.gradients(losses.sum(), [logits])[0]) is None:
        return None
    ours = ours.to(working_dtype(ours.dtype))
    theirs = theirs.to(ours).where(ours != 0, 0)
    pairs = (ours, theirs), (ours, ours), (theirs, theirs)
    inner, square, their_square = read_together([(left * right).sum() for left, right in pairs])
    if not (square > _LEAST_SQUARE and their_square >= 0):
        return None
    return inner / (square * their_square) ** 0.5 if their_square else 0.0
