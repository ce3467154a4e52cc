"""All that the library assumes of autograd's internals. tests/test_torch_facts.py pins it."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.module_tracker import ModuleTracker

_tracker = ModuleTracker()


def in_backward() -> bool:
    return bool(_tracker.is_bw)


def retains_graph() -> bool:
    """Whether another backward pass may follow the running one through the same calls."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def after_backward(callback: Callable[[], None]) -> None:
    """Calls back when the running backward pass ends. DDP and FSDP rely on the same queue."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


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
        base.grad_fn is not None
        and output.grad_fn is not None
        and output.grad_fn.next_functions[0][0] is base.grad_fn
        and base.numel() == output.numel()
        and base.is_contiguous()
        and output.is_contiguous()
    ):
        return output, base
    output = output.clone()
    return output, output
