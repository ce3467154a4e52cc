"""The forms that a loader's batches may have, and how they are moved, split and unpacked."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ekfac.capture.batch_size import tensors_in
from ekfac.distributed.shards import device_of

Axis = Callable[[Tensor], int | None]  # It returns a tensor's example axis, or None if it has none.


@dataclass(frozen=True)
class LoaderBatch:
    """A batch, as the net's arguments and the second argument of the loss.

    Attributes:
        names: The names of the parameters of the net's `forward`, in order.
        is_part: Whether it was cut from a larger batch.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    names: tuple[str, ...] = ()
    is_part: bool = False

    @classmethod
    def of(cls, batch: Any, net: nn.Module) -> "LoaderBatch":
        """Parses what a loader yielded, and moves it to the device of the net's first parameter."""
        device, signature = device_of(next(net.parameters())), signature_of(net)
        batch, parameters = moved(batch, device), signature.parameters
        names = getattr(batch, "_fields", ())[:-1]  # These name a named tuple's inputs.
        if isinstance(batch, Mapping):
            takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
            kwargs = {key: item for key, item in batch.items() if takes_all or key in parameters}
            item = cls((), kwargs, batch) if kwargs else cls((batch,), {}, batch)
        elif not (isinstance(batch, tuple | list) and batch):
            raise TypeError(
                "loader must yield pairs or mappings, or tuples (*inputs, target), "
                f"not {type(batch).__name__}"
            )
        elif len(names) > 1 and parameters.keys() >= set(names):
            item = cls((), dict(zip(names, batch, strict=False)), batch[-1])
        else:
            item = cls(tuple(batch[:-1] or batch), {}, batch[-1] if len(batch) > 1 else None)
        try:
            signature.bind(*item.args, **item.kwargs)
        except TypeError as error:
            raise TypeError(
                f"the loader's batch does not fit the net's forward{signature}: {error}. A tuple "
                "is (*inputs, target), and a mapping holds the arguments by name"
            ) from None
        return replace(item, names=tuple(parameters))

    @property
    def labels(self) -> Any:
        return self.target.get("labels") if isinstance(self.target, Mapping) else self.target

    @property
    def by_name(self) -> dict[str, Any]:
        """All inputs and the labels by name, for `Meaning.read`."""
        named = self.target if isinstance(self.target, Mapping) else {}
        inputs = dict(zip(self.names, self.args, strict=False)) | self.kwargs
        return {**inputs, **named, "labels": self.labels}

    def map(self, function: Callable[[Tensor], Tensor]) -> "LoaderBatch":
        """Returns a batch with `function` applied to each tensor."""
        parts = self.args, self.kwargs, self.target
        args, kwargs, target = mapped(lambda t: function(t) if isinstance(t, Tensor) else t, parts)
        return replace(self, args=args, kwargs=kwargs, target=target)

    def to(self, device: torch.device) -> "LoaderBatch":
        args, kwargs, target = moved((self.args, self.kwargs, self.target), device)
        return replace(self, args=args, kwargs=kwargs, target=target)

    def part(
        self, examples: Sequence[int], total: int, axis_of: Axis | None = None
    ) -> "LoaderBatch | None":
        """Returns some of the `total` examples, or None if no input has an example axis."""

        def first_axis(tensor: Tensor) -> int | None:
            return 0 if is_dense(tensor) and tensor.shape[:1] == (total,) else None

        def some(structure: Any) -> Any:
            return cut(structure, examples, total, axis_of or first_axis)

        args, kwargs = tuple(map(some, self.args)), some(self.kwargs)
        old, new = (list(tensors_in(each)) for each in ((self.args, self.kwargs), (args, kwargs)))
        if old and list(map(id, old)) == list(map(id, new)):
            return None
        return replace(self, args=args, kwargs=kwargs, target=some(self.target), is_part=True)


def signature_of(net: nn.Module) -> inspect.Signature:
    """Returns the signature of `forward`. It is cached, since it costs as much as a small net."""
    function = getattr(net.forward, "__func__", None)
    is_of_class = function is not None and function is getattr(type(net), "forward", None)
    return _signature_of_method(function) if is_of_class else inspect.signature(net.forward)


@lru_cache(maxsize=16)
def _signature_of_method(function: Any) -> inspect.Signature:
    return inspect.signature(MethodType(function, object))


def cut(structure: Any, examples: Sequence[int], total: int, axis_of: Axis) -> Any:
    """Selects some examples in nested tensors and lists. Anything else is kept as it is."""
    if isinstance(structure, Tensor):
        if (axis := axis_of(structure)) is None:
            return structure
        chosen = torch.tensor(list(examples), dtype=torch.long, device=structure.device)
        if structure.shape[axis] == total:
            return structure.index_select(axis, chosen)
        grouped = structure.unflatten(axis, (total, -1))
        return grouped.index_select(axis, chosen).flatten(axis, axis + 1)
    if type(structure) in (tuple, list) and len(structure) == total:
        tensors = list(tensors_in(structure))
        # This list has an entry for each example, unless its entries are batches themselves.
        if not tensors or any(axis_of(tensor) is None for tensor in tensors):
            return type(structure)(structure[n] for n in examples)
    if hasattr(structure, "__array_interface__") and getattr(structure, "shape", ())[:1] == (
        total,
    ):
        return structure[list(examples)]
    return _children(lambda child: cut(child, examples, total, axis_of), structure, lambda x: x)


def require_loader(name: str, loader: Any) -> None:
    """Raises unless the argument `name` is an iterable of batches."""
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor | Mapping):
        raise TypeError(
            f"{name} must be a loader or a list of batches, not {type(loader).__name__}"
        )


def is_dense(tensor: Tensor) -> bool:
    """Returns whether a tensor is neither sparse nor nested."""
    return tensor.layout == torch.strided and not tensor.is_nested


def is_empty(batch: Any) -> bool:
    """Returns whether a batch has no examples, as when a collator has filtered them all out."""
    if batch is None or (isinstance(batch, Mapping | tuple | list) and not batch):
        return True
    sizes = [tensor.numel() for tensor in tensors_in(batch) if tensor.ndim]
    return bool(sizes) and not any(sizes)


def moved(item: Any, device: torch.device) -> Any:
    """Moves nested tensors to a device. Other objects, such as graphs, move by their own `to`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # Autograd cannot save a tensor from inference mode.
            return leaf.to(device, copy=leaf.is_inference())
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return mapped(move, item)


def mapped(function: Callable[[Any], Any], item: Any) -> Any:
    """Applies a function to each leaf of nested mappings, tuples and lists."""
    return _children(lambda child: mapped(function, child), item, function)


def _children(visit: Callable[[Any], Any], item: Any, on_leaf: Callable[[Any], Any]) -> Any:
    if isinstance(item, Mapping):
        return {key: visit(value) for key, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(map(visit, item))
    if hasattr(item, "_asdict") and not hasattr(item, "to"):
        return type(item)(*map(visit, item))
    return on_leaf(item)


# Documents that are packed into one row, as by Hugging Face's collators. Each is an example.

_OF_THE_PACKING = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_LABELS = ("labels", "shift_labels")


class Document(NamedTuple):
    """The position of one document in a packed batch."""

    row: int
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start


def unpacked(batch: Any, most_growth: float, ignore_index: int) -> list[dict[str, Any]] | None:
    """Returns padded batches with one row for each document, or None if nothing is packed.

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
    """Yields the documents, from whichever of three keys marks their boundaries."""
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
        while len(ends) > 2 and ends[-1] - ends[-2] == 1:  # Padding has the first position too.
            ends.pop()
        yield from (Document(row, start, stop) for start, stop in pairwise(ends))


def _groups(documents: list[Document], most_growth: float) -> Iterator[list[Document]]:
    """Splits the documents into runs that padding enlarges by at most the factor `most_growth`."""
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
    """Returns a batch with one of these documents in each row, and an attention mask."""

    def rows(value: Tensor, padding: int = 0) -> Tensor:
        return pad_sequence([value[row, start:stop] for row, start, stop in group], True, padding)

    found = {
        key: rows(value, ignore_index * (key in _LABELS)) if _is_by_token(value, tokens) else value
        for key, value in batch.items()
        if key not in (*_OF_THE_PACKING, "attention_mask")
    }
    mask = rows(torch.ones_like(tokens))
    if _is_by_token(batch.get("position_ids"), tokens):  # Padding must not start a document.
        counted = found["position_ids"][:, :1] + torch.arange(mask.shape[1], device=mask.device)
        found["position_ids"] = found["position_ids"].where(mask.bool(), counted)
    return found | {"attention_mask": mask}
