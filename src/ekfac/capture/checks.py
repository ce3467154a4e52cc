"""Signs that a net or its loop is not what the statistics take it for. Each gives the cure."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ekfac.layers.block import Block
from ekfac.messages import NumericalWarning, listed, warn


@dataclass
class Findings:
    """The blocks with a part of their gradient that their recorded calls do not explain."""

    direct: set[Block] = field(default_factory=set)  # the net also uses the weight itself
    broadcast: set[Block] = field(default_factory=set)  # all examples share a call
    differentiated: set[Block] = field(default_factory=set)  # a loss may hold their derivatives

    def faults(self) -> list["Fault"]:
        """Returns each kind of fault that was found. A block is listed under one kind only."""
        direct = self.direct - self.differentiated
        found = [
            Fault(
                self.differentiated,
                "the loss depends on derivatives through {}, and that part of the gradient is "
                "missing from the curvature",
                "train with AutoKFAC",
            ),
            Fault(
                direct,
                "the net uses the parameters of {} directly as well, and that part of the "
                "gradient is missing from the curvature",
                "call the module each time",
            ),
            Fault(
                self.broadcast - direct - self.differentiated,
                "all examples share one call of {}, so the curvature is of their summed gradient",
                "expand the input to one row for each example",
            ),
        ]
        return [fault for fault in found if fault.blocks]


class Fault(NamedTuple):
    """Why some blocks can have no curvature. `cause` has a `{}` where their names go."""

    blocks: set[Block]
    cause: str
    fix: str

    def describe(self) -> str:
        """Returns the cause, with the names of the layers."""
        return self.cause.format(listed("layer", sorted(block.name for block in self.blocks)))


def warn_of_failures(blocks: Iterable[Block]) -> None:
    for block in blocks:
        warn(
            f"the decomposition of layer {block.name!r} failed, in float64 on the CPU too. The "
            "last good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            NumericalWarning,
        )
