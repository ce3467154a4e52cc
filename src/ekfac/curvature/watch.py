"""Hooks on a trained net, for as long as it is being examined."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

import torch
from torch import nn

from ekfac.capture.collector import FactorCollector
from ekfac.capture.guards import oom_hint
from ekfac.distributed.group import RankGroup
from ekfac.layers.index import LayerIndex
from ekfac.options import Settings


class Watch(FactorCollector):
    """A collector that records every layer's calls. Their gradients come from its side pass."""

    index: LayerIndex

    def __init__(self, net: nn.Module, settings: Settings, purpose: str) -> None:
        index = LayerIndex(net, settings)
        index.require_blocks()
        if all(block.skip_reason for block in index.blocks):
            raise ValueError(
                "every supported layer of the net is frozen: call requires_grad_() on those that "
                "the curvature is to cover"
            )
        super().__init__(index, settings, on_change=self._arm_all)
        self.net, self._purpose = index.net, purpose
        self._arm_all()

    def _arm_all(self) -> None:
        self.arm(self.index.blocks, counting=True)

    @property
    def ranks(self) -> RankGroup:
        return self.join({"class": self._purpose})


@contextmanager
def watching(net: nn.Module, settings: Settings, purpose: str) -> Iterator[Watch]:
    """The net is left as it was found."""
    watch = Watch(net, settings, purpose)
    with closing(watch), eval_mode(watch.net), oom_hint(watch.index.blocks):
        yield watch


@contextmanager
def eval_mode(net: nn.Module) -> Iterator[None]:
    """Runs the net in eval(), and then puts back its modes and any buffer that moved anyway."""
    modes = {module: module.training for module in net.modules()}
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in modes
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    dropouts = {module: module.dropout for module in modes if isinstance(module, nn.RNNBase)}
    net.eval()
    for recurrent in dropouts:  # cuDNN refuses their backward pass in eval()
        recurrent.training, recurrent.dropout = True, 0.0
    try:
        # Compiled graphs would not see our hooks, which are new.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for recurrent, dropout in dropouts.items():
            recurrent.dropout = dropout
        for module, training in modes.items():
            module.training = training
        for module, name, buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.detach().copy_(before)
            setattr(module, name, buffer)
