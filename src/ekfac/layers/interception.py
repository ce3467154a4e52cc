"""Seeing inside nn.MultiheadAttention, whose projections are not modules that it calls."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

PROJECTIONS = ("query", "key", "value", "out_proj")

# Takes a projection's role, input and output, and returns the output to use.
Listener = Callable[[str, Tensor, Tensor], Tensor]

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)


class _Interception(TorchFunctionMode):
    """Makes the four projections itself, and leaves attention to run on identity weights."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        # Preconditioners share one interception: a second would see only the identities.
        self.listeners: list[Listener] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            return self._attend(args, kwargs or {})
        return func(*args, **kwargs or {})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _attend(self, args: Any, kwargs: Any) -> Any:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{role[0]}_proj_weight"] for role in PROJECTIONS[:3]]
        else:
            weights = given["in_proj_weight"].chunk(3)
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        for role, weight, bias in zip(PROJECTIONS, weights, biases, strict=False):
            given[role] = self._project(role, given[role], weight, bias)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(len(weight), dtype=weight.dtype, device=weight.device)
        given.update(
            dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias")),
            **{f"{name}_proj_weight": identity for name in ("q", "k", "v", "out")},
            use_separate_proj_weight=True,
        )
        mixed, attention = F.multi_head_attention_forward(**given)
        return self._project("out_proj", mixed, weight, bias), attention

    def _project(self, role: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        output = F.linear(x, weight, bias)
        for listener in self.listeners:
            output = listener(role, x, output)
        return output


class _Running(threading.local):
    """The interceptions that are on in this thread, innermost last."""

    def __init__(self) -> None:
        self.stack: list[_Interception] = []


_running = _Running()


def listen(module: nn.Module, listener: Listener) -> None:
    """Reports the projections of the module's coming call to the listener."""
    stack = _running.stack
    if not stack or stack[-1].module is not module:
        stack.append(_Interception(module).__enter__())
    stack[-1].listeners.append(listener)


def stop_listening(module: nn.Module) -> None:
    stack = _running.stack
    if stack and stack[-1].module is module:
        stack.pop().__exit__(None, None, None)
