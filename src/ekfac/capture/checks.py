"""Signs that a net or its loop is not what the statistics take it for. Each gives the cure."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ekfac.layers.block import Block
from ekfac.messages import NumericalWarning, listed, warn

_OR_SKIP = "or name the layers in skip="


@dataclass
class Findings:
    """The blocks with a part of their gradient that their recorded calls do not explain."""

    direct: set[Block] = field(default_factory=set)  # the net also uses the weight itself
    broadcast: set[Block] = field(default_factory=set)  # all examples share a call
    differentiated: set[Block] = field(default_factory=set)  # a loss may hold their derivatives

    def messages(self) -> list[str]:
        kinds = {
            "the loss depends on derivatives through {}, and that part of the gradient is missing "
            f"from the curvature: train with AutoKFAC, {_OR_SKIP}": self.differentiated,
            "the net uses the parameters of {} directly as well, and that part of the gradient is "
            f"missing from the curvature: call the module each time, {_OR_SKIP}": (
                self.direct - self.differentiated
            ),
            "all examples share one call of {}, so the curvature is of their summed gradient: "
            f"expand the input to one row for each example, {_OR_SKIP}": self.broadcast,
        }
        return [
            message.format(listed("layer", sorted(block.name for block in blocks)))
            for message, blocks in kinds.items()
            if blocks
        ]


def warn_of_failures(blocks: Iterable[Block]) -> None:
    for block in blocks:
        warn(
            f"the decomposition of layer {block.name!r} failed, in float64 on the CPU too. The "
            "last good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            NumericalWarning,
        )
