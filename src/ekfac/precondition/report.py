"""A preconditioner's `summary()` and `stats()`.

They are computed on request, and change nothing.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace

from torch import Tensor
from torch.nn.parameter import is_lazy

from ekfac.capture.pass_log import marks_of
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, working_dtype
from ekfac.precondition.estimator import Estimator
from ekfac.precondition.solve import LayerStack
from ekfac.precondition.states.automatic import AutomaticState
from ekfac.precondition.states.base import FisherState
from ekfac.summary import LayerSummary, Summary, layer_figures, state_size_line, weight_counts_line


class WrittenGradients:
    """Remembers which gradients a step wrote, without keeping them alive."""

    def __init__(self, gradients: Mapping[Block, Tensor]) -> None:
        self._marks = dict(zip(gradients, marks_of(list(gradients.values())), strict=True))

    def intact(self) -> list[Block]:
        """Returns the blocks whose `.grad` has not changed since."""
        return [
            block
            for block, mark in self._marks.items()
            if (gradient := getattr(block.weight, "grad", None)) is not None
            and not gradient.is_sparse
            and marks_of([gradient]) == [mark]
        ]


def _layer_figures(single: LayerStack, undo: Callable[[Tensor], Tensor] | None) -> dict[str, float]:
    """Returns the figures of one layer's preconditioned `.grad`.

    Args:
        undo: Returns the raw gradient, or a positive multiple of it, for the cosine.
    """
    (block,) = single.blocks
    own = [parameter for parameter in (block.weight, block.bias) if parameter is not None]
    result = single.read(single.gather({id(p): p.grad for p in own if p.grad is not None}))
    weights = single.read(single.gather({id(p): p.detach() for p in own}))
    size, weight_rms = (float(t.square().mean().sqrt()) for t in (result, weights))
    if undo is None:
        return layer_figures(block.name, size, weight_rms)
    raw = undo(result)
    lengths = float(raw.norm() * result.norm())
    return layer_figures(
        block.name, size, weight_rms, float((raw * result).sum()) / lengths if lengths else 0
    )


def figures(estimator: Estimator, written: WrittenGradients) -> dict[str, float]:
    """Returns the figures of `stats()`."""
    states = estimator.gathered_states()
    ready = {block: state for block, state in states.items() if state.layer_data.ready}
    covered = {id(p) for b in ready if not b.skip_reason for p in (b.weight, b.bias)}
    sizes = {id(p): p.numel() for p in _trained(estimator).values()}
    found = {
        "steps": float(estimator.steps),
        "skipped_steps": float(estimator.collector.skips.total),
        "refreshes": float(estimator.refreshes),
        "curvature_share": sum(sizes.get(p, 0) for p in covered) / max(sum(sizes.values()), 1),
    }
    with full_precision():
        for block in filter(ready.__contains__, written.intact()):
            state = ready[block]
            undo = state.undo if isinstance(state, FisherState | AutomaticState) else None
            found |= _layer_figures(LayerStack(states, [block]), undo)
    return found


def summary(estimator: Estimator) -> Summary:
    """Returns the result of `summary()`."""
    estimator.collector.follow()
    layers = {}
    for block in (block for block in estimator.index.blocks if not block.skip_reason):
        if (shape := block.shape) is None:
            layers[block.name] = LayerSummary((), (), 0)
            continue
        size = sum(map(math.prod, estimator.layout(block, shape).values()))
        size *= working_dtype(block.weight.dtype).itemsize
        layers[block.name] = LayerSummary(shape.input_factor, shape.output_factor, size)
    found, trained = Summary(layers, estimator.index.skipped()), _trained(estimator)
    plain = sum(p.numel() for name, p in trained.items() if name in found.skipped)
    covered = sum(p.numel() for p in trained.values()) - plain
    overview = (
        weight_counts_line({"are preconditioned": covered, "keep their plain gradient": plain}),
        state_size_line(found.bytes, trained.values(), "Your optimiser's comes on top."),
    )
    return replace(found, overview=overview)


def _trained(estimator: Estimator) -> dict[str, Tensor]:
    return {n: p for n, p in estimator.net.named_parameters() if p.requires_grad and not is_lazy(p)}
