"""Seeing inside nn.MultiheadAttention, whose projections are not modules that it calls."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ekfac._torch import own_parameter
from ekfac.layers.attending import attend

PROJECTIONS = ("query", "key", "value", "out_proj")

# Takes a projection's role, input and output, and returns the output to use.
Listener = Callable[[str, Tensor, Tensor], Tensor]

_ARGUMENTS = tuple(inspect.signature(F.multi_head_attention_forward).parameters)


class _Interception(TorchFunctionMode):
    """Takes the place of the module's one call of torch's attention, to see its projections."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module: Any = module
        # Preconditioners share one interception: a second would never be reached.
        self.listeners: dict[int, Listener] = {}
        self.interrupt: KeyboardInterrupt | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            given = dict(zip(_ARGUMENTS, args, strict=False)) | (kwargs or {})
            # torch has an error for a causal hint that comes without its mask.
            valid = given.get("attn_mask") is not None or not given.get("is_causal")
            if valid and self._is_the_modules(given["out_proj_weight"]):
                try:
                    return self._attend(given)
                except KeyboardInterrupt as interrupt:
                    # No hook runs after Ctrl-C, so it waits for the one that ends the interception.
                    self.interrupt = interrupt
                    return given["query"], None
        return func(*args, **kwargs or {})

    def _is_the_modules(self, weight: Tensor) -> bool:
        """Ctrl-C just outside `_attend` leaves the interception on until the module's next call."""
        own = own_parameter(self.module.out_proj, "weight")
        return own is None or own is weight

    def _attend(self, given: dict[str, Any]) -> Any:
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
    """The interceptions that are on in this thread, innermost last."""

    def __init__(self) -> None:
        self.stack: list[_Interception] = []


_running = _Running()


def listen(module: nn.Module, key: int, listener: Listener) -> None:
    """Reports the projections of the module's coming call to the listener."""
    stack = _running.stack
    if not stack or stack[-1].module is not module:
        stack.append(_Interception(module).__enter__())
    stack[-1].listeners[key] = listener


def stop_listening(module: nn.Module) -> None:
    stack = _running.stack
    if stack and stack[-1].module is module:
        ended = stack.pop()
        ended.__exit__(None, None, None)
        if ended.interrupt is not None:
            raise ended.interrupt
