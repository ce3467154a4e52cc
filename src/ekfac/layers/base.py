"""What the library knows of a layer: its description, its hooks and its rows."""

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
    """What a layer is told of the net around it."""

    batch_first: bool = True
    in_transformer: bool = False  # where an input of two axes is one sequence
    sua: bool = False
    plain_type: Any = None  # the registered class, if the module's own has changed the call


@dataclass(frozen=True)
class Description:
    """All that a layer says of itself before it is called."""

    role: str = ""  # tells apart the maps of one module, and ends the layer's name
    weight: str = "weight"
    bias: str = "bias"
    # Where a parameter packs several maps: this one's first row in each, and its outputs.
    weight_start: int | None = None
    bias_start: int | None = None
    packed_outputs: int | None = None
    groups: int = 1
    kernel: tuple[int, ...] = ()
    sua: bool = False
    transposed: bool = False  # the weight is stored inputs first
    elementwise: bool = False  # each weight is a group, with one input and one output
    one_hot: bool = False  # input rows are indices
    rows_are_input: bool = False  # so layers with one input have one input factor
    on_last_axis: bool = False  # so every axis before that holds rows
    opt_in: bool = False  # preconditioned only when `include` names it

    @property
    def reading(self) -> tuple[bool, int, bool]:
        """Equal for layers that read a tied weight as the same matrix."""
        return self.transposed, self.groups, self.one_hot


class LayerHook(Protocol):
    """A layer's line to a recorder."""

    @property
    def layer(self) -> "LinearMap": ...

    @property
    def in_use(self) -> bool:
        """Whether the layer is preconditioned at present."""

    @property
    def keeps(self) -> bool:
        """Whether the coming step needs the layer's tensors, and not just the batch's size."""

    def accepts(self, module: nn.Module) -> bool:
        """Whether this call of the module can end in `.grad`."""

    def record(self, x: Tensor, output: Tensor) -> Tensor:
        """Enters a call, and returns the output that the net must go on with."""

    def give_up(self) -> None:
        """Gives the layer up, as no plain linear map."""


class HostHooks(NamedTuple):
    """The bodies of a module's forward hooks. With a `before`, `after` runs on an error too."""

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
        """The linear maps in a module."""
        return [cls(module, placement)]

    def describe(self) -> Description:
        raise NotImplementedError

    @property
    def key(self) -> Any:
        """What users find the layer's state under, in `state_storage`."""
        return self.module

    @property
    def weight(self) -> Any:
        return own_parameter(self.module, self.description.weight)

    @property
    def bias(self) -> Any:
        return own_parameter(self.module, self.description.bias)

    def skip_reason(self) -> str | None:
        """Why this module cannot be preconditioned, if it cannot."""
        if (weight := self.weight) is None:
            return "the layer's weight is computed from other parameters, or absent"
        if not is_lazy(weight) and not weight.numel():
            return "the layer has no inputs or no outputs"
        return "complex weights are not supported" if weight.is_complex() else None

    # Capture

    def host_hooks(self, hooks: Sequence[LayerHook]) -> HostHooks:
        """Those by which the host reports its calls, given a `LayerHook` for each of its maps."""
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
        """Whether a subclass's call gave what the type that it derives from would give."""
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
        """What the registered type would have returned, to check a subclass against."""
        return self.placement.plain_type.forward(self.module, x)

    def kept_input(self, x: Tensor) -> Tensor:
        """What the weight multiplies, if that can only be known during the forward pass."""
        return x

    def example_axis(self, x: Tensor) -> int | None:
        """The axis of the input and output that holds examples, or None for a lone example."""
        return 0

    def outer_axis(self, axis: int | None) -> int | None:
        """That axis in the module's own arguments."""
        return axis

    def shows_examples(self, x: Tensor) -> bool:
        """Whether the length of that axis says anything of the batch's size."""
        return True

    # Rows. These get a few examples at a time, example axis first.

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        """(group, example, position, input feature), without the bias's 1."""
        raise NotImplementedError

    def output_rows(self, gy: Tensor) -> Tensor:
        """(group, example, position, output feature)."""
        raise NotImplementedError

    def row_pairs(self, x: Tensor, gy: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """`input_rows` and `output_rows`, for as many positions at a time as is safe."""
        yield self.input_rows(x, gy), self.output_rows(gy)

    def without_padding(self, x: Tensor, live: Tensor) -> Tensor:
        """The input of a layer `on_last_axis`, with a row of zeros wherever it is not live."""
        return x * live[..., None]

    def input_count(self, x: Tensor, rows: int) -> int:
        """How many rows the input factor averages over, given the number of output rows."""
        return rows

    def input_moments(
        self, x: Tensor, gy: Tensor, diagonal: bool, with_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The Gram matrix of the input rows, and their sum if the bias needs it."""
        return moments(self.input_rows(x, gy), diagonal, with_sum)

    def output_gram(self, gy: Tensor, diagonal: bool) -> Tensor:
        return gram(self.output_rows(gy).flatten(1, 2), diagonal)

    def example_gradients(self, x: Tensor, gy: Tensor) -> Tensor:
        """Each example's gradient of the weight, (group, example, output, input)."""
        return total(outputs.mT @ inputs for inputs, outputs in self.row_pairs(x, gy))


def total(parts: Iterable[Tensor]) -> Tensor:
    """The sum of one or more new tensors, made in the first."""
    return reduce(Tensor.add_, parts)


def moments(rows: Tensor, diagonal: bool, with_sum: bool) -> tuple[Tensor, Tensor | None]:
    rows = rows.flatten(1, 2)
    return gram(rows, diagonal), rows.sum(1) if with_sum else None
