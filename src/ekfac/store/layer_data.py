"""One layer's tensors between steps, whatever the method."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ekfac.layers.shape import Shape

Layout = dict[str, tuple[int, ...]]  # the shape of each tensor that is kept, by name


class LayerData:
    """The tensors, and what is known of them.

    Attributes:
        positions: For each example, in the last batch that was measured.
        ready: Whether there is a decomposition to solve with.
        decomposition_ok: Whether that is a real one, and not the factors' diagonals.
        needs_refresh: Whether the layer missed its last refresh, or never had one.
    """

    def __init__(self) -> None:
        self.shape: Shape | None = None
        self.forget()

    def forget(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.positions: float | None = None
        self.ready, self.decomposition_ok, self.needs_refresh = False, False, True

    def fits(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether `fit_to` would change nothing."""
        return (self.shape is shape or self.shape == shape) and all(
            tensor.device == device and tensor.dtype == dtype for tensor in self.tensors.values()
        )

    def fit_to(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        """Follows the layer as it now is."""
        if self.shape != shape:  # a bias was frozen or thawed
            self.forget()
        self.shape = shape
        self.replace({name: tensor.to(device, dtype) for name, tensor in self.tensors.items()})

    def replace(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors

    def take_decomposition(self, result: Mapping[str, Tensor], failed: bool) -> None:
        """One that failed serves only until there is a real one."""
        stays = failed and self.decomposition_ok
        self.replace(self.tensors if stays else {**self.tensors, **result})
        self.ready, self.decomposition_ok = True, stays or not failed

    def save(self) -> dict[str, Any]:
        """Plain data, which shares the tensors."""
        return {
            "shape": None if self.shape is None else self.shape.save(),
            "tensors": dict(self.tensors),
            "ready": self.ready,
            "sound": self.decomposition_ok,
            "positions": self.positions,
            "overdue": self.needs_refresh or not self.ready,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes what `save` gave, tensors and all."""
        self.forget()
        if saved["shape"] is not None:
            self.shape = Shape.load("the saved shape", saved["shape"])
        if saved["ready"]:
            self.tensors, self.positions = dict(saved["tensors"]), saved["positions"]
            self.ready, self.decomposition_ok = True, saved["sound"]
            self.needs_refresh = saved.get("overdue", True)
