"""Running a net for our own ends, and leaving it as it was found."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ekfac._torch import buffers_of, modules_of, version
from ekfac.distributed.shards import local
from ekfac.runtime import ProcessWide

# Compiled graphs would not see hooks that are new, and hide their own operations.
UNCOMPILED = ProcessWide(partial(torch.compiler.set_stance, "force_eager"))


@contextmanager
def restoring(net: nn.Module, device: torch.device) -> Iterator[None]:
    """Later calls of the net give what they would have given without those inside."""
    with _same_random_state(device), same_buffers(modules_of(net)), _same_attributes(net):
        yield


def _same_random_state(device: torch.device) -> AbstractContextManager[None]:
    if device.type in ("cpu", "meta"):
        return torch.random.fork_rng([])
    return torch.random.fork_rng([device], device_type=device.type)


@contextmanager
def same_buffers(modules: list[nn.Module]) -> Iterator[None]:
    with ExitStack() as undo:
        for module, name, buffer in buffers_of(modules):
            undo.callback(setattr, module, name, buffer)
            _put_back_later(buffer, undo)
        yield


@contextmanager
def _same_attributes(net: nn.Module) -> Iterator[None]:
    """Such as the state that a recurrent net carries from call to call."""
    with ExitStack() as undo:
        for module in modules_of(net):
            undo.callback(vars(module).update, dict(vars(module)))
        yield


@contextmanager
def eval_mode(modules: list[nn.Module]) -> Iterator[None]:
    """Takes what `modules_of` gives for a net, and gives each its own mode back afterwards."""
    net, modes = modules[0], {module: module.training for module in modules}
    with ExitStack() as undo:
        if any(modes.values()):
            _prepare_overrides(net, undo)
            undo.callback(_set_modes, modes)
            net.eval()
        for recurrent in (module for module in modes if isinstance(module, nn.RNNBase)):
            # cuDNN refuses their backward pass in eval().
            undo.callback(vars(recurrent).update, training=False, dropout=recurrent.dropout)
            recurrent.training, recurrent.dropout = True, 0.0
        yield


def _prepare_overrides(net: nn.Module, undo: ExitStack) -> None:
    """For modules that do work in `train()`."""
    for module in (m for m in net.modules() if type(m).train is not nn.Module.train):
        if "merged" in vars(module):
            # An adapter of loralib's kind. Once merged, its own layers would not be called.
            vars(module)["train"] = partial(nn.Module.train, module)
            undo.callback(vars(module).pop, "train")
            continue
        # Work that is undone by arithmetic would leave its rounding behind.
        for holder in (module, *module.children()):
            for parameter in holder.parameters(recurse=False):
                _put_back_later(parameter, undo)


def _set_modes(modes: dict[nn.Module, bool]) -> None:
    for module, training in modes.items():  # parents first, since each call reaches the children
        if module.training != training:
            module.train(training)
        module.training = training


def _put_back_later(tensor: Tensor, undo: ExitStack) -> None:
    if is_lazy(tensor) or tensor.is_meta or tensor.is_inference():
        return
    before, count = local(tensor.detach()).clone(), version(tensor)

    def put_back() -> None:
        # Through `data`, so that a graph that has saved the tensor stays valid.
        now = local(tensor.data)
        if now.layout != torch.strided or now.is_nested:  # these cannot be compared
            if version(tensor) != count:
                tensor.detach().copy_(before)
        elif now.shape != before.shape:
            tensor.data = before
        elif not torch.equal(now, before):
            now.copy_(before)

    undo.callback(put_back)
