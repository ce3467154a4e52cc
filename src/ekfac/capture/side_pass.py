"""The library's own backward passes, which end at the layers' outputs and leave `.grad` alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ekfac._torch import in_backward
from ekfac.statistics.calls import Call

REENTRANT = (
    "likelihood= and fit() need a second backward pass, which reentrant checkpointing forbids: "
    "pass use_reentrant=False to checkpoint()"
)

# A backward pass starts from a tensor and the gradient that it is given.
Seed = tuple[Tensor, Tensor]


class Destination(NamedTuple):
    """A call, and the place in the graph where its output gets a gradient."""

    call: Call
    edge: GradientEdge | None  # It is None in a compiled graph, which reports to the call itself.
    arrange: Callable[[Tensor], Tensor]
    sizes: torch.Size


class SidePass:
    """Collects the calls of a forward pass, and gives them the gradients of other losses.

    Attributes:
        anchor: A leaf whose gradient runs the backward pass of every compiled call.
        keeps_graph: Whether the calls' inputs and gradients are to be differentiable.
    """

    def __init__(self) -> None:
        self.running = self.keeps_graph = False
        self.anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self.gathered: list[Destination] | None = None

    def gather(self) -> None:
        """Starts collecting, unless this forward pass is checkpointing's recomputation."""
        self.gathered = None if in_backward() else []

    def take(self) -> list[Destination]:
        """Stops collecting, and returns the calls."""
        gathered, self.gathered = self.gathered, None
        return gathered or []

    def gradients(
        self, outputs: Any, inputs: Any, grads: Any = None, retain_graph: bool = True
    ) -> tuple[Tensor | None, ...]:
        """Runs `torch.autograd.grad` in such a way that the recorder ignores it."""
        self.running = True
        try:
            graphs = retain_graph or self.keeps_graph, self.keeps_graph
            return torch.autograd.grad(outputs, inputs, grads, *graphs, allow_unused=True)
        finally:
            self.running = False

    def differentiate(
        self, destinations: Sequence[Destination], seeds: Sequence[Seed], retain_graph: bool
    ) -> list[Call]:
        """Sets each call's `sampled`, and returns the calls that the gradient reached."""
        if not destinations:
            return []
        inputs: list[Any] = [self.anchor if d.edge is None else d.edge for d in destinations]
        outputs, grads = zip(*seeds, strict=True)
        try:
            gradients = self.gradients(outputs, inputs, grads, retain_graph)
        except RuntimeError as error:
            if "reentrant" in str(error):
                raise RuntimeError(REENTRANT) from error
            raise
        reached = []
        for (call, edge, arrange, sizes), gradient in zip(destinations, gradients, strict=True):
            if (found := call.sampled if edge is None else gradient) is not None:
                call.sampled = arrange(found)
                reached.append(call)
            else:
                call.sampled = call.block.weight.new_zeros(()).expand(sizes)
        return reached
