"""What the library needs to know of a type of layer."""

from typing import Any, ClassVar

from torch import Tensor, nn

from ekfac.products import gram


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

    _opt_in: ClassVar[bool] = False  # preconditioned only when `include` names it
    _elementwise: ClassVar[bool] = False
    _one_hot: ClassVar[bool] = False  # input rows are indices
    _rows_are_input: ClassVar[bool] = False  # so layers with one input have one input factor

    def __init__(self, module: nn.Module) -> None:
        self.module: Any = module
        self._host = module  # the module whose calls are watched
        self._weight_name, self._bias_name = "weight", "bias"
        self._weight_start: int | None = None
        self._bias_start: int | None = None
        self._batch_first = True
        self._in_transformer = False  # where an input of two axes is one sequence
        self._sua = False
        self._plain_type: type[nn.Module] | None = None  # set if a subclass changed the call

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

    # The rest is for the built-in layers, and may change between releases.

    @classmethod
    def _split(cls, module: nn.Module) -> dict[str, "Layer"]:
        """The linear maps in a module, by the suffix of their name."""
        return {"": cls(module)}

    # getattr would run a parametrisation, and spectral norm's changes the model.
    @property
    def _weight(self) -> Any:
        return self.module._parameters.get(self._weight_name)

    @property
    def _bias(self) -> Any:
        return self.module._parameters.get(self._bias_name)

    @property
    def _kernel(self) -> tuple[int, ...]:
        return ()

    def _objection(self) -> str | None:
        """Why this module cannot be preconditioned, if it cannot."""
        if self._weight is None:
            return "the layer's weight is computed from other parameters, or absent"
        return "complex weights are not supported" if self._weight.is_complex() else None

    def _plain_output(self, x: Tensor, output: Tensor) -> Tensor:
        """What the registered type would have returned, to check a subclass against."""
        assert self._plain_type is not None
        return self._plain_type.forward(self.module, x)

    def _kept_input(self, x: Tensor) -> Tensor:
        """What the weight multiplies, if that can only be known during the forward pass."""
        return x

    def _examples(self, x: Tensor) -> int | None:
        """How many examples the call shows the batch to have, if it shows that."""
        axis = self.example_axis(x)
        return None if axis is None else x.shape[axis]

    def _input_count(self, x: Tensor, rows: int) -> int:
        """How many rows the input factor averages over, given the number of output rows."""
        return rows

    def _input_moments(
        self, x: Tensor, gy: Tensor, diagonal: bool, with_sum: bool
    ) -> tuple[Tensor, Tensor | None]:
        """The Gram matrix of the input rows, and their sum if the bias needs it."""
        return moments(self.input_rows(x, gy), diagonal, with_sum)

    def _output_gram(self, gy: Tensor, diagonal: bool) -> Tensor:
        return gram(self.output_rows(gy).flatten(1, 2), diagonal)

    def _example_gradients(self, x: Tensor, gy: Tensor) -> Tensor:
        """Each example's gradient of the weight, (group, example, output, input)."""
        return self.output_rows(gy).mT @ self.input_rows(x, gy)


def moments(rows: Tensor, diagonal: bool, with_sum: bool) -> tuple[Tensor, Tensor | None]:
    rows = rows.flatten(1, 2)
    return gram(rows, diagonal), rows.sum(1) if with_sum else None
