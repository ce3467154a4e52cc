"""An optimiser that needs no tuning."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any, Unpack

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.capture.guards import defer_sigint
from ekfac.capture.hooks import is_capturing, outside_graphs
from ekfac.layers.discovery import unwrap
from ekfac.layers.index import BlockIndex
from ekfac.linalg.precision import without_autocast
from ekfac.optim import saving
from ekfac.optim.autokfac import checkpoint, report
from ekfac.optim.autokfac.factors import RunningFactors
from ekfac.optim.autokfac.matrices import BareIndex, MatrixIndex
from ekfac.optim.autokfac.membership import Membership
from ekfac.optim.autokfac.plan import Gradients, Plan
from ekfac.optim.autokfac.refresh import refreshing_step
from ekfac.optim.autokfac.run import Capture, Run
from ekfac.optim.autokfac.step_size import DEFAULT_RATE, given_share
from ekfac.optim.autokfac.update import update
from ekfac.optim.groups import evaluate
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out
from ekfac.summary import Summary

_FROM_ADAMW = {
    "betas": "pass the first of them as momentum=, or leave it out. There is no second",
    "eps": "leave it out, since the damping sets itself. For smaller steps, pass lr=",
}


class AutoKFAC(Optimizer):
    """A replacement for AdamW that needs no rate and no schedule.

    For each matrix, with M its Nesterov momentum and G and A its running Kronecker factors, the
    update is

        G^-¼ orthogonalise(G^-¼ M A^-¼) A^-¼

    scaled to a set size. A wide layer with few rows takes a cheaper form of it. The factors are
    K-FAC's (Martens and Grosse 2015) where hooks see the layer's calls, and otherwise come from
    the gradient. The orthogonalisation is a short form of Muon's (Jordan et al. 2024). Every other
    parameter takes an Adam step. A step whose gradients are not finite is skipped.

    Call `eval()` before you evaluate or export the net, for a running mean of its weights.

    Args:
        net: The model. Parameters or groups will do too, as for any optimiser, but without the net
            there are no hooks, and training takes more steps.
        lr: With None, it warms up, decays and limits its steps itself. `param_groups` then holds
            `lr=0.007`, and steps are proportional to that. A number, here or in a group, is the
            root mean square of each layer's update, and wants a schedule. A layer with a fan-in
            over 256 takes `sqrt(256 / fan_in)` of it, and a net with no norm layer or `nn.Sigmoid`
            a third of that. Adam's step takes four times `lr`.
        momentum: The weight of the old momentum, in [0, 1).
        weight_decay: Decoupled, as in AdamW: each step multiplies by 1 - rate * weight_decay.
        params: The parameters to train, or groups of them that may set `lr`, `momentum` and
            `weight_decay`. By default, all of the net's.
        likelihood: Take the factors from the model's own Fisher, as in `BaseKFAC`.
        update_freq: The most steps between two refreshes of the factors. Early ones are closer.
        matmul_dtype: The precision of the largest products with the momentum. By default, large
            float32 layers use bfloat16 if the device has it. `torch.float32` turns that off.
        stats_examples: Take the factors from at most this many examples of a step, on each rank.
        ignore_padding: Leave out a linear layer's positions whose gradient is exactly zero.
        shard_state: Have each layer's owner alone keep its curvature, so that every rank must call
            `state_dict()`. By default that is so under FSDP2.
        capturable: Allow `step()` in a CUDA graph. Call `refresh()` before each replay.
        **options: `batch_first`, `skip`, `only`, `examples`, `class_axis`, `max_factor_dim` and
            `process_group`, as in `BaseKFAC`. What `skip` and `only` leave takes Adam's step.
            `include` gives embeddings curvature; norm layers always take Adam's step. A side wider
            than 300 keeps only its leading eigenvectors. One wider than 4,608 and over twice the
            other keeps only its diagonal, whatever `max_factor_dim` is.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> optimizer = AutoKFAC(net)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
        >>> optimizer.eval()
    """

    _capturable = False

    @spelled_out(ModelOptions)
    def __init__(
        self,
        net: nn.Module | ParamsT,
        lr: float | None = None,
        *,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        params: ParamsT | None = None,
        likelihood: Likelihood | None = None,
        update_freq: int = 100,
        matmul_dtype: torch.dtype | None = None,
        stats_examples: int | None = None,
        ignore_padding: bool = True,
        shard_state: bool | None = None,
        capturable: bool = False,
        **options: Unpack[ModelOptions],
    ) -> None:
        if capturable not in (True, False):
            raise TypeError(f"capturable must be True or False, not {capturable!r}")
        for name, cure in _FROM_ADAMW.items():
            if name in options:
                raise TypeError(f"AutoKFAC takes no {name}=: {cure}")
        settings = Settings(
            update_freq=update_freq,
            likelihood=likelihood,
            matmul_dtype=matmul_dtype,
            stats_examples=stats_examples,
            ignore_padding=ignore_padding,
            shard_state=shard_state,
            **known(options, ModelOptions),
        )
        trains_all = isinstance(net, nn.Module) and params is None
        if isinstance(net, nn.Module):
            params = unwrap(net).parameters() if params is None else params
        elif params is not None or likelihood or settings.skip or settings.include:
            raise TypeError("params=, likelihood=, skip= and include= need the net itself as net")
        else:
            params = net
        defaults = {"lr": DEFAULT_RATE if lr is None else lr, "own_pace": lr is None}
        super().__init__(params, defaults | {"momentum": momentum, "weight_decay": weight_decay})
        self._capturable = capturable
        if isinstance(net, nn.Module):
            index: BlockIndex = MatrixIndex(net, settings)
        else:
            index = BareIndex(self.param_groups, settings)
        membership = Membership.of(index.net, trains_all)
        self._run = Run(RunningFactors(index, settings), membership, given_share(index.net))
        self._run.follow(self)

    @cached_property
    def _run(self) -> Run:
        """Only a pickle's is not there from the start."""
        return vars(self).pop("_unpickled")(self)

    def _followed(self) -> Run:
        self._run.follow(self)
        return self._run

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that are thawed."""
        if "lr" in param_group:
            param_group.setdefault("own_pace", param_group["lr"] is None)
            param_group["lr"] = DEFAULT_RATE if param_group["lr"] is None else param_group["lr"]
        saving.check_numbers(self.defaults | param_group, checkpoint.BOUNDS)
        super().add_param_group(param_group)
        if "_run" in vars(self):
            self._run.follow(self)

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
                update(*ordinary)
        return loss

    @outside_graphs
    def _enter(self, closure: Callable[[], Any] | None) -> tuple[Any, ExitStack]:
        self.train()
        loss, guards = evaluate(closure), without_autocast()
        guards.enter_context(torch.no_grad())
        guards.enter_context(defer_sigint())
        return loss, guards

    @outside_graphs
    def _begin(self) -> tuple[Plan, Gradients] | None:
        """The arguments of an ordinary step. Any other is taken here."""
        run = self._run
        if is_capturing():
            return self._begin_capture()
        gradients = None if run.needs_refresh(self) or run.plan is None else run.plan.gradients()
        if gradients is None or run.plan is None:
            refreshing_step(self, run)
            return None
        run.begin_update(run.plan)
        return run.plan, gradients

    def _begin_capture(self) -> tuple[Plan, Gradients]:
        """Nothing is counted or sent: the graph is not run yet, and would always send the same."""
        if not self._capturable:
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
        run.begin_update(plan)
        return False

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, for the parameters that the net has now."""
        self._run.follow(self)
        super().zero_grad(set_to_none)

    def eval(self) -> None:
        """Puts the running means of the weights and of batch norm's statistics in the net."""
        self._switch(evaluating=True)

    def train(self) -> None:
        """Puts back the weights that are being trained. So does `step()`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        if evaluating != self._run.averages.evaluating:
            run = self._followed()
            with defer_sigint():
                run.averages.swap(self, run.factors.index.net)

    def summary(self) -> Summary:
        """The layers that have curvature, and in `parameters` each one's rule and rate."""
        return report.summary(self, self._followed())

    def stats(self) -> dict[str, float]:
        """Figures for a logger. Under FSDP2, all ranks call it.

        They are `steps`, `skipped_steps`, `refreshes` and `curvature_share`; the share of a full
        step that was taken, `pace`, with its measured factors `limit` and `calm`; and for each
        layer `size/NAME`, the root mean square of its last step; `ratio/NAME`, that over the
        weights'; and `cosine/NAME`, with the negative gradient.
        """
        return report.figures(self._followed())

    def close(self) -> None:
        """Removes the hooks from the net. So does dropping the last reference."""
        self._run.factors.collector.close()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain data. Under FSDP2 each rank calls it for its shards."""
        return saving.save(self, partial(checkpoint.contents, self, self._followed()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit. A state that does not fit is refused before anything changes."""
        saving.load(self, state_dict, partial(checkpoint.checked, self, self._followed()))

    def __getstate__(self) -> dict[str, Any]:
        state, packed = checkpoint.pack(self, self._followed())
        return saving.pickled(self, ("_run",), packed) | {"state": state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.unpickle(self, state, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        self._unpickled = checkpoint.unpack(self, packed)
