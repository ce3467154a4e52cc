"""Finding the parts of a gradient that the layers' hooks do not see.

Statistics are right only if a weight's gradient is the sum of its recorded calls' gradients, and if
each row belongs to one example. On the first step, a `GraphWalk` checks both on the autograd graph,
and notes what it finds in `Findings`. The preconditioners leave such layers alone, and `fit`
raises.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ekfac._torch import node_number, output_shape, saved_argument
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import is_out_of_memory
from ekfac.messages import NumericalWarning, listed, warn
from ekfac.statistics.calls import Call


@dataclass
class Findings:
    """The blocks whose curvature would be wrong, sorted by the cause."""

    direct: set[Block] = field(default_factory=set)  # The net also uses the weight directly.
    broadcast: set[Block] = field(default_factory=set)  # All examples share one call.
    differentiated: set[Block] = field(default_factory=set)  # The loss may contain derivatives.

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
                "all examples share one call of {}, so the curvature would come from their summed "
                "gradient",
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
    """Warns about each block whose decomposition has failed."""
    for block in blocks:
        warn(
            f"the decomposition of layer {block.name!r} failed, in float64 on the CPU too. The "
            "last good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            NumericalWarning,
        )


# The walk through the autograd graph

_BROADCASTING = tuple(
    f"{name}Backward" for name in ("Add", "Sub", "Mul", "Div", "Expand", "Repeat")
)
_RESHAPING = tuple(f"{name}Backward" for name in ("View", "Unsqueeze", "ToCopy"))
_MAX_LOOSE_CALLS = 2048


class _Recorded(NamedTuple):
    """A recorded call's place in the graph."""

    call: Call
    before: Node | None  # This is the node of its input.
    redirect: Callable[[Node], None]  # It moves the call's gradient hook to another node.


class GraphWalk:
    """Walks the graph from some outputs, and jumps over each recorded call to its input.

    If it still reaches a layer's weight, then the net also uses that weight outside the layer.

    Args:
        whole: Whether it covers one call of the whole net. Otherwise the net is being called in
            parts, and it covers all calls up to the first backward pass.
    """

    def __init__(self, whole: bool) -> None:
        self.whole, self._first = whole, node_number() if whole else 0
        self._calls: dict[Node, _Recorded] = {}  # The key is the node of the call's output.
        self._blocks: dict[int, list[Block]] = {}  # The key is the parameter's `id`.
        self._users: dict[Node | None, set[Node]] = {}
        self._is_complete = True

    @property
    def calls(self) -> list[Call]:
        return [recorded.call for recorded in self._calls.values()]

    @property
    def call_nodes(self) -> list[Node]:
        return list(self._calls)

    def add(self, call: Call, x: Tensor, output: Tensor, redirect: Callable[[Node], None]) -> None:
        """Notes a recorded call."""
        # Without this limit, a loop that evaluates with gradients on would keep all its graphs
        # alive.
        if not self.whole and len(self._calls) >= _MAX_LOOSE_CALLS:
            self._calls, self._is_complete = {}, False
        if not self._is_complete:
            return
        before = get_gradient_edge(x).node if x.requires_grad else None
        self._calls[get_gradient_edge(output).node] = _Recorded(call, before, redirect)
        # A head with tied embeddings is exempt, since other uses of them are left out by design.
        for parameter in () if call.block.lookups else (call.block.weight, call.block.bias):
            self._blocks.setdefault(id(parameter), []).append(call.block)

    def walk(
        self, ends: list[Any], examples: int, axis: int, may_spread: bool
    ) -> tuple[set[Block], set[Block]]:
        """Returns the blocks that are used directly, and those with a call that examples share.

        A shared embedding that is only added to the batch, as position embeddings are, is not
        reported. Its call is turned into one for each example.

        Args:
            ends: The nodes to start from.
            axis: The example axis of tensors with three or more axes.
            may_spread: Whether statistics will be taken from this graph, so that calls may be
                changed.
        """
        weights, shared = set[Any](), set[Node]()
        waiting: list[tuple[Any, bool]] = [(end, False) for end in ends]
        visited = set()
        while waiting:
            node, broadcast = step = waiting.pop()
            # Older nodes belong to an earlier call of the net, whose output is this call's input.
            if node is None or step in visited or node_number(node) < self._first:
                continue
            visited.add(step)
            if hasattr(node, "variable"):
                weights.update([node] if id(node.variable) in self._blocks else ())
                continue
            if node in self._calls:
                call, before, _ = self._calls[node]
                if broadcast and not (call.shows_examples and call.length == examples):
                    shared.add(node)
                earlier = [(before, broadcast)]
            else:
                earlier = [
                    (before, broadcast or _spreads(node, before, index, examples, axis))
                    for before, index in node.next_functions
                    if before is not None
                ]
            waiting += earlier
            for before, _ in earlier:
                self._users.setdefault(before, set()).add(node)
        of_data = self._downstream(self._calls).union(ends) if weights else set()
        direct = {
            block
            for node in weights
            # A penalty on the weights is no direct use. It joins the rest only as a scalar.
            if any(math.prod(output_shape(met)) != 1 for met in self._downstream([node]) & of_data)
            for block in self._blocks[id(node.variable)]
        }
        if may_spread and self.whole:
            shared = {node for node in shared if not self._spread(node, examples)}
        return direct, {self._calls[node].call.block for node in shared}

    def _downstream(self, nodes: Iterable[Node]) -> set[Any]:
        """Returns these nodes, and all visited nodes that depend on them."""
        found, waiting = set[Node](), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self._users.get(node, ())
        return found

    def _spread(self, node: Node, examples: int) -> bool:
        """Turns a shared embedding call into one for each example, and returns whether it could.

        That works if its output goes straight into an addition or an expansion. The gradient there
        is each example's own, before autograd sums them.
        """
        call, _, redirect = self._calls[node]
        if call.x is None or not call.layer.description.one_hot:
            return False
        tokens, width, user = call.x.flatten(), output_shape(node)[-1], node
        while user is node or user.name().startswith(_RESHAPING):
            if len(users := self._users.get(user, set())) != 1:
                return False
            (user,) = users
        adds = saved_argument(user, "alpha") == 1 and user.name().startswith("AddBackward")
        passes_on = adds or user.name().startswith("ExpandBackward")
        if not passes_on or output_shape(user) != (examples, len(tokens), width):
            return False
        call.keep(tokens.expand(examples, -1))
        call.axis, call.length, call.shows_examples = 0, examples, True
        redirect(user)
        return True


def _spreads(node: Node, before: Node, index: int, examples: int, axis: int) -> bool:
    """Returns whether the operation broadcasts an output of `before` over the examples."""
    if examples < 2 or not node.name().startswith(_BROADCASTING):
        return False
    result, operand = output_shape(node), output_shape(before, index)
    axis, operand = axis * (len(result) > 2), (1,) * (len(result) - len(operand)) + operand
    return len(result) > 1 and result[axis] == examples and operand[axis] == 1


# Running out of memory


@contextmanager
def oom_hint(blocks: Iterable[Block]) -> Iterator[None]:
    """Adds a note with the likely cause and its fix to an out-of-memory error."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        factors = [
            (math.prod(factor), factor[-1], block.name)
            for block in blocks
            if is_out_of_memory(error) and not block.skip_reason and block.shape is not None
            for factor in (block.shape.input_factor, block.shape.output_factor)
        ]
        if factors:
            _, width, name = max(factors)
            error.add_note(
                f"The largest Kronecker factor is {width:,} wide, in layer {name!r}. Pass a "
                "max_factor_dim below that to keep only its diagonal, or name the layer in skip="
            )
        raise
