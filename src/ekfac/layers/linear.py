"""Linear maps of the last axis."""

from torch import Tensor

from ekfac.layers.base import Layer


class Linear(Layer):
    _rows_are_input = True

    def example_axis(self, x: Tensor) -> int | None:
        return self._axis_among(x.ndim - 1)

    def _axis_among(self, leading_axes: int) -> int | None:
        """Which of the axes before the features holds the examples."""
        if leading_axes >= 2:
            return 0 if self._batch_first else 1
        return 0 if leading_axes == 1 and not self._in_transformer else None

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return x.reshape(1, len(x), -1, x.shape[-1])

    def output_rows(self, gy: Tensor) -> Tensor:
        return gy.reshape(1, len(gy), -1, gy.shape[-1])


class TransposedLinear(Linear):
    """Hugging Face's Conv1D, which is a linear layer with its weight stored inputs first."""

    transposed = True
