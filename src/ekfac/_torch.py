"""Every use of torch's private API, and the autograd helpers that are built on it.

Each use says why the public API will not do. `tests/test_torch_facts.py` tests each one, so an
upgrade of torch that changes any of them fails there first. Ruff forbids private access in all
other files.
"""

import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

# Operators on lists of tensors. They launch one kernel for a whole list on an accelerator. torch's
# own optimisers are built on them, but they have no public names.

foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_


# The running backward pass

_tracker = ModuleTracker()


def in_backward() -> bool:
    """Returns whether a backward pass is running, as it is when checkpointing recomputes."""
    return bool(_tracker.is_bw)


def retains_graph() -> bool:
    """Returns the `retain_graph` of the running backward pass, which hooks are not told."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> Callable[[], bool]:
    """Runs `callback` when the current backward pass ends. No public hook runs at that point.

    The callback is queued twice over, so that it comes after those of DDP and FSDP2.

    Returns:
        A function that tells whether the callback may still run. It returns False once the
        backward pass has raised, because the engine then drops its callbacks.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
    reference = weakref.ref(callback)
    return lambda: reference() is not None


# Graph nodes. The public `Node` has a name and edges, but no order, shapes or arguments.


def node_number(node: Node | None = None) -> int:
    """Returns a node's position among those that this thread has made, or else the next one's."""
    return int(torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr())


def saved_argument(node: Node, name: str) -> Any:
    """Returns an argument of the node's forward operation, or None if it saved no such thing."""
    return getattr(node, f"_saved_{name}", None)


def output_shape(node: Node, index: int = 0) -> tuple[int, ...]:
    """Returns the shape of one output of the node's forward operation."""
    result = node._input_metadata[index]
    return () if result.is_nested_tensor else tuple(result.shape)


# Activation checkpointing and offloading


class _SaveForBackward(torch.autograd.Function):
    """Saves a tensor through autograd. Its output is part of no loss, so it has no backward."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return anchor.new_empty(0)


def save_as_activation(tensor: Tensor) -> Callable[[], Tensor]:
    """Saves a tensor as autograd saves activations, so that checkpointing can drop it.

    The returned function gives the tensor back during the backward pass.
    """
    node: Any = _SaveForBackward.apply(torch.empty(0, requires_grad=True), tensor)
    return lambda: node.grad_fn.saved_tensors[0]


def has_saved_tensors_hooks() -> bool:
    """Returns whether checkpointing or offloading is active. Disabling their hooks raises then."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


# vmap. `torch.func.debug_unwrap` gives the underlying tensor, but not which axes are mapped.


def unwrap_vmap(tensor: Tensor) -> tuple[Tensor, list[int]] | None:
    """Returns the tensor behind one that `vmap` has wrapped, and its mapped axes, outermost first.

    An ordinary tensor comes back with no axes. Under any other transform the result is None.
    """
    functorch, axes = torch._C._functorch, list[int]()
    while functorch.is_batchedtensor(tensor):
        mapped = functorch.maybe_get_bdim(tensor)
        axes = [mapped, *(axis + (axis >= mapped) for axis in axes)]
        tensor = functorch.get_unwrapped(tensor)
    return None if functorch.is_functorch_wrapped_tensor(tensor) else (tensor, axes)


def outside_transforms() -> AbstractContextManager[Any]:
    """Suspends `vmap`, so that code can work on what `unwrap_vmap` returned."""
    return torch._C._DisableFuncTorch()


# Tensors


def version(tensor: Tensor) -> int:
    """Returns the tensor's count of in-place writes, which shows a change without a host sync."""
    return int(tensor._version)


def versions(tensors: list[Tensor]) -> list[int]:
    """Returns the `version` of each tensor."""
    return [tensor._version for tensor in tensors]


def renew_hooks(leaf: Tensor) -> None:
    """Makes autograd read a leaf's hooks again, which it stops doing after `swap_tensors`."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        setattr(leaf, table, getattr(leaf, table))


def hookable(output: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the output to pass on, and a tensor whose hooks will receive its gradient.

    A hook on a view is silently lost if the view is later modified in place. The base of a plain
    reshape gets the same gradient in another shape, and any other view has to be copied.
    """
    if (base := reshape_base(output)) is not None:
        return output, base
    output = output.clone()
    return output, output


def reshape_base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that this one merely reshapes, or itself if it is no view.

    For any other kind of view it returns None. No public attribute gives a view's base.
    """
    if (base := tensor._base) is None:
        return tensor
    is_reshape = (
        not tensor.is_nested
        and base.grad_fn is not None
        and tensor.grad_fn is not None
        and tensor.grad_fn.next_functions[0][0] is base.grad_fn
        and base.numel() == tensor.numel()
        and base.is_contiguous()
        and tensor.is_contiguous()
    )
    return base if is_reshape else None


# A module's tables. The public iterators build a name for every entry, which takes as long as a
# small net's forward pass. These functions run in every step or prediction.

children_table = attrgetter("_modules")
parameter_table = attrgetter("_parameters")
buffer_table = attrgetter("_buffers")


def own_parameter(module: nn.Module, name: str) -> Any:
    """Returns a parameter of the module itself, or None.

    `getattr` would run a parametrisation, and that of spectral norm changes the model.
    """
    return module._parameters.get(name)


def is_saved_buffer(module: nn.Module, name: str) -> bool:
    """Returns whether a buffer is in `state_dict()`, without the cost and hooks of calling that."""
    return name not in module._non_persistent_buffers_set


def modules_of(net: nn.Module) -> list[nn.Module]:
    """Returns the net and each of its modules once, with parents before their children."""
    found, seen = [net], {net, None}
    for module in found:  # The list grows as it is read.
        for child in module._modules.values():
            if child not in seen:
                seen.add(child)
                found.append(child)  # type: ignore[arg-type]
    return found


def buffers_of(modules: Iterable[nn.Module]) -> list[tuple[nn.Module, str, Tensor]]:
    """Returns each buffer of the modules, together with its module and its name there."""
    return [(m, name, t) for m in modules for name, t in m._buffers.items() if t is not None]


def saved_tensors_of(modules: list[nn.Module]) -> list[Tensor]:
    """Returns the modules' parameters, and those of their buffers that `state_dict()` saves."""
    found: list[Tensor] = [p for m in modules for p in m._parameters.values() if p is not None]
    return found + [t for m, name, t in buffers_of(modules) if is_saved_buffer(m, name)]


# Layers

# A subclass changes what a layer computes by overriding one of these.
FORWARD_METHODS = ("forward", "_conv_forward")


def conv_forward(conv_type: Any) -> Callable[..., Tensor]:
    """Returns the class's function of (module, input, weight, bias), which includes its padding.

    The public `forward` would call a subclass's override of it.
    """
    return conv_type._conv_forward


def unbatched_ndim(instance_norm: Any) -> int:
    """Returns the number of axes of one example, which an instance norm has no attribute for."""
    return int(instance_norm._get_no_batch_dim())


# Wrappers, which leave only private marks

# The names under which `torch.compile` and `checkpoint_wrapper` hold the module that they wrap.
COMPILED_CHILD = "_orig_mod"
WRAPPED_CHILDREN = (COMPILED_CHILD, "_checkpoint_wrapped_module")


def is_data_parallel_replica(module: nn.Module) -> bool:
    """Returns whether `nn.DataParallel` made this shallow copy of a module."""
    return bool(getattr(module, "_is_replica", False))


def is_flattened_by_fsdp1(parameter: Tensor) -> bool:
    """Returns whether FSDP1 has made the parameter a part of its flat buffer."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


def managed_by_fsdp2(module: nn.Module) -> bool:
    """Returns whether FSDP2 swaps this module's parameters, even if it is no `FSDPModule`."""
    return bool(vars(module).get("_is_fsdp_managed_module"))


# Optimisers, scalers and process groups


def is_optimizer_hook_table(attribute: str) -> bool:
    """Returns whether an optimiser's attribute holds hooks, which torch leaves out of a pickle."""
    return attribute.startswith("_optimizer_") and attribute.endswith("_hooks")


def has_scaled_a_loss(scaler: torch.amp.GradScaler) -> bool:
    """Returns whether `scale()` was ever called. `get_scale()` answers the same either way."""
    return vars(scaler).get("_scale") is not None


def default_store() -> Any:
    """Returns the default process group's key-value store. torch 2.7 has no public way to it."""
    return dist.distributed_c10d._get_default_store()
