"""Control over how torch and Python run our code: modes, graphs, global settings and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def outside_graphs(function: Function) -> Function:
    """Decorates a function so that `torch.compile` calls it as plain Python."""
    return cast(Function, torch.compiler.disable(function))


def is_capturing() -> bool:
    """Returns whether a CUDA graph is being captured. Its replays will run no Python."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Leaves inference mode, and keeps the caller's grad mode.

    A tensor that is made in inference mode can never be saved for backward, or be changed in place
    later. So no lasting state may be made there.
    """
    is_enabled = torch.is_grad_enabled()  # Leaving inference mode would turn it on.
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


class ProcessWide:
    """A context for a global setting, which several threads may be inside at once.

    The first thread to enter changes the setting, and the last one to leave restores it.

    Args:
        make: Returns the context that changes and restores the setting.
    """

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._lock = make, threading.RLock()
        self._users, self._entered = 0, ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._entered.enter_context(self._make())
            self._users += 1

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._entered.close()


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Delays Ctrl-C until the block ends, so that no state is left half changed.

    A second Ctrl-C interrupts at once.
    """
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    waiting: list[tuple[Any, ...]] = []

    def wait(*arguments: Any) -> None:
        if waiting:
            handler(*waiting.pop())
        waiting.append(arguments)

    signal.signal(signal.SIGINT, wait)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if waiting:
            handler(*waiting.pop())
