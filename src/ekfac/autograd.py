"""All that the library assumes of autograd's internals. tests/test_torch_facts.py pins it."""

import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from itertools import chain
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, disable_saved_tensors_hooks
from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Tensors made under it can never be saved for backward, or changed in place outside it."""
    is_enabled = torch.is_grad_enabled()  # which leaving inference mode would turn on
    with torch.inference_mode(False), torch.set_grad_enabled(is_enabled):
        yield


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


def backward_roots() -> list[Tensor]:
    """The losses that the running `backward()` was called on. There are none under `grad`."""
    others = sys._current_frames()
    del others[threading.get_ident()]  # a frame that held itself would keep its callers' tensors
    # An accelerator's hooks run in a thread of their own, while the caller's waits.
    for frame, _ in chain(walk_stack(sys._getframe(1)), *map(walk_stack, others.values())):
        if frame.f_code is torch.autograd.backward.__code__:
            roots = frame.f_locals["tensors"]
            roots = [roots] if isinstance(roots, Tensor) else roots
            return [root for root in roots if isinstance(root, Tensor)]
    return []


def node_number(node: Node | None = None) -> int:
    """Its place among the nodes that this thread has made, or else the next one's."""
    return int(torch._C._autograd._get_sequence_nr() if node is None else node._sequence_nr())


def argument(node: Node, name: str) -> Any:
    """One of the operation's, or None. Those that are tensors go with the backward pass."""
    return getattr(node, f"_saved_{name}", None)


class _Saving(torch.autograd.Function):
    """Saves a tensor, and is in no loss's graph."""

    @staticmethod
    def forward(context: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        context.save_for_backward(tensor)
        return anchor.new_empty(0)


def save_as_activation(tensor: Tensor) -> Callable[[], Tensor]:
    """Leaves a tensor to checkpointing or offloading. The result brings it back, in backward."""
    node: Any = _Saving.apply(torch.empty(0, requires_grad=True), tensor)
    return lambda: node.grad_fn.saved_tensors[0]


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


def outside_transforms() -> AbstractContextManager[Any]:
    """For work on what `unmapped` gave, while `vmap` is still running."""
    return torch._C._DisableFuncTorch()


def version(tensor: Tensor) -> int:
    """A number that changes when the tensor is modified in place."""
    return int(tensor._version)


def versions(tensors: list[Tensor]) -> list[int]:
    """Returns the `version` of each tensor."""
    return [tensor._version for tensor in tensors]


def renew_hooks(leaf: Tensor) -> None:
    """`swap_tensors` leaves a leaf its tables of hooks, which autograd then no longer reads."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        setattr(leaf, table, getattr(leaf, table))


def hookable(output: Tensor) -> tuple[Tensor, Tensor]:
    """The output to hand on, and a tensor that receives its gradient, in some shape.

    A hook on a view is silently lost if the view is then modified in place. The base of a
    plain reshape gets the same gradient; any other view has to be copied.
    """
    if (base := plain_base(output)) is not None:
        return output, base
    output = output.clone()
    return output, output


def plain_base(tensor: Tensor) -> Tensor | None:
    """Returns the tensor that this one just reshapes, or itself. None for any other view."""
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
