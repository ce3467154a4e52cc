"""`AutoKFAC` or a preconditioner in a Hugging Face `Trainer`."""

from pathlib import Path
from typing import Any

import torch

from ekfac.distributed.unsupported import refuse_deepspeed
from ekfac.integrations.driver import Driver, logged, unwrapped
from ekfac.optim import AutoKFAC

try:
    from transformers import Trainer, TrainerCallback
except ImportError as error:
    raise ImportError(
        "ekfac.integrations.transformers needs transformers: install ekfac's [transformers] extra"
    ) from error

__all__ = ["PreconditionerCallback", "use_autokfac"]

_FILE = "preconditioner.pt"
# Not the class's name, or the trainer would try to rebuild the callback from this entry.
_ORIGIN = "ekfac"


def use_autokfac(trainer: Trainer, *, log_layers: bool = False, **options: Any) -> Trainer:
    """Has the trainer build an `AutoKFAC`, and evaluate and save its averaged weights.

    The trainer's rate, schedule, betas, epsilon and weight decay hold as they do for AdamW.

    Args:
        trainer: One that has no optimiser yet. It is returned.
        log_layers: Log each layer's `stats()` too, and not just the overall ones.
        **options: Passed to `AutoKFAC`, as are those in the trainer's `optimizer_cls_and_kwargs`.
            They override the trainer's.
    """
    kind, chosen = trainer.optimizer_cls_and_kwargs or (AutoKFAC, {})
    if trainer.optimizer is not None or kind is not AutoKFAC:
        raise ValueError("the trainer has an optimiser already: leave out optimizers=")
    options = chosen | options
    if trainer.is_deepspeed_enabled:
        refuse_deepspeed(trainer.accelerator.state.deepspeed_plugin)
    saves = trainer.args.save_strategy != "no" and not trainer.args.save_only_model
    is_ddp = trainer.args.world_size > 1 and not trainer.is_fsdp_enabled
    if options.get("shard_state") and is_ddp and saves:  # The first save would wait for ever.
        raise ValueError(
            "under DDP, Hugging Face's Trainer saves the optimiser on rank 0 alone, which "
            "shard_state=True leaves with a part of it. Leave shard_state out, use FSDP2, or pass "
            "save_only_model=True"
        )

    def create_optimizer(model: Any = None) -> torch.optim.Optimizer:
        if trainer.optimizer is None:
            model, arguments = trainer.model if model is None else model, trainer.args
            decaying = set(trainer.get_decay_parameter_names(model))
            given: dict[str, Any] = {
                "lr": arguments.learning_rate,
                "betas": (arguments.adam_beta1, arguments.adam_beta2),
                "eps": arguments.adam_epsilon,
                "weight_decay": arguments.weight_decay,
            } | options
            trained = [(n in decaying, p) for n, p in model.named_parameters() if p.requires_grad]
            groups: list[dict[str, Any]] = [
                {"params": [p for decays, p in trained if decays]},
                {"params": [p for decays, p in trained if not decays], "weight_decay": 0.0},
            ]
            trainer.optimizer = AutoKFAC(model, params=[g for g in groups if g["params"]], **given)
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer  # type: ignore[method-assign]
    # After the callback that decides when to save, and before those that report.
    trainer.callback_handler.callbacks.insert(1, _Averaging(log_layers))
    return trainer


class _Averaging(TrainerCallback):
    """The trainer calls `train()` before each step and `eval()` to evaluate, but not to save."""

    def __init__(self, log_layers: bool) -> None:
        self._log_layers = log_layers

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:
            kwargs["optimizer"].eval()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["optimizer"].eval()

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"] and isinstance(
            found := unwrapped(kwargs["optimizer"]), AutoKFAC
        ):
            figures = logged(found, self._log_layers)
            kwargs["logs"].update(figures)
            state.log_history[-1].update(figures)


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
        # Folders of an earlier run are not ours to write in, unless the trainer does so first.
        self._found = {f: f.stat().st_mtime_ns for f in Path(args.output_dir).glob("checkpoint-*")}
        # Callbacks are not told which checkpoint is resumed, but they are given its state.
        state.stateful_callbacks[_ORIGIN] = {"output_dir": str(Path(args.output_dir).resolve())}

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._complete_checkpoint(args, state, control)
        optimizer = kwargs["optimizer"]
        scaler = getattr(optimizer, "scaler", None)
        # The scaler knows the optimiser inside Accelerate's wrapper.
        self.precondition(unwrapped(optimizer), scaler)

    def _complete_checkpoint(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        """A just-in-time checkpoint has no `on_save`. The trainer makes it just before an event."""
        if not (getattr(args, "enable_jit_checkpoint", False) and control.should_training_stop):
            return
        written = _checkpoint(args.output_dir, state)
        if written.exists() and written.stat().st_mtime_ns != self._found.get(written):
            self.on_save(args, state, control)

    on_step_begin = on_step_end = on_epoch_end = _complete_checkpoint

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.save_only_model or self.preconditioner is None:
            return
        saved = self.preconditioner.state_dict()  # on every rank, in case that it is sharded
        if args.should_save:
            folder = _checkpoint(args.output_dir, state)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(saved, folder / _FILE)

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
