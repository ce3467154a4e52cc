"""`BaseState`, the interface of a preconditioning method, and the data behind it."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ekfac.formats.pickles import settings_of
from ekfac.layers.shape import Shape
from ekfac.linalg.kronecker import Decomposer, Spectrum
from ekfac.options import Settings
from ekfac.statistics.batch import Batch

TensorShapes = dict[str, tuple[int, ...]]  # The shape of each of a state's tensors, by name.
_DEFAULT_SETTINGS = Settings()


class LatestCall(NamedTuple):
    """A layer's latest recorded call, for the attributes `x`, `gy` and `num_locations`."""

    x: Tensor
    gy: Tensor  # The output gradient, as autograd delivered it.
    gain: float  # The factor that turns `gy` into the gradient of an example's own loss.
    positions: float


class StateData:
    """One layer's tensors between steps, and what the library knows about them.

    Users subclass `BaseState`, so the library keeps its own names here, where they cannot clash.

    Attributes:
        positions: The number of positions for each example in the last measured batch.
        ready: Whether there is a decomposition to solve with.
        decomposition_ok: Whether that is a real one, and not the fallback to the diagonal.
        needs_refresh: Whether the layer missed its last refresh, or has never had one.
        derived, scratch: What `BaseState.until_refresh` and `until_step_ends` return.
        steps: Returns the number of steps that the preconditioner has learnt from.
    """

    def __init__(self) -> None:
        self.shape: Shape | None = None
        self.settings = _DEFAULT_SETTINGS
        self.latest: Callable[[], LatestCall | None] = lambda: None
        self.steps: Callable[[], int] = lambda: 0
        self.forget()

    def forget(self) -> None:
        """Drops all statistics."""
        self.replace({})
        self.positions: float | None = None
        self.ready, self.decomposition_ok, self.needs_refresh = False, False, True

    def replace(self, tensors: dict[str, Tensor]) -> None:
        """Replaces the tensors, and drops all that was computed from the old ones."""
        self.tensors = tensors
        self.derived: dict[str, Any] = {}
        self.scratch: dict[str, Any] = {}

    def fits(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> bool:
        """Returns whether `fit_to` would change nothing."""
        return (self.shape is shape or self.shape == shape) and all(
            tensor.device == device and tensor.dtype == dtype for tensor in self.tensors.values()
        )

    def fit_to(self, shape: Shape, device: torch.device, dtype: torch.dtype) -> None:
        """Moves the tensors to the layer's device and dtype. A new shape starts from nothing."""
        if self.shape != shape:  # For example, a bias was frozen or unfrozen.
            self.forget()
        self.shape = shape
        self.replace({name: tensor.to(device, dtype) for name, tensor in self.tensors.items()})

    def take_decomposition(self, result: Mapping[str, Tensor], failed: bool) -> None:
        """Stores a new decomposition, unless it failed and there is a good one already."""
        keeps_old = failed and self.decomposition_ok
        self.replace(self.tensors if keeps_old else {**self.tensors, **result})
        self.ready, self.decomposition_ok = True, keeps_old or not failed

    def save(self) -> dict[str, Any]:
        """Returns plain data, which shares the tensors."""
        return {
            "shape": None if self.shape is None else self.shape.save(),
            "tensors": dict(self.tensors),
            "ready": self.ready,
            "sound": self.decomposition_ok,
            "positions": self.positions,
            "overdue": self.needs_refresh or not self.ready,
        }

    def load(self, saved: Mapping[str, Any]) -> None:
        """Takes over what `save` returned, without copying the tensors."""
        self.forget()
        if saved["shape"] is not None:
            self.shape = Shape.load("the saved shape", saved["shape"])
        if saved["ready"]:
            self.tensors, self.positions = dict(saved["tensors"]), saved["positions"]
            self.ready, self.decomposition_ok = True, saved["sound"]
            self.needs_refresh = saved.get("overdue", True)


class BaseState:
    """What a preconditioner keeps for one layer. The base class only records.

    A new method is a subclass, which is passed to `BaseKFAC` as `state_type`. It declares its
    tensors in `layout`, takes statistics in `measure` and uses them in `solve`. The library takes
    care of hooks, accumulation, bad batches, ranks and checkpoints.

    Attributes:
        decomposed: The names of the tensors that `decompose` returns. Set it on the class.
        observed: The names of the tensors that `observe_gradient` changes. With these and
            `stackable`, one rank can solve for all.
        stackable: Set it on the class to have layers of one shape served by one state with more
            groups, and accumulated passes measured as they end. It is not inherited. It promises
            four things: groups are independent; each tensor has them on its first axis; `solve`
            reads only the `decomposed` tensors; and the statistics are those of one call of
            `batch.factors()` or, under the name `"table"`, of `batch.squared_gradients()`.
    """

    decomposed: ClassVar[tuple[str, ...]] = ()
    observed: ClassVar[tuple[str, ...]] = ()
    stackable: ClassVar[bool] = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls.stackable = vars(cls).get("stackable", False)

    def __init__(self) -> None:
        self.layer_data = StateData()

    # What a subclass may read

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensors that `layout` declares, once they have been made."""
        return self.layer_data.tensors

    @tensors.setter
    def tensors(self, tensors: dict[str, Tensor]) -> None:
        self.layer_data.tensors = tensors

    @property
    def shape(self) -> Shape:
        """The layer's sizes.

        `matrix` is the shape of a gradient, (group, output, input). `input_factor` and
        `output_factor` are those of the Kronecker factors.
        """
        if self.layer_data.shape is None:
            raise AttributeError("the state has no shape until its layer's weight has one")
        return self.layer_data.shape

    @property
    def settings(self) -> Settings:
        """The preconditioner's present options, such as `settings.eps`."""
        return self.layer_data.settings

    @property
    def mean_positions(self) -> float:
        """The mean number of positions for each example in the last measured batch, or else 1."""
        return self.layer_data.positions or 1

    @property
    def until_refresh(self) -> dict[str, Any]:
        """A cache for values that are derived from the decomposition. A refresh empties it."""
        return self.layer_data.derived

    @property
    def until_step_ends(self) -> dict[str, Any]:
        """A dict for passing work between the methods of one step. A refresh empties it too."""
        return self.layer_data.scratch

    @property
    def x(self) -> Tensor | None:
        """The latest pass's input. It is there between backward and `step()`, if recorded."""
        latest = self.layer_data.latest()
        return None if latest is None else latest.x

    @property
    def gy(self) -> Tensor | None:
        """The gradient of each example's own loss at the output, for the same pass as `x`."""
        latest = self.layer_data.latest()
        return None if latest is None else latest.gy * latest.gain

    @property
    def num_locations(self) -> float | None:
        """The number of positions in an example: yh * yw for a 2-D convolution."""
        latest = self.layer_data.latest()
        positions = self.layer_data.positions if latest is None else latest.positions
        return int(positions) if positions and positions % 1 == 0 else positions

    def matmul_operand(self, name: str) -> Tensor | None:
        """Returns a decomposed tensor in `matmul_dtype`. A diagonal one is returned as it is."""
        tensor, dtype = self.tensors.get(name), self.settings.matmul_dtype
        if dtype is None or tensor is None or tensor.ndim == 2:
            return tensor
        if name not in self.until_refresh:
            self.until_refresh[name] = tensor.to(dtype)
        return self.until_refresh[name]

    # What a subclass declares

    @classmethod
    def for_norm_layers(cls) -> "type[BaseState]":
        """Returns the class for a norm layer, whose block of the Fisher matrix is diagonal."""
        return cls

    def layout(self) -> dict[str, tuple[int, ...]]:
        """Returns the name and shape of each tensor that is kept and saved."""
        return {}

    def wants_statistics(self, stats_step: bool) -> bool:
        """Returns whether to record a step without a refresh. `stats_step` follows `stats_freq`."""
        return False

    def measures_between_refreshes(self) -> bool:
        """Returns whether to call `measure` on a recorded step that has no refresh."""
        return True

    def remeasured(self) -> tuple[str, ...]:
        """Returns the names of the tensors that `remeasure` gives. With none, it is not called."""
        return ()

    def wants_gradients(self) -> bool:
        """Returns whether to call `observe_gradient`."""
        return False

    # How it learns, in the order of a step

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """Returns new tensors of statistics, which are summed over the ranks and go to `fold`."""
        return {}

    def fold(self, measured: dict[str, Tensor]) -> None:
        """Merges in a batch's statistics. By default they replace the tensors of the same names."""
        self.tensors.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        """Does the costly work of a refresh, and returns its tensors. One rank does it for all.

        `decomposer.inverse(factor, damping)` and `decomposer.eigen(factor)` are checked. If
        one fails, the result is dropped in favour of the last good one.
        """
        return {}

    def remeasure(self, batch: Batch, refreshed: bool) -> dict[str, Tensor]:
        """Returns statistics that need the decomposition, and so are taken after any refresh.

        They are added up over the ranks, and replace the tensors of their names.
        """
        return {}

    def observe_gradient(self, gradient: Tensor, weight: float) -> None:
        """Learns from a step's gradient, before `solve`. It must not change `gradient`.

        For a batch of N examples, `weight * gradient**2` is N times the squared gradient of the
        mean loss.
        """

    # How it solves

    def solve(self, gradient: Tensor) -> Tensor | None:
        """Returns the preconditioned gradient, or None to leave it.

        It must not change `gradient`.
        """
        return None

    def __getstate__(self) -> dict[str, Any]:
        return attributes_of(self) | {
            "life": self.layer_data.save() | {"options": vars(self.settings)}
        }

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        vars(self).update(pickled, layer_data=StateData())
        saved = vars(self).pop("life")
        self.layer_data.load(saved)
        self.layer_data.settings = settings_of(saved["options"])


def attributes_of(state: BaseState) -> dict[str, Any]:
    """Returns the attributes that a subclass has added to a state."""
    return {name: item for name, item in vars(state).items() if name != "layer_data"}


def with_data(state: BaseState, data: StateData) -> BaseState:
    """Returns a state of the same method that works on other data."""
    if data is state.layer_data:
        return state
    other = object.__new__(type(state))
    vars(other).update(vars(state), layer_data=data)
    return other


class FisherState(BaseState):
    """A state whose matrix is available as a `Spectrum`, for `curvature()` and SGLD's noise."""

    def fisher_spectrum(self, decomposer: Decomposer) -> Spectrum:
        """Returns the estimate of the Fisher matrix, without damping."""
        raise NotImplementedError

    def inverse_spectrum(self, decomposer: Decomposer) -> Spectrum:
        """Returns the matrix that `solve` multiplies by."""
        raise NotImplementedError

    def undo(self, result: Tensor) -> Tensor:
        """Returns the gradient that `solve` turns into this result."""
        return self.inverse_spectrum(Decomposer()).apply(torch.reciprocal, result)
