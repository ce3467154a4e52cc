"""What stands around a step, for Ctrl-C and for a lack of memory."""

import math
import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from ekfac.layers.block import Block
from ekfac.linalg.decomposer import is_out_of_memory


@contextmanager
def defer_sigint() -> Iterator[None]:
    """Ctrl-C waits for the end, so that nothing is left half changed. A second one does not."""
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


@contextmanager
def oom_hint(blocks: Iterable[Block]) -> Iterator[None]:
    """Adds the likely cause, and its cure, to an error for lack of memory."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        factors = [
            (math.prod(factor), factor[-1], block.name)
            for block in blocks
            if is_out_of_memory(error) and not block.skip_reason and block.shape is not None
            for factor in (block.shape.input_factor, block.shape.output_factor)
        ]
        if factors:
            _, width, name = max(factors)
            error.add_note(
                f"The largest Kronecker factor is {width:,} wide, in layer {name!r}. Pass a "
                "max_factor_dim below that to keep only its diagonal, or name the layer in skip="
            )
        raise
