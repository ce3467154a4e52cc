"""`AutoKFAC` or a preconditioner in a Hugging Face `Trainer`."""

import copy
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn
from torch.optim import Adam, AdamW, Optimizer

from ekfac.distributed.shards import refuse_deepspeed
from ekfac.integrations.driver import Driver, logged, unwrapped
from ekfac.optim import AutoKFAC
from ekfac.optim.autokfac.state import DEFAULTS
from ekfac.optim.common import Group

try:
    from transformers import Trainer, TrainerCallback
    from transformers.training_args import OptimizerNames
except ImportError as error:
    raise ImportError(
        "ekfac.integrations.transformers needs transformers: install ekfac's [transformers] extra"
    ) from error

__all__ = ["PreconditionerCallback", "use_autokfac"]

_ADAMS = Adam | AdamW | AutoKFAC
_FILE = "preconditioner.pt"
# This key must not be the class's name, or the trainer would try to rebuild the callback from it.
_ORIGIN = "ekfac"


def use_autokfac(trainer: Trainer, *, log_layers: bool = False, **options: Any) -> Trainer:
    """Makes the trainer build an `AutoKFAC`, and evaluate and save its weight average.

    The trainer's rate, schedule, betas, epsilon and weight decay hold as they do for AdamW. If a
    subclass has its own `create_optimizer`, the groups that it makes are kept.

    Args:
        trainer: One that has no optimiser yet, or was given an `AutoKFAC`. It is returned.
        log_layers: Log each layer's `stats()` too, and not just the overall ones.
        **options: Passed to `AutoKFAC`, as are those in the trainer's `optimizer_cls_and_kwargs`.
            They override the trainer's.
    """
    kind, chosen = trainer.optimizer_cls_and_kwargs or (AutoKFAC, {})
    given, callbacks = trainer.optimizer, trainer.callback_handler.callbacks
    if kind is not AutoKFAC or not (given is None or (isinstance(given, AutoKFAC) and not options)):
        raise ValueError(
            "the trainer has an optimiser already: leave out optimizers=, or give it an AutoKFAC "
            "that has all its options"
        )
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

    if given is None:
        trainer.create_optimizer = partial(_create_optimizer, trainer, options)  # type: ignore[method-assign]
    else:
        given.attach(cast(nn.Module, trainer.model))
    # Every save goes through this method: a checkpoint, a just-in-time one, or the user's own.
    trainer.save_model = partial(_save_the_average, trainer)  # type: ignore[method-assign]
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, _Averaging)]
    callbacks.insert(1, _Averaging(log_layers))  # It comes before the callbacks that report.
    return trainer


def _create_optimizer(trainer: Trainer, options: dict[str, Any], model: Any = None) -> Optimizer:
    """Stands in for the trainer's `create_optimizer`."""
    if trainer.optimizer is not None:
        return trainer.optimizer
    arguments, net = trainer.args, cast(nn.Module, trainer.model if model is None else model)
    given: dict[str, Any] = {
        "lr": arguments.learning_rate,
        "betas": (arguments.adam_beta1, arguments.adam_beta2),
        "eps": arguments.adam_epsilon,
        "weight_decay": arguments.weight_decay,
    } | options
    if type(trainer).create_optimizer is not Trainer.create_optimizer:
        theirs = _made_by_a_subclass(trainer, model, given)
        if isinstance(theirs, AutoKFAC) and not options:
            theirs.attach(net)
            trainer.optimizer = theirs
            return theirs
        groups = _groups_of(theirs, given)
    else:
        decaying = set(trainer.get_decay_parameter_names(net))
        trained = [(n in decaying, p) for n, p in net.named_parameters() if p.requires_grad]
        groups = [
            {"params": [p for decays, p in trained if decays]},
            {"params": [p for decays, p in trained if not decays], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
    trainer.optimizer = AutoKFAC(net, params=groups, **given)
    return trainer.optimizer


def _made_by_a_subclass(trainer: Trainer, model: Any, given: dict[str, Any]) -> Optimizer:
    """Returns the optimiser that the subclass would have built, if the trainer asked for AdamW."""
    arguments, chosen = trainer.args, trainer.optimizer_cls_and_kwargs
    # The subclass works its groups' options out from the arguments, so it has to see the user's.
    numbers = given | {key: value for key, value in DEFAULTS.items() if given[key] is None}
    trainer.args = seen = copy.copy(arguments)
    seen.learning_rate, seen.weight_decay = numbers["lr"], numbers["weight_decay"]
    (seen.adam_beta1, seen.adam_beta2), seen.adam_epsilon = numbers["betas"], numbers["eps"]
    seen.optim, trainer.optimizer_cls_and_kwargs = OptimizerNames.ADAMW_TORCH, None
    try:
        made = type(trainer).create_optimizer(trainer, *[model] * (model is not None))
        return cast(Optimizer, made or trainer.optimizer)
    finally:
        trainer.args, trainer.optimizer_cls_and_kwargs, trainer.optimizer = arguments, chosen, None


def _groups_of(theirs: Optimizer, given: dict[str, Any]) -> list[Group]:
    """Returns the groups with the user's own keys, and with the options that AutoKFAC shares."""
    # Another optimiser's `momentum` or `eps` does not mean what ours does.
    kept = {"lr", "weight_decay"}
    kept |= {"betas", "eps", "amsgrad", "maximize"} if isinstance(theirs, _ADAMS) else set()
    dropped = theirs.defaults.keys() - kept
    dropped |= given.keys() & {"amsgrad", "maximize"}  # TrainingArguments has no such fields.
    return [{k: v for k, v in group.items() if k not in dropped} for group in theirs.param_groups]


def _save_the_average(trainer: Trainer, *args: Any, **kwargs: Any) -> None:
    _average(trainer.optimizer)
    type(trainer).save_model(trainer, *args, **kwargs)


def _average(optimizer: Any) -> None:
    if isinstance(found := unwrapped(optimizer), AutoKFAC) and found.keeps_average:
        found.eval()


class _Averaging(TrainerCallback):
    """Switches the optimiser's mode around each epoch, and adds `stats()` to the logs.

    The trainer itself calls `eval()` only to evaluate, and a subclass may never call `train()`.
    """

    def __init__(self, log_layers: bool) -> None:
        self._log_layers = log_layers

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        kwargs["optimizer"].train()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        _average(kwargs["optimizer"])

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
        # A checkpoint of an earlier run must not be written to, unless the trainer rewrites it.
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
        """Adds the preconditioner to a just-in-time checkpoint, for which `on_save` is not called.

        The trainer writes such a checkpoint just before one of the events that call this.
        """
        if not (getattr(args, "enable_jit_checkpoint", False) and control.should_training_stop):
            return
        written = _checkpoint(args.output_dir, state)
        if written.exists() and written.stat().st_mtime_ns != self._found.get(written):
            self.on_save(args, state, control)

    on_step_begin = on_step_end = on_epoch_end = _complete_checkpoint

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.save_only_model or self.preconditioner is None:
            return
        saved = self.preconditioner.state_dict()  # Every rank takes part, since it may be sharded.
        if args.should_save:
            folder = _checkpoint(args.output_dir, state)
            folder.mkdir(parents=True, exist_ok=True)
            torch.save(saved, folder / _FILE)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.stop_preconditioning()


def _checkpoint(output_dir: str, state: Any) -> Path:
    return Path(output_dir, f"checkpoint-{state.global_step}")


def _find(args: Any, state: Any) -> Path:
    """Returns the preconditioner's file in the checkpoint that is being resumed."""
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
