"""`nn.MultiheadAttention` as four linear layers: query, key, value and output.

The module never calls its projections as modules, so hooks cannot see them. It makes one call of
`F.multi_head_attention_forward` instead. On a step that records, a `TorchFunctionMode` replaces
that call by the four projections and the attention between them, and reports each projection.
"""

import inspect
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ekfac._torch import own_parameter
from ekfac.layers.base import Description, HostHooks, LayerHook, Placement
from ekfac.layers.linear import Linear

# The attention between the projections, for which torch has no function of its own


def attend(query: Tensor, key: Tensor, value: Tensor, given: dict[str, Any]) -> tuple[Tensor, Any]:
    """Returns the attention's output before `out_proj`, and its weights, as torch computes them.

    Args:
        query, key, value: The projected tensors, (position, example, feature) or (position,
            feature).
        given: The other arguments of `F.multi_head_attention_forward`, by name.
    """
    is_unbatched, heads = query.ndim == 2, given["num_heads"]
    query, key, value = (
        tensor[:, None] if is_unbatched else tensor for tensor in (query, key, value)
    )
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
        weights = weights[0] if is_unbatched else weights
    else:
        mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout, causal)
    mixed = mixed.permute(2, 0, 1, 3).flatten(2)
    return mixed[:, 0] if is_unbatched else mixed, weights


def _mask(given: dict[str, Any], sizes: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
    """Merges both masks into one to add to scores of `sizes`, (example, head, query, key)."""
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


# Intercepting the module's call

PROJECTIONS = ("query", "key", "value", "out_proj")

# A listener takes a projection's role, input and output, and returns the output to go on with.
ProjectionListener = Callable[[str, Tensor, Tensor], Tensor]

_ARGUMENTS = tuple(inspect.signature(F.multi_head_attention_forward).parameters)


class _Interception(TorchFunctionMode):
    """Replaces one module's call of torch's attention, in order to see its projections."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module
        # Several preconditioners share one interception, since a second would never be reached.
        self.listeners: dict[int, ProjectionListener] = {}
        self.interrupt: KeyboardInterrupt | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
            # A causal hint without its mask is left to torch, which raises for it.
            valid = given.get("attn_mask") is not None or not given.get("is_causal")
            if valid and self._is_the_modules(given["out_proj_weight"]):
                try:
                    return self._attend(given)
                except KeyboardInterrupt as interrupt:
                    # Hooks do not run after Ctrl-C. So it is held back until the hook that ends the
                    # interception raises it.
                    self.interrupt = interrupt
                    return given["query"], None
        return func(*args, **kwargs or {})

    def _is_the_modules(self, weight: Tensor) -> bool:
        """Returns whether the call is this module's own.

        A Ctrl-C just outside `_attend` leaves the interception active until the module's next call,
        and other modules may run in between.
        """
        own = own_parameter(self.module.out_proj, "weight")
        return own is None or own is weight

    def _attend(self, given: dict[str, Any]) -> Any:
        """Computes what torch's function would, from its arguments, and reports each projection."""
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{role[0]}_proj_weight"] for role in PROJECTIONS[:3]]
        else:
            weights = given["in_proj_weight"].chunk(3)
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        query, key, value = (
            self._project(role, given[role], weight, bias)
            for role, weight, bias in zip(PROJECTIONS, weights, biases, strict=False)
        )
        mixed, attention = attend(query, key, value, given)
        output = self._project("out_proj", mixed, given["out_proj_weight"], given["out_proj_bias"])
        return output, attention

    def _project(self, role: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = F.linear(x, weight, bias)
        for listener in self.listeners.values():
            output = listener(role, x, output)
        return output


class _Running(threading.local):
    """The interceptions that are active in this thread, with the innermost last."""

    def __init__(self) -> None:
        self.stack: list[_Interception] = []


_running = _Running()


def listen(module: nn.Module, key: int, listener: ProjectionListener) -> None:
    """Reports the projections of the module's coming call to the listener."""
    stack = _running.stack
    if not stack or stack[-1].module is not module:
        stack.append(_Interception(module).__enter__())
    stack[-1].listeners[key] = listener


def stop_listening(module: nn.Module) -> None:
    """Ends the interception that `listen` began, if there is one."""
    stack = _running.stack
    if stack and stack[-1].module is module:
        ended = stack.pop()
        ended.__exit__(None, None, None)
        if ended.interrupt is not None:
            raise ended.interrupt


# The layer


class Projection(Linear):
    """One of attention's four linear maps, which `role` names."""

    def __init__(self, attention: Any, placement: Placement, role: str) -> None:
        self._role = role
        super().__init__(attention.out_proj if role == "out_proj" else attention, placement)
        self.host = attention

    @classmethod
    def all_in(cls, module: nn.Module, placement: Placement) -> list["Projection"]:
        return [cls(module, placement, role) for role in PROJECTIONS]

    def describe(self) -> Description:
        role, module = self._role, self.module
        if role == "out_proj":
            return Description(role, rows_are_input=True, on_last_axis=True)
        start = PROJECTIONS.index(role) * int(module.embed_dim)
        packed = module.kdim == module.vdim == module.embed_dim
        return Description(
            role,
            weight="in_proj_weight" if packed else f"{role[0]}_proj_weight",
            bias="in_proj_bias",
            weight_start=start if packed else None,
            bias_start=start,
            packed_outputs=int(module.embed_dim),
            rows_are_input=True,
            on_last_axis=True,
        )

    @property
    def key(self) -> Any:
        return (self.module, self._role) if self.module is self.host else self.module

    def host_hooks(self, hooks: Sequence[LayerHook]) -> HostHooks:
        return HostHooks(partial(_after, hooks), partial(_before, hooks))

    def outer_axis(self, axis: int | None) -> int | None:
        return 0 if axis == 1 and self.host.batch_first else axis

    def axis_among(self, leading_axes: int) -> int | None:
        # The module has put the sequence first by the time that the projections are made.
        return 1 if leading_axes == 2 else None


def _before(hooks: Sequence[LayerHook], module: nn.Module, args: Any, kwargs: Any) -> None:
    """Starts the interception before the module runs, if any projection is being recorded."""
    by_role = {hook.layer.description.role: hook for hook in hooks}

    def report(role: str, x: Tensor, output: Tensor) -> Tensor:
        return by_role[role].record(x, output) if role in by_role else output

    if any(hook.keeps and hook.accepts(module) for hook in hooks):
        listen(module, id(hooks), report)


def _after(hooks: Sequence[LayerHook], module: Any, *arguments: Any) -> Any:
    """Ends the interception.

    On a step that only counts examples, it reports the module's output.
    """
    stop_listening(module)
    result = arguments[-1]
    if any(hook.keeps for hook in hooks) or not isinstance(result, tuple):
        return None
    # Counting examples needs only the output's shape, and spares the interception.
    for hook in hooks:
        if hook.in_use and hook.accepts(module):
            output = result[0]
            x = output.transpose(0, 1) if module.batch_first else output
            return hook.record(x, output), *result[1:]
    return None
