"""`LinearMap`, the interface that every supported type of layer implements."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac._torch import own_parameter
from ekfac.linalg.products import gram


@dataclass(frozen=True)
class Placement:
    """What a layer needs to know about the net around it, and about the options."""

    batch_first: bool = True
    in_transformer: bool = False  # In torch's transformers, a 2-D input is one sequence.
    sua: bool = False
    plain_type: Any = None  # This is the registered class, if a subclass overrides `forward`.


@dataclass(frozen=True)
class Description:
    """The facts about a layer that are known before it is called.

    Attributes:
        role: It tells apart several maps in one module, and ends the layer's name.
        weight, bias: The names of the parameters in their module.
        weight_start, bias_start: This map's first row in a parameter that packs several maps.
        packed_outputs: This map's number of rows in such a parameter.
        sua: Whether a kernel's taps are treated as uncorrelated, and share one input factor.
        transposed: Whether the weight is stored as (inputs, outputs).
        elementwise: Whether each weight is a group with one input and one output, as in a norm
            layer.
        one_hot: Whether the input holds indices, as in an embedding.
        rows_are_input: Whether the input rows are the input itself. Layers that read the same
            tensor can then share an input factor.
        on_last_axis: Whether the features are on the last axis, so that all other axes hold rows.
        opt_in: Whether the layer is preconditioned only when `include=` names it.
    """

    role: str = ""
    weight: str = "weight"
    bias: str = "bias"
    weight_start: int | None = None
    bias_start: int | None = None
    packed_outputs: int | None = None
    groups: int = 1
    kernel: tuple[int, ...] = ()
    sua: bool = False
    transposed: bool = False
    elementwise: bool = False
    one_hot: bool = False
    rows_are_input: bool = False
    on_last_axis: bool = False
    opt_in: bool = False

    @property
    def reading(self) -> tuple[bool, int, bool]:
        """A key that is equal for layers which read a tied weight as the same matrix."""
        return self.transposed, self.groups, self.one_hot


class LayerHook(Protocol):
    """The interface through which a layer reports its calls to a recorder in `capture/`."""

    @property
    def layer(self) -> "LinearMap": ...

    @property
    def in_use(self) -> bool:
        """Whether the layer is preconditioned at present."""

    @property
    def keeps(self) -> bool:
        """Whether the coming step needs the layer's tensors, and not just the batch's size."""

    def accepts(self, module: nn.Module) -> bool:
        """Returns whether this call of the module can contribute to `.grad`."""

    def record(self, x: Tensor, output: Tensor) -> Tensor:
        """Records a call, and returns the output that the net must go on with."""

    def give_up(self) -> None:
        """Stops preconditioning the layer, because it has turned out not to be a linear map."""


class HostHooks(NamedTuple):
    """The functions for a module's forward hooks. With a `before`, `after` runs on errors too."""

    after: Callable[..., Any]
    before: Callable[..., Any] | None = None


class LinearMap:
    """A weight that a module applies at several positions of each example.

    Attributes:
        module: The module that holds the weight.
        host: The module whose calls are watched.
    """

    def __init__(self, module: Any, placement: Placement) -> None:
        self.module = self.host = module
        self.placement = placement
        self.description = self.describe()

    @classmethod
    def all_in(cls, module: nn.Module, placement: Placement) -> Sequence["LinearMap"]:
        """Returns the linear maps in a module. Most modules have one."""
        return [cls(module, placement)]

    def describe(self) -> Description:
        """Returns the layer's `Description`."""
        raise NotImplementedError

    @property
    def key(self) -> Any:
        """The key of the layer's state in `state_storage`."""
        return self.module

    @property
    def weight(self) -> Any:
        return own_parameter(self.module, self.description.weight)

    @property
    def bias(self) -> Any:
        return own_parameter(self.module, self.description.bias)

    def skip_reason(self) -> str | None:
        """Returns why this module cannot be preconditioned, or None if it can."""
        if (weight := self.weight) is None:
            return "the layer's weight is computed from other parameters, or absent"
        if not is_lazy(weight) and not weight.numel():
            return "the layer has no inputs or no outputs"
        return "complex weights are not supported" if weight.is_complex() else None

    # Recording calls

    def host_hooks(self, hooks: Sequence[LayerHook]) -> HostHooks:
        """Returns the forward hooks for the host, given a `LayerHook` for each of its maps."""
        return HostHooks(partial(self._report, hooks[0]))

    def _report(
        self, hook: LayerHook, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not hook.accepts(module):
            return None
        x = args[0] if args else next((v for v in kwargs.values() if torch.is_tensor(v)), None)
        if torch.is_tensor(x) and torch.is_tensor(output):
            return hook.record(x, output)
        if self.placement.plain_type is not None and hook.keeps:
            hook.give_up()
        return None

    def is_plain(self, x: Tensor, output: Tensor) -> bool:
        """Returns whether a subclass's call gave the same output as its registered base class."""
        if self.placement.plain_type is None:
            return True
        try:
            with torch.no_grad():
                plain = self.plain_output(x, output)
        except (RuntimeError, ValueError, IndexError):
            return False
        if plain.shape != output.shape:
            return False
        rounding = max(torch.finfo(t.dtype).eps for t in (plain, output)) ** 0.5
        return not (plain - output.detach()).float().norm() > rounding * plain.float().norm()

    def plain_output(self, x: Tensor, output: Tensor) -> Tensor:
        """Returns what the registered base class would have returned."""
        return self.placement.plain_type.forward(self.module, x)

    def kept_input(self, x: Tensor) -> Tensor:
        """Returns the tensor that the weight multiplies, which is kept until the step."""
        return x

    def example_axis(self, x: Tensor) -> int | None:
        """Returns the axis of the input and output that holds examples, or None if unbatched."""
        return 0

    def outer_axis(self, axis: int | None) -> int | None:
        """Translates `example_axis` into an axis of the host module's own arguments."""
        return axis

    def shows_examples(self, x: Tensor) -> bool:
        """Returns whether the length of the example axis is evidence of the batch size."""
        return True

    # Rows. These methods get a few examples at a time, with the example axis first. `x` is the
    # input and `gy` the gradient of the output.

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        """Returns the inputs as (group, example, position, feature), without the bias's 1."""
        raise NotImplementedError

    def output_rows(self, gy: Tensor) -> Tensor:
        """Returns the output gradients as (group, example, position, feature)."""
        raise NotImplementedError

    def row_pairs(self, x: Tensor, gy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields `input_rows` and `output_rows`, split by position if they would be too large."""
        yield self.input_rows(x, gy), self.output_rows(gy)

    def without_padding(self, x: Tensor, live: Tensor) -> Tensor:
        """Returns the input with zeros in each row where the mask `live` is False."""
        return x * live[..., None]

    def input_count(self, x: Tensor, rows: int) -> int:
        """Returns how many rows the input factor averages over, given the number of output rows."""
        return rows

    def input_moments(
        self, x: Tensor, gy: Tensor, diagonal: bool, with_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the input rows' Gram matrix, (group, n, n), and their sum if it is asked for."""
        return moments(self.input_rows(x, gy), diagonal, with_sum)

    def output_gram(self, gy: Tensor, diagonal: bool) -> Tensor:
        """Returns the Gram matrix of the output rows, (group, n, n), or only its diagonal."""
        return gram(self.output_rows(gy).flatten(1, 2), diagonal)

    def example_gradients(self, x: Tensor, gy: Tensor) -> Tensor:
        """Returns each example's gradient of the weight, (group, example, output, input)."""
        return total(outputs.mT @ inputs for inputs, outputs in self.row_pairs(x, gy))


def total(parts: Iterable[Tensor]) -> Tensor:
    """Sums one or more tensors. It overwrites the first."""
    return reduce(Tensor.add_, parts)


def moments(rows: Tensor, diagonal: bool, with_sum: bool) -> tuple[Tensor, Tensor | None]:
    """Returns the Gram matrix of (group, example, position, feature), and optionally its sum."""
    rows = rows.flatten(1, 2)
    return gram(rows, diagonal), rows.sum(1) if with_sum else None
