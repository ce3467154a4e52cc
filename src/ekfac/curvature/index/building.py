"""Writing an index. A build goes on from the last whole record, and never rewrites one."""

import math
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from ekfac.capture.examples import tensors_in
from ekfac.curvature.by_example import has_one_row_each
from ekfac.curvature.index.codes import BLOCK_BYTES
from ekfac.curvature.index.header import DRAFT, NAME, Header, Origin, Share
from ekfac.curvature.index.plan import plan
from ekfac.curvature.index.records import RecordFile, Records, checksum, field_bytes
from ekfac.curvature.index.sketch import Sketch
from ekfac.curvature.inverse import Inverse
from ekfac.curvature.items import Item, is_dense
from ekfac.curvature.order import Order
from ekfac.curvature.sweep import Sweep
from ekfac.linalg.precision import full_precision
from ekfac.statistics.rows import Rows

_MOST_GAP = 1e-3  # between two dampings that are taken for the same
# Operating systems and file servers leave these in an empty folder, as well as hidden files.
_SYSTEM_FILES = {"lost+found", "thumbs.db", "desktop.ini", "system volume information"}
_SYSTEM_FILES |= {"$recycle.bin", "#recycle", "@eadir"}


class Build:
    """Each rank writes the records of its share to a file of its own.

    Only rank 0 looks at the folder and the header. NFS caches "file not found", so a rank that had
    looked before they were written might not see them afterwards.
    """

    def __init__(self, folder: Path, sweep: Sweep, train: Order, inverse: Inverse) -> None:
        self._folder, self._sweep, self._train, self._inverse = folder, sweep, train, inverse
        self._ranks = sweep.watch.ranks

    def run(self, origin: Origin, example_bytes: int) -> Header:
        """Builds what is still missing, and returns the header of the whole index."""
        items, folder = self._sweep.items(self._train, "index"), self._folder
        if self._ranks.on_first_rank(partial(_is_free, folder)):
            items = self._start(items, origin, example_bytes)
        header = self._ranks.on_first_rank(partial(Header.read, folder))
        with self._ranks.together():
            header.require_origin(origin, folder)
            self._require_alike(header, example_bytes)
            sketch = Sketch(header, self._inverse)
        try:
            with self._sweep.together():
                count = self._write(header, sketch, items)
            return self._finish(header, count) if header.shares is None else header
        except OSError as error:
            error.add_note(f"What has been written to {folder} is kept: build again to resume.")
            raise

    def _start(self, items: Iterator[Item], origin: Origin, example_bytes: int) -> Iterator[Item]:
        """Plans by the first batches. It returns `items` as they were."""
        parts, seen, size, several = self._inverse.parts, [], 0, set[str]()
        room = example_bytes - sum(field_bytes(len(parts), 0))
        if (lack := BLOCK_BYTES * len(parts) - room) > 0:
            raise ValueError(
                f"example_bytes must be at least {example_bytes + lack} for {len(parts)} layers"
            )
        with self._sweep.together():
            while not size and (item := next(items, None)):
                seen.append(item.map(Tensor.clone))  # the net or the loader may write to it
                forward = self._sweep.forward(item, by_example=True)
                size, rows = forward.examples, forward.own_rows()
                several = {b.name for b in parts if size and not (b in rows and _is_flat(rows[b]))}
        sizes, lists = zip(*self._ranks.gather((size, several)), strict=True)
        if not max(sizes):
            raise ValueError("train is empty")
        with self._ranks.at_own_pace(), full_precision():
            if self._ranks.rank == 0:
                one_row = [block for block in parts if not any(block.name in n for n in lists)]
                layers = {b.name: each for b, each in plan(self._inverse, one_row, room).items()}
                header = Header(
                    secrets.randbits(32), origin, example_bytes, layers, len(sizes), max(sizes)
                )
                self._folder.mkdir(parents=True, exist_ok=True)
                header.write(self._folder)
        return chain(seen, items)

    def _require_alike(self, header: Header, example_bytes: int) -> None:
        if header.example_bytes != example_bytes:
            raise self._taken(f"with example_bytes={header.example_bytes}")
        if header.ranks != self._ranks.size:
            raise self._taken(f"by {header.ranks} rank{'s' * (header.ranks > 1)}")
        pairs = ((eps, float(self._inverse.eps[name])) for name, eps in header.eps.items())
        if not all(math.isclose(*pair, rel_tol=_MOST_GAP) for pair in pairs):
            raise self._taken("with another eps")

    def _write(self, header: Header, sketch: Sketch, items: Iterable[Item]) -> int:
        """Returns the number of records. The last batch that has any is run again, as a check."""
        file = header.file(self._folder, self._ranks.rank)
        if header.shares is None:
            # Making the folder asks its server, even if the user's own look for it is cached.
            with suppress(FileExistsError):
                self._folder.mkdir(parents=True)
            file.path.touch()
            count = file.count_sound()
        else:
            count = header.shares[self._ranks.rank]["records"]
        last, last_digest = _last_batch(file, count, 1).batches[0].tolist() if count else (-1, 0)
        other_data = self._taken("from other data, or from other batches of it")
        number, digest = -1, 0
        for number, item in enumerate(items):
            digest = _digest(item, digest)
            if number < last:
                continue
            if number == last and digest != last_digest:
                raise other_data
            forward = self._sweep.forward(item, by_example=True)
            if not forward.examples:
                continue
            magnitudes, codes = sketch.encode(forward.own_rows(), forward.examples)
            done = 0
            if number == last:
                stored = _last_batch(file, count, len(codes))
                done = len(stored.codes)
                if not sketch.agree(stored, magnitudes[:done], codes[:done]):
                    raise self._taken("with another loss")
            if new := len(codes) - done:
                if header.shares is not None:
                    raise other_data
                batches = torch.tensor([number, digest], device="cpu").expand(new, 2)
                places = self._train.local_places(count, new)[:, None]
                file.write(count, Records(places, batches, magnitudes[done:], codes[done:]))
                count += new
        if number < last:
            raise other_data
        return count

    def _finish(self, header: Header, count: int) -> Header:
        places, examples = self._train.places(count)
        first = int(places[0] - self._train.local_places(0, 1)[0]) if count else 0
        with self._ranks.at_own_pace():
            header.file(self._folder, self._ranks.rank).seal(count)
        shares = self._ranks.gather(Share(records=count, first=first))
        whole = replace(header, examples=examples, shares=shares)
        self._ranks.on_first_rank(partial(whole.write, self._folder))
        return whole

    def _taken(self, how: str) -> FileExistsError:
        return FileExistsError(
            f"the index at {self._folder} was begun {how}: build it in just that way, choose "
            "another path, or delete it"
        )


def _is_free(folder: Path) -> bool:
    """False if it holds an index."""
    if (folder / NAME).is_file():
        return False
    if folder.exists() and not (folder.is_dir() and all(map(_is_litter, folder.iterdir()))):
        raise FileExistsError(f"{folder} exists, and is no index: give a new or an empty folder")
    return True


def _is_litter(path: Path) -> bool:
    """Tells whether a file in the folder is none of the user's data."""
    return path.name.startswith(".") or path.name.lower() in (DRAFT, *_SYSTEM_FILES)


def _last_batch(file: RecordFile, count: int, most: int) -> Records:
    """Up to `most` of its records, in a file that has `count`."""
    tail = file.read(range(max(count - most, 0), count))
    return tail.where(tail.batches[:, 0] == tail.batches[-1, 0])


def _is_flat(rows: Rows) -> bool:
    """Whether a layer has one row for each example, and not just a sequence that is short."""
    return has_one_row_each(rows) and rows.own[0].gy.ndim == 2 and rows.shape.groups == 1


def _digest(item: Item, start: int) -> int:
    for tensor in filter(is_dense, tensors_in((item.args, item.kwargs, item.target))):
        start = checksum(tensor, start)
    return start % 2**31
