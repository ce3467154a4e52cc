"""What a batch means: its examples, its loss's reduction, its mask and its class axis.

`Meaning` holds all of that. The user declares some fields. This file fills in the class axis, the
mask and the shift of the labels, and `curvature/passes/loss_checks.py` fills in the reduction. Each
field is settled once, and without evidence there is an error that names the argument to pass.

Shapes alone are weak evidence, since two sizes may be equal by chance. So `Head` traces entries of
the output back to the last layer's features with a backward pass.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.likelihood import Prediction, along, describe, unsuitable
from ekfac.capture.side_pass import Destination
from ekfac.options import Settings


class Head:
    """The last recorded call, seen from the net's output.

    It is not the net's real head if that is frozen, skipped or not a module.

    Args:
        backward: Takes a gradient of `output`, and returns the one that reaches the call.

    Attributes:
        width: The call's number of output features.
        rows: How many feature vectors it made: one for each example and position.
    """

    def __init__(
        self, call: Destination, output: Tensor, backward: Callable[[Tensor], Tensor | None]
    ) -> None:
        self._call, self._output, self._backward = call, output, backward
        self.has_features_last = call.call.layer.description.on_last_axis
        self._feature_dim = -1 if self.has_features_last else int(call.call.axis is not None)
        self.width = call.sizes[self._feature_dim]
        self.rows = math.prod(call.sizes) // max(self.width, 1)

    def gradient(self, seed: Tensor) -> Tensor | None:
        """Returns the call's output gradient as (row, feature), or None if none reaches it."""
        can_run = self._call.edge is not None and self._output.requires_grad
        if not can_run or seed.is_meta or (found := self._backward(seed)) is None:
            return None
        return self._call.arrange(found).movedim(self._feature_dim, -1).reshape(-1, self.width)

    @cached_property
    def feature(self) -> int | None:
        """The only feature that `output[:, 0, ..., 1]` depends on. None if there are several."""
        seed = torch.zeros_like(self._output)
        (seed[:, 0] if seed.ndim > 2 else seed)[..., min(1, seed.shape[-1] - 1)] = 1
        gradient = self.gradient(seed)
        reached = [] if gradient is None else gradient.any(0).nonzero().flatten().tolist()
        return reached[0] if len(reached) == 1 else None

    @property
    def axis(self) -> int | None:
        """The axis of the output that holds the features: 1, -1, or None if neither does."""
        sizes = self._output.shape
        if self.feature == min(1, self.width - 1) and sizes[-1] == self.width:
            return -1
        return 1 if self.feature == 0 and len(sizes) > 2 and sizes[1] == self.width else None


CLASS_AXIS = "pass class_axis=1 if the classes are second, or class_axis=-1 if they are last"

Given = Mapping[str, Any]  # A batch's labels and masks, under Hugging Face's names.


@dataclass
class Meaning:
    """How to read the batches of one loader. None stands for what no batch has shown yet.

    Attributes:
        examples: The option of that name. With None they are counted in each batch.
        batch_first: Whether the examples are on the first axis of a sequence, or on the second.
        reduction: Whether a scalar loss is the `"mean"` or the `"sum"` of the examples' own.
        class_axis: Where the classes are, in logits that have positions too.
        ignore_index: The label of a position that has no target.
        masked: Whether the output's positions are those of the attention mask.
        shifted: Whether each position predicts the label of the next.
        was_shifted: The same for another loader of this net. It serves where labels do not tell.
        outputs_last: Whether a regression's last axis holds separate outputs, and not positions.
    """

    examples: Any
    batch_first: bool
    class_axis: int | None
    ignore_index: int
    reduction: str | None = None
    masked: bool | None = None
    shifted: bool | None = None
    was_shifted: bool | None = None
    outputs_last: bool | None = None

    @classmethod
    def declared(cls, settings: Settings, **known: Any) -> "Meaning":
        """Returns what the user's options say, together with any fields that are `known`."""
        layout = settings.examples, settings.batch_first, settings.class_axis
        return cls(*layout, settings.ignore_index, **known)

    def read(
        self,
        likelihood: str,
        values: Tensor,
        output: Any,
        given: Given,
        head: Head | None,
        lenient: bool = False,
    ) -> Prediction:
        """Returns a `Prediction` in which the mask and the labels line up with `values`.

        Args:
            values: The logits or means in `output`.
            lenient: Whether to assume that the classes are last if nothing shows it. The caller
                must then check that against the loss's gradient.
        """
        labels, raw = given.get("labels"), values
        if likelihood == "categorical":
            axis = self.axis_of(values, output, labels, head, lenient)
            values = values if axis == values.ndim - 1 else values.movedim(axis, -1)
            if isinstance(labels, Tensor) and labels.shape == raw.shape:  # They are probabilities.
                labels = labels.movedim(axis, -1)
        sizes = Prediction(likelihood, values).targets
        live = self._mask(raw, sizes, output, given, head)
        if likelihood == "categorical" and len(sizes) == 2:
            labels = self._next_labels(labels, sizes, live, output, given)
        return Prediction(likelihood, values, live).with_labels(labels, self.ignore_index)

    def axis_of(
        self, logits: Tensor, output: Any, labels: Any, head: Head | None, lenient: bool = False
    ) -> int:
        """Returns the axis that holds the classes, counted from the front."""
        if self.class_axis is None and logits.ndim > 2:
            self.class_axis = _class_axis(logits, output, labels, head)
            if self.class_axis is None and lenient:
                self.class_axis = -1
            if self.class_axis is None:
                raise ValueError(
                    f"nothing shows which axis of the logits {tuple(logits.shape)} holds the "
                    f"classes: {CLASS_AXIS}"
                )
        axis = -1 if self.class_axis is None else self.class_axis
        if not -logits.ndim <= axis < logits.ndim and logits.ndim > 1:
            raise ValueError(f"class_axis is {axis}, but the net returned {describe(logits)}")
        if logits.ndim < 2 or logits.shape[axis] < 2:
            raise unsuitable("categorical", logits)
        return axis % logits.ndim

    def outputs_of(self, means: Tensor, head: Head | None) -> int:
        """Returns how many outputs of a regression may each have a noise of their own."""
        if self.outputs_last is None and means.ndim > 2 and head is not None:
            self.outputs_last = head.has_features_last if head.axis is None else head.axis == -1
        return means.shape[-1] if means.ndim == 2 or (means.ndim > 2 and self.outputs_last) else 1

    def shift(self, labels: Tensor, live: Tensor | None) -> Tensor:
        """Moves each label of (example, position) to the position that predicts it."""
        if live is not None:
            is_live = along(live.to(labels.device), labels).bool()
            labels = labels.long().where(is_live, self.ignore_index)
        return F.pad(labels[..., 1:].long(), (0, 1), value=self.ignore_index)

    def _mask(
        self, values: Tensor, sizes: torch.Size, output: Any, given: Given, head: Head | None
    ) -> Tensor | None:
        """Returns the attention mask if it applies to the output's positions, or else None."""
        has_decoder = _is_a("Seq2Seq", output) or any(str(k).startswith("decoder_") for k in given)
        name = "decoder_attention_mask" if has_decoder else "attention_mask"
        mask = given.get(name)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        if self.masked is None:
            fits = mask.shape == sizes[:2]
            self.masked = fits and _has_positions(values, output, mask, head, self.class_axis)
        if self.masked is None or (self.masked and mask.shape != sizes[:2]):
            raise ValueError(
                f"nothing shows whether the positions of the output {tuple(values.shape)} are "
                f"those of {name} {tuple(mask.shape)}. If they are, return (examples, positions, "
                "outputs). If they are not, give the mask to the net under another name"
            )
        return mask.to(values.device, torch.bool) if self.masked else None

    def _next_labels(
        self, labels: Any, sizes: torch.Size, live: Tensor | None, output: Any, given: Given
    ) -> Any:
        """Returns the labels, each at the position that predicts it."""
        if (ready := given.get("shift_labels")) is not None:
            return ready
        if not are_classes(labels, sizes):
            return labels
        return self.shift(labels, live) if self._shifts(labels, output, given) else labels

    def _shifts(self, labels: Tensor, output: Any, given: Given) -> bool:
        """Returns whether the labels have to be shifted, and settles that once a batch shows it."""
        if self.shifted is None and not (is_causal(output) or self.was_shifted):
            self.shifted = False
        if self.shifted is not None:
            return self.shifted
        are_next, are_same = _match(labels, given.get("input_ids"), self.ignore_index)
        shifts = are_same if are_next != are_same else self.was_shifted is not False
        if not (are_next and are_same):  # Both hold if every label is ignored.
            self.shifted = shifts
        return shifts


def is_causal(output: Any) -> bool:
    """Returns whether this is the output of one of Hugging Face's causal language models."""
    return _is_a("CausalLM", output)


def _is_a(kind: str, output: Any) -> bool:
    return any(kind in base.__name__ for base in type(output).__mro__)


def _is_hugging_face(output: Any) -> bool:
    """Returns whether the output has one of Hugging Face's classes, whose layout is documented."""
    return type(output).__module__.startswith("transformers.")


def are_classes(labels: Any, sizes: torch.Size) -> bool:
    """Returns whether the labels are an integer tensor of this shape."""
    return isinstance(labels, Tensor) and labels.shape == sizes and not labels.is_floating_point()


def _match(labels: Tensor, tokens: Any, ignore_index: int) -> tuple[bool, bool]:
    """Tells whether the labels are the next tokens, and whether they are the tokens themselves."""
    if not are_classes(tokens, labels.shape) or labels.is_meta:
        return False, False
    tokens, ignored = tokens.to(labels.device), labels == ignore_index
    are_next = ((labels[:, :-1] == tokens[:, 1:]) | ignored[:, :-1]).all()
    return bool(are_next), bool(((labels == tokens) | ignored).all())


def _class_axis(logits: Tensor, output: Any, labels: Any, head: Head | None) -> int | None:
    """Returns 1 or -1, from the labels' shape, the output's class or the head. None if unknown."""
    second, last = logits.select(1, 0).shape, logits.shape[:-1]
    if second != last and (are_classes(labels, second) or are_classes(labels, last)):
        return 1 if labels.shape == second else -1
    if _is_hugging_face(output):
        return 1 if _is_a("Segment", output) else -1
    return None if head is None else head.axis


def _has_positions(
    values: Tensor, output: Any, mask: Tensor, head: Head | None, class_axis: int | None
) -> bool | None:
    """Tells whether an axis as long as the mask holds its tokens, and not labels or heads."""
    if _is_hugging_face(output):
        return values.ndim > 2
    if head is None or head.feature is None:
        return True if values.ndim > 2 else None
    holds_features = head.axis in (1, 1 - values.ndim) and class_axis != 1
    # A head with fewer rows than tokens comes after a pooling.
    return head.rows >= mask.numel() and not holds_features
