"""A net that is being examined belongs to one thread, and no training run records it."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from ekfac._torch import modules_of

_threads: dict[nn.Module, int] = {}
_freed = threading.Condition()


def examiner(module: nn.Module) -> int | None:
    """The thread that has reserved it, if one has."""
    return _threads.get(module)


@contextmanager
def reserved(net: nn.Module) -> Iterator[list[nn.Module]]:
    """Waits until no other thread has any of the net's modules, and yields those."""
    modules, thread = modules_of(net), threading.get_ident()
    with _freed:
        _freed.wait_for(
            lambda: not _threads or all(_threads.get(m, thread) == thread for m in modules)
        )
        new = [module for module in modules if module not in _threads]
        _threads.update(dict.fromkeys(new, thread))
    try:
        yield modules
    finally:
        with _freed:
            for module in new:
                del _threads[module]
            _freed.notify_all()
