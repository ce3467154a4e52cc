"""Documents that are packed into one row, as Hugging Face's collators do it. Each is an example."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_OF_THE_PACKING = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_LABELS = ("labels", "shift_labels")


class Document(NamedTuple):
    """Its place in a batch."""

    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def unpacked(batch: Any, most_growth: float, ignore_index: int) -> list[dict[str, Any]] | None:
    """Padded batches with a row for each document, in order. None if the batch is not packed.

    Args:
        most_growth: The factor by which padding may multiply a batch's tokens.
        ignore_index: The label that padding gets.
    """
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(tokens, Tensor) or tokens.is_nested or tokens.ndim != 2:
        return None
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if getattr(mask, "ndim", None) == 2 or not (labels is None or _is_by_token(labels, tokens)):
        return None
    documents = list(_documents(batch, tokens))
    if len(documents) <= len(tokens):
        return None
    return [
        _padded(batch, tokens, group, ignore_index) for group in _groups(documents, most_growth)
    ]


def _is_by_token(value: Any, tokens: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape[:2] == tokens.shape


def _documents(batch: Mapping[str, Any], tokens: Tensor) -> Iterator[Document]:
    bounds, numbers, positions = map(batch.get, ("cu_seq_lens_q", "seq_idx", "position_ids"))
    if isinstance(bounds, Tensor) and len(tokens) == 1:
        yield from (Document(0, *ends) for ends in pairwise(bounds.flatten().tolist()))
        return
    if isinstance(numbers, Tensor) and numbers.shape == tokens.shape:
        restarts = numbers.diff() != 0
    elif isinstance(positions, Tensor) and positions.shape == tokens.shape:
        restarts = positions[:, 1:] == positions.min()
        if not (restarts | (positions.diff() == 1)).all():
            return
    else:
        return
    for row, flags in enumerate(restarts.cpu()):
        ends = [0, *(flags.nonzero().flatten() + 1).tolist(), tokens.shape[1]]
        while len(ends) > 2 and ends[-1] - ends[-2] == 1:  # padding has the first position too
            ends.pop()
        yield from (Document(row, start, stop) for start, stop in pairwise(ends))


def _groups(documents: list[Document], most_growth: float) -> Iterator[list[Document]]:
    group, longest, total = list[Document](), 0, 0
    for document in documents:
        longest, total = max(longest, document.length), total + document.length
        if longest * (len(group) + 1) > most_growth * total:
            yield group
            group, longest, total = [], document.length, document.length
        group.append(document)
    yield group


def _padded(
    batch: Mapping[str, Any], tokens: Tensor, group: list[Document], ignore_index: int
) -> dict[str, Any]:
    def rows(value: Tensor, padding: int = 0) -> Tensor:
        return pad_sequence([value[row, start:stop] for row, start, stop in group], True, padding)

    found = {
        key: rows(value, ignore_index * (key in _LABELS)) if _is_by_token(value, tokens) else value
        for key, value in batch.items()
        if key not in (*_OF_THE_PACKING, "attention_mask")
    }
    mask = rows(torch.ones_like(tokens))
    if _is_by_token(batch.get("position_ids"), tokens):  # so that padding starts no document
        counted = found["position_ids"][:, :1] + torch.arange(mask.shape[1], device=mask.device)
        found["position_ids"] = found["position_ids"].where(mask.bool(), counted)
    return found | {"attention_mask": mask}
