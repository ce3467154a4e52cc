"""A progress bar, so that torch stays the only dependency."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from typing import TypeVar

Item = TypeVar("Item")

_WIDTH = 30
_SECONDS_BETWEEN_DRAWS = 0.2


def with_progress(items: Iterable[Item], label: str) -> Iterator[Item]:
    total = 0
    # A DataLoader over a stream has a __len__ that raises.
    with suppress(TypeError):
        total = len(items) if isinstance(items, Sized) else 0
    start = drawn = time.monotonic()
    done = 0

    def draw(end: str) -> None:
        bar = f"[{'#' * min(_WIDTH * done // total, _WIDTH):{_WIDTH}}] " if total else ""
        count = f"{done}/{total}" if total else done
        seconds = time.monotonic() - start
        print(f"\r{label} {bar}{count}, {seconds:.0f} s", end=end, file=sys.stderr, flush=True)

    draw("")
    try:
        for item in items:
            yield item
            done += 1
            if time.monotonic() - drawn > _SECONDS_BETWEEN_DRAWS:
                drawn = time.monotonic()
                draw("")
    finally:
        draw("\n")
