"""A number for each example that the net is called on, by which it is known if it comes again."""

from typing import Any

import torch
from torch import Tensor

from ekfac.capture.examples import tensors_in

_MOST_ELEMENTS = 1024  # of an example's tensor. They are spread over it
_MIXER = 6364136223846793005  # Knuth's multiplier, for products that wrap around at 64 bits
_BITS = 48  # which JSON's readers and a float64 both hold exactly


def tags_of(arguments: Any) -> Tensor | None:
    """Of the plain tensors that are as long as the first. Zeros at a row's end add nothing."""
    tensors = [tensor.detach() for tensor in tensors_in(arguments) if _is_plain(tensor)]
    if not tensors:
        return None
    tags = tensors[0].new_zeros(tensors[0].shape[0], dtype=torch.int64)
    for tensor in (tensor for tensor in tensors if tensor.shape[0] == tags.shape[0]):
        rows = tensor.reshape(tensor.shape[0], -1)
        bits = rows[:, :: rows.shape[1] // _MOST_ELEMENTS | 1].float().view(torch.int32)
        places = _mixed(_mixed(torch.arange(1, bits.shape[1] + 1, device=bits.device)))
        tags = _mixed(tags + (bits * places).sum(1).to(tags.device))
    return tags & (2**_BITS - 1)


def _mixed(numbers: Tensor) -> Tensor:
    product = numbers * _MIXER
    return product ^ (product >> 32)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    has_values = is_dense and not (tensor.is_complex() or tensor.is_meta or tensor.is_quantized)
    return has_values and tensor.ndim > 0 and tensor.numel() > 0
