"""`AutoKFAC`, which implements torch's optimiser API and delegates the work to a `Run`."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.distributed.shards import refuse_fsdp1
from ekfac.formats.autokfac import upgraded_pickle
from ekfac.formats.pickles import settings_of
from ekfac.layers.discovery import unwrap
from ekfac.linalg.precision import without_autocast
from ekfac.messages import warn
from ekfac.optim import common
from ekfac.optim.autokfac import checkpoint, report
from ekfac.optim.autokfac.model import Model
from ekfac.optim.autokfac.run import Run, entries_of
from ekfac.optim.autokfac.state import NO_HISTORY, with_defaults
from ekfac.optim.autokfac.update import StepInputs, update
from ekfac.optim.common import run_closure
from ekfac.options import OptimizerOptions, Settings, known, spelled_out
from ekfac.runtime import defer_sigint, is_capturing, outside_graphs, outside_inference_mode
from ekfac.summary import Summary


class AutoKFAC(Optimizer):
    """A replacement for AdamW, with the same arguments. It needs no tuned rate and no schedule.

    It rotates each weight matrix's momentum into the eigenbasis of two Kronecker factors, which
    it estimates from the gradients. There it divides by the root of the second moments, as in
    EKFAC (George et al. 2018) and SOAP (Vyas et al. 2024), and evens out the singular values, as
    in Muon (Jordan et al. 2024). Every other parameter takes Adam's step. A step whose gradients
    are not finite is skipped.

    Given parameters, it is an ordinary optimiser: its step depends only on them, their gradients
    and the groups' options. Given the net, it also keeps a weight average, which stands in for a
    decaying schedule. Call `eval()` for that before you evaluate or export the net.

    Args:
        net: The model, or else its parameters or groups of them.
        lr: The rate that you would give AdamW. It scales AutoKFAC's own step by
            `min(limit * lr / peak, lr / 1e-3)`, where `limit` is the measured trust region and
            `peak` is the highest rate so far. Up to a rate of 0.1, a step is never smaller than
            AdamW's.
        betas: The betas of Adam's step. A first beta below `momentum` also lowers a matrix's
            momentum, and shortens its step. None means `(momentum, 0.99)`.
        eps: The epsilon of Adam's step. None means 1e-8.
        weight_decay: As in AdamW, each step multiplies the weights by `1 - lr * weight_decay`.
        amsgrad: As in AdamW, for Adam's step.
        params: The parameters to train, or groups of them. By default, all of the net's. A group
            may set any of AdamW's options, `momentum`, `step_multiplier` and `steps_per_epoch`.
        average: Whether to keep a weight average. By default it is kept if the net is given.
        steps_per_epoch: The number of steps that pass over the data once. Giving it turns on a
            weight decay against overfitting, for small and noisy data.
        maximize: Go up the gradient.
        foreach: Ignored, since it only chooses a kernel.
        fused: Ignored too.
        capturable: Allow `step()` in a CUDA graph. Call `refresh()` before each replay.
        differentiable: Must be False.
        momentum: The weight of a matrix's old momentum, in [0, 1). It rises while the steps
            overshoot. While the gradients do not oscillate at all, a step uses little of it.
        step_multiplier: Scales every step, for larger ones than `lr` can ask for.
        update_freq: The most steps between two refreshes of the eigenbases.
        max_factor_dim: A side of a matrix that is wider than this is not rotated.
        matmul_dtype: The precision of the products that make a matrix's direction. By default,
            large stacks of float32 matrices use bfloat16 if the device has it.
        skip: Modules, module types or name globs whose parameters take Adam's step. This and the
            next two need the net.
        only: The same forms, or parameter names. All that they do not name take Adam's step.
        include: Embeddings that are to step as matrices.
        shard_state: Under DDP, shard the curvature and divide the work on it among the ranks.
            Every rank must then call `step()` and `state_dict()`. The state of DTensors is always
            sharded.
        process_group: The ranks to shard over. By default, all of them, or the DTensors' mesh.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> optimizer = AutoKFAC(net)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    @spelled_out(OptimizerOptions)
    def __init__(
        self,
        net: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = 1e-3,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float = 0.01,
        amsgrad: bool = False,
        *,
        params: ParamsT | None = None,
        average: bool | None = None,
        steps_per_epoch: float | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        momentum: float = 0.8,
        step_multiplier: float = 1.0,
        update_freq: int = 100,
        **options: Unpack[OptimizerOptions],
    ) -> None:
        settings = Settings(update_freq=update_freq, **known(options, OptimizerOptions))
        model, trained = _model_and_parameters(net, params, average, settings)
        defaults = {
            **{"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay},
            **{"amsgrad": amsgrad, "maximize": maximize, "capturable": capturable},
            **{"differentiable": differentiable, "momentum": momentum},
            **{"step_multiplier": step_multiplier, "steps_per_epoch": steps_per_epoch},
        }
        super().__init__(trained, with_defaults(defaults))
        # torch's flattened checkpoints restore only the keys that a live group has.
        self.param_groups[0][common.SHARED] = None
        self._run = Run(settings, model, wants_average=average is None or bool(average))
        if model is not None:
            model.follow(self, settings, strict=True)

    @property
    def keeps_average(self) -> bool:
        """Whether it keeps a weight average for `eval()`."""
        return self._run.keeps_average

    def attach(self, net: nn.Module) -> None:
        """Gives the net to an optimiser that was made from its parameters, as a trainer needs to.

        It then acts as `AutoKFAC(net, params=...)`. One that has a net already keeps it.
        """
        self._run.model = self._run.model or Model(unwrap(net), trains_all=False)

    def close(self) -> None:
        """Forgets the net. From the next step on, it acts as if it had been given parameters."""
        run = self._run.follow(self)
        run.saved_names = run.names(self) if run.keeps_average else run.saved_names
        run.average.release()
        run.model, run.layout = None, []

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that have been unfrozen."""
        param_group.update(with_defaults(self.defaults | param_group), **NO_HISTORY)
        if "_run" in vars(self):  # A late group does not share the others' peak.
            param_group["cohort"] = 1 + max(group["cohort"] for group in self.param_groups)
        super().add_param_group(param_group)

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients of the parameters that the net has now."""
        self._run.follow(self)
        super().zero_grad(set_to_none)

    # torch.compile leaves this frame to Python, and makes one graph of `update`.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. `.grad` is left as it is.

        Between refreshes it reads nothing back from the device, and `torch.compile` takes it as one
        graph.
        """
        loss, guards = self._enter(closure)
        with guards:
            if (work := self._prepare()) is not None:
                update(work)
        return loss

    @outside_graphs
    def _enter(self, closure: Callable[[], Any] | None) -> tuple[Any, ExitStack]:
        """Runs the closure, and returns its loss and the contexts that the update needs."""
        if self._run.average.evaluating:
            self.train()
            if closure is None:
                self._run.average.note_stray_step(self._run.steps)
        loss, guards = run_closure(closure), without_autocast()
        if torch.is_inference_mode_enabled():  # State that is made under it could not be stepped.
            guards.enter_context(torch.inference_mode(False))
        guards.enter_context(torch.no_grad())
        guards.enter_context(defer_sigint())
        return loss, guards

    @outside_graphs
    def _prepare(self) -> StepInputs | None:
        run = self._run.follow(self)
        return run.capture(self) if is_capturing() else run.prepare(self)

    @outside_graphs
    def refresh(self, closure: Callable[[], Any]) -> bool:
        """Prepares a replay of a CUDA graph of `step()`. Replay it only if this returns False.

        It sends any changed rate to the device. When a refresh is due, it takes the step itself,
        outside the graph, and returns True.

        Args:
            closure: Clears the gradients, and makes the forward and backward passes.
        """
        self.train()
        run = self._run.follow(self)
        if run.captured is None or run.captured[0] is not run.plan or run.is_stale(self):
            run.captured = None
            raise RuntimeError(
                "refresh() needs a CUDA graph of step() that is as new as the net and the state: "
                "take a step() outside the graph, and capture it again"
            )
        if run.is_due:
            self.step(closure)
            return True
        (plan, absent), run.steps = run.captured, run.steps + 1
        plan.absent = absent
        plan.send_options(self.param_groups, run.steps)
        return False

    def eval(self) -> None:
        """Puts the averages of the weights and of batch norm's statistics in the net.

        The average covers only the steps since you last wrote into the net yourself. Without an
        average this changes nothing, and warns once unless the rate has been scheduled.
        """
        run, groups = self._run, self.param_groups
        if run.keeps_average:
            return self._switch(evaluating=True)
        is_scheduled = any("initial_lr" in g or g["lr"] < (g["peak"] or 0) for g in groups)
        if not (is_scheduled or run.has_warned or run.average.evaluating):
            run.has_warned = True
            warn(
                "eval() changes nothing, because this AutoKFAC keeps no weight average. For one, "
                "write AutoKFAC(net) or AutoKFAC(net, params=...). Or let the rate decay"
            )

    def train(self) -> None:
        """Puts back the weights that are being trained, unless you have written others since."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        if evaluating != self._run.average.evaluating:
            with torch.inference_mode(False), torch.no_grad(), defer_sigint():
                net = self._run.follow(self).net_tensors(self)
                self._run.average.switch(entries_of(self), net, evaluating)

    @outside_inference_mode()
    def summary(self) -> Summary:
        """Returns what each group's `lr` became and why, and each parameter's rule and rate."""
        return report.summary(self, self._run.follow(self))

    @outside_inference_mode()
    def stats(self) -> dict[str, float]:
        """Returns figures for a logger. If the state is sharded, every rank must call it.

        - `steps`, `skipped_steps` and `refreshes` are counts, and `curvature_share` is the fraction
          of the weights that step as matrices.
        - `pace` is the fraction of a full step that the default rate takes. Two of its factors are
          measured: `limit` is the trust region, and `calm` falls below 1 while the steps overshoot.
        - `pull` is the strength of the weight decay that `steps_per_epoch` turns on.
        - For each matrix, `size/NAME` is the root mean square of its last step, `ratio/NAME` is
          that divided by the weights', and `cosine/NAME` is the step's cosine with the negative
          gradient.
        """
        return report.figures(self, self._run.follow(self))

    @outside_inference_mode()
    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, as plain data on the CPU. DTensors stay sharded."""
        return common.save(self, partial(checkpoint.contents, self, self._run.follow(self)))

    @outside_inference_mode()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit, or goes on from a state of AdamW or of an earlier release.

        A state that does not fit is refused before anything changes.
        """
        common.load(self, state_dict, partial(checkpoint.checked, self, self._run.follow(self)))

    def __getstate__(self) -> dict[str, Any]:
        saved, run, model = self.state_dict(), self._run, self._run.model
        packed = {"saved": saved, "options": vars(run.settings), "average": run.wants_average}
        packed["model"] = model and (model.net, model.trains_all, model.names)
        return common.pickled(self, ("_run",), packed) | {"state": defaultdict(dict)}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        common.unpickle(self, fields, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        """Loads a pickle's state. It does not read the net, which may come later in the pickle."""
        packed = upgraded_pickle(packed, vars(self))
        model = packed["model"] and Model(*packed["model"])
        self._run = Run(settings_of(packed["options"]), model, packed["average"])
        common.load(self, packed["saved"], partial(checkpoint.checked, self, self._run))


def _model_and_parameters(
    net: nn.Module | ParamsT | None, params: ParamsT | None, average: Any, settings: Settings
) -> tuple[Model | None, ParamsT]:
    """Sorts out the constructor's first arguments, and refuses options that need a missing net."""
    if average not in (None, True, False):
        raise TypeError(f"average must be None, True or False, not {average!r}")
    if isinstance(net, nn.Module):
        net = unwrap(net)
        refuse_fsdp1(net.parameters())
        return Model(net, trains_all=params is None), net.parameters() if params is None else params
    given = [each for each in (net, params) if each is not None]
    if len(given) != 1:
        raise TypeError("give the net, its parameters, or the net itself and params=")
    needs = {"skip": settings.skip, "only": settings.only is not None, "include": settings.include}
    for name, is_given in (needs | {"average": average}).items():
        if is_given:
            raise ValueError(f"{name}= needs the net: write AutoKFAC(net, params=..., {name}=...)")
    return None, given[0]
