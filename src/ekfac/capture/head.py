"""How a net's output relates to the last layer that was recorded, found with a backward pass.

Shapes alone do not say which axis of an output holds that layer's features, since two sizes may be
equal by chance. A gradient that starts at known entries of the output does.
"""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from ekfac.capture.side_pass import Destination


class Head:
    """The last recorded call. It is not the real head if that is frozen, skipped or no module.

    Args:
        backward: Takes a gradient of `output`, and returns the one that reaches the call.

    Attributes:
        width: The call's number of output features.
        rows: How many feature vectors it made: one for each example and position.
    """

    def __init__(
        self, call: Destination, output: Tensor, backward: Callable[[Tensor], Tensor | None]
    ) -> None:
        self._call, self._output, self._backward = call, output, backward
        self.has_features_last = call.call.layer.description.on_last_axis
        self._feature_dim = -1 if self.has_features_last else int(call.call.axis is not None)
        self.width = call.sizes[self._feature_dim]
        self.rows = math.prod(call.sizes) // max(self.width, 1)

    def gradient(self, seed: Tensor) -> Tensor | None:
        """Returns the call's output gradient as (row, feature), or None if none reaches it."""
        can_run = self._call.edge is not None and self._output.requires_grad
        if not can_run or seed.is_meta or (found := self._backward(seed)) is None:
            return None
        return self._call.arrange(found).movedim(self._feature_dim, -1).reshape(-1, self.width)

    @cached_property
    def feature(self) -> int | None:
        """The only feature that `output[:, 0, ..., 1]` depends on. None if there are several."""
        seed = torch.zeros_like(self._output)
        (seed[:, 0] if seed.ndim > 2 else seed)[..., min(1, seed.shape[-1] - 1)] = 1
        gradient = self.gradient(seed)
        reached = [] if gradient is None else gradient.any(0).nonzero().flatten().tolist()
        return reached[0] if len(reached) == 1 else None

    @property
    def axis(self) -> int | None:
        """The axis of the output that holds the features: 1, -1, or None if neither does."""
        sizes = self._output.shape
        if self.feature == min(1, self.width - 1) and sizes[-1] == self.width:
            return -1
        return 1 if self.feature == 0 and len(sizes) > 2 and sizes[1] == self.width else None
