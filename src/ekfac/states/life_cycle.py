"""The bookkeeping that every state has, whatever its method."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ekfac.layers.shape import Shape
from ekfac.options import Settings

_DEFAULTS = Settings()


class Latest(NamedTuple):
    """A layer's latest recorded call."""

    x: Tensor
    gy: Tensor  # as autograd delivered it
    gain: float  # from that to the gradient of an example's own loss
    positions: float


class LifeCycle:
    """A state's data, and the only ways in which the engine may change it.

    Users subclass states, so all that is between a state and the engine lives here instead,
    as `state.life`.
    """

    def __init__(self) -> None:
        self.shape: Shape | None = None
        self.settings = _DEFAULTS
        self.latest: Callable[[], Latest | None] = lambda: None
        self.forget()

    def forget(self) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.derived: dict[str, Any] = {}
        self.scratch: dict[str, Any] = {}
        self.positions: float | None = None
        self.ready = False  # whether the state can solve
        self._sound = False  # whether the decomposition is a real one, not the diagonal

    def configure(self, settings: Settings, latest: Callable[[], Latest | None]) -> None:
        self.settings, self.latest = settings, latest

    def stand_for(
        self,
        member: "LifeCycle",
        shape: Shape,
        tensors: dict[str, Tensor],
        derived: dict[str, Any],
        scratch: dict[str, Any],
    ) -> None:
        """Becomes that of a stack of layers that are all like `member`."""
        vars(self).update(vars(member), shape=shape, tensors=tensors)
        self.derived, self.scratch = derived, scratch

    def fits(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> bool:
        """Whether `follow` would change nothing."""
        return (self.shape is shape or self.shape == shape) and all(
            tensor.device == device and tensor.dtype == dtype for tensor in self.tensors.values()
        )

    def follow(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        """Fits the data to the layer as it now is."""
        if self.shape != shape:  # a bias was frozen or thawed
            self.forget()
        self.shape, self.derived = shape, {}
        self.tensors = {name: tensor.to(device, dtype) for name, tensor in self.tensors.items()}

    def take_positions(self, positions: float) -> None:
        self.positions = positions

    def take_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors.update(tensors)

    def take_decomposition(self, result: Mapping[str, Tensor], failed: bool) -> None:
        """One that failed serves only until there is a sound one."""
        if not (failed and self._sound):
            self.tensors.update(result)
            self._sound = not failed
        self.ready, self.derived, self.scratch = True, {}, {}

    def let_go(self) -> None:
        """Leaves the tensors to the rank that owns them."""
        if self.tensors:
            self.tensors, self.derived = {}, {}

    def end_step(self) -> None:
        self.scratch.clear()

    def save(self) -> dict[str, Any]:
        """Plain data, which shares the tensors."""
        return {
            "shape": None if self.shape is None else self.shape.save(),
            "tensors": dict(self.tensors),
            "ready": self.ready,
            "sound": self._sound,
            "positions": self.positions,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes what `save` gave, tensors and all."""
        self.forget()
        if saved["shape"] is not None:
            self.shape = Shape.load(saved["shape"])
        if saved["ready"]:
            self.tensors = dict(saved["tensors"])
            self.ready, self._sound, self.positions = True, saved["sound"], saved["positions"]
