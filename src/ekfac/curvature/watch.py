"""Hooks on a trained net, for as long as it is being examined."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property

from torch import nn
from torch.nn.parameter import is_lazy

from ekfac.capture.collector import FactorCollector
from ekfac.capture.guards import oom_hint
from ekfac.capture.preserving import UNCOMPILED, eval_mode, same_buffers
from ekfac.capture.reservation import reserved
from ekfac.curvature.lockstep import Lockstep
from ekfac.distributed.group import RankGroup
from ekfac.layers.discovery import unwrap
from ekfac.layers.index import LayerIndex
from ekfac.linalg.precision import without_autocast
from ekfac.messages import listed
from ekfac.options import Settings
from ekfac.runtime import outside_inference_mode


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
        self.recorder.is_examining = True
        self._arm_all()

    def _arm_all(self) -> None:
        self.arm(self.index.blocks, counting=True)

    @property
    def ranks(self) -> RankGroup:
        return self.join({"class": self._purpose})

    @cached_property
    def lockstep(self) -> Lockstep:
        return Lockstep(self.net, self.ranks)


@contextmanager
def watching(net: nn.Module, settings: Settings, purpose: str) -> Iterator[Watch]:
    """The net is left as it was found. The caller's autocast and inference mode are off inside."""
    net = unwrap(net)
    if names := [name for name, p in net.named_parameters() if not is_lazy(p) and p.is_inference()]:
        raise ValueError(
            f"autograd cannot reach {listed('parameter', names)}, made under inference_mode: build "
            "and move the net outside it"
        )
    with (
        reserved(net) as modules,
        outside_inference_mode(),
        without_autocast(),
        closing(Watch(net, settings, purpose)) as watch,
        same_buffers(modules),
        eval_mode(modules),
        UNCOMPILED,
        oom_hint(watch.index.blocks),
    ):
        yield watch
