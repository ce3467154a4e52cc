"""One rank's file of an index: a record of fixed size for each example, and nothing else."""

import mmap
import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

_CHECKSUM = 4  # bytes, at a record's end
_FIRST_GUESS = 33  # at how many records must be read to find the end of a batch
_WINDOW = 2**27  # bytes that are mapped at a time


class Records(NamedTuple):
    """Their fields in the file's order, each as (record, entry)."""

    places: Tensor  # the example's column in the scores, or -1 for a sampler's repeat
    batches: Tensor  # the number of its batch, and the checksum of the data up to that one's end
    magnitudes: Tensor  # one for each layer, and then about the root of its self-influence
    codes: Tensor  # layer after layer

    def where(self, chosen: Tensor) -> "Records":
        return Records(*(field[chosen] for field in self))


_DTYPES = torch.int64, torch.int32, torch.bfloat16, torch.uint8


def field_bytes(layers: int, code_bytes: int) -> list[int]:
    """Of a record's fields and its checksum."""
    entries = 1, 2, layers + 1, code_bytes
    return [*(n * dtype.itemsize for n, dtype in zip(entries, _DTYPES, strict=True)), _CHECKSUM]


def checksum(tensor: Tensor, start: int = 0) -> int:
    """The CRC-32 of its values."""
    return zlib.crc32(_as_bytes(tensor), start)


@dataclass(frozen=True)
class RecordFile:
    """A checksum starts from `seed` plus the record's number, to show one that has moved."""

    path: Path
    fields: list[int]
    seed: int

    @property
    def record_bytes(self) -> int:
        return sum(self.fields)

    def write(self, start: int, records: Records) -> None:
        fields = [_bytes_of(t.to("cpu", d)) for t, d in zip(records, _DTYPES, strict=True)]
        bodies, size = memoryview(_as_bytes(torch.cat(fields, 1))), self.record_bytes - _CHECKSUM
        parts = list[bytes | memoryview]()
        for number, at in enumerate(range(0, len(bodies), size), start):
            body = bodies[at : at + size]
            parts += body, self._checksum(number, body)
        with self.path.open("r+b") as file:
            file.seek(start * self.record_bytes)
            file.write(b"".join(parts))

    def seal(self, count: int) -> None:
        """Makes sure that just so many records are on the disk."""
        with self.path.open("r+b") as file:
            file.truncate(count * self.record_bytes)
            os.fsync(file.fileno())

    def windows(self, numbers: range, most: int = _WINDOW) -> Iterator[range]:
        step = max(min(_WINDOW // self.record_bytes, most), 1)
        return (numbers[start : start + step] for start in range(0, len(numbers), step))

    def read(self, numbers: range) -> Records:
        """`codes` is a view of the file, which is unmapped when that is dropped."""
        if self.size() < numbers.stop * self.record_bytes:
            raise self.damage("it is cut short")
        raw, sound = self._mapped(numbers)
        if sound < len(numbers):
            raise self.damage(f"record {numbers[sound]} fails its checksum")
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
        return ValueError(
            f"{self.path} is damaged, or of another index: {evidence}. Restore the file, or build "
            "the index again in another folder, which every rank must be able to see"
        )

    def count_sound(self) -> int:
        """How many records there are before the first that is not whole."""
        count = 0
        for numbers in self.windows(range(self.size() // self.record_bytes)):
            count += self._mapped(numbers)[1]
            if count < numbers.stop:
                break
        return count

    def _mapped(self, numbers: range) -> tuple[Tensor, int]:
        """(record, byte), and how many of them in a row are sound."""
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
        view, sound = memoryview(window)[skipped:], 0
        for number in numbers:
            record = view[sound * size : (sound + 1) * size]
            if self._checksum(number, record[:-_CHECKSUM]) != record[-_CHECKSUM:]:
                break
            sound += 1
        return torch.frombuffer(view, dtype=torch.uint8).view(-1, size), sound

    def _checksum(self, number: int, body: memoryview) -> bytes:
        return zlib.crc32(body, (self.seed + number) % 2**32).to_bytes(_CHECKSUM, "little")


def _bytes_of(field: Tensor) -> Tensor:
    return field.flatten().contiguous().view(torch.uint8).view(len(field), -1)


def _as_bytes(tensor: Tensor) -> bytearray:
    data = bytearray(tensor.nbytes)
    if data:
        torch.frombuffer(data, dtype=tensor.dtype).view(tensor.shape).copy_(tensor.detach())
    return data
