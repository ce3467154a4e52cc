"""What a batch and the net's output mean to a likelihood. Each point is settled once, and kept."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ekfac.capture.likelihood import IGNORED, Prediction, along, describe, unsuitable
from ekfac.capture.output_graph import head_of

CLASS_AXIS = "pass class_axis=1 if the classes are second, or class_axis=-1 if they are last"

Given = Mapping[str, Any]  # the labels and masks, by the names that Hugging Face uses


@dataclass
class Meaning:
    """None stands for what no batch has shown yet.

    Attributes:
        class_axis: Of logits that have positions too.
        masked: Whether the output's positions are those of the attention mask.
        shifted: Whether each position predicts the label of the next.
        was_shifted: The same for another loader of this net. It serves where labels do not tell.
    """

    class_axis: int | None = None
    masked: bool | None = None
    shifted: bool | None = None
    was_shifted: bool | None = None

    def read(
        self, likelihood: str, values: Tensor, output: Any, given: Given, lenient: bool = False
    ) -> Prediction:
        """`values` are the output's logits or means.

        Args:
            lenient: Whether classes may be taken to be last, since the loss will bear that out.
        """
        labels, raw = given.get("labels"), values
        if likelihood == "categorical":
            axis = self.axis_of(values, output, labels, lenient)
            values = values if axis == values.ndim - 1 else values.movedim(axis, -1)
            if isinstance(labels, Tensor) and labels.shape == raw.shape:  # probabilities
                labels = labels.movedim(axis, -1)
        prediction = Prediction(likelihood, values)
        live = self._live(raw, prediction.targets, output, given)
        if likelihood == "categorical" and len(prediction.targets) == 2:
            labels = self._next_labels(labels, prediction.targets, live, output, given)
        return Prediction(likelihood, values, live).with_labels(labels)

    def axis_of(self, logits: Tensor, output: Any, labels: Any, lenient: bool = False) -> int:
        """The one that holds the classes, counted from the front."""
        if self.class_axis is None and logits.ndim > 2:
            self.class_axis = _class_axis(logits, output, labels)
            if self.class_axis is None and not lenient:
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

    def _live(self, values: Tensor, sizes: torch.Size, output: Any, given: Given) -> Tensor | None:
        has_decoder = _is_a("Seq2Seq", output) or any(str(k).startswith("decoder_") for k in given)
        name = "decoder_attention_mask" if has_decoder else "attention_mask"
        mask = given.get(name)
        if not isinstance(mask, Tensor) or mask.ndim != 2:
            return None
        if self.masked is None:
            self.masked = mask.shape == sizes[:2] and _has_positions(values, mask, self.class_axis)
        if self.masked and mask.shape != sizes[:2]:
            raise ValueError(
                f"the output's positions were those of {name} at first, but now it has shape "
                f"{tuple(values.shape)} and the mask {tuple(mask.shape)}. If the mask is not of "
                "the output, give it to the net under another name"
            )
        return mask.to(values.device, torch.bool) if self.masked else None

    def _next_labels(
        self, labels: Any, sizes: torch.Size, live: Tensor | None, output: Any, given: Given
    ) -> Any:
        """The labels, each at the position that predicts it."""
        if (ready := given.get("shift_labels")) is not None:
            return ready
        if not are_classes(labels, sizes):
            return labels
        return shift(labels, live) if self._shifts(labels, output, given) else labels

    def _shifts(self, labels: Tensor, output: Any, given: Given) -> bool:
        if self.shifted is None and not (is_causal(output) or self.was_shifted):
            self.shifted = False
        if self.shifted is not None:
            return self.shifted
        are_next, are_same = _match(labels, given.get("input_ids"))
        shifts = are_same if are_next != are_same else self.was_shifted is not False
        if not (are_next and are_same):  # as in a batch without any labels
            self.shifted = shifts
        return shifts


def is_causal(output: Any) -> bool:
    return _is_a("CausalLM", output)


def _is_a(kind: str, output: Any) -> bool:
    return any(kind in base.__name__ for base in type(output).__mro__)


def are_classes(labels: Any, sizes: torch.Size) -> bool:
    return isinstance(labels, Tensor) and labels.shape == sizes and not labels.is_floating_point()


def shift(labels: Tensor, live: Tensor | None) -> Tensor:
    if live is not None:
        labels = labels.long().where(along(live.to(labels.device), labels).bool(), IGNORED)
    return F.pad(labels[..., 1:].long(), (0, 1), value=IGNORED)


def _match(labels: Tensor, tokens: Any) -> tuple[bool, bool]:
    """Whether the labels are the next tokens, and whether they are the tokens themselves."""
    if not are_classes(tokens, labels.shape) or labels.is_meta:
        return False, False
    tokens, ignored = tokens.to(labels.device), labels == IGNORED
    are_next = ((labels[:, :-1] == tokens[:, 1:]) | ignored[:, :-1]).all()
    return bool(are_next), bool(((labels == tokens) | ignored).all())


def _class_axis(logits: Tensor, output: Any, labels: Any) -> int | None:
    second, last = logits.select(1, 0).shape, logits.shape[:-1]
    if second != last and (are_classes(labels, second) or are_classes(labels, last)):
        return 1 if labels.shape == second else -1
    if type(output).__module__.startswith("transformers."):
        return 1 if _is_a("Segment", output) else -1
    head = head_of(logits)
    if head is None or head.axis is None:
        return None
    return -1 if head.axis == logits.ndim - 1 else head.axis


def _has_positions(values: Tensor, mask: Tensor, class_axis: int | None) -> bool:
    """Whether an axis as long as the mask is of its tokens, and not of labels or heads."""
    if (head := head_of(values)) is None:
        return values.ndim > 2
    if values.ndim == 2:  # a token's only output, or else an example's several
        return head.width == 1 and head.rows == mask.numel()
    return head.rows >= mask.numel() and (head.axis != 1 or class_axis == 1)
