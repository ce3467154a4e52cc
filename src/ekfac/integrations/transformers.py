"""A preconditioner in a Hugging Face `Trainer`."""

from pathlib import Path
from typing import Any

import torch

from ekfac.distributed import refuse_deepspeed
from ekfac.integrations.driver import Driver

try:
    from transformers import TrainerCallback
except ImportError as error:
    raise ImportError(
        "ekfac.integrations.transformers needs transformers: install ekfac's [transformers] extra"
    ) from error

__all__ = ["PreconditionerCallback"]

_FILE = "preconditioner.pt"
# Not the class's name, or the trainer would try to rebuild the callback from this entry.
_ORIGIN = "ekfac"


class PreconditionerCallback(Driver, TrainerCallback):
    """Preconditions before each optimiser step, and is saved in the trainer's checkpoints.

    The trainer clips the gradients before this callback runs.

    Args:
        make: `KFAC`, `EKFAC`, or any function from the model to a preconditioner.
        *args: Passed to `make`, after the model.
        **options: Passed to `make`.

    Attributes:
        preconditioner: What `make` returned, once training has started.
    """

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        refuse_deepspeed(kwargs.get("optimizer"), getattr(args, "deepspeed_plugin", None))
        saved = None
        if state.global_step:
            saved = torch.load(_find(args, state), map_location="cpu", weights_only=True)
        self.start_preconditioning(kwargs["model"], saved)
        # Callbacks are not told which checkpoint is resumed, but they are given its state.
        state.stateful_callbacks[_ORIGIN] = {"output_dir": str(Path(args.output_dir).resolve())}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        optimizer = kwargs["optimizer"]
        scaler = getattr(optimizer, "scaler", None)
        # The scaler knows the optimiser inside Accelerate's wrapper.
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer
        self.precondition(optimizer, scaler)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save and not args.save_only_model and self.preconditioner is not None:
            folder = _checkpoint(args.output_dir, state)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(self.preconditioner.state_dict(), folder / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stop_preconditioning()


def _checkpoint(output_dir: str, state: Any) -> Path:
    return Path(output_dir, f"checkpoint-{state.global_step}")


def _find(args: Any, state: Any) -> Path:
    origin = state.stateful_callbacks.get(_ORIGIN, {}).get("output_dir", args.output_dir)
    folders = [_checkpoint(origin, state), _checkpoint(args.output_dir, state)]
    if isinstance(args.resume_from_checkpoint, str):
        folders.insert(0, Path(args.resume_from_checkpoint))
    for folder in folders:
        if (folder / _FILE).exists():
            return folder / _FILE
    raise FileNotFoundError(
        f"the run resumes at step {state.global_step}, but {folders[0]} has no {_FILE}. If the "
        "checkpoint was moved, name it in TrainingArguments(resume_from_checkpoint=...) too"
    )
