"""What nn.MultiheadAttention does between its projections. torch offers no call for it alone."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any]) -> tuple[Tensor, Any]:
    """The mixed values and the attention weights, as torch would have them before `out_proj`.

    The tensors are projected, and are (position, example, feature) or (position, feature).
    `given` holds the other arguments of `F.multi_head_attention_forward`.
    """
    lone, heads = query.ndim == 2, given["num_heads"]
    query, key, value = (tensor[:, None] if lone else tensor for tensor in (query, key, value))
    examples, needs_weights = query.shape[1], given.get("need_weights", True)
    causal = given.get("is_causal", False) and given.get("key_padding_mask") is None
    causal = causal and not needs_weights
    mask = None if causal else _mask(given, (examples, heads, len(query), len(key)), query.dtype)
    extras = [] if given["bias_k"] is None else [(given["bias_k"], given["bias_v"])]
    extras += [(key.new_zeros(1, 1, key.shape[-1]),) * 2] * given["add_zero_attn"]
    for extra_key, extra_value in extras:
        key = torch.cat([key, extra_key.expand(1, examples, -1)])
        value = torch.cat([value, extra_value.expand(1, examples, -1)])
        mask = None if mask is None else F.pad(mask, (0, 1))
    query, key, value = (
        tensor.unflatten(-1, (heads, -1)).permute(1, 2, 0, 3) for tensor in (query, key, value)
    )
    dropout, weights = given["dropout_p"] if given.get("training", True) else 0.0, None
    if needs_weights:
        scores = query / math.sqrt(query.shape[-1]) @ key.mT
        weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
        mixed = weights @ value
        weights = weights.mean(1) if given.get("average_attn_weights", True) else weights
        weights = weights[0] if lone else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal)
    mixed = mixed.permute(2, 0, 1, 3).flatten(2)
    return mixed[:, 0] if lone else mixed, weights


def _mask(given: dict[str, Any], sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    """What is added to scores of `sizes`, (example, head, query, key)."""
    mask, padding = (_additive(given.get(n), dtype) for n in ("attn_mask", "key_padding_mask"))
    if mask is not None:
        mask = mask.reshape(sizes if mask.ndim == 3 else (1, 1, *sizes[2:]))
    if padding is None:
        return mask
    padding = padding.reshape(sizes[0], 1, 1, sizes[3])
    return padding if mask is None else mask + padding


def _additive(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None or mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(mask, -math.inf)
