"""The file that says what an index is of, how its records are laid out, and whether it is whole."""

import hashlib
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypedDict

from torch import nn

from ekfac._torch import modules_of
from ekfac.curvature.index.plan import LayerPlan
from ekfac.curvature.index.records import RecordFile, field_bytes
from ekfac.curvature.index.sameness import Probe
from ekfac.curvature.matrix import Curvature
from ekfac.fingerprint import Fingerprints, Remembered, changed, fingerprints
from ekfac.formats.index import todays_header
from ekfac.messages import listed
from ekfac.saved import is_of_version, read, read_versioned

NAME, DRAFT = "ekfac-index.json", "ekfac-index.json.draft"

_VERSION = 2


class Origin(TypedDict):
    """The fingerprints of the net's tensors, and of the curvature's layers."""

    weights: Fingerprints
    curvature: Fingerprints


class Origins:
    """Finds the `Origin` of a net and a curvature: in full at first, and then by a quick look."""

    def __init__(self) -> None:
        self._weights, self._curvature = Remembered(), Remembered()

    def of(self, net: nn.Module, curvature: Curvature) -> Origin:
        """If the net is sharded, every rank must ask."""
        spectra = {name: vars(part.spectrum) for name, part in curvature._parts.items()}
        tensors = {
            (n, k): t for n, each in spectra.items() for k, t in each.items() if t is not None
        }

        def of_layers() -> Fingerprints:
            found = fingerprints(tensors)
            return {n: sum(found.get((n, k)) or 0 for k in each) for n, each in spectra.items()}

        layers = self._curvature.of(list(tensors.values()), of_layers)
        return Origin(weights=self._weights.of_net(modules_of(net)), curvature=layers)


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
        rounding: The relative error that the net's precision may have left in a record.
        probe: Tells whether an append has the same loss. None if that cannot be told.
        shares: One for each file. None until the index is whole.
        is_dense_only: Whether the checksums of the data are those of format 1.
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
    shares: list[Share] | None = None
    is_dense_only: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Header":
        if not (path := folder / NAME).is_file():
            raise FileNotFoundError(f"there is no index at {folder}: it has no {NAME}")
        try:
            saved = read(json.loads(path.read_bytes()), {})
            is_sound = saved.pop("checksum", None) == _checksum(saved)
            saved = todays_header(saved) if is_sound else saved
            # A newer format may have another kind of checksum, so its version is named first.
            if is_sound or not is_of_version(saved, 1):
                read_versioned(saved, "Index", {}, _VERSION)
        except ValueError as error:
            raise ValueError(f"{path} cannot be read: {error}") from error
        if not is_sound:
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

    def file(self, folder: Path, number: int) -> RecordFile:
        fields = field_bytes(len(self.layers), sum(plan["bytes"] for plan in self.layers.values()))
        seed = int(_checksum([self.seed, number])[:8], 16)
        return RecordFile(folder / f"records-{number}.bin", fields, seed)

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
