"""Exact counts of what a program would ask of an accelerator. They work on the meta device."""

import cProfile
import pstats
import traceback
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


def launches(arguments):
    """Of a foreach operator: one if each list has one dtype, and the lists' strides agree."""
    lists = [a for a in arguments if isinstance(a, list | tuple) and a and torch.is_tensor(a[0])]

    def form(tensor):
        return [axis for axis in zip(tensor.shape, tensor.stride(), strict=True) if axis[0] > 1]

    is_fast = all(len({t.dtype for t in each}) == 1 for each in lists) and all(
        list(map(form, each)) == list(map(form, lists[0])) for each in lists
    )
    return 1 if is_fast else len(lists[0])


def is_placeholder():
    """Whether the library is making a shape without memory, which it does on the meta device."""
    return any(frame.f_code.co_name == "_hollow" for frame, _ in traceback.walk_stack(None))


def python_calls(work):
    profile = cProfile.Profile()
    profile.runcall(work)
    return pstats.Stats(profile).total_calls


class Counter(TorchDispatchMode):
    """Counts the kernels, the waits and the bytes of tensors on one type of device.

    A foreach operator is one kernel, unless its lists are such that CUDA would loop over them. On
    the meta device, checks pass and numbers read as zero.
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
        if torch.is_inference_mode_enabled():
            # Composite operators such as `to` then arrive whole, and would hide their kernels.
            TorchDispatchMode.__enter__(self)
            try:
                if (result := function.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        if name == "_local_scalar_dense" and args[0].is_meta:
            result = True if args[0].dtype == torch.bool else 0.0
        elif name == "geqrf" and args[0].is_meta:  # torch has no meta kernel for it.
            result = torch.empty_like(args[0]), torch.empty_like(args[0][:, 0])
        else:
            result = function(*args, **kwargs)
        if self._ours((args, result)):
            self.waits += name in WAITING
            if not (function.is_view or name.startswith(NO_KERNEL)):
                self.kernels += launches(args) if name.startswith("_foreach") else 1
        for storage in (tensor.untyped_storage() for tensor in self._ours(result)):
            self._hold(storage, 0 if name == "empty" and is_placeholder() else storage.nbytes())
        return result

    def _ours(self, nested):
        return [
            t for t in tree_leaves(nested) if torch.is_tensor(t) and t.device.type == self.device
        ]

    def _hold(self, storage, size):
        if id(storage) not in self._seen:
            self._seen.add(id(storage))
            self.bytes += size
            self.peak = max(self.peak, self.bytes)
            weakref.finalize(storage, self._release, id(storage), size)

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
