"""Calls under `vmap`, and on sparse or nested input, as the plain calls that they equal."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ekfac._torch import hookable, unwrap_vmap
from ekfac.layers.base import LinearMap


class Plain(NamedTuple):
    """A call, as a layer on dense tensors would have made it."""

    x: Tensor
    handed_on: Tensor  # the output that the net must go on with
    receiver: Tensor  # which gets the output's gradient
    arrange: Callable[[Tensor], Tensor]  # gives the receiver, or its gradient, the plain shape
    source: Tensor  # the input, as autograd knows it


def plain_call(layer: LinearMap, x: Tensor, output: Tensor) -> Plain | None:
    """None if a transform of torch.func is taking derivatives of the call."""
    behind_x, behind_output = unwrap_vmap(x), unwrap_vmap(output)
    if behind_x is None or behind_output is None:
        return None
    if behind_x[1] and behind_output[1]:
        output = output.clone()  # since a view would lose its hook
        behind_output = unwrap_vmap(output)
        assert behind_output is not None
        (source, x_axes), (receiver, axes) = behind_x, behind_output
        axis = layer.example_axis(x), layer.example_axis(_mapped_first(source, x_axes))
        arrange = partial(_as_batch, layer, *axis)
        return Plain(arrange(x_axes, source), output, receiver, partial(arrange, axes), source)
    output, receiver = hookable(output)
    if output.is_nested:
        return Plain(_rows(x.detach()), output, receiver, _rows, x)
    return Plain(x, output, receiver, partial(torch.reshape, shape=output.shape), x)


def _rows(nested: Tensor) -> Tensor:
    return torch.cat(nested.unbind())


def _mapped_first(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor.movedim(axes, list(range(len(axes))))


def _as_batch(
    layer: LinearMap, inner: int | None, outer: int | None, axes: list[int], tensor: Tensor
) -> Tensor:
    """`inner` and `outer` are the layer's example axes, without and with the mapped ones."""
    tensor = _mapped_first(tensor, axes)
    if layer.description.on_last_axis and outer is not None:
        return tensor.movedim(0, outer)
    tensor = tensor.flatten(0, len(axes) - 1)
    return tensor if inner is None else tensor.movedim(0, inner).flatten(inner, inner + 1)
