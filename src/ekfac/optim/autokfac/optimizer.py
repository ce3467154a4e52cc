"""An optimiser that needs no tuning."""

import copy
from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.autograd import outside_inference_mode
from ekfac.capture.guards import defer_sigint
from ekfac.capture.hooks import is_capturing, outside_graphs
from ekfac.formats.autokfac import with_room_for_format_2
from ekfac.layers.discovery import unwrap
from ekfac.linalg.precision import without_autocast
from ekfac.optim import callers, saving
from ekfac.optim.autokfac import checkpoint, hyperparameters, modes, pickling, rate, report
from ekfac.optim.autokfac.average import to_save
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.finding import Parts
from ekfac.optim.autokfac.matrices import GroupIndex, MatrixIndex
from ekfac.optim.autokfac.membership import Membership
from ekfac.optim.autokfac.plan import Gradients, Plan
from ekfac.optim.autokfac.refresh import refreshing_step
from ekfac.optim.autokfac.run import Capture, Run
from ekfac.optim.autokfac.update import accumulate, update
from ekfac.optim.groups import evaluate, started
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out
from ekfac.summary import Summary


class AutoKFAC(Optimizer):
    """A replacement for AdamW, with the same arguments. It needs no tuned rate and no schedule.

    For each matrix, with M its Nesterov momentum and G and A its running Kronecker factors, the
    update is

        G^-p orthogonalise(G^-p M A^-¼) A^-¼

    scaled to a set size, with p from ⅛ to ¼ as the noise falls. A wide layer with few rows takes a
    cheaper form of it. The factors are K-FAC's (Martens and Grosse 2015) where hooks see the
    layer's calls, and otherwise come from the gradient. The orthogonalisation is a short form of
    Muon's (Jordan et al. 2024). Every other parameter takes an Adam step. A step whose gradients
    are not finite is skipped.

    Where small batches make the gradients mostly noise, it makes one update for several of them.
    Where small data comes again and again, it holds the weights back from overfitting.

    With no schedule that decays, call `eval()` before you evaluate or export the net, for a running
    mean of its weights.

    Args:
        net: The model, or its parameters or groups of them, from which the model is found.
        lr: AdamW's. AutoKFAC's own step is scaled by `min(limit * lr / peak, lr / 1e-3)`, where
            `limit` is measured and `peak` is the largest rate so far. So a rate above 1e-3 gives
            only its schedule's shape.
        betas: Of the parameters that take Adam's step. A first one below `momentum` lowers that
            too. None is `(momentum, 0.99)`.
        eps: Of Adam's step. None is 1e-8.
        weight_decay: As in AdamW, each step multiplies the weights by `1 - lr * weight_decay`.
        amsgrad: As in AdamW, for Adam's step.
        params: The parameters to train, or groups of them. By default, all of the net's. A group
            may set any of AdamW's options, `momentum` and `step_multiplier`.
        maximize: Go up the gradient.
        foreach: Ignored, since it only chooses a kernel.
        fused: The same.
        capturable: Allow `step()` in a CUDA graph. Call `refresh()` before each replay.
        differentiable: Must be False.
        momentum: The weight of the old momentum, in [0, 1).
        step_multiplier: Scales every step, for larger ones than `lr` can ask for.
        likelihood: Take the factors from the model's own Fisher, as in `BaseKFAC`.
        update_freq: The most steps between two refreshes of the factors. Early ones are closer.
        matmul_dtype: The precision of the largest products with the momentum. By default, large
            float32 layers use bfloat16 if the device has it. `torch.float32` turns that off.
        stats_examples: Take the factors from at most this many examples of a step, on each rank.
        ignore_padding: Leave out a linear layer's positions whose gradient is exactly zero.
        shard_state: Have each layer's owner alone keep its curvature, so that every rank must call
            `state_dict()`. By default that is so under FSDP2.
        **options: `batch_first`, `skip`, `only`, `examples`, `class_axis`, `max_factor_dim` and
            `process_group`, as in `BaseKFAC`. What `skip` and `only` leave takes Adam's step.
            `include` gives embeddings curvature; norm layers always take Adam's step. A side wider
            than 300 keeps only its leading eigenvectors. One wider than 4,608 and over twice the
            other keeps only its diagonal, whatever `max_factor_dim` is.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> optimizer = AutoKFAC(net.parameters())
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    @spelled_out(ModelOptions)
    def __init__(
        self,
        net: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = 1e-3,
        betas: tuple[float, float] | None = None,
        eps: float | None = None,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        params: ParamsT | None = None,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        momentum: float = 0.8,
        step_multiplier: float = 1.0,
        likelihood: Likelihood | None = None,
        update_freq: int = 100,
        matmul_dtype: torch.dtype | None = None,
        stats_examples: int | None = None,
        ignore_padding: bool = True,
        shard_state: bool | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        callers.refuse_zero_redundancy(
            "Use AutoKFAC alone, which shares out the work itself. To share out the memory too, "
            "pass shard_state=True"
        )
        settings = Settings(
            update_freq=update_freq,
            likelihood=likelihood,
            matmul_dtype=matmul_dtype,
            stats_examples=stats_examples,
            ignore_padding=ignore_padding,
            shard_state=shard_state,
            **known(options, ModelOptions),
        )
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "capturable": capturable,
            "differentiable": differentiable,
            "momentum": momentum,
            "step_multiplier": step_multiplier,
        }
        super().__init__(_to_train(net, params), hyperparameters.completed(defaults))
        rate.raise_peaks(self.param_groups)
        if isinstance(net, nn.Module):
            index = MatrixIndex(net, settings)
        else:
            index = GroupIndex(self.param_groups, settings)
            if isinstance(index.net, Parts) and likelihood:
                raise TypeError(
                    "likelihood= needs the net's output, and no one module holds these parameters: "
                    "give the net itself, and params="
                )
        membership = Membership.of(index.net, isinstance(net, nn.Module) and params is None)
        self._run = Run(RunningFactors(index, settings), membership)
        self._run.follow(self)

    @cached_property
    def _run(self) -> Run:
        """Only a pickle's is not there from the start."""
        return vars(self).pop("_unpickled").run(self)

    def _followed(self) -> Run:
        self._run.follow(self)
        return self._run

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that are thawed."""
        is_late = "_run" in vars(self) or "_unpickled" in vars(self)
        param_group.update(hyperparameters.completed(self.defaults | param_group))
        # The groups that it is made with are one cohort, which shares a peak. A late one is alone.
        cohort = 1 + max(group["cohort"] for group in self.param_groups) if is_late else 0
        param_group.update(peak=0.0, cohort=cohort)
        super().add_param_group(param_group)
        if is_late:
            rate.raise_peaks([param_group])
            self._run.add_group(self)

    # torch.compile leaves this frame to Python, and makes one graph of `update`.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. `.grad` is left as it is.

        Between refreshes it reads nothing back from the device, and `torch.compile` takes it as one
        graph.
        """
        loss, guards = self._enter(closure)
        with guards:
            if (ordinary := self._begin()) is not None:
                plan, gradients, is_first, is_last = ordinary
                (update if is_last else accumulate)(plan, gradients, is_first)
        return loss

    @outside_graphs
    def _enter(self, closure: Callable[[], Any] | None) -> tuple[Any, ExitStack]:
        if closure is None and self._run.averages.evaluating:
            modes.return_for_a_step(self, self._run)
        self.train()
        loss, guards = evaluate(closure), without_autocast()
        guards.enter_context(torch.no_grad())
        guards.enter_context(defer_sigint())
        return loss, guards

    @outside_graphs
    def _begin(self) -> tuple[Plan, Gradients, bool, bool] | None:
        """An ordinary step, and whether it starts and ends a stride. Any other is taken here."""
        run = self._run
        if is_capturing():
            return *self._begin_capture(), True, True
        gradients = None if run.needs_refresh(self) or run.plan is None else run.plan.gradients()
        if gradients is None or run.plan is None:
            refreshing_step(self, run)
            return None
        is_first, is_last = run.factors.stride.is_first, run.factors.stride.is_last
        run.begin_update(self, run.plan)
        return run.plan, gradients, is_first, is_last

    def _begin_capture(self) -> tuple[Plan, Gradients]:
        """Nothing is counted or sent: the graph is not run yet, and would always send the same."""
        if not all(group["capturable"] for group in self.param_groups):
            raise RuntimeError(
                "step() is being captured in a CUDA graph: pass capturable=True, and call "
                "refresh() before each replay"
            )
        run = self._followed()
        plan, before = run.plan, run.plan and run.plan.absent
        is_ready = plan and not (plan.is_stale(self) or run.has_newcomers() or run.ranks_differ)
        gradients = plan.gradients() if plan and is_ready else None
        if plan is None or gradients is None or plan.absent != before:
            raise RuntimeError(
                "a captured step must be like the one before it: take a step() outside the CUDA "
                "graph first, with gradients for the same parameters"
            )
        run.capture = Capture(plan, plan.absent)
        return plan, gradients

    @outside_graphs
    def refresh(self, closure: Callable[[], Any]) -> bool:
        """Call it before each replay of a CUDA graph of `step()`, and replay if it gives False.

        It sends the device any rate that has changed. When the factors are due, it takes the
        step itself, outside the graph, and returns True.

        Args:
            closure: Clears the gradients, and makes the forward and backward passes.
        """
        self.train()
        run = self._followed()
        if (
            run.capture is None
            or run.capture.plan is not run.plan
            or run.capture.plan.is_stale(self)
        ):
            run.capture = None
            raise RuntimeError(
                "refresh() needs a CUDA graph of step() that is as new as the net and the state: "
                "take a step() outside the graph, and capture it again"
            )
        if run.factors.is_refresh:
            self.step(closure)
            return True
        plan = run.capture.plan
        plan.absent = run.capture.absent
        run.begin_update(self, plan)
        return False

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, for the parameters that the net has now."""
        self._run.follow(self)
        super().zero_grad(set_to_none)

    @outside_inference_mode()
    def eval(self) -> None:
        """Puts the running means of the weights and of batch norm's statistics in the net.

        They go back no further than the last time that you wrote into the net yourself.
        """
        modes.switch(self, self._run, evaluating=True)

    @outside_inference_mode()
    def train(self) -> None:
        """Puts back the weights that are being trained, unless you have written others since."""
        modes.switch(self, self._run, evaluating=False)

    @outside_inference_mode()
    def summary(self) -> Summary:
        """The layers that have curvature, and in `parameters` each one's rule and rate."""
        return report.summary(self, self._followed())

    @outside_inference_mode()
    def stats(self) -> dict[str, float]:
        """Figures for a logger. Under FSDP2, all ranks call it.

        They are `steps`, `skipped_steps`, `refreshes` and `curvature_share`; the share of a full
        step that was taken, `pace`, with its measured factors `limit` and `calm`; the batches to
        an update, `stride`; the strength of the guard against overfitting, `pull`; and for each
        layer `size/NAME`, the root mean square of its last update; `ratio/NAME`, that over the
        weights'; and `cosine/NAME`, with the negative gradient.
        """
        return report.figures(self._followed())

    def close(self) -> None:
        """Removes the hooks from the net. So does dropping the last reference."""
        self._run.factors.collector.close()

    @outside_inference_mode()
    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain data. Under FSDP2 each rank calls it for its shards."""
        if shared := "_unpickled" in vars(self) and self._unpickled.shared():
            entries = {p: to_save(started(entry)) for p, entry in self.state.items()}
            return saving.save(self, lambda: (entries, copy.deepcopy(shared)))
        saved = saving.save(self, partial(checkpoint.contents, self, self._followed()))
        return with_room_for_format_2(saved) if callers.is_torch_merging_a_state() else saved

    @outside_inference_mode()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit, or goes on from a state of AdamW.

        A state that does not fit is refused before anything changes.
        """
        saving.load(self, state_dict, partial(checkpoint.checked, self, self._followed()))

    def __getstate__(self) -> dict[str, Any]:
        state, packed = pickling.pack(self, self._followed())
        return saving.pickled(self, ("_run",), packed) | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.unpickle(self, state, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        self._unpickled = pickling.Unpickled(self, packed)
        if self._unpickled.is_ready:  # so that the hooks are there for the next pass
            _ = self._run


def _to_train(net: nn.Module | ParamsT | None, params: ParamsT | None) -> ParamsT:
    if isinstance(net, nn.Module):
        return unwrap(net).parameters() if params is None else params
    given = [each for each in (net, params) if each is not None]
    if len(given) != 1:
        raise TypeError("give the net, its parameters, or the net itself and params=")
    return given[0]
