"""`AutoKFAC` or a preconditioner in a Lightning `Trainer`."""

from functools import partial
from typing import Any

import torch

from ekfac.distributed.shards import refuse_deepspeed
from ekfac.integrations.driver import Driver, logged, unwrapped
from ekfac.optim import AutoKFAC
from ekfac.optim.common import members

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "ekfac.integrations.lightning needs Lightning: install ekfac's [lightning] extra"
    ) from error

__all__ = ["AutoKFACCallback", "PreconditionerCallback"]


class AutoKFACCallback(Callback):
    """Makes Lightning evaluate and save each `AutoKFAC`'s weight average, and log `stats()`.

    An optimiser that was given only parameters is attached to their module, and so keeps an average
    unless it was made with `average=False`. With Lightning's own `WeightAveraging` or
    `StochasticWeightAveraging`, the callback only logs.

    Args:
        log_layers: Log each layer's figures too, and not just the overall ones.
    """

    def __init__(self, *, log_layers: bool = False) -> None:
        self._log_layers = log_layers

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The optimisers exist by now, and Lightning has not yet restored their state.
        for optimizer in _optimizers(trainer):
            optimizer.attach(_part_trained_by(optimizer, pl_module))

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_deepspeed(trainer.strategy)
        if not _optimizers(trainer):
            raise ValueError("AutoKFACCallback needs configure_optimizers() to return an AutoKFAC")
        # No callback runs for a checkpoint of the weights alone, so the method is wrapped.
        trainer.save_checkpoint = partial(_save_the_average, trainer)  # type: ignore[method-assign]

    def on_train_batch_start(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        for optimizer in _optimizers(trainer):
            optimizer.train()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, *_: Any, **__: Any
    ) -> None:
        if trainer.global_step % max(trainer.log_every_n_steps, 1) == 0:  # type: ignore[attr-defined]
            for index, optimizer in enumerate(_optimizers(trainer)):
                figures = logged(optimizer, self._log_layers, f"ekfac{index or ''}")
                for logger in trainer.loggers:
                    logger.log_metrics(figures, trainer.global_step)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _average(trainer)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _average(trainer)


def _part_trained_by(optimizer: AutoKFAC, module: torch.nn.Module) -> torch.nn.Module:
    """Returns the smallest module that the optimiser trains, such as a GAN's generator."""
    held = {parameter for _, parameter in members(optimizer)}
    if held.issuperset(parameter for parameter in module.parameters() if parameter.requires_grad):
        return module
    holders = (child for child in module.children() if held.issubset(child.parameters()))
    return next((_part_trained_by(optimizer, child) for child in holders), module)


def _save_the_average(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    _average(trainer)
    type(trainer).save_checkpoint(trainer, *args, **kwargs)


def _optimizers(trainer: Trainer) -> list[AutoKFAC]:
    return [found for found in map(unwrapped, trainer.optimizers) if isinstance(found, AutoKFAC)]


def _average(trainer: Trainer) -> None:
    """Puts the averaged weights in the module, unless another callback does the averaging."""
    for optimizer in () if _has_own_average(trainer) else _optimizers(trainer):
        if optimizer.keeps_average:
            optimizer.eval()


def _has_own_average(trainer: Trainer) -> bool:
    kinds = (kind for callback in trainer.callbacks for kind in type(callback).__mro__)  # type: ignore[attr-defined]
    # This goes by name, since older releases of Lightning lack the first.
    return any(kind.__name__ in ("WeightAveraging", "StochasticWeightAveraging") for kind in kinds)


class PreconditionerCallback(Driver, Callback):
    """Preconditions before each optimiser step, and is saved in the trainer's checkpoints.

    Lightning clips the gradients after this callback has run. A trainer may have several, each
    for the part of the module that one optimiser trains.

    Args:
        make: `KFAC`, `EKFAC`, or any function from the `LightningModule` to a preconditioner.
        *args: Passed to `make`, after the module.
        **options: Passed to `make`.

    Attributes:
        preconditioner: What `make` returned, once training has started.
    """

    _saved: dict[str, Any] | None = None
    _place: int | None = None  # Its position among the trainer's callbacks of this class.

    @property
    def state_key(self) -> str:
        """The key in checkpoints. It is unique before `setup`, and stable between runs after it."""
        place = id(self) if self._place is None else self._place
        return type(self).__qualname__ + (f"[{place}]" if place else "")

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._place = [c for c in trainer.callbacks if type(c) is type(self)].index(self)  # type: ignore[attr-defined]

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        refuse_deepspeed(trainer.strategy)
        # By now every strategy has sharded the model and read the checkpoint.
        self.start_preconditioning(pl_module, self._saved)
        self._saved = None

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self.precondition(optimizer, getattr(trainer.precision_plugin, "scaler", None))

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.stop_preconditioning()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Frees the device by moving the curvature to the CPU, where the module now is."""
        if self.preconditioner is not None:
            self.preconditioner._estimator.sync_blocks()

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None or self.preconditioner is None:
            return self._saved or {}
        return self.preconditioner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict or None
