"""The records of a whole index, numbered through its ranks' files."""

from pathlib import Path

import torch

from ekfac.curvature.index.header import Header, Origins
from ekfac.curvature.index.records import Records
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.watch import Watch


class Stored:
    """Opening it checks the header and the files' sizes. Records are checked as they are read."""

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
        """Up to `most` of those records at a time, by their file and their numbers there."""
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
        """Records from all over the index."""
        chosen = range(0, self.count, max(self.count // count, 1))[:count]
        records = [self.read(*self.windows(range(n, n + 1), 1)[0]) for n in chosen]
        joined = Records(*map(torch.cat, zip(*records, strict=True)))
        return joined.where(joined.places[:, 0] >= 0)
