"""The `Recorder`, which turns each forward call of a layer into a `Call` with a gradient hook."""

import threading
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ekfac._torch import (
    hookable,
    in_backward,
    is_data_parallel_replica,
    output_shape,
    outside_transforms,
    renew_hooks,
    unwrap_vmap,
)
from ekfac.capture.accumulator import GramAccumulator
from ekfac.capture.hooks import Attachment, CompiledHook, Hook
from ekfac.capture.isolation import reserving_thread
from ekfac.capture.meaning import Head
from ekfac.capture.model_hooks import ModelHooks
from ekfac.capture.pass_log import PassLog
from ekfac.capture.sampled_fisher import Sampler
from ekfac.capture.side_pass import Destination, SidePass
from ekfac.distributed.shards import is_sharded
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block
from ekfac.layers.discovery import DATA_PARALLEL
from ekfac.options import Settings
from ekfac.runtime import is_capturing, outside_graphs
from ekfac.statistics.calls import Call


class Recorder:
    """Owns one collector's hooks, and enters the calls that they report in its log.

    Args:
        sampler: If given, it draws targets after each call of the net, and the calls get the
            gradients of those too.
        on_start: It is called before the net is, and may `attach` other blocks.

    Attributes:
        recording: The blocks whose calls keep their tensors.
        is_examining: Whether it belongs to a curvature tool, which has reserved the net.
    """

    def __init__(
        self,
        net: nn.Module,
        settings: Settings,
        log: PassLog,
        sampler: Sampler | None,
        accumulator: GramAccumulator,
        on_start: Callable[[], None],
    ) -> None:
        self.closed = self.is_examining = False
        self.recording: Collection[Block] = ()
        self.side_pass = SidePass()
        self._log, self._sampler, self._accumulator = log, sampler, accumulator
        self._on_start = on_start
        self._remade: list[Call] = []  # Calls that a compiled checkpoint recomputed in a side pass.
        self._attachments: list[Attachment] = []
        self._hooks: list[tuple[list[Block], Hook]] = []
        self._compiled: list[tuple[Block, CompiledHook]] = []
        self._watched: dict[Block, tuple[dict[str, Any], list[RemovableHandle]]] = {}
        on_end = None if sampler is None else self._sample
        self.model_hooks = ModelHooks(net, settings, self._admits, self._start_net, on_end)

    def attach(self, blocks: list[Block]) -> None:
        """Puts hooks on these blocks' layers, and removes all earlier ones."""
        for attachment in self._attachments:
            attachment.remove()
        for block in self._watched.keys() - blocks:
            self._unwatch(block)
        self._attachments, self._hooks, self._compiled = [], [], []
        by_host: dict[nn.Module, list[_PlainHook]] = {}
        for block in () if self.closed else blocks:
            for layer in block.layers + block.lookups if block.watched else ():
                by_host.setdefault(layer.host, []).append(_PlainHook(self, block, layer))
        anchor = None if self._sampler is None else self.side_pass.anchor
        for host, hooks in by_host.items():
            layer, served = hooks[0].layer, [hook.block for hook in hooks]
            compiled = [CompiledHook(hook.layer, hook, anchor) for hook in hooks]
            plain, traced = layer.host_hooks(hooks), layer.host_hooks(compiled)
            before = plain.before and Hook(plain.before, traced=traced.before)
            after = Hook(plain.after, None if before else layer, traced.after)
            # The hook runs first, before FSDP2 reshards the weight or a user's hook edits the
            # output.
            self._attachments.append(Attachment(host, before, after, first=True))
            self._hooks += [(served, hook) for hook in (before, after) if hook]
            self._compiled += zip(served, compiled, strict=True)

    def arm(self, recording: Collection[Block], counting: bool) -> None:
        """Sets which blocks keep their tensors, and whether the others count examples."""
        self.recording, self._remade = recording, []
        for blocks, hook in self._hooks:
            hook.on = counting or any(block in recording for block in blocks)
        for block, compiled in self._compiled:
            compiled.keeps = block in recording
        self.model_hooks.arm([block for block in recording if not block.skip_reason], counting)

    def close(self) -> None:
        self.closed, self._sampler = True, None
        self.attach([])
        self.model_hooks.close()
        self._log.clear()

    def _admits(self, module: nn.Module) -> bool:
        """Returns whether to record this call. A reserved net is recorded only for its reserver."""
        if (thread := reserving_thread(module)) is None or not self.is_examining:
            return thread is None
        # On an accelerator, checkpointing recomputes calls in autograd's own thread.
        return thread == threading.get_ident() or (self.side_pass.running and in_backward())

    def _start_net(self) -> None:
        self._on_start()
        if self._sampler is not None:
            self.side_pass.gather()

    def _sample(self, arguments: Mapping[str, Any], output: Any) -> None:
        """Draws targets for the net's output, and sends their gradients to this pass's calls."""
        destinations = self.side_pass.take()
        if output is None or self._sampler is None or not destinations:
            return
        self._log.forget_cleared()
        last = destinations[-1]

        def head_of(values: Tensor) -> Head | None:
            # Under FSDP2, a backward pass that only this rank makes would hang.
            backward = partial(self.side_pass.gradients, values, [last.edge])
            is_alone = not is_sharded(last.call.block.weight)
            return Head(last, values, lambda seed: backward(seed)[0]) if is_alone else None

        device = last.call.block.device
        with self._sampler.draw(arguments, output, head_of, device, self._log) as seed:
            self.side_pass.differentiate(destinations, [seed], retain_graph=True)

    def accepts(self, block: Block, layer: LinearMap, module: nn.Module) -> bool:
        """Returns whether this call can contribute to `.grad`."""
        if module is not layer.host:  # A shallow copy of a module shares its hooks.
            if is_data_parallel_replica(module):
                raise RuntimeError(DATA_PARALLEL)
            return False
        if not self._admits(module):
            return False
        self._follow_backward()
        return torch.is_grad_enabled() and not is_capturing()

    def _follow_backward(self) -> None:
        if in_backward() and not self.side_pass.running:
            # Reentrant checkpointing is about to nest a backward pass inside this one.
            self._log.open()

    def record(self, block: Block, layer: LinearMap, x: Tensor, output: Tensor) -> Tensor:
        """Makes a `Call`, hooks its output, and returns the output that the net goes on with."""
        if not isinstance(layer.weight, nn.Parameter) or block.skip_reason:
            return output
        if (plain := plain_call(layer, x, output)) is None:
            self._note_derivative(block)
            return output
        receiver, arrange = plain.receiver, plain.arrange
        with outside_transforms():
            if not receiver.requires_grad:
                return output
            dense = arrange(receiver.detach())
            # An input without a `grad_fn` is copied, since it may be a buffer that the loop refills
            # before step().
            if (call := self._call(block, layer, plain.x, dense, x.grad_fn is None)) is None:
                return output
            call.is_remade = in_backward()
            self._after_call(call, dense, is_compiled=False)
            hook = receiver.register_hook(partial(self._receive, call, arrange))
            if call.x is not None and (gathered := self.side_pass.gathered) is not None:
                edge = get_gradient_edge(receiver)
                if self.side_pass.keeps_graph and plain.x.requires_grad:
                    call.keep(layer.kept_input(plain.x.to(output.device)))
                gathered.append(Destination(call, edge, arrange, dense.shape))
            if call.x is not None and (graph_walk := self.model_hooks.graph_walk) is not None:
                graph_walk.add(call, plain.source, receiver, partial(self._redirect, call, hook))
        return plain.handed_on

    def _redirect(self, call: Call, hook: RemovableHandle, node: Node) -> None:
        """Takes a call's gradient from `node` in place of its own output. See `GraphWalk`."""
        hook.remove()
        node.register_prehook(lambda gradients: self._receive(call, _as_it_is, gradients[0]))
        place = Destination(call, GradientEdge(node, 0), _as_it_is, torch.Size(output_shape(node)))
        if (gathered := self.side_pass.gathered) is not None:
            gathered[:] = [place if old.call is call else old for old in gathered]

    def record_compiled(
        self, block: Block, layer: LinearMap, x: Tensor, output: Tensor
    ) -> Callable[[Tensor], None] | None:
        """Makes a `Call` for a compiled graph, and returns the receiver of its gradient."""
        if self.closed or not isinstance(layer.weight, nn.Parameter) or block.skip_reason:
            return None
        if is_capturing():
            return None
        self._follow_backward()
        self.model_hooks.note_compiled_call()
        if (call := self._call(block, layer, x, output, copy=True)) is None:
            return None
        self._after_call(call, output, is_compiled=True)
        if self.side_pass.gathered is not None and call.x is not None:
            self.side_pass.gathered.append(Destination(call, None, _as_it_is, output.shape))
        elif self.side_pass.running and call.x is not None:
            self._remade.append(call)
        elif in_backward():
            call = self._made_before(call)
        return partial(self._receive_compiled, call)

    def _made_before(self, call: Call) -> Call:
        """Returns the same call from the side pass, which has its sampled gradient, or this one.

        Unlike an eager checkpoint, a compiled one reports its calls anew in each backward pass.
        """
        for twin in self._remade:
            if twin.layer is call.layer and torch.equal(twin.x, call.x):  # type: ignore[arg-type]
                self._remade.remove(twin)
                return twin
        return call

    def _call(
        self, block: Block, layer: LinearMap, x: Tensor, output: Tensor, copy: bool
    ) -> Call | None:
        """Returns a new call, or None if the layer has turned out not to be a linear map."""
        keeps = block in self.recording
        if keeps and x.device != output.device:  # A `device_map` moves it inside the call.
            x = x.to(output.device)
        if keeps and not layer.is_plain(x, output):
            _give_up(block, layer)
            return None
        if is_sharded(layer.weight):
            raise RuntimeError(
                f"layer {block.name!r} is tensor parallel, which only AutoKFAC supports: "
                "use DDP or FSDP2 (fully_shard), or name the layer in skip="
            )
        self._watch(block, layer.weight)
        call = Call.of(block, layer, self.model_hooks.current(), x)
        if keeps:
            call.keep(_kept(layer, x, output, copy))
        return call

    def _after_call(self, call: Call, output: Tensor, is_compiled: bool) -> None:
        if self._accumulator.early and call.x is not None:
            self._accumulator.after_call(call, output, is_compiled)

    def _note_derivative(self, block: Block) -> None:
        if self.model_hooks.findings is not None:
            self.model_hooks.findings.differentiated.add(block)

    def _receive(
        self, call: Call, arrange: Callable[[Tensor], Tensor], gradient: Tensor | None
    ) -> None:
        """Passes a call's output gradient on to the log."""
        if gradient is None or self.side_pass.running or self.closed:
            return
        if torch.is_grad_enabled():  # The backward pass has create_graph=True.
            self._note_derivative(call.block)
        if torch.func.debug_unwrap(gradient) is not gradient:  # It is a batch of gradients.
            return
        with self._log.lock:
            self.model_hooks.before_backward()
            backward = self._log.open()
            if call.recall is not None:
                call.keep(call.recall())
                call.recall = None
            if call.x is not None:
                gradient = arrange(gradient.detach())
                # The first gradient to arrive is the head's, which stays whole for the checks.
                only = backward.final and call.gy is None and call.sampled is None
                if self._accumulator.early and only and backward.gradients:
                    gradient = self._accumulator.on_gradient(call, gradient)
            self._log.receive(call, gradient)

    def _receive_compiled(self, call: Call, gradient: Tensor) -> None:
        gradient = gradient if call.x is None else gradient.clone()
        if not self.side_pass.running:
            self._receive(call, _as_it_is, gradient)
        elif call.x is not None:
            call.sampled = gradient

    def _watch(self, block: Block, weight: nn.Parameter) -> None:
        """Hooks the weight that the forward pass sees, which may be new since the last one."""
        # This compares `__dict__`, since `swap_tensors` changes that but not the identity.
        if block in self._watched and self._watched[block][0] is vars(weight):
            return
        self._unwatch(block)
        log = self._log

        def before_accumulating(gradient: Tensor) -> None:
            # A penalty on the weights alone would otherwise hide an earlier zero_grad.
            if log.passes:
                log.open()

        self._watched[block] = (
            vars(weight),
            [
                weight.register_hook(before_accumulating),
                # Unlike the hook above, this one stays silent for autograd.grad.
                weight.register_post_accumulate_grad_hook(lambda _: log.reach(block)),
            ],
        )
        renew_hooks(weight)

    def _unwatch(self, block: Block) -> None:
        for handle in self._watched.pop(block, (None, []))[1]:
            handle.remove()


@dataclass(frozen=True)
class _PlainHook:
    """The `LayerHook` through which one layer reports to the recorder, outside compiled graphs."""

    recorder: Recorder
    block: Block
    layer: LinearMap

    @property
    def in_use(self) -> bool:
        return self.block.skip_reason is None

    @property
    def keeps(self) -> bool:
        return self.block in self.recorder.recording and self.in_use

    def accepts(self, module: nn.Module) -> bool:
        return self.recorder.accepts(self.block, self.layer, module)

    @outside_graphs  # Older compilers would trace into it from attention's interception.
    def record(self, x: Tensor, output: Tensor) -> Tensor:
        return self.recorder.record(self.block, self.layer, x, output)

    def give_up(self) -> None:
        _give_up(self.block, self.layer)

    def begin(self, x: Tensor, output: Tensor) -> Callable[[Tensor], None] | None:
        return self.recorder.record_compiled(self.block, self.layer, x, output)


def _as_it_is(gradient: Tensor) -> Tensor:
    return gradient


def _give_up(block: Block, layer: LinearMap) -> None:
    if layer not in block.lookups:  # A head is still right without its tied embedding.
        block.give_up(f"{type(layer.host).__name__} is not a plain linear map of its weight")


@torch.no_grad()
def _kept(layer: LinearMap, x: Tensor, output: Tensor, copy: bool) -> Tensor:
    """Returns the input to keep until the step: detached, dense, and in the output's dtype."""
    kept = layer.kept_input(x.detach().to_dense())
    # Under autocast the layer multiplied a rounded copy of `x`, and the user may overwrite `x`.
    return kept.to(output.dtype if kept.is_floating_point() else kept.dtype, copy=copy)


# Calls under vmap, and on nested tensors


class PlainCall(NamedTuple):
    """A call under `vmap` or on nested tensors, rewritten as one on ordinary tensors."""

    x: Tensor
    handed_on: Tensor  # This is the output that the net must go on with.
    receiver: Tensor  # Hooks on this tensor get the output's gradient.
    # It gives the receiver, or its gradient, the ordinary shape.
    arrange: Callable[[Tensor], Tensor]
    source: Tensor  # This is the input as it appears in the autograd graph.


def plain_call(layer: LinearMap, x: Tensor, output: Tensor) -> PlainCall | None:
    """Returns the call in ordinary form, or None if `torch.func` is differentiating it."""
    behind_x, behind_output = unwrap_vmap(x), unwrap_vmap(output)
    if behind_x is None or behind_output is None:
        return None
    if behind_x[1] and behind_output[1]:
        output = output.clone()  # A view could lose its hook.
        behind_output = unwrap_vmap(output)
        assert behind_output is not None
        (source, x_axes), (receiver, axes) = behind_x, behind_output
        axis = layer.example_axis(x), layer.example_axis(_mapped_first(source, x_axes))
        arrange = partial(_as_batch, layer, *axis)
        return PlainCall(arrange(x_axes, source), output, receiver, partial(arrange, axes), source)
    output, receiver = hookable(output)
    if output.is_nested:
        return PlainCall(_rows(x.detach()), output, receiver, _rows, x)
    return PlainCall(x, output, receiver, partial(torch.reshape, shape=output.shape), x)


def _rows(nested: Tensor) -> Tensor:
    return torch.cat(nested.unbind())


def _mapped_first(tensor: Tensor, axes: list[int]) -> Tensor:
    return tensor.movedim(axes, list(range(len(axes))))


def _as_batch(
    layer: LinearMap, inner: int | None, outer: int | None, axes: list[int], tensor: Tensor
) -> Tensor:
    """Moves the mapped `axes` to the example axis.

    `inner` and `outer` are the layer's example axes without and with the mapped ones.
    """
    tensor = _mapped_first(tensor, axes)
    if layer.description.on_last_axis and outer is not None:
        return tensor.movedim(0, outer)
    tensor = tensor.flatten(0, len(axes) - 1)
    return tensor if inner is None else tensor.movedim(0, inner).flatten(inner, inner + 1)
