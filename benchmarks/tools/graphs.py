"""A stand-in for a CUDA graph, on any device.

As the real one does, it runs no Python on a replay, keeps every number as it was at the capture,
reads and writes the same memory each time, and refuses to read anything back.
"""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks.tools.counting import Counter


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.before = [], {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        # Aliases, since the tensors themselves may be given other memory later.
        given = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        for storage in (tensor.untyped_storage() for tensor in tensors_in(given)):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **kwargs or {})
        if not function.is_view and function.namespace == "aten":
            self.operators.append((function, given, [t.detach() for t in tensors_in(result)]))
        return result

    @torch.no_grad()
    def replay(self):
        for function, (args, kwargs), places in self.operators:
            for place, new in zip(places, tensors_in(function(*args, **kwargs)), strict=True):
                if place.data_ptr() != new.data_ptr():
                    place.copy_(new)


def tensors_in(nested):
    return list(filter(torch.is_tensor, tree_leaves(nested)))


@contextmanager
def capture(graph, device="cpu"):
    """As with `torch.cuda.graph`, nothing has changed afterwards."""
    with (
        mock.patch("torch.cuda.is_initialized", return_value=True),
        mock.patch("torch.cuda.is_current_stream_capturing", return_value=True),
        Counter(device) as counter,
        graph,
    ):
        yield
    assert not counter.waits
    for storage, contents in graph.before.values():
        storage.copy_(contents)


def cuda_graphs_on(device):
    """Returns a context in which code that is written for CUDA graphs runs on this device."""
    if device.type == "cuda":
        return nullcontext()
    stand_ins = {"CUDAGraph": Graph, "graph": partial(capture, device=device.type)}
    idle = dict.fromkeys(("Stream", "synchronize"), lambda: None)
    return mock.patch.multiple(torch.cuda, stream=nullcontext, **stand_ins, **idle)
