"""The file that says what an index is of, how its records are laid out, and whether it is whole."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from torch import nn

from ekfac.curvature.index.plan import LayerPlan
from ekfac.curvature.index.records import RecordFile, field_bytes
from ekfac.curvature.matrix import Curvature, parts_of
from ekfac.fingerprint import changed, fingerprints, fingerprints_of
from ekfac.messages import listed
from ekfac.saved import read_versioned

NAME, DRAFT = "ekfac-index.json", "ekfac-index.json.draft"

_VERSION = 1


class Origin(TypedDict):
    """The fingerprints of the net's tensors, and of the curvature's layers."""

    weights: dict[str, int | None]
    curvature: dict[str, int | None]


def origin_of(net: nn.Module, curvature: Curvature) -> Origin:
    """If the net is sharded, every rank must ask."""
    spectra = {name: vars(part.spectrum) for name, part in parts_of(curvature).items()}
    found = fingerprints(
        {(n, key): t for n, each in spectra.items() for key, t in each.items() if t is not None}
    )
    layers = {n: sum(found.get((n, key)) or 0 for key in each) for n, each in spectra.items()}
    return Origin(weights=fingerprints_of(net), curvature={**layers})


class Share(TypedDict):
    """One rank's file. `first` is added to the places of its records."""

    records: int
    first: int


@dataclass(frozen=True)
class Header:
    """Its fields are the file's keys.

    Attributes:
        seed: Of the checksums. It is random, so that no other index's records pass for these.
        batch_size: That of the first batch, which the device is known to have room for.
        shares: None until the index is whole.
    """

    seed: int
    origin: Origin
    example_bytes: int
    layers: dict[str, LayerPlan]
    ranks: int
    batch_size: int
    examples: int = 0
    shares: list[Share] | None = None

    @classmethod
    def read(cls, folder: Path) -> "Header":
        if not (path := folder / NAME).is_file():
            raise FileNotFoundError(f"there is no index at {folder}: it has no {NAME}")
        try:
            saved = read_versioned(json.loads(path.read_bytes()), "Index", {}, _VERSION)
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        if saved.pop("checksum", None) != _checksum(saved):
            raise ValueError(f"{path} is damaged: restore it, or build the index in another folder")
        return cls(**{key: saved[key] for key in saved.keys() - {"kind", "version"}})

    def write(self, folder: Path) -> None:
        """The old one stays until the new one is on the disk."""
        saved = {"kind": "Index", "version": _VERSION} | asdict(self)
        with (folder / DRAFT).open("w", encoding="ascii") as file:
            json.dump(saved | {"checksum": _checksum(saved)}, file, separators=(",", ":"))
            file.flush()
            os.fsync(file.fileno())
        (folder / DRAFT).replace(folder / NAME)

    @property
    def eps(self) -> dict[str, float]:
        return {name: plan["eps"] for name, plan in self.layers.items()}

    def file(self, folder: Path, rank: int) -> RecordFile:
        fields = field_bytes(len(self.layers), sum(plan["bytes"] for plan in self.layers.values()))
        seed = int(_checksum([self.seed, rank])[:8], 16)
        return RecordFile(folder / f"records-{rank}.bin", fields, seed)

    def require_origin(self, origin: Origin, folder: Path) -> None:
        if names := changed(self.origin["weights"], origin["weights"]):
            raise ValueError(
                f"the index at {folder} is of other weights: the net differs in "
                f"{listed('tensor', names)}. Load those that it was built with, or build another"
            )
        if names := changed(self.origin["curvature"], origin["curvature"]):
            raise ValueError(
                f"the index at {folder} is of another curvature: this one differs in "
                f"{listed('layer', names)}. A new fit will not do: save the one that an index is "
                "built with, and load that"
            )


def _checksum(saved: Any) -> str:
    return hashlib.sha256(json.dumps(saved).encode()).hexdigest()
