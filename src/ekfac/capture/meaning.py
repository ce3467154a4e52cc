"""What a batch means: its examples, their losses, its mask and its class axis.

`Meaning` states all of that in one place. The user declares some fields. The functions at the end
of this file fill in the class axis, the mask and the shift, and `curvature/reduction.py` fills in
the reduction. Each field is settled once. Without evidence, the error names the argument to pass.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.head import Head
from ekfac.capture.likelihood import Prediction, along, describe, unsuitable
from ekfac.options import Settings

CLASS_AXIS = "pass class_axis=1 if the classes are second, or class_axis=-1 if they are last"

Given = Mapping[str, Any]  # the labels and masks, by the names that Hugging Face uses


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
        """Lines up the mask and the labels with `values`, the output's logits or means.

        Args:
            lenient: Whether classes may be taken to be last, since the loss will bear that out.
        """
        labels, raw = given.get("labels"), values
        if likelihood == "categorical":
            axis = self.axis_of(values, output, labels, head, lenient)
            values = values if axis == values.ndim - 1 else values.movedim(axis, -1)
            if isinstance(labels, Tensor) and labels.shape == raw.shape:  # probabilities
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
        if self.shifted is None and not (is_causal(output) or self.was_shifted):
            self.shifted = False
        if self.shifted is not None:
            return self.shifted
        are_next, are_same = _match(labels, given.get("input_ids"), self.ignore_index)
        shifts = are_same if are_next != are_same else self.was_shifted is not False
        if not (are_next and are_same):  # as in a batch without any labels
            self.shifted = shifts
        return shifts


def is_causal(output: Any) -> bool:
    return _is_a("CausalLM", output)


def _is_a(kind: str, output: Any) -> bool:
    return any(kind in base.__name__ for base in type(output).__mro__)


def _is_hugging_face(output: Any) -> bool:
    """Its classes of output document their layout."""
    return type(output).__module__.startswith("transformers.")


def are_classes(labels: Any, sizes: torch.Size) -> bool:
    return isinstance(labels, Tensor) and labels.shape == sizes and not labels.is_floating_point()


def _match(labels: Tensor, tokens: Any, ignore_index: int) -> tuple[bool, bool]:
    """Tells whether the labels are the next tokens, and whether they are the tokens themselves."""
    if not are_classes(tokens, labels.shape) or labels.is_meta:
        return False, False
    tokens, ignored = tokens.to(labels.device), labels == ignore_index
    are_next = ((labels[:, :-1] == tokens[:, 1:]) | ignored[:, :-1]).all()
    return bool(are_next), bool(((labels == tokens) | ignored).all())


def _class_axis(logits: Tensor, output: Any, labels: Any, head: Head | None) -> int | None:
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
    return head.rows >= mask.numel() and not holds_features  # With fewer rows it follows pooling.
