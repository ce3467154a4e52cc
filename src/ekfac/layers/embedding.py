"""Embeddings, which are linear layers on one-hot rows. Those rows are never built."""

import torch
from torch import Tensor

from ekfac.layers.base import Description
from ekfac.layers.linear import Linear


class Embedding(Linear):
    """`nn.Embedding`. Its input factor is diagonal, and holds the frequency of each token."""

    def describe(self) -> Description:
        return Description(transposed=True, one_hot=True, on_last_axis=True, opt_in=True)

    def example_axis(self, x: Tensor) -> int | None:
        return self.axis_among(x.ndim)

    def shows_examples(self, x: Tensor) -> bool:
        # Position indices come as (T,) or (1, T), and say nothing of the batch.
        return x.ndim > 1 and x.shape[self.example_axis(x) or 0] != 1

    def skip_reason(self) -> str | None:
        if self.module.sparse:
            return "its gradient is sparse"
        if self.module.scale_grad_by_freq:
            return "scale_grad_by_freq makes its gradient something other than the loss's"
        return super().skip_reason()

    def input_rows(self, x: Tensor, gy: Tensor) -> Tensor:
        """Returns the indices, (1, example, position, 1). Padding gets one past the last index."""
        if self.module.padding_idx is not None:
            x = x.masked_fill(x == self.module.padding_idx, self.module.num_embeddings)
        return x.reshape(1, len(x), -1, 1).long()

    def without_padding(self, x: Tensor, live: Tensor) -> Tensor:
        return x.long().where(live, len(self.weight))

    def input_moments(
        self, x: Tensor, gy: Tensor, diagonal: bool, with_sum: bool
    ) -> tuple[Tensor, None]:
        tokens = self.input_rows(x, gy).flatten()
        # `bincount` would cause a host sync, and MPS cannot always add integers by index.
        counts = gy.new_zeros(
            len(self.weight) + 1, dtype=torch.promote_types(gy.dtype, torch.float32)
        )
        return counts.index_add_(0, tokens, counts.new_ones(len(tokens)))[None, :-1], None
