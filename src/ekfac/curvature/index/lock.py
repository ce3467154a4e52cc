"""One builder at a time, by a lock that the operating system frees when its process ends."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

else:
    import fcntl

    def _lock(descriptor: int) -> None:
        # Unlike `flock`, this is not inherited by a loader's workers, which may outlive a crash.
        fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


# The system's lock belongs to a process, so its threads must exclude each other here.
_held: dict[tuple[int, Path], object] = {}


@contextmanager
def locked(folder: Path, rank: int) -> Iterator[None]:
    """Holds the right to write that rank's files, or raises at once. The lock's file stays."""
    path, token = (folder / f".lock-{rank}").resolve(), object()
    busy = FileExistsError(
        f"another build is writing to the index at {folder}: wait for it to end, or choose "
        "another path"
    )
    if _held.setdefault(key := (os.getpid(), path), token) is not token:
        raise busy
    try:
        with path.open("ab") as file:
            try:
                _lock(file.fileno())
            except OSError as error:
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    raise busy from None
                error.add_note(f"{folder} cannot be locked: build elsewhere, and copy the index.")
                raise
            yield
    finally:
        del _held[key]
