"""Checks of the first step with statistics: whether the recorded calls explain the gradient."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ekfac.capture.calls import Pass
from ekfac.capture.chunks import Rows
from ekfac.capture.net_watch import Findings
from ekfac.distributed import is_sharded
from ekfac.layers.block import Block
from ekfac.linalg.precision import full_precision, read_together
from ekfac.messages import listed

# The shares of a gradient's norm that may be unexplained. Penalties and clipping are no fault.
_MOST_FROM_DERIVATIVES, _MOST_BY_HAND = 0.25, 0.7
_SAMPLED_ELEMENTS = 1024
_OR_SKIP = "or name the layers in skip="


class Audit:
    """Gathers evidence as passes end, and reads it all at the step."""

    def __init__(self) -> None:
        self.findings = Findings()
        self._unrecorded: dict[Block, Tensor] = {}
        self._as_left: dict[Block, Tensor] = {}  # a sample of `.grad`, as backward left it

    def end_pass(self, ended: Pass, is_first: bool) -> None:
        for block, calls in ended.calls.items():
            if is_sharded(block.weight) or block.weight.grad is None or block.weight.grad.is_sparse:
                continue
            self._as_left[block] = _sample(block.weight.grad)
            whole = is_first and all(c.x is not None and c.cut is None for c in calls)
            if whole and block in self.findings.differentiated and _is_a_product(block):
                with full_precision(block.device):
                    self._unrecorded[block] = _unrecorded_share(Rows(block, [ended], sampled=False))

    def messages(self, own_fisher: bool) -> list[str]:
        """With `own_fisher`, the statistics are of drawn targets, and not of the loss."""
        direct, broadcast = self.findings.direct, set() if own_fisher else self.findings.broadcast
        unrecorded = {} if own_fisher else self._unrecorded
        edited = {
            block: _unexplained_share(_sample(block.weight.grad), before, _sample(block.weight))
            for block, before in self._as_left.items()
            if not (own_fisher or block.objection or block.weight.grad is None)
        }
        shares = iter(read_together([*unrecorded.values(), *edited.values()]))
        derivatives = {block for block in unrecorded if next(shares) > _MOST_FROM_DERIVATIVES}
        by_hand = {block for block in edited if next(shares) > _MOST_BY_HAND}
        return describe(direct | derivatives, broadcast, self.findings, by_hand)


def describe(
    unseen: set[Block], broadcast: set[Block], findings: Findings, by_hand: Iterable[Block] = ()
) -> list[str]:
    """A message for each kind of fault that some layer has."""
    kinds = {
        "the loss depends on derivatives through {}, and that part of the gradient is missing from "
        f"the curvature: train with AutoKFAC, {_OR_SKIP}": unseen & findings.differentiated,
        "the net uses the parameters of {} directly as well, and that part of the gradient is "
        f"missing from the curvature: call the module each time, {_OR_SKIP}": (
            unseen - findings.differentiated
        ),
        "all examples share one call of {}, so the curvature is of their summed gradient: expand "
        f"the input to one row for each example, {_OR_SKIP}": broadcast,
        "`.grad` of {} was replaced after backward(), and the curvature is of the last passes: "
        "change the gradients after step(), or train with AutoKFAC": by_hand,
    }
    return [
        message.format(listed("layer", sorted(block.name for block in blocks)))
        for message, blocks in kinds.items()
        if blocks
    ]


def _is_a_product(block: Block) -> bool:
    layer = block.description
    return not (layer.elementwise or layer.one_hot or layer.sua or block.lookups)


def _unrecorded_share(rows: Rows) -> Tensor:
    shape = rows.shape
    real = shape.read(rows.block.weight.grad, None, rows.dtype)[..., : shape.inputs - shape.bias]
    missing = real.clone()
    for piece in rows.own:
        for x, gy in rows.chunks(piece, max(real.shape[1:])):
            for inputs, outputs in piece.layer.row_pairs(x, gy):
                missing -= outputs.flatten(1, 2).mT @ inputs.flatten(1, 2)
    return missing.norm() / real.norm()


def _sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _SAMPLED_ELEMENTS | 1
    return tensor.detach().flatten()[::stride].to(torch.float32, copy=True)


def _unexplained_share(now: Tensor, before: Tensor, weight: Tensor) -> Tensor:
    """Of `now`, by rescaling `before` and adding weight decay."""
    now, before = now / now.abs().max(), before / before.norm()
    weight = torch.nn.functional.normalize(weight - before * (before @ weight), dim=0, eps=1e-6)
    return (now - before * (before @ now) - weight * (weight @ now)).norm() / now.norm()
