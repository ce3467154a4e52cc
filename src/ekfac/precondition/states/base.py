"""The interface of a method."""

from typing import Any, ClassVar

from torch import Tensor

from ekfac.formats.options import settings_of
from ekfac.layers.shape import Shape
from ekfac.linalg.decomposer import Decomposer
from ekfac.options import Settings
from ekfac.precondition.states.state_data import StateData
from ekfac.statistics.batch import Batch


class BaseState:
    """What a preconditioner keeps for one layer. As it stands, it only records.

    A new method is a subclass, passed to `BaseKFAC` as `state_type`. It declares its tensors
    in `layout`, takes statistics in `measure` and uses them in `solve`. Hooks, accumulation,
    bad batches, ranks and checkpoints are the library's business.

    Attributes:
        decomposed: The names of the tensors that `decompose` returns. Set it on the class.
        observed: The names of those that `observe_gradient` changes. With these and `stackable`,
            one rank solves for all.
        stackable: Set it on the class to have layers of one shape served by one state with more
            groups, and accumulated passes measured as they end. It promises that groups are
            independent, that each tensor has them on its first axis, that `solve` reads only
            the `decomposed` tensors, and that statistics are those of one call of
            `batch.factors()` or, as `"table"`, `batch.squared_gradients()`. It is not inherited.
    """

    decomposed: ClassVar[tuple[str, ...]] = ()
    observed: ClassVar[tuple[str, ...]] = ()
    stackable: ClassVar[bool] = False

    def __init_subclass__(cls, **arguments: Any) -> None:
        super().__init_subclass__(**arguments)
        cls.stackable = vars(cls).get("stackable", False)

    def __init__(self) -> None:
        self.layer_data = StateData()

    # What a method may read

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
        """The positions for each example in the last batch that was measured, or else 1."""
        return self.layer_data.positions or 1

    @property
    def until_refresh(self) -> dict[str, Any]:
        """For what is derived from the decomposition. It is emptied when that changes."""
        return self.layer_data.derived

    @property
    def until_step_ends(self) -> dict[str, Any]:
        """For handing work from one method to the next. A decomposition empties it too."""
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
        """A decomposed tensor in `matmul_dtype`. A diagonal stays as it is."""
        tensor, dtype = self.tensors.get(name), self.settings.matmul_dtype
        if dtype is None or tensor is None or tensor.ndim == 2:
            return tensor
        if name not in self.until_refresh:
            self.until_refresh[name] = tensor.to(dtype)
        return self.until_refresh[name]

    # What a method needs

    @classmethod
    def for_norm_layers(cls) -> "type[BaseState]":
        """The class to use for a norm layer, whose Fisher block is diagonal."""
        return cls

    def layout(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of each tensor that is kept and saved."""
        return {}

    def wants_statistics(self, stats_step: bool) -> bool:
        """Whether to record a step without a refresh. `stats_step` follows `stats_freq`."""
        return False

    def measures_between_refreshes(self) -> bool:
        """Whether `measure` is called on those steps, or only `remeasure`."""
        return True

    def remeasured(self) -> tuple[str, ...]:
        """The names of the tensors that `remeasure` returns. With none it is not called."""
        return ()

    def wants_gradients(self) -> bool:
        """Whether `observe_gradient` is called."""
        return False

    # How it learns, in the order of a step

    def measure(self, batch: Batch) -> dict[str, Tensor]:
        """New tensors of statistics. They are added up over the ranks, and passed to `fold`."""
        return {}

    def fold(self, measured: dict[str, Tensor]) -> None:
        """Takes in a batch's statistics. By default they replace the tensors of those names."""
        self.tensors.update(measured)

    def decompose(self, decomposer: Decomposer) -> dict[str, Tensor]:
        """The costly work of a refresh, which one rank does for all.

        `decomposer.inverse(factor, damping)` and `decomposer.eigen(factor)` are checked. If
        one fails, the result is dropped in favour of the last good one.
        """
        return {}

    def remeasure(self, batch: Batch, refreshed: bool) -> dict[str, Tensor]:
        """Statistics that need the decomposition, and so are taken after any refresh.

        They are added up over the ranks, and replace the tensors of their names.
        """
        return {}

    def observe_gradient(self, gradient: Tensor, weight: float) -> None:
        """Learns from a step's gradient, before `solve`. It must not change `gradient`.

        `weight` times its square is N times the squared gradient of the mean loss.
        """

    # How it solves

    def solve(self, gradient: Tensor) -> Tensor | None:
        """The preconditioned gradient, or None to leave it. It must not change `gradient`."""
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
    """What a subclass has added."""
    return {name: item for name, item in vars(state).items() if name != "layer_data"}


def with_data(state: BaseState, data: StateData) -> BaseState:
    """The same method, on other data."""
    if data is state.layer_data:
        return state
    other = object.__new__(type(state))
    vars(other).update(vars(state), layer_data=data)
    return other
