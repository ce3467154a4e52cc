"""What the trainers' callbacks have in common."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ekfac.optim import AutoKFAC
from ekfac.precondition.preconditioner import EKFAC, BaseKFAC


class Driver:
    """Builds a preconditioner when training starts, and steps it before the optimiser."""

    def __init__(self, make: Callable[..., BaseKFAC] = EKFAC, *args: Any, **options: Any) -> None:
        if not callable(make):
            raise TypeError(
                "make must be KFAC, EKFAC or a function from the model to a preconditioner, "
                f"not {type(make).__name__}: the callback builds it once the model is ready"
            )
        self.preconditioner: BaseKFAC | None = None
        self._make, self._args, self._options = make, args, options

    def start_preconditioning(self, model: nn.Module, saved: Any) -> None:
        """Builds a new preconditioner, and loads the `saved` state unless that is None."""
        self.stop_preconditioning()
        preconditioner = self._make(model, *self._args, **self._options)
        if saved is not None:
            preconditioner.load_state_dict(saved)
        self.preconditioner = preconditioner

    def stop_preconditioning(self) -> None:
        """Removes the preconditioner's hooks."""
        if self.preconditioner is not None:
            self.preconditioner.close()

    def precondition(self, optimizer: torch.optim.Optimizer, scaler: Any) -> None:
        """Unscales the gradients and preconditions them, just before this optimiser's step."""
        assert self.preconditioner is not None
        estimator = self.preconditioner._estimator
        # With several optimisers, only the one that holds the weights may trigger a step.
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        blocks = list(estimator.view())
        if not any(id(block.weight) in held for block in blocks):
            return
        if scaler is not None:
            if estimator.settings.scaler is not scaler:
                estimator.change(scaler=scaler)
            if any(not block.skip_reason and block.weight.grad is not None for block in blocks):
                _ensure_unscaled(scaler, optimizer)
        self.preconditioner.step()


def _ensure_unscaled(scaler: Any, optimizer: torch.optim.Optimizer) -> None:
    """Unscales the gradients, unless the trainer has. A scaler has no public way to tell."""
    try:
        scaler.unscale_(optimizer)
    except RuntimeError as error:
        if "already been called" not in str(error):
            raise


def unwrapped(optimizer: Any) -> Any:
    """Returns the optimiser inside a trainer's wrappers."""
    return unwrapped(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def logged(optimizer: AutoKFAC, with_layers: bool, prefix: str = "ekfac") -> dict[str, float]:
    """Returns `stats()` with a prefix on each key, with or without the layers' own figures."""
    figures = optimizer.stats().items()
    return {f"{prefix}/{key}": value for key, value in figures if with_layers or "/" not in key}
