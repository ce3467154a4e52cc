"""Warnings for what cannot be put right: each names the layer or option, and the cure."""

import math
import warnings
from collections.abc import Iterable

from torch import Tensor

from ekfac.distributed import local
from ekfac.layers.block import Block
from ekfac.options import Settings
from ekfac.states.base import BaseState

_LEAST_LOSS_SCALE = 256


class Diagnostics:
    """Gives each of one estimator's warnings once, and looks out for a misused GradScaler."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self._unmeasured: set[Block] = set()
        self._probe: tuple[Block, Tensor] | None = None
        self._scale_checked = False

    def _warn_once(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            warnings.warn(message, stacklevel=2)

    def closed(self) -> None:
        self._warn_once("step() after close() or on a copy: the curvature no longer changes")

    def overwritten_input(self, block: Block) -> None:
        self._warn_once(
            f"the input of layer {block.name!r} was modified in place before step(), so its "
            "statistics are dropped. Give the layer a clone"
        )

    def no_statistics(self, block: Block, gradient: Tensor) -> None:
        if block not in self._unmeasured and local(gradient).any():
            self._unmeasured.add(block)
            self._warn_once(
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
                self._warn_once(
                    f"the gradients were divided by {ratio:.0f} after backward, as a GradScaler "
                    "does, but the statistics were not: pass it as scaler="
                )
        # Where the step is linear in the gradient, the scale may be divided out afterwards.
        elif ratio == 1 != settings.scaler.get_scale() and (
            settings.constraint_norm
            or settings.max_fisher_norm
            or any(state.wants_gradients() for state in states)
        ):
            self._warn_once(
                "the gradients are still scaled: call scaler.unscale_(optimizer) before step()"
            )


def _size(block: Block) -> Tensor:
    return local(block.weight.grad).detach().float().abs().sum()


def warn_of_failures(names: list[str]) -> None:
    for name in names:
        warnings.warn(
            f"the decomposition of layer {name!r} failed, in float64 on the CPU too. The last "
            "good one stays, or else the factor's diagonal serves until the next refresh. "
            "If this recurs, lower max_factor_dim",
            RuntimeWarning,
            stacklevel=2,
        )
