"""What `AutoKFAC` and `SGLD` share: parameter groups, master weights, and saving and loading.

torch's own `load_state_dict` casts every tensor to its parameter's dtype, validates little, and has
no place for state that belongs to the optimiser as a whole. The functions here use its hooks to fix
all three, so that users' own hooks still run.
"""

from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from ekfac._torch import is_optimizer_hook_table
from ekfac.distributed.shards import as_shard, is_sharded, local, split_like
from ekfac.linalg.precision import working_dtype
from ekfac.saved import Droppable, anything, copied_to_cpu, count, listed, read, tensor

Group = dict[str, Any]
Entry = dict[str, Any]  # One parameter's state, which is `optimizer.state[parameter]`.


def members(optimizer: Optimizer) -> list[tuple[Group, Tensor]]:
    """Returns (group, parameter) for each of the optimiser's parameters."""
    return [(group, p) for group in optimizer.param_groups for p in group["params"]]


def master_weights(stored: Tensor, master: Tensor | None) -> Tensor:
    """Returns the weights in float32 or wider, taken from the master copy if there is one.

    Where the master no longer rounds to the stored weight, the user has written a new value, which
    wins.
    """
    if master is None or stored.itemsize != 2:
        return stored.to(torch.promote_types(stored.dtype, torch.float32))
    # This compares bits, or a compiler might optimise the rounding away.
    agree = master.to(stored.dtype).view(torch.int16) == stored.view(torch.int16)
    return torch.where(agree, master, stored)


def run_closure(closure: Callable[[], Any] | None) -> Any:
    """Calls the closure of `step`, if there is one, and returns its loss."""
    if closure is None:
        return None
    with torch.enable_grad():
        return closure()


# Saving and loading

# Saved entries have every key that a step would make, because a distributed checkpoint restores
# only the keys that `state_dict()` already has.
Entries = Mapping[Tensor, Entry]

# torch.distributed.checkpoint's helpers keep only "state" and "param_groups", so what belongs
# to the optimiser as a whole travels in the first group, under this key.
SHARED = "ekfac"

Saved = dict[str, Any]


class Checked(NamedTuple):
    """A saved state that has been validated, and can be loaded without an error."""

    groups: list[dict[str, Any]]
    state: Entries
    finish: Callable[[], None]  # It loads the shared part.


def add_placeholder_state(optimizer: Optimizer, names: Iterable[str]) -> None:
    """Puts empty tensors under the names that each new parameter's entry will have.

    torch's checkpoint helpers take a step of their own on an optimiser whose state is empty, and
    restore from a flattened checkpoint only the keys that the optimiser has.
    """
    optimizer.param_groups[0].setdefault(SHARED, None)
    for _, parameter in members(optimizer):
        if not optimizer.state.get(parameter):
            optimizer.state[parameter] = dict.fromkeys(names, torch.empty(0, dtype=torch.float32))


def save(optimizer: Optimizer, contents: Callable[[], tuple[Entries, dict[str, Any]]]) -> Saved:
    """Returns a state dict on the CPU. `contents` gives the entries and the shared part."""

    def fill(_: Optimizer, saved: Saved) -> None:
        entries, shared = contents()
        groups = [{key: _plain(item) for key, item in g.items()} for g in saved["param_groups"]]
        indices = (index for group in groups for index in group["params"])
        found = [(i, entries.get(p)) for i, (_, p) in zip(indices, members(optimizer), strict=True)]
        # Frozen and lazy parameters have no entry. Naming them tells that from a truncated state.
        idle = [position for position, (_, entry) in enumerate(found) if not entry]
        groups[0][SHARED] = shared | {"idle": idle}
        state = {index: entry for index, entry in found if entry}
        saved.update(copied_to_cpu({"state": state, "param_groups": groups}))

    with optimizer.register_state_dict_post_hook(fill, prepend=True):
        return Optimizer.state_dict(optimizer)


def _plain(item: Any) -> Any:
    """Converts NumPy's numbers, which schedulers may write and `weights_only=True` refuses."""
    if type(item) in (list, tuple):
        return type(item)(map(_plain, item))
    if isinstance(item, Real) and not isinstance(item, bool):
        return int(item) if isinstance(item, Integral) else float(item)
    return item.tolist() if hasattr(item, "tolist") and not isinstance(item, Tensor) else item


def load(optimizer: Optimizer, saved: Any, check: Callable[[Saved], Checked]) -> None:
    """Validates a state with `check`, and then loads the result."""
    read(saved, {})
    checked: list[Checked] = []

    def before(_: Optimizer, given: Saved) -> Saved:
        checked.append(check(given))
        # The base class would cast every tensor to its parameter's dtype.
        return {"state": {}, "param_groups": checked[0].groups}

    def after(_: Optimizer) -> None:
        optimizer.state.update(checked[0].state)
        checked[0].finish()

    with (
        optimizer.register_load_state_dict_pre_hook(before),
        optimizer.register_load_state_dict_post_hook(after, prepend=True),
    ):
        Optimizer.load_state_dict(optimizer, dict(saved))


def shared_part(saved: Any) -> dict[str, Any]:
    """Returns the part of a saved state that belongs to the optimiser as a whole."""
    groups = read(saved, {"state": {}, "param_groups": listed({})})["param_groups"]
    schema = {SHARED: {"idle": Droppable(listed(count), list)}}
    return read(next(iter(groups), {}), schema, "the first of the state's 'param_groups'")[SHARED]


def read_groups(
    optimizer: Optimizer,
    saved: Any,
    check_group: Callable[[Group], Group],
    read_entry: Callable[[Tensor, Entry, bool, str], Entry],
    names: Mapping[Any, str],
) -> tuple[list[dict[str, Any]], Entries]:
    """Returns validated copies of a saved state's groups and entries.

    Args:
        read_entry: It takes a parameter, its saved entry, whether it must have one, and a
            description of the entry for error messages.
        names: The parameters' names, for those messages.
    """
    keys = dict.fromkeys(optimizer.defaults.keys() - {"differentiable"}, anything)
    groups = read(saved, {"param_groups": listed({"params": listed(_index)})})["param_groups"]
    sizes = [[len(group["params"]) for group in side] for side in (groups, optimizer.param_groups)]
    if sizes[0] != sizes[1]:
        raise ValueError(
            f"the state's parameter groups have sizes {sizes[0]} in 'params', and these have "
            f"{sizes[1]}"
        )
    groups = [read(read(group, keys), lambda _, group: check_group(group)) for group in groups]
    groups = list(map(_on_rate_device, groups, optimizer.param_groups))
    shared, groups[0][SHARED] = shared_part(saved), None
    indices = [index for group in groups for index in group["params"]]
    state = {}
    for position, (index, (_, parameter)) in enumerate(
        zip(indices, members(optimizer), strict=True)
    ):
        name = repr(names[parameter]) if parameter in names else f"parameter {position}"
        # `dcp_to_torch_save` turns the keys into strings.
        entry = saved["state"].get(index, saved["state"].get(str(index), {}))
        entry = read(entry, {}, f"the state of {name}")
        # A flattened checkpoint has {} for what was not saved.
        entry = {key: item for key, item in entry.items() if not isinstance(item, dict) or item}
        # torch's helpers leave out a frozen parameter's entry.
        is_idle = position in shared["idle"] or not parameter.requires_grad
        state[parameter] = read_entry(parameter, entry, not is_idle, f"the state of {name}")
    return groups, state


def _on_rate_device(saved: Group, present: Group) -> Group:
    """Moves a saved group's tensors, which are rates, to where the program keeps its rate."""
    device = getattr(present["lr"], "device", "cpu")
    return saved | {key: t.to(device) for key, t in saved.items() if isinstance(t, Tensor)}


def _index(where: str, saved: Any) -> int | str:
    """Accepts a parameter's position, or the name that torch's checkpoint helpers put there."""
    return saved if isinstance(saved, str) else count(where, saved)


def read_like(model: Any, where: str, saved: Any) -> Tensor:
    """Returns a checked copy, with the device and layout of `model`, in float32 or better."""
    sizes = None if torch.nn.parameter.is_lazy(model) else model.shape
    saved = read(saved, tensor(sizes, model.is_complex()), where)
    like = model.device, working_dtype(model.dtype)
    if not is_sharded(saved):
        return split_like(saved.to(*like, copy=True), model)
    # A shard that torch.save has written remembers the rank that it was on.
    if not is_sharded(model) or _place(saved) != _place(model):
        raise ValueError(
            f"{where} is a shard from another rank or layout. Save and load with "
            "torch.distributed.checkpoint, or with get_optimizer_state_dict(full_state_dict=True)"
        )
    return as_shard(local(saved).to(*like, copy=True), model)


def _place(shard: Any) -> tuple[Any, ...]:
    """Returns what identifies a shard: its placements, its mesh's shape and its coordinates."""
    mesh = shard.device_mesh
    return shard.placements, mesh.shape, tuple(mesh.get_coordinate())


def pickled(optimizer: Optimizer, ours: tuple[str, ...], packed: dict[str, Any]) -> dict[str, Any]:
    """Returns the attributes to pickle, with `packed` in place of those named in `ours`."""
    # Schedulers patch `step` on the instance. Hooks are left out too, as torch leaves them out.
    dropped = {*ours, "step", *filter(is_optimizer_hook_table, vars(optimizer))}
    return {n: item for n, item in vars(optimizer).items() if n not in dropped} | {SHARED: packed}


def unpickle(optimizer: Optimizer, fields: dict[str, Any], restore: Callable[[Any], None]) -> None:
    """Undoes `pickled`. torch's `load_state_dict` calls this too, with nothing packed."""
    Optimizer.__setstate__(optimizer, {k: item for k, item in fields.items() if k != SHARED})
    optimizer.param_groups[0].setdefault(SHARED, None)
    if SHARED in fields:
        restore(fields[SHARED])


def new_counter(steps: int | Tensor) -> Tensor:
    """Returns a count of steps in float32, as torch's optimisers keep it. MPS has no float64."""
    return torch.tensor(int(steps), dtype=torch.float32, device="cpu")
