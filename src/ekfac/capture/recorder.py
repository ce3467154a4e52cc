"""Turning a net's forward calls into entries of the ledger."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ekfac.capture.autograd import hookable, in_backward
from ekfac.capture.calls import Call
from ekfac.capture.compiled import CompiledTap
from ekfac.capture.condenser import Condenser
from ekfac.capture.hooks import Hook
from ekfac.capture.ledger import Ledger
from ekfac.capture.likelihood import Sampler
from ekfac.distributed import is_sharded
from ekfac.layers.base import LinearMap
from ekfac.layers.block import Block
from ekfac.layers.discovery import DATA_PARALLEL

REENTRANT = (
    "likelihood= and fit() need a second backward pass, which reentrant checkpointing forbids: "
    "pass use_reentrant=False to checkpoint()"
)


class Recorder:
    """Owns the hooks of one preconditioner, and enters the calls that they report in a ledger.

    Args:
        sample: Makes a loss from the net's output, whose gradients the calls are given too.
    """

    def __init__(
        self,
        net: nn.Module,
        blocks: list[Block],
        ledger: Ledger,
        sample: Sampler | None,
        condenser: Condenser | None,
    ) -> None:
        self.closed = False
        self.recording: Collection[Block] = ()  # the blocks whose calls keep their tensors
        self._ledger, self._sample, self._condenser = ledger, sample, condenser
        self._compiled: list[tuple[Block, CompiledTap]] = []
        self._anchor = None
        if sample is not None:
            self._anchor = torch.zeros((), dtype=torch.float32, device="cpu", requires_grad=True)
        self._sampling = False
        self._remade: list[Call] = []  # by a compiled checkpoint, for the sampled loss
        self._edges: list[tuple[Call, GradientEdge | None, torch.Size]] | None = None
        self._handles: list[RemovableHandle] = []
        self._watched: dict[Block, tuple[Tensor, list[RemovableHandle]]] = {}
        self._hooks: list[Hook] = []
        taps_by_host: dict[nn.Module, list[_Tap]] = {}
        for block in blocks:
            for layer in block.layers + block.lookups if block.watched else ():
                taps_by_host.setdefault(layer.host, []).append(_Tap(self, block, layer))
        for host, taps in taps_by_host.items():
            layer, served = taps[0].layer, [tap.block for tap in taps]
            after, before = layer.hooks(taps)
            compiled = [CompiledTap(tap.layer, tap, self._anchor) for tap in taps]
            self._compiled += zip(served, compiled, strict=True)
            traced = layer.hooks(compiled)
            # First in line, before FSDP2 reshards the weight or a user's hook edits the output.
            if before is None:
                self._attach(host, None, Hook(after, served, layer, traced.after), first=True)
            else:
                opening = Hook(before, served, traced=traced.before)
                self._attach(host, opening, Hook(after, served, traced=traced.after), first=True)
        if sample is not None:
            collect = Hook(lambda *_: self.collect(), blocks)
            self._attach(net, collect, Hook(self._after_net, blocks), first=False)

    def _attach(self, module: nn.Module, before: Hook | None, after: Hook, first: bool) -> None:
        if before is not None:
            self._hooks.append(before)
            self._handles.append(module.register_forward_pre_hook(before))
        self._hooks.append(after)
        self._handles.append(
            module.register_forward_hook(
                after, prepend=first, with_kwargs=True, always_call=before is not None
            )
        )

    def plan(self, recording: Collection[Block], counting: bool) -> None:
        """Says which blocks keep their tensors, and whether the others count examples."""
        self.recording, self._remade = recording, []
        for hook in self._hooks:
            hook.plan(recording, counting)
        for block, tap in self._compiled:
            tap.keeps = block in recording

    def close(self) -> None:
        for _, handles in self._watched.values():
            self._handles += handles
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooks, self._watched, self._sample = [], [], {}, None
        self._compiled = []
        self._ledger.clear()
        self.closed = True

    def collect(self) -> None:
        """Starts to gather calls for `differentiate`."""
        self._edges = None if in_backward() else []

    def differentiate(self, loss: Tensor, retain_graph: bool) -> list[Call]:
        """Gives the gathered calls a loss's gradient as `sampled`, without touching `.grad`."""
        edges, self._edges = self._edges, None
        if not edges:
            return []
        inputs: list[Any] = [self._anchor if edge is None else edge for _, edge, _ in edges]
        self._sampling = True
        try:
            gradients = torch.autograd.grad(
                loss, inputs, retain_graph=retain_graph, allow_unused=True
            )
        except RuntimeError as error:
            if "reentrant" in str(error):
                raise RuntimeError(REENTRANT) from error
            raise
        finally:
            self._sampling = False
        reached = []
        for (call, edge, shape), gradient in zip(edges, gradients, strict=True):
            found = call.sampled if edge is None else gradient  # a compiled call was told
            if found is not None:
                call.sampled = found.reshape(shape)
                reached.append(call)
            else:
                call.sampled = loss.new_zeros(()).expand(shape)
        return reached

    def _after_net(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        sample = self._sample
        if output is None or sample is None or not self._edges:  # None if the forward pass raised
            self._edges = None
            return
        self._ledger.forget_cleared()
        device = self._edges[-1][0].block.weight.device
        self.differentiate(sample(output, device, len(self._ledger.passes)), retain_graph=True)

    def accepts(self, layer: LinearMap, module: nn.Module) -> bool:
        """Whether this call can end in `.grad`. Also keeps the ledger abreast of backward."""
        if module is not layer.host:  # a shallow copy shares the original's hooks
            if getattr(module, "_is_replica", False):
                raise RuntimeError(DATA_PARALLEL)
            return False
        self._follow_backward()
        return torch.is_grad_enabled()

    def _follow_backward(self) -> None:
        if not in_backward():
            self._ledger.abandon()
        elif not self._sampling:
            # Reentrant checkpointing is about to nest a backward pass inside this one.
            self._ledger.open()

    def record(self, block: Block, layer: LinearMap, x: Tensor, output: Tensor) -> Tensor:
        # What autograd did not compute may be a buffer that the loop refills before step().
        call = output.requires_grad and self._call(block, layer, x, output, x.grad_fn is None)
        if not call:
            return output
        output, receiver = hookable(output)
        receiver.register_hook(partial(self._receive, call, output.shape))
        if self._edges is not None and call.x is not None:
            self._edges.append((call, get_gradient_edge(receiver), output.shape))
        return output

    def record_compiled(
        self, block: Block, layer: LinearMap, x: Tensor, output: Tensor
    ) -> Callable[[Tensor], None] | None:
        if self.closed:
            return None
        self._follow_backward()
        if (call := self._call(block, layer, x, output, copy=True)) is None:
            return None
        if self._edges is not None and call.x is not None:
            self._edges.append((call, None, output.shape))
        elif self._sampling and call.x is not None:
            self._remade.append(call)
        elif in_backward():
            call = self._made_before(call)
        return partial(self._receive_compiled, call)

    def _made_before(self, call: Call) -> Call:
        """A compiled checkpoint makes its calls anew for each backward pass, unlike a plain one."""
        for twin in self._remade:
            if twin.layer is call.layer and torch.equal(twin.x, call.x):  # type: ignore[arg-type]
                self._remade.remove(twin)
                return twin
        return call

    def _call(
        self, block: Block, layer: LinearMap, x: Tensor, output: Tensor, copy: bool
    ) -> Call | None:
        weight, keeps = layer.weight, block in self.recording
        if not isinstance(weight, nn.Parameter) or block.objection:
            return None
        if keeps and not layer.is_plain(x, output):
            _refuse(block, layer)
            return None
        if is_sharded(weight):
            raise RuntimeError(
                f"layer {block.name!r} is tensor parallel, which is not supported: "
                "use DDP or FSDP2 (fully_shard), or name the layer in skip="
            )
        self._watch(block, weight)
        axis = layer.example_axis(x)
        call = Call(block, layer, layer.examples(x), 1 if axis is None else x.shape[axis])
        if keeps:
            call.keep(_kept(layer, x, output, copy))
            # Most calls that checkpointing makes again get no gradient.
            if self._condenser is not None and not in_backward():
                self._condenser.after_call(call, output)
        return call

    def _receive(self, call: Call, shape: torch.Size, gradient: Tensor | None) -> None:
        if gradient is None or self._sampling or self.closed:
            return
        backward = self._ledger.open()
        if call.x is not None:
            gradient = gradient.reshape(shape)
            # The first gradient to come is the head's, whose rows are needed.
            only = backward.final and call.gy is None and call.sampled is None
            if self._condenser is not None and only and backward.gradients:
                gradient = self._condenser.on_gradient(call, gradient)
        self._ledger.receive(call, gradient)

    def _receive_compiled(self, call: Call, gradient: Tensor) -> None:
        gradient = gradient if call.x is None else gradient.clone()
        if not self._sampling:
            self._receive(call, gradient.shape, gradient)
        elif call.x is not None:
            call.sampled = gradient

    def _watch(self, block: Block, weight: nn.Parameter) -> None:
        """Hooks the weight that the forward pass sees, which may be new since the last one."""
        watched, handles = self._watched.get(block, (None, []))
        if watched is weight:
            return
        for handle in handles:
            handle.remove()
        ledger = self._ledger

        def before_accumulating(gradient: Tensor) -> None:
            # A penalty on the weights alone would otherwise hide an earlier zero_grad.
            if ledger.passes:
                ledger.open()

        self._watched[block] = (
            weight,
            [
                weight.register_hook(before_accumulating),
                # Unlike the hook above, this one stays silent for autograd.grad.
                weight.register_post_accumulate_grad_hook(lambda _: ledger.reach(block)),
            ],
        )


@dataclass(frozen=True)
class _Tap:
    """The `Tap` through which one layer's hooks reach the recorder."""

    recorder: Recorder
    block: Block
    layer: LinearMap

    @property
    def in_use(self) -> bool:
        return self.block.objection is None

    @property
    def keeps(self) -> bool:
        return self.block in self.recorder.recording and self.in_use

    def accepts(self, module: nn.Module) -> bool:
        return self.recorder.accepts(self.layer, module)

    def record(self, x: Tensor, output: Tensor) -> Tensor:
        return self.recorder.record(self.block, self.layer, x, output)

    def refuse(self) -> None:
        _refuse(self.block, self.layer)

    def begin(self, x: Tensor, output: Tensor) -> Callable[[Tensor], None] | None:
        return self.recorder.record_compiled(self.block, self.layer, x, output)


def _refuse(block: Block, layer: LinearMap) -> None:
    if layer not in block.lookups:  # the head can do without its embedding
        block.refuse(f"{type(layer.host).__name__} is not a plain linear map of its weight")


@torch.no_grad()
def _kept(layer: LinearMap, x: Tensor, output: Tensor, copy: bool) -> Tensor:
    kept = layer.kept_input(x.detach())
    # Under autocast the layer multiplied a rounded copy, and x is free to be overwritten.
    return kept.to(output.dtype if kept.is_floating_point() else kept.dtype, copy=copy)
