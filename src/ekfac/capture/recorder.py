"""Turning a net's forward calls into entries of the ledger."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.utils.hooks import RemovableHandle

from ekfac.block import Block
from ekfac.capture import attention
from ekfac.capture.autograd import hookable, in_backward, version
from ekfac.capture.hooks import Hook
from ekfac.capture.ledger import Call, Ledger
from ekfac.discovery import DATA_PARALLEL
from ekfac.distributed import is_sharded, managed_by_fsdp2
from ekfac.layers.attention import Projection
from ekfac.layers.base import Layer
from ekfac.likelihood import Sampler

REENTRANT = (
    "likelihood= and fit() need a second backward pass, which reentrant checkpointing forbids: "
    "pass use_reentrant=False to checkpoint()"
)


class Recorder:
    """Owns the hooks of one preconditioner.

    Args:
        sample: Makes a loss from the net's output, whose gradients the calls are given too.
    """

    def __init__(self, net: nn.Module, blocks: list[Block], sample: Sampler | None = None) -> None:
        self.ledger = Ledger()
        self.closed = False
        self._recording: Collection[Block] = ()
        self._sample = sample
        self._sampling = False
        self._edges: list[tuple[Call, GradientEdge, torch.Size]] | None = None
        self._handles: list[RemovableHandle] = []
        self._watched: dict[Block, tuple[Tensor, list[RemovableHandle]]] = {}
        self._hooks: list[tuple[Hook, list[Block]]] = []
        attentions: dict[nn.Module, dict[str, tuple[Block, Layer]]] = {}
        for block in blocks:
            for layer in block.layers + block.lookups:
                if isinstance(layer, Projection):
                    attentions.setdefault(layer._host, {})[layer.role] = block, layer
                else:
                    body = partial(self._after_layer, block, layer)
                    self._hook_after(layer.module, body, [block], layer._weight_name)
        for module, parts in attentions.items():
            served = [block for block, _ in parts.values()]
            self._hook_before(module, partial(self._before_attention, parts), served)
            self._hook_after(module, partial(self._after_attention, parts), served)
        if sample is not None:
            self._hook_before(net, lambda *_: self.collect(), blocks)
            self._hook_after(net, self._after_net, blocks, first=False)

    def _hook_before(self, module: nn.Module, body: Any, blocks: list[Block]) -> None:
        hook = Hook(body, module)
        self._hooks.append((hook, blocks))
        self._handles.append(module.register_forward_pre_hook(hook))

    def _hook_after(
        self,
        module: nn.Module,
        body: Any,
        blocks: list[Block],
        weight_name: str = "",
        first: bool = True,
    ) -> None:
        hook = Hook(body, module, weight_name)
        self._hooks.append((hook, blocks))
        # First in line, before FSDP2 reshards the weight or a user's hook edits the output.
        self._handles.append(
            module.register_forward_hook(
                hook, prepend=first, with_kwargs=True, always_call=not weight_name
            )
        )

    def plan(self, recording: Collection[Block], counting: bool) -> None:
        """Says which blocks keep their tensors, and whether the others count examples."""
        self._recording = recording
        for hook, blocks in self._hooks:
            hook.on = counting or any(block in recording for block in blocks)

    def close(self) -> None:
        for _, handles in self._watched.values():
            self._handles += handles
        for handle in self._handles:
            handle.remove()
        self._handles, self._hooks, self._watched, self._sample = [], [], {}, None
        self.ledger.clear()
        self.closed = True

    def collect(self) -> None:
        """Starts to gather calls for `differentiate`."""
        self._edges = None if in_backward() else []

    def differentiate(self, loss: Tensor, retain_graph: bool) -> list[Call]:
        """Gives the gathered calls a loss's gradient as `sampled`, without touching `.grad`."""
        edges, self._edges = self._edges, None
        if not edges:
            return []
        self._sampling = True
        try:
            gradients = torch.autograd.grad(
                loss, [edge for _, edge, _ in edges], retain_graph=retain_graph, allow_unused=True
            )
        except RuntimeError as error:
            if "reentrant" in str(error):
                raise RuntimeError(REENTRANT) from error
            raise
        finally:
            self._sampling = False
        reached = []
        for (call, _, shape), gradient in zip(edges, gradients, strict=True):
            if gradient is not None:
                call.sampled = gradient.reshape(shape)
                reached.append(call)
            else:
                call.sampled = loss.new_zeros(()).expand(shape)
        return reached

    def _after_net(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        sample = self._sample
        if output is None or sample is None or not self._edges:  # None if the forward pass raised
            self._edges = None
            return
        self.ledger.forget_cleared()
        device = self._edges[-1][0].block.weight.device
        self.differentiate(sample(output, device, len(self.ledger.passes)), retain_graph=True)

    def _after_layer(
        self, block: Block, layer: Layer, module: nn.Module, args: Any, kwargs: Any, output: Any
    ) -> Any:
        if not self._accepts(layer, module):
            return None
        x = args[0] if args else next((v for v in kwargs.values() if torch.is_tensor(v)), None)
        changed = layer._plain_type is not None and block in self._recording
        if changed and not _is_plain(layer, x, output):
            if layer not in block.lookups:
                block.refusal = f"{type(module).__name__} is not a plain linear map of its weight"
            return None
        if not (torch.is_tensor(x) and torch.is_tensor(output)):
            return None
        return self._record(block, layer, x, output)

    def _before_attention(
        self, parts: dict[str, tuple[Block, Layer]], module: nn.Module, args: Any
    ) -> None:
        def listener(role: str, x: Tensor, output: Tensor) -> Tensor:
            return self._record(*parts[role], x, output) if role in parts else output

        if any(
            self._keeps(block) and self._accepts(part, module) for block, part in parts.values()
        ):
            attention.listen(module, listener)

    def _after_attention(
        self, parts: dict[str, tuple[Block, Layer]], module: nn.Module, *arguments: Any
    ) -> Any:
        attention.stop_listening(module)
        result = arguments[-1]
        if any(self._keeps(block) for block, _ in parts.values()) or not isinstance(result, tuple):
            return None
        # Counting examples needs only the output's shape, and spares the interception.
        for block, layer in parts.values():
            if block.objection is None and self._accepts(layer, module):
                output = result[0]
                x = output.transpose(0, 1) if module.batch_first else output
                return self._record(block, layer, x, output), *result[1:]
        return None

    def _keeps(self, block: Block) -> bool:
        return block in self._recording and block.objection is None

    def _accepts(self, layer: Layer, module: nn.Module) -> bool:
        """Whether this call can end in `.grad`. Also keeps the ledger abreast of backward."""
        if module is not layer._host:  # a shallow copy shares the original's hooks
            if getattr(module, "_is_replica", False):
                raise RuntimeError(DATA_PARALLEL)
            return False
        if not in_backward():
            self.ledger.abandon()
        elif not self._sampling:
            # Reentrant checkpointing is about to nest a backward pass inside this one.
            self.ledger.open()
        return torch.is_grad_enabled()

    def _record(self, block: Block, layer: Layer, x: Tensor, output: Tensor) -> Tensor:
        weight = layer._weight
        if not (isinstance(weight, nn.Parameter) and output.requires_grad) or block.objection:
            return output
        if is_sharded(weight):
            raise RuntimeError(
                f"layer {block.name!r} is tensor parallel, which is not supported: "
                "use DDP or FSDP2 (fully_shard), or name the layer in skip="
            )
        self._watch(block, layer, weight)
        axis = layer.example_axis(x)
        call = Call(block, layer, layer._examples(x), 1 if axis is None else x.shape[axis])
        if block in self._recording:
            call.x = _keep(layer, x, output)
            call.x_version = version(call.x)
        output, receiver = hookable(output)
        receiver.register_hook(partial(self._receive, call, output.shape))
        if self._edges is not None and call.x is not None:
            self._edges.append((call, get_gradient_edge(receiver), output.shape))
        return output

    def _receive(self, call: Call, shape: torch.Size, gradient: Tensor | None) -> None:
        if gradient is not None and not (self._sampling or self.closed):
            self.ledger.receive(call, gradient if call.x is None else gradient.reshape(shape))

    def _watch(self, block: Block, layer: Layer, weight: nn.Parameter) -> None:
        """Hooks the weight that the forward pass sees, which may be new since the last one."""
        watched, handles = self._watched.get(block, (None, []))
        if watched is weight:
            return
        for handle in handles:
            handle.remove()
        ledger = self.ledger

        def before_accumulating(gradient: Tensor) -> None:
            # A penalty on the weights alone would otherwise hide an earlier zero_grad.
            if ledger.passes:
                ledger.open()

        block.sharded = managed_by_fsdp2(layer.module)
        self._watched[block] = (
            weight,
            [
                weight.register_hook(before_accumulating),
                # Unlike the hook above, this one stays silent for autograd.grad.
                weight.register_post_accumulate_grad_hook(lambda _: ledger.reach(block)),
            ],
        )


@torch.no_grad()
def _keep(layer: Layer, x: Tensor, output: Tensor) -> Tensor:
    kept = layer._kept_input(x.detach())
    # Under autocast the layer multiplied a rounded copy, and x is free to be overwritten.
    dtype = output.dtype if kept.is_floating_point() else kept.dtype
    # What autograd did not compute may be a buffer that the loop refills before step().
    return kept.to(dtype, copy=x.grad_fn is None)


@torch.no_grad()
def _is_plain(layer: Layer, x: Any, output: Any) -> bool:
    """Whether a subclass's call gave what the type that it derives from would give."""
    if not (torch.is_tensor(x) and torch.is_tensor(output)):
        return False
    try:
        plain = layer._plain_output(x, output)
    except (RuntimeError, ValueError, IndexError):
        return False
    if plain.shape != output.shape:
        return False
    rounding = max(torch.finfo(t.dtype).eps for t in (plain, output)) ** 0.5
    return not (plain - output).float().norm() > rounding * plain.float().norm()
