"""Running a few of a batch's examples on their own, to check what the batch means."""

from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ekfac.capture.preserving import restoring
from ekfac.curvature.forward import Forward
from ekfac.curvature.items import Item, cut, is_dense, mapped
from ekfac.curvature.watch import Watch


class Trial(ExitStack):
    """Makes passes of some examples of `whole`.

    A pass is None if the net or the loss cannot take it. The whole batch ran, so any error comes
    from the way in which it was cut. Leaving the context undoes what the net's passes have done to
    its buffers and to the random state.
    """

    def __init__(self, watch: Watch, whole: Forward) -> None:
        super().__init__()
        self._watch, self._whole, self._is_preserved = watch, whole, False
        self._lengths = {whole.examples, *(t.shape[axis] for t, axis in whole.ends()[:1])}

    def through_net(self, examples: Sequence[int]) -> Forward | None:
        """Runs the net and the loss again."""
        whole = self._whole
        if not self._is_preserved:
            self._is_preserved = True
            self.enter_context(restoring(self._watch.net, self._watch.index.device))
        with suppress(Exception):
            if (item := whole.item.part(examples, whole.examples, self._axis_of)) is not None:
                part = Forward(self._watch, item, whole.objective, whole.meaning, len(examples))
                # An object, such as a batch of graphs, may have gone through uncut.
                is_cut = _rows_each(part) == _rows_each(whole)
                return part if is_cut and part.has_each_loss == whole.has_each_loss else None
        return None

    @torch.enable_grad()
    def on_outputs(
        self, examples: Sequence[int], nudge: bool = False, attach: bool = True
    ) -> Forward | None:
        """Runs the loss alone, on detached copies of those examples' outputs.

        Args:
            nudge: Whether to change the first example's outputs.
            attach: Whether the copies require a gradient. If not, the loss must not either.
        """
        whole = self._whole

        def copy(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            if (axis := whole.axis_of(leaf)) is None:
                return None  # It belongs to the whole batch, as a loss that the net returns does.
            part = cut(leaf.detach(), examples, whole.examples, lambda _: axis)
            if nudge and leaf.requires_grad:
                first = part.narrow(axis, 0, part.shape[axis] // len(examples))
                first.mul_(0.5).add_(0.1)
            return part.requires_grad_(attach and leaf.requires_grad)

        with suppress(Exception):
            target = cut(whole.item.target, examples, whole.examples, self._axis_of)
            output, item = map_output(copy, whole.output), Item((), {}, target)
            part = whole.with_output(item, output, len(examples))
            assert part.loss is not None
            is_alike = part.has_each_loss == whole.has_each_loss
            return part if is_alike and part.loss.requires_grad == attach else None
        return None

    def _axis_of(self, tensor: Tensor) -> int | None:
        """A length that is just some multiple of the number of examples is no reason to cut."""
        axis = self._whole.axis_of(tensor) if is_dense(tensor) else None
        return axis if axis is not None and tensor.shape[axis] in self._lengths else None


def _rows_each(forward: Forward) -> list[float]:
    """Returns the rows that an example has in the first output, or else in the last call."""
    lengths = [t.shape[axis] for t, axis in forward.ends()[:1]] or [
        c.length for c in forward.calls[-1:]
    ]
    return [length / forward.examples for length in lengths]


def map_output(function: Any, output: Any) -> Any:
    """Applies a function to each leaf of a net's output. Hugging Face's keeps its class."""
    if is_dataclass(output) and not isinstance(output, type):
        return replace(output, **mapped(function, vars(output)))
    return mapped(function, output)
