"""A preconditioner's warnings. Each names the layer or the option, and the cure."""

import math
from collections.abc import Iterable

import torch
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
from ekfac.precondition.states.base import BaseState
from ekfac.statistics.calls import Pass
from ekfac.statistics.rows import Rows

_LEAST_LOSS_SCALE = 256
_MOST_IN_TABLES = 0.99  # small language models are mostly embeddings, and that is ordinary
# The shares of a gradient's norm that may be unexplained. Penalties and clipping are no fault.
_MOST_FROM_DERIVATIVES, _MOST_BY_HAND = 0.25, 0.7
_SAMPLED_ELEMENTS = 1024


class Checks:
    """Gathers evidence as the first passes end, and reads it all at the step."""

    def __init__(self, index: LayerIndex) -> None:
        self._index = index
        self._unrecorded: dict[Block, Tensor] = {}  # the share of `.grad` that no call explains
        self._as_left: dict[Block, Tensor] = {}  # a sample of `.grad`, as backward left it
        self._probe: tuple[Block, Tensor] | None = None  # and the size of one
        self._scale_checked, self._unmeasured = False, set[Block]()

    def end_pass(self, collector: FactorCollector, ended: Pass) -> None:
        if not self._scale_checked and ended.last and ended.last.weight.grad is not None:
            self._probe = ended.last, _size(ended.last)
        findings = collector.findings
        if findings is None or collector.settings.likelihood:  # whose statistics are not the loss's
            return
        for block, calls in ended.calls.items():
            if is_sharded(block.weight) or block.weight.grad is None or block.weight.grad.is_sparse:
                continue
            self._as_left[block] = _sample(block.weight.grad)
            intact = all(call.x is not None and call.cut is None for call in calls)
            is_all = intact and len(collector.log.passes) == 1
            if is_all and block in findings.differentiated and _is_a_product(block):
                with full_precision():
                    self._unrecorded[block] = _unrecorded_share(Rows(block, [ended], sampled=False))

    def before_learning(
        self, collector: FactorCollector, findings: Findings | None, states: Iterable[BaseState]
    ) -> None:
        """Gives the warnings that are due, before anything is changed."""
        messages = [self._of_loss_scale(collector, states)]
        if lost := self._index.lost:
            self._index.lost = []
            messages.append(
                f"the net has changed, and {listed('layer', lost)} can no longer be "
                "preconditioned. summary() gives the reasons. Make weights plain again, as "
                "prune.remove() does"
            )
        if collector.log.guessed:
            messages.append(
                "the layers saw batches of different sizes, so the number of examples is a guess: "
                "call the net as a whole, or pass examples="
            )
        if findings is not None:
            messages += self._weighed(findings, collector).messages() + self._of_coverage()
        for message in messages:
            collector.warn_once(message)

    def _weighed(self, findings: Findings, collector: FactorCollector) -> Findings:
        """Those that matter, and the gradients that were replaced."""
        unrecorded, as_left, self._unrecorded, self._as_left = (
            self._unrecorded,
            self._as_left,
            {},
            {},
        )
        edited = {
            block: _unexplained_share(_sample(block.weight.grad), before, _sample(block.weight))
            for block, before in as_left.items()
            if not (block.skip_reason or block.weight.grad is None)
        }
        shares = iter(read_together([*unrecorded.values(), *edited.values()]))
        large = {block for block in unrecorded if next(shares) > _MOST_FROM_DERIVATIVES}
        return Findings(
            findings.direct,
            set() if collector.settings.likelihood else findings.broadcast,
            large | (findings.direct & findings.differentiated),
            {block for block in edited if next(shares) > _MOST_BY_HAND},
        )

    def _of_coverage(self) -> list[str]:
        """Whether most of the weights are left alone, though the user did not ask for that."""
        net, skipped = self._index.net, self._index.skipped()
        modules, tables, others = dict(net.named_modules()), dict[str, int](), dict[str, int]()
        for name, parameter in net.named_parameters():
            asked = skipped.get(name, "skip=").startswith(("skip=", "only=", "it is tied to"))
            if not asked and parameter.grad is not None:
                is_table = hasattr(module_of(name, modules), "num_embeddings")
                (tables if is_table else others)[name] = parameter.numel()
        weights = {p for b in self._index.in_use() for p in (b.weight, b.bias) if p is not None}
        covered, messages = sum(p.numel() for p in weights if not is_lazy(p)), []
        for left, most, cure in (
            (others, 0.5, "Train with AutoKFAC, which reaches every matrix, or name them in skip="),
            (tables, _MOST_IN_TABLES, "Name them in include=, or in skip="),
        ):
            if (total := sum(left.values())) > most * (total + covered):
                names = listed("parameter", sorted(left, key=lambda name: -left[name]))
                messages.append(f"most of the weights are not preconditioned: {names}. {cure}")
        return messages

    def _of_loss_scale(self, collector: FactorCollector, states: Iterable[BaseState]) -> str | None:
        """Tells from the probe whether a GradScaler has unscaled the gradients since."""
        if self._probe is None:
            return None
        (block, before), self._probe, self._scale_checked = self._probe, None, True
        ratio = math.nan if block.weight.grad is None else float(before / _size(block))
        if (settings := collector.settings).scaler is None:
            power_of_two = math.frexp(ratio)[0] == 0.5
            if power_of_two and ratio >= _LEAST_LOSS_SCALE and settings.likelihood is None:
                return (
                    f"the gradients were divided by {ratio:.0f} after backward, as a GradScaler "
                    "does, but the statistics were not: pass it as scaler="
                )
        # Where the step is linear in the gradient, the scale may be divided out afterwards.
        elif ratio == 1 != settings.scaler.get_scale() and (
            settings.constraint_norm
            or settings.max_fisher_norm
            or any(state.wants_gradients() for state in states)
        ):
            return "the gradients are still scaled: call scaler.unscale_(optimizer) before step()"
        return None

    def no_statistics(self, collector: FactorCollector, block: Block, gradient: Tensor) -> None:
        if block not in self._unmeasured and local(gradient).any():
            self._unmeasured.add(block)
            collector.warn_once(
                f"layer {block.name!r} has a gradient but no statistics, so it is not "
                "preconditioned. Call the module rather than use its weight directly, keep "
                "tracking on, and make the preconditioner before the first compiled call; "
                "or name the layer in skip="
            )


def _size(block: Block) -> Tensor:
    return local(block.weight.grad).detach().float().abs().sum()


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
