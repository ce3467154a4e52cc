"""Stochastic gradient Langevin dynamics, with the drift and the noise preconditioned alike.

A preconditioner P that changes with the position biases the samples, while any fixed one does not.
So P is frozen after a burn-in, which `Settling` ends when `burn_in="auto"`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.capture.checks import warn_of_failures
from ekfac.capture.sampled_fisher import new_seed
from ekfac.distributed.group import RankGroup
from ekfac.distributed.shards import as_shard, device_of, is_sharded, local, split_like
from ekfac.layers.block import Block
from ekfac.linalg.kronecker import Decomposer
from ekfac.linalg.noise import normal, resume_generator
from ekfac.linalg.precision import is_below_overflow, norms_of, read_together, working_dtype
from ekfac.optim import common
from ekfac.optim.common import Entry, master_weights, members, run_closure
from ekfac.options import Settings, integer, number, require_generator
from ekfac.precondition import saving as estimator_saving
from ekfac.precondition.estimator import Estimator
from ekfac.precondition.preconditioner import BaseKFAC
from ekfac.precondition.solve import LayerStack, rewrite, singly, solve
from ekfac.precondition.states.base import FisherState
from ekfac.runtime import defer_sigint, outside_graphs, outside_inference_mode
from ekfac.saved import (
    anything,
    both,
    count,
    finite,
    flag,
    is_of_version,
    optional,
    read,
    read_versioned,
    squares,
    tensor,
)
from ekfac.skips import Skips, gradient_overflow_ratio

_FIRST_WINDOW = 50
# A fixed P that is off by this factor only mixes a little more slowly, whereas waiting leaves the
# draws biased. Two means are also near if they differ by less than the deviation within a window.
_NEAR = math.log(1.5)


@dataclass
class Settling:
    """Decides when the preconditioner has settled, so that it can be frozen.

    If it is frozen while the chain is still travelling, it fits the wrong place. So this tracks
    log(|P g| / |g|) for the drift g, over windows that end at steps 50, 100, 200 and so on. From
    step 200 on, P has settled once the mean of a window is near that of the one before.

    Attributes:
        sums: The sums of the logarithms in this window and of their squares, on the device.
        previous: The mean of the window before.
    """

    steps: int = 0
    is_settled: bool = False
    previous: float = 0.0
    sums: Tensor = field(default_factory=lambda: torch.zeros(2, dtype=torch.float32, device="cpu"))

    def observe(self, before: Tensor, after: Tensor) -> None:
        """Takes a step's |g|² and |P g|². It makes a host sync only when a window ends."""
        logarithm = ((after / before).log() / 2).nan_to_num(0, 0, 0).float()
        self.sums = self.sums.to(logarithm.device) + torch.stack([logarithm, logarithm.square()])
        self.steps += 1
        windows, rest = divmod(self.steps, _FIRST_WINDOW)
        if rest or windows.bit_count() > 1:
            return
        mean, square = (self.sums / max(self.steps // 2, _FIRST_WINDOW)).tolist()
        near = max(_NEAR, math.sqrt(max(square - mean**2, 0)))
        self.is_settled = windows > 2 and abs(mean - self.previous) <= near
        self.previous, self.sums = mean, torch.zeros_like(self.sums)

    def save(self) -> tuple[Any, ...]:
        return self.steps, self.is_settled, self.previous, *self.sums.tolist()

    @classmethod
    def load(cls, where: str, saved: Any) -> "Settling":
        if not isinstance(saved, tuple | list) or len(saved) != 5:
            raise ValueError(f"{where} should have five entries, but is {saved!r}")
        schemas: Any = count, flag, finite, finite, finite
        steps, is_settled, previous, *sums = map(read, saved, schemas, [where] * 5)
        return cls(
            steps, is_settled, previous, torch.tensor(sums, dtype=torch.float32, device="cpu")
        )


# A pickle holds these. Each is an attribute with a leading underscore.
_PICKLED = ("num_data", "preconditioner", "burn_in", "process_group", "steps")
_SCHEMA = {"steps": count, "generator": anything, "preconditioner": optional({})}


class SGLD(Optimizer):
    """Samples from a posterior by Langevin dynamics (Welling and Teh 2011).

    With P the preconditioner's damped inverse, or the identity where there is none:

        θ ← θ − lr P (∇loss + prior_precision θ / num_data) + noise
        noise ~ Normal(0, 2 lr temperature P / num_data)

    The loss is the mean negative log-likelihood. `step()` drives the preconditioner, so do not
    call that too; `state_dict()` includes its state. All ranks draw rank 0's noise. The chain of
    a weight in half precision is kept in float32, since most steps are below its rounding.

    Args:
        params: Parameters, or groups that may set `lr`, `prior_precision` and `temperature`.
        lr: The step size.
        num_data: The number of examples in the data set.
        preconditioner: A `KFAC` or `EKFAC`, without norm control.
        prior_precision: The precision of a zero-mean Gaussian prior.
        temperature: 1 samples the posterior, and 0 adds no noise.
        burn_in: Freeze P after this many steps, or with `"auto"` once it has settled. Draws from
            before that are biased. With None it keeps adapting, and all are. 0 needs a
            preconditioner that already has statistics.
        generator: The source of the noise. By default, a new one that follows `manual_seed`.
        process_group: The ranks that share the chain, if there is no preconditioner to say.
            False runs a separate chain on each rank.

    Examples:
        >>> import torch
        >>> from ekfac import KFAC
        >>> net = torch.nn.Linear(4, 1)
        >>> sampler = SGLD(net.parameters(), 0.01, 1000, preconditioner=KFAC(net), burn_in=100)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> sampler.step()
    """

    _owns_generator = False
    _settling: Settling | None = None  # It is None for a run that was saved without one.

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        num_data: int,
        *,
        preconditioner: BaseKFAC | None = None,
        prior_precision: float = 0.0,
        temperature: float = 1.0,
        burn_in: int | Literal["auto"] | None = "auto",
        generator: torch.Generator | None = None,
        process_group: Any = None,
    ) -> None:
        if not (preconditioner is None or isinstance(preconditioner, BaseKFAC)):
            raise TypeError(f"preconditioner must be a KFAC or an EKFAC, not {preconditioner!r}")
        require_generator(generator)
        self._num_data = number("num_data", num_data, above=0)
        is_counted = burn_in not in (None, "auto")
        self._burn_in = (
            integer("burn_in, unless 'auto' or None,", burn_in, 0) if is_counted else burn_in
        )
        self._settling = Settling() if burn_in == "auto" and preconditioner else None
        self._process_group = Settings(process_group=process_group).process_group
        self._preconditioner = preconditioner
        self._steps = 0
        self._ranks: RankGroup | None = None
        self._check_preconditioner()
        defaults = {"lr": lr, "prior_precision": prior_precision, "temperature": temperature}
        super().__init__(params, defaults)
        self._require_shared_weights()
        self._skips = Skips()
        device = members(self)[0][1].device
        device = torch.device("cpu") if device.type == "meta" else device
        self._generator = generator or torch.Generator(device).manual_seed(new_seed())
        self._owns_generator = generator is None
        self._pause_if_frozen()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _checked(self.defaults | param_group)
        super().add_param_group(param_group)
        common.add_placeholder_state(self, ("step", "master"))

    def _check_preconditioner(self) -> None:
        """Raises unless the preconditioner is a fixed linear map whose root can shape the noise."""
        if (estimator := self._estimator) is None:
            return
        settings = estimator.settings
        if settings.is_automatic:
            raise ValueError(
                'SGLD cannot use a preconditioner with eps="auto", which rescales the drift by the '
                "gradient's size, so that no noise matches it: give eps a number"
            )
        if settings.constraint_norm or settings.max_fisher_norm is not None:
            raise ValueError(
                "SGLD cannot use a preconditioner with constraint_norm or max_fisher_norm: they "
                "rescale the drift by the gradient's size, so the noise no longer matches it and "
                "the samples are not the posterior's. Leave them out, and lower lr if need be"
            )
        if settings.shard_state:
            raise ValueError("SGLD shapes the noise on every rank: leave shard_state out")
        if settings.loss_reduction != "mean":
            raise ValueError(
                "SGLD takes a mean loss: leave the preconditioner's loss_reduction out"
            )
        if not issubclass(estimator.state_type, FisherState):
            raise TypeError("preconditioner must be a KFAC or an EKFAC, to shape the noise")
        if self._burn_in == 0 and not any(data.ready for data in estimator.data.values()):
            raise ValueError(
                "burn_in=0 freezes a preconditioner that has no statistics: "
                "step it or load its state first, or raise burn_in"
            )

    def _require_shared_weights(self) -> None:
        held, estimator = {id(parameter) for _, parameter in members(self)}, self._estimator
        if estimator is not None and not any(
            id(block.weight) in held for block in estimator.view()
        ):
            raise ValueError(
                "preconditioner covers none of params, so it must be another net's: "
                "build it on the net that is sampled"
            )

    @property
    def _estimator(self) -> Estimator | None:
        return None if self._preconditioner is None else self._preconditioner._estimator

    @property
    def frozen(self) -> bool:
        """Whether P has stopped adapting. Keep only the draws from after that."""
        if self._settling is not None:
            return self._settling.is_settled
        return isinstance(self._burn_in, int) and self._steps >= self._burn_in

    def _pause_if_frozen(self) -> None:
        """Stops the preconditioner's recording while this sampler would ignore it anyway."""
        if self._estimator is not None:
            self._estimator.pause(self if self.frozen else None)

    @outside_graphs
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Moves the parameters one step. A gradient that is not finite changes nothing."""
        loss = run_closure(closure)
        self._check_preconditioner()
        self._generator = self._generator_here()
        ranks, estimator, parameters = self._join(), self._estimator, [p for _, p in members(self)]
        if estimator is None:
            gradients = [p.grad for p in parameters if p.grad is not None]
            finite = is_below_overflow(read_together(gradient_overflow_ratio(gradients)))
            bad, present = ranks.sum_numbers([not finite, len(gradients)])
            if bad:
                names = [n for group in self.param_groups for n in group.get("param_names", ())]
                names = names or list(map(str, range(len(parameters))))
                self._skips.skipped(zip(names, (p.grad for p in parameters), strict=False))
            elif present:
                self._skips.taken()
                with defer_sigint():
                    self._move([])
            return loss
        with estimator.step(not self.frozen, parameters=parameters) as step:
            if step is not None:
                estimator.solve(step, rewrites=False)
                self._move(
                    [block for block in estimator.index.in_use() if estimator.data[block].ready]
                )
        if self.frozen:
            self._pause_if_frozen()
        return loss

    def _generator_here(self) -> torch.Generator:
        """Returns the generator. One that we made moves with the model, to avoid copying noise."""
        old, device = self._generator, members(self)[0][1].device
        if not self._owns_generator or device.type in (old.device.type, "meta"):
            return old
        return torch.Generator(device).manual_seed(old.initial_seed() + self._steps)

    def _join(self) -> RankGroup:
        """Returns the ranks that share the chain. The first call gives them all rank 0's stream."""
        if self._ranks is None:
            ranks = RankGroup(self._process_group, device_of(members(self)[0][1]))
            ranks = ranks if self._estimator is None else self._estimator.ranks
            ranks.require_equal({"num_data": self._num_data, "burn_in": self._burn_in})
            _require_same_parameters(ranks, [parameter for _, parameter in members(self)])
            self._generator.set_state(ranks.gather(self._generator.get_state())[0])
            self._ranks = ranks
        return self._ranks

    @torch.no_grad()
    def _move(self, blocks: list[Block]) -> None:
        """Takes the Langevin step. `blocks` are those whose preconditioner is ready."""
        moving = [(group, p) for group, p in members(self) if p.requires_grad]
        # With √lr on each side of P, the matrix stays symmetric if groups' rates differ.
        drift, noise = {}, {}
        for group, parameter in moving:
            gradient = parameter.to(working_dtype(parameter.dtype), copy=True)
            gradient *= group["prior_precision"] / self._num_data
            if parameter.grad is not None:
                gradient += parameter.grad
            drift[id(parameter)] = gradient.mul_(group["lr"] ** 0.5)
            white = normal(gradient.shape, gradient, self._generator)
            # torch shares a unit variance between the real and the imaginary part.
            noise[id(parameter)] = split_like(
                white * 2**0.5 if white.is_complex() else white, gradient
            )
        if self._estimator is not None:
            stacks = singly(self._estimator.states, (b for b in blocks if id(b.weight) in drift))
            keys = [id(b.weight) for b in blocks if id(b.weight) in drift]
            settling = self._settling if keys and not self.frozen else None
            squares = [_square(drift, keys)] if settling else []
            rewrite(stacks, drift, solve, symmetric=True)
            if settling:
                self._join().all_reduce([pair := torch.stack([*squares, _square(drift, keys)])])
                settling.observe(*pair)
            rewrite(stacks, noise, self._shape_noise)
        for group, parameter in moving:
            spread = (2 * group["temperature"] / self._num_data) ** 0.5
            change = local(noise[id(parameter)]).mul_(spread).sub_(local(drift[id(parameter)]))
            root = group["lr"] ** 0.5
            if isinstance(root, Tensor):  # As `alpha`, it would be read back from the device.
                change, root = change.mul_(root), 1
            if parameter.itemsize != 2:
                local(parameter).add_(change, alpha=root)
                continue
            self.state[parameter]["master"] = master = self._master(parameter)
            local(parameter).copy_(local(master).add_(change, alpha=root))
        self._steps += 1

    def _master(self, parameter: Tensor) -> Tensor:
        """Returns the float32 value of a half-precision weight, as a new tensor."""
        stored, master = local(parameter.detach()), self.state[parameter].get("master")
        fits = master is not None and master.shape == parameter.shape
        return as_shard(
            master_weights(stored, local(master).to(stored.device) if fits else None), parameter
        )

    def _shape_noise(self, single: LayerStack, white: Tensor) -> Tensor:
        """Gives standard normal noise the covariance P."""
        state, decomposer = single.solver(), Decomposer()
        assert isinstance(state, FisherState)
        if state.shape.bias:
            # Under SUA each tap needs a bias column of its own, not one draw repeated.
            white[..., -1] = normal(white.shape[:-1], white, self._generator)
        inverse = state.inverse_spectrum(decomposer)
        warn_of_failures([single.blocks[0]] * decomposer.failed)
        return inverse.apply(torch.sqrt, white)

    def _entries(self) -> common.Entries:
        # Checkpoint helpers expect some state for every parameter.
        entries = {p: {"step": common.new_counter(self._steps)} for _, p in members(self)}
        for parameter, entry in entries.items():
            if parameter.itemsize == 2 and parameter.requires_grad:
                entry["master"] = self._master(parameter)
        return entries

    @outside_inference_mode()
    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, including the preconditioner's, as plain data."""
        return common.save(self, self._contents)

    def _contents(self) -> tuple[common.Entries, dict[str, Any]]:
        """Returns the entries, and the shared part with the generator and the preconditioner."""
        estimator = self._estimator
        shared = {
            "version": 1,
            "kind": "SGLD",
            "steps": self._steps,
            "generator": self._generator_here().get_state(),
            "preconditioner": None if estimator is None else estimator_saving.save(estimator),
        }
        if self._settling is not None:
            # Version 2 keeps its evidence inside "steps". With a new key,
            # torch.distributed.checkpoint could no longer load version 1 in place.
            shared |= {"version": 2, "steps": (self._steps, *self._settling.save())}
        return self._entries(), shared

    @outside_inference_mode()
    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit. A state that does not fit is refused before anything changes."""
        common.load(self, state_dict, self._check_state)

    def _check_state(self, saved: common.Saved) -> common.Checked:
        shared = self._checked_shared(common.shared_part(saved))
        groups, state = common.read_groups(self, saved, _checked, _read_entry, names={})
        return common.Checked(groups, state, lambda: self._load_shared(shared))

    def _load_shared(self, shared: common.Saved) -> None:
        self._steps = shared["steps"]
        self._settling = shared["settling"] if self._burn_in == "auto" else None
        self._generator = self._generator_here()
        resume_generator(self._generator, shared["generator"])
        if self._estimator is not None:
            estimator_saving.load(self._estimator, shared["preconditioner"])
        self._pause_if_frozen()

    def _checked_shared(self, saved: Any) -> common.Saved:
        """Validates the shared part of a saved state, in version 1 or 2."""
        settling, steps = None, saved.get("steps")
        if is_of_version(saved, 2) and isinstance(steps, tuple | list) and steps:
            settling = read(steps[1:], Settling.load, "the state's 'steps'")
            saved = saved | {"steps": steps[0]}
        version = 1 if is_of_version(saved, 1) else 2
        saved = read_versioned(saved, "SGLD", _SCHEMA, version) | {"settling": settling}
        if (saved["preconditioner"] is None) != (self._estimator is None):
            raise ValueError("only one of the state and this sampler has a preconditioner")
        if self._estimator is not None:
            saved["preconditioner"] = estimator_saving.checked(
                self._estimator, saved["preconditioner"]
            )
        try:
            resume_generator(torch.Generator(self._generator_here().device), saved["generator"])
        except (RuntimeError, AttributeError, TypeError) as error:
            raise ValueError("the state's generator is damaged: use another checkpoint") from error
        return saved

    def __getstate__(self) -> dict[str, Any]:
        packed = {name: getattr(self, f"_{name}") for name in _PICKLED}
        # A pickled generator would not load with a `map_location`, or without its device.
        packed["generator"] = self._generator.get_state(), self._generator.device.type == "cpu"
        packed["settling"] = self._settling and self._settling.save()
        ours = "_ranks", "_skips", "_settling", "_generator", *(f"_{name}" for name in _PICKLED)
        return common.pickled(self, ours, packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        common.unpickle(self, state, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        vars(self).update(
            {f"_{name}": packed[name] for name in _PICKLED}, _ranks=None, _skips=Skips()
        )
        self._settling = packed.get("settling") and Settling.load("the pickle", packed["settling"])
        if isinstance(packed["generator"], torch.Generator):  # Releases up to 1.2 pickled it whole.
            self._generator = packed["generator"]
            return
        (state, was_on_cpu), first = packed["generator"], members(self)[0][1]
        self._generator = torch.Generator("cpu" if was_on_cpu or first.is_meta else first.device)
        resume_generator(self._generator, state)


def _square(tensors: dict[int, Tensor], keys: list[int]) -> Tensor:
    """Returns the squared norm of this rank's shards of some tensors."""
    return norms_of([local(tensors[key]) for key in keys]).square().sum()


def _read_entry(parameter: Tensor, entry: Entry, is_needed: bool, where: str) -> Entry:
    """Returns a checked copy of a parameter's count of steps, and of any master copy."""
    schema: dict[str, Any] = dict.fromkeys(entry, partial(common.read_like, parameter))
    if entry or is_needed:
        schema["step"] = both(both(tensor(()), squares), lambda _, step: common.new_counter(step))
    return read(entry, schema, where)


def _checked(group: dict[str, Any]) -> dict[str, Any]:
    for name in ("lr", "prior_precision", "temperature", "initial_lr"):
        number(name, group.get(name, 0))
    return group


def _require_same_parameters(ranks: RankGroup, parameters: list[Tensor]) -> None:
    """Raises unless all ranks hold the same parameters, since all of them draw the same noise."""
    if ranks.size == 1:
        return
    whole = [p.detach() for p in parameters if not is_sharded(p)]
    total = sum(read_together([p.sum(dtype=working_dtype(p.dtype)).real for p in whole]))
    # The sum is rounded, because replicas on different hardware may differ in their last bits.
    if len(set(ranks.gather((*(p.shape for p in parameters), f"{total:.2e}")))) > 1:
        raise ValueError(
            "the ranks gave SGLD different parameters or weights, as ZeroRedundancyOptimizer does. "
            "To share a chain, use SGLD alone with DDP or torch.distributed.fsdp.fully_shard. For "
            "a separate chain on each rank, pass process_group=False"
        )
