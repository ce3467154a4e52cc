"""Running the user's net for our own purposes, and leaving it exactly as it was found.

The curvature tools reserve a net for one thread, put it in `eval()`, and afterwards restore its
modes, its buffers and the random state.
"""

import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac._torch import buffers_of, modules_of, version
from ekfac.distributed.shards import local
from ekfac.runtime import ProcessWide

_threads: dict[nn.Module, int] = {}
_freed = threading.Condition()


def reserving_thread(module: nn.Module) -> int | None:
    """Returns the thread that has reserved the module, or None."""
    return _threads.get(module)


@contextmanager
def reserved(net: nn.Module) -> Iterator[list[nn.Module]]:
    """Reserves the net for this thread, once no other has any of its modules, and yields those.

    A preconditioner's hooks ignore the calls of a reserved net.
    """
    modules, thread = modules_of(net), threading.get_ident()
    with _freed:
        _freed.wait_for(
            lambda: not _threads or all(_threads.get(m, thread) == thread for m in modules)
        )
        new = [module for module in modules if module not in _threads]
        _threads.update(dict.fromkeys(new, thread))
    try:
        yield modules
    finally:
        with _freed:
            for module in new:
                del _threads[module]
            _freed.notify_all()


# This context turns `torch.compile` off. A compiled graph would ignore new hooks, and would hide
# its operations from the graph walk.
UNCOMPILED = ProcessWide(partial(torch.compiler.set_stance, "force_eager"))


@contextmanager
def restoring(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Restores the net's buffers and attributes, and the random state, when the block ends."""
    with _same_random_state(device), same_buffers(modules_of(net)), _same_attributes(net):
        yield


def _same_random_state(device: torch.device) -> AbstractContextManager[None]:
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def same_buffers(modules: list[nn.Module]) -> Iterator[None]:
    """Restores the modules' buffers, both the objects and their values."""
    with ExitStack() as undo:
        for module, name, buffer in buffers_of(modules):
            undo.callback(setattr, module, name, buffer)
            _put_back_later(buffer, undo)
        yield


@contextmanager
def _same_attributes(net: nn.Module) -> Iterator[None]:
    """Restores plain attributes, such as a state that a recurrent net carries between calls."""
    with ExitStack() as undo:
        for module in modules_of(net):
            undo.callback(vars(module).update, dict(vars(module)))
        yield


@contextmanager
def eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Puts a net in `eval()`, and afterwards gives each module its own mode back.

    Args:
        modules: The result of `modules_of(net)`.
    """
    net, modes = modules[0], {module: module.training for module in modules}
    with ExitStack() as undo:
        if any(modes.values()):
            _prepare_overrides(net, undo)
            undo.callback(_set_modes, modes)
            net.eval()
        for recurrent in (module for module in modes if isinstance(module, nn.RNNBase)):
            # cuDNN refuses their backward pass in eval(). Training without dropout is the same.
            undo.callback(vars(recurrent).update, training=False, dropout=recurrent.dropout)
            recurrent.training, recurrent.dropout = True, 0.0
        yield


def _prepare_overrides(net: nn.Module, undo: ExitStack) -> None:
    """Guards against modules whose `train()` changes their weights."""
    for module in (m for m in net.modules() if type(m).train is not nn.Module.train):
        if "merged" in vars(module):
            # This is an adapter like loralib's, which merges its weights in eval(). Its own layers
            # would then not be called, so the merge is suppressed.
            vars(module)["train"] = partial(nn.Module.train, module)
            undo.callback(vars(module).pop, "train")
            continue
        # A change that `train()` undoes by arithmetic would leave a rounding error behind.
        for holder in (module, *module.children()):
            for parameter in holder.parameters(recurse=False):
                _put_back_later(parameter, undo)


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():  # Parents come first, since `train` recurses.
        if module.training != training:
            module.train(training)
        module.training = training


def _put_back_later(tensor: Tensor, undo: ExitStack) -> None:
    """Copies a tensor now, and has `undo` write the values back if they have changed."""
    if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return
    before, count = local(tensor.detach()).clone(), version(tensor)

    def put_back() -> None:
        # Writing through `data` keeps valid any graph that has saved the tensor.
        now = local(tensor.data)
        if now.layout != torch.strided or now.is_nested:  # These cannot be compared by value.
            if version(tensor) != count:
                tensor.detach().copy_(before)
        elif now.shape != before.shape:
            tensor.data = before
        elif not torch.equal(now, before):
            now.copy_(before)

    undo.callback(put_back)
