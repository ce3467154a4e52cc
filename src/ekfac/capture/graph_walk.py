"""A walk through a forward pass's graph, for what the layers' hooks cannot see."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from ekfac._torch import node_number, output_shape, saved_argument
from ekfac.layers.block import Block
from ekfac.statistics.calls import Call

_BROADCASTING = tuple(
    f"{name}Backward" for name in ("Add", "Sub", "Mul", "Div", "Expand", "Repeat")
)
_RESHAPING = tuple(f"{name}Backward" for name in ("View", "Unsqueeze", "ToCopy"))
_MOST_LOOSE_CALLS = 2048


class _Recorded(NamedTuple):
    call: Call
    before: Node | None  # of its input
    redirect: Callable[[Node], None]  # has it take the gradient of that node's result instead


class GraphWalk:
    """Steps over the calls that were recorded. A weight that it reaches is used in another way.

    Args:
        whole: Whether it is of one call of the net, and not of all that leads to a loss.
    """

    def __init__(self, whole: bool) -> None:
        self.whole, self._first = whole, node_number() if whole else 0
        self._calls: dict[Node, _Recorded] = {}  # by output
        self._blocks: dict[int, list[Block]] = {}  # by parameter
        self._users: dict[Node | None, set[Node]] = {}
        self._is_complete = True

    @property
    def calls(self) -> list[Call]:
        return [recorded.call for recorded in self._calls.values()]

    @property
    def call_nodes(self) -> list[Node]:
        return list(self._calls)

    def add(self, call: Call, x: Tensor, output: Tensor, redirect: Callable[[Node], None]) -> None:
        # A loop that evaluates with gradients on would otherwise have all its graphs kept.
        if not self.whole and len(self._calls) >= _MOST_LOOSE_CALLS:
            self._calls, self._is_complete = {}, False
        if not self._is_complete:
            return
        before = get_gradient_edge(x).node if x.requires_grad else None
        self._calls[get_gradient_edge(output).node] = _Recorded(call, before, redirect)
        # A tied embedding that is no plain lookup is left out by design.
        for parameter in () if call.block.lookups else (call.block.weight, call.block.bias):
            self._blocks.setdefault(id(parameter), []).append(call.block)

    def walk(
        self, ends: list[Any], examples: int, axis: int, may_spread: bool
    ) -> tuple[set[Block], set[Block]]:
        """The blocks whose weights are used directly, and those that all examples share a call of.

        A shared lookup that is just added to the batch, as positions are, is put right instead.

        Args:
            axis: The one that holds the examples, in tensors of three or more.
            may_spread: Whether the graph is one that statistics will be taken from.
        """
        weights, shared = set[Any](), set[Node]()
        waiting: list[tuple[Any, bool]] = [(end, False) for end in ends]
        visited = set()
        while waiting:
            node, broadcast = step = waiting.pop()
            # Older nodes are of an earlier call, whose result this one was given.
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
            # A penalty meets the rest of the graph only as one number.
            if any(math.prod(output_shape(met)) != 1 for met in self._downstream([node]) & of_data)
            for block in self._blocks[id(node.variable)]
        }
        if may_spread and self.whole:
            shared = {node for node in shared if not self._spread(node, examples)}
        return direct, {self._calls[node].call.block for node in shared}

    def _downstream(self, nodes: Iterable[Node]) -> set[Any]:
        found, waiting = set[Node](), list(nodes)
        while waiting:
            if (node := waiting.pop()) not in found:
                found.add(node)
                waiting += self._users.get(node, ())
        return found

    def _spread(self, node: Node, examples: int) -> bool:
        """Makes a shared lookup one for each example, if their gradients can be had apart."""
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
    """Whether the operation hands one result of `before` to every example."""
    if examples < 2 or not node.name().startswith(_BROADCASTING):
        return False
    result, operand = output_shape(node), output_shape(before, index)
    axis, operand = axis * (len(result) > 2), (1,) * (len(result) - len(operand)) + operand
    return len(result) > 1 and result[axis] == examples and operand[axis] == 1
