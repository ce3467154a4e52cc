"""Saving and loading for optimisers whose state is more than tensors in the parameters' dtype."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ekfac.distributed import split_like, whole
from ekfac.linalg import working_dtype
from ekfac.saved import require, require_tensor

# torch.distributed.checkpoint's helpers keep only "state" and "param_groups", so what belongs
# to the optimiser as a whole travels in the first group, under this key.
_SHARED = "ekfac"


class CurvatureOptimizer(torch.optim.Optimizer):
    def _members(self) -> Iterator[tuple[dict[str, Any], Tensor]]:
        return ((group, p) for group in self.param_groups for p in group["params"])

    def _look_started(self) -> None:
        """Checkpoint helpers take a step of their own on an optimiser whose state is empty."""
        self.state.update({parameter: {} for _, parameter in self._members()})

    def _allocate(self) -> None:
        """Makes the state that a step would, since a checkpoint may be loaded into it."""
        raise NotImplementedError

    def _save_shared(self) -> dict[str, Any]:
        raise NotImplementedError

    def _check_shared(self, saved: Any) -> None:
        raise NotImplementedError

    def _load_shared(self, saved: Any) -> None:
        raise NotImplementedError

    def _name(self, parameter: Tensor, index: int) -> str:
        return f"parameter {index}"

    @staticmethod
    def _evaluate(closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            return None if closure is None else closure()

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as plain data with whole tensors. Under FSDP2, all ranks call it."""
        self._allocate()
        # Accelerate swaps the groups' parameters for sharded ones.
        for stale in self.state.keys() - {parameter for _, parameter in self._members()}:
            del self.state[stale]
        saved = super().state_dict()
        saved["state"] = {
            index: {name: whole(tensor).clone() for name, tensor in entry.items()}
            for index, entry in saved["state"].items()
            if entry
        }
        # Frozen and lazy parameters have no entry. Naming them tells that from a truncated state.
        indices = (index for group in saved["param_groups"] for index in group["params"])
        idle = [position for position, index in enumerate(indices) if index not in saved["state"]]
        saved["param_groups"][0][_SHARED] = self._save_shared() | {"idle": idle}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resumes bit for bit. A state that does not fit is refused before anything changes."""
        require(state_dict, ("state", "param_groups"), "the state")
        groups = [dict(group) for group in state_dict["param_groups"]]
        require(groups[0] if groups else {}, (_SHARED,), "the state's first parameter group")
        shared = groups[0].pop(_SHARED)
        self._check_shared(shared)
        require(shared, ("idle",), "the state")
        for group in groups:
            require(group, ("params", *self.defaults.keys() - {"differentiable"}), "a saved group")
        sizes = [[len(group["params"]) for group in side] for side in (groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"the state's parameter groups have sizes {sizes[0]}, and these have {sizes[1]}"
            )
        self._allocate()
        indices = [index for group in groups for index in group["params"]]
        state = {
            parameter: self._read_entry(
                parameter,
                state_dict["state"].get(index, {}),
                position,
                position not in shared["idle"],
            )
            for position, (index, (_, parameter)) in enumerate(
                zip(indices, self._members(), strict=True)
            )
        }
        # The base class would cast every tensor to its parameter's dtype.
        super().load_state_dict({"state": {}, "param_groups": groups})
        self.state.update(state)
        self._load_shared(shared)

    def _read_entry(
        self, parameter: Tensor, saved: Any, position: int, required: bool
    ) -> dict[str, Tensor]:
        where = f"the state of {self._name(parameter, position)}"
        require(saved, self.state.get(parameter, ()) if saved or required else (), where)
        entry = {}
        for name, tensor in saved.items():
            tensor = whole(tensor)
            if name == "step":
                require_tensor(tensor, (), f"'step' in {where}")
                entry[name] = tensor.to("cpu", copy=True)
                continue
            lazy = torch.nn.parameter.is_lazy(parameter)
            require_tensor(
                tensor, tensor.shape if lazy else parameter.shape, f"{name!r} in {where}"
            )
            tensor = tensor.to(parameter.device, working_dtype(parameter.dtype), copy=True)
            entry[name] = split_like(tensor, parameter)
        return entry

    def __getstate__(self) -> dict[str, Any]:
        # The base class keeps only its own attributes. Schedulers patch `step` on the instance.
        return {name: value for name, value in vars(self).items() if name != "step"}


def new_counter() -> Tensor:
    return torch.zeros((), dtype=torch.float64, device="cpu")
