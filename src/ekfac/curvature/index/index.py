"""`Index`, the public class."""

import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any, Literal, Unpack

from torch import nn

from ekfac.curvature.data.order import Order
from ekfac.curvature.index.building import DEFAULT_BYTES, Build
from ekfac.curvature.index.files import Header, IndexFiles, Origins
from ekfac.curvature.influence.queries import Inverse
from ekfac.curvature.matrix import Curvature
from ekfac.curvature.parts import PerLayer
from ekfac.curvature.passes.forward import Loss
from ekfac.curvature.passes.sweep import PassOptions, loss_sweep, paired
from ekfac.options import integer, known, spelled_out


class Index:
    """The training examples' gradients on disk. `influence` takes it in place of their loader.

    `len(index)` is the number of examples. An index that is unfinished or damaged is refused.

    Args:
        path: A folder that `Index.build` has filled.

    Examples:
        >>> import tempfile, torch, ekfac
        >>> net = torch.nn.Linear(4, 3)
        >>> train = [(torch.randn(16, 4), torch.randint(3, (16,))) for _ in range(5)]
        >>> curvature = ekfac.fit(net, train, likelihood="categorical", progress=False)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     index = Index.build(folder, net, curvature, train, progress=False)
        ...     ekfac.influence(net, curvature, train[:1], index, progress=False).shape
        torch.Size([16, 80])
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._stored = IndexFiles(folder := _folder(path), Header.read(folder))

    @classmethod
    @spelled_out(PassOptions)
    def build(
        cls,
        path: str | os.PathLike[str],
        net: nn.Module,
        curvature: Curvature,
        train: Iterable[Any],
        loss_fn: Loss | None = None,
        *,
        example_bytes: int = DEFAULT_BYTES,
        append: bool = False,
        eps: PerLayer | None = None,
        loss_reduction: Literal["mean", "sum"] | None = None,
        progress: bool = True,
        **options: Unpack[PassOptions],
    ) -> "Index":
        """Sweeps `train` once, and stores each example's gradient.

        The same call resumes a build that was interrupted, and opens one that is finished. Only
        one build at a time may write to a folder. Several ranks each give their shard of the data,
        and the same folder. The arguments that are not listed are those of `influence`.

        Args:
            path: A new or empty folder.
            example_bytes: The most that an example takes on disk.
            append: Add `train` after the examples of the finished index at `path`, with that
                index's `example_bytes` and `eps`. If this fails, the index stays as it was.
        """
        folder, size = _folder(path), integer("example_bytes", example_bytes)
        if not isinstance(append, bool):
            raise TypeError(f"append must be True or False, not {append!r}")
        with paired(net, curvature, known(options, PassOptions)) as (watch, parts):
            sweep = loss_sweep(watch, curvature, loss_fn, loss_reduction, progress=progress)
            origin = Origins().of(watch.net, curvature)
            if append and eps is None:
                earlier = watch.ranks.on_first_rank(partial(Header.read, folder))
                with watch.ranks.together():
                    earlier.require_origin(origin, folder)
                eps = earlier.eps
            inverse = Inverse(parts, eps, curvature.examples)
            build = Build(folder, sweep, Order("train", train, watch.ranks), inverse, append)
            header = build.run(origin, size)
            index = cls.__new__(cls)  # Over NFS, reading the header again could find the old one.
            with watch.ranks.together():
                index._stored = IndexFiles(folder, header)
        return index

    @property
    def path(self) -> Path:
        """The index's folder."""
        return self._stored.folder

    def __len__(self) -> int:
        return self._stored.header.examples

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self.path),)

    def __repr__(self) -> str:
        return f"Index({str(self.path)!r})"


def _folder(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a Path, not {type(path).__name__}")
    return Path(path).expanduser().absolute()
