"""The hooks on the net as a whole, as opposed to those on its layers."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor, nn

from ekfac._torch import in_backward, outside_transforms, unwrap_vmap
from ekfac.capture.batch_size import count_examples, takes_arguments, tensors_in
from ekfac.capture.checks import Findings, GraphWalk
from ekfac.capture.hooks import Attachment, Hook
from ekfac.capture.isolation import UNCOMPILED, restoring
from ekfac.layers.block import Block
from ekfac.options import Settings
from ekfac.statistics.calls import CallShapes, NetCall, Sizes


class ModelHooks:
    """Records the shapes of each call of the net, and runs the graph walk when it is needed.

    Args:
        admits: Returns whether a call of the net is to be recorded.
        on_start: It is called before each call with gradients, outside compiled graphs.
        on_end: It is given the arguments by name and the output, on steps that record. Giving it
            breaks a compiled graph.

    Attributes:
        findings: What the walks have found. While it is None, only embeddings need a walk.
        graph_walk: The walk that the layers' calls are added to. Until the net is first called as a
            whole, it is one that runs when the first backward pass starts.
    """

    def __init__(
        self,
        net: nn.Module,
        settings: Settings,
        admits: Callable[[nn.Module], bool],
        on_start: Callable[[], None],
        on_end: Callable[[Mapping[str, Any], Any], None] | None,
    ) -> None:
        self.findings: Findings | None = None
        self.graph_walk: GraphWalk | None = None
        self._admits = admits
        self._arguments: tuple[Any, Any] | None = None  # The arguments of the step's last call.
        self._is_hidden = False  # Whether a compiled graph has prevented a walk.
        self._settings, self._on_start, self._on_end = settings, on_start, on_end
        given = settings.examples
        self._count = given if callable(given) and takes_arguments(given) else None
        self._current, self._one_thread = NetCall(), ExitStack()
        self._compiled: tuple[Any, ...] | None = None  # The shapes of a compiled call.
        self._before = Hook(self._start, traced=None if on_end else _nothing)
        self._after = Hook(self._end, traced=None if on_end else self._leave_shapes)
        self._attachment, self._names = None, list[str]()
        if not isinstance(net, torch.jit.ScriptModule):
            self._names = list(inspect.signature(net.forward).parameters)
            self._attachment = Attachment(net, self._before, self._after, first=False)
        self.arm([], False)

    def arm(self, recording: list[Block], counting: bool) -> None:
        """Turns the hooks on or off for the coming step."""
        self._arguments, self._is_hidden = None, False
        self._one_thread.close()  # Ctrl-C in a forward pass skips `_end`.
        is_first = self.findings is not None and self._settings.likelihood is None
        self.graph_walk = GraphWalk(whole=False) if is_first and recording else None
        self._has_lookups = any(block.description.one_hot for block in recording)
        self._after.on = on = counting or bool(recording)
        self._before.on = on or self._on_end is None

    def close(self) -> None:
        if self._attachment is not None:
            self._attachment.remove()
        self._one_thread.close()
        self._on_start, self._on_end, self.graph_walk, self._arguments = _nothing, None, None, None

    def current(self) -> NetCall:
        """Returns the running call, after finishing the record of any compiled one before it."""
        if self._compiled is not None:
            self._current.shapes = CallShapes(*self._compiled)
            self._current, self._compiled = NetCall(), None
        return self._current

    def note_compiled_call(self) -> None:
        """Cancels the walk, which cannot see into a compiled graph."""
        self.graph_walk, self._is_hidden = None, True

    def before_backward(self) -> None:
        """Walks from the recorded calls, if the net was called in parts, as under Lightning."""
        self.current()
        if self.graph_walk is not None and not self.graph_walk.whole:
            graph_walk, self.graph_walk = self.graph_walk, None
            if self.findings is not None and graph_walk.calls and not self.findings.differentiated:
                self._walk(graph_walk, graph_walk.call_nodes, self.findings)

    def walk_uncompiled(self, net: nn.Module, device: torch.device) -> None:
        """Calls the net once more without compilation, since a compiled graph cannot be walked."""
        if not self._is_hidden or self._arguments is None:
            return
        (args, kwargs), on_end, self._on_end = self._arguments, self._on_end, None
        try:
            with UNCOMPILED, restoring(net, device):
                _call_for_its_graph(net, args, kwargs, device)
        finally:
            self._on_end, self._arguments, self._is_hidden = on_end, None, False

    def _by_name(self, args: Any, kwargs: Any) -> Mapping[str, Any]:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return {**args[0], **kwargs}
        return dict(zip(self._names, args, strict=False)) | kwargs

    def _start(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        """Begins a new `NetCall`, and a walk if one is needed."""
        if not torch.is_grad_enabled() or in_backward() or not self._admits(module):
            return
        self._on_start()
        self.current()
        self._current = NetCall()
        wanted = self._has_lookups or (self.findings is not None and self._after.on)
        self.graph_walk = GraphWalk(whole=True) if wanted else None
        if wanted:
            # The walk recognises this call's nodes by their numbers, which autograd counts
            # separately in each thread. If the net takes a derivative itself, those nodes must not
            # be made in the device's thread.
            self._one_thread.enter_context(torch.autograd.set_multithreading_enabled(False))

    def _leave_shapes(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """Stands in for `_end` in a compiled graph, where it can only store plain values."""
        self._arguments = args, kwargs
        self._compiled = self._shapes(args, kwargs, output, lambda tensor: tuple(tensor.shape))

    def _shapes(
        self, args: Any, kwargs: Any, output: Any, sizes_of: Callable[[Tensor], Sizes]
    ) -> tuple[Any, ...]:
        """Returns the fields of `CallShapes`."""
        inputs = [sizes_of(tensor) for tensor in tensors_in((args, kwargs))]
        outputs = [sizes_of(tensor) for tensor in tensors_in(output)]
        outputs = [sizes for sizes in outputs if sizes not in ((), (1,))]  # Scalars are losses.
        # A list of images has the batch size as its length. Their first axes are channels.
        lists = (each for each in (*args, *kwargs.values()) if isinstance(each, list | tuple))
        inputs += [(len(each),) for each in lists if outputs and (len(each),) == outputs[0][:1]]
        given = None if self._count is None else self._count(*args, **kwargs)
        return tuple(sizes for sizes in inputs if sizes), outputs[0] if outputs else (), given

    def _end(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """Finishes the `NetCall`, runs the walk, and calls `on_end`."""
        # Such a call may come from another thread, and must not disturb this one's state.
        if not (torch.is_grad_enabled() and self._admits(module)):
            return
        self._one_thread.close()
        self._arguments = (args, kwargs) if self._is_hidden else None
        graph_walk, self.graph_walk = self.graph_walk, None
        if output is not None:  # It is None if the forward pass raised.
            self.current().shapes = CallShapes(*self._shapes(args, kwargs, output, _whole_sizes))
        self._current = NetCall()
        with outside_transforms():
            if graph_walk is not None and graph_walk.calls:
                outputs = filter(None, map(unwrap_vmap, tensors_in(output)))
                ends = [tensor.grad_fn for tensor, _ in outputs]
                self._walk(graph_walk, ends, self.findings or Findings())
            if self._on_end is not None:
                self._on_end(self._by_name(args, kwargs), output)

    def _walk(self, graph_walk: GraphWalk, ends: list[Any], findings: Findings) -> None:
        examples = count_examples(graph_walk.calls, self._settings).examples if ends else 0
        axis, may_spread = int(not self._settings.batch_first), not self._is_hidden
        direct, broadcast = graph_walk.walk(ends, examples, axis, may_spread)
        findings.direct |= direct
        findings.broadcast |= broadcast


@torch.enable_grad()
def _call_for_its_graph(net: nn.Module, args: Any, kwargs: Any, device: torch.device) -> None:
    """Calls the net. If that fails, it tries again under autocast, as the user may have."""
    for casts in (False, True):
        with suppress(Exception), torch.autocast(device.type, enabled=casts):
            net(*args, **kwargs)
            return


def _nothing(*arguments: Any) -> None:
    pass


def _whole_sizes(tensor: Tensor) -> Sizes:
    """Returns a tensor's shape, with any axes that `vmap` hides in front."""
    if tensor.is_nested:
        return (tensor.size(0), 1)
    whole, axes = unwrap_vmap(tensor) or (tensor, [])
    return (*(whole.shape[axis] for axis in axes), *tensor.shape)
