"""Layers that apply a matrix to the last axis of their input."""

from torch import Tensor

from ekfac.layers.base import Description, LinearMap


class Linear(LinearMap):
    """`nn.Linear`. Every axis between the examples and the features counts as positions."""

    def describe(self) -> Description:
        return Description(rows_are_input=True, on_last_axis=True)

    def example_axis(self, x: Tensor) -> int | None:
        return self.axis_among(x.ndim - 1)

    def axis_among(self, leading_axes: int) -> int | None:
        """Returns which of the axes before the features holds the examples, or else None."""
        if leading_axes >= 2:
            return 0 if self.placement.batch_first else 1
        return 0 if leading_axes == 1 and not self.placement.in_transformer else None

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return x.reshape(1, len(x), -1, x.shape[-1])

    def output_rows(self, gy: Tensor) -> Tensor:
        return gy.reshape(1, len(gy), -1, gy.shape[-1])


class TransposedLinear(Linear):
    """Hugging Face's Conv1D, which is a linear layer with its weight stored inputs first."""

    def describe(self) -> Description:
        return Description(rows_are_input=True, on_last_axis=True, transposed=True)
