"""The interface by which users describe a type of layer."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ekfac.layers.base import Description, LinearMap, Placement


class Layer:
    """Describes a module as one linear map, applied at several positions of each example.

    The module has a parameter `weight` of shape (outputs, inputs), and may have a `bias`.
    A subclass says where the rows are, by `input_rows` and `output_rows`, and is named in
    a call of `register_layer`. Both methods get a few examples at a time, example axis first.

    Attributes:
        module: The module that is described.
        transposed: Set it on the class if the weight is stored as (inputs, outputs).
    """

    transposed: ClassVar[bool] = False

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module

    @property
    def groups(self) -> int:
        """How many independent maps lie side by side along the weight's first axis."""
        return 1

    def example_axis(self, x: Tensor) -> int | None:
        """The axis of the input and output that holds examples, or None for a lone example."""
        return 0

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        """The input as (group, example, position, input feature), without the bias's 1.

        `gy` is there for layers whose positions depend on the size of the output.
        """
        raise NotImplementedError

    def output_rows(self, gy: Tensor) -> Tensor:
        """The output's gradient as (group, example, position, output feature)."""
        raise NotImplementedError


class Custom(LinearMap):
    """A user's `Layer`, as the library sees it. Wrapping it keeps our names off their class."""

    def __init__(self, layer: Layer, placement: Placement) -> None:
        self.layer = layer
        super().__init__(layer.module, placement)

    def describe(self) -> Description:
        return Description(groups=int(self.layer.groups), transposed=self.layer.transposed)

    def example_axis(self, x: Tensor) -> int | None:
        return self.layer.example_axis(x)

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return self.layer.input_rows(x, gy)

    def output_rows(self, gy: Tensor) -> Tensor:
        return self.layer.output_rows(gy)
