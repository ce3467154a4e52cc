"""Stochastic gradient Langevin dynamics, with drift and noise preconditioned alike."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from ekfac import checkpoint
from ekfac.block import Block
from ekfac.curvature import normal
from ekfac.diagnostics import warn_of_failures
from ekfac.distributed import Team, local, split_like
from ekfac.estimator import finite_gradients
from ekfac.likelihood import new_seed
from ekfac.linalg import Decomposer, working_dtype
from ekfac.matrices import rewrite
from ekfac.optim.base import CurvatureOptimizer, new_counter
from ekfac.options import Settings, integer, number
from ekfac.preconditioner import BaseKFAC
from ekfac.saved import VERSION, require_header
from ekfac.states.ekfac import EKFACState
from ekfac.states.kfac import KFACState


class SGLD(CurvatureOptimizer):
    """Samples from a posterior by Langevin dynamics (Welling and Teh 2011).

    With P the preconditioner's damped inverse, or the identity where there is none:

        θ ← θ − lr P (∇loss + prior_precision θ / num_data) + noise
        noise ~ Normal(0, 2 lr temperature P / num_data)

    The loss is the mean negative log-likelihood. `step()` drives the preconditioner, so do not
    call that too; `state_dict()` includes its state. All ranks draw rank 0's noise.

    Args:
        params: Parameters, or groups that may set `lr`, `prior_precision` and `temperature`.
        lr: The step size.
        num_data: The number of examples in the data set.
        preconditioner: A `KFAC` or `EKFAC`, without norm control.
        prior_precision: The precision of a zero-mean Gaussian prior.
        temperature: 1 samples the posterior, and 0 adds no noise.
        burn_in: Freeze P after this many steps. With None it keeps adapting, at the cost of a
            slight bias. 0 needs a preconditioner that already has statistics.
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

    def __init__(
        self,
        params: ParamsT,
        lr: float,
        num_data: int,
        *,
        preconditioner: BaseKFAC | None = None,
        prior_precision: float = 0.0,
        temperature: float = 1.0,
        burn_in: int | None = None,
        generator: torch.Generator | None = None,
        process_group: Any = None,
    ) -> None:
        if not (preconditioner is None or isinstance(preconditioner, BaseKFAC)):
            raise TypeError(f"preconditioner must be a KFAC or an EKFAC, not {preconditioner!r}")
        if not (generator is None or isinstance(generator, torch.Generator)):
            raise TypeError(f"generator must be a torch.Generator, not {generator!r}")
        self._num_data = number("num_data", num_data, above=0)
        self._burn_in = None if burn_in is None else integer("burn_in", burn_in, least=0)
        self._group = Settings(process_group=process_group).process_group
        self._estimator = None if preconditioner is None else preconditioner._estimator
        self._steps = 0
        self._team: Team | None = None
        self._check_preconditioner()
        defaults = {"lr": lr, "prior_precision": prior_precision, "temperature": temperature}
        super().__init__(params, defaults)
        self._device = next(self._members())[1].device
        self._generator = generator or torch.Generator(self._device).manual_seed(new_seed())
        self._look_started()
        self._freeze_if_due()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        for name in ("lr", "prior_precision", "temperature"):
            number(name, param_group.get(name, self.defaults[name]))
        super().add_param_group(param_group)

    def _check_preconditioner(self) -> None:
        if (estimator := self._estimator) is None:
            return
        settings = estimator.settings
        if settings.constraint_norm or settings.max_fisher_norm is not None:
            raise ValueError(
                "SGLD cannot use a preconditioner with constraint_norm or max_fisher_norm: they "
                "rescale the drift by the gradient's size, so the noise no longer matches it and "
                "the samples are not the posterior's. Leave them out, and lower lr if need be"
            )
        if settings.loss_reduction != "mean":
            raise ValueError(
                "SGLD takes a mean loss: leave the preconditioner's loss_reduction out"
            )
        if not issubclass(estimator.state_type, KFACState | EKFACState):
            raise TypeError("preconditioner must be a KFAC or an EKFAC, to shape the noise")
        if self._burn_in == 0 and not any(state._ready for state in estimator.states.values()):
            raise ValueError(
                "burn_in=0 freezes a preconditioner that has no statistics: "
                "step it or load its state first, or raise burn_in"
            )

    @property
    def _frozen(self) -> bool:
        return self._burn_in is not None and self._steps >= self._burn_in

    def _freeze_if_due(self) -> None:
        if self._estimator is not None and self._burn_in is not None:
            self._estimator.frozen = self._frozen
            self._estimator.plan()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Moves the parameters one step. A gradient that is not finite changes nothing."""
        loss = self._evaluate(closure)
        self._check_preconditioner()
        team = self._join()
        if self._estimator is None:
            gradients = [p.grad for _, p in self._members() if p.grad is not None]
            bad, present = team.add_numbers([not finite_gradients(gradients), len(gradients)])
            if present and not bad:
                self._move([])
            return loss
        with self._estimator.step(
            not self._frozen, parameters=[p for _, p in self._members()]
        ) as step:
            if step is not None:
                self._estimator.observe(step, 0 if self._frozen else step.table_weight)
                states = self._estimator.states
                self._move([b for b in self._estimator.follow_model() if states[b]._ready])
        return loss

    def _join(self) -> Team:
        if self._team is None:
            team = Team(self._group, self._device)
            team = team if self._estimator is None else self._estimator.join()
            team.agree({"num_data": self._num_data, "burn_in": self._burn_in})
            self._generator.set_state(team.gather(self._generator.get_state())[0])
            self._team = team
        return self._team

    @torch.no_grad()
    def _move(self, blocks: list[Block]) -> None:
        members = [(group, p) for group, p in self._members() if p.requires_grad]
        # With √lr on each side of P, the matrix stays symmetric if groups' rates differ.
        drift, noise = {}, {}
        for group, parameter in members:
            pull = parameter.to(working_dtype(parameter.dtype), copy=True)
            pull *= group["prior_precision"] / self._num_data
            if parameter.grad is not None:
                pull += parameter.grad
            drift[parameter] = pull.mul_(group["lr"] ** 0.5)
            noise[parameter] = split_like(normal(pull.shape, pull, self._generator), pull)
        if self._estimator is not None:
            states = self._estimator.states
            rewrite(blocks, drift, lambda block, m: states[block].solve(m), symmetric=True)
            rewrite(blocks, noise, self._shape_noise)
        for group, parameter in members:
            spread = (2 * group["temperature"] / self._num_data) ** 0.5
            change = local(noise[parameter]).mul_(spread).sub_(local(drift[parameter]))
            local(parameter).add_(change, alpha=group["lr"] ** 0.5)
        self._steps += 1
        self._freeze_if_due()

    def _shape_noise(self, block: Block, white: Tensor) -> Tensor:
        """Gives standard normal noise the covariance P."""
        assert self._estimator is not None
        state, decomposer = self._estimator.states[block], Decomposer()
        if state.shape.bias:
            # Under SUA each tap needs a bias column of its own, not one draw repeated.
            white[..., -1] = normal(white.shape[:-1], white, self._generator)
        inverse = state._inverse(decomposer)
        warn_of_failures([block.name] * decomposer.failed)
        return inverse.apply(torch.sqrt, white)

    def _allocate(self) -> None:
        # Checkpoint helpers expect some state for every parameter.
        for _, parameter in self._members():
            self.state[parameter].setdefault("step", new_counter()).fill_(self._steps)

    def _save_shared(self) -> dict[str, Any]:
        estimator = self._estimator
        return {
            "version": VERSION,
            "kind": "SGLD",
            "steps": self._steps,
            "generator": self._generator.get_state(),
            "preconditioner": None if estimator is None else checkpoint.save(estimator),
        }

    def _check_shared(self, saved: Any) -> None:
        require_header(saved, "SGLD", ("steps", "generator", "preconditioner"))
        integer("steps", saved["steps"], least=0)
        if (saved["preconditioner"] is None) != (self._estimator is None):
            raise ValueError("only one of the state and this sampler has a preconditioner")
        if self._estimator is not None:
            checkpoint.check(self._estimator, saved["preconditioner"])
        try:
            torch.Generator(self._generator.device).set_state(saved["generator"].cpu())
        except (RuntimeError, AttributeError, TypeError) as error:
            raise ValueError(
                "the state's generator is damaged, or is for another type of device"
            ) from error

    def _load_shared(self, saved: Any) -> None:
        self._steps = saved["steps"]
        self._generator.set_state(saved["generator"].cpu())
        if self._estimator is not None:
            checkpoint.load(self._estimator, saved["preconditioner"])
        self._freeze_if_due()
