"""The bookkeeping that every state has, whatever its method."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from ekfac.options import Settings
from ekfac.store.layer_data import LayerData

_DEFAULTS = Settings()


class Latest(NamedTuple):
    """A layer's latest recorded call."""

    x: Tensor
    gy: Tensor  # as autograd delivered it
    gain: float  # from that to the gradient of an example's own loss
    positions: float


class StateData(LayerData):
    """Users subclass states, so all that is between a state and the library lives here instead.

    Attributes:
        steps: Returns the number of steps that the preconditioner has learnt from.
    """

    def __init__(self) -> None:
        super().__init__()
        self.settings = _DEFAULTS
        self.latest: Callable[[], Latest | None] = lambda: None
        self.steps: Callable[[], int] = lambda: 0

    def forget(self) -> None:
        super().forget()
        self.replace({})

    def replace(self, tensors: dict[str, Tensor]) -> None:
        self.tensors = tensors
        self.derived: dict[str, Any] = {}
        self.scratch: dict[str, Any] = {}
