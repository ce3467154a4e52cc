"""The forms of a loader's batches."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from ekfac.capture.examples import tensors_in
from ekfac.distributed.shards import device_of

Axis = Callable[[Tensor], int | None]  # gives the axis that holds a tensor's examples, if any does


@dataclass(frozen=True)
class Item:
    """A batch, as the net's arguments and the second argument of the loss.

    Attributes:
        names: Of the net's parameters, in order.
        is_part: Whether it was cut from a loader's batch.
    """

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any
    names: tuple[str, ...] = ()
    is_part: bool = False

    @classmethod
    def of(cls, batch: Any, net: nn.Module) -> "Item":
        """On the device of the net's first parameter."""
        device, signature = device_of(next(net.parameters())), signature_of(net)
        batch, parameters = moved(batch, device), signature.parameters
        names = getattr(batch, "_fields", ())[:-1]  # of a named tuple's inputs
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
        """For `Meaning.read`."""
        named = self.target if isinstance(self.target, Mapping) else {}
        inputs = dict(zip(self.names, self.args, strict=False)) | self.kwargs
        return {**inputs, **named, "labels": self.labels}

    def map(self, function: Callable[[Tensor], Tensor]) -> "Item":
        """With that in place of each tensor."""
        parts = self.args, self.kwargs, self.target
        args, kwargs, target = mapped(lambda t: function(t) if isinstance(t, Tensor) else t, parts)
        return replace(self, args=args, kwargs=kwargs, target=target)

    def to(self, device: torch.device) -> "Item":
        args, kwargs, target = moved((self.args, self.kwargs, self.target), device)
        return replace(self, args=args, kwargs=kwargs, target=target)

    def part(
        self, examples: Sequence[int], total: int, axis_of: Axis | None = None
    ) -> "Item | None":
        """Returns some of the `total` examples, or None if no input has anything to cut."""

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
    """Returns that of its `forward`. Finding it takes as long as a small net's pass."""
    function = getattr(net.forward, "__func__", None)
    is_of_class = function is not None and function is getattr(type(net), "forward", None)
    return _signature_of_method(function) if is_of_class else inspect.signature(net.forward)


@lru_cache(maxsize=16)
def _signature_of_method(function: Any) -> inspect.Signature:
    return inspect.signature(MethodType(function, object))


def cut(structure: Any, examples: Sequence[int], total: int, axis_of: Axis) -> Any:
    """Takes some examples from nested tensors and lists. All else is taken to be shared."""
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
        # A list with an entry for each example, unless its entries are batches themselves.
        if not tensors or any(axis_of(tensor) is None for tensor in tensors):
            return type(structure)(structure[n] for n in examples)
    if hasattr(structure, "__array_interface__") and getattr(structure, "shape", ())[:1] == (
        total,
    ):
        return structure[list(examples)]
    return _children(lambda child: cut(child, examples, total, axis_of), structure, lambda x: x)


def require_loader(name: str, loader: Any) -> None:
    if not isinstance(loader, Iterable) or isinstance(loader, Tensor | Mapping):
        raise TypeError(
            f"{name} must be a loader or a list of batches, not {type(loader).__name__}"
        )


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested


def is_empty(batch: Any) -> bool:
    """A collator that filters its examples may be left with none."""
    if batch is None or (isinstance(batch, Mapping | tuple | list) and not batch):
        return True
    sizes = [tensor.numel() for tensor in tensors_in(batch) if tensor.ndim]
    return bool(sizes) and not any(sizes)


def moved(item: Any, device: torch.device) -> Any:
    """Other objects, such as graphs, are moved by their own `to`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # autograd cannot save what was made under inference_mode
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
