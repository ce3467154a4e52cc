"""The files of an index, in format 2.

- `ekfac-index.json` is the `Header`. It says which net and curvature the index belongs to, how the
  records are laid out, and whether the index is finished. It is replaced atomically.
- `records-N.bin` is one rank's `RecordFile`. It has one record of fixed size for each example,
  which holds the fields of `Records` and then a CRC-32. Numbers are little-endian.
- `.lock-N` is empty. A build locks it while rank N writes.
"""

import hashlib
import json
import mmap
import os
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn

from ekfac._torch import modules_of
from ekfac.curvature.index.plan import LayerPlan
from ekfac.curvature.index.sameness import Probe, as_bytes
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.passes.watch import Watch
from ekfac.fingerprint import FingerprintCache, Fingerprints, changed, fingerprints
from ekfac.formats.curvature import migrated_header
from ekfac.messages import listed
from ekfac.saved import is_of_version, read, read_versioned

_CHECKSUM = 4  # Each record ends in a checksum of this many bytes.
_FIRST_GUESS = 33  # This many records are read at first, to find the end of a batch.
_WINDOW = 2**27  # This many bytes are mapped into memory at a time.


class Records(NamedTuple):
    """Some records' fields in the file's order, each with shape (record, entry)."""

    places: Tensor  # The example's column in the scores, or -1 for a sampler's repeat.
    batches: Tensor  # The number of its batch, and the checksum of all data up to that batch's end.
    magnitudes: Tensor  # One for each layer, and then roughly the root of the self-influence.
    codes: Tensor  # The layers' codes, one after another.

    def where(self, chosen: Tensor) -> "Records":
        return Records(*(field[chosen] for field in self))


_DTYPES = torch.int64, torch.int32, torch.bfloat16, torch.uint8


def field_bytes(layers: int, code_bytes: int) -> list[int]:
    """Returns the size in bytes of each field of a record, and then that of its checksum."""
    entries = 1, 2, layers + 1, code_bytes
    return [*(n * dtype.itemsize for n, dtype in zip(entries, _DTYPES, strict=True)), _CHECKSUM]


@dataclass(frozen=True)
class RecordFile:
    """One rank's file. Checksums start from `seed` plus the record's number, to detect a move."""

    path: Path
    fields: list[int]
    seed: int

    @property
    def record_bytes(self) -> int:
        return sum(self.fields)

    def write(self, start: int, records: Records) -> None:
        """Writes records, from the record number `start` on."""
        fields = [_bytes_of(t.to("cpu", d)) for t, d in zip(records, _DTYPES, strict=True)]
        bodies, size = memoryview(as_bytes(torch.cat(fields, 1))), self.record_bytes - _CHECKSUM
        parts = list[bytes | memoryview]()
        for number, at in enumerate(range(0, len(bodies), size), start):
            body = bodies[at : at + size]
            parts += body, self._checksum(number, body)
        with self.path.open("r+b") as file:
            file.seek(start * self.record_bytes)
            file.write(b"".join(parts))

    def seal(self, count: int) -> None:
        """Truncates the file to `count` records, and flushes it to the disk."""
        with self.path.open("r+b") as file:
            file.truncate(count * self.record_bytes)
            os.fsync(file.fileno())

    def windows(self, numbers: range, most: int = _WINDOW) -> Iterator[range]:
        """Splits a range of records into ranges that are small enough to map."""
        step = max(min(_WINDOW // self.record_bytes, most), 1)
        return (numbers[start : start + step] for start in range(0, len(numbers), step))

    def read(self, numbers: range) -> Records:
        """Returns records, or raises if one is damaged. Their `codes` are a view of the file."""
        if self.size() < numbers.stop * self.record_bytes:
            raise self.damage("it is cut short")
        raw, valid = self._mapped(numbers)
        if valid < len(numbers):
            raise self.damage(f"record {numbers[valid]} fails its checksum")
        *fields, codes, _ = raw.split(self.fields, 1)
        typed = (
            field.flatten().clone().view(dtype).view(len(raw), -1)
            for field, dtype in zip(fields, _DTYPES, strict=False)
        )
        return Records(next(typed), next(typed), next(typed), codes)

    def read_batch(self, numbers: range, batch: int) -> Records:
        """Returns the records of that batch, which are the first of `numbers` if there are any."""
        most = _FIRST_GUESS
        while (records := self.read(numbers[:most])).batches[-1, 0] == batch and most < len(
            numbers
        ):
            most *= 4
        return records.where(records.batches[:, 0] == batch)

    def size(self) -> int:
        return self.path.stat().st_size if self.path.is_file() else 0

    def damage(self, evidence: str) -> ValueError:
        """Returns the error for a damaged file."""
        return ValueError(
            f"{self.path} is damaged, or belongs to another index: {evidence}. Restore the file, "
            "or build the index again in another folder, which every rank must be able to see"
        )

    def count_valid(self) -> int:
        """Returns the number of records before the first that is incomplete or damaged."""
        count = 0
        for numbers in self.windows(range(self.size() // self.record_bytes)):
            count += self._mapped(numbers)[1]
            if count < numbers.stop:
                break
        return count

    def _mapped(self, numbers: range) -> tuple[Tensor, int]:
        """Maps some records as (record, byte), and counts how many at the start are valid."""
        size = self.record_bytes
        skipped = numbers.start * size % mmap.ALLOCATIONGRANULARITY
        with self.path.open("rb") as file:
            # torch wants a buffer that it could write to. Nothing is copied unless it does.
            window = mmap.mmap(
                file.fileno(),
                skipped + len(numbers) * size,
                access=mmap.ACCESS_COPY,
                offset=numbers.start * size - skipped,
            )
        view, valid = memoryview(window)[skipped:], 0
        for number in numbers:
            record = view[valid * size : (valid + 1) * size]
            if self._checksum(number, record[:-_CHECKSUM]) != record[-_CHECKSUM:]:
                break
            valid += 1
        return torch.frombuffer(view, dtype=torch.uint8).view(-1, size), valid

    def _checksum(self, number: int, body: memoryview) -> bytes:
        return zlib.crc32(body, (self.seed + number) % 2**32).to_bytes(_CHECKSUM, "little")


def _bytes_of(field: Tensor) -> Tensor:
    return field.flatten().contiguous().view(torch.uint8).view(len(field), -1)


HEADER_NAME, HEADER_DRAFT = "ekfac-index.json", "ekfac-index.json.draft"

_HEADER_VERSION = 2


class Origin(TypedDict):
    """The fingerprints of the net's tensors, and of the curvature's layers."""

    weights: Fingerprints
    curvature: Fingerprints


class Origins:
    """Computes the `Origin` of a net and a curvature, and caches it while they do not change."""

    def __init__(self) -> None:
        self._weights, self._curvature = FingerprintCache(), FingerprintCache()

    def of(self, net: nn.Module, curvature: Curvature) -> Origin:
        """Returns their origin. If the net is sharded, every rank must call this."""
        spectra = {name: vars(part.spectrum) for name, part in curvature._parts.items()}
        tensors = {
            (n, k): t for n, each in spectra.items() for k, t in each.items() if t is not None
        }

        def of_layers() -> Fingerprints:
            found = fingerprints(tensors)
            return {n: sum(found.get((n, k)) or 0 for k in each) for n, each in spectra.items()}

        layers = self._curvature.of(list(tensors.values()), of_layers)
        return Origin(weights=self._weights.of_net(modules_of(net)), curvature=layers)


class ShardInfo(TypedDict):
    """One record file's length, and the offset that is added to its records' columns."""

    records: int
    first: int


@dataclass(frozen=True)
class Header:
    """The contents of the header file, whose keys are these fields.

    Attributes:
        seed: The seed of the checksums. It is random, so that another index's records fail them.
        batch_size: The size of the first batch, which is known to fit on the device.
        rounding: The relative error that the net's precision may have left in a record.
        probe: It shows whether an append has the same loss. It is None if that cannot be tested.
        shares: One entry for each record file. It is None until the index is finished.
        is_dense_only: Whether the data's checksums cover only dense tensors, as in format 1.
    """

    seed: int
    origin: Origin
    example_bytes: int
    layers: dict[str, LayerPlan]
    ranks: int
    batch_size: int
    rounding: float
    probe: Probe | None
    examples: int = 0
    shares: list[ShardInfo] | None = None
    is_dense_only: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Header":
        """Reads and validates a folder's header, and migrates an old format."""
        if not (path := folder / HEADER_NAME).is_file():
            raise FileNotFoundError(f"there is no index at {folder}: it has no {HEADER_NAME}")
        try:
            saved = read(json.loads(path.read_bytes()), {})
            is_valid = saved.pop("checksum", None) == _json_checksum(saved)
            saved = migrated_header(saved) if is_valid else saved
            # A newer format may have another kind of checksum, so its version is named first.
            if is_valid or not is_of_version(saved, 1):
                read_versioned(saved, "Index", {}, _HEADER_VERSION)
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        if not is_valid:
            raise ValueError(f"{path} is damaged: restore it, or build the index in another folder")
        return cls(**{key: saved[key] for key in saved.keys() - {"kind", "version"}})

    def write(self, folder: Path) -> None:
        """Replaces the header. The old one stays until the new one is on the disk."""
        saved = {"kind": "Index", "version": _HEADER_VERSION} | asdict(self)
        with (folder / HEADER_DRAFT).open("w", encoding="ascii") as file:
            json.dump(saved | {"checksum": _json_checksum(saved)}, file, separators=(",", ":"))
            file.flush()
            os.fsync(file.fileno())
        (folder / HEADER_DRAFT).replace(folder / HEADER_NAME)

    @property
    def eps(self) -> dict[str, float]:
        return {name: plan["eps"] for name, plan in self.layers.items()}

    def file(self, folder: Path, number: int) -> RecordFile:
        """Returns the record file with this number."""
        fields = field_bytes(len(self.layers), sum(plan["bytes"] for plan in self.layers.values()))
        seed = int(_json_checksum([self.seed, number])[:8], 16)
        return RecordFile(folder / f"records-{number}.bin", fields, seed)

    def require_origin(self, origin: Origin, folder: Path) -> None:
        """Raises unless the index was built with these weights and this curvature."""
        if names := changed(self.origin["weights"], origin["weights"]):
            raise ValueError(
                f"the index at {folder} was built with other weights: the net differs in "
                f"{listed('tensor', names)}. Load those that it was built with, or build another"
            )
        if names := changed(self.origin["curvature"], origin["curvature"]):
            raise ValueError(
                f"the index at {folder} was built with another curvature: this one differs in "
                f"{listed('layer', names)}. A new fit will not do: save the one that an index is "
                "built with, and load that"
            )


def _json_checksum(saved: Any) -> str:
    return hashlib.sha256(json.dumps(saved).encode()).hexdigest()


class IndexFiles:
    """A finished index, whose records are numbered through all its files.

    Opening it checks the header and the files' sizes. Records are checked as they are read.
    """

    def __init__(self, folder: Path, header: Header) -> None:
        self.folder, self.header, self._origins = folder, header, Origins()
        if self.header.shares is None:
            raise ValueError(
                f"the index at {folder} is unfinished: call Index.build again, which resumes it"
            )
        self._shares = self.header.shares
        self._files = [self.header.file(folder, rank) for rank in range(len(self._shares))]
        for file, share in zip(self._files, self._shares, strict=True):
            if file.size() != (whole := share["records"] * file.record_bytes):
                raise file.damage(f"it has {file.size()} bytes, and should have {whole}")
        self.count = sum(share["records"] for share in self._shares)

    def require_origin(self, watch: Watch, curvature: Curvature) -> None:
        origin = self._origins.of(watch.net, curvature)
        with watch.ranks.together():
            self.header.require_origin(origin, self.folder)

    def windows(self, numbers: range, most: int) -> list[tuple[int, range]]:
        """Splits a range of records into (file number, range in that file), of at most `most`."""
        found, start = [], 0
        for rank, (file, share) in enumerate(zip(self._files, self._shares, strict=True)):
            own = range(share["records"])[
                max(numbers.start - start, 0) : max(numbers.stop - start, 0)
            ]
            found += [(rank, window) for window in file.windows(own, most)]
            start += share["records"]
        return found

    def read(self, rank: int, numbers: range) -> Records:
        records = self._files[rank].read(numbers)
        records.places.add_(records.places >= 0, alpha=self._shares[rank]["first"])
        return records

    def sample(self, count: int) -> Records:
        """Returns about `count` records, evenly spread over the index."""
        chosen = range(0, self.count, max(self.count // count, 1))[:count]
        records = [self.read(*self.windows(range(n, n + 1), 1)[0]) for n in chosen]
        joined = Records(*map(torch.cat, zip(*records, strict=True)))
        return joined.where(joined.places[:, 0] >= 0)
