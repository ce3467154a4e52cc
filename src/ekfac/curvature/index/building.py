"""Writing an index. A build resumes after the last valid record, and never rewrites one."""

import errno
import math
import os
import secrets
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ekfac.curvature.data.batches import LoaderBatch
from ekfac.curvature.data.order import Order
from ekfac.curvature.index import sameness
from ekfac.curvature.index.codes import BLOCK_BYTES
from ekfac.curvature.index.files import (
    HEADER_DRAFT,
    HEADER_NAME,
    Header,
    IndexFiles,
    Origin,
    RecordFile,
    Records,
    ShardInfo,
    field_bytes,
)
from ekfac.curvature.index.plan import plan_layers
from ekfac.curvature.index.sameness import Probe
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.influence.queries import Inverse
from ekfac.curvature.passes.by_example import has_one_row_each
from ekfac.curvature.passes.forward import Forward
from ekfac.curvature.passes.loss_checks import Trial
from ekfac.curvature.passes.sweep import Sweep
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

DEFAULT_BYTES = 8192

_MAX_GAP = 1e-3  # Two dampings within this relative distance count as the same.
_OTHER_DATA = "from other data, or from other batches of it"
# Operating systems and file servers leave these in an empty folder, as well as hidden files.
_SYSTEM_FILES = {"lost+found", "thumbs.db", "desktop.ini", "system volume information"}
_SYSTEM_FILES |= {"$recycle.bin", "#recycle", "@eadir"}


class Build:
    """One call of `Index.build`. Each rank writes the records of its shard to its own file.

    An append writes new files, which become part of the index only when the header is replaced.

    Only rank 0 looks at the folder and the header. NFS caches "file not found", so a rank that had
    looked before they were written might not see them afterwards.
    """

    def __init__(
        self, folder: Path, sweep: Sweep, train: Order, inverse: Inverse, appends: bool
    ) -> None:
        self._folder, self._sweep, self._train, self._inverse = folder, sweep, train, inverse
        self._ranks, self._appends = sweep.watch.ranks, appends
        self._locks, self._has_lock = ExitStack(), False
        self._probe: Probe | None = None  # The loss's probe on the first appended batch.

    def run(self, origin: Origin, example_bytes: int) -> Header:
        """Builds what is still missing, and returns the header of the whole index."""
        items, folder = self._sweep.items(self._train, "index"), self._folder
        with self._locks:
            if not self._appends and self._ranks.on_first_rank(partial(_has_no_index, folder)):
                items = self._start(items, origin, example_bytes)
            header = self._ranks.on_first_rank(self._claim)
            with self._ranks.together():
                header.require_origin(origin, folder)
                self._require_alike(header, example_bytes)
                sketch = Sketch(header, self._inverse)
            try:
                with self._sweep.together():
                    count = self._write(header, sketch, items)
                return self._finish(header, count) if self._writes(header) else header
            except OSError as error:
                error.add_note(f"What has been written to {folder} is kept: build again to resume.")
                raise

    def _writes(self, header: Header) -> bool:
        """Returns False if the build only verifies a finished index, which may be read-only."""
        return self._appends or header.shares is None

    def _lock(self) -> None:
        if not self._has_lock:
            # Making the folder asks its server, even if the user's own look for it is cached.
            with suppress(FileExistsError):
                self._folder.mkdir(parents=True)
            self._locks.enter_context(locked(self._folder, self._ranks.rank))
            self._has_lock = True

    def _claim(self) -> Header:
        """Returns the header. If this build is going to write, it takes the lock first."""
        header = Header.read(self._folder)
        if self._writes(header) and not self._has_lock:
            self._lock()
            header = Header.read(self._folder)  # It may have changed before the lock was taken.
        if self._appends and header.shares is None:
            raise ValueError(
                f"the index at {self._folder} is unfinished: finish it, by the call that began it, "
                "before you append to it"
            )
        if self._appends:
            IndexFiles(self._folder, header)  # This raises if a file is missing or too short.
        return header

    def _start(
        self, items: Iterator[LoaderBatch], origin: Origin, example_bytes: int
    ) -> Iterator[LoaderBatch]:
        """Plans the layout from the first batch, and writes the header.

        It returns all of `items`.
        """
        parts, seen, size, several = self._inverse.parts, [], 0, set[str]()
        budget, probe = example_bytes - sum(field_bytes(len(parts), 0)), None
        if (lack := BLOCK_BYTES * len(parts) - budget) > 0:
            raise ValueError(
                f"example_bytes must be at least {example_bytes + lack} for {len(parts)} layers"
            )
        with self._sweep.together():
            while not size and (item := next(items, None)):
                seen.append(item.map(Tensor.clone))  # The net or the loader may overwrite it.
                forward = self._sweep.forward(item, by_example=True)
                probe = self._probed(forward, None) if forward.examples else None
                size, rows = forward.examples, forward.own_rows()
                several = {b.name for b in parts if size and not (b in rows and _is_flat(rows[b]))}
        sizes, lists = zip(*self._ranks.gather((size, several)), strict=True)
        if not max(sizes):
            raise ValueError("train is empty")
        with self._ranks.at_own_pace(), full_precision():
            if self._ranks.rank == 0:
                one_row = [block for block in parts if not any(block.name in n for n in lists)]
                layers = {
                    b.name: each for b, each in plan_layers(self._inverse, one_row, budget).items()
                }
                layout = origin, example_bytes, layers, len(sizes), max(sizes)
                self._lock()
                if _has_no_index(self._folder):  # Another build may have come and gone meanwhile.
                    Header(secrets.randbits(32), *layout, self._rounding(), probe).write(
                        self._folder
                    )
        return chain(seen, items)

    def _probed(self, forward: Forward, like: Probe | None) -> Probe | None:
        with Trial(self._sweep.watch, forward) as trial:
            return sameness.probe(forward, trial, like)

    def _rounding(self) -> float:
        """Returns the relative error between two runs of this net. A GPU's float32 may be TF32."""
        if any(
            p.is_floating_point() and p.itemsize < 4 for p in self._sweep.watch.net.parameters()
        ):
            return 0.1
        return 5e-4 if all(block.weight.is_cpu for block in self._inverse.parts) else 0.02

    def _require_alike(self, header: Header, example_bytes: int) -> None:
        """Raises unless the existing index has this call's size, ranks and damping."""
        if header.example_bytes != example_bytes and not (
            self._appends and example_bytes == DEFAULT_BYTES
        ):
            raise self._mismatch(f"with example_bytes={header.example_bytes}")
        if header.ranks != self._ranks.size and not self._appends:
            raise self._mismatch(f"by {header.ranks} rank{'s' * (header.ranks > 1)}")
        if len(header.shares or ()) > header.ranks and not self._appends:
            raise FileExistsError(
                f"the index at {self._folder} has been appended to, so it holds more than this "
                "data: open it with ekfac.Index(path), or pass append=True to add more"
            )
        pairs = ((eps, float(self._inverse.eps[name])) for name, eps in header.eps.items())
        if not all(math.isclose(*pair, rel_tol=_MAX_GAP) for pair in pairs):
            raise self._mismatch("with another eps")

    def _file(self, header: Header) -> RecordFile:
        earlier = len(header.shares or ()) if self._appends else 0
        return header.file(self._folder, earlier + self._ranks.rank)

    def _write(self, header: Header, sketch: Sketch, items: Iterable[LoaderBatch]) -> int:
        """Verifies the records that the file has, writes the rest, and returns their number.

        Every stored batch is compared by its checksum, and a few are run again to compare the loss.
        """
        file, rechecks = self._file(header), sameness.Rechecks()
        tolerance = max(header.rounding, self._rounding())
        if self._writes(header):
            self._lock()
            file.path.touch()
            count = file.count_valid()
        else:
            count = (header.shares or [])[self._ranks.rank]["records"]
        at = digest = 0  # `at` is the number of the batch's first record.
        for number, item in enumerate(items):
            digest = sameness.digest(item, digest, header.is_dense_only and not self._appends)
            # `stored` has this batch's records from an earlier run, and `done` is their number.
            stored = file.read_batch(range(at, count), number) if at < count else None
            done = 0 if stored is None else len(stored.codes)
            if stored is not None and (stored.batches[:, 1] != digest).any():
                count, done = self._discard(file, at, _OTHER_DATA), 0
            # The last batch may be incomplete, so it is always run again.
            if at + done < count and not (done and rechecks.wants(item)):
                at += done
                continue
            forward = self._sweep.forward(item, by_example=True)
            if not forward.examples:
                continue
            if self._appends and not at:
                self._require_same_loss(header, forward, tolerance)
            magnitudes, codes = sketch.encode(forward.own_rows(), forward.examples)
            if (
                stored
                and done
                and not sketch.agree(stored, magnitudes[:done], codes[:done], tolerance)
            ):
                count, done = self._discard(file, at, "with another loss"), 0
            if new := len(codes) - done:
                if at + done < count or not self._writes(header):
                    raise self._mismatch(_OTHER_DATA)
                batches = torch.tensor([number, digest], device="cpu").expand(new, 2)
                places = self._train.local_places(count, new)[:, None]
                file.write(count, Records(places, batches, magnitudes[done:], codes[done:]))
                count += new
            at += len(codes)
        return count if at == count else self._discard(file, at, _OTHER_DATA)

    def _discard(self, file: RecordFile, start: int, how: str) -> int:
        """Truncates what a failed append left from `start` on. In any other build it raises."""
        if not self._appends:
            raise self._mismatch(how)
        file.seal(start)
        return start

    def _require_same_loss(self, header: Header, forward: Forward, tolerance: float) -> None:
        self._probe = found = self._probed(forward, header.probe)
        if found and header.probe and not sameness.are_alike(header.probe, found, tolerance):
            raise FileExistsError(
                f"the index at {self._folder} was built with another loss: append with the same "
                "loss_fn, and have it take all that varies from its two arguments"
            )

    def _finish(self, header: Header, count: int) -> Header:
        """Flushes the records, and replaces the header by that of a finished index."""
        places, examples = self._train.places(count)
        first = int(places[0] - self._train.local_places(0, 1)[0]) if count else 0
        with self._ranks.at_own_pace():
            self._file(header).seal(count)
        shares = self._ranks.gather(ShardInfo(records=count, first=header.examples + first))
        shares, probe = [*(header.shares or ()), *shares], header.probe or self._probe
        whole = replace(header, examples=header.examples + examples, shares=shares, probe=probe)
        self._ranks.on_first_rank(partial(whole.write, self._folder))
        return whole

    def _mismatch(self, how: str) -> FileExistsError:
        return FileExistsError(
            f"the index at {self._folder} was begun {how}: build it in just that way, choose "
            "another path, or delete it"
        )


def _has_no_index(folder: Path) -> bool:
    """Returns True for a missing or empty folder, and False for an index. Otherwise it raises."""
    # The header is looked for last, since another build may be writing it just now.
    is_empty = not folder.exists() or (
        folder.is_dir() and all(map(_is_system_file, folder.iterdir()))
    )
    if not (is_empty or (folder / HEADER_NAME).is_file()):
        raise FileExistsError(f"{folder} exists, and is no index: give a new or an empty folder")
    return is_empty


def _is_system_file(path: Path) -> bool:
    """Returns whether a file in the folder is hidden, is a draft, or is the system's."""
    return path.name.startswith(".") or path.name.lower() in (HEADER_DRAFT, *_SYSTEM_FILES)


def _is_flat(rows: Rows) -> bool:
    """Returns whether a layer has one row for each example, and not just a sequence of length 1."""
    return has_one_row_each(rows) and rows.own[0].gy.ndim == 2 and rows.shape.groups == 1


# Locking the folder. The operating system frees the lock when its process ends.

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
    """Holds the right to write this rank's files, or raises at once. The lock file is kept."""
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
