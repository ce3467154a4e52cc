"""An optimiser that needs no tuning, built on the preconditioners' curvature."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from ekfac import checkpoint
from ekfac.block import Block
from ekfac.discovery import unwrap
from ekfac.distributed import local
from ekfac.estimator import Estimator, Step
from ekfac.linalg import working_dtype
from ekfac.matrices import rewrite_together
from ekfac.optim.base import CurvatureOptimizer, new_counter
from ekfac.options import Likelihood, ModelOptions, Settings, known, number, spelled_out
from ekfac.schedule import Slowing
from ekfac.states.auto import AutoState
from ekfac.states.direction import directions
from ekfac.summary import Summary, summarise

# Adam's steps have a root mean square near a quarter of its rate, and ours of the whole rate.
_ADAM_RATE = 4.0
_ADAM_MEMORY = 0.99
_ADAM_EPS = 1e-8
# An update's effect on a layer's output grows as the root of the fan-in. Past this, it is held.
_FULL_RATE_FAN_IN = 256
# If nothing holds a net's activations in range, the layers' changes compound through its depth.
_UNBOUNDED_SHARE = 1 / 3
# The wide side of a lopsided layer costs far more to measure than it gains in steps.
_MAX_LOPSIDED_DIM = 1280
# Past this many weights, stacking layers saves nothing, and under FSDP2 costs memory.
_STACK_ELEMENTS = 2**19


class AutoKFAC(CurvatureOptimizer):
    """A replacement for AdamW that takes the net instead of its parameters.

    For each linear map, with R its Nesterov momentum in the Kronecker eigenbasis and S a
    running mean of R², the update is

        S^-¼ ⊙ orthogonalise(S^-¼ ⊙ R)

    rotated back and scaled to a root mean square of `lr`. The basis and table are EKFAC's
    (George et al. 2018), and the orthogonalisation is a short form of Muon's (Jordan et al.
    2024). Every other parameter takes an Adam step. A step whose gradients are not finite is
    skipped. It works best with a short warm-up and a rate that decays to zero.

    Args:
        net: The model.
        lr: The root mean square of each layer's update. A layer with a fan-in over 256 takes
            `sqrt(256 / fan_in)` of it, and a net with no norm layer or `nn.Sigmoid` a third of
            that. Adam's step takes four times `lr`.
        momentum: The weight of the old momentum, in [0, 1).
        weight_decay: Decoupled, as in AdamW: each step multiplies by 1 - lr * weight_decay.
        params: The parameters to train, or groups of them that may set `lr`, `momentum` and
            `weight_decay`. By default, all of the net's.
        likelihood: Take the basis from the model's own Fisher, as in `BaseKFAC`.
        update_freq: The most steps between two refreshes of the basis. Early ones are closer.
        matmul_dtype: The precision of the products with the momentum. By default, large float32
            layers use bfloat16 if the device has it. `torch.float32` turns that off.
        **options: `batch_first`, `skip`, `max_factor_dim` and `process_group`, as in `BaseKFAC`.
            `include` gives embeddings a basis; norm layers always take Adam's step. A side wider
            than 257 keeps only its leading eigenvectors. One wider than 1,280 and over twice the
            other has no basis, whatever `max_factor_dim` is.

    Examples:
        >>> import torch
        >>> net = torch.nn.Linear(4, 2)
        >>> optimizer = AutoKFAC(net)
        >>> net(torch.randn(8, 4)).square().mean().backward()
        >>> optimizer.step()
    """

    @spelled_out(ModelOptions)
    def __init__(
        self,
        net: nn.Module,
        lr: float = 0.007,
        *,
        momentum: float = 0.8,
        weight_decay: float = 0.0,
        params: ParamsT | None = None,
        likelihood: Likelihood | None = None,
        update_freq: int = 100,
        matmul_dtype: torch.dtype | None = None,
        **options: Unpack[ModelOptions],
    ) -> None:
        settings = Settings(
            sua=True,
            max_lopsided_dim=_MAX_LOPSIDED_DIM,
            update_freq=update_freq,
            likelihood=likelihood,
            matmul_dtype=matmul_dtype,
            **known(options, ModelOptions),
        )
        net = unwrap(net)
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(net.parameters() if params is None else params, defaults)
        self._estimator = Estimator(net, settings, AutoState, Slowing())
        self._share = 1.0 if any(map(_bounds_its_output, net.modules())) else _UNBOUNDED_SHARE
        self._enable_blocks()
        self._look_started()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that are thawed."""
        for name, bound in (("lr", math.inf), ("momentum", 1), ("weight_decay", math.inf)):
            number(name, param_group.get(name, self.defaults[name]), below=bound)
        super().add_param_group(param_group)
        if hasattr(self, "_estimator"):
            self._enable_blocks()

    def _enable_blocks(self) -> None:
        held = {id(parameter) for _, parameter in self._members()}
        for block in self._estimator.blocks:
            block.disabled = None
            if block.layers[0]._elementwise:
                block.disabled = "a norm layer takes Adam's step"
            elif id(block.weight) not in held:
                block.disabled = "the layer's weight is in no parameter group"
        self._estimator.plan()

    def summary(self) -> Summary:
        """The layers that have a basis, and in `skipped` the parameters that take Adam's step."""
        return summarise(self._estimator)

    def close(self) -> None:
        """Removes the hooks from the net. So does dropping the last reference."""
        self._estimator.recorder.close()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. `.grad` is left as it is."""
        loss = self._evaluate(closure)
        with self._estimator.step(parameters=(p for _, p in self._members())) as step:
            if step is not None:
                self._update(step)
        return loss

    def _update(self, step: Step) -> None:
        members = [(group, p) for group, p in self._members() if p in step.gradients]
        block_of = _by_parameter(step.active)
        updates = {}
        for group, parameter in members:
            state = self._entry(parameter, block_of.get(parameter))
            state["step"] += 1
            gradient = step.gradients[parameter].to_dense().to(state["momentum"].dtype)
            weight = group["momentum"]
            momentum = state["momentum"].lerp_(gradient, 1 - weight)
            if parameter in block_of:
                updates[parameter] = gradient.lerp(momentum, weight)
            else:
                updates[parameter] = _adam(state, gradient, weight)

        for blocks in self._stacks(step.active):
            rewrite_together(blocks, updates, self._precondition, symmetric=True)
        for group, parameter in members:
            weights, update = local(parameter), local(updates.pop(parameter))
            if group["weight_decay"]:
                # One rounding: on its own, the decay would vanish in half precision.
                update.add_(weights, alpha=group["weight_decay"])
            weights.sub_(update, alpha=float(group["lr"]))

    def _stacks(self, blocks: list[Block]) -> list[list[Block]]:
        """Gathers small layers that are alike, so that one set of calls serves them all."""
        stacks: list[list[Block]] = []
        latest: dict[Hashable, list[Block]] = {}
        for block in blocks:
            state, weight = self._estimator.states[block], block.weight
            shape = state.shape
            kind = (
                (shape.matrix, shape.kernel, shape.input_factor, shape.output_factor),
                (weight.device, weight.dtype, state._ready, self._steps(block), self._size(block)),
            )
            room = _STACK_ELEMENTS // math.prod(shape.matrix) if shape.groups == 1 else 1
            if kind not in latest or len(latest[kind]) >= room:
                latest[kind] = []
                stacks.append(latest[kind])
            latest[kind].append(block)
        return stacks

    def _precondition(self, blocks: list[Block], momenta: list[Tensor]) -> Sequence[Tensor]:
        states = [cast(AutoState, self._estimator.states[block]) for block in blocks]
        return directions(states, momenta, self._steps(blocks[0]), self._size(blocks[0]))

    def _steps(self, block: Block) -> int:
        return int(self.state[block.weight]["step"])

    def _size(self, block: Block) -> float:
        """The root mean square of the block's update, as a share of the rate."""
        shape = self._estimator.states[block].shape
        fan_in = 1 if block.layers[0]._one_hot else shape.channels * shape.taps
        return self._share * min(1, math.sqrt(_FULL_RATE_FAN_IN / fan_in))

    def _entry(self, parameter: Tensor, block: Block | None) -> dict[str, Tensor]:
        """A parameter's state, in float32 or better, wherever the parameter now is."""
        state: dict[str, Tensor] = self.state[parameter]
        # A subclass may yet turn out not to be a linear map, and then needs Adam's state.
        adam = block is None or any(layer._plain_type for layer in block.layers)
        names = ("momentum", "square") if adam else ("momentum",)
        dtype = working_dtype(parameter.dtype)
        if names[-1] not in state:
            state.update({name: torch.zeros_like(parameter, dtype=dtype) for name in names})
            state["step"] = new_counter()
        for name in names:
            state[name] = state[name].to(parameter.device, dtype)
        return state

    def _allocate(self) -> None:
        block_of = _by_parameter(self._estimator.follow_model())
        for _, parameter in self._members():
            if parameter.requires_grad and not is_lazy(parameter):
                self._entry(parameter, block_of.get(parameter))

    def _name(self, parameter: Tensor, index: int) -> str:
        names = (name for name, p in self._estimator.net.named_parameters() if p is parameter)
        return repr(next(names, index))

    def _save_shared(self) -> dict[str, Any]:
        return checkpoint.save(self._estimator)

    def _check_shared(self, saved: Any) -> None:
        checkpoint.check(self._estimator, saved)

    def _load_shared(self, saved: Any) -> None:
        checkpoint.load(self._estimator, saved)


def _bounds_its_output(module: nn.Module) -> bool:
    # By name, because many libraries define norm layers of their own.
    names = (base.__name__ for base in type(module).__mro__)
    return isinstance(module, nn.Sigmoid) or any("Norm" in name for name in names)


def _by_parameter(blocks: Iterable[Block]) -> dict[Tensor, Block]:
    return {p: block for block in blocks for p in (block.weight, block.bias) if p is not None}


def _adam(state: dict[str, Tensor], gradient: Tensor, weight: float) -> Tensor:
    steps = int(state["step"])
    square = state["square"].lerp_(gradient * gradient.conj(), 1 - _ADAM_MEMORY)
    spread = (square / (1 - _ADAM_MEMORY**steps)).sqrt_().add_(_ADAM_EPS)
    return torch.div(state["momentum"], spread).mul_(_ADAM_RATE / (1 - weight**steps))
