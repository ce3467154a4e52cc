"""What a front class tells the engine of itself."""

from collections.abc import Callable
from dataclasses import dataclass

from ekfac.capture.calls import Sums
from ekfac.capture.chunks import Rows
from ekfac.engine.schedule import Rhythm, evenly
from ekfac.layers.block import Block
from ekfac.states.base import BaseState


@dataclass(frozen=True)
class Method:
    """A class of state, and how the engine is to run it."""

    kind: str  # its name in saved state, which is part of the file format
    state_type: type[BaseState]
    rhythm: Rhythm = evenly
    ignores_scale: bool = False  # whether a loss scale and the number of examples drop out
    version: int = 1  # of its saved format
    shows_calls: bool = True  # whether users can ask for the latest `state.x` and `state.gy`
    measure_head: Callable[[Rows], Sums] | None = None  # of the layer that is called last

    def new_state(self, block: Block) -> BaseState:
        is_norm = block.description.elementwise
        return (self.state_type.for_norm_layers() if is_norm else self.state_type)()
