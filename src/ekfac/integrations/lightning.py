"""A preconditioner in a Lightning `Trainer`."""

from typing import Any

import torch

from ekfac.distributed import refuse_deepspeed
from ekfac.integrations.driver import Driver

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError as error:
    raise ImportError(
        "ekfac.integrations.lightning needs Lightning: install ekfac's [lightning] extra"
    ) from error

__all__ = ["PreconditionerCallback"]


class PreconditionerCallback(Driver, Callback):
    """Preconditions before each optimiser step, and is saved in the trainer's checkpoints.

    Lightning clips the gradients after this callback has run.

    Args:
        make: `KFAC`, `EKFAC`, or any function from the `LightningModule` to a preconditioner.
        *args: Passed to `make`, after the module.
        **options: Passed to `make`.

    Attributes:
        preconditioner: What `make` returned, once training has started.
    """

    _saved: dict[str, Any] | None = None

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

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None or self.preconditioner is None:
            return self._saved or {}
        return self.preconditioner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict or None
