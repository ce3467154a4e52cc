"""Exact counts of what a program would ask of an accelerator. They work on the meta device."""

import weakref
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

# CUDA has to finish its work before these return.
WAITING = ("_local_scalar_dense", "_linalg_eigh", "equal", "nonzero", "_unique2", "bincount")
NO_KERNEL = (
    "empty",
    "new_empty",
    "_record_function",
    "_unsafe_view",
    "lift_fresh",
    "promote_types",
)


class Counter(TorchDispatchMode):
    """Counts the kernels, the waits and the bytes of tensors on one type of device.

    A foreach operator is one kernel. On the meta device, checks pass and numbers read as zero.
    """

    def __init__(self, device="meta"):
        super().__init__()
        self.device, self.kernels, self.waits = device, 0, 0
        self.bytes, self.peak, self._seen = 0, 0, set()
        tolist = torch.Tensor.tolist

        def counted(tensor):
            if tensor.device.type == self.device:
                self.waits += 1
            with torch._C._DisableTorchDispatch():
                return tolist(torch.zeros_like(tensor, device="cpu") if tensor.is_meta else tensor)

        self._patch = mock.patch.object(torch.Tensor, "tolist", counted)

    def __enter__(self):
        self._patch.start()
        return super().__enter__()

    def __exit__(self, *exception):
        self._patch.stop()
        return super().__exit__(*exception)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.overloadpacket.__name__, kwargs or {}
        if name == "_local_scalar_dense" and args[0].is_meta:
            result = True if args[0].dtype == torch.bool else 0.0
        else:
            result = function(*args, **kwargs)
        if self._ours((args, result)):
            self.waits += name in WAITING
            self.kernels += not (function.is_view or name.startswith(NO_KERNEL))
        for tensor in self._ours(result):
            self._hold(tensor.untyped_storage())
        return result

    def _ours(self, nested):
        return [
            t for t in tree_leaves(nested) if torch.is_tensor(t) and t.device.type == self.device
        ]

    def _hold(self, storage):
        if id(storage) not in self._seen:
            self._seen.add(id(storage))
            self.bytes += storage.nbytes()
            self.peak = max(self.peak, self.bytes)
            weakref.finalize(storage, self._release, id(storage), storage.nbytes())

    def _release(self, key, size):
        self._seen.remove(key)
        self.bytes -= size


class Graphs:
    """A backend for torch.compile that counts the graphs that are run."""

    def __init__(self):
        self.runs = 0

    def __call__(self, graph, examples):
        def run(*arguments):
            self.runs += 1
            return graph(*arguments)

        return run
