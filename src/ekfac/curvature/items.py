"""The forms of a loader's batches."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ekfac.capture.examples import tensors_in
from ekfac.distributed.shards import device_of


@dataclass(frozen=True)
class Item:
    """A batch, as the net's arguments and the second argument of the loss."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    target: Any

    @classmethod
    def of(cls, batch: Any, net: nn.Module) -> "Item":
        """On the device of the net's first parameter."""
        device, signature = device_of(next(net.parameters())), inspect.signature(net.forward)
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
        return item

    @property
    def labels(self) -> Any:
        return self.target.get("labels") if isinstance(self.target, Mapping) else self.target

    @property
    def by_name(self) -> dict[str, Any]:
        """For `Prediction.of`."""
        named = self.target if isinstance(self.target, Mapping) else self.kwargs
        return {**named, "labels": self.labels}

    def part(self, examples: slice, total: int) -> "Item | None":
        """Some of the examples, if all that has a first axis of that length has them there."""
        if not any(t.ndim and len(t) == total for t in tensors_in((self.args, self.kwargs))):
            return None

        def cut(leaf: Any) -> Any:
            has_examples = isinstance(leaf, Tensor) and leaf.ndim and len(leaf) == total
            return leaf[examples] if has_examples else leaf

        return Item(*_mapped(cut, (self.args, self.kwargs, self.target)))


def moved(item: Any, device: torch.device) -> Any:
    """Other objects, such as graphs, are moved by their own `to`."""
    return _mapped(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, item)


def _mapped(function: Callable[[Any], Any], item: Any) -> Any:
    if isinstance(item, Mapping):
        return {key: _mapped(function, value) for key, value in item.items()}
    if type(item) in (tuple, list):
        return type(item)(_mapped(function, value) for value in item)
    if hasattr(item, "_asdict") and not hasattr(item, "to"):
        return type(item)(*(_mapped(function, value) for value in item))
    return function(item)
