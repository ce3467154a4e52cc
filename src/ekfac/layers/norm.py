"""The scale and shift of norm layers.

Each feature is a group with one input and one output, so the block of the Fisher matrix is
diagonal.
"""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor, nn

from ekfac._torch import unbatched_ndim
from ekfac.layers.base import Description, LinearMap
from ekfac.layers.linear import Linear


class Norm(LinearMap):
    """A norm layer, whose input rows are the features once they have been normalised."""

    def describe(self) -> Description:
        return Description(elementwise=True, opt_in=True)

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        return self.output_rows(x)

    def example_gradients(self, x: Tensor, gy: Tensor) -> Tensor:
        return self.output_rows(x * gy).sum(2, keepdim=True)

    def plain_output(self, x: Tensor, output: Tensor) -> Tensor:
        # The module's own forward would move its running statistics a second time.
        scaled: Tensor = self.kept_input(x) * self._spread(self.weight, x)
        return scaled if self.bias is None else scaled + self._spread(self.bias, x)

    def _spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        """Reshapes a parameter so that it broadcasts over the input."""
        return parameter


class LastAxesNorm(Norm, Linear):
    """`nn.LayerNorm` and `nn.RMSNorm`, whose features are the last axes."""

    def describe(self) -> Description:
        return replace(super().describe(), on_last_axis=len(self.module.normalized_shape) == 1)

    def example_axis(self, x: Tensor) -> int | None:
        return self.axis_among(x.ndim - self.weight.ndim)

    def output_rows(self, gy: Tensor) -> Tensor:
        return gy.reshape(len(gy), -1, self.weight.numel(), 1).movedim(2, 0)

    def kept_input(self, x: Tensor) -> Tensor:
        normalise = F.rms_norm if isinstance(self.module, nn.RMSNorm) else F.layer_norm
        return normalise(x, self.module.normalized_shape, eps=self.module.eps)


class ChannelNorm(Norm):
    """A norm layer whose features are the channels, on the axis after the examples."""

    def output_rows(self, gy: Tensor) -> Tensor:
        return gy.reshape(len(gy), self.weight.numel(), -1, 1).transpose(0, 1)

    def _spread(self, parameter: Tensor, x: Tensor) -> Tensor:
        leading_axes = 1 if self.example_axis(x) is None else 2
        return parameter.view(-1, *[1] * (x.ndim - leading_axes))

    def _running_statistics(self) -> tuple[Tensor | None, Tensor | None]:
        """Returns the running mean and variance if the module uses them, or else two Nones."""
        module = self.module
        return (None, None) if module.training else (module.running_mean, module.running_var)


class GroupNorm(ChannelNorm):
    """`nn.GroupNorm`."""

    def kept_input(self, x: Tensor) -> Tensor:
        return F.group_norm(x, self.module.num_groups, eps=self.module.eps)


class BatchNorm(ChannelNorm):
    """Batch norm of one to three axes."""

    def kept_input(self, x: Tensor) -> Tensor:
        mean, variance = self._running_statistics()
        return F.batch_norm(x, mean, variance, training=mean is None, eps=self.module.eps)


class InstanceNorm(ChannelNorm):
    """Instance norm of one to three axes, which also takes unbatched input."""

    def example_axis(self, x: Tensor) -> int | None:
        return None if x.ndim == unbatched_ndim(self.module) else 0

    def kept_input(self, x: Tensor) -> Tensor:
        mean, variance = self._running_statistics()
        batch = x[None] if self.example_axis(x) is None else x
        return F.instance_norm(
            batch, mean, variance, use_input_stats=mean is None, eps=self.module.eps
        ).view_as(x)
