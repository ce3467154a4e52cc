"""The errors and warnings of a preconditioner's step. Each names the layer or option, and a fix."""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from ekfac.capture.checks import Findings
from ekfac.capture.collector import FactorCollector
from ekfac.distributed.shards import is_sharded, local
from ekfac.layers.block import Block
from ekfac.layers.discovery import module_of
from ekfac.layers.index import LayerIndex
from ekfac.linalg.precision import full_precision, read_together
from ekfac.messages import listed
from ekfac.options import Settings
from ekfac.precondition.scaling import LossScaleCheck
from ekfac.precondition.states.base import BaseState
from ekfac.statistics.calls import Pass
from ekfac.statistics.rows import Rows

_MAX_IN_TABLES = 0.99  # Small language models are mostly embeddings, so only this much is reported.
# These fractions of a gradient's norm may be unexplained: by the recorded calls, and by what
# backward left in `.grad`. The second allows for clipping.
_MAX_FROM_DERIVATIVES, _MAX_BY_HAND = 0.25, 0.7
_SAMPLED_ELEMENTS = 1024
NO_STATISTICS = (
    "Call the modules rather than use their weights, take gradients by backward() with tracking "
    "on, and make the preconditioner before the first compiled call"
)


class Checks:
    """Gathers evidence on the device as the first passes end, and reads it at the step."""

    def __init__(self, index: LayerIndex) -> None:
        self._index = index
        self._unrecorded: dict[Block, Tensor] = {}  # The fraction of `.grad` that no call explains.
        self._after_backward: dict[Block, Tensor] = {}  # A sample of `.grad`, as backward left it.
        self._pending: list[str] = []  # Warnings that wait until the step is sure to be taken.
        # The reasons for skipping that have had their own warning.
        self._reported: set[str] = set()
        self._loss_scale, self._unmeasured = LossScaleCheck(), set[Block]()

    def end_pass(self, collector: FactorCollector, ended: Pass) -> None:
        """Gathers the evidence of a pass that has just ended."""
        self._loss_scale.end_pass(ended, collector.settings)
        findings = collector.findings
        # Sampled statistics do not explain `.grad`.
        if findings is None or collector.settings.likelihood:
            return
        for block, calls in ended.calls.items():
            if is_sharded(block.weight) or block.weight.grad is None or block.weight.grad.is_sparse:
                continue
            self._after_backward[block] = _sample(block.weight.grad)
            intact = all(c.x is not None and c.cut is None and not c.grams for c in calls)
            is_all = intact and len(collector.log.passes) == 1
            # If the net was called in parts, the graph walk cannot see past the last recorded call.
            is_suspect = block in findings.differentiated or calls[0].net_call.shapes is None
            if is_all and is_suspect and _is_a_product(block):
                with full_precision():
                    self._unrecorded[block] = _unrecorded_fraction(
                        Rows(block, [ended], sampled=False)
                    )

    def faults(
        self, collector: FactorCollector, states: Iterable[BaseState], findings: Findings | None
    ) -> list[str]:
        """Returns an error message for each thing that would make the step wrong."""
        log = collector.log
        found = [self._privacy_fault(), self._loss_scale_fault(collector.settings, states)]
        if findings is not None:
            # Under FSDP2 the ranks would have to agree on the extra call.
            if not any(map(is_sharded, self._index.net.parameters())):
                collector.recorder.model_hooks.walk_uncompiled(self._index.net, self._index.device)
            self._give_up(self._significant(findings, collector))
        if log.guessed and not collector.settings.is_automatic:
            found.append(
                "the layers saw batches of different sizes, so the number of examples is not "
                "known: call the net as a whole, or pass examples="
            )
        if log.repeated and not collector.settings.is_automatic:
            found.append(
                "reentrant checkpointing cannot tell a second backward pass through a graph from "
                "a new batch: pass use_reentrant=False to checkpoint()"
            )
        calls = (call for entry in log.passes for each in entry.calls.values() for call in each)
        if names := sorted({c.block.name for c in calls if c.x is not None and not c.intact}):
            found.append(
                f"the input of {listed('layer', names)} was modified in place before step(), so "
                "it can give no statistics: give the layer a clone"
            )
        return [message for message in found if message]

    def _privacy_fault(self) -> str | None:
        """Refuses gradients that Opacus has privatised, which it marks with `grad_sample`."""
        if not any("grad_sample" in weight.__dict__ for weight in self._index.weights.values()):
            return None
        return (
            "the net's gradients are privatised by Opacus, but the curvature comes from the raw "
            "activations, so it would undo the privacy: remove the preconditioner, and use "
            "AutoKFAC(net.parameters()) as the optimiser, which sees only the gradients"
        )

    def _give_up(self, findings: Findings) -> None:
        """Stops preconditioning the layers whose curvature would be wrong, with a warning."""
        for fault in findings.faults():
            self._reported.add(reason := fault.cause.format("the layer"))
            for block in fault.blocks:
                block.give_up(reason)
            self._pending.append(
                f"{fault.describe()}. The plain gradient is kept there. To change that, "
                f"{fault.fix}. To silence this warning, name the layers in skip="
            )

    def _significant(self, findings: Findings, collector: FactorCollector) -> Findings:
        """Returns the findings that matter, after comparing the recorded calls with `.grad`."""
        unrecorded, self._unrecorded = self._unrecorded, {}
        fractions = zip(unrecorded, read_together(list(unrecorded.values())), strict=True)
        large = {block for block, fraction in fractions if fraction > _MAX_FROM_DERIVATIVES}
        # With several ranks, `.grad` also holds the gradients of the other ranks' calls.
        direct = findings.direct | (large if collector.join().size == 1 else set())
        return Findings(
            direct,
            set() if collector.settings.likelihood else findings.broadcast,
            (large | findings.direct) & findings.differentiated,
        )

    def _loss_scale_fault(self, settings: Settings, states: Iterable[BaseState]) -> str | None:
        controls_norm = settings.constraint_norm or settings.max_fisher_norm
        is_linear = not (controls_norm or any(state.wants_gradients() for state in states))
        return self._loss_scale.fault(settings, is_linear)

    def warn(self, collector: FactorCollector, is_first: bool) -> None:
        """Warns about things that leave the step right, but that the user may not intend."""
        messages = (
            self._replaced_gradient_warnings() + self._coverage_warnings() if is_first else []
        )
        messages, self._pending = self._pending + messages, []
        if lost := self._index.lost:
            self._index.lost = []
            messages.append(
                f"the net has changed, and {listed('layer', lost)} can no longer be "
                "preconditioned. summary() gives the reasons. Make weights plain again, as "
                "prune.remove() does"
            )
        for message in messages:
            collector.warn_once(message)

    def _replaced_gradient_warnings(self) -> list[str]:
        """Reports gradients that were replaced between backward and `step()`."""
        after_backward, self._after_backward = self._after_backward, {}
        fractions = {
            block.name: _unexplained_fraction(
                _sample(block.weight.grad), old, _sample(block.weight)
            )
            for block, old in after_backward.items()
            if not (block.skip_reason or block.weight.grad is None)
        }
        found = zip(fractions, read_together(list(fractions.values())), strict=True)
        names = sorted(name for name, fraction in found if fraction > _MAX_BY_HAND)
        return [
            f"`.grad` of {listed('layer', names)} was replaced after backward(). It is "
            "preconditioned by the curvature of the last passes: if that is not meant, change the "
            "gradients after step()"
        ] * bool(names)

    def _coverage_warnings(self) -> list[str]:
        """Reports it if most weights are not preconditioned, although no option excludes them."""
        net, skipped = self._index.net, self._index.skipped()
        modules, tables, others = dict(net.named_modules()), dict[str, int](), dict[str, int]()
        for name, parameter in net.named_parameters():
            asked = skipped.get(name, "skip=").startswith(("skip=", "only=", "it is tied to"))
            if not (asked or skipped[name] in self._reported) and parameter.grad is not None:
                is_table = hasattr(module_of(name, modules), "num_embeddings")
                (tables if is_table else others)[name] = parameter.numel()
        weights = {p for b in self._index.in_use() for p in (b.weight, b.bias) if p is not None}
        covered, messages = sum(p.numel() for p in weights if not is_lazy(p)), []
        for left, most, fix in (
            (others, 0.5, "Train with AutoKFAC, which reaches every matrix, or name them in skip="),
            (tables, _MAX_IN_TABLES, "Name them in include=, or in skip="),
        ):
            if (total := sum(left.values())) > most * (total + covered):
                names = listed("parameter", sorted(left, key=lambda name: -left[name]))
                messages.append(f"most of the weights are not preconditioned: {names}. {fix}")
        return messages

    def no_statistics(self, collector: FactorCollector, block: Block, gradient: Tensor) -> None:
        """Warns once about a layer that has a gradient, but no recorded call."""
        if block not in self._unmeasured and local(gradient).any():
            self._unmeasured.add(block)
            collector.warn_once(
                f"layer {block.name!r} has a gradient but no statistics, so it is not "
                f"preconditioned. {NO_STATISTICS}, or name the layer in skip="
            )


def _is_a_product(block: Block) -> bool:
    """Returns whether the block's gradient is simply the product of its rows."""
    layer = block.description
    return not (layer.elementwise or layer.one_hot or layer.sua or block.lookups)


def _unrecorded_fraction(rows: Rows) -> Tensor:
    """Returns the fraction of the norm of `.grad` that the recorded calls do not explain."""
    shape, weight = rows.shape, rows.block.weight
    real, weights = (
        shape.read(tensor, None, rows.dtype)[..., : shape.inputs - shape.bias]
        for tensor in (weight.grad, weight)
    )
    missing = real.clone()
    for piece in rows.own:
        for x, gy in rows.chunks(piece, max(real.shape[1:])):
            for inputs, outputs in piece.layer.row_pairs(x, gy):
                missing -= outputs.flatten(1, 2).mT @ inputs.flatten(1, 2)
    # A gradient mask, and an L2 or L1 penalty in the loss, need no statistics.
    is_live = real != 0
    penalties = [weights * is_live, weights.sign() * is_live]
    return _orthogonal_part(missing * is_live, penalties).norm() / real.norm()


def _orthogonal_part(tensor: Tensor, directions: list[Tensor]) -> Tensor:
    """Returns what is left of a tensor after its components along `directions` are removed."""
    rest = [each.flatten() for each in (*directions, tensor)]
    while len(rest) > 1:  # This is Gram-Schmidt.
        unit = F.normalize(rest[0], dim=0, eps=1e-6)
        rest = [each - unit * (unit @ each) for each in rest[1:]]
    return rest[0]


def _sample(tensor: Tensor) -> Tensor:
    """Returns a copy of about a thousand evenly spaced elements."""
    stride = tensor.numel() // _SAMPLED_ELEMENTS | 1
    return tensor.detach().flatten()[::stride].to(torch.float32, copy=True)


def _unexplained_fraction(now: Tensor, before: Tensor, weight: Tensor) -> Tensor:
    """Returns the fraction of `now` that rescaling `before` and adding weight decay leave over."""
    now, before = now / now.abs().max(), before / before.norm()
    return _orthogonal_part(now, [before, weight]).norm() / now.norm()
