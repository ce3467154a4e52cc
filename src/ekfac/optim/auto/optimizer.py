"""An optimiser that needs no tuning, built on the preconditioners' curvature."""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, Unpack, cast

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, ParamsT

from ekfac.distributed import local
from ekfac.engine import checkpoint, pickling
from ekfac.engine.estimator import Estimator, Step
from ekfac.engine.method import Method
from ekfac.engine.rewrite import by_shape, rewrite
from ekfac.engine.summary import Summary, summarise
from ekfac.layers.block import Block
from ekfac.layers.discovery import unwrap
from ekfac.linalg.precision import working_dtype
from ekfac.optim import saving
from ekfac.optim.auto.rhythm import slowing
from ekfac.optim.auto.state import AutoState
from ekfac.optim.groups import evaluate, look_started, members
from ekfac.options import Likelihood, ModelOptions, Settings, known, number, spelled_out

_METHOD = Method("AutoState", AutoState, slowing, ignores_scale=True)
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


class AutoKFAC(Optimizer):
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
        self._estimator = Estimator(net, settings, _METHOD)
        self._share = 1.0 if any(map(_bounds_its_output, net.modules())) else _UNBOUNDED_SHARE
        self._enable_blocks()
        look_started(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds parameters, for example those of layers that are thawed."""
        for name, bound in (("lr", math.inf), ("momentum", 1), ("weight_decay", math.inf)):
            number(name, param_group.get(name, self.defaults[name]), below=bound)
        super().add_param_group(param_group)
        if hasattr(self, "_estimator"):
            self._enable_blocks()

    def _enable_blocks(self) -> None:
        held = {id(parameter) for _, parameter in members(self)}

        def reason_for(block: Block) -> str | None:
            if block.description.elementwise:
                return "a norm layer takes Adam's step"
            return (
                None if id(block.weight) in held else "the layer's weight is in no parameter group"
            )

        self._estimator.disable(reason_for)

    def summary(self) -> Summary:
        """The layers that have a basis, and in `skipped` the parameters that take Adam's step."""
        return summarise(self._estimator)

    def close(self) -> None:
        """Removes the hooks from the net. So does dropping the last reference."""
        self._estimator.close()

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. `.grad` is left as it is."""
        loss = evaluate(closure)
        with self._estimator.step(parameters=(p for _, p in members(self))) as step:
            if step is not None:
                self._update(step)
        return loss

    def _update(self, step: Step) -> None:
        moving = [(group, p) for group, p in members(self) if p in step.gradients]
        blocks = [block for block in step.in_use if block.weight in step.gradients]
        block_of = _by_parameter(blocks)
        updates = {}
        for group, parameter in moving:
            state = self.state[parameter] = self._entry(parameter, block_of.get(parameter))
            state["step"] += 1
            gradient = step.gradients[parameter].to_dense().to(state["momentum"].dtype)
            weight = group["momentum"]
            momentum = state["momentum"].lerp_(gradient, 1 - weight)
            if parameter in block_of:
                updates[parameter] = gradient.lerp(momentum, weight)
            else:
                updates[parameter] = _adam(state, gradient, weight)

        rewrite(by_shape(blocks, self._pace), updates, self._directions, symmetric=True)
        for group, parameter in moving:
            weights, update = local(parameter), local(updates.pop(parameter))
            if group["weight_decay"]:
                # One rounding: on its own, the decay would vanish in half precision.
                update.add_(weights, alpha=group["weight_decay"])
            weights.sub_(update, alpha=float(group["lr"]))

    def _pace(self, block: Block) -> Hashable:
        """What layers must have in common, beside their shape, to be stacked."""
        return self._estimator.states[block].life.ready, self._steps(block), self._size(block)

    def _directions(self, blocks: list[Block], momenta: list[Tensor]) -> Sequence[Tensor]:
        states = [cast(AutoState, self._estimator.states[block]) for block in blocks]
        return AutoState.directions(states, momenta, self._steps(blocks[0]), self._size(blocks[0]))

    def _steps(self, block: Block) -> int:
        return int(self.state[block.weight]["step"])

    def _size(self, block: Block) -> float:
        """The root mean square of the block's update, as a share of the rate."""
        shape = self._estimator.states[block].shape
        fan_in = 1 if block.description.one_hot else shape.channels * shape.taps
        return self._share * min(1, math.sqrt(_FULL_RATE_FAN_IN / fan_in))

    def _entry(self, parameter: Tensor, block: Block | None) -> dict[str, Tensor]:
        """A parameter's state for its next step: in float32 or better, and on its device."""
        state: dict[str, Tensor] = dict(self.state.get(parameter, ()))
        # A subclass may yet turn out not to be a linear map, and then needs Adam's state.
        adam = block is None or any(layer.placement.plain_type for layer in block.layers)
        names = ("momentum", "square") if adam else ("momentum",)
        dtype = working_dtype(parameter.dtype)
        if names[-1] not in state:
            state.update({name: torch.zeros_like(parameter, dtype=dtype) for name in names})
            state["step"] = saving.new_counter()
        return state | {name: state[name].to(parameter.device, dtype) for name in names}

    def _entries(self) -> saving.Entries:
        block_of = _by_parameter(block for block in self._estimator.view() if not block.objection)
        return {
            p: self._entry(p, block_of.get(p))
            if p.requires_grad and not is_lazy(p)
            else self.state.get(p, {})
            for _, p in members(self)
        }

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain data with whole tensors. Under FSDP2, all ranks call it."""
        return saving.save(self, self._entries(), checkpoint.save(self._estimator))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit. A state that does not fit is refused before anything changes."""
        shared, entries = saving.shared_part(state_dict), self._entries()
        checkpoint.check(self._estimator, shared)
        names = {parameter: name for name, parameter in self._estimator.net.named_parameters()}
        saving.load(self, state_dict, entries, names)
        checkpoint.load(self._estimator, shared)

    def __getstate__(self) -> dict[str, Any]:
        packed = {"estimator": pickling.pack(self._estimator), "share": self._share}
        return saving.pickled(self, ("_estimator", "_share"), packed)

    def __setstate__(self, state: dict[str, Any]) -> None:
        saving.unpickle(self, state, self._restore)

    def _restore(self, packed: dict[str, Any]) -> None:
        self._estimator = pickling.unpack(packed["estimator"], _METHOD)
        self._share = packed["share"]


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
