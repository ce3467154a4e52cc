"""Saving and loading for optimisers whose state is more than tensors in the parameters' dtype."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac.distributed import split_like, whole
from ekfac.engine.saved import require, require_tensor
from ekfac.linalg.precision import working_dtype
from ekfac.optim.groups import members

# Each parameter's state, complete as a step would make it. A checkpoint may be loaded into the
# result of `state_dict()`, and then restores only what is there.
Entries = Mapping[Tensor, dict[str, Tensor]]

# torch.distributed.checkpoint's helpers keep only "state" and "param_groups", so what belongs
# to the optimiser as a whole travels in the first group, under this key.
SHARED = "ekfac"


def save(optimizer: Optimizer, entries: Entries, shared: dict[str, Any]) -> dict[str, Any]:
    """A copy with whole tensors. The live state is not touched."""
    copies = {
        parameter: {name: whole(tensor).clone() for name, tensor in entry.items()}
        for parameter, entry in entries.items()
        if entry
    }
    live, optimizer.state = optimizer.state, copies  # type: ignore[assignment]
    try:
        saved = Optimizer.state_dict(optimizer)
    finally:
        optimizer.state = live
    # Frozen and lazy parameters have no entry. Naming them tells that from a truncated state.
    indices = (index for group in saved["param_groups"] for index in group["params"])
    idle = [position for position, index in enumerate(indices) if index not in saved["state"]]
    saved["param_groups"][0][SHARED] = shared | {"idle": idle}
    return saved


def shared_part(saved: Any) -> Any:
    require(saved, ("state", "param_groups"), "the state")
    first: Any = next(iter(saved["param_groups"]), {})
    require(first, (SHARED,), "the state's first parameter group")
    return first[SHARED]


def load(
    optimizer: Optimizer,
    saved: Any,
    required: Mapping[Tensor, Iterable[str]],
    names: Mapping[Any, str],
) -> None:
    """Loads all but the shared part, once it is known to fit. `names` are for the messages."""
    groups = [dict(group) for group in saved["param_groups"]]
    shared = groups[0].pop(SHARED)
    require(shared, ("idle",), "the state")
    for group in groups:
        require(group, ("params", *optimizer.defaults.keys() - {"differentiable"}), "a saved group")
    sizes = [[len(group["params"]) for group in side] for side in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the state's parameter groups have sizes {sizes[0]}, and these have {sizes[1]}"
        )
    indices = [index for group in groups for index in group["params"]]
    state = {}
    for position, (index, (_, parameter)) in enumerate(
        zip(indices, members(optimizer), strict=True)
    ):
        entry = saved["state"].get(index, {})
        name = repr(names[parameter]) if parameter in names else f"parameter {position}"
        needed = required.get(parameter, ()) if entry or position not in shared["idle"] else ()
        require(entry, needed, f"the state of {name}")
        state[parameter] = read_entry(parameter, entry, f"the state of {name}")
    # The base class would cast every tensor to its parameter's dtype.
    Optimizer.load_state_dict(optimizer, {"state": {}, "param_groups": groups})
    optimizer.state.update(state)


def read_entry(parameter: Tensor, saved: Any, where: str) -> dict[str, Tensor]:
    """A checked copy, in the parameter's place and layout, and in float32 or better."""
    entry = {}
    for name, tensor in saved.items():
        tensor = whole(tensor)
        if name == "step":
            require_tensor(tensor, (), f"'step' in {where}")
            entry[name] = new_counter(int(tensor))
            continue
        lazy = torch.nn.parameter.is_lazy(parameter)
        require_tensor(tensor, tensor.shape if lazy else parameter.shape, f"{name!r} in {where}")
        tensor = tensor.to(parameter.device, working_dtype(parameter.dtype), copy=True)
        entry[name] = split_like(tensor, parameter)
    return entry


def pickled(optimizer: Optimizer, ours: tuple[str, ...], packed: dict[str, Any]) -> dict[str, Any]:
    """torch's attributes and the user's, with `packed` in place of the attributes named `ours`."""
    # Schedulers patch `step` on the instance.
    kept = {name: item for name, item in vars(optimizer).items() if name not in (*ours, "step")}
    return kept | {SHARED: packed}


def unpickle(optimizer: Optimizer, fields: dict[str, Any], restore: Callable[[Any], None]) -> None:
    """Undoes `pickled`. torch's `load_state_dict` comes this way too, with nothing packed."""
    Optimizer.__setstate__(optimizer, {k: item for k, item in fields.items() if k != SHARED})
    if SHARED in fields:
        restore(fields[SHARED])


def new_counter(steps: int = 0) -> Tensor:
    """In float32, as torch's own are. Trainers move it to the device, and MPS has no float64."""
    return torch.tensor(int(steps), dtype=torch.float32, device="cpu")
