"""An optimiser that needs no tuning, built on the preconditioners' curvature."""

import math
from collections.abc import Callable
from typing import Any, Unpack

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.capture.hooks import outside_graphs
from ekfac.engine import checkpoint, pickling
from ekfac.engine.estimator import Estimator
from ekfac.engine.guards import uninterrupted
from ekfac.engine.method import Method
from ekfac.engine.summary import Summary
from ekfac.layers.block import Block
from ekfac.layers.discovery import unwrap
from ekfac.optim import saving
from ekfac.optim.auto import bare, formats, limit, moments, report, sizes
from ekfac.optim.auto.average import Averages, Entry, to_save
from ekfac.optim.auto.membership import Membership
from ekfac.optim.auto.rhythm import slowing
from ekfac.optim.auto.state import AutoState
from ekfac.optim.auto.stepper import DEFAULT_RATE, Stepper
from ekfac.optim.groups import evaluate, members, started
from ekfac.options import Likelihood, ModelOptions, Settings, known, spelled_out

_METHOD = Method(
    "AutoState",
    AutoState,
    slowing,
    ignores_scale=True,
    version=formats.VERSION,
    shows_calls=False,
    measure_head=limit.measure_head,
)
# A vocabulary's side costs far more to measure than it gains in steps. The limit is the patch of
# a 3 × 3 kernel on 512 channels.
_FIXED_OPTIONS: dict[str, Any] = {"every_matrix": True, "sua": False, "max_lopsided_dim": 4608}
_BOUNDS = {"lr": math.inf, "momentum": 1, "weight_decay": math.inf}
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
        **options: Unpack[ModelOptions],
    ) -> None:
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
            **known(options, ModelOptions) | _FIXED_OPTIONS,
        )
        whole = isinstance(net, nn.Module) and params is None
        if isinstance(net, nn.Module):
            params = unwrap(net).parameters() if params is None else params
        elif params is not None or likelihood or settings.skip or settings.include:
            raise TypeError("params=, likelihood=, skip= and include= need the net itself as net")
        else:
            params = net
        defaults = {"lr": DEFAULT_RATE if lr is None else lr, "own_pace": lr is None}
        super().__init__(params, defaults | {"momentum": momentum, "weight_decay": weight_decay})
        if isinstance(net, nn.Module):
            share = sizes.given_share(net)
        else:
            net, share = bare.new_holder(self), 1.0
        self._stepper = Stepper(Estimator(net, settings, _METHOD), share)
        self._averages = Averages()
        self._membership, self._revision = Membership.of(self._estimator.net, whole), 0
        self._enable_blocks()

    @property
    def _estimator(self) -> Estimator:
        return self._stepper.estimator

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that are thawed."""
        if "lr" in param_group:
            param_group.setdefault("own_pace", param_group["lr"] is None)
            param_group["lr"] = DEFAULT_RATE if param_group["lr"] is None else param_group["lr"]
        saving.check_numbers(self.defaults | param_group, _BOUNDS)
        super().add_param_group(param_group)
        if hasattr(self, "_stepper"):
            if bare.is_bare(self._estimator):
                self._stepper.estimator = bare.with_new_parameters(self._estimator, self)
            self._enable_blocks()

    def _follow_net(self) -> None:
        estimator = self._estimator
        if is_bare := bare.is_bare(estimator):  # Accelerate swaps in sharded parameters
            bare.hold(estimator.net, self)
        estimator.catch_up()
        if self._revision != estimator.roster.revision:
            self._revision = estimator.roster.revision
            if not is_bare:
                self._membership.follow(self, estimator.net)
            self._enable_blocks()

    def _enable_blocks(self) -> None:
        held = {id(parameter) for _, parameter in members(self)}

        def reason_for(block: Block) -> str | None:
            if block.description.elementwise:
                return "a norm layer takes Adam's step"
            if id(block.weight) not in held:
                return "the layer's weight is in no parameter group"
            return None

        self._estimator.disable(reason_for)
        for stale in [parameter for parameter in self.state if id(parameter) not in held]:
            del self.state[stale]
        saving.look_started(self, moments.NAMES)

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. `.grad` is left as it is."""
        self.train()
        loss, estimator = evaluate(closure), self._estimator
        self._follow_net()
        with estimator.step(parameters=(p for _, p in members(self))) as step:
            if step is not None:
                self._stepper.step(self, step)
                self._averages.follow(self, estimator.net, estimator.schedule.steps)
        return loss

    @outside_graphs
    def zero_grad(self, set_to_none: bool = True) -> None:
        """As in torch, for the parameters that the net has now."""
        self._follow_net()
        super().zero_grad(set_to_none)

    def eval(self) -> None:
        """Puts the running means of the weights and of batch norm's statistics in the net."""
        self._switch(evaluating=True)

    def train(self) -> None:
        """Puts back the weights that are being trained. So does `step()`."""
        self._switch(evaluating=False)

    def _switch(self, evaluating: bool) -> None:
        if evaluating != self._averages.evaluating:
            self._follow_net()
            with uninterrupted():
                self._averages.swap(self, self._estimator.net)

    def summary(self) -> Summary:
        """The layers that have curvature, and in `parameters` each one's rule and rate."""
        self._follow_net()
        return report.summary(self, self._stepper)

    def stats(self) -> dict[str, float]:
        """Figures for a logger. Under FSDP2, all ranks call it.

        They are `steps`, `skipped_steps`, `refreshes` and `curvature_share`; the share of a full
        step that was taken, `pace`, with its measured factors `limit` and `calm`; and for each
        layer `size/NAME`, the root mean square of its last step; `ratio/NAME`, that over the
        weights'; and `cosine/NAME`, with the negative gradient.
        """
        return report.figures(self._stepper)

    def close(self) -> None:
        """Removes the hooks from the net. So does dropping the last reference."""
        self._estimator.close()

    def _entries(self) -> dict[Tensor, Entry]:
        matrices = {block.weight for block in self._estimator.view() if not block.objection}
        entries = {
            parameter: dict(started(self.state.get(parameter))) for _, parameter in members(self)
        }
        return entries | {
            parameter: moments.fitted(entry, parameter, adam=parameter not in matrices)
            for parameter, entry in entries.items()
            if parameter.requires_grad and not is_lazy(parameter)
        }

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain data with whole tensors. Under FSDP2, all ranks call it."""
        self._follow_net()
        return saving.save(self, self._contents)

    def _contents(self) -> tuple[saving.Entries, dict[str, Any]]:
        entries = {p: to_save(entry, p) for p, entry in self._entries().items()}
        shared = checkpoint.save(self._estimator) | self._stepper.save()
        return entries, shared | self._averages.save(self._estimator.net)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit. A state that does not fit is refused before anything changes."""
        self._follow_net()
        saving.load(self, state_dict, self._check_state)

    def _check_state(self, state_dict: saving.Saved) -> saving.Checked:
        estimator, entries = self._estimator, self._entries()
        shared, optional = saving.shared_part(state_dict), {"square", "remainder"}
        if formats.is_first_format(shared):
            state_dict, optional = formats.migrate(state_dict, estimator), optional | {"average"}
            shared = saving.shared_part(state_dict)
        checkpoint.check(estimator, shared)
        formats.check(shared)
        averages = Averages.read(shared, estimator.net)
        names = {parameter: name for name, parameter in estimator.net.named_parameters()}
        required = {parameter: entry.keys() - optional for parameter, entry in entries.items()}

        def finish() -> None:
            checkpoint.load(estimator, shared)
            self._stepper.load(shared)
            self._averages = averages
            saving.look_started(self, moments.NAMES)

        return saving.Checked(*saving.read(self, state_dict, _BOUNDS, required, names), finish)

    def __getstate__(self) -> dict[str, Any]:
        self._follow_net()
        packed = {"estimator": pickling.pack(self._estimator), "share": self._stepper.share}
        packed |= self._stepper.save() | vars(self._averages) | vars(self._membership)
        return saving.pickled(self, ("_stepper", "_averages", "_membership", "_revision"), packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.unpickle(self, state, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        if formats.is_first_format(packed["estimator"]["state"]):
            packed = formats.migrate_pickle(self, packed)
        estimator = packed["estimator"] | {
            "options": packed["estimator"]["options"] | _FIXED_OPTIONS
        }
        self._stepper = Stepper(pickling.unpack(estimator, _METHOD), packed["share"])
        self._stepper.load(packed)
        self._averages = Averages(packed["evaluating"], packed["buffers"])
        # The first release did not say which parameters were the net's.
        names = packed.get("names", {parameter: "" for _, parameter in members(self)})
        self._membership, self._revision = Membership(names, packed.get("whole", False)), 0
