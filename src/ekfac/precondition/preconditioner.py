"""The public preconditioners. They parse their options, and leave the work to an `Estimator`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, Generic, Literal, Self, TypeVar, Unpack

from torch import Tensor, nn

from ekfac.capture.checks import warn_of_failures
from ekfac.curvature.matrix import Curvature, refuse_sua_with_bias, snapshot
from ekfac.distributed.group import RankGroup
from ekfac.formats.pickles import settings_of
from ekfac.linalg.kronecker import Decomposer
from ekfac.linalg.precision import full_precision
from ekfac.options import Options, Settings, known, spelled_out
from ekfac.precondition import report, saving
from ekfac.precondition.estimator import Estimator
from ekfac.precondition.report import WrittenGradients
from ekfac.precondition.solve import precondition, singly
from ekfac.precondition.states.base import BaseState, FisherState, attributes_of
from ekfac.precondition.states.ekfac import EKFACState
from ekfac.precondition.states.kfac import KFACState
from ekfac.runtime import outside_graphs, outside_inference_mode
from ekfac.summary import Summary


class Track:
    """Switches recording on and off: `enable()`, `disable()` or `with track():`. It starts on."""

    def __init__(self, estimator: Estimator) -> None:
        self._estimator = estimator

    def enable(self) -> None:
        self._estimator.track(True)

    def disable(self) -> None:
        self._estimator.track(False)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        before = bool(self)
        self._estimator.track(True)
        try:
            yield
        finally:
            self._estimator.track(before)

    def __bool__(self) -> bool:
        return self._estimator.tracking


Value = TypeVar("Value")


class _Option(Generic[Value]):
    """Exposes an option as an attribute. An assignment is validated, or refused if it is fixed."""

    def __init__(self, assignable: bool = True) -> None:
        self._assignable = assignable

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: "BaseKFAC | None", owner: type) -> Value:
        return self if instance is None else getattr(instance._estimator.settings, self._name)  # type: ignore[return-value]

    def __set__(self, instance: "BaseKFAC", value: Value) -> None:
        if not self._assignable:
            raise AttributeError(f"{self._name} is fixed: make a new preconditioner to change it")
        instance._estimator.change(**{self._name: value})


class _TableAlpha(_Option[float]):
    """EKFAC's `alpha`, whose default and range depend on `ra`."""

    def __set__(self, instance: "BaseKFAC", value: float | None) -> None:
        super().__set__(instance, _table_alpha(value, instance._estimator.settings))


class BaseKFAC:
    """Records a net's passes, and rewrites its gradients by the method of `state_type`.

    With plain `BaseState` it records and leaves `.grad` as it is. `eps`, `update_freq`, `alpha`
    and `max_fisher_norm` may be assigned between steps.

    Args:
        net: The model. It is not changed, apart from hooks.
        eps: The damping that is added to the Fisher matrix. `KFAC` and `EKFAC` also take
            `"auto"`, which needs no other option and keeps the optimiser's learning rate valid.
        sua: Treat a convolution's kernel taps as uncorrelated, for a smaller input factor.
        update_freq: Refresh the decompositions every this many steps. None means every step, or
            with `eps="auto"` a gap that grows from 1 to 64.
        alpha: The weight in running averages. See `KFAC` and `EKFAC`, which differ.
        constraint_norm: Scale the result to a Fisher norm of 1.
        state_type: The method: a subclass of `BaseState`.

    Keyword Args:
        stats_freq (int): Take running statistics only every this many steps. Default 1.
        max_fisher_norm (float | None): Clip the result to this Fisher norm.
        likelihood (str | Callable | None): Use the model's own Fisher, not the empirical one:
            `"categorical"`, `"bernoulli"`, `"gaussian"`, or a callable from the net's output to
            a summed loss on sampled targets.
        loss_reduction (str): `"mean"` (default) or `"sum"`: how the loss treats the examples.
        batch_first (bool): Whether `Linear` finds the examples on the first axis (default) or
            the second, in input of three or more axes.
        skip (Iterable): Modules, module types or name globs to leave alone.
        include (Iterable): The same forms, to opt in embeddings and norm layers.
        only (Iterable | None): The same forms, or parameter names: cover these and nothing else.
        examples (int | Callable | None): The number of examples that a pass's loss averages over,
            where it cannot be seen. A callable with parameters is given the net's arguments.
        ignore_padding (bool): Leave out a linear layer's positions whose gradient is exactly zero.
            Default True.
        class_axis (int | None): Where `"categorical"` finds the classes. None finds it out.
        max_factor_dim (int): A wider factor keeps only its diagonal. Default 8192.
        stats_examples (int | None): Take a step's statistics from at most this many examples on
            each rank, to bound their time and memory.
        matmul_dtype (torch.dtype | None): The precision of the products with the gradient, and
            unless it is float16, of those behind EKFAC's second moments. Factors and
            decompositions stay in float32 or better.
        scaler (GradScaler | None): The loop's scaler. Call its `unscale_` before `step()`.
        shard_state (bool | None): Have each layer's owner alone keep its state. Every rank must
            then call `state_dict()`, `curvature()`, `calc_grad()` and `stats()`.
        process_group (ProcessGroup | False | None): The ranks that share the batch. None is
            the default group, if there is one at the first step. False is no communication.

    Attributes:
        track: Whether passes are recorded: `track.enable()`, `track.disable()`, `with track():`.
    """

    eps = _Option[Any]()  # It is a number, or "auto".
    update_freq = _Option[int | None]()
    alpha = _Option[float]()
    max_fisher_norm = _Option[float | None]()
    stats_freq = _Option[int](assignable=False)
    constraint_norm = _Option[bool]()
    sua = _Option[bool](assignable=False)
    _written = WrittenGradients({})

    @spelled_out(Options)
    def __init__(
        self,
        net: nn.Module,
        eps: float = 0.1,
        sua: bool = False,
        update_freq: int | None = None,
        alpha: float = 1.0,
        constraint_norm: bool = False,
        state_type: type[BaseState] = BaseState,
        **options: Unpack[Options],
    ) -> None:
        if not (isinstance(state_type, type) and issubclass(state_type, BaseState)):
            raise TypeError(f"state_type must be a subclass of BaseState, not {state_type!r}")
        given = known(options, Options)
        settings = Settings(eps, sua, update_freq, alpha, constraint_norm, **given)
        self._estimator = Estimator(net, settings, state_type)

    @cached_property
    def _estimator(self) -> Estimator:
        """The estimator. An unpickled one is built on first use, and `__init__` sets any other."""
        return vars(self).pop("_unpickled")()

    @cached_property
    def track(self) -> Track:
        return Track(self._estimator)

    @cached_property
    def state_storage(self) -> dict[Any, BaseState]:
        """Each layer's state, by module.

        Attention's are under `(module, "query")`, `(module, "key")`, `(module, "value")` and
        `module.out_proj`.
        """
        self._estimator.collector.follow()
        return self._estimator.by_key

    @outside_graphs
    def step(
        self, update_stats: bool = True, update_params: bool = True, force: bool = False
    ) -> None:
        """Rewrites `.grad` in place. Call it between `backward()` and the optimiser's step.

        If a gradient or a statistic is not finite, nothing changes.

        Args:
            update_stats: Take in the recorded passes, and advance the step counter.
            update_params: Rewrite the gradients.
            force: Refresh now if this step was recorded, and otherwise on the next.
        """
        if not (update_stats or update_params or force):
            return
        with self._estimator.step(update_stats, force) as step:
            if step is not None:
                self._estimator.solve(step, rewrites=update_params)
                if update_params:
                    self._written = WrittenGradients(step.ready)

    @outside_inference_mode()
    def calc_grad(self, grads: Iterable[Tensor | None]) -> list[Any]:
        """Returns preconditioned copies of `grads`, which are in the order of `net.parameters()`.

        No state changes. Norm control applies as in `step()`. An entry may be None, and stays so.
        """
        estimator, given = self._estimator, list(grads)
        states, named = estimator.gathered_states(), list(estimator.net.named_parameters())
        if len(given) != len(named):
            raise ValueError(
                f"grads has {len(given)} entries, but net.parameters() has {len(named)}: "
                "give one for each, with None where there is no gradient"
            )
        copies: dict[int, Tensor] = {}
        for (name, parameter), grad in zip(named, given, strict=True):
            if grad is not None and grad.shape != parameter.shape:
                raise ValueError(
                    f"grads has shape {tuple(grad.shape)} for {name!r}, which has shape "
                    f"{tuple(parameter.shape)}"
                )
            if grad is not None:
                copies[id(parameter)] = grad.detach().clone()
        with full_precision():
            stacks = singly(states, estimator.ready_among(states, copies))
            precondition(RankGroup(), stacks, copies, estimator.settings)
        return [copies.get(id(parameter)) for _, parameter in named]

    @outside_inference_mode()
    def summary(self) -> Summary:
        """Returns each layer's factor sizes and bytes, and why any parameter is left alone."""
        return report.summary(self._estimator)

    @outside_inference_mode()
    def stats(self) -> dict[str, float]:
        """Returns figures for a logger: `steps`, `skipped_steps`, `refreshes`, `curvature_share`.

        Until `.grad` changes after `step()`, there are three more for each layer. `size/NAME` is
        the root mean square of its `.grad`, `ratio/NAME` is that divided by the weights', and
        `cosine/NAME` is its cosine with the raw gradient. Under FSDP2, every rank must call it.
        """
        return report.figures(self._estimator, self._written)

    @outside_inference_mode()
    def curvature(self) -> Curvature:
        """Returns a snapshot of the present estimate of the Fisher matrix, without damping."""
        estimator, spectra = self._estimator, {}
        if estimator.settings.is_automatic:
            raise ValueError(
                'eps="auto" keeps only the relative curvature within each layer, which is no '
                "Fisher matrix: measure one with ekfac.fit(), or give eps a number"
            )
        states = estimator.gathered_states()
        refuse_sua_with_bias(estimator.index.blocks)
        for block in (b for b in estimator.index.in_use() if states[b].layer_data.ready):
            if not isinstance(state := states[block], FisherState):
                raise TypeError(f"{type(state).__name__} has no Fisher matrix: use KFAC or EKFAC")
            with full_precision():
                spectra[block] = state.fisher_spectrum(decomposer := Decomposer())
            warn_of_failures([block] * decomposer.failed)
        meaning = estimator.collector.sampler.meaning
        return snapshot(estimator.index, spectra, estimator.settings.likelihood, meaning)

    @outside_inference_mode()
    def state_dict(self) -> dict[str, Any]:
        """Returns a copy of the state, as plain data on the CPU. It is the same on every rank."""
        return saving.save(self._estimator)

    @outside_inference_mode()
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Resumes, with the saved `eps`, `update_freq`, `alpha` and `max_fisher_norm`.

        Raises:
            ValueError: If the state does not fit. Nothing has been changed then.
        """
        saving.load(self._estimator, saving.checked(self._estimator, state_dict))

    def reset(self) -> None:
        """Forgets all statistics, and counts steps from 0 again."""
        self._estimator.restart()

    def close(self) -> None:
        """Removes the hooks. So does leaving a `with` block, or dropping the last reference."""
        self._estimator.collector.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        ours = ("_estimator", "_unpickled", "_written", "track", "state_storage")
        added = {name: item for name, item in vars(self).items() if name not in ours}
        estimator = self._estimator
        packed = saving.pack(estimator, saving.save(estimator))
        packed["tracking"] = estimator.tracking
        for block in estimator.index.blocks:
            packed["layers"][block.name]["attributes"] = attributes_of(estimator.states[block])
        return {"ekfac": packed, "state_type": estimator.state_type, "added": added}

    def __setstate__(self, pickled: dict[str, Any]) -> None:
        packed = pickled["ekfac"]

        def build() -> Estimator:
            settings, seed = settings_of(packed["options"]), packed["state"]["seed"]
            built = Estimator(
                packed["net"], settings, pickled["state_type"], packed["layer_types"], seed
            )
            built.tracking = packed["tracking"]
            for block, state in built.states.items():
                vars(state).update(packed["layers"].get(block.name, {}).get("attributes", {}))
            return built

        self._unpickled = saving.unpack(packed, build)
        vars(self).update(pickled["added"])


class KFAC(BaseKFAC):
    """K-FAC (Martens and Grosse 2015; Grosse and Martens 2016).

    With input factor A, output factor G, T positions and λ = eps / T, the gradient W becomes

        (G + √λ / π I)⁻¹ W (A + √λ π I)⁻¹ / T

    With `eps="auto"` the factors are scaled to a mean eigenvalue of 1 and damped, their inverse
    square roots are applied, and the result is scaled to the norm of W.

    `alpha`, in (0, 1], weighs the **new** batch in the running factors. A new `eps` takes
    effect at the next refresh. The other arguments are those of `BaseKFAC`.

    Args:
        pi: Balance the damping by the factors' mean eigenvalues. Otherwise π is 1.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> preconditioner = KFAC(net, 0.1, update_freq=10)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> preconditioner.step()
        >>> preconditioner.state_storage[net].xxt.shape
        torch.Size([5, 5])
    """

    pi = _Option[bool]()

    @spelled_out(Options)
    def __init__(
        self,
        net: nn.Module,
        eps: float | Literal["auto"] = 0.1,
        sua: bool = False,
        update_freq: int | None = None,
        alpha: float = 1.0,
        constraint_norm: bool = False,
        *,
        pi: bool = False,
        **options: Unpack[Options],
    ) -> None:
        given = known(options, Options)
        settings = Settings(eps, sua, update_freq, alpha, constraint_norm, pi=pi, **given)
        self._estimator = Estimator(net, settings, KFACState)


class EKFAC(BaseKFAC):
    """Eigenvalue-corrected K-FAC (George et al. 2018).

    With Qa and Qg the factors' eigenvectors, and S the mean square of each example's gradient
    in that basis, the gradient W becomes

        Qg [(Qgᵀ W Qa) / (S + eps)] Qaᵀ

    With `eps="auto"`, S is a running average of the batch's squared gradient with a mean of 1, the
    divisor is the square root of the damped S, and the result is scaled to the norm of W.

    The other arguments are those of `BaseKFAC`.

    Args:
        ra: Take S as a running average of the batch's squared gradient, which is cheaper.
        alpha: With `ra=True`, the weight of the **old** average, in [0, 1]: the opposite of
            `KFAC`'s. None means 0.75. With `ra=False` it must be None or 1.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> preconditioner = EKFAC(net, 0.1, update_freq=100)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> preconditioner.step()
        >>> preconditioner.state_storage[net].m2.shape
        torch.Size([2, 5])
    """

    ra = _Option[bool](assignable=False)
    alpha = _TableAlpha()

    @spelled_out(Options)
    def __init__(
        self,
        net: nn.Module,
        eps: float | Literal["auto"] = 0.1,
        sua: bool = False,
        update_freq: int | None = None,
        alpha: float | None = None,
        constraint_norm: bool = False,
        *,
        ra: bool = False,
        **options: Unpack[Options],
    ) -> None:
        given = known(options, Options)
        settings = Settings(eps, sua, update_freq, 1.0, constraint_norm, ra=ra, **given)
        settings = replace(settings, alpha=_table_alpha(alpha, settings))
        self._estimator = Estimator(net, settings, EKFACState)


def _table_alpha(alpha: float | None, settings: Settings) -> float:
    """Returns EKFAC's `alpha` with its default filled in, or raises if it has no meaning."""
    if alpha is None:
        return 0.75 if settings.ra and not settings.is_automatic else 1.0
    if alpha != 1 and not (settings.ra or settings.is_automatic):
        raise ValueError(
            f"alpha={alpha} weighs a running average, which EKFAC keeps only with ra=True: "
            "pass ra=True, or leave alpha out"
        )
    return alpha
