"""Warnings for what cannot be put right: each names the layer or option, and the cure."""

import math
from collections.abc import Iterable, Mapping

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac.distributed import local
from ekfac.layers.block import Block
from ekfac.layers.discovery import owner_of
from ekfac.messages import NumericalWarning, listed, warn
from ekfac.options import Settings
from ekfac.states.base import BaseState

_LEAST_LOSS_SCALE = 256
# Skipped steps in a row. A GradScaler skips many while it looks for its scale.
_PATIENCE, _PATIENCE_WITH_SCALER = 5, 25
_MOST_IN_TABLES = 0.99  # small language models are mostly embeddings, and that is ordinary


class Skips:
    """Counts the steps that were not finite, and warns of a run that has stalled."""

    def __init__(self) -> None:
        self.total = self.in_a_row = 0

    def add(self, named: Iterable[tuple[str, Tensor]], has_scaler: bool = False) -> None:
        self.total, self.in_a_row = self.total + 1, self.in_a_row + 1
        if self.in_a_row != (_PATIENCE_WITH_SCALER if has_scaler else _PATIENCE):
            return
        gradients = {name: local(p.grad).to_dense() for name, p in named if p.grad is not None}
        if names := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
            cause = f"the gradient of {listed('parameter', names)} is not finite"
        else:
            names = sorted(gradients, key=lambda name: -gradients[name].abs().sum().item())[:1]
            cause = f"statistics overflow, here or on another rank. The largest gradient is {names}"
        warn(
            f"the last {self.in_a_row} steps were skipped, because {cause}. Look at the data and "
            "the rate, and find the cause with torch.autograd.detect_anomaly()",
            NumericalWarning,
        )


class Diagnostics:
    """Gives each of one estimator's warnings once, and looks out for a misused GradScaler."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._unmeasured: set[Block] = set()
        self._probe: tuple[Block, Tensor] | None = None
        self._scale_checked = False

    def warn_once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warn(message)

    def closed(self) -> None:
        self.warn_once("step() after close() or on a copy: the curvature no longer changes")

    def lost(self, names: list[str]) -> None:
        self.warn_once(
            f"the net has changed, and {listed('layer', names)} can no longer be preconditioned. "
            "summary() gives the reasons. Make weights plain again, as prune.remove() does"
        )

    def guessed_examples(self) -> None:
        self.warn_once(
            "the layers saw batches of different sizes, so the number of examples is a guess: "
            "call the net as a whole, or pass examples="
        )

    def check_coverage(
        self, net: nn.Module, blocks: list[Block], skipped: Mapping[str, str]
    ) -> None:
        """Warns if most of the weights are left alone, though the user did not ask for that."""
        modules, tables, others = dict(net.named_modules()), dict[str, int](), dict[str, int]()
        for name, parameter in net.named_parameters():
            asked = skipped.get(name, "skip=").startswith(("skip=", "only=", "it is tied to"))
            if not asked and parameter.grad is not None:
                is_table = hasattr(owner_of(name, modules), "num_embeddings")
                (tables if is_table else others)[name] = parameter.numel()
        weights = {
            p for b in blocks if not b.objection for p in (b.weight, b.bias) if p is not None
        }
        covered = sum(p.numel() for p in weights if not is_lazy(p))
        for left, most, cure in (
            (others, 0.5, "Train with AutoKFAC, which reaches every matrix, or name them in skip="),
            (tables, _MOST_IN_TABLES, "Name them in include=, or in skip="),
        ):
            if (total := sum(left.values())) > most * (total + covered):
                names = listed("parameter", sorted(left, key=lambda name: -left[name]))
                self.warn_once(f"most of the weights are not preconditioned: {names}. {cure}")

    def overwritten_input(self, block: Block) -> None:
        self.warn_once(
            f"the input of layer {block.name!r} was modified in place before step(), so its "
            "statistics are dropped. Give the layer a clone"
        )

    def no_statistics(self, block: Block, gradient: Tensor) -> None:
        if block not in self._unmeasured and local(gradient).any():
            self._unmeasured.add(block)
            self.warn_once(
                f"layer {block.name!r} has a gradient but no statistics, so it is not "
                "preconditioned. Call the module rather than use its weight directly, keep "
                "tracking on, and make the preconditioner before the first compiled call; "
                "or name the layer in skip="
            )

    def note_gradient(self, block: Block) -> None:
        """Remembers the size of one gradient as backward left it."""
        if not self._scale_checked and block.weight.grad is not None:
            self._probe = block, _size(block)

    def check_loss_scale(self, settings: Settings, states: Iterable[BaseState]) -> None:
        """Tells from that gradient whether a GradScaler has unscaled it since."""
        if self._probe is None:
            return
        (block, before), self._probe, self._scale_checked = self._probe, None, True
        ratio = math.nan if block.weight.grad is None else float(before / _size(block))
        if settings.scaler is None:
            power_of_two = math.frexp(ratio)[0] == 0.5
            if power_of_two and ratio >= _LEAST_LOSS_SCALE and settings.likelihood is None:
                self.warn_once(
                    f"the gradients were divided by {ratio:.0f} after backward, as a GradScaler "
                    "does, but the statistics were not: pass it as scaler="
                )
        # Where the step is linear in the gradient, the scale may be divided out afterwards.
        elif ratio == 1 != settings.scaler.get_scale() and (
            settings.constraint_norm
            or settings.max_fisher_norm
            or any(state.wants_gradients() for state in states)
        ):
            self.warn_once(
                "the gradients are still scaled: call scaler.unscale_(optimizer) before step()"
            )


def _size(block: Block) -> Tensor:
    return local(block.weight.grad).detach().float().abs().sum()


def warn_of_failures(names: list[str]) -> None:
    for name in names:
        warn(
            f"the decomposition of layer {name!r} failed, in float64 on the CPU too. The last "
            "good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            NumericalWarning,
        )
