"""All that the library assumes of autograd's internals. tests/test_torch_facts.py pins it."""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


def retains_graph() -> bool:
    """Whether another backward pass may follow the running one through the same calls."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> Callable[[], bool]:
    """Calls back when the running backward pass ends, after DDP and FSDP2 have finished it.

    Returns a test of whether that may still happen. A pass that raises lets go of its callbacks.
    """
    queue = torch.autograd.Variable._execution_engine.queue_callback
    queue(lambda: queue(callback))
    reference = weakref.ref(callback)
    return lambda: reference() is not None


def saves_lazily() -> bool:
    """Whether checkpointing or offloading keeps autograd from holding the activations."""
    try:
        with disable_saved_tensors_hooks(""):
            return False
    except RuntimeError:
        return True


def made_by(node: Node, index: int = 0) -> tuple[int, ...]:
    """The shape of one result of the operation that a node differentiates."""
    result = node._input_metadata[index]
    return () if result.is_nested_tensor else tuple(result.shape)


def unmapped(tensor: Tensor) -> tuple[Tensor, list[int]] | None:
    """The whole tensor behind one that `vmap` shows, and its mapped axes, outermost first.

    None inside any other transform of torch.func.
    """
    functorch, axes = torch._C._functorch, list[int]()
    while functorch.is_batchedtensor(tensor):
        mapped = functorch.maybe_get_bdim(tensor)
        axes = [mapped, *(axis + (axis >= mapped) for axis in axes)]
        tensor = functorch.get_unwrapped(tensor)
    return None if functorch.is_functorch_wrapped_tensor(tensor) else (tensor, axes)


def in_transform() -> bool:
    """Whether a transform of torch.func is running."""
    return torch._C._functorch.peek_interpreter_stack() is not None


def outside_transforms() -> AbstractContextManager[Any]:
    """For work on what `unmapped` gave, while `vmap` is still running."""
    return torch._C._DisableFuncTorch()


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is modified in place."""
    return int(tensor._version)


def hookable(output: Tensor) -> tuple[Tensor, Tensor]:
    """The output to hand on, and a tensor that receives its gradient, in some shape.

    A hook on a view is silently lost if the view is then modified in place. The base of a
    plain reshape gets the same gradient; any other view has to be copied.
    """
    base = output._base
    if base is None:
        return output, output
    if (
        not output.is_nested
        and base.grad_fn is not None
        and output.grad_fn is not None
        and output.grad_fn.next_functions[0][0] is base.grad_fn
        and base.numel() == output.numel()
        and base.is_contiguous()
        and output.is_contiguous()
    ):
        return output, base
    output = output.clone()
    return output, output
